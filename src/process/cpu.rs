//! Measures how long each tree has run, and how long it has been running or waiting for a CPU.
//!
//! A scan already gives each process's CPU time. Waiting is counted for each thread, which costs a read for each, so it
//! is read only for a process that shows signs of work.

use std::fs;
use std::time::Duration;

use foldhash::HashMap;

use super::TreeId;
use super::scan::{Identity, Process};
use crate::model::Moment;

/// The waiting of a process's later threads is not counted.
const MAX_THREADS: usize = 64;

pub struct CpuMeter {
    /// When the meter was made, counted from boot. What a process had used by then was counted before the upgrade.
    began: Duration,
    trees: HashMap<TreeId, Reading>,
}

/// A tree's totals since it started, or since the last upgrade.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CpuTimes {
    pub cpu: Duration,
    pub runnable: Duration,
}

struct Reading {
    at: Moment,
    totals: CpuTimes,
    processes: Vec<Process>,
    /// The total wait of each busy process's threads.
    waits: Vec<(Identity, Duration)>,
    /// Ended processes used this much while we watched, and it will appear again in the parents that reap them.
    already_counted: Duration,
}

/// One thread's totals, from its `schedstat`.
#[derive(Clone, Copy, Debug, Default)]
pub struct ThreadTimes {
    pub running: Duration,
    pub waiting: Duration,
}

impl CpuMeter {
    pub fn new(began: Duration) -> Self {
        Self { began, trees: HashMap::default() }
    }

    /// Measures these trees, and forgets all others.
    pub fn measure(
        &mut self,
        trees: &[(TreeId, Vec<Process>)],
        now: Moment,
        mut read_wait: impl FnMut(i32) -> Duration,
    ) -> HashMap<TreeId, CpuTimes> {
        let mut earlier = std::mem::take(&mut self.trees);
        for (id, processes) in trees {
            let mut reading = earlier.remove(id).unwrap_or_else(|| Reading::new(now, processes, self.began));
            reading.advance(now, processes, &mut read_wait);
            self.trees.insert(*id, reading);
        }
        self.trees.iter().map(|(id, reading)| (*id, reading.totals)).collect()
    }
}

impl Reading {
    fn new(at: Moment, processes: &[Process], began: Duration) -> Self {
        let inherited = processes.iter().filter(|process| from_ticks(process.identity.started + 1) <= began);
        let processes = inherited.copied().collect();
        Self { at, totals: CpuTimes::default(), processes, waits: Vec::new(), already_counted: Duration::ZERO }
    }

    fn advance(&mut self, now: Moment, processes: &[Process], read_wait: impl FnMut(i32) -> Duration) {
        let cpu = self.cpu_since(processes);
        let waiting = self.waiting_since(processes, read_wait);
        self.totals.cpu += cpu;
        self.totals.runnable += (cpu + waiting).min(now - self.at);
        self.at = now;
        processes.clone_into(&mut self.processes);
    }

    fn earlier(&self, process: &Process) -> Option<&Process> {
        self.processes.iter().find(|earlier| earlier.identity == process.identity)
    }

    fn cpu_since(&mut self, processes: &[Process]) -> Duration {
        let has_ended = |old: &&Process| processes.iter().all(|process| process.identity != old.identity);
        let has_parent = |old: &&Process| self.processes.iter().any(|parent| parent.identity.pid == old.parent);
        let ended = self.processes.iter().filter(has_ended).filter(has_parent);
        self.already_counted += ended.map(|old| old.cpu + old.children_cpu).sum::<Duration>();

        let growth = |time: fn(&Process) -> Duration| -> Duration {
            let each = |process| time(process).saturating_sub(self.earlier(process).map(time).unwrap_or_default());
            processes.iter().map(each).sum()
        };
        let own = growth(|process| process.cpu);
        let reaped = growth(|process| process.children_cpu);
        let repeated = reaped.min(self.already_counted);
        self.already_counted -= repeated;
        own + reaped - repeated
    }

    fn waiting_since(&mut self, processes: &[Process], mut read_wait: impl FnMut(i32) -> Duration) -> Duration {
        let is_busy = |process: &&Process| {
            process.is_runnable || self.earlier(process).is_none_or(|earlier| process.cpu > earlier.cpu)
        };
        let busy = processes.iter().filter(is_busy);
        let waits: Vec<_> = busy.map(|process| (process.identity, read_wait(process.identity.pid))).collect();
        let growth = waits.iter().filter_map(|(identity, wait)| {
            let (_, earlier) = self.waits.iter().find(|(known, _)| known == identity)?;
            Some(wait.saturating_sub(*earlier))
        });
        let waiting = growth.sum();
        // A starved process may show no work in one round, so its last reading is kept for as long as it lives.
        let lives = |identity: &Identity| processes.iter().any(|process| process.identity == *identity);
        self.waits.retain(|(identity, _)| lives(identity) && waits.iter().all(|(read, _)| read != identity));
        self.waits.extend(waits);
        waiting
    }
}

impl ThreadTimes {
    /// Returns `None` if the thread is gone, or if the kernel keeps no such figures.
    pub fn read(pid: i32, thread: i32) -> Option<Self> {
        let text = fs::read_to_string(format!("/proc/{pid}/task/{thread}/schedstat")).ok()?;
        let mut times = text.split(' ').map(|nanoseconds| nanoseconds.parse().ok().map(Duration::from_nanos));
        Some(Self { running: times.next()??, waiting: times.next()?? })
    }
}

pub fn thread_ids(pid: i32) -> Vec<i32> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Gives the time that a process's living threads have spent waiting for a CPU.
pub fn total_wait(pid: i32) -> Duration {
    let threads = thread_ids(pid).into_iter().take(MAX_THREADS);
    threads.filter_map(|thread| ThreadTimes::read(pid, thread)).map(|times| times.waiting).sum()
}

pub fn from_ticks(ticks: u64) -> Duration {
    Duration::from_millis(ticks.saturating_mul(1000) / rustix::param::clock_ticks_per_second().max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TREE: TreeId = TreeId(1);

    fn process(pid: i32, parent: i32, cpu_ms: u64, children_ms: u64) -> Process {
        let mut process = Process::sample(pid, 0);
        process.parent = parent;
        process.cpu = Duration::from_millis(cpu_ms);
        process.children_cpu = Duration::from_millis(children_ms);
        process
    }

    /// Gives the tree's CPU time and runnable time in milliseconds, and how many processes had their threads read.
    fn round(meter: &mut CpuMeter, second: u64, processes: &[Process], wait_ms: u64) -> (u128, u128, usize) {
        let mut reads = 0;
        let times = meter.measure(&[(TREE, processes.to_vec())], Moment::ZERO + Duration::from_secs(second), |_| {
            reads += 1;
            Duration::from_millis(wait_ms)
        });
        (times[&TREE].cpu.as_millis(), times[&TREE].runnable.as_millis(), reads)
    }

    #[test]
    fn a_starved_process_is_runnable_all_the_time_and_an_idle_one_costs_no_read() {
        let mut meter = CpuMeter::new(Duration::MAX);
        assert_eq!(round(&mut meter, 0, &[process(2, 1, 500, 0)], 0), (0, 0, 0));
        assert_eq!(round(&mut meter, 1, &[process(2, 1, 500, 0)], 0), (0, 0, 0));
        assert_eq!(round(&mut meter, 2, &[process(2, 1, 600, 0)], 900), (100, 100, 1));
        assert_eq!(round(&mut meter, 3, &[process(2, 1, 700, 0)], 1800), (200, 1100, 1));
        assert_eq!(round(&mut meter, 4, &[process(2, 1, 4700, 0)], 1800), (4200, 2100, 1));
    }

    #[test]
    fn a_tree_that_is_younger_than_the_meter_counts_from_its_start() {
        assert_eq!(round(&mut CpuMeter::new(Duration::ZERO), 0, &[process(2, 1, 500, 100)], 0).0, 600);
    }

    #[test]
    fn a_childs_time_counts_once_whether_it_was_seen_or_not() {
        let mut meter = CpuMeter::new(Duration::MAX);
        round(&mut meter, 0, &[process(2, 1, 0, 0)], 0);
        assert_eq!(round(&mut meter, 1, &[process(2, 1, 0, 0), process(3, 2, 300, 0)], 0).0, 300);
        // The child has ended, and is reaped only after this round.
        assert_eq!(round(&mut meter, 2, &[process(2, 1, 0, 0)], 0).0, 300);
        assert_eq!(round(&mut meter, 3, &[process(2, 1, 0, 400)], 0).0, 400);
        assert_eq!(round(&mut meter, 4, &[process(2, 1, 0, 450)], 0).0, 450);
    }

    #[test]
    fn the_end_of_an_orphan_hides_no_later_work() {
        let mut meter = CpuMeter::new(Duration::MAX);
        round(&mut meter, 0, &[process(2, 1, 0, 0), process(3, 1, 9000, 0)], 0);
        assert_eq!(round(&mut meter, 1, &[process(2, 1, 0, 200)], 0).0, 200);
    }
}
