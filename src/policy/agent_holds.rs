//! Operators' holds on agents. They belong to a name, whether or not any agent has it yet.

use std::collections::BTreeMap;

use super::calls::TrackedCall;
use super::instance::Instance;
use super::{Action, Context, Policy};
use crate::model::{AgentName, Moment, Reason, Refusal, ServerName, Text, units};
use crate::snapshot::{AgentHold, Event, EventKind};

/// A hold that is in force, with its end on the supervisor's monotonic clock.
#[derive(Clone, Debug)]
pub struct ActiveAgentHold {
    pub hold: AgentHold,
    pub ends: Option<Moment>,
}

#[derive(Debug, Default)]
pub struct AgentHolds {
    /// Each agent's holds are sorted by server, so the one on all servers is first.
    by_agent: BTreeMap<AgentName, Vec<ActiveAgentHold>>,
    /// This is cached, since it is asked for on every call.
    next_expiry: Option<Moment>,
}

impl AgentHolds {
    pub fn all(&self) -> impl Iterator<Item = &ActiveAgentHold> {
        self.by_agent.values().flatten()
    }

    pub fn covering(&self, agent: &AgentName, server: &ServerName) -> Option<&ActiveAgentHold> {
        self.by_agent.get(agent)?.iter().find(|held| held.hold.server.as_ref().is_none_or(|only| only == server))
    }

    /// Replaces any earlier hold on the same agent and server.
    pub fn place(&mut self, held: ActiveAgentHold) {
        let holds = self.by_agent.entry(held.hold.agent.clone()).or_default();
        holds.retain(|old| old.hold.server != held.hold.server);
        holds.insert(holds.partition_point(|other| other.hold.server < held.hold.server), held);
        self.find_next_expiry();
    }

    fn lift(&mut self, matches: impl Fn(&ActiveAgentHold) -> bool) -> Vec<ActiveAgentHold> {
        let mut lifted = Vec::new();
        self.by_agent.retain(|_, holds| {
            lifted.extend(holds.extract_if(.., |held| matches(held)));
            !holds.is_empty()
        });
        self.find_next_expiry();
        lifted
    }

    pub fn next_expiry(&self) -> Option<Moment> {
        self.next_expiry
    }

    fn find_next_expiry(&mut self) {
        self.next_expiry = self.all().filter_map(|held| held.ends).min();
    }
}

impl Policy {
    /// Refuses the agent's new calls, and those that wait. Its calls in flight run on.
    pub fn trip_agent(&mut self, now: Moment, hold: AgentHold, ends: Option<Moment>) {
        self.cx.now = now;
        let length = ends.map(|ends| format!(" (for {})", units::duration(ends - now))).unwrap_or_default();
        let message = format!("the agent {} is {}{length}", hold.agent, hold.describe());
        let event = Event { server: hold.server.clone(), ..Event::new(EventKind::AgentHeld, message) };
        self.cx.record(event.because(hold.reason.clone()).by(Some(hold.by.clone())));
        self.restore_agent_hold(hold, ends);
        self.cx.actions.push_back(Action::HoldsChanged);
        let awaited = self.instances.values().filter(|instance| instance.waiting_calls() > 0);
        for id in awaited.map(|instance| instance.id).collect::<Vec<_>>() {
            self.update_noting_room(id, |_, _| {});
        }
        self.replan();
    }

    /// Puts back a hold from before the supervisor started.
    pub fn restore_agent_hold(&mut self, hold: AgentHold, ends: Option<Moment>) {
        self.cx.agent_holds.place(ActiveAgentHold { hold, ends });
    }

    /// Lists the holds on agents, sorted by agent and then by server.
    pub fn agent_holds(&self) -> Vec<AgentHold> {
        self.cx.agent_holds.all().map(|held| held.hold.clone()).collect()
    }

    /// Lifts the agent's hold on one server, or all its holds, and forgets its loops there. Gives how many it lifted.
    pub fn reset_agent(&mut self, agent: &AgentName, server: Option<&ServerName>, by: &Text) -> usize {
        self.loops.forget(agent, server);
        self.lift_agent_holds(&format!("reset by {by}"), Some(by), |held| {
            held.hold.agent == *agent && (server.is_none() || held.hold.server.as_ref() == server)
        })
    }

    pub(super) fn end_agent_holds(&mut self, now: Moment) {
        if self.cx.agent_holds.next_expiry().is_some_and(|at| at <= now) {
            self.lift_agent_holds("its time is up", None, |held| held.ends.is_some_and(|ends| ends <= now));
        }
    }

    fn lift_agent_holds(&mut self, why: &str, by: Option<&Text>, matches: impl Fn(&ActiveAgentHold) -> bool) -> usize {
        let lifted = self.cx.agent_holds.lift(matches);
        for ActiveAgentHold { hold, .. } in &lifted {
            let message = format!("the hold by {} on the agent {} is over: {why}", hold.by, hold.agent);
            let event = Event { server: hold.server.clone(), ..Event::new(EventKind::AgentReleased, message) };
            self.cx.record(event.by(by.cloned()));
        }
        if !lifted.is_empty() {
            self.cx.actions.push_back(Action::HoldsChanged);
        }
        lifted.len()
    }
}

impl Instance {
    pub fn refuse_held_agent(&self, cx: &Context, call: &TrackedCall) -> Option<Refusal> {
        if !self.is_agents_new_work(call) {
            return None;
        }
        let ActiveAgentHold { hold, ends } = cx.agent_holds.covering(&call.request.agent, &self.key.server)?;
        let reason = hold.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let what = format!("is held by the operator {}{reason}", hold.by);
        Some(Refusal::of_agent(Reason::Held, &self.key.server, &hold.agent, &what, ends.map(|ends| ends - cx.now)))
    }
}
