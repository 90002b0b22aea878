//! Counts calls and their latencies by instance, tool and agent. This is plain data, with no lock and no clock.

mod agents;
mod histogram;
mod instance;
mod recent;
mod saved;
#[cfg(test)]
mod tests;
mod totals;

use std::time::Duration;

use foldhash::HashMap;

use crate::model::{AgentName, CallRecord, InstanceKey, InstanceName, Moment, ServerName};
use crate::snapshot::{AgentView, Event, Impact, LatencyStep, ToolView, Traffic};
use agents::Agents;
use instance::Instance;
pub use saved::SavedStats;
pub use totals::{COUNTED_EVENTS, DURATION_BOUNDS, ServerTotals, Totals};

#[derive(Clone, Debug, Default)]
pub struct Stats {
    servers: HashMap<ServerName, Server>,
    agents: Agents,
    totals: Totals,
}

#[derive(Clone, Debug, Default)]
struct Server {
    shared: Instance,
    scoped: HashMap<InstanceName, Instance>,
}

impl Stats {
    /// Counts a call for its agent, and for `instance` if there is one.
    pub fn record(&mut self, call: &CallRecord, instance: Option<&InstanceKey>) {
        let server = instance.map(|key| &key.server);
        self.totals.record(call, server);
        self.agents.record(call, server);
        let Some(key) = instance else { return };
        update(&mut self.servers, &key.server, |server| match &key.scope {
            None => server.shared.record(call),
            Some(scope) => update(&mut server.scoped, scope, |instance| instance.record(call)),
        })
    }

    /// Counts the events that metrics report. Any event may be given.
    pub fn note(&mut self, event: &Event) {
        self.totals.note(event);
    }

    pub fn add_cpu(&mut self, server: &ServerName, time: Duration) {
        update(&mut self.totals.servers, server, |totals| totals.cpu = totals.cpu.saturating_add(time));
    }

    /// Sums up the calls of the last minute.
    pub fn traffic(&self, key: &InstanceKey, now: Moment) -> Traffic {
        self.instance(key).map(|instance| instance.traffic(now)).unwrap_or_default()
    }

    /// Says whose calls to the instance have failed or been refused lately, if any have.
    pub fn impact(&self, key: &InstanceKey, now: Moment) -> Option<Impact> {
        self.instance(key)?.impact(now)
    }

    pub fn latency(&self, key: &InstanceKey, now: Moment) -> Vec<LatencyStep> {
        self.instance(key).unwrap_or(&Instance::default()).recent.latency(now)
    }

    /// Lists the tools that have been called, sorted by name. A key with no scope sums up all its server's instances.
    pub fn tools(&self, key: &InstanceKey) -> Vec<ToolView> {
        match self.servers.get(&key.server) {
            Some(server) if key.scope.is_none() => instance::tools(server.scoped.values().chain([&server.shared])),
            _ => instance::tools(self.instance(key)),
        }
    }

    pub fn agent_connected(&mut self, name: &AgentName, now: Moment) {
        self.agents.connected(name, now);
    }

    pub fn agent_disconnected(&mut self, name: &AgentName) {
        self.agents.disconnected(name);
    }

    /// Lists the agents, sorted by name. `in_flight` is left at zero, since only the policy knows it.
    pub fn agents(&self) -> Vec<AgentView> {
        self.agents.views()
    }

    /// Sums up an agent's calls of the last minute.
    pub fn agent_traffic(&self, name: &AgentName, now: Moment) -> Traffic {
        self.agents.traffic(name, now)
    }

    /// Forgets one instance. Its calls stay in its server's totals.
    pub fn forget(&mut self, key: &InstanceKey) {
        match (self.servers.get_mut(&key.server), &key.scope) {
            (Some(server), Some(scope)) => drop(server.scoped.remove(scope)),
            (Some(server), None) => server.shared = Instance::default(),
            (None, _) => {}
        }
    }

    pub fn forget_error_text(&mut self, name: &str) {
        let Some(server) = self.servers.get_mut(name) else { return };
        for instance in server.scoped.values_mut().chain([&mut server.shared]) {
            instance.tools.values_mut().chain([&mut instance.other_tools]).for_each(|tool| tool.last_error_text = None);
        }
    }

    pub fn forget_server(&mut self, name: &str) {
        self.servers.remove(name);
        self.totals.servers.remove(name);
        self.agents.forget_server(name);
    }

    pub fn totals(&self) -> Totals {
        self.totals.clone()
    }

    fn instance(&self, key: &InstanceKey) -> Option<&Instance> {
        let server = self.servers.get(&key.server)?;
        key.scope.as_ref().map_or(Some(&server.shared), |scope| server.scoped.get(scope))
    }
}

/// Unlike `entry`, this clones the key only the first time.
fn update<K: Clone + Eq + std::hash::Hash, V: Default, R>(
    map: &mut HashMap<K, V>,
    key: &K,
    change: impl FnOnce(&mut V) -> R,
) -> R {
    match map.get_mut(key) {
        Some(value) => change(value),
        None => change(map.entry(key.clone()).or_default()),
    }
}
