//! Gives agents random limits and holds, and checks that those bind them, and that no agent starves.

use std::collections::{BTreeMap, HashMap};

use fastrand::Rng;
use mcpwarden::config::{AgentLimits, CallRate};
use mcpwarden::model::{AgentName, InstanceKey, Moment, Reason, Refusal, ServerName};
use mcpwarden::policy::{Admission, CallId, CallKind, Purpose};
use mcpwarden::snapshot::AgentHold;

use crate::auditor::Stage;
use crate::fleet::{millis, pick};
use crate::world::World;

pub const NAMES: [&str; 3] = ["busy", "calm", "rare"];
const FRESH: Purpose = Purpose::Call(CallKind::Fresh);

#[derive(Default)]
pub struct AgentAuditor {
    calls: HashMap<CallId, Call>,
    holds: BTreeMap<(AgentName, Option<ServerName>), Option<Moment>>,
    /// Each agent's fresh calls were accepted at these times, under the present limits.
    accepted: BTreeMap<AgentName, Vec<Moment>>,
}

struct Call {
    agent: AgentName,
    purpose: Purpose,
    /// It arrived under other limits than the present ones.
    is_old: bool,
    /// If its agent had nothing else to wait for, this counts each other agent's calls that went before it.
    overtaken_by: Option<BTreeMap<AgentName, u32>>,
}

pub fn random_limits(rng: &mut Rng) -> BTreeMap<String, AgentLimits> {
    let mut tables = BTreeMap::new();
    for name in ["busy", "*"] {
        let max_in_flight = pick(rng, &[None, None, Some(1), Some(2)]);
        let rate = (rng.u8(..4) == 0).then(|| CallRate { calls: rng.u32(1..6), period: millis(rng, 200..2000) });
        tables.insert(name.into(), AgentLimits { max_in_flight, rate, stop_loops: false });
    }
    tables
}

pub fn flood(world: &mut World, key: InstanceKey) {
    (0..8).for_each(|_| world.call_as("busy", &key, FRESH, "a"));
    world.call_as("rare", &key, FRESH, "a");
}

pub fn operate(world: &mut World, key: InstanceKey) {
    let agent = AgentName::from(pick(&mut world.rng, &NAMES));
    let server = world.rng.bool().then_some(key.server);
    match world.rng.u8(..3) {
        0 => {
            let ends = world.rng.bool().then(|| world.now + millis(&mut world.rng, 0..8000));
            world.agents.holds.insert((agent.clone(), server.clone()), ends);
            world.policy.trip_agent(world.now, AgentHold { agent, server, ..AgentHold::default() }, ends);
        }
        1 => reset(world, &agent, server),
        _ => {
            world.config.agents = random_limits(&mut world.rng);
            world.note(&world.config.agents);
            world.agents.calls.values_mut().for_each(|call| call.is_old = true);
            world.agents.accepted.clear();
            world.auditor.may_start(None);
            world.policy.configure(world.now, &world.config, world.caps);
        }
    }
}

pub fn reset(world: &mut World, agent: &AgentName, server: Option<ServerName>) {
    world.agents.holds.retain(|(held, on), _| held != agent || server.is_some() && *on != server);
    world.policy.reset_agent(agent, server.as_ref(), &"operator".into());
}

impl World {
    fn limits(&self, agent: &AgentName) -> AgentLimits {
        AgentLimits::of(agent.as_str(), &self.config.agents)
    }

    fn open_calls_of(&self, agent: &AgentName) -> impl Iterator<Item = (CallId, &Call, Stage)> {
        let calls =
            self.auditor.open.iter().filter_map(|(id, entry)| Some((*id, self.agents.calls.get(id)?, entry.stage)));
        calls.filter(move |(_, call, _)| call.agent == *agent)
    }

    /// This comes before the call is opened.
    pub fn audit_arrival(&mut self, agent: AgentName, purpose: Purpose, admission: &Admission) {
        let (Admission::Admitted(call_id) | Admission::Waiting(call_id)) = *admission else {
            let is_bound = |refusal: &Refusal| {
                refusal.is_agents_own || matches!(refusal.reason, Reason::Held | Reason::CircuitOpen)
            };
            let is_refused = matches!(admission, Admission::Refused(refusal) if is_bound(refusal));
            assert!(purpose != Purpose::Call(CallKind::Forced) || !is_refused, "a forced call met {admission:?}");
            return;
        };
        assert!(purpose != Purpose::Call(CallKind::Canary) || *admission == Admission::Admitted(call_id), "it waits");
        let limits = self.limits(&agent);
        if let Some(rate) = limits.rate
            && purpose == FRESH
        {
            let times = self.agents.accepted.entry(agent.clone()).or_default();
            times.push(self.now);
            for (later_calls, at) in (0u32..).zip(times.iter().rev()) {
                let needed = rate.interval() * (later_calls + 1).saturating_sub(rate.calls);
                assert!(self.now - *at >= needed, "{agent} is over its rate of {rate}");
            }
        }
        let has_other_wait = self
            .open_calls_of(&agent)
            .any(|(id, _, stage)| id.instance == call_id.instance && matches!(stage, Stage::Waiting(_)));
        let is_next = purpose == FRESH && limits.max_in_flight.is_none() && !has_other_wait;
        self.agents
            .calls
            .insert(call_id, Call { agent, purpose, is_old: false, overtaken_by: is_next.then(BTreeMap::new) });
    }

    /// This comes once the call is running.
    pub fn audit_admission(&mut self, call_id: CallId, key: &InstanceKey) {
        let Some(call) = self.agents.calls.get(&call_id).filter(|call| call.purpose == FRESH) else { return };
        let agent = call.agent.clone();
        for server in [None, Some(key.server.clone())] {
            let ends = self.agents.holds.get(&(agent.clone(), server));
            assert!(ends.is_none_or(|ends| ends.is_some_and(|ends| ends <= self.now)), "{agent} passed its hold");
        }
        let is_running = |(_, call, stage): &(_, &Call, Stage)| call.purpose == FRESH && *stage == Stage::Running;
        let running = self.open_calls_of(&agent).filter(is_running).count();
        let limit = self.limits(&agent).max_in_flight.unwrap_or(usize::MAX);
        assert!(call.is_old || running <= limit, "{agent} has {running} calls in flight");

        for (id, entry) in &self.auditor.open {
            if id.instance == call_id.instance
                && matches!(entry.stage, Stage::Waiting(_))
                && let Some(counts) = self.agents.calls.get_mut(id).and_then(|call| call.overtaken_by.as_mut())
            {
                let count = counts.entry(agent.clone()).or_default();
                *count += 1;
                assert!(*count <= 2, "{id:?} starves behind {agent}");
            }
        }
    }

    /// This comes once the call has ended. It finds a place under an agent's limit that was never given back.
    pub fn audit_refusal(&self, call_id: CallId, refusal: &Refusal) {
        if refusal.is_agents_own && refusal.reason == Reason::Busy {
            let agent = &self.agents.calls[&call_id].agent;
            let limit = self.limits(agent).max_in_flight.expect("an agent with no limit was refused for it");
            assert!(self.open_calls_of(agent).count() >= limit, "{agent} was refused though it had a place");
        }
    }
}
