//! The policy's part of an upgrade's handover.
//!
//! These types fix the JSON, so their fields and variants keep the names of the first release whatever the live
//! types call them. They may only gain `#[serde(default)]` fields. Calls, leases, probes and operators' requests are
//! not saved, because none of them outlives an upgrade.

mod agents;
mod breaker;
mod change;
mod instance;
mod phase;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use self::agents::SavedAgents;
use self::change::SavedFallback;
use self::instance::SavedInstance;
use super::holds::{ActiveHold, Holds};
use super::{Context, InstanceId, Life, Policy};
use crate::config::{Caps, Config};
use crate::model::Moment;
use crate::snapshot::saved::SavedHold;

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedPolicy {
    instances: BTreeMap<u64, SavedInstance>,
    cx: SavedContext,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    fallbacks: BTreeMap<String, SavedFallback>,
    #[serde(default, skip_serializing_if = "SavedAgents::is_empty")]
    agents: SavedAgents,
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedContext {
    holds: SavedHolds,
    counter: u64,
    seed: u64,
}

impl Policy {
    pub fn save(&self) -> SavedPolicy {
        SavedPolicy {
            fallbacks: self.cx.fallbacks.iter().map(|(server, one)| (server.as_str().into(), one.into())).collect(),
            instances: self.instances.iter().map(|(id, instance)| (id.0, instance.into())).collect(),
            agents: (&self.cx).into(),
            cx: SavedContext { holds: (&self.cx.holds).into(), counter: self.cx.counter, seed: self.cx.seed },
        }
    }

    /// Carries on from a saved state, and orders again whatever was under way. `config` is the one that was in force
    /// when it was saved, and `kept_link` tells which instances' links crossed the upgrade.
    ///
    /// The caller must then take the leases of unfinished tasks and questions again, and call `resume`.
    pub fn restore(
        saved: SavedPolicy,
        now: Moment,
        config: &Config,
        caps: Caps,
        kept_link: impl Fn(InstanceId) -> bool,
    ) -> Self {
        let mut policy = Self::from_saved(saved, config);
        policy.rebuild(now, config, caps, kept_link);
        policy
    }

    /// Gives exactly the state that was saved, which is not fit for use until `rebuild` has run.
    pub(super) fn from_saved(saved: SavedPolicy, config: &Config) -> Self {
        let fallbacks = saved.fallbacks.into_iter().map(|(server, one)| (server.into(), one.into())).collect();
        let instances = saved.instances.into_values().map(|instance| instance.restore(config));
        let SavedContext { holds, counter, seed } = saved.cx;
        let mut policy = Self {
            instances: instances.map(|instance| (instance.id, instance)).collect(),
            cx: Context { fallbacks, holds: holds.into(), counter, seed, ..Context::default() },
            ..Self::default()
        };
        saved.agents.restore(&mut policy, config);
        policy
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SavedLife {
    instance: u64,
    generation: u64,
}

impl From<Life> for SavedLife {
    fn from(life: Life) -> Self {
        Self { instance: life.instance.0, generation: life.generation }
    }
}

impl From<SavedLife> for Life {
    fn from(saved: SavedLife) -> Self {
        Self { instance: InstanceId(saved.instance), generation: saved.generation }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedHolds {
    by_server: BTreeMap<String, Vec<SavedActiveHold>>,
    /// The format has this field, but it is worked out again from the holds when they are restored.
    next_expiry: Option<Moment>,
}

impl From<&Holds> for SavedHolds {
    fn from(holds: &Holds) -> Self {
        let mut by_server: BTreeMap<String, Vec<_>> = BTreeMap::new();
        for held in holds.all() {
            by_server.entry(held.hold.server.as_str().into()).or_default().push(held.into());
        }
        Self { by_server, next_expiry: holds.next_expiry() }
    }
}

impl From<SavedHolds> for Holds {
    fn from(saved: SavedHolds) -> Self {
        let mut holds = Self::default();
        saved.by_server.into_values().flatten().for_each(|held| holds.place(held.into()));
        holds
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedActiveHold {
    hold: SavedHold,
    since: Moment,
    ends: Option<Moment>,
}

impl From<&ActiveHold> for SavedActiveHold {
    fn from(held: &ActiveHold) -> Self {
        Self { hold: (&held.hold).into(), since: held.since, ends: held.ends }
    }
}

impl From<SavedActiveHold> for ActiveHold {
    fn from(saved: SavedActiveHold) -> Self {
        Self { hold: saved.hold.into(), since: saved.since, ends: saved.ends }
    }
}
