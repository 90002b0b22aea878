//! A sparse histogram of latencies. A dense one for each step and tool would take more memory than the rest of the
//! supervisor.

use std::time::Duration;

/// A bucket keeps this many leading bits of a latency, so a percentile is high by at most one part in sixteen.
const SIGNIFICANT_BITS: u32 = 5;

#[derive(Clone, Debug, Default)]
pub struct Histogram {
    /// These are the buckets in use, in order. Each holds its longest latency in microseconds, and its count.
    pub(super) buckets: Vec<(u32, u64)>,
    pub(super) longest: u32,
}

impl Histogram {
    pub fn record(&mut self, latency: Duration) {
        let micros = u32::try_from(latency.as_micros()).unwrap_or(u32::MAX);
        let dropped_bits = u32::MAX.checked_shr(micros.leading_zeros() + SIGNIFICANT_BITS).unwrap_or(0);
        self.add(micros | dropped_bits, 1);
        self.longest = self.longest.max(micros);
    }

    pub fn merge(&mut self, other: &Self) {
        other.buckets.iter().for_each(|&(bound, count)| self.add(bound, count));
        self.longest = self.longest.max(other.longest);
    }

    /// Empties it and keeps its allocation.
    pub fn clear(&mut self) {
        self.buckets.clear();
        self.longest = 0;
    }

    pub fn count(&self) -> u64 {
        self.buckets.iter().map(|(_, count)| count).sum()
    }

    pub fn percentile(&self, percent: u64) -> Option<Duration> {
        let rank = (self.count() * percent).div_ceil(100);
        let mut seen = 0;
        let (bound, _) = self.buckets.iter().find(|(_, count)| {
            seen += count;
            seen >= rank
        })?;
        Some(Duration::from_micros(self.longest.min(*bound).into()))
    }

    fn add(&mut self, bound: u32, count: u64) {
        let index = self.buckets.partition_point(|(other, _)| *other < bound);
        match self.buckets.get_mut(index) {
            Some(bucket) if bucket.0 == bound => bucket.1 += count,
            _ => self.buckets.insert(index, (bound, count)),
        }
    }
}
