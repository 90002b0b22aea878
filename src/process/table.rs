//! The table of our process trees. It passes every change to a tree's members on to the watchdog.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Signal, WaitOptions, kill_process_group, wait, waitpid};
use tokio::sync::{Notify, watch};

use super::cgroup::{Cgroup, Delegation};
use super::record::{Role, SignalTimes, TreeRecord};
use super::scan::{FoundMembers, MARKER};
use super::watchdog::{Notice, Watchdog};
use super::{Exit, Mode, Pipes, Processes, Spec, Tree, TreeId, launch, oom};
use crate::model::Moment;
use crate::sys::{clock, shortage};

const MAX_WARNINGS: usize = 64;
/// A watchdog that keeps dying is not restarted faster than this.
const WATCHDOG_RESTART_GAP: Duration = Duration::from_millis(500);

struct Entry {
    record: TreeRecord,
    /// Dropping this tells those who wait that the tree is gone.
    exit: watch::Sender<Option<Exit>>,
}

impl From<TreeRecord> for Entry {
    fn from(record: TreeRecord) -> Self {
        Self { exit: watch::Sender::new(record.exit), record }
    }
}

impl Entry {
    fn exited(&mut self, exit: Exit) {
        log::debug!("pid {} {exit}", self.record.pid);
        self.record.exit = Some(exit);
        self.exit.send_replace(Some(exit));
    }
}

pub struct TreeTable {
    mode: Mode,
    trees: BTreeMap<TreeId, Entry>,
    watchdog: Option<Watchdog>,
    /// A watchdog that has died is not replaced before this time.
    next_watchdog: Moment,
    /// The supervisor is stopping, so no server may start.
    closed: bool,
    warnings: Vec<String>,
    changes: Arc<Notify>,
}

impl TreeTable {
    pub fn new(mode: Mode, trees: Vec<TreeRecord>, inherited: Option<Watchdog>) -> Self {
        let trees = trees.into_iter().map(|record| (record.id, record.into())).collect();
        let mut table = Self {
            mode,
            trees,
            watchdog: None,
            next_watchdog: Moment::ZERO,
            closed: false,
            warnings: Vec::new(),
            changes: Arc::default(),
        };
        // The previous binary's watchdog covers the gap, and then goes: it would keep that whole binary in memory.
        table.replace_dead_watchdog();
        if let Some(inherited) = inherited {
            inherited.kill();
        }
        table
    }

    pub fn records(&self) -> impl Iterator<Item = &TreeRecord> {
        self.trees.values().map(|entry| &entry.record)
    }

    pub fn record(&self, id: TreeId) -> Option<&TreeRecord> {
        self.trees.get(&id).map(|entry| &entry.record)
    }

    pub fn handle(&self, processes: &Processes, id: TreeId) -> Option<Tree> {
        let Entry { record, exit } = self.trees.get(&id)?;
        Some(Tree { id, pid: record.pid.unsigned_abs(), exit: exit.subscribe(), processes: processes.clone() })
    }

    pub fn handles(&self, processes: &Processes, role: Role) -> Vec<Tree> {
        self.records().filter(|tree| tree.role == role).filter_map(|tree| self.handle(processes, tree.id)).collect()
    }

    pub fn launch(&mut self, spec: &Spec, record: TreeRecord) -> io::Result<Pipes> {
        let id = record.id;
        self.trees.insert(id, record.into());
        self.start_leader(spec, id).inspect_err(|_| self.remove(id))
    }

    fn start_leader(&mut self, spec: &Spec, id: TreeId) -> io::Result<Pipes> {
        let record = self.record(id).ok_or(io::ErrorKind::NotFound)?;
        if self.closed && record.role == Role::Server {
            return Err(io::Error::other("the supervisor is stopping"));
        }
        let mut command = launch::command(spec);
        // A container's client gets no marker, since what the runtime leaves in the background serves its other
        // containers too.
        match record.container {
            Some(_) => command.env_remove(MARKER),
            None => command.env(MARKER, id.0.to_string()),
        };
        oom::offer_child(&mut command);
        // For the same reason it gets no cgroup, and the runtime gives the container one anyway.
        let needs_cgroup = record.role == Role::Server && record.container.is_none();
        let cgroup = if needs_cgroup { self.create_cgroup(id) } else { None };
        self.update(id, |record| record.cgroup.clone_from(&cgroup));
        if let Some(cgroup) = cgroup {
            cgroup.admit(&mut command)?;
        }
        if let Some(watchdog) = self.ensure_watchdog()? {
            watchdog.announce_spawn(&mut command, id)?;
        }
        let child = command.spawn()?;
        drop(command);
        log::debug!("spawned {} as pid {}", spec.program.display(), child.id());
        self.update(id, |record| record.set_leader(child.id().cast_signed()));
        Pipes::of(child)
    }

    fn create_cgroup(&mut self, id: TreeId) -> Option<Cgroup> {
        let created = self.delegation()?.create(id);
        created.inspect_err(|error| self.warn(format!("a server runs without a cgroup of its own: {error}"))).ok()
    }

    pub fn update(&mut self, id: TreeId, change: impl FnOnce(&mut TreeRecord)) {
        if let Some(entry) = self.trees.get_mut(&id) {
            change(&mut entry.record);
            self.publish(id);
        }
    }

    /// Stores what a scan has found of a tree.
    pub fn remember(&mut self, id: TreeId, found: &FoundMembers) {
        let Some(record) = self.record(id) else { return };
        let members: Vec<_> = found.members.iter().map(|member| member.identity).collect();
        let session = if found.session_lives || record.exit.is_none() { record.session } else { None };
        if members != record.members || session != record.session {
            log::debug!("the tree of pid {} now has {} live processes", record.pid, members.len());
            self.update(id, |record| {
                record.members = members;
                record.session = session;
            });
        }
    }

    /// Sets when a tree gets its signals. A later call can bring them forward, and never put them off.
    pub fn schedule(&mut self, id: TreeId, schedule: SignalTimes) {
        if let Some(Entry { record, .. }) = self.trees.get_mut(&id) {
            record.schedule = Some(record.schedule.map_or(schedule, |earlier| earlier.earliest(schedule)));
        }
    }

    /// Signals the leader's process group. This needs no descriptor, but misses any member that has left the group.
    pub fn signal_group(&self, id: TreeId, signal: Signal) {
        if let Some(leader) = self.record(id).and_then(TreeRecord::unreaped) {
            let _ = kill_process_group(leader, signal);
        }
    }

    pub fn cgroup(&self, id: TreeId) -> Option<Cgroup> {
        self.record(id)?.cgroup.clone()
    }

    /// Forgets a tree, which tells those who wait that it is gone.
    pub fn remove(&mut self, id: TreeId) {
        if let Some(Entry { record, .. }) = self.trees.remove(&id) {
            log::debug!("the tree of pid {} is gone", record.pid);
            record.container.iter().for_each(|container| container.discard_files());
            record.cgroup.iter().for_each(Cgroup::remove);
        }
        self.publish(id);
    }

    pub fn reap(&mut self) {
        if matches!(self.mode, Mode::SpawnedOnly) {
            return self.reap_leaders();
        }
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if self.watchdog.take_if(|watchdog| watchdog.pid == pid).is_some() {
                log::debug!("the watchdog {}", Exit::from(status));
            }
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

    pub fn trees_lock(&self) -> Option<&File> {
        match &self.mode {
            Mode::AllChildren { trees_lock, .. } => trees_lock.as_ref(),
            Mode::SpawnedOnly => None,
        }
    }

    pub fn delegation(&self) -> Option<&Delegation> {
        match &self.mode {
            Mode::AllChildren { delegation, .. } => delegation.as_ref(),
            Mode::SpawnedOnly => None,
        }
    }

    /// This is notified whenever a tree or its members change.
    pub fn changes(&self) -> Arc<Notify> {
        self.changes.clone()
    }

    pub fn watchdog(&self) -> Option<&Watchdog> {
        self.watchdog.as_ref()
    }

    pub fn kill_watchdog(&mut self) {
        if let Some(watchdog) = self.watchdog.take() {
            watchdog.kill();
        }
    }

    /// Replaces a watchdog that has died. Returns when to try again, if there is none yet.
    pub fn replace_dead_watchdog(&mut self) -> Option<Moment> {
        if matches!(self.mode, Mode::SpawnedOnly) || self.trees.is_empty() || self.watchdog.is_some() {
            return None;
        }
        if clock::now() >= self.next_watchdog {
            let error = self.ensure_watchdog().err()?;
            shortage::note("replace its watchdog", &error);
        }
        Some(self.next_watchdog)
    }

    fn ensure_watchdog(&mut self) -> io::Result<Option<&Watchdog>> {
        if matches!(self.mode, Mode::AllChildren { .. }) && self.watchdog.is_none() {
            self.next_watchdog = clock::now() + WATCHDOG_RESTART_GAP;
            self.watchdog = Some(Watchdog::start(self.records(), self.trees_lock())?);
        }
        Ok(self.watchdog.as_ref())
    }

    /// Tells the watchdog of a tree's present state. One that cannot be told is ended, and the reaper replaces it.
    fn publish(&mut self, id: TreeId) {
        self.changes.notify_one();
        let Some(watchdog) = &self.watchdog else { return };
        let notice = self.record(id).map_or(Notice::Gone(id.into()), Notice::of);
        if let Err(error) = watchdog.tell(&notice) {
            log::debug!("replacing the watchdog, as it cannot be told of a change: {error}");
            self.kill_watchdog();
        }
    }
}
