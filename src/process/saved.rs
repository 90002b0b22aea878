//! The process trees' part of an upgrade's handover.
//!
//! These types fix the JSON, so their fields and variants keep the names of the first release whatever the live
//! types call them. They may only gain `#[serde(default)]` fields.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::PathBuf;

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::cgroup::{Cgroup, Delegation};
use super::container::{self, Container};
use super::record::{Role, SignalTimes, TreeRecord};
use super::scan::Identity;
use super::watchdog::Watchdog;
use super::{Exit, Mode, Processes, TreeId, launch, oom};
use crate::model::Moment;
use crate::sys::descriptors::{Descriptors, Slot};

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedProcesses {
    trees: Vec<SavedTree>,
    watchdog: Option<SavedWatchdog>,
    #[serde(rename = "tenancy")]
    trees_lock: Option<Slot>,
    descriptor_limit: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    delegation: Option<PathBuf>,
}

impl Processes {
    pub fn save(&self, descriptors: &mut Descriptors) -> io::Result<SavedProcesses> {
        let table = self.0.table.lock();
        Ok(SavedProcesses {
            trees: table.records().map(Into::into).collect(),
            watchdog: table.watchdog().map(|watchdog| watchdog.save(descriptors)).transpose()?,
            trees_lock: table.trees_lock().map(|file| descriptors.keep(file)).transpose()?,
            descriptor_limit: launch::childrens_descriptor_limit(),
            delegation: table.delegation().map(|delegation| delegation.0.clone()),
        })
    }

    /// Takes over the previous binary's trees. One that was being ended keeps the times of its signals.
    pub fn restore(saved: SavedProcesses, descriptors: &mut Descriptors) -> io::Result<Self> {
        launch::set_childrens_descriptor_limit(saved.descriptor_limit);
        let watchdog = saved.watchdog.map(|saved| Watchdog::restore(saved, descriptors)).transpose()?;
        let trees: Vec<TreeRecord> = saved.trees.into_iter().map(Into::into).collect();
        let with_containers: Vec<_> =
            trees.iter().filter(|tree| tree.container.is_some()).map(|tree| tree.id).collect();
        let trees_lock = saved.trees_lock.map(|slot| descriptors.take(slot)).transpose()?.map(File::from);
        log::debug!("taking over {} process trees from the previous binary", trees.len());
        trees.iter().flat_map(|tree| &tree.members).for_each(|member| oom::offer_running(*member));
        let delegation = saved.delegation.map(Delegation);
        let processes = Self::new(Mode::AllChildren { trees_lock, delegation }, trees, watchdog)?;
        for id in with_containers {
            tokio::spawn(container::discover(processes.clone(), id));
        }
        Ok(processes)
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedWatchdog {
    pid: i32,
    #[serde(rename = "lifeline")]
    socket: Slot,
}

impl Watchdog {
    fn save(&self, descriptors: &mut Descriptors) -> io::Result<SavedWatchdog> {
        Ok(SavedWatchdog { pid: self.pid.as_raw_pid(), socket: descriptors.keep(&self.socket)? })
    }

    fn restore(saved: SavedWatchdog, descriptors: &mut Descriptors) -> io::Result<Self> {
        let pid = Pid::from_raw(saved.pid.max(0)).ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self { pid, socket: descriptors.take(saved.socket)?.into() })
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SavedTreeId(u64);

impl From<TreeId> for SavedTreeId {
    fn from(id: TreeId) -> Self {
        Self(id.0)
    }
}

impl From<SavedTreeId> for TreeId {
    fn from(saved: SavedTreeId) -> Self {
        Self(saved.0)
    }
}

/// The watchdog and the next supervisor are told of a tree in this form too.
#[derive(Debug, Serialize, Deserialize)]
pub struct SavedTree {
    id: SavedTreeId,
    role: SavedRole,
    pid: i32,
    exit: Option<SavedExit>,
    session: Option<SavedIdentity>,
    members: Vec<SavedIdentity>,
    container: Option<SavedContainer>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cgroup: Option<PathBuf>,
    schedule: Option<SavedSignalTimes>,
}

#[derive(Debug, Serialize, Deserialize)]
enum SavedRole {
    Server,
    #[serde(rename = "Errand")]
    Command,
}

#[derive(Debug, Serialize, Deserialize)]
enum SavedExit {
    Status(i32),
    Signal(i32),
    Unknown,
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedSignalTimes {
    terminate: Moment,
    kill: Moment,
}

impl From<&TreeRecord> for SavedTree {
    fn from(tree: &TreeRecord) -> Self {
        Self {
            id: tree.id.into(),
            role: match tree.role {
                Role::Server => SavedRole::Server,
                Role::Command => SavedRole::Command,
            },
            pid: tree.pid,
            exit: tree.exit.map(|exit| match exit {
                Exit::Status(status) => SavedExit::Status(status),
                Exit::Signal(signal) => SavedExit::Signal(signal),
                Exit::Unknown => SavedExit::Unknown,
            }),
            session: tree.session.map(Into::into),
            members: tree.members.iter().copied().map(Into::into).collect(),
            container: tree.container.clone().map(Into::into),
            cgroup: tree.cgroup.as_ref().map(|cgroup| cgroup.0.clone()),
            schedule: tree.schedule.map(|times| SavedSignalTimes { terminate: times.terminate, kill: times.kill }),
        }
    }
}

impl From<SavedTree> for TreeRecord {
    fn from(saved: SavedTree) -> Self {
        Self {
            id: saved.id.into(),
            role: match saved.role {
                SavedRole::Server => Role::Server,
                SavedRole::Command => Role::Command,
            },
            pid: saved.pid,
            exit: saved.exit.map(|exit| match exit {
                SavedExit::Status(status) => Exit::Status(status),
                SavedExit::Signal(signal) => Exit::Signal(signal),
                SavedExit::Unknown => Exit::Unknown,
            }),
            session: saved.session.map(Into::into),
            members: saved.members.into_iter().map(Into::into).collect(),
            container: saved.container.map(Into::into),
            cgroup: saved.cgroup.map(Cgroup),
            schedule: saved.schedule.map(|times| SignalTimes { terminate: times.terminate, kill: times.kill }),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedIdentity {
    pid: i32,
    started: u64,
}

impl From<Identity> for SavedIdentity {
    fn from(identity: Identity) -> Self {
        Self { pid: identity.pid, started: identity.started }
    }
}

impl From<SavedIdentity> for Identity {
    fn from(saved: SavedIdentity) -> Self {
        Self { pid: saved.pid, started: saved.started }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedContainer {
    runtime: OsString,
    options: Vec<String>,
    env: Vec<(OsString, OsString)>,
    cwd: Option<OsString>,
    folder: OsString,
    own_cidfile: Option<OsString>,
    id: Option<String>,
    init: Option<SavedIdentity>,
}

impl From<Container> for SavedContainer {
    fn from(container: Container) -> Self {
        let Container { runtime, options, env, cwd, folder, own_cidfile, id, init } = container;
        Self { runtime, options, env, cwd, folder, own_cidfile, id, init: init.map(Into::into) }
    }
}

impl From<SavedContainer> for Container {
    fn from(saved: SavedContainer) -> Self {
        let SavedContainer { runtime, options, env, cwd, folder, own_cidfile, id, init } = saved;
        Self { runtime, options, env, cwd, folder, own_cidfile, id, init: init.map(Into::into) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The JSON is as the first release wrote it, and must never be changed to suit the code.
    #[test]
    fn a_tree_of_the_first_release_keeps_every_field() {
        let path = |byte: u8| json!({"Unix": [47, byte]});
        for (role, exit) in
            [("Server", json!({"Status": 3})), ("Errand", json!({"Signal": 9})), ("Server", json!("Unknown"))]
        {
            let released = json!({
                "id": u64::MAX, "role": role, "pid": 1, "exit": exit, "session": {"pid": 2, "started": 3},
                "members": [{"pid": 4, "started": 5}], "schedule": {"terminate": 6, "kill": 7},
                "container": {
                    "runtime": path(97), "options": ["--debug"], "env": [[path(98), path(255)]], "cwd": path(99),
                    "folder": path(100), "own_cidfile": path(101), "id": "abc", "init": {"pid": 8, "started": 9},
                },
            });
            let tree = TreeRecord::from(serde_json::from_value::<SavedTree>(released.clone()).unwrap());
            assert_eq!(serde_json::to_value(SavedTree::from(&tree)).unwrap(), released);
        }
    }
}
