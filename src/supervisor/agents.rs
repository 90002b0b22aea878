//! Lists agents, holds and releases them, and refuses the calls that they loop on.

use std::collections::BTreeMap;
use std::time::Duration;

use chrono::Utc;

use super::commands::{Lines, how_long_held};
use super::state::State;
use super::{CallSpec, Fingerprint, Handle, names};
use crate::config::nearest;
use crate::model::{AgentName, Moment, Refusal, ServerName, Text, time};
use crate::snapshot::{AgentHold, AgentView, CommandError};
use crate::sys::clock;

const MAX_AGENT_HOLDS: usize = 1024;

impl State {
    /// Lists the agents that have been seen or are held, sorted by name.
    fn agents(&self, now: Moment) -> BTreeMap<AgentName, AgentView> {
        let mut agents: BTreeMap<_, _> =
            self.stats.agents().into_iter().map(|agent| (agent.name.clone(), agent)).collect();
        for call in self.policy.calls().into_iter().filter(|call| !call.agent.as_str().is_empty()) {
            let agent = entry(&mut agents, &call.agent);
            agent.in_flight += 1;
            if agent.last_seen.is_none() {
                agent.last_seen = Some(call.began);
                agent.servers.push(call.instance.server);
            }
        }
        for hold in self.policy.agent_holds() {
            entry(&mut agents, &hold.agent.clone()).holds.push(hold);
        }
        for (name, symptom) in self.policy.loop_symptoms(now).into_iter().chain(self.health.agent_symptoms()) {
            entry(&mut agents, &name).symptoms.push(symptom);
        }
        for agent in agents.values_mut() {
            agent.last_minute = Some(self.stats.agent_traffic(&agent.name, now));
        }
        agents
    }
}

fn entry<'a>(agents: &'a mut BTreeMap<AgentName, AgentView>, name: &AgentName) -> &'a mut AgentView {
    agents.entry(name.clone()).or_insert_with(|| AgentView { name: name.clone(), ..AgentView::default() })
}

/// Finds the agent that an operator means, who may have typed its name or copied it as it is shown.
fn meant(agents: &BTreeMap<AgentName, AgentView>, given: AgentName) -> AgentName {
    if agents.contains_key(&given) {
        return given;
    }
    agents.keys().find(|name| name.is_meant_by(&given)).cloned().unwrap_or(given)
}

fn suggestion<'a>(typed: &AgentName, among: impl Iterator<Item = &'a AgentView>) -> String {
    let shown: Vec<_> = among.map(|agent| agent.name.shown()).collect();
    match nearest(typed.as_str(), shown.iter().map(Text::as_str)) {
        Some(name) => format!("did you mean {name}?"),
        None => "`mcpwarden agents` lists them".into(),
    }
}

fn on(server: Option<&ServerName>) -> String {
    server.map(|server| format!(" on {server}")).unwrap_or_default()
}

impl Handle {
    pub(super) fn agents(&self) -> Vec<AgentView> {
        self.publish_if_changed();
        self.0.state.lock().agents(clock::now()).into_values().collect()
    }

    /// Refuses a call that its agent has been stopped from repeating. `fingerprint` is called only if some call of
    /// that agent to that tool is stopped.
    pub fn check_loop(&self, call: &CallSpec, fingerprint: impl FnOnce() -> Fingerprint) -> Result<(), Refusal> {
        let (start, server) = (&call.start, &call.instance.server);
        let stopped =
            self.0.state.lock().policy.stopped_calls(start.arrived, &start.agent, server, start.tool.as_ref());
        if stopped.is_empty() {
            return Ok(());
        }
        let fingerprint = fingerprint();
        stopped.into_iter().find(|(other, _)| *other == fingerprint).map_or(Ok(()), |(_, refusal)| Err(refusal))
    }

    /// `hold` has its agent, its server, its reason and its operator.
    pub(super) fn trip_agent(&self, hold: AgentHold, length: Option<Duration>) -> Lines {
        hold.server.iter().try_for_each(|server| names::check_server(self, server))?;
        let at = Utc::now();
        let until = length.and_then(|length| time::after(at, length));
        let end = how_long_held(length);
        self.with(|state, now| {
            let agents = state.agents(now);
            let agent = meant(&agents, hold.agent);
            let is_other = |other: &&AgentHold| other.agent != agent || other.server != hold.server;
            if agents.values().flat_map(|view| &view.holds).filter(is_other).count() >= MAX_AGENT_HOLDS {
                return Err(CommandError::failed(format!(
                    "{MAX_AGENT_HOLDS} holds on agents are in force; end some with `mcpwarden reset --agent`"
                )));
            }
            let mut lines = vec![format!("the agent {agent} is held{} {end}", on(hold.server.as_ref())).into()];
            let seen = || agents.values().filter(|view| view.last_seen.is_some());
            if seen().all(|view| view.name != agent) {
                let advice = suggestion(&agent, seen());
                lines.push(format!("warning: no agent named {agent} has been seen; {advice}").into());
            }
            let reason = hold.reason.filter(|reason| !reason.is_empty());
            let hold = AgentHold { agent, reason, at, until, server: hold.server, by: hold.by };
            state.policy.trip_agent(now, hold, length.map(|length| now + length));
            Ok(lines)
        })
    }

    pub(super) fn reset_agent(&self, given: AgentName, server: Option<&ServerName>, by: &Text) -> Lines {
        let agents = self.0.state.lock().agents(clock::now());
        let agent = meant(&agents, given);
        let holds = agents.get(&agent).map_or(&[][..], |view| &view.holds);
        // A hold outlasts its server's place in the config.
        if holds.iter().all(|hold| hold.server.as_ref() != server) {
            server.into_iter().try_for_each(|server| names::check_server(self, server))?;
        }
        let lifted = self.with(|state, _| state.policy.reset_agent(&agent, server, by));
        let place = on(server);
        let line = if server.is_some() && holds.iter().any(|hold| hold.server.is_none()) {
            format!("warning: the agent {agent} is still held on all servers; name no server to end that hold")
        } else if lifted > 0 {
            format!("the agent {agent} is reset, and is no longer held{place}")
        } else if agents.contains_key(&agent) {
            format!("the agent {agent} is reset; it was not held{place}")
        } else {
            format!("warning: no agent named {agent} is held or has been seen; {}", suggestion(&agent, agents.values()))
        };
        Ok(vec![line.into()])
    }
}
