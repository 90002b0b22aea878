//! What is known of each tree. Every change is passed on to the watchdog.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, wait, waitpid};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::census::{self, Claim, Found, Identity, MARKER};
use super::container::Container;
use super::watchdog::{Notice, Watchdog};
use super::{Custody, Exit, Pipes, Processes, Spec, Tree, TreeId, launch};
use crate::model::Moment;
use crate::sys::clock;

const MAX_WARNINGS: usize = 64;
/// A watchdog that keeps dying is not restarted faster than this.
const WATCHDOG_PACE: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub id: TreeId,
    pub role: Role,
    /// The leader's, or 0 until it is born.
    pub pid: i32,
    pub exit: Option<Exit>,
    /// The leader, until its session is seen to be empty.
    pub session: Option<Identity>,
    /// As last seen. They stay members whatever session, parent or environment they take on.
    pub members: Vec<Identity>,
    pub container: Option<Container>,
    pub schedule: Option<Schedule>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Role {
    Server,
    /// A short command of our own.
    Errand,
}

/// When a tree that is to end gets its signals.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Schedule {
    pub terminate: Moment,
    pub kill: Moment,
}

impl Schedule {
    pub fn after(wait: Duration, grace: Duration) -> Self {
        let terminate = clock::now() + wait;
        Self { terminate, kill: terminate + grace }
    }

    fn earliest(self, other: Self) -> Self {
        Self { terminate: self.terminate.min(other.terminate), kill: self.kill.min(other.kill) }
    }
}

impl Record {
    pub fn new(role: Role) -> io::Result<Self> {
        let id = TreeId(getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?);
        Ok(Self { id, role, pid: 0, exit: None, session: None, members: Vec::new(), container: None, schedule: None })
    }

    pub fn born(&mut self, pid: i32) {
        self.pid = pid;
        self.session = census::identify(pid);
        self.members = self.session.into_iter().collect();
    }

    pub fn claim(&self) -> Claim {
        let container_init = self.container.as_ref().and_then(|container| container.init);
        Claim { id: self.id, session: self.session, members: self.members.clone(), container_init }
    }

    /// The leader's pid, while it cannot be anyone else's because we have not reaped it.
    fn unreaped(&self) -> Option<Pid> {
        Pid::from_raw(self.pid).filter(|_| self.exit.is_none())
    }
}

struct Entry {
    record: Record,
    exit: watch::Sender<Option<Exit>>,
}

impl From<Record> for Entry {
    fn from(record: Record) -> Self {
        Self { exit: watch::Sender::new(record.exit), record }
    }
}

impl Entry {
    fn exited(&mut self, exit: Exit) {
        self.record.exit = Some(exit);
        self.exit.send_replace(Some(exit));
    }
}

pub struct Ledger {
    custody: Custody,
    trees: BTreeMap<TreeId, Entry>,
    watchdog: Option<Watchdog>,
    next_watchdog: Moment,
    closed: bool,
    warnings: Vec<String>,
}

impl Ledger {
    pub fn new(custody: Custody, trees: Vec<Record>, inherited: Option<Watchdog>) -> Self {
        let trees = trees.into_iter().map(|record| (record.id, record.into())).collect();
        let mut ledger =
            Self { custody, trees, watchdog: None, next_watchdog: Moment::ZERO, closed: false, warnings: Vec::new() };
        // The previous binary's watchdog covers the gap, and then goes: it would keep that whole binary in memory.
        ledger.guard();
        if let Some(inherited) = inherited {
            inherited.dismiss();
        }
        ledger
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.trees.values().map(|entry| &entry.record)
    }

    pub fn record(&self, id: TreeId) -> Option<&Record> {
        self.trees.get(&id).map(|entry| &entry.record)
    }

    pub fn handle(&self, processes: &Processes, id: TreeId) -> Option<Tree> {
        let Entry { record, exit } = self.trees.get(&id)?;
        Some(Tree { id, pid: record.pid.unsigned_abs(), exit: exit.subscribe(), processes: processes.clone() })
    }

    pub fn handles(&self, processes: &Processes, role: Role) -> Vec<Tree> {
        self.records().filter(|tree| tree.role == role).filter_map(|tree| self.handle(processes, tree.id)).collect()
    }

    pub fn launch(&mut self, spec: &Spec, record: Record) -> io::Result<Pipes> {
        let id = record.id;
        self.trees.insert(id, record.into());
        self.start_leader(spec, id).map_err(|error| {
            self.remove(id);
            launch::explain(error, spec)
        })
    }

    fn start_leader(&mut self, spec: &Spec, id: TreeId) -> io::Result<Pipes> {
        let record = self.record(id).ok_or(io::ErrorKind::NotFound)?;
        if self.closed && record.role == Role::Server {
            return Err(io::Error::other("the supervisor is stopping"));
        }
        let mut command = launch::command(spec);
        // What a container runtime leaves in the background serves its other containers too.
        match record.container {
            Some(_) => command.env_remove(MARKER),
            None => command.env(MARKER, id.0.to_string()),
        };
        self.publish(id);
        if let Some(watchdog) = self.ensure_watchdog()? {
            watchdog.announce_birth(&mut command, id)?;
        }
        let child = command.spawn()?;
        drop(command);
        self.update(id, |record| record.born(child.id().cast_signed()));
        Pipes::of(child)
    }

    pub fn update(&mut self, id: TreeId, change: impl FnOnce(&mut Record)) {
        if let Some(entry) = self.trees.get_mut(&id) {
            change(&mut entry.record);
            self.publish(id);
        }
    }

    pub fn remember(&mut self, id: TreeId, found: &Found) {
        let Some(record) = self.record(id) else { return };
        let members: Vec<_> = found.members.iter().map(|member| member.identity).collect();
        let session = record.session.filter(|_| found.session_lives || record.exit.is_none());
        if (&members, session) != (&record.members, record.session) {
            self.update(id, |record| (record.members, record.session) = (members, session));
        }
    }

    /// A later call can bring the end forward, and never put it off.
    pub fn schedule(&mut self, id: TreeId, schedule: Schedule) {
        if let Some(Entry { record, .. }) = self.trees.get_mut(&id) {
            record.schedule = Some(record.schedule.map_or(schedule, |earlier| earlier.earliest(schedule)));
        }
    }

    /// Needs no descriptor, but reaches only the leader's process group.
    pub fn signal_group(&self, id: TreeId, signal: Signal) {
        if let Some(leader) = self.record(id).and_then(Record::unreaped) {
            let _ = kill_process_group(leader, signal);
        }
    }

    /// Tells those who wait that the tree is gone.
    pub fn remove(&mut self, id: TreeId) {
        if let Some(container) = self.trees.remove(&id).and_then(|entry| entry.record.container) {
            container.discard_files();
        }
        self.publish(id);
    }

    pub fn reap(&mut self) {
        if matches!(self.custody, Custody::Guest) {
            return self.reap_leaders();
        }
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            self.watchdog.take_if(|watchdog| watchdog.pid() == pid);
            if let Some(entry) = self.trees.values_mut().find(|entry| entry.record.unreaped() == Some(pid)) {
                entry.exited(status.into());
            }
        }
    }

    fn reap_leaders(&mut self) {
        for entry in self.trees.values_mut() {
            match entry.record.unreaped().map(|leader| waitpid(Some(leader), WaitOptions::NOHANG)) {
                Some(Ok(Some((_, status)))) => entry.exited(status.into()),
                Some(Err(Errno::CHILD)) => entry.exited(Exit::Unknown),
                _ => {}
            }
        }
    }

    pub fn close(&mut self) {
        self.closed = true;
    }

    pub fn warn(&mut self, warning: String) {
        if self.warnings.len() < MAX_WARNINGS && !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    pub fn tenancy(&self) -> Option<&File> {
        match &self.custody {
            Custody::Sole { tenancy } => tenancy.as_ref(),
            Custody::Guest => None,
        }
    }

    pub fn watchdog(&self) -> Option<&Watchdog> {
        self.watchdog.as_ref()
    }

    pub fn dismiss_watchdog(&mut self) {
        if let Some(watchdog) = self.watchdog.take() {
            watchdog.dismiss();
        }
    }

    /// Replaces a watchdog that has died. Returns when to try again, if there is none yet.
    pub fn guard(&mut self) -> Option<Moment> {
        if matches!(self.custody, Custody::Guest) || self.trees.is_empty() || self.watchdog.is_some() {
            return None;
        }
        let replaced = clock::now() >= self.next_watchdog && self.ensure_watchdog().is_ok();
        (!replaced).then_some(self.next_watchdog)
    }

    fn ensure_watchdog(&mut self) -> io::Result<Option<&Watchdog>> {
        if matches!(self.custody, Custody::Sole { .. }) && self.watchdog.is_none() {
            self.next_watchdog = clock::now() + WATCHDOG_PACE;
            self.watchdog = Some(Watchdog::start(self.records(), self.tenancy())?);
        }
        Ok(self.watchdog.as_ref())
    }

    fn publish(&mut self, id: TreeId) {
        let Some(watchdog) = &self.watchdog else { return };
        let notice = self.record(id).map_or(Notice::Gone(id), |record| Notice::Tree(Box::new(record.clone())));
        if watchdog.tell(&notice).is_err() {
            self.dismiss_watchdog();
        }
    }
}
