//! Samples each server's memory and CPU, for charts.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Millis;
use crate::model::ServerName;
use crate::snapshot::Snapshot;

const READING_INTERVAL: Millis = 5000;
/// This many readings cover the shortest chart. The disk gets a summary of each minute's.
const MAX_READINGS: usize = 72;

/// What all of one server's instances used. Its name is hashed, so that a week of samples is small and quick to read.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub server: u32,
    pub memory_kib: u32,
    /// A thousand is one core.
    pub cpu_permille: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub from: Millis,
    pub to: Millis,
    /// A server with no process is left out.
    pub usage: Vec<Usage>,
}

pub fn server_hash(server: &ServerName) -> u32 {
    Sha256::digest(server.as_str()).first_chunk().copied().map_or(0, u32::from_le_bytes)
}

#[derive(Debug, Default)]
pub struct Meter {
    pub readings: VecDeque<Sample>,
    read_until: Millis,
    summarized_until: Millis,
}

impl Meter {
    pub fn new(now: Millis) -> Self {
        Self { readings: VecDeque::new(), read_until: now, summarized_until: now }
    }

    pub fn observe(&mut self, snapshot: &Snapshot, now: Millis) {
        if now - self.read_until < READING_INTERVAL {
            return;
        }
        let servers = snapshot.servers.chunk_by(|one, next| one.key.server == next.key.server);
        let usage = servers.filter_map(|rows| {
            let memory = rows.iter().filter_map(|row| row.memory_bytes).reduce(u64::saturating_add)?;
            let cpu = rows.iter().filter_map(|row| row.cpu_percent).map(f64::from).reduce(|sum, cpu| sum + cpu);
            Some(Usage {
                server: server_hash(&rows.first()?.key.server),
                memory_kib: u32::try_from(memory / 1024).unwrap_or(u32::MAX),
                cpu_permille: cpu.map(|percent| (percent * 10.0).round() as u16),
            })
        });
        self.readings.push_back(Sample { from: self.read_until, to: now, usage: usage.collect() });
        self.readings.drain(..self.readings.len().saturating_sub(MAX_READINGS));
        self.read_until = now;
    }

    /// Gives the peak of memory and the mean of CPU since the last summary, if anything was measured.
    pub fn summarize(&mut self) -> Option<Sample> {
        let from = std::mem::replace(&mut self.summarized_until, self.read_until);
        let mut servers = BTreeMap::<u32, Vec<Usage>>::new();
        for usage in self.readings.iter().filter(|reading| reading.to > from).flat_map(|reading| &reading.usage) {
            servers.entry(usage.server).or_default().push(*usage);
        }
        let summarize = |(server, readings): (u32, Vec<Usage>)| {
            let cpu: Vec<_> = readings.iter().filter_map(|usage| usage.cpu_permille).map(usize::from).collect();
            Usage {
                server,
                memory_kib: readings.iter().map(|usage| usage.memory_kib).max().unwrap_or(0),
                cpu_permille: cpu.iter().sum::<usize>().checked_div(cpu.len()).and_then(|mean| mean.try_into().ok()),
            }
        };
        let usage: Vec<_> = servers.into_iter().map(summarize).collect();
        (!usage.is_empty()).then_some(Sample { from, to: self.read_until, usage })
    }
}
