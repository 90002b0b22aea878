//! Remembers how long tools usually take while their instance does not exist, and while no supervisor runs.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Monitor;
use super::instance::Instance;
use super::latency::MAX_USUAL_CALLS;
use super::tools::MAX_TOOLS;
use crate::model::InstanceKey;
use crate::model::saved::SavedKey;

const VERSION: u32 = 1;
/// The times of this many workspaces' instances are remembered. The one that has been gone longest gives way.
const MAX_ABSENT_WORKSPACES: usize = 256;

/// The stored form, which may only gain `#[serde(default)]` fields. Its names are as they are shown, since no secret
/// may reach the disk.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct UsualTimes {
    version: u32,
    instances: Vec<InstanceTimes>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct InstanceTimes {
    key: SavedKey,
    /// Each tool has its times in microseconds, oldest first.
    tools: BTreeMap<String, Vec<u64>>,
}

pub fn to_micros<'a>(times: impl IntoIterator<Item = &'a Duration>) -> Vec<u64> {
    times.into_iter().map(|time| u64::try_from(time.as_micros()).unwrap_or(u64::MAX)).collect()
}

impl InstanceTimes {
    /// A private instance has none to keep, since its name is never used again.
    fn of(key: &InstanceKey, instance: &Instance) -> Option<Self> {
        let learned = instance.tools.named.iter().filter(|(_, tool)| !tool.latency.usual.is_empty());
        let tools: BTreeMap<_, _> =
            learned.map(|(name, tool)| (name.to_string(), to_micros(&tool.latency.usual))).collect();
        let is_private = instance.settings.scope == crate::config::Scope::Client;
        (!is_private && !tools.is_empty()).then(|| Self { key: (&key.as_shown()).into(), tools })
    }
}

impl UsualTimes {
    pub(super) fn remember(&mut self, key: &InstanceKey, instance: &Instance) {
        self.instances.extend(InstanceTimes::of(key, instance));
        let is_scoped = |times: &InstanceTimes| times.key.scope.is_some();
        if self.instances.iter().filter(|times| is_scoped(times)).count() > MAX_ABSENT_WORKSPACES
            && let Some(oldest) = self.instances.iter().position(is_scoped)
        {
            self.instances.remove(oldest);
        }
    }

    /// Moves what is remembered of `key` into its new instance.
    pub(super) fn recall(&mut self, key: &InstanceKey, instance: &mut Instance) {
        let shown = SavedKey::from(&key.as_shown());
        let is_ours = |times: &InstanceTimes| times.key.server == shown.server && times.key.scope == shown.scope;
        let Some(index) = self.instances.iter().position(is_ours) else { return };
        for (name, micros) in self.instances.remove(index).tools.into_iter().take(MAX_TOOLS) {
            let latency = &mut instance.tools.named.entry(name.into()).or_default().latency;
            latency.usual = micros.into_iter().take(MAX_USUAL_CALLS).map(Duration::from_micros).collect();
        }
    }

    pub(super) fn retain_servers(&mut self, is_configured: impl Fn(&str) -> bool) {
        self.instances.retain(|times| is_configured(&times.key.server));
    }

    pub fn is_empty(&self) -> bool {
        self.instances.is_empty()
    }
}

impl Monitor {
    pub fn usual_times(&mut self) -> UsualTimes {
        self.read_calls();
        let present = self.instances.iter().filter_map(|(key, instance)| InstanceTimes::of(key, instance));
        UsualTimes { version: VERSION, instances: self.absent.instances.iter().cloned().chain(present).collect() }
    }

    /// Takes the times that an earlier supervisor stored. This must come before `configure`.
    pub fn inherit_usual_times(&mut self, stored: UsualTimes) {
        if stored.version == VERSION {
            self.absent = stored;
        }
    }
}
