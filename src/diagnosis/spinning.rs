//! Finds a process that stays runnable, however little CPU the host gives it.

use std::time::Duration;

use super::findings::{Evidence, Finding};
use super::sample::{Process, Thread, ThreadChange};
use crate::snapshot::DiagnosisKind;

/// A thread that a timer wakes does less than this before it sleeps again, even if it then waits long for a CPU.
const WORK_BETWEEN_SLEEPS: Duration = Duration::from_micros(200);
/// A thread that was busy for this long before the hang was not set going by it.
const EARLIER_SPIN: Duration = Duration::from_secs(1);

impl<'a> Evidence<'a> {
    /// Finds a spin that may have begun with the hang.
    pub fn spinning(&self) -> Option<Finding<'a>> {
        self.find_spin(|thread| !self.was_busy_before(thread.after))
    }

    /// A process's first thread is busy while the process starts, so its past does not rule it out.
    pub fn spinning_since_its_start(&self) -> Option<Finding<'a>> {
        self.find_spin(|thread| is_first(thread) && self.was_busy_before(thread.after))
    }

    /// Finds a background thread that was already spinning while the server still answered.
    pub fn spinning_in_the_background(&self) -> Option<Finding<'a>> {
        self.find_spin(|thread| !is_first(thread) && self.was_busy_before(thread.after))
    }

    fn find_spin(&self, is_suspect: impl Fn(&ThreadChange) -> bool) -> Option<Finding<'a>> {
        let spins = self.samples.processes().filter_map(|process| {
            let threads: Vec<_> = self.samples.threads_of(process).filter(&is_suspect).collect();
            let running: Duration = threads.iter().map(ThreadChange::running).sum();
            self.is_spin(&threads).then_some((process, running))
        });
        let (process, running) = spins.max_by_key(|(_, running)| *running)?;
        Some(self.describe_spin(process, running))
    }

    fn is_spin(&self, threads: &[ThreadChange]) -> bool {
        let gap = self.samples.gap();
        let runnable = |thread: &ThreadChange| thread.running() + thread.waiting_for_cpu();
        let never_rests = |thread: &ThreadChange| thread.never_slept() && !thread.got_no_cpu();
        // A server that is answering other calls has good reason to be busy, above all in its event loop.
        if self.hang.has_other_calls && self.hang.last_reply >= self.samples.first.at {
            return threads.iter().any(|thread| !is_first(thread) && never_rests(thread));
        }
        // Python's threads take turns, and Node's wait for the garbage collector, so each of them sleeps now and then.
        let works = |thread: &&ThreadChange| {
            let sleeps = u32::try_from(thread.sleeps()).unwrap_or(u32::MAX);
            thread.running() >= gap / 4 || thread.running() > WORK_BETWEEN_SLEEPS * sleeps
        };
        threads.iter().any(never_rests) || threads.iter().filter(works).map(runnable).sum::<Duration>() >= gap * 3 / 4
    }

    /// Says whether a thread was runnable for most of its life before the hang, while the server was still answering.
    fn was_busy_before(&self, thread: &Thread) -> bool {
        let trouble_began = self.hang.since.min(self.hang.last_reply);
        let life_before = trouble_began - thread.started;
        let busy_before =
            (thread.running + thread.waiting_for_cpu).saturating_sub(self.samples.second.at - trouble_began);
        life_before >= EARLIER_SPIN && busy_before >= life_before * 3 / 4
    }

    fn describe_spin(&self, process: &'a Process, running: Duration) -> Finding<'a> {
        let percent = running.div_duration_f64(self.samples.gap()) * 100.0;
        let share = if percent < 1.0 { "under 1%".into() } else { format!("{percent:.0}%") };
        Finding { kind: DiagnosisKind::Spinning, process, predicate: format!("is spinning, on {share} of a core") }
    }
}

fn is_first(thread: &ThreadChange) -> bool {
    thread.after.id == thread.process.pid
}
