//! What `/proc` showed of a tree, as plain data.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::model::Moment;

#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub at: Moment,
    /// The oldest comes first.
    pub processes: Vec<Process>,
    /// These are all the host's file locks, both held and awaited.
    pub locks: Vec<Lock>,
    pub connections: Vec<Connection>,
    pub pressure: Pressure,
    /// What could not be read, and so cannot be ruled out.
    pub unread: Unread,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Unread {
    pub threads: bool,
    pub locks: bool,
    pub connections: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Process {
    pub pid: i32,
    pub parent: i32,
    /// The arguments are never read, since they may hold an agent's data.
    pub program: String,
    /// The kernel rounds this down to a hundredth of a second.
    pub started: Moment,
    pub threads: Vec<Thread>,
    /// These are read only for a process that may be waiting for a lock.
    pub files: Vec<OpenFile>,
}

#[derive(Clone, Debug, Default)]
pub struct Thread {
    pub id: i32,
    pub state: ThreadState,
    pub started: Moment,
    /// This and the next three are totals for the thread's life.
    pub running: Duration,
    pub waiting_for_cpu: Duration,
    pub sleeps: u64,
    pub major_faults: u64,
    /// The kernel function in which it sleeps. This is empty if the kernel does not say.
    pub wait_channel: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ThreadState {
    #[default]
    Asleep,
    Runnable,
    Uninterruptible,
    Stopped,
    Traced,
    Frozen,
}

#[derive(Clone, Debug)]
pub struct OpenFile {
    pub path: PathBuf,
    pub device: u64,
    pub inode: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lock {
    pub device: u64,
    pub inode: u64,
    pub is_exclusive: bool,
    /// The kernel names no process for a lock that belongs to an open file (`F_OFD_SETLK`).
    pub holder: Option<i32>,
    /// This is missing if the holder has ended and left the lock to a child, or if nothing could be waiting for it.
    pub holder_program: Option<String>,
    pub waiters: Vec<Option<i32>>,
}

/// A TCP connection that a process of the tree has made.
#[derive(Clone, Debug)]
pub struct Connection {
    pub pid: i32,
    pub inode: u64,
    pub peer: SocketAddr,
    pub is_connecting: bool,
    pub is_retransmitting: bool,
    pub has_sent: bool,
    pub bytes_acknowledged: u64,
    pub bytes_received: u64,
    /// Until there is any data, each of these three is when the connection was made.
    pub last_sent: Moment,
    pub last_received: Moment,
    pub last_acknowledged: Moment,
}

/// The percentage of the last ten seconds in which some task of the host was stalled for want of each resource.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pressure {
    pub cpu: f32,
    pub memory: f32,
    pub io: f32,
}

/// Two samples of one tree. Only what both of them show is evidence.
#[derive(Clone, Debug)]
pub struct Samples {
    pub(super) first: Sample,
    pub(super) second: Sample,
}

/// One thread as each of the two samples showed it.
#[derive(Clone, Copy)]
pub struct ThreadChange<'a> {
    pub process: &'a Process,
    pub before: &'a Thread,
    pub after: &'a Thread,
}

impl Sample {
    pub fn process(&self, pid: i32) -> Option<&Process> {
        self.processes.iter().find(|process| process.pid == pid)
    }
}

impl Samples {
    pub(super) fn gap(&self) -> Duration {
        self.second.at - self.first.at
    }

    /// Lists the processes that are in both samples, as the second shows them.
    pub(super) fn processes(&self) -> impl Iterator<Item = &Process> {
        self.second.processes.iter().filter(|process| self.first.process(process.pid).is_some())
    }

    pub(super) fn threads(&self) -> impl Iterator<Item = ThreadChange<'_>> {
        self.processes().flat_map(|process| self.threads_of(process))
    }

    pub(super) fn threads_of<'a>(&'a self, process: &'a Process) -> impl Iterator<Item = ThreadChange<'a>> {
        let earlier = self.first.process(process.pid).map_or(&[][..], |process| &process.threads);
        process.threads.iter().filter_map(move |after| {
            let before = earlier.iter().find(|thread| thread.id == after.id)?;
            Some(ThreadChange { process, before, after })
        })
    }
}

impl ThreadChange<'_> {
    pub fn stayed(&self, state: ThreadState) -> bool {
        self.before.state == state && self.after.state == state
    }

    pub fn running(&self) -> Duration {
        self.after.running.saturating_sub(self.before.running)
    }

    pub fn waiting_for_cpu(&self) -> Duration {
        self.after.waiting_for_cpu.saturating_sub(self.before.waiting_for_cpu)
    }

    pub fn sleeps(&self) -> u64 {
        self.after.sleeps.saturating_sub(self.before.sleeps)
    }

    pub fn never_slept(&self) -> bool {
        self.stayed(ThreadState::Runnable) && self.sleeps() == 0
    }

    pub fn got_no_cpu(&self) -> bool {
        self.never_slept() && self.running().is_zero()
    }
}

impl Thread {
    /// Says whether it is in a plain `sleep`, as opposed to a wait for something to happen.
    pub fn is_in_timed_sleep(&self) -> bool {
        self.wait_channel.contains("nanosleep")
    }

    pub fn is_blocked_on_a_lock(&self) -> bool {
        self.wait_channel.contains("setlk") || self.wait_channel.contains("lock_inode_wait")
    }
}

impl fmt::Display for Process {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} (pid {})", self.program, self.pid)
    }
}
