//! Finds a tree that waits for a child, a file lock or the network.

use std::time::Duration;

use super::findings::{Evidence, Finding};
use super::sample::{Connection, Lock, OpenFile, Process, Thread};
use crate::model::units;
use crate::snapshot::DiagnosisKind;

/// The kernel gives the start of a process, and the last use of a socket, no more exactly than this.
const TICK: Duration = Duration::from_millis(10);
/// A peer acknowledges data within this time, even when it has no reply to send with the acknowledgement.
const LONGEST_DELAYED_ACK: Duration = Duration::from_millis(500);
/// The names of these programs matter only for a process that started in the very tick in which the hang began.
const LAUNCHERS: &[&str] = &["sh", "ash", "bash", "dash", "zsh", "timeout", "uv", "uvx", "npm", "npx"];

impl<'a> Evidence<'a> {
    /// Says whether a process started after the hang began.
    pub fn is_new(&self, process: &Process) -> bool {
        let sample = &self.samples.second;
        let is_oldest = sample.processes.first().is_some_and(|oldest| oldest.pid == process.pid);
        if is_oldest || process.started + TICK <= self.hang.since {
            return false;
        }
        // A quick server can start and be called within one tick, and a call can start a child as quickly.
        let is_launcher = |parent: &Process| parent.program.split(' ').next().is_some_and(|it| LAUNCHERS.contains(&it));
        let was_launched = sample.process(process.parent).is_some_and(is_launcher);
        process.started >= self.hang.since || !was_launched
    }

    pub fn child(&self) -> Option<Finding<'a>> {
        let age = |process: &Process| self.samples.second.at - process.started;
        let lasting = || self.samples.processes().filter(|process| age(process) >= self.shortest_wait());
        let child = lasting().find(|process| self.is_new(process))?;
        // A shell's name says little, so the program at the end of the chain is named too. Parents come first.
        let last = lasting().fold(child, |last, process| if process.parent == last.pid { process } else { last });
        let runs = if last.pid == child.pid { String::new() } else { format!(", and is running {last}") };
        let predicate = format!("is a child that has run for {} without ending{runs}", units::duration(age(child)));
        Some(Finding { kind: DiagnosisKind::WaitingForChild, process: child, predicate })
    }

    pub fn lock(&self) -> Option<Finding<'a>> {
        let (first, second) = (&self.samples.first, &self.samples.second);
        let blocked = self.samples.processes().find_map(|process| {
            let earlier = first.process(process.pid)?;
            let was_awaited = |lock: &Lock| first.locks.iter().any(|old| is_same(old, lock) && blocks(old, earlier));
            let lock = second.locks.iter().find(|lock| blocks(lock, process) && was_awaited(lock))?;
            Some(describe_lock(process, "is waiting for a lock on", lock))
        });
        blocked.or_else(|| self.polled_lock())
    }

    /// SQLite and most lock libraries try a lock and sleep, over and over, so the kernel lists no waiter.
    fn polled_lock(&self) -> Option<Finding<'a>> {
        let (first, second) = (&self.samples.first, &self.samples.second);
        let mut polling =
            self.samples.threads().filter(|thread| thread.after.is_in_timed_sleep() && thread.sleeps() > 0);
        polling.find_map(|thread| {
            let process = thread.process;
            let has_open =
                |lock: &Lock| process.files.iter().any(|file| (file.device, file.inode) == (lock.device, lock.inode));
            let is_anothers = |lock: &Lock| lock.holder_program.is_some() && lock.holder != Some(process.pid);
            let mut lasting = second.locks.iter().filter(|lock| first.locks.iter().any(|old| is_same(old, lock)));
            let lock = lasting.find(|lock| lock.is_exclusive && is_anothers(lock) && has_open(lock))?;
            Some(describe_lock(process, "keeps sleeping and waking while it has open the locked file", lock))
        })
    }

    pub fn network(&self) -> Option<Finding<'a>> {
        let waiting = self.silent_connections().filter(|connection| self.awaits_peer(connection));
        // A connection attempt has no date, so a request that is known to be part of the hang goes before it.
        let connection = waiting.min_by_key(|connection| (connection.is_connecting, connection.last_sent))?;
        let peer = connection.peer;
        let predicate = if connection.is_connecting {
            format!("is connecting to {peer}, which has not answered")
        } else if connection.is_retransmitting {
            format!("keeps resending to {peer}, which does not acknowledge it")
        } else {
            let ago = units::duration(self.samples.second.at - connection.last_sent);
            format!("sent to {peer} {ago} ago, and has heard nothing from it since")
        };
        let process = self.samples.second.process(connection.pid)?;
        Some(Finding { kind: DiagnosisKind::WaitingForNetwork, process, predicate })
    }

    /// Finds the connection that was used last during the hang. It proves nothing, but it is where to look next: a TLS
    /// server that never answers still sends its session tickets after the request.
    pub fn last_used_connection(&self) -> Option<&'a Connection> {
        let used = self.silent_connections().filter(|connection| self.was_used_in_hang(connection));
        used.max_by_key(|connection| connection.last_sent)
    }

    /// Lists the connections on which nothing moved between the samples.
    fn silent_connections(&self) -> impl Iterator<Item = &'a Connection> {
        let progress = |it: &Connection| (it.inode, it.is_connecting, it.bytes_acknowledged, it.bytes_received);
        let earlier = &self.samples.first.connections;
        let connections = self.samples.second.connections.iter();
        connections.filter(move |connection| earlier.iter().any(|old| progress(old) == progress(connection)))
    }

    fn was_used_in_hang(&self, connection: &Connection) -> bool {
        connection.last_sent + TICK >= self.hang.since
    }

    fn awaits_peer(&self, connection: &Connection) -> bool {
        // Each retransmission counts as a send, which hides how long the wait has been.
        let has_waited = self.samples.second.at - connection.last_sent >= self.shortest_wait();
        let has_lasted = has_waited || connection.is_retransmitting;
        connection.is_connecting || (sent_last(connection) && self.was_used_in_hang(connection) && has_lasted)
    }
}

/// Says whether the last data on a connection went out, and did not come in.
fn sent_last(connection: &Connection) -> bool {
    let Connection { last_sent, last_received, last_acknowledged, .. } = *connection;
    // If both fall in one tick, a later bare acknowledgement shows that the peer had no reply to send it with.
    let acknowledged_alone = last_acknowledged > last_sent && last_acknowledged - last_sent <= LONGEST_DELAYED_ACK;
    let is_later = last_sent > last_received || (last_sent == last_received && acknowledged_alone);
    connection.has_sent && (connection.bytes_received == 0 || is_later)
}

fn is_same(one: &Lock, other: &Lock) -> bool {
    (one.device, one.inode, one.holder) == (other.device, other.inode, other.holder)
}

/// The device is not compared, since btrfs and overlayfs give `stat` another than they give `/proc/locks`.
fn file_of<'a>(lock: &Lock, process: &'a Process) -> Option<&'a OpenFile> {
    process.files.iter().find(|file| file.inode == lock.inode)
}

fn blocks(lock: &Lock, process: &Process) -> bool {
    let is_unnamed_waiter = lock.waiters.contains(&None)
        && file_of(lock, process).is_some()
        && process.threads.iter().any(Thread::is_blocked_on_a_lock);
    is_unnamed_waiter || lock.waiters.contains(&Some(process.pid))
}

fn describe_lock<'a>(process: &'a Process, waits: &str, lock: &Lock) -> Finding<'a> {
    let file = file_of(lock, process)
        .map_or_else(|| format!("the file with inode {}", lock.inode), |file| file.path.display().to_string());
    let holder = match (lock.holder, &lock.holder_program) {
        (Some(pid), Some(program)) => format!("which {program} (pid {pid}) holds"),
        (Some(pid), None) => format!("which pid {pid} took before it ended, and passed on to another process"),
        (None, _) => "whose holder the kernel does not name".into(),
    };
    Finding { kind: DiagnosisKind::WaitingForLock, process, predicate: format!("{waits} {file}, {holder}") }
}
