//! Makes our children the kernel's first choice when memory runs out, and tells when it has chosen one.

use std::ffi::CStr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

use rustix::fs::{Mode, OFlags};

use super::scan::{self, Identity};
use super::{Exit, host};
use crate::model::Moment;

/// This is the highest score, which needs no privilege. Among children that all have it, the kernel picks the largest.
const FIRST_CHOICE: &str = "1000";
const OWN_SCORE: &CStr = c"/proc/self/oom_score_adj";
/// A kill that was counted longer ago than this is not that of a process that has just ended.
const RECENT: Duration = Duration::from_secs(2);
/// A rise between readings that are further apart than this cannot be dated.
const LONGEST_GAP: Duration = Duration::from_secs(6);
/// A shell or a launcher passes on the SIGKILL of its child as this status.
const KILLED_CHILD: i32 = 128 + libc::SIGKILL;

pub fn offer_child(command: &mut Command) {
    let raise_score = || {
        // A sandbox may forbid this, and the child runs all the same.
        if let Ok(score) = rustix::fs::open(OWN_SCORE, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty()) {
            let _ = rustix::io::write(score, FIRST_CHOICE.as_bytes());
        }
        io::Result::Ok(())
    };
    // SAFETY: `raise_score` makes only system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(raise_score) };
}

/// Does the same for a process that an earlier release started.
pub fn offer_running(process: Identity) {
    if scan::identify(process.pid) == Some(process) {
        let _ = fs::write(format!("/proc/{}/oom_score_adj", process.pid), FIRST_CHOICE);
    }
}

/// Follows the kernel's count of the processes that it has killed for memory around us. It serves the trees that have no
/// count of their own, and cannot say whose process it was.
#[derive(Default)]
pub struct KillCounter {
    /// The count is our cgroup's if that has one, and otherwise the host's.
    file: Option<PathBuf>,
    last_reading: Option<(Moment, u64)>,
    rose_at: Option<Moment>,
}

impl KillCounter {
    pub fn open() -> Self {
        let own =
            host::memory_cgroups().into_iter().flat_map(|it| [it.join("memory.events"), it.join("memory.oom_control")]);
        let file = own.chain(["/proc/vmstat".into()]).find(|file| read_count(file).is_some());
        Self { file, ..Self::default() }
    }

    pub fn poll(&mut self, now: Moment) {
        if let Some(count) = self.file.as_deref().and_then(read_count) {
            self.add(now, count);
        }
    }

    fn add(&mut self, now: Moment, count: u64) {
        if self
            .last_reading
            .replace((now, count))
            .is_some_and(|(at, earlier)| count > earlier && now - at <= LONGEST_GAP)
        {
            self.rose_at = Some(now);
        }
    }

    pub fn coincides_with(&self, now: Moment, exit: Exit) -> bool {
        let was_killed = matches!(exit, Exit::Signal(libc::SIGKILL) | Exit::Status(KILLED_CHILD));
        was_killed && self.rose_at.is_some_and(|at| now - at <= RECENT)
    }
}

fn read_count(file: &Path) -> Option<u64> {
    host::counter(&fs::read_to_string(file).ok()?, "oom_kill")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sigkill_just_after_a_rise_in_the_count_is_put_down_to_memory() {
        let at = |second| Moment::ZERO + Duration::from_secs(second);
        let mut counter = KillCounter::default();
        counter.add(at(0), 7);
        assert!(!counter.coincides_with(at(0), Exit::Signal(9)));
        counter.add(at(1), 8);
        counter.add(at(2), 8);
        assert!(counter.coincides_with(at(3), Exit::Signal(9)) && counter.coincides_with(at(3), Exit::Status(137)));
        assert!(!counter.coincides_with(at(3), Exit::Status(1)) && !counter.coincides_with(at(4), Exit::Signal(9)));
        counter.add(at(60), 9);
        assert!(!counter.coincides_with(at(60), Exit::Signal(9)));
    }
}
