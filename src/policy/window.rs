//! Counts calls and failures over a sliding stretch of time.

use std::collections::VecDeque;
use std::time::Duration;

use crate::model::Moment;

/// Calls are counted in this many steps, so one may be forgotten up to a step early, and never late.
const STEPS: u32 = 64;

/// Holds the start and the counts of each step that had a call, oldest first.
#[derive(Debug, Default)]
pub struct Window(pub(super) VecDeque<(Moment, Counts)>);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub calls: u64,
    pub failures: u64,
}

impl Window {
    pub fn add(&mut self, now: Moment, length: Duration, failed: bool) {
        match self.0.back_mut() {
            Some((start, counts)) if now < *start + length / STEPS => {
                counts.calls += 1;
                counts.failures += u64::from(failed);
            }
            _ => {
                while self.0.pop_front_if(|(start, _)| *start + length <= now).is_some() {}
                self.0.push_back((now, Counts { calls: 1, failures: failed.into() }));
            }
        }
    }

    pub fn counts(&self, now: Moment, length: Duration) -> Counts {
        let current = self.0.iter().filter(|(start, _)| now < *start + length);
        current.fold(Counts::default(), |sum, (_, step)| Counts {
            calls: sum.calls + step.calls,
            failures: sum.failures + step.failures,
        })
    }
}
