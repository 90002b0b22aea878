//! Measures the memory of each tree. RSS is cheap to read but counts shared pages twice, and PSS is right but slow. So
//! a tree's size is its last PSS plus the change in its RSS since, and PSS is read again when that change grows.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;

use super::TreeId;
use super::scan::Process;
use crate::model::Moment;

/// PSS moves with no change in RSS when another process maps or drops the same pages.
const MAX_AGE: Duration = Duration::from_secs(60);
/// One pass reads the PSS of about this many processes, beyond those of trees that are new or have changed by half.
const ROUTINE_READS: usize = 3;

#[derive(Default)]
pub struct MemoryMeter {
    readings: HashMap<TreeId, Reading>,
}

#[derive(Clone, Copy, Default)]
struct Reading {
    resident: u64,
    proportional: u64,
    at: Moment,
}

impl MemoryMeter {
    pub fn measure(
        &mut self,
        trees: Vec<(TreeId, Vec<Process>)>,
        now: Moment,
        mut read_pss: impl FnMut(i32) -> Option<u64>,
    ) -> Vec<(TreeId, u64)> {
        let with_history = |(id, processes): (TreeId, Vec<Process>)| {
            let resident: u64 = processes.iter().map(|process| process.resident_bytes).sum();
            (id, processes, resident, self.readings.get(&id).copied().unwrap_or_default())
        };
        let mut trees: Vec<_> =
            trees.into_iter().filter(|(_, processes)| !processes.is_empty()).map(with_history).collect();
        trees.sort_by_key(|(_, _, resident, last)| (Reverse(last.has_moved(*resident, 20)), last.at));

        self.readings.clear();
        let mut reads = 0;
        let measure = |(id, processes, resident, mut last): (TreeId, Vec<Process>, u64, Reading)| {
            let is_due = last.has_moved(resident, 20) || now - last.at >= MAX_AGE;
            if last.has_moved(resident, 2) || (is_due && reads < ROUTINE_READS) {
                reads += processes.len();
                let sizes =
                    processes.iter().map(|process| read_pss(process.identity.pid).unwrap_or(process.resident_bytes));
                last = Reading { resident, proportional: sizes.sum(), at: now };
            }
            self.readings.insert(id, last);
            (id, (last.proportional + resident).saturating_sub(last.resident))
        };
        trees.into_iter().map(measure).collect()
    }
}

impl Reading {
    /// Returns true if RSS has changed by more than one part in `parts`.
    fn has_moved(&self, resident: u64, parts: u64) -> bool {
        resident.abs_diff(self.resident) > self.resident / parts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Measures trees of one process each, whose PSS is half its RSS. Gives their sizes, and how many were read.
    fn pass(meter: &mut MemoryMeter, second: u64, resident: &[u64]) -> (Vec<u64>, usize) {
        let trees = (0..).zip(resident).map(|(pid, bytes)| (TreeId(pid as u64), vec![Process::sample(pid, *bytes)]));
        let mut reads = 0;
        let mut sizes = meter.measure(trees.collect(), Moment::ZERO + Duration::from_secs(second), |pid| {
            reads += 1;
            Some(resident[pid as usize] / 2)
        });
        sizes.sort();
        (sizes.into_iter().map(|(_, size)| size).collect(), reads)
    }

    #[test]
    fn pss_is_read_again_only_when_rss_has_moved_or_it_is_old() {
        let mut meter = MemoryMeter::default();
        assert_eq!(pass(&mut meter, 0, &[1000]), (vec![500], 1));
        assert_eq!(pass(&mut meter, 1, &[1040]), (vec![540], 0));
        assert_eq!(pass(&mut meter, 2, &[1100]), (vec![550], 1));
        assert_eq!(pass(&mut meter, 61, &[1100]), (vec![550], 0));
        assert_eq!(pass(&mut meter, 62, &[1100]), (vec![550], 1));
    }

    #[test]
    fn a_restless_fleet_is_read_a_few_at_a_time_but_a_leap_is_read_at_once() {
        let mut meter = MemoryMeter::default();
        assert_eq!(pass(&mut meter, 0, &[1000; 50]).1, 50);
        assert_eq!(pass(&mut meter, 1, &[1200; 50]).1, ROUTINE_READS);
        assert_eq!(pass(&mut meter, 2, &[4000; 50]), (vec![2000; 50], 50));
    }
}
