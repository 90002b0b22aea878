//! Says what a reload changes or would change, and which agents use the servers that it touches.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::Handle;
use super::reload::ChangedFiles;
use super::state::State;
use crate::config::{Config, Rollout, Server};
use crate::model::{AgentName, InstanceKey, ServerName, units};

const AGENTS_NAMED: usize = 20;

impl Handle {
    /// Lists each key that differs from the config in force, and each other reason for a restart. No value of a file
    /// is among them.
    pub fn differences(&self, new: &Config, changed: &ChangedFiles) -> Vec<String> {
        let mut lines = self.config().differences(new);
        let state = self.0.state.lock();
        for (name, settings) in &new.servers {
            let server = ServerName::new(name);
            if changed.has(&server) {
                lines.push(format!("servers.{name}: a value in its env_file or a ${{file:}} has changed"));
            }
            let stale = state.policy.fallback(&server).filter(|fallback| fallback.error.is_some());
            if let Some(stale) = stale {
                let is_put_back = stale.old.launch == settings.launch && !changed.has(&server);
                let what = if is_put_back { "which the file now has again" } else { "so the file's are tried again" };
                lines.push(format!("servers.{name}: it runs its old settings, {what}"));
            }
        }
        lines
    }

    /// Gives a line for each server in force that a reload would touch.
    pub fn effects(&self, new: &Config, changed: &ChangedFiles, force: bool) -> Vec<String> {
        let old = self.config();
        let state = self.0.state.lock();
        let describe = |(name, old): (&std::sync::Arc<str>, &std::sync::Arc<Server>)| {
            let server = ServerName::new(name);
            let new = new.servers.get(name).map(AsRef::as_ref);
            let effect = state.effect(&server, old, new, changed.has(&server), force)?;
            Some(format!("{server} {effect}; {}", state.users(&server)))
        };
        old.servers.iter().filter_map(describe).collect()
    }
}

impl State {
    fn effect(
        &self,
        server: &ServerName,
        old: &Server,
        new: Option<&Server>,
        has_changed_files: bool,
        force: bool,
    ) -> Option<String> {
        let Some(new) = new.filter(|new| new.enabled || !old.enabled) else {
            return Some("would be stopped, and its calls refused".into());
        };
        let instances = self.policy.targets(&InstanceKey::shared(server.clone()));
        let running: Vec<_> = instances.iter().filter(|(id, _)| self.policy.is_running_or_starting(*id)).collect();
        let has_other_launch = |key| self.policy.settings(key).is_some_and(|own| own.launch != new.launch);
        let restarts = has_changed_files || running.iter().any(|(_, key)| has_other_launch(key));
        let effect = match new.rollout {
            _ if new.scope != old.scope && !running.is_empty() => {
                return Some("would be stopped for its new scope, with no way back".into());
            }
            _ if running.is_empty() && (restarts || new != old) => "is not running, and would start with the change",
            _ if !restarts && new == old => return None,
            _ if !restarts => "would change with no restart",
            Rollout::Overlap => "would be restarted, by overlap if there is room",
            Rollout::Replace => "would be restarted, while its calls wait",
        };
        let is_proved = restarts && !force && running.iter().any(|(id, _)| self.policy.is_serving(*id));
        Some(if is_proved { format!("{effect}, and rolled back if that failed") } else { effect.into() })
    }

    /// Names the agents that have a call open to a server, and then those that have called it, the latest first.
    fn users(&self, server: &ServerName) -> String {
        let calls = self.policy.calls().into_iter().filter(|call| call.instance.server == *server);
        let mut callers = self.stats.agents();
        callers.retain(|agent| agent.servers.contains(server));
        callers.sort_by_key(|agent| Reverse(agent.last_seen));
        let mut agents: Vec<AgentName> = calls.map(|call| call.agent).collect();
        agents.extend(callers.into_iter().map(|agent| agent.name));
        let mut seen = BTreeSet::new();
        agents.retain(|agent| !agent.as_str().is_empty() && seen.insert(agent.clone()));
        let named: Vec<_> = agents.iter().take(AGENTS_NAMED).map(ToString::to_string).collect();
        match agents.len() - named.len() {
            _ if agents.is_empty() => "no agent has called it".into(),
            0 => format!("it is used by {}", named.join(", ")),
            more => format!("it is used by {} and {}", named.join(", "), units::count(more, "more agent")),
        }
    }
}
