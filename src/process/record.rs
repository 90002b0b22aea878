//! What is known of one process tree.

use std::io;
use std::time::Duration;

use rustix::process::Pid;

use super::cgroup::Cgroup;
use super::container::Container;
use super::scan::{self, Identity, KnownMembers};
use super::{Exit, TreeId};
use crate::model::Moment;
use crate::sys::clock;

#[derive(Clone, Debug)]
pub struct TreeRecord {
    pub id: TreeId,
    pub role: Role,
    /// This is the leader's pid, or 0 until the leader has been spawned.
    pub pid: i32,
    /// This says how the leader ended, once it has been reaped.
    pub exit: Option<Exit>,
    /// This is the leader, until its session is seen to be empty.
    pub session: Option<Identity>,
    /// These processes were in the tree at the last scan. They stay members whatever session, parent or environment
    /// they take on.
    pub members: Vec<Identity>,
    pub container: Option<Container>,
    /// Every process in it is a member.
    pub cgroup: Option<Cgroup>,
    /// This is set once the tree is to end.
    pub schedule: Option<SignalTimes>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Server,
    /// The tree is a short command of our own.
    Command,
}

/// When a tree that is to end gets its signals.
#[derive(Clone, Copy, Debug)]
pub struct SignalTimes {
    pub terminate: Moment,
    pub kill: Moment,
}

impl SignalTimes {
    pub fn after(wait: Duration, grace: Duration) -> Self {
        let terminate = clock::now() + wait;
        Self { terminate, kill: terminate + grace }
    }

    pub fn earliest(self, other: Self) -> Self {
        Self { terminate: self.terminate.min(other.terminate), kill: self.kill.min(other.kill) }
    }
}

impl TreeRecord {
    pub fn new(role: Role) -> io::Result<Self> {
        let id = TreeId(getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?);
        Ok(Self {
            id,
            role,
            pid: 0,
            exit: None,
            session: None,
            members: Vec::new(),
            container: None,
            cgroup: None,
            schedule: None,
        })
    }

    pub fn set_leader(&mut self, pid: i32) {
        self.pid = pid;
        self.session = scan::identify(pid);
        self.members = self.session.into_iter().collect();
    }

    pub fn known_members(&self) -> KnownMembers {
        let container_init = self.container.as_ref().and_then(|container| container.init);
        KnownMembers {
            id: self.id,
            session: self.session,
            members: self.members.clone(),
            cgroup: self.cgroup.clone(),
            container_init,
        }
    }

    /// Gives the leader's pid for as long as we have not reaped it, since until then it cannot be anyone else's.
    pub fn unreaped(&self) -> Option<Pid> {
        if self.exit.is_none() { Pid::from_raw(self.pid) } else { None }
    }
}
