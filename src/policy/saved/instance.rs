//! The saved form of one instance.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::breaker::SavedBreakers;
use super::change::SavedChange;
use super::phase::{SavedPendingStop, SavedPhase, SavedRetirement};
use crate::config::Config;
use crate::model::saved::{SavedCause, SavedKey, or_default};
use crate::model::{Moment, StopCause};
use crate::policy::InstanceId;
use crate::policy::instance::{History, Instance, MemorySize, OpenWork, OwnedTree, RestartBudget};
use crate::policy::keepalive::{Denied, Keepalive};

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedInstance {
    id: u64,
    key: SavedKey,
    phase: SavedPhase,
    since: Moment,
    generation: u64,
    departure: Option<SavedPendingStop>,
    yielding: bool,
    retired: Option<SavedRetirement>,
    connected: bool,
    tree: Option<SavedTree>,
    size: SavedSize,
    budget: SavedBudget,
    breakers: SavedBreakers,
    keepalive: SavedKeepalive,
    rate_limited_until: Option<Moment>,
    last_used: Option<Moment>,
    history: SavedHistory,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    change: Option<SavedChange>,
}

impl From<&Instance> for SavedInstance {
    fn from(instance: &Instance) -> Self {
        Self {
            id: instance.id.0,
            key: (&instance.key).into(),
            phase: instance.phase.into(),
            since: instance.since,
            generation: instance.generation,
            departure: instance.pending_stop.as_ref().map(Into::into),
            yielding: instance.making_room,
            retired: instance.retired.map(Into::into),
            connected: instance.connected,
            tree: instance.tree.map(Into::into),
            size: instance.size.into(),
            budget: instance.budget.into(),
            breakers: (&instance.breakers).into(),
            keepalive: (&instance.keepalive).into(),
            rate_limited_until: instance.rate_limited_until,
            last_used: instance.last_used,
            history: (&instance.history).into(),
            change: SavedChange::of(instance),
        }
    }
}

impl SavedInstance {
    /// An instance whose server has left the config is only waiting to stop, so default settings do for it.
    pub fn restore(self, config: &Config) -> Instance {
        let wanted = config.servers.get(self.key.server.as_str()).cloned().unwrap_or_default();
        let (settings, change) = self.change.unwrap_or_default().restore(wanted);
        Instance {
            id: InstanceId(self.id),
            settings,
            change,
            key: self.key.into(),
            phase: self.phase.into(),
            since: self.since,
            generation: self.generation,
            pending_stop: self.departure.map(Into::into),
            making_room: self.yielding,
            retired: self.retired.map(Into::into),
            connected: self.connected,
            tree: self.tree.map(Into::into),
            size: self.size.into(),
            budget: self.budget.into(),
            breakers: self.breakers.into(),
            keepalive: self.keepalive.into(),
            rate_limited_until: self.rate_limited_until,
            last_used: self.last_used,
            history: self.history.into(),
            work: OpenWork::default(),
            room: Default::default(),
            scheduled_at: None,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedTree {
    pid: Option<u32>,
    spawned: Moment,
}

impl From<OwnedTree> for SavedTree {
    fn from(tree: OwnedTree) -> Self {
        Self { pid: tree.pid, spawned: tree.spawned }
    }
}

impl From<SavedTree> for OwnedTree {
    fn from(saved: SavedTree) -> Self {
        Self { pid: saved.pid, spawned: saved.spawned }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedSize {
    measured: Option<u64>,
    settled: bool,
    known: Option<u64>,
}

impl From<MemorySize> for SavedSize {
    fn from(size: MemorySize) -> Self {
        Self { measured: size.measured, settled: size.measured_when_ready, known: size.known }
    }
}

impl From<SavedSize> for MemorySize {
    fn from(saved: SavedSize) -> Self {
        Self { measured: saved.measured, measured_when_ready: saved.settled, known: saved.known, ..Self::default() }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedBudget {
    failures: u32,
    last_start_failed: bool,
    evicted_for_it: Option<Moment>,
}

impl From<RestartBudget> for SavedBudget {
    fn from(budget: RestartBudget) -> Self {
        Self {
            failures: budget.failures,
            last_start_failed: budget.last_start_failed,
            evicted_for_it: budget.last_evicted_another,
        }
    }
}

impl From<SavedBudget> for RestartBudget {
    fn from(saved: SavedBudget) -> Self {
        Self {
            failures: saved.failures,
            last_start_failed: saved.last_start_failed,
            last_evicted_another: saved.evicted_for_it,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedKeepalive {
    last_heard: Moment,
    last_probed: Moment,
    misses: u32,
    #[serde(default, deserialize_with = "or_default")]
    last_ok: Option<(Moment, Duration)>,
    #[serde(default, deserialize_with = "or_default")]
    trend: Vec<Option<Duration>>,
    denied: Option<SavedDenied>,
}

#[derive(Debug, Serialize, Deserialize)]
enum SavedDenied {
    Everything,
    Calls,
}

impl From<&Keepalive> for SavedKeepalive {
    fn from(keepalive: &Keepalive) -> Self {
        Self {
            last_heard: keepalive.last_heard,
            last_probed: keepalive.last_probed,
            misses: keepalive.misses,
            last_ok: keepalive.last_ok,
            trend: keepalive.trend.iter().copied().collect(),
            denied: keepalive.denied.map(|denied| match denied {
                Denied::Everything => SavedDenied::Everything,
                Denied::Calls => SavedDenied::Calls,
            }),
        }
    }
}

impl From<SavedKeepalive> for Keepalive {
    fn from(saved: SavedKeepalive) -> Self {
        Self {
            last_heard: saved.last_heard,
            last_probed: saved.last_probed,
            probe: None,
            misses: saved.misses,
            last_ok: saved.last_ok,
            trend: saved.trend.into(),
            denied: saved.denied.map(|denied| match denied {
                SavedDenied::Everything => Denied::Everything,
                SavedDenied::Calls => Denied::Calls,
            }),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedHistory {
    #[serde(default, deserialize_with = "or_default")]
    restarts: u64,
    #[serde(default, deserialize_with = "or_default")]
    reconnects: u64,
    replacing: bool,
    linked: Option<Moment>,
    transport: Option<String>,
    protocol: Option<String>,
    cause: Option<String>,
    last_error: Option<SavedCause>,
}

impl From<&History> for SavedHistory {
    fn from(history: &History) -> Self {
        Self {
            restarts: history.restarts,
            reconnects: history.reconnects,
            replacing: history.replacing,
            linked: history.linked,
            transport: history.transport.as_deref().map(Into::into),
            protocol: history.protocol.as_deref().map(Into::into),
            cause: history.cause.as_ref().map(StopCause::to_string),
            last_error: history.last_error.as_ref().map(Into::into),
        }
    }
}

impl From<SavedHistory> for History {
    fn from(saved: SavedHistory) -> Self {
        Self {
            restarts: saved.restarts,
            reconnects: saved.reconnects,
            replacing: saved.replacing,
            linked: saved.linked,
            transport: saved.transport.map(Into::into),
            protocol: saved.protocol.map(Into::into),
            cause: saved.cause.as_deref().map(StopCause::from_sentence),
            last_error: saved.last_error.map(Into::into),
        }
    }
}
