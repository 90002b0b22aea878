//! The handle to one process tree.

use std::fmt;
use std::time::Duration;

use nix::sys::signal::Signal;
use rustix::process::WaitStatus;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::Processes;

/// Random, since it is also the marker by which the tree's orphans are told from any other supervisor's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TreeId(pub(super) u64);

/// Dropping it leaves the tree running.
#[derive(Clone)]
pub struct Tree {
    pub(super) id: TreeId,
    pub(super) pid: u32,
    /// Closed when the tree is gone.
    pub(super) exit: watch::Receiver<Option<Exit>>,
    pub(super) processes: Processes,
}

impl Tree {
    pub fn id(&self) -> TreeId {
        self.id
    }

    /// The leader's, which is the process that we spawned.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// How the leader ended, if it has.
    pub fn exit(&self) -> Option<Exit> {
        *self.exit.borrow()
    }

    /// Waits for the leader alone.
    pub async fn exited(&self) -> Exit {
        self.exit.clone().wait_for(Option::is_some).await.ok().and_then(|exit| *exit).unwrap_or(Exit::Unknown)
    }

    /// For a tree whose stdin has been closed: waits, sends SIGTERM, waits, sends SIGKILL. Returns as soon as all of
    /// it is gone, with its container. The ending carries on if this future is dropped, and across an upgrade.
    pub async fn end(&self, grace: Duration) {
        self.processes.schedule(self.id, grace, grace);
        self.gone().await;
    }

    /// [`Self::end`], without the first wait.
    pub async fn terminate(&self, grace: Duration) {
        self.abandon(grace);
        self.gone().await;
    }

    /// [`Self::terminate`], for a caller that cannot wait.
    pub fn abandon(&self, grace: Duration) {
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

/// Reads as the rest of a sentence: "exited with status 3".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
