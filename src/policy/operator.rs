//! Operators' commands.

use super::breakers::tool_prefix;
use super::holds::Held;
use super::instance::{Instance, Phase};
use super::lifecycle::Departure;
use super::{Action, CallId, Context, Decision, InstanceId, Policy};
use crate::model::{Cause, InstanceKey, Moment, Reason, ServerName, Text, ToolName, units};
use crate::snapshot::{BreakerState, Event, EventKind, EvictionReason, Hold};

/// What an operator waits for.
#[derive(Clone, Debug, PartialEq)]
pub enum Errand {
    Probe { by: Text },
    Departure,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Removal {
    Evict,
    Restart,
}

impl Policy {
    /// The hold's own times are on the wall clock; `since` and `ends` are the same times on ours.
    pub fn trip(&mut self, now: Moment, hold: Hold, since: Moment, ends: Option<Moment>) {
        let subject = tool_prefix(hold.tool.as_ref());
        let length = ends.map(|ends| format!(" for {}", units::duration(ends - now))).unwrap_or_default();
        let reason = hold.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let target = InstanceKey::shared(hold.server.clone());
        let event =
            Event::about(&target, EventKind::BreakerHeld, format!("{subject}held by {}{length}{reason}", hold.by));
        self.cx.record(event.because(hold.reason.clone()).by(Some(hold.by.clone())));
        let whole_server = hold.tool.is_none();
        self.cx.holds.place(Held { hold, since, ends });
        self.cx.actions.push_back(Action::HoldsChanged);
        self.visit_all(now, &target, |instance, _| {
            if whole_server {
                instance.breakers.mark(now, BreakerState::Held);
            }
        });
    }

    /// Puts back a hold from before the supervisor started.
    pub fn restore_hold(&mut self, hold: Hold, since: Moment, ends: Option<Moment>) {
        self.cx.holds.place(Held { hold, since, ends });
    }

    pub fn holds(&self) -> Vec<Hold> {
        self.cx.holds.all().map(|held| held.hold.clone()).collect()
    }

    /// Lifts holds and closes breakers: one tool's, or all that a server has. Refills its restart budget too.
    pub fn reset(&mut self, now: Moment, server: &ServerName, tool: Option<&ToolName>, by: &Text) {
        let covers = |other: Option<&ToolName>| tool.is_none_or(|tool| other.is_some_and(|other| other.covers(tool)));
        let why = format!("reset by {by}");
        self.visit_all(now, &InstanceKey::shared(server.clone()), |instance, cx| {
            instance.move_breakers(
                cx,
                Some(by),
                |name, breaker| if covers(name) { breaker.close(now, why.clone()) } else { None },
            );
            if tool.is_none() {
                instance.forgive(cx);
            }
        });
        self.lift_holds(now, &why, Some(by), |held| held.hold.server == *server && covers(held.hold.tool.as_ref()));
    }

    pub(super) fn lift_holds(&mut self, now: Moment, why: &str, by: Option<&Text>, matches: impl Fn(&Held) -> bool) {
        for Held { hold, .. } in self.cx.holds.lift(matches) {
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
            self.visit_all(now, &target, |instance, _| {
                if hold.tool.is_none() {
                    instance.breakers.mark(now, instance.breakers.server.state());
                }
            });
        }
    }

    /// Probes a ready instance now. Success ends its breakers' cooldowns.
    pub fn probe(&mut self, now: Moment, id: InstanceId, by: &Text) -> Option<CallId> {
        self.visit(now, id, |instance, cx| {
            let ticket = instance.run_errand(cx, Errand::Probe { by: by.clone() });
            match instance.phase {
                Phase::Ready => instance.send_probe(cx),
                _ => instance.finish_probes(cx, &Err("it stopped before it could be probed".into())),
            }
            ticket
        })
    }

    /// The ticket is finished when the instance's tree is gone.
    pub fn remove(&mut self, now: Moment, id: InstanceId, removal: Removal, force: bool, by: &Text) -> Option<CallId> {
        self.visit(now, id, |instance, cx| {
            let ticket = instance.run_errand(cx, Errand::Departure);
            let (detail, by_whom) = (Text::from(format!("at the request of {by}")), Some(by.clone()));
            if force {
                instance.cut_calls(cx, Reason::Cancelled, &format!("was stopped by the operator {by} during the call"));
                instance.refuse_waiters(cx, &instance.refuse_cancelled(by, false));
            }
            instance.depart(match removal {
                Removal::Evict => Departure::Eviction { reason: EvictionReason::Operator, detail, by: by_whom },
                Removal::Restart => Departure::Restart { detail, by: by_whom },
            });
            ticket
        })
    }

    /// Ends one call, whether it waits or is in flight, or lets go of one task. False if there is no such call.
    pub fn cancel(&mut self, now: Moment, number: u64, by: &Text) -> bool {
        let owns = |instance: &&Instance| {
            let work = &instance.work;
            work.leases.contains_key(&number)
                || work.running.values().chain(&work.waiting).any(|call| call.number == number)
        };
        let Some(id) = self.instances.values().find(owns).map(|instance| instance.id) else { return false };
        self.visit(now, id, |instance, cx| {
            let running = instance.work.running.remove(number);
            let refusal = instance.refuse_cancelled(by, running.is_some());
            match running.or_else(|| instance.take_waiter(number)) {
                Some(call) => instance.turn_away(cx, &call, refusal),
                None => instance.end_lease(cx, number),
            }
            let event = Event::about(&instance.key, EventKind::CallCancelled, format!("call {number}, by {by}"));
            cx.record(event.by(Some(by.clone())));
        });
        true
    }
}

impl Instance {
    fn run_errand(&mut self, cx: &mut Context, errand: Errand) -> CallId {
        let number = cx.next_number();
        self.work.errands.push((number, errand));
        self.ticket(number)
    }

    fn forgive(&mut self, cx: &mut Context) {
        (self.budget, self.rate_limited_until) = (Default::default(), None);
        match self.phase {
            Phase::Backoff { .. } => self.enqueue(cx),
            Phase::Failed { .. } | Phase::NeedsAuth { .. } if self.eager() => self.enqueue(cx),
            Phase::Failed { .. } | Phase::NeedsAuth { .. } => self.enter(cx, Phase::Stopped),
            _ => {}
        }
    }

    pub(super) fn finish_probes(&mut self, cx: &mut Context, result: &Result<Text, Cause>) {
        for (number, errand) in std::mem::take(&mut self.work.errands) {
            let Errand::Probe { by } = errand else {
                self.work.errands.push((number, errand));
                continue;
            };
            let message = result.clone().map_or_else(|cause| cause, Cause::from);
            cx.record(Event::about(&self.key, EventKind::Probed, message).by(Some(by.clone())));
            if result.is_ok() {
                let now = cx.now;
                self.keepalive.denied = None;
                self.move_breakers(cx, Some(&by), |_, breaker| breaker.end_cooldown(now, "a probe was answered"));
            }
            cx.decide(self.ticket(number), Decision::Finish(result.clone()));
        }
    }

    pub(super) fn finish_departures(&mut self, cx: &mut Context) {
        let finished: Vec<_> = self.work.errands.extract_if(.., |(_, errand)| *errand == Errand::Departure).collect();
        for (number, _) in finished {
            cx.decide(self.ticket(number), Decision::Finish(Ok("stopped".into())));
        }
    }
}
