//! Keeps what each agent has used of its limits. An agent that has no limit has no entry.

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;

use super::{CallId, InstanceId};
use crate::config::{AgentLimits, CallRate};
use crate::model::{AgentName, Moment};

/// Past this, idle agents are forgotten down to half of it, beginning with those that have used least of their rate.
pub const MAX_IDLE_AGENTS: usize = 16_384;

#[derive(Debug, Default)]
pub struct AgentTable {
    limits: BTreeMap<String, AgentLimits>,
    usage: HashMap<AgentName, AgentUsage>,
    /// This many agents were busy when the idle ones were last forgotten.
    busy_agents: usize,
    /// These agents have calls that wait, and may have a place for one.
    freed: Vec<AgentName>,
}

#[derive(Debug, Default)]
pub struct AgentUsage {
    limits: AgentLimits,
    /// This counts its calls that are in flight or wait for their instance.
    places: usize,
    /// These calls wait for a place under its `max_in_flight`, by number.
    waiting: BTreeMap<u64, InstanceId>,
    /// Its whole rate is there to be used again at this time.
    refilled_at: Moment,
}

/// What an agent's limits say of one more call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Allowance {
    Free,
    /// Its `max_in_flight` is used up, and so many calls wait already.
    NoPlace {
        waiting: usize,
    },
    OverRate {
        rate: CallRate,
        retry: Duration,
    },
}

impl AgentUsage {
    fn has_place(&self) -> bool {
        self.limits.max_in_flight.is_none_or(|max| self.places < max)
    }

    fn is_idle(&self) -> bool {
        self.places == 0 && self.waiting.is_empty()
    }

    pub fn allowance(&self, now: Moment) -> Allowance {
        if let Some(rate) = self.limits.rate {
            let retry = (self.refilled_at - now).saturating_sub(rate.interval() * rate.calls.saturating_sub(1));
            if !retry.is_zero() {
                return Allowance::OverRate { rate, retry };
            }
        }
        if self.has_place() { Allowance::Free } else { Allowance::NoPlace { waiting: self.waiting.len() } }
    }

    pub fn use_rate(&mut self, now: Moment) {
        if let Some(rate) = self.limits.rate {
            self.refilled_at = self.refilled_at.max(now) + rate.interval();
        }
    }

    pub fn take_place(&mut self) {
        self.places += 1;
    }

    pub fn add_waiting(&mut self, call_id: CallId) {
        self.waiting.insert(call_id.number, call_id.instance);
    }
}

impl AgentTable {
    pub fn limits(&self, agent: &AgentName) -> AgentLimits {
        AgentLimits::of(agent.as_str(), &self.limits)
    }

    /// Puts new limits in force. The caller must then take a place again for each call that has one.
    pub fn set_limits(&mut self, limits: &BTreeMap<String, AgentLimits>) {
        self.limits = limits.clone();
        self.usage.retain(|agent, usage| {
            let new = AgentLimits::of(agent.as_str(), limits);
            if new.rate != usage.limits.rate {
                usage.refilled_at = Moment::ZERO;
            }
            (usage.limits, usage.places) = (new, 0);
            if !usage.waiting.is_empty() {
                self.freed.push(agent.clone());
            }
            new.rate.is_some() || !usage.is_idle()
        });
    }

    /// Runs `change` on the agent's entry, which is made if need be. Gives `None` if the agent has no limit.
    pub fn with_usage<T>(&mut self, agent: &AgentName, change: impl FnOnce(&mut AgentUsage) -> T) -> Option<T> {
        if let Some(usage) = self.usage.get_mut(agent) {
            return Some(change(usage));
        }
        let limits = self.limits(agent);
        if limits.max_in_flight.is_none() && limits.rate.is_none() {
            return None;
        }
        if self.usage.len() >= MAX_IDLE_AGENTS + self.busy_agents {
            self.forget_idle();
        }
        Some(change(self.usage.entry(agent.clone()).or_insert(AgentUsage { limits, ..AgentUsage::default() })))
    }

    /// Agents with a table of their own are kept, so that no flood of names refills their rate.
    fn forget_idle(&mut self) {
        let may_go =
            |(agent, usage): &(&AgentName, &AgentUsage)| usage.is_idle() && !self.limits.contains_key(agent.as_str());
        let idle = self.usage.iter().filter(may_go);
        let mut idle: Vec<_> = idle.map(|(agent, usage)| (usage.refilled_at, agent.clone())).collect();
        self.busy_agents = self.usage.len() - idle.len();
        idle.sort_unstable();
        idle.truncate(idle.len().saturating_sub(MAX_IDLE_AGENTS / 2));
        for (_, agent) in idle {
            self.usage.remove(&agent);
        }
    }

    pub fn free_place(&mut self, agent: &AgentName) {
        let Some(usage) = self.usage.get_mut(agent) else { return };
        usage.places = usage.places.saturating_sub(1);
        if !usage.waiting.is_empty() {
            self.freed.push(agent.clone());
        }
    }

    pub fn remove_waiting(&mut self, agent: &AgentName, number: u64) {
        if let Some(usage) = self.usage.get_mut(agent) {
            usage.waiting.remove(&number);
        }
    }

    /// Takes the oldest waiting call of an agent that now has a place for it.
    pub fn next_to_proceed(&mut self) -> Option<CallId> {
        loop {
            let usage = self.usage.get_mut(self.freed.last()?).filter(|usage| usage.has_place());
            match usage.and_then(|usage| usage.waiting.pop_first()) {
                Some((number, instance)) => return Some(CallId { instance, number }),
                None => drop(self.freed.pop()),
            }
        }
    }

    /// Lists when each agent's rate is refilled, for an upgrade.
    pub fn rates(&self) -> impl Iterator<Item = (&AgentName, Moment)> {
        let used = self.usage.iter().filter(|(_, usage)| usage.refilled_at > Moment::ZERO);
        used.map(|(agent, usage)| (agent, usage.refilled_at))
    }

    /// The limits must have been set already.
    pub fn restore_rate(&mut self, agent: &AgentName, refilled_at: Moment) {
        self.with_usage(agent, |usage| usage.refilled_at = refilled_at);
    }

    #[cfg(test)]
    pub fn remembered(&self) -> usize {
        self.usage.len()
    }
}
