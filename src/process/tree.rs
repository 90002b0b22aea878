//! The handle to one process tree.

use std::time::Duration;
use std::{fmt, io};

use nix::sys::signal::Signal;
use rustix::process::WaitStatus;
use tokio::sync::watch;

use super::Processes;
use crate::sys::clock;

/// Identifies a tree. It is random, since it is also the marker that tells the tree's orphans from any other
/// supervisor's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TreeId(pub(super) u64);

/// A handle to a tree. Dropping it leaves the tree running.
#[derive(Clone)]
pub struct Tree {
    pub(super) id: TreeId,
    pub(super) pid: u32,
    /// This channel is closed when the tree is gone.
    pub(super) exit: watch::Receiver<Option<Exit>>,
    pub(super) processes: Processes,
}

impl Tree {
    pub fn id(&self) -> TreeId {
        self.id
    }

    /// Gives the pid of the leader, which is the process that we spawned.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Lists its live processes, with those of its container. This blocks.
    pub fn pids(&self) -> io::Result<Vec<i32>> {
        let found = self.processes.scan(|record| record.id == self.id)?;
        Ok(found.into_iter().flat_map(|(_, found)| found.into_all()).map(|process| process.identity.pid).collect())
    }

    /// Says how the leader ended, if it has.
    pub fn exit(&self) -> Option<Exit> {
        *self.exit.borrow()
    }

    /// Waits for the leader to end. Other members may still run.
    pub async fn exited(&self) -> Exit {
        self.exit.clone().wait_for(Option::is_some).await.ok().and_then(|exit| *exit).unwrap_or(Exit::Unknown)
    }

    /// Words the leader's exit as the rest of a sentence, and says if memory ran out. Ask as soon as it has ended.
    pub fn describe(&self, exit: Exit) -> String {
        let cgroup = self.processes.0.table.lock().cgroup(self.id);
        let mut kills = self.processes.0.oom_kills.lock();
        kills.poll(clock::now());
        match cgroup.and_then(|cgroup| cgroup.was_out_of_memory()) {
            Some(true) => format!("{exit}: it ran out of memory, and the kernel ended it"),
            None if kills.coincides_with(clock::now(), exit) => {
                format!("{exit} just as memory ran out, and the kernel killed a process to free some")
            }
            _ => exit.to_string(),
        }
    }

    /// Has the kernel end the tree if it passes this many bytes. This does nothing for a tree without a cgroup.
    pub fn set_memory_cap(&self, bytes: Option<u64>) {
        let cgroup = self.processes.0.table.lock().cgroup(self.id);
        cgroup.iter().for_each(|cgroup| cgroup.set_memory_cap(bytes));
    }

    /// Ends a tree whose stdin has been closed. It waits for `grace`, sends SIGTERM, waits again and sends SIGKILL. It
    /// returns as soon as the whole tree and its container are gone. The ending carries on if this future is dropped,
    /// and across an upgrade.
    pub async fn end(&self, grace: Duration) {
        self.processes.schedule(self.id, grace, grace);
        self.gone().await;
    }

    /// Ends the tree as [`Self::end`] does, but sends SIGTERM at once.
    pub async fn terminate(&self, grace: Duration) {
        self.begin_terminate(grace);
        self.gone().await;
    }

    /// Begins what [`Self::terminate`] does, for a caller that cannot wait.
    pub fn begin_terminate(&self, grace: Duration) {
        self.processes.schedule(self.id, Duration::ZERO, grace);
    }

    pub(super) async fn gone(&self) {
        let mut exit = self.exit.clone();
        while exit.changed().await.is_ok() {}
    }
}

impl fmt::Debug for Tree {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "the tree of pid {}", self.pid)
    }
}

/// How a leader ended. It is displayed as the rest of a sentence, such as "exited with status 3".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Status(i32),
    Signal(i32),
    /// We were not its parent, or gave up on it.
    Unknown,
}

impl Exit {
    pub fn success(self) -> bool {
        self == Self::Status(0)
    }
}

impl From<WaitStatus> for Exit {
    fn from(status: WaitStatus) -> Self {
        status
            .exit_status()
            .map(Self::Status)
            .or(status.terminating_signal().map(Self::Signal))
            .unwrap_or(Self::Unknown)
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Status(status) => write!(formatter, "exited with status {status}"),
            Self::Signal(number) => match Signal::try_from(number) {
                Ok(signal) => write!(formatter, "was killed by {signal:?}"),
                Err(_) => write!(formatter, "was killed by signal {number}"),
            },
            Self::Unknown => formatter.write_str("ended"),
        }
    }
}
