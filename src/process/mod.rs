//! Spawns, measures and ends process trees. Nothing else spawns or waits for the supervisor's children.
//!
//! A tree is its leader's session, their descendants, the orphans that carry its marker in their environment, and the
//! container of a `docker run`, with all in its [`cgroup`] if it has one.
//! The [`table`] holds what is known of each, with the deadlines for ending it as data.
//! The [`reaper`] task reaps children and acts on those deadlines, and the [`watchdog`] takes over if we are killed.

mod cgroup;
mod cidfile_folder;
mod command;
mod container;
mod cpu;
mod exec;
mod host;
mod launch;
mod leftovers;
mod memory;
mod oom;
mod reaper;
mod record;
mod saved;
mod scan;
mod table;
#[cfg(test)]
mod tests;
mod tree;
mod trees_lock;
mod watchdog;

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use crate::model::TreeSample;
use crate::sys::paths::StateDir;
use crate::sys::{clock, shortage, task};
use cgroup::Delegation;
use cpu::CpuMeter;
pub use cpu::{ThreadTimes, from_ticks, thread_ids};
pub use exec::{inheritable_file, own_path};
pub use host::host_memory;
pub use launch::{Pipes, Spec, leave_session, locate, raise_descriptor_limit};
use memory::MemoryMeter;
use oom::KillCounter;
use record::{Role, SignalTimes, TreeRecord};
pub use saved::{SavedProcesses, SavedProcesses as Saved, SavedTreeId};
use scan::Scanner;
use table::TreeTable;
pub use tree::{Exit, Tree, TreeId};
use watchdog::Watchdog;
pub use watchdog::watchdog_main;

/// A tree that was given no grace of its own has this long between SIGTERM and SIGKILL.
const DEFAULT_GRACE: Duration = Duration::from_secs(1);

/// A handle to all the trees of this process. Its clones share them.
#[derive(Clone)]
pub struct Processes(Arc<Shared>);

struct Shared {
    table: Mutex<TreeTable>,
    /// This is held while `/proc` is read, so it must never be locked on the runtime's thread. It is locked before
    /// `table`.
    scanner: Mutex<Scanner>,
    memory: Mutex<MemoryMeter>,
    cpu: Mutex<CpuMeter>,
    oom_kills: Mutex<KillCounter>,
    /// This tells the reaper that a deadline has moved.
    changed: Notify,
    runtime: tokio::runtime::Handle,
}

/// Says which children of this process are ours to manage.
enum Mode {
    /// We inherit orphans, reap every child and keep a watchdog, with which we share the lock of [`trees_lock`].
    AllChildren { trees_lock: Option<File>, delegation: Option<Delegation> },
    /// We touch only what we spawned.
    SpawnedOnly,
}

impl Processes {
    /// Takes charge of all children of this process, whose binary must answer to `watchdog` with [`watchdog_main`].
    pub fn start() -> io::Result<Self> {
        Self::new(Mode::AllChildren { trees_lock: None, delegation: None }, Vec::new(), None)
    }

    /// Does what [`Self::start`] does, once the trees of the last supervisor of this state folder are gone. This blocks.
    pub fn succeed(state: &StateDir) -> io::Result<Self> {
        scan::check_proc()?;
        // If the file cannot be made, a moment's overlap is better than no supervisor.
        let trees_lock = trees_lock::take(&state.trees_lock_file())
            .inspect_err(|error| log::debug!("starting without the trees' lock: {error}"));
        let mut warnings = Vec::from_iter(leftovers::end(&leftovers::file(state)));
        let delegation = Delegation::take().unwrap_or_else(|error| {
            warnings.push(format!("servers get no cgroups of their own, although ours is delegated: {error}"));
            None
        });
        log::debug!("the cgroup that is delegated to us is {delegation:?}");
        let processes = Self::new(Mode::AllChildren { trees_lock: trees_lock.ok(), delegation }, Vec::new(), None)?;
        warnings.into_iter().for_each(|warning| processes.0.table.lock().warn(warning));
        Ok(processes)
    }

    /// From now on, keeps the list of trees that [`Self::succeed`] reads.
    pub fn keep_listed_in(&self, state: &StateDir) {
        let (processes, file) = (self.clone(), leftovers::file(state));
        task::keep_running(move || leftovers::keep_writing(processes.clone(), file.clone()));
    }

    /// Keeps no watchdog and leaves other code's children alone, as a test must.
    pub fn without_watchdog() -> io::Result<Self> {
        Self::new(Mode::SpawnedOnly, Vec::new(), None)
    }

    fn new(mode: Mode, trees: Vec<TreeRecord>, watchdog: Option<Watchdog>) -> io::Result<Self> {
        scan::check_proc()?;
        let subreaper = matches!(mode, Mode::AllChildren { .. }).then(rustix::process::getpid);
        if subreaper.is_some() {
            rustix::process::set_child_subreaper(subreaper)?;
        }
        let child_signals = signal(SignalKind::child())?;
        let processes = Self(Arc::new(Shared {
            table: Mutex::new(TreeTable::new(mode, trees, watchdog)),
            scanner: Mutex::new(Scanner::new(subreaper)),
            memory: Mutex::default(),
            cpu: Mutex::new(CpuMeter::new(clock::since_boot())),
            oom_kills: Mutex::new(KillCounter::open()),
            changed: Notify::new(),
            runtime: tokio::runtime::Handle::current(),
        }));
        tokio::spawn(reaper::run(processes.clone(), child_signals));
        Ok(processes)
    }

    /// Starts a server. It runs until [`Tree::end`], [`Tree::terminate`] or [`Self::shutdown`].
    /// A moment's shortage of processes or descriptors only delays it.
    pub async fn spawn(&self, spec: &Spec) -> io::Result<(Tree, Pipes)> {
        shortage::retry("start a server", || self.try_spawn(spec)).await.map_err(|error| launch::explain(error, spec))
    }

    fn try_spawn(&self, spec: &Spec) -> io::Result<(Tree, Pipes)> {
        // A server may be killed before it is first measured.
        self.0.oom_kills.lock().poll(clock::now());
        let mut spec = spec.clone();
        let container = container::Container::prepare(&mut spec)?;
        let has_container = container.is_some();
        let (tree, pipes) = self.launch(&spec, TreeRecord { container, ..TreeRecord::new(Role::Server)? })?;
        if has_container {
            self.0.runtime.spawn(container::discover(self.clone(), tree.id()));
        }
        Ok((tree, pipes))
    }

    fn launch(&self, spec: &Spec, record: TreeRecord) -> io::Result<(Tree, Pipes)> {
        let id = record.id;
        let mut table = self.0.table.lock();
        let pipes = table.launch(spec, record)?;
        let tree = table.handle(self, id).ok_or(io::ErrorKind::NotFound)?;
        self.0.changed.notify_one();
        Ok((tree, pipes))
    }

    /// Returns `None` once the tree is gone.
    pub fn tree(&self, id: TreeId) -> Option<Tree> {
        self.0.table.lock().handle(self, id)
    }

    /// Measures each server's tree. This blocks, and gives nothing while `/proc` cannot be read.
    pub fn measure(&self) -> Vec<(TreeId, TreeSample)> {
        let Ok(trees) = self.scan(|record| record.role == Role::Server) else { return Vec::new() };
        let trees: Vec<_> = trees.into_iter().map(|(id, found)| (id, found.into_all())).collect();
        let now = clock::now();
        self.0.oom_kills.lock().poll(now);
        let times = self.0.cpu.lock().measure(&trees, now, cpu::total_wait);
        let sizes = self.0.memory.lock().measure(trees, now, scan::proportional_size);
        let sample = |(id, mapped_bytes)| {
            let times = times.get(&id)?;
            let cgroup = self.0.table.lock().cgroup(id);
            let memory_bytes = cgroup.and_then(|cgroup| cgroup.held_memory()).unwrap_or(0).max(mapped_bytes);
            Some((id, TreeSample { memory_bytes, cpu: times.cpu, runnable: times.runnable }))
        };
        sizes.into_iter().filter_map(sample).collect()
    }

    /// Takes the warnings since the last call, such as of a process that would not die or a container that could not be
    /// removed.
    pub fn take_warnings(&self) -> Vec<String> {
        self.0.table.lock().take_warnings()
    }

    /// Ends whatever still runs. No server starts afterwards.
    pub async fn shutdown(&self) {
        self.0.table.lock().close();
        // Servers go first, since removing a container takes a command of our own.
        for role in [Role::Server, Role::Command] {
            let trees = self.0.table.lock().handles(self, role);
            trees.iter().for_each(|tree| tree.begin_terminate(DEFAULT_GRACE));
            for tree in trees {
                tree.gone().await;
            }
        }
        self.0.table.lock().kill_watchdog();
    }

    fn schedule(&self, id: TreeId, wait: Duration, grace: Duration) {
        self.0.table.lock().schedule(id, SignalTimes::after(wait, grace));
        self.0.changed.notify_one();
    }

    /// Finds the live processes of the chosen trees, and remembers them. This blocks.
    fn scan(&self, chosen: impl Fn(&TreeRecord) -> bool) -> io::Result<Vec<(TreeId, scan::FoundMembers)>> {
        let mut scanner = self.0.scanner.lock();
        let known_trees: Vec<_> =
            self.0.table.lock().records().filter(|tree| chosen(tree)).map(TreeRecord::known_members).collect();
        let trees = scanner.scan(&known_trees).inspect_err(|error| {
            if !shortage::note("read /proc", error) {
                log::debug!("cannot read /proc: {error}");
            }
        })?;
        let mut table = self.0.table.lock();
        trees.iter().for_each(|(id, found)| table.remember(*id, found));
        Ok(trees)
    }
}
