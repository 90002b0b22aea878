//! Admits the calls that wait for an instance, with agents taking turns, or refuses them.

use std::time::Duration;

use super::calls::TrackedCall;
use super::instance::{Instance, Phase, QueueStage};
use super::{Admission, Context, Decision};
use crate::model::{Reason, Refusal};

/// This many calls may wait for each instance, and as many for each agent's own `max_in_flight`.
pub const MAX_WAITING: usize = 4096;
/// A call that has waited its time while its server is on the way is looked at again this often.
const WAIT_EXTENSION: Duration = Duration::from_secs(1);

/// All that can end a wait, other than a free place or a deadline. While it stays the same, a queue need not be walked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WaitConditions {
    /// Every hold, breaker and rate limit begins with an event.
    events: u64,
    phase: Phase,
    /// If a stop is pending, this says whether it can be called off.
    pending_stop: Option<bool>,
    making_room: bool,
    is_absent: bool,
    has_leases: bool,
}

impl Instance {
    /// Queues a call. A full queue makes room at the cost of the agent that has the most in it.
    pub fn join_queue(&mut self, cx: &mut Context, call: TrackedCall) -> Admission {
        if self.work.waiting.len() >= MAX_WAITING {
            let giving_way = self.work.waiting.to_give_way_to(&call.request.agent);
            match giving_way.and_then(|number| self.work.waiting.remove(number)) {
                Some(other) => self.refuse_call(cx, &other, self.refuse_busy()),
                None => return self.turn_away(cx, &call, self.refuse_busy()),
            }
        }
        self.offer_room_turn(cx, &call);
        let call_id = self.call_id(call.number);
        self.work.waiting.push(call);
        Admission::Waiting(call_id)
    }

    /// Admits or refuses each waiting call that need wait no longer.
    pub fn dispatch(&mut self, cx: &mut Context) {
        if self.waiting_calls() == 0 {
            self.work.conditions_seen = None;
            return;
        }
        let conditions = Some(self.wait_conditions(cx));
        if std::mem::replace(&mut self.work.conditions_seen, conditions) != conditions {
            self.recheck_agent_limited(cx);
            for number in self.work.waiting.in_turn().collect::<Vec<_>>() {
                self.reconsider(cx, number);
            }
        }
        while let Some(number) = self.next_to_run() {
            self.reconsider(cx, number);
        }
    }

    /// Counts the calls that wait, whether for this instance or for their agent's limit.
    pub fn waiting_calls(&self) -> usize {
        self.work.waiting.len() + self.work.agent_limited.len()
    }

    fn wait_conditions(&self, cx: &Context) -> WaitConditions {
        WaitConditions {
            events: cx.events,
            phase: self.phase,
            pending_stop: self.pending_stop.as_ref().map(|pending_stop| pending_stop.can_be_called_off()),
            making_room: self.making_room,
            is_absent: cx.shutting_down || self.retired.is_some() || !self.settings.enabled,
            has_leases: !self.work.leases.is_empty(),
        }
    }

    fn next_to_run(&self) -> Option<u64> {
        let has_place = self.phase == Phase::Ready && self.work.running.len() < self.settings.max_in_flight;
        // Only a call that continues a lease passes a drain.
        if !has_place || self.is_draining() && self.work.leases.is_empty() {
            return None;
        }
        let waiting = &self.work.waiting;
        waiting.in_turn().find(|&number| waiting.get(number).is_some_and(|call| self.can_run(call)))
    }

    fn reconsider(&mut self, cx: &mut Context, number: u64) {
        let Some(mut call) = self.work.waiting.take_out(number) else { return };
        match self.check(cx, &mut call) {
            Err(refusal) => {
                self.work.waiting.end_turn(number, false);
                self.refuse_call(cx, &call, refusal);
            }
            Ok(()) if self.can_run(&call) => {
                self.work.waiting.end_turn(number, true);
                cx.decide(self.call_id(number), Decision::Admit);
                self.run(cx, call);
            }
            Ok(()) => self.work.waiting.put_back(call),
        }
    }

    pub fn refuse_waiters(&mut self, cx: &mut Context, refusal: &Refusal) {
        for call in self.work.waiting.take_all() {
            self.refuse_call(cx, &call, refusal.clone());
        }
    }

    pub fn take_waiter(&mut self, cx: &mut Context, number: u64) -> Option<TrackedCall> {
        self.work.waiting.remove(number).or_else(|| self.take_agent_limited(cx, number))
    }

    /// Refuses the calls that have waited too long, unless their server is on its way.
    pub fn expire_waiters(&mut self, cx: &mut Context) {
        while let Some((_, number)) = self.work.waiting.earliest().filter(|(at, _)| *at <= cx.now)
            && let Some(mut call) = self.work.waiting.take_out(number)
        {
            let Some(refusal) = self.refuse_waiting(cx, &call) else {
                call.deadline = cx.now + WAIT_EXTENSION;
                self.work.waiting.put_back(call);
                continue;
            };
            self.work.waiting.end_turn(number, false);
            if refusal.reason == Reason::FleetFull {
                self.note_fleet_full(cx, &refusal);
            }
            self.refuse_call(cx, &call, refusal);
        }
    }

    /// Gives the refusal for a call whose wait is over, or `None` if it may wait on. Starts and teardowns have bounds
    /// of their own, and are not charged to the calls that wait for them.
    fn refuse_waiting(&self, cx: &Context, call: &TrackedCall) -> Option<Refusal> {
        match (self.phase, &self.pending_stop) {
            // The calls that hold up its restart began before this one, and will time out before it would.
            (Phase::Ready, Some(why)) if why.is_failure() && cx.now <= call.began + self.settings.call_timeout => None,
            (Phase::Ready, Some(_)) => {
                let last_ends = self.work.running.values().map(|call| call.deadline - cx.now).max();
                Some(self.refuse_unavailable("is finishing its calls before it stops", last_ends))
            }
            (Phase::Ready, None) if !self.making_room => Some(self.refuse_busy()),
            (Phase::Ready | Phase::Queued { stage: QueueStage::NeedsRoom, .. }, _) => Some(self.refuse_fleet_full(cx)),
            (Phase::Reconnecting { .. }, _) => Some(self.refuse_unavailable("is being reconnected", None)),
            _ => None,
        }
    }
}
