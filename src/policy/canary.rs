//! Admits canaries. One never waits, starts a server or keeps it running, and only as a trial does it move a breaker.

use super::calls::TrackedCall;
use super::instance::{Instance, Phase};
use super::{CallKind, Context, InstanceId, Policy, Purpose};
use crate::model::{InstanceKey, Moment, Reason, Refusal, ToolName};
use crate::snapshot::BreakerState;

/// A running instance that has a canary.
#[derive(Clone, Debug, PartialEq)]
pub struct CanaryTarget {
    pub id: InstanceId,
    pub key: InstanceKey,
    /// This is set while a breaker that the canary would pass is half-open.
    pub on_trial_since: Option<Moment>,
}

impl Policy {
    pub fn canary_targets(&self) -> Vec<CanaryTarget> {
        let target = |instance: &Instance| {
            let tool = ToolName::new(&instance.settings.canary.as_ref()?.tool);
            let breakers = [Some(&instance.breakers.server), instance.breakers.tools.get(&tool)];
            let half_open = breakers.into_iter().flatten().find(|breaker| breaker.state() == BreakerState::HalfOpen);
            let on_trial_since = half_open.map(|breaker| breaker.since);
            Some(CanaryTarget { id: instance.id, key: instance.key.clone(), on_trial_since })
        };
        self.instances.values().filter(|instance| instance.phase == Phase::Ready).filter_map(target).collect()
    }
}

impl TrackedCall {
    pub fn is_canary(&self) -> bool {
        self.request.purpose == Purpose::Call(CallKind::Canary)
    }
}

impl Instance {
    /// Checks that a canary can be sent at once, and gives it a trial's place if a breaker is half-open.
    pub fn check_canary(&mut self, cx: &Context, call: &mut TrackedCall) -> Result<(), Refusal> {
        if self.phase != Phase::Ready || self.pending_stop.is_some() || self.making_room {
            return Err(self.refuse_unavailable("is not serving", None));
        }
        let has_place = self.work.running.len() < self.settings.max_in_flight && self.work.waiting.is_empty();
        if !has_place || self.running_canary().is_some() {
            return Err(self.refuse_busy());
        }
        self.check_trial(cx, call)
    }

    /// Gives the number of the canary that is in flight, if one is.
    pub fn running_canary(&self) -> Option<u64> {
        self.work.last_canary.filter(|number| self.work.running.contains_key(number))
    }

    /// Counts the calls in flight other than a canary, which nothing has to wait for.
    pub fn running_calls(&self) -> usize {
        self.work.running.len() - usize::from(self.running_canary().is_some())
    }

    pub fn cancel_canary(&mut self, cx: &mut Context) {
        if let Some(call) = self.running_canary().and_then(|number| self.work.running.remove(number)) {
            self.refuse_call(cx, &call, self.refuse_delivered(Reason::Cancelled, "is about to stop"));
        }
    }

    /// Puts off the instance's reaping, unless the call is a canary.
    pub fn note_use(&mut self, now: Moment, call: &TrackedCall) {
        if !call.is_canary() {
            self.last_used = Some(now);
        }
    }
}
