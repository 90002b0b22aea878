//! Decides whether a call is refused at once, kept waiting or admitted.

use std::time::Duration;

use super::breakers::{BreakerAdmissions, Evidence};
use super::instance::{Instance, Phase, QueueStage, Retirement};
use super::{Admission, AdmissionRequest, CallKind, Context, Decision, Purpose, Room};
use crate::model::{Moment, Reason, Refusal};
use crate::snapshot::BreakerState;

/// This many calls may wait for each instance. Further ones are refused as `busy` at once.
pub const MAX_WAITING: usize = 4096;
/// A server that refused our credential is tried again by a call, but no more often than this.
pub const AUTH_RETRY: Duration = Duration::from_secs(1);
/// A call that has waited its time while its server is on the way is looked at again this often.
const WAIT_EXTENSION: Duration = Duration::from_secs(1);

/// A request that waits, is in flight or holds a lease.
#[derive(Debug)]
pub struct TrackedCall {
    pub number: u64,
    pub request: AdmissionRequest,
    /// This is when it arrived or, once it has been admitted, when that happened.
    pub began: Moment,
    /// This is the end of its wait or, once it has been admitted, its timeout.
    pub deadline: Moment,
    pub admissions: BreakerAdmissions,
    /// Its agent has a question to answer.
    pub asking: bool,
    /// This is what `OpenWork::losses` was when it was admitted.
    pub losses: u64,
}

impl TrackedCall {
    pub fn new(cx: &mut Context, request: AdmissionRequest, timeout: Duration) -> Self {
        Self {
            number: cx.next_number(),
            request,
            began: cx.now,
            deadline: cx.now + timeout,
            admissions: BreakerAdmissions::default(),
            asking: false,
            losses: 0,
        }
    }

    pub fn may_evict(&self) -> bool {
        self.request.purpose != Purpose::Link(Room::Free)
    }
}

impl Instance {
    pub fn admit(&mut self, cx: &mut Context, request: AdmissionRequest) -> Admission {
        self.retired.take_if(|why| *why == Retirement::Unneeded);
        self.connected |= request.connected;
        self.note_wanted(cx);
        let mut call = TrackedCall::new(cx, request, cx.queue_timeout);
        let number = call.number;
        let checked = self.check(cx, &mut call);
        if checked.is_ok() && self.can_run(&call) && (self.work.waiting.is_empty() || self.skips_queue(&call)) {
            self.run(cx, call);
            return Admission::Admitted(self.call_id(number));
        }
        let crowded = || (self.work.waiting.len() >= MAX_WAITING).then(|| self.refuse_busy());
        if let Some(refusal) = checked.err().or_else(crowded) {
            self.record_evidence(cx, &call, Evidence::Nothing);
            return Admission::Refused(refusal);
        }
        self.work.waiting.push_back(call);
        Admission::Waiting(self.call_id(number))
    }

    /// Checks whether anything forbids a call. It is checked again while the call waits.
    fn check(&mut self, cx: &Context, call: &mut TrackedCall) -> Result<(), Refusal> {
        if let Some(refusal) = self.refuse_absent(cx) {
            return Err(refusal);
        }
        match call.request.purpose {
            Purpose::ForcedStart => return Ok(()),
            Purpose::Link(_) if self.alive() && self.pending_stop.is_none() => return Ok(()),
            _ => {}
        }
        if let Some(until) = self.rate_limited_until {
            return Err(self.refuse_rate_limited(until - cx.now));
        }
        let is_forced = call.request.purpose == Purpose::Call(CallKind::Forced);
        if self.continues_lease(call) {
            return Ok(());
        }
        if !is_forced && let Some(held) = cx.holds.covering(&self.key.server, call.request.tool.as_ref()) {
            return Err(self.refuse_held(cx, held));
        }
        match call.request.purpose {
            Purpose::Call(CallKind::Fresh | CallKind::FollowUp) => self.check_breakers(cx, call)?,
            Purpose::Call(CallKind::Canary) => self.check_canary(cx, call)?,
            Purpose::Call(CallKind::Forced) => {}
            _ if self.breakers.server.state() == BreakerState::Open => return Err(self.refuse_open(cx, None)),
            _ => {}
        }
        match self.phase {
            Phase::Backoff { until } => {
                let what = if self.owned() { "is waiting to be restarted" } else { "cannot be reached" };
                Err(self.refuse_unavailable(what, Some(until - cx.now)))
            }
            Phase::NeedsAuth { .. } if cx.now < self.since + AUTH_RETRY => Err(self.refuse_needs_auth()),
            _ => Ok(()),
        }
    }

    fn continues_lease(&self, call: &TrackedCall) -> bool {
        matches!(call.request.purpose, Purpose::Call(CallKind::FollowUp | CallKind::Blocking))
            && !self.work.leases.is_empty()
    }

    /// Returns true if it needs no place among the calls in flight, or has one already.
    fn skips_queue(&self, call: &TrackedCall) -> bool {
        !matches!(call.request.purpose, Purpose::Call(_)) || self.continues_lease(call)
    }

    fn can_run(&self, call: &TrackedCall) -> bool {
        if self.phase != Phase::Ready {
            return false;
        }
        let has_place = self.work.running.len() < self.settings.max_in_flight;
        match call.request.purpose {
            Purpose::Call(_) => {
                has_place && (self.pending_stop.is_none() && !self.making_room || self.continues_lease(call))
            }
            Purpose::Link(_) => true,
            // A probe may call off a restart for missed probes, but a restart is not done until the old life is over.
            Purpose::ForcedStart => {
                self.pending_stop.as_ref().is_none_or(|pending_stop| pending_stop.can_be_called_off())
            }
        }
    }

    fn run(&mut self, cx: &Context, mut call: TrackedCall) {
        if matches!(call.request.purpose, Purpose::Call(_)) {
            call.began = cx.now;
            call.losses = self.work.losses;
            call.deadline = call.timeout_from(cx.now, &self.settings);
            self.note_use(cx.now, &call);
            if call.is_canary() {
                self.work.last_canary = Some(call.number);
            }
            self.work.running.insert(call);
        }
    }

    /// Admits or refuses each waiting call that need wait no longer, in order of arrival.
    pub fn dispatch(&mut self, cx: &mut Context) {
        // Anything but a free place that could end a wait leaves an event or a pending stop. Without those, a long
        // queue need not be walked for each call.
        let is_routine = std::mem::replace(&mut self.work.events_seen, cx.events) == cx.events;
        let only_places_matter =
            is_routine && self.phase == Phase::Ready && self.pending_stop.is_none() && !self.making_room;
        for _ in 0..self.work.waiting.len() {
            if only_places_matter && self.work.running.len() >= self.settings.max_in_flight {
                break;
            }
            let Some(mut call) = self.work.waiting.pop_front() else { break };
            match self.check(cx, &mut call) {
                Err(refusal) => self.refuse_call(cx, &call, refusal),
                Ok(()) if self.can_run(&call) => {
                    cx.decide(self.call_id(call.number), Decision::Admit);
                    self.run(cx, call);
                }
                Ok(()) => self.work.waiting.push_back(call),
            }
        }
    }

    /// Ends a call with a refusal that does not count against any breaker.
    pub fn refuse_call(&mut self, cx: &mut Context, call: &TrackedCall, refusal: Refusal) {
        self.record_evidence(cx, call, Evidence::Nothing);
        cx.decide(self.call_id(call.number), Decision::Refuse(refusal));
    }

    pub fn refuse_waiters(&mut self, cx: &mut Context, refusal: &Refusal) {
        for call in std::mem::take(&mut self.work.waiting) {
            self.refuse_call(cx, &call, refusal.clone());
        }
    }

    pub fn take_waiter(&mut self, number: u64) -> Option<TrackedCall> {
        let index = self.work.waiting.iter().position(|call| call.number == number)?;
        self.work.waiting.remove(index)
    }

    /// Refuses the calls that have waited too long, unless their server is on its way.
    pub fn expire_waiters(&mut self, cx: &mut Context) {
        for mut call in std::mem::take(&mut self.work.waiting) {
            if call.deadline <= cx.now {
                if let Some(refusal) = self.refuse_waiting(cx, &call) {
                    if refusal.reason == Reason::FleetFull {
                        self.note_fleet_full(cx, &refusal);
                    }
                    self.refuse_call(cx, &call, refusal);
                    continue;
                }
                call.deadline = cx.now + WAIT_EXTENSION;
            }
            self.work.waiting.push_back(call);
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
