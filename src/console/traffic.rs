//! Remembers the traffic of the whole fleet while the console is open.

use std::collections::VecDeque;
use std::time::Duration;

use super::hosts::Hosts;

pub const SAMPLE_EVERY: Duration = Duration::from_secs(5);
const MAX_SAMPLES: usize = 360;

#[derive(Clone, Copy, Default)]
pub struct CallCount {
    pub calls: u64,
    pub errors: u64,
}

/// Each sample counts the minute before it. It is `None` if no host could be heard.
#[derive(Default)]
pub struct TrafficHistory {
    pub samples: VecDeque<Option<CallCount>>,
    last_step: u64,
}

impl TrafficHistory {
    /// Brings the newest sample up to date, or begins the next one.
    pub fn record(&mut self, hosts: &Hosts) {
        let step = hosts.elapsed.as_secs() / SAMPLE_EVERY.as_secs();
        let passed = step.saturating_sub(std::mem::replace(&mut self.last_step, step));
        self.samples.extend(std::iter::repeat_n(None, passed.min(MAX_SAMPLES as u64) as usize));
        self.samples.pop_back();
        self.samples.push_back(last_minute(hosts));
        self.samples.drain(..self.samples.len().saturating_sub(MAX_SAMPLES));
    }
}

fn last_minute(hosts: &Hosts) -> Option<CallCount> {
    let mut total = CallCount::default();
    for row in hosts.live().flat_map(|host| &host.present().servers) {
        total.calls = total.calls.saturating_add(row.traffic.calls);
        total.errors = total.errors.saturating_add(row.traffic.errors);
    }
    (!hosts.are_all_lost()).then_some(total)
}
