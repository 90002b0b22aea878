//! Groups the servers that went bad at about the same time with the same error.

use std::collections::BTreeMap;
use std::time::Duration;

use super::fingerprint::Fingerprint;
use crate::model::{InstanceKey, Moment, ServerName};
use crate::snapshot::SharedCause;

/// A row names at most this many other servers, and counts the rest.
const MAX_NAMED: usize = 16;

/// The beginning of one of an instance's troubles, and the latest error of that trouble.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Onset {
    pub since: Moment,
    pub error: Fingerprint,
}

#[derive(Debug, Default)]
pub struct SharedCauses {
    /// Every instance that is going badly is here, even if it is alone in its group.
    pub members: BTreeMap<InstanceKey, Member>,
    /// This counts each group's instances by server.
    groups: BTreeMap<u64, BTreeMap<ServerName, usize>>,
    pub last_id: u64,
}

#[derive(Debug)]
pub struct Member {
    pub group: u64,
    onsets: Vec<Onset>,
}

impl SharedCauses {
    /// `onsets` is `None` for an instance that is well. One that shares a cause stays in its group until then, though
    /// its errors may change.
    pub fn update(&mut self, key: &InstanceKey, onsets: Option<Vec<Onset>>, window: Duration) {
        let Some(onsets) = onsets else { return self.leave(key) };
        if let Some(member) = self.members.get_mut(key) {
            let is_shared = self.groups.get(&member.group).is_some_and(|servers| servers.len() > 1);
            if is_shared || member.onsets == onsets {
                member.onsets = onsets;
                return;
            }
        }
        self.leave(key);
        let is_alike = |theirs: &Onset| {
            let is_close = |ours: &Onset| (ours.since - theirs.since).max(theirs.since - ours.since) <= window;
            onsets.iter().any(|ours| is_close(ours) && ours.error.matches(theirs.error))
        };
        let alike = self.members.values().find(|member| member.onsets.iter().any(is_alike));
        let group = alike.map_or(self.last_id + 1, |member| member.group);
        self.join(key, group, onsets);
    }

    pub fn join(&mut self, key: &InstanceKey, group: u64, onsets: Vec<Onset>) {
        self.last_id = self.last_id.max(group);
        *self.groups.entry(group).or_default().entry(key.server.clone()).or_default() += 1;
        self.members.insert(key.clone(), Member { group, onsets });
    }

    pub fn leave(&mut self, key: &InstanceKey) {
        let Some(Member { group, .. }) = self.members.remove(key) else { return };
        let Some(servers) = self.groups.get_mut(&group) else { return };
        match servers.get_mut(&key.server) {
            Some(instances @ 2..) => *instances -= 1,
            _ => drop(servers.remove(&key.server)),
        }
        if servers.is_empty() {
            self.groups.remove(&group);
        }
    }

    pub fn of(&self, key: &InstanceKey) -> Option<SharedCause> {
        let id = self.members.get(key)?.group;
        let servers = self.groups.get(&id)?;
        let others: Vec<_> = servers.keys().filter(|name| **name != key.server).take(MAX_NAMED).cloned().collect();
        let more = servers.len().saturating_sub(others.len() + 1);
        (!others.is_empty()).then_some(SharedCause { id, others, more })
    }
}
