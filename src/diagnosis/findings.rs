//! What counts as evidence, and the findings that threads' states give by themselves.

use std::time::Duration;

use super::Hang;
use super::sample::{Process, Samples, ThreadChange, ThreadState};
use crate::snapshot::DiagnosisKind;

/// The host is short of a resource if some task was stalled for it during this percentage of the time.
const HIGH_PRESSURE: f32 = 40.0;

/// A hang and its two samples. Each of its methods that returns a [`Finding`] looks for one cause.
#[derive(Clone, Copy)]
pub struct Evidence<'a> {
    pub hang: Hang,
    pub samples: &'a Samples,
}

pub struct Finding<'a> {
    pub kind: DiagnosisKind,
    pub process: &'a Process,
    /// This reads as the rest of a sentence that begins with the process.
    pub predicate: String,
}

impl<'a> Evidence<'a> {
    /// Gives how long the hang has lasted.
    pub fn length(&self) -> Duration {
        self.samples.second.at - self.hang.since
    }

    /// A child or a request that is younger than this is ordinary work. Beside other calls it may well be theirs, so it
    /// must have lasted for half of the hang.
    pub fn shortest_wait(&self) -> Duration {
        if self.hang.has_other_calls { self.length() / 2 } else { (self.length() / 8).min(Duration::from_secs(1)) }
    }

    pub fn stopped(&self) -> Option<Finding<'a>> {
        // A process under `strace` is stopped most of the time, but it still runs.
        let mut motionless = self.samples.threads().filter(|thread| thread.running().is_zero());
        motionless.find_map(|thread| {
            let predicate = match thread.after.state {
                state if !thread.stayed(state) => return None,
                ThreadState::Stopped => "is stopped by a signal",
                ThreadState::Traced => "is stopped by a debugger",
                ThreadState::Frozen => "is frozen with its cgroup",
                _ => return None,
            };
            Some(Finding { kind: DiagnosisKind::Stopped, process: thread.process, predicate: predicate.into() })
        })
    }

    pub fn uninterruptible(&self) -> Option<Finding<'a>> {
        let thread = self.samples.threads().find(|thread| thread.stayed(ThreadState::Uninterruptible))?;
        let predicate = match thread.after.wait_channel.as_str() {
            "" => "is in uninterruptible sleep".into(),
            function => format!("is in uninterruptible sleep, in the kernel's {function}"),
        };
        Some(Finding { kind: DiagnosisKind::WaitingForDisk, process: thread.process, predicate })
    }

    pub fn short_of_memory(&self) -> Option<Finding<'a>> {
        let is_paging = |thread: &ThreadChange| thread.after.major_faults > thread.before.major_faults;
        let thread = self.samples.threads().find(|thread| is_paging(thread) && was_uninterruptible(thread))?;
        under_pressure(
            thread,
            "is waiting for its pages to be read back",
            "memory",
            self.samples.second.pressure.memory,
        )
    }

    pub fn short_of_io(&self) -> Option<Finding<'a>> {
        // A thread that stays in uninterruptible sleep raises the pressure by itself, and has a finding of its own.
        let is_slowed = |thread: &ThreadChange| {
            was_uninterruptible(thread) && !thread.stayed(ThreadState::Uninterruptible) && thread.sleeps() > 1
        };
        let thread = self.samples.threads().find(is_slowed)?;
        under_pressure(thread, "keeps waiting for I/O", "I/O", self.samples.second.pressure.io)
    }

    pub fn short_of_cpu(&self) -> Option<Finding<'a>> {
        let most_of_the_gap = self.samples.gap() * 3 / 4;
        let is_starved = |thread: &ThreadChange| {
            thread.got_no_cpu() || (!thread.never_slept() && thread.waiting_for_cpu() >= most_of_the_gap)
        };
        let thread = self.samples.threads().find(is_starved)?;
        under_pressure(thread, "is waiting for a CPU", "CPU", self.samples.second.pressure.cpu)
    }
}

fn was_uninterruptible(thread: &ThreadChange) -> bool {
    [thread.before.state, thread.after.state].contains(&ThreadState::Uninterruptible)
}

fn under_pressure<'a>(thread: ThreadChange<'a>, what: &str, resource: &str, percent: f32) -> Option<Finding<'a>> {
    let predicate = format!("{what}, and the host's {resource} pressure is {percent:.0}%");
    (percent >= HIGH_PRESSURE).then_some(Finding {
        kind: DiagnosisKind::HostPressure,
        process: thread.process,
        predicate,
    })
}
