//! Holds an agent to its `rate` and its `max_in_flight`, over all servers.
//!
//! A call that waits for its agent's limit is not yet in its instance's queue. So it starts no server, evicts none,
//! takes no trial's place, and says nothing of its server's health.

use super::agent_table::{AgentUsage, Allowance};
use super::breakers::Evidence;
use super::calls::TrackedCall;
use super::instance::Instance;
use super::waiting::MAX_WAITING;
use super::{Admission, CallKind, Context, Decision, Policy, Purpose};
use crate::config::Config;
use crate::model::{Reason, Refusal, units};

impl Policy {
    /// Counts the calls that are under way against the new limits, so that a limit set during a flood bites at once.
    pub(super) fn set_agent_limits(&mut self, config: &Config) {
        self.cx.agents.set_limits(&config.agents);
        for instance in self.instances.values() {
            let calls = instance.work.running.values().chain(instance.work.waiting.iter());
            for call in calls.filter(|call| call.has_agents_place) {
                self.cx.agents.with_usage(&call.request.agent, AgentUsage::take_place);
            }
        }
    }

    /// Sends on to their instances the calls whose agents now have a place for them.
    pub(super) fn let_agents_proceed(&mut self) {
        while let Some(call_id) = self.cx.agents.next_to_proceed() {
            self.update_noting_room(call_id.instance, |instance, cx| instance.proceed(cx, call_id.number));
        }
    }
}

impl Instance {
    /// Tells whether its agent's holds and limits apply to a call. Work that has begun may always be finished.
    pub fn is_agents_new_work(&self, call: &TrackedCall) -> bool {
        matches!(call.request.purpose, Purpose::Call(CallKind::Fresh | CallKind::FollowUp | CallKind::Blocking))
            && !self.continues_lease(call)
    }

    /// Admits a call that nothing else forbids, unless its agent's limits refuse it or have it wait.
    pub fn admit_within_limits(&mut self, cx: &mut Context, mut call: TrackedCall) -> Admission {
        if !self.is_agents_new_work(&call) {
            return self.run_or_queue(cx, call);
        }
        let (now, call_id) = (cx.now, self.call_id(call.number));
        let allowance = cx.agents.with_usage(&call.request.agent, |usage| {
            let allowance = usage.allowance(now);
            match allowance {
                Allowance::Free => usage.take_place(),
                Allowance::NoPlace { waiting: ..MAX_WAITING } => usage.add_waiting(call_id),
                Allowance::NoPlace { .. } | Allowance::OverRate { .. } => return allowance,
            }
            usage.use_rate(now);
            allowance
        });
        let refusal = match allowance.unwrap_or(Allowance::Free) {
            Allowance::Free => {
                call.has_agents_place = true;
                return self.run_or_queue(cx, call);
            }
            Allowance::NoPlace { waiting: ..MAX_WAITING } => {
                self.record_evidence(cx, &call, Evidence::Nothing);
                call.admissions = Default::default();
                self.work.agent_limited.insert(call);
                return Admission::Waiting(call_id);
            }
            Allowance::NoPlace { .. } => self.refuse_agent_busy(cx, &call),
            Allowance::OverRate { rate, retry } => {
                let what = format!("has used up its rate of {rate}");
                Refusal::of_agent(Reason::RateLimited, &self.key.server, &call.request.agent, &what, Some(retry))
            }
        };
        self.turn_away(cx, &call, refusal)
    }

    /// Its wait for the instance begins anew, so that the agent's own limit is never taken for the server's.
    fn proceed(&mut self, cx: &mut Context, number: u64) {
        let Some(mut call) = self.work.agent_limited.remove(number) else { return };
        cx.agents.with_usage(&call.request.agent, AgentUsage::take_place);
        call.has_agents_place = true;
        call.began = cx.now;
        call.deadline = cx.now + cx.queue_timeout;
        let admission = match self.check(cx, &mut call) {
            Ok(()) => self.run_or_queue(cx, call),
            Err(refusal) => self.turn_away(cx, &call, refusal),
        };
        match admission {
            Admission::Admitted(call_id) => cx.decide(call_id, Decision::Admit),
            Admission::Refused(refusal) => cx.decide(self.call_id(number), Decision::Refuse(refusal)),
            Admission::Waiting(_) => {}
        }
    }

    pub fn take_agent_limited(&mut self, cx: &mut Context, number: u64) -> Option<TrackedCall> {
        let call = self.work.agent_limited.remove(number)?;
        cx.agents.remove_waiting(&call.request.agent, number);
        Some(call)
    }

    /// Refuses the calls that a hold now covers, or whose server is gone. Other trouble may pass before their turn.
    pub fn recheck_agent_limited(&mut self, cx: &mut Context) {
        let refusal_of = |call: &TrackedCall| self.refuse_absent(cx).or_else(|| self.refuse_any_hold(cx, call));
        let calls = self.work.agent_limited.values();
        let refused: Vec<_> = calls.filter_map(|call| Some((call.number, refusal_of(call)?))).collect();
        for (number, refusal) in refused {
            if let Some(call) = self.take_agent_limited(cx, number) {
                self.refuse_call(cx, &call, refusal);
            }
        }
    }

    pub fn expire_agent_limited(&mut self, cx: &mut Context) {
        while let Some((_, number)) = self.work.agent_limited.earliest().filter(|(at, _)| *at <= cx.now)
            && let Some(call) = self.take_agent_limited(cx, number)
        {
            let refusal = self.refuse_agent_busy(cx, &call);
            self.refuse_call(cx, &call, refusal);
        }
    }

    fn refuse_agent_busy(&self, cx: &Context, call: &TrackedCall) -> Refusal {
        let agent = &call.request.agent;
        let calls = units::count(cx.agents.limits(agent).max_in_flight.unwrap_or_default(), "call");
        let what = format!("may have only {calls} in flight, and must let those finish first");
        Refusal::of_agent(Reason::Busy, &self.key.server, agent, &what, None)
    }
}
