//! Decides whether a call is refused at once, kept waiting or admitted.

use std::time::Duration;

use super::breakers::{BreakerAdmissions, Evidence};
use super::instance::{Instance, Phase, Retirement};
use super::{Admission, AdmissionRequest, CallKind, Context, Decision, Purpose, Room};
use crate::model::{Moment, Refusal};
use crate::snapshot::BreakerState;

/// A server that refused our credential is tried again by a call, but no more often than this.
pub const AUTH_RETRY: Duration = Duration::from_secs(1);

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
    /// It counts against its agent's `max_in_flight`, if the agent has one.
    pub has_agents_place: bool,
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
            has_agents_place: false,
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
        match self.check(cx, &mut call) {
            Ok(()) => self.admit_within_limits(cx, call),
            Err(refusal) => self.turn_away(cx, &call, refusal),
        }
    }

    /// Takes a call that has passed `check` and its agent's limits.
    pub fn run_or_queue(&mut self, cx: &mut Context, call: TrackedCall) -> Admission {
        if self.can_run(&call) && (self.work.waiting.is_empty() || self.skips_queue(&call)) {
            let call_id = self.call_id(call.number);
            self.run(cx, call);
            return Admission::Admitted(call_id);
        }
        self.join_queue(cx, call)
    }

    /// Checks whether anything forbids a call. It is checked again while the call waits.
    pub fn check(&mut self, cx: &Context, call: &mut TrackedCall) -> Result<(), Refusal> {
        if let Some(refusal) = self.refuse_absent(cx).or_else(|| self.refuse_held_agent(cx, call)) {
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

    /// Checks a call that is new work against the holds on its agent, its server and its tool.
    pub fn refuse_any_hold(&self, cx: &Context, call: &TrackedCall) -> Option<Refusal> {
        let on_server = || cx.holds.covering(&self.key.server, call.request.tool.as_ref());
        self.refuse_held_agent(cx, call).or_else(|| Some(self.refuse_held(cx, on_server()?)))
    }

    /// Returns true if it takes no new work.
    pub fn is_draining(&self) -> bool {
        self.pending_stop.is_some() || self.making_room
    }

    pub fn continues_lease(&self, call: &TrackedCall) -> bool {
        matches!(call.request.purpose, Purpose::Call(CallKind::FollowUp | CallKind::Blocking))
            && !self.work.leases.is_empty()
    }

    /// Returns true if it needs no place among the calls in flight, or has one already.
    fn skips_queue(&self, call: &TrackedCall) -> bool {
        !matches!(call.request.purpose, Purpose::Call(_)) || self.continues_lease(call)
    }

    pub fn can_run(&self, call: &TrackedCall) -> bool {
        if self.phase != Phase::Ready {
            return false;
        }
        let has_place = self.work.running.len() < self.settings.max_in_flight;
        match call.request.purpose {
            Purpose::Call(_) => has_place && (!self.is_draining() || self.continues_lease(call)),
            Purpose::Link(_) => true,
            // A probe may call off a restart for missed probes, but a restart is not done until the old life is over.
            Purpose::ForcedStart => {
                self.pending_stop.as_ref().is_none_or(|pending_stop| pending_stop.can_be_called_off())
            }
        }
    }

    pub fn run(&mut self, cx: &Context, mut call: TrackedCall) {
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

    /// Ends a call with a refusal that does not count against any breaker.
    pub fn refuse_call(&mut self, cx: &mut Context, call: &TrackedCall, refusal: Refusal) {
        self.record_evidence(cx, call, Evidence::Nothing);
        cx.decide(self.call_id(call.number), Decision::Refuse(refusal));
    }

    /// Refuses a call whose caller has not been given its id.
    pub fn turn_away(&mut self, cx: &mut Context, call: &TrackedCall, refusal: Refusal) -> Admission {
        self.record_evidence(cx, call, Evidence::Nothing);
        Admission::Refused(refusal)
    }
}
