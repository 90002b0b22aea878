//! Spawns, measures and ends process trees. Nothing else spawns or waits for the supervisor's children.
//!
//! A tree is its leader's session, their descendants, the orphans that carry its marker in their environment, and the
//! container of a `docker run`. The [`ledger`] holds what is known of each, with the deadlines for ending it as data.
//! The [`keeper`] task reaps children and acts on those deadlines, and the [`watchdog`] takes over if we are killed.

mod census;
mod container;
mod errand;
mod gauge;
mod host;
mod image;
mod keeper;
mod launch;
mod ledger;
mod tenancy;
#[cfg(test)]
mod tests;
mod tree;
mod watchdog;

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use crate::sys::clock;
use crate::sys::descriptors::{Descriptors, Slot};
use census::Census;
use gauge::Gauge;
pub use host::host_memory;
pub use image::{inheritable_file, own_path};
pub use launch::{Pipes, Spec, leave_session, locate, raise_descriptor_limit};
use ledger::{Ledger, Record, Role, Schedule};
pub use tree::{Exit, Tree, TreeId};
pub use watchdog::watchdog_main;
use watchdog::{SavedWatchdog, Watchdog};

/// From SIGTERM to SIGKILL, for a tree that nobody gave a grace of its own.
const LAST_GRACE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Processes(Arc<Shared>);

struct Shared {
    ledger: Mutex<Ledger>,
    /// Held while `/proc` is read, so never taken on the runtime's thread. Taken before `ledger`.
    census: Mutex<Census>,
    gauge: Mutex<Gauge>,
    /// Tells the keeper that a deadline has moved.
    changed: Notify,
    runtime: tokio::runtime::Handle,
}

/// How much of this process is ours to manage.
enum Custody {
    /// We inherit orphans, reap every child and keep a watchdog, with which we share the lock of [`tenancy`].
    Sole { tenancy: Option<File> },
    /// We touch only what we spawned.
    Guest,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Saved {
    trees: Vec<Record>,
    watchdog: Option<SavedWatchdog>,
    tenancy: Option<Slot>,
    descriptor_limit: Option<u64>,
}

impl Processes {
    /// Takes charge of all children of this process, whose binary must answer to `watchdog` with [`watchdog_main`].
    pub fn start() -> io::Result<Self> {
        Self::new(Custody::Sole { tenancy: None }, Vec::new(), None)
    }

    /// [`Self::start`], once the trees of the last supervisor that used this lock file are gone. This blocks.
    pub fn succeed(lock_file: &Path) -> io::Result<Self> {
        // With no room for the file, a moment's overlap is better than no supervisor.
        Self::new(Custody::Sole { tenancy: tenancy::take(lock_file).ok() }, Vec::new(), None)
    }

    /// With no watchdog, and leaving other code's children alone, as a test must.
    pub fn unguarded() -> io::Result<Self> {
        Self::new(Custody::Guest, Vec::new(), None)
    }

    fn new(custody: Custody, trees: Vec<Record>, watchdog: Option<Watchdog>) -> io::Result<Self> {
        census::check_proc()?;
        let adopter = matches!(custody, Custody::Sole { .. }).then(rustix::process::getpid);
        if adopter.is_some() {
            rustix::process::set_child_subreaper(adopter)?;
        }
        let deaths = signal(SignalKind::child())?;
        let processes = Self(Arc::new(Shared {
            ledger: Mutex::new(Ledger::new(custody, trees, watchdog)),
            census: Mutex::new(Census::new(adopter)),
            gauge: Mutex::default(),
            changed: Notify::new(),
            runtime: tokio::runtime::Handle::current(),
        }));
        tokio::spawn(keeper::keep(processes.clone(), deaths));
        Ok(processes)
    }

    /// Starts a server. It runs until [`Tree::end`], [`Tree::terminate`] or [`Self::shutdown`].
    pub fn spawn(&self, spec: &Spec) -> io::Result<(Tree, Pipes)> {
        let mut spec = spec.clone();
        let container = container::Container::arrange(&mut spec)?;
        let has_container = container.is_some();
        let (tree, pipes) = self.launch(&spec, Record { container, ..Record::new(Role::Server)? })?;
        if has_container {
            self.0.runtime.spawn(container::discover(self.clone(), tree.id()));
        }
        Ok((tree, pipes))
    }

    fn launch(&self, spec: &Spec, record: Record) -> io::Result<(Tree, Pipes)> {
        let id = record.id;
        let mut ledger = self.0.ledger.lock();
        let pipes = ledger.launch(spec, record)?;
        let tree = ledger.handle(self, id).ok_or(io::ErrorKind::NotFound)?;
        self.0.changed.notify_one();
        Ok((tree, pipes))
    }

    /// `None` once the tree is gone.
    pub fn tree(&self, id: TreeId) -> Option<Tree> {
        self.0.ledger.lock().handle(self, id)
    }

    /// The memory of each server's tree, in bytes. This blocks, and gives nothing while `/proc` cannot be read.
    pub fn measure(&self) -> Vec<(TreeId, u64)> {
        let Ok(trees) = self.survey(|record| record.role == Role::Server) else { return Vec::new() };
        let trees = trees.into_iter().map(|(id, found)| (id, [found.members, found.contained].concat()));
        self.0.gauge.lock().measure(trees.collect(), clock::now(), census::proportional_size)
    }

    /// What went wrong since the last call: a process that would not die, a container that could not be removed.
    pub fn take_warnings(&self) -> Vec<String> {
        self.0.ledger.lock().take_warnings()
    }

    /// Ends whatever still runs. No server starts afterwards.
    pub async fn shutdown(&self) {
        self.0.ledger.lock().close();
        // Servers first, since it takes an errand to remove a container.
        for role in [Role::Server, Role::Errand] {
            let trees = self.0.ledger.lock().handles(self, role);
            trees.iter().for_each(|tree| tree.abandon(LAST_GRACE));
            for tree in trees {
                tree.gone().await;
            }
        }
        self.0.ledger.lock().dismiss_watchdog();
    }

    pub fn save(&self, descriptors: &mut Descriptors) -> io::Result<Saved> {
        let ledger = self.0.ledger.lock();
        Ok(Saved {
            trees: ledger.records().cloned().collect(),
            watchdog: ledger.watchdog().map(|watchdog| watchdog.save(descriptors)).transpose()?,
            tenancy: ledger.tenancy().map(|file| descriptors.keep(file)).transpose()?,
            descriptor_limit: launch::childrens_descriptor_limit(),
        })
    }

    pub fn restore(saved: Saved, descriptors: &mut Descriptors) -> io::Result<Self> {
        launch::set_childrens_descriptor_limit(saved.descriptor_limit);
        let watchdog = saved.watchdog.map(|saved| Watchdog::restore(saved, descriptors)).transpose()?;
        let contained: Vec<_> =
            saved.trees.iter().filter(|tree| tree.container.is_some()).map(|tree| tree.id).collect();
        let tenancy = saved.tenancy.map(|slot| descriptors.take(slot)).transpose()?.map(File::from);
        let processes = Self::new(Custody::Sole { tenancy }, saved.trees, watchdog)?;
        for id in contained {
            tokio::spawn(container::discover(processes.clone(), id));
        }
        Ok(processes)
    }

    fn schedule(&self, id: TreeId, wait: Duration, grace: Duration) {
        self.0.ledger.lock().schedule(id, Schedule::after(wait, grace));
        self.0.changed.notify_one();
    }

    /// Finds the live processes of the chosen trees, and remembers them. This blocks.
    fn survey(&self, chosen: impl Fn(&Record) -> bool) -> io::Result<Vec<(TreeId, census::Found)>> {
        let mut census = self.0.census.lock();
        let claims: Vec<_> = self.0.ledger.lock().records().filter(|tree| chosen(tree)).map(Record::claim).collect();
        let trees = census.take(&claims)?;
        let mut ledger = self.0.ledger.lock();
        trees.iter().for_each(|(id, found)| ledger.remember(*id, found));
        Ok(trees)
    }
}
