//! Carries out operators' commands.

use super::breakers::tool_prefix;
use super::holds::ActiveHold;
use super::instance::{Instance, Phase};
use super::lifecycle::PendingStop;
use super::{Action, CallId, Context, Decision, InstanceId, Policy};
use crate::model::{Cause, InstanceKey, Moment, Reason, ServerName, Text, ToolName, units};
use crate::snapshot::{BreakerState, Event, EventKind, EvictionReason, Hold};

/// A command whose operator waits for its result.
#[derive(Clone, Debug, PartialEq)]
pub enum OperatorRequest {
    Probe { by: Text },
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Removal {
    Evict,
    Restart,
}

impl Policy {
    /// Places a hold. Its own times are on the wall clock, and `since` and `ends` are the same times on the monotonic
    /// one.
    pub fn trip(&mut self, now: Moment, hold: Hold, since: Moment, ends: Option<Moment>) {
        let subject = tool_prefix(hold.tool.as_ref());
        let length = ends.map(|ends| format!(" for {}", units::duration(ends - now))).unwrap_or_default();
        let reason = hold.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let target = InstanceKey::shared(hold.server.clone());
        let event =
            Event::about(&target, EventKind::BreakerHeld, format!("{subject}held by {}{length}{reason}", hold.by));
        self.cx.record(event.because(hold.reason.clone()).by(Some(hold.by.clone())));
        let whole_server = hold.tool.is_none();
        self.cx.holds.place(ActiveHold { hold, since, ends });
        self.cx.actions.push_back(Action::HoldsChanged);
        self.update_all(now, &target, |instance, _| {
            if whole_server {
                instance.breakers.add_to_timeline(now, BreakerState::Held);
            }
        });
    }

    /// Puts back a hold from before the supervisor started.
    pub fn restore_hold(&mut self, hold: Hold, since: Moment, ends: Option<Moment>) {
        self.cx.holds.place(ActiveHold { hold, since, ends });
    }

    pub fn holds(&self) -> Vec<Hold> {
        self.cx.holds.all().map(|held| held.hold.clone()).collect()
    }

    /// Lifts the holds and closes the breakers of one tool. With no tool it does so for the whole server, and refills
    /// its restart budget too.
    pub fn reset(&mut self, now: Moment, server: &ServerName, tool: Option<&ToolName>, by: &Text) {
        let covers = |other: Option<&ToolName>| tool.is_none_or(|tool| other.is_some_and(|other| other.covers(tool)));
        let why = format!("reset by {by}");
        self.update_all(now, &InstanceKey::shared(server.clone()), |instance, cx| {
            instance.change_breakers(
                cx,
                Some(by),
                |name, breaker| if covers(name) { breaker.close(now, why.clone()) } else { None },
            );
            if tool.is_none() {
                instance.refill_budget(cx);
            }
        });
        self.lift_holds(now, &why, Some(by), |held| held.hold.server == *server && covers(held.hold.tool.as_ref()));
    }

    pub(super) fn lift_holds(
        &mut self,
        now: Moment,
        why: &str,
        by: Option<&Text>,
        matches: impl Fn(&ActiveHold) -> bool,
    ) {
        for ActiveHold { hold, .. } in self.cx.holds.lift(matches) {
            let target = InstanceKey::shared(hold.server);
            let subject = tool_prefix(hold.tool.as_ref());
            let is_open = |instance: &Instance| instance.breakers.state_of(hold.tool.as_ref()) == BreakerState::Open;
            let (kind, rest) = match self.matching(&target).any(is_open) {
                true => (EventKind::BreakerOpened, ", but its breaker is open"),
                false => (EventKind::BreakerClosed, ""),
            };
            let message = format!("{subject}the hold by {} is over: {why}{rest}", hold.by);
            self.cx.record(Event { tool: hold.tool.clone(), ..Event::about(&target, kind, message).by(by.cloned()) });
            self.cx.actions.push_back(Action::HoldsChanged);
            self.update_all(now, &target, |instance, _| {
                if hold.tool.is_none() {
                    instance.breakers.add_to_timeline(now, instance.breakers.server.state());
                }
            });
        }
    }

    /// Probes a ready instance now. Success ends its breakers' cooldowns.
    pub fn probe(&mut self, now: Moment, id: InstanceId, by: &Text) -> Option<CallId> {
        self.update(now, id, |instance, cx| {
            let call_id = instance.add_operator_request(cx, OperatorRequest::Probe { by: by.clone() });
            match instance.phase {
                Phase::Ready => instance.send_probe(cx),
                _ => instance.finish_probes(cx, &Err("it stopped before it could be probed".into())),
            }
            call_id
        })
    }

    /// Evicts or restarts an instance. `Decision::Finish` follows for the returned id when its tree is gone. With
    /// `force`, calls are ended and not waited for.
    pub fn remove(&mut self, now: Moment, id: InstanceId, removal: Removal, force: bool, by: &Text) -> Option<CallId> {
        self.update(now, id, |instance, cx| {
            let call_id = instance.add_operator_request(cx, OperatorRequest::Stop);
            let detail = Text::from(format!("at the request of {by}"));
            let by_whom = Some(by.clone());
            if force {
                instance.abort_calls(
                    cx,
                    Reason::Cancelled,
                    &format!("was stopped by the operator {by} during the call"),
                );
                instance.refuse_waiters(cx, &instance.refuse_cancelled(by, false));
            }
            instance.request_stop(match removal {
                Removal::Evict => PendingStop::Eviction { reason: EvictionReason::Operator, detail, by: by_whom },
                Removal::Restart => PendingStop::Restart { detail, by: by_whom },
            });
            call_id
        })
    }

    /// Ends one call, whether it waits or is in flight, or lets go of one task. Returns false if there is no such call.
    pub fn cancel(&mut self, now: Moment, number: u64, by: &Text) -> bool {
        let owns = |instance: &&Instance| {
            let work = &instance.work;
            let tables = [&work.running, &work.leases, &work.agent_limited];
            tables.iter().any(|table| table.contains_key(&number)) || work.waiting.get(number).is_some()
        };
        let Some(id) = self.instances.values().find(owns).map(|instance| instance.id) else { return false };
        self.update(now, id, |instance, cx| {
            let running = instance.work.running.remove(number);
            let refusal = instance.refuse_cancelled(by, running.is_some());
            match running.or_else(|| instance.take_waiter(cx, number)) {
                Some(call) => instance.refuse_call(cx, &call, refusal),
                None => instance.end_lease(cx, number),
            }
            let event = Event::about(&instance.key, EventKind::CallCancelled, format!("call {number}, by {by}"));
            cx.record(event.by(Some(by.clone())));
        });
        true
    }
}

impl Instance {
    fn add_operator_request(&mut self, cx: &mut Context, operator_request: OperatorRequest) -> CallId {
        let number = cx.next_number();
        self.work.operator_requests.push((number, operator_request));
        self.call_id(number)
    }

    fn refill_budget(&mut self, cx: &mut Context) {
        self.budget = Default::default();
        self.end_rate_limit(cx);
        match self.phase {
            // Only an answer can show that our credential is taken again.
            Phase::Ready if self.keepalive.denied.is_some() && self.keepalive.probe.is_none() => self.send_probe(cx),
            Phase::Backoff { .. } => self.enqueue(cx),
            Phase::Failed { .. } | Phase::NeedsAuth { .. } if self.eager() => self.enqueue(cx),
            Phase::Failed { .. } | Phase::NeedsAuth { .. } => self.enter(cx, Phase::Stopped),
            _ => {}
        }
    }

    /// Gives a probe's result to every operator who waits for one.
    pub(super) fn finish_probes(&mut self, cx: &mut Context, result: &Result<Text, Cause>) {
        for (number, operator_request) in std::mem::take(&mut self.work.operator_requests) {
            let OperatorRequest::Probe { by } = operator_request else {
                self.work.operator_requests.push((number, operator_request));
                continue;
            };
            let message = result.clone().map_or_else(|cause| cause, Cause::from);
            cx.record(Event::about(&self.key, EventKind::Probed, message).by(Some(by.clone())));
            if result.is_ok() {
                let now = cx.now;
                self.keepalive.denied = None;
                self.change_breakers(cx, Some(&by), |_, breaker| breaker.end_cooldown(now, "a probe was answered"));
            }
            cx.decide(self.call_id(number), Decision::Finish(result.clone()));
        }
    }

    pub(super) fn finish_stop_requests(&mut self, cx: &mut Context) {
        let finished: Vec<_> = self
            .work
            .operator_requests
            .extract_if(.., |(_, operator_request)| *operator_request == OperatorRequest::Stop)
            .collect();
        for (number, _) in finished {
            cx.decide(self.call_id(number), Decision::Finish(Ok("stopped".into())));
        }
    }
}
