//! Counts the calls and connections of each agent.

use foldhash::{HashMap, HashSet};

use super::recent::Recent;
use crate::model::{AgentName, CallRecord, Moment, Outcome, ServerName};
use crate::snapshot::{AgentView, Traffic};

/// Past this, the agent that has been away longest is forgotten. Connected ones are bounded by the gateway.
pub const MAX_AGENTS: usize = 1024;

#[derive(Clone, Debug, Default)]
pub struct Agents(pub(super) HashMap<AgentName, Agent>);

#[derive(Clone, Debug, Default)]
pub struct Agent {
    pub(super) connections: usize,
    pub(super) calls: u64,
    pub(super) errors: u64,
    pub(super) refused: u64,
    pub(super) last_seen: Moment,
    pub(super) last_minute: Recent,
    pub(super) servers: HashSet<ServerName>,
}

impl Agents {
    pub fn record(&mut self, call: &CallRecord, server: Option<&ServerName>) {
        let outcome = call.end.outcome;
        self.update(&call.agent, call.ended, |agent| {
            agent.calls += 1;
            agent.last_minute.record_for_a_minute(call);
            agent.errors += u64::from(matches!(outcome, Outcome::Error | Outcome::Failed));
            agent.refused += u64::from(outcome == Outcome::Refused);
            if let Some(server) = server
                && !agent.servers.contains(server)
            {
                agent.servers.insert(server.clone());
            }
        });
    }

    pub fn connected(&mut self, name: &AgentName, now: Moment) {
        self.update(name, now, |agent| agent.connections += 1);
    }

    pub fn disconnected(&mut self, name: &AgentName) {
        if let Some(agent) = self.0.get_mut(name) {
            agent.connections = agent.connections.saturating_sub(1);
        }
    }

    pub fn forget_server(&mut self, server: &str) {
        for agent in self.0.values_mut() {
            agent.servers.remove(server);
        }
    }

    pub fn traffic(&self, name: &AgentName, now: Moment) -> Traffic {
        self.0.get(name).map(|agent| agent.last_minute.traffic(now)).unwrap_or_default()
    }

    pub fn views(&self) -> Vec<AgentView> {
        let mut views: Vec<_> = self.0.iter().map(|(name, agent)| agent.view(name)).collect();
        views.sort_by(|left, right| left.name.cmp(&right.name));
        views
    }

    /// Changes an agent's counts, and notes that it was seen now.
    fn update(&mut self, name: &AgentName, now: Moment, change: impl FnOnce(&mut Agent)) {
        let agent = match self.0.get_mut(name) {
            Some(agent) => agent,
            None => self.insert(name),
        };
        agent.last_seen = now;
        change(agent);
    }

    fn insert(&mut self, name: &AgentName) -> &mut Agent {
        if self.0.len() >= MAX_AGENTS {
            let absent = self.0.iter().filter(|(_, agent)| agent.connections == 0);
            if let Some(oldest) = absent.min_by_key(|(_, agent)| agent.last_seen).map(|(name, _)| name.clone()) {
                self.0.remove(&oldest);
            }
        }
        self.0.entry(name.clone()).or_default()
    }
}

impl Agent {
    fn view(&self, name: &AgentName) -> AgentView {
        let Self { connections, calls, errors, refused, last_seen, .. } = *self;
        let mut servers: Vec<_> = self.servers.iter().cloned().collect();
        servers.sort();
        AgentView {
            name: name.clone(),
            connections,
            calls,
            errors,
            refused,
            last_seen: Some(last_seen),
            servers,
            ..AgentView::default()
        }
    }
}
