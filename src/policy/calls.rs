//! A call's way in: refused at once, kept waiting, or admitted.

use std::time::Duration;

use super::breakers::{Evidence, Passes};
use super::instance::{Instance, Phase, QueueStage, Retirement};
use super::{Admission, CallKind, Context, Decision, Demand, Purpose, Room};
use crate::model::{Moment, Reason, Refusal};
use crate::snapshot::BreakerState;

/// For each instance. Past this, calls are refused as `busy` at once.
pub const MAX_WAITING: usize = 4096;
/// A server that refused our credential is tried again by a call, but no more often than this.
pub const AUTH_RETRY: Duration = Duration::from_secs(1);
/// A call that has waited its time while its server is on the way is looked at again this often.
const WAIT_EXTENSION: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Call {
    pub number: u64,
    pub demand: Demand,
    /// When it arrived, and once admitted, when that was.
    pub began: Moment,
    /// The end of its wait, and once admitted, its timeout.
    pub deadline: Moment,
    pub passes: Passes,
    /// Its agent has a question to answer.
    pub asking: bool,
    /// `Work::losses` at its admission.
    pub losses: u64,
}

impl Call {
    pub fn new(cx: &mut Context, demand: Demand, patience: Duration) -> Self {
        let (number, began, passes) = (cx.next_number(), cx.now, Passes::default());
        Self { number, demand, began, deadline: began + patience, passes, asking: false, losses: 0 }
    }

    pub fn may_evict(&self) -> bool {
        self.demand.purpose != Purpose::Link(Room::Free)
    }
}

impl Instance {
    pub fn admit(&mut self, cx: &mut Context, demand: Demand) -> Admission {
        self.retired.take_if(|why| *why == Retirement::Unneeded);
        self.connected |= demand.connected;
        let mut call = Call::new(cx, demand, cx.queue_timeout);
        let number = call.number;
        let checked = self.check(cx, &mut call);
        if checked.is_ok() && self.can_run(&call) && (self.work.waiting.is_empty() || self.jumps_the_line(&call)) {
            self.run(cx, call);
            return Admission::Admitted(self.ticket(number));
        }
        let crowded = || (self.work.waiting.len() >= MAX_WAITING).then(|| self.refuse_busy());
        if let Some(refusal) = checked.err().or_else(crowded) {
            self.weigh_evidence(cx, &call, Evidence::Nothing);
            return Admission::Refused(refusal);
        }
        self.work.waiting.push_back(call);
        Admission::Waiting(self.ticket(number))
    }

    /// Whether anything forbids a call. It is asked again while the call waits.
    fn check(&mut self, cx: &Context, call: &mut Call) -> Result<(), Refusal> {
        if let Some(refusal) = self.refuse_absent(cx) {
            return Err(refusal);
        }
        match call.demand.purpose {
            Purpose::ForcedStart => return Ok(()),
            Purpose::Link(_) if self.alive() && self.departure.is_none() => return Ok(()),
            _ => {}
        }
        if let Some(until) = self.rate_limited_until {
            return Err(self.refuse_rate_limited(until - cx.now));
        }
        if self.continues_lease(call) {
            return Ok(());
        }
        if let Some(held) = cx.holds.covering(&self.key.server, call.demand.tool.as_ref()) {
            return Err(self.refuse_held(cx, held));
        }
        match call.demand.purpose {
            Purpose::Call(CallKind::Fresh | CallKind::FollowUp) => self.pass_breakers(cx, call)?,
            _ if self.breakers.server.state() == BreakerState::Open => return Err(self.refuse_open(cx, None)),
            _ => {}
        }
        match self.phase {
            Phase::Backoff { until } => {
                Err(self.refuse_unavailable("is waiting to be restarted", Some(until - cx.now)))
            }
            Phase::NeedsAuth { .. } if cx.now < self.since + AUTH_RETRY => Err(self.refuse_needs_auth()),
            _ => Ok(()),
        }
    }

    fn continues_lease(&self, call: &Call) -> bool {
        matches!(call.demand.purpose, Purpose::Call(CallKind::FollowUp | CallKind::Blocking))
            && !self.work.leases.is_empty()
    }

    /// Needs no place among the calls in flight, or has one already.
    fn jumps_the_line(&self, call: &Call) -> bool {
        !matches!(call.demand.purpose, Purpose::Call(_)) || self.continues_lease(call)
    }

    fn can_run(&self, call: &Call) -> bool {
        if self.phase != Phase::Ready {
            return false;
        }
        let has_place = self.work.running.len() < self.settings.max_in_flight;
        match call.demand.purpose {
            Purpose::Call(_) => has_place && (self.departure.is_none() && !self.yielding || self.continues_lease(call)),
            Purpose::Link(_) => true,
            // A probe may call off a restart for missed probes, but a restart is not done until the old life is over.
            Purpose::ForcedStart => self.departure.as_ref().is_none_or(|departure| departure.can_be_called_off()),
        }
    }

    fn run(&mut self, cx: &Context, mut call: Call) {
        if matches!(call.demand.purpose, Purpose::Call(_)) {
            (call.began, call.losses) = (cx.now, self.work.losses);
            call.deadline = call.timeout_from(cx.now, &self.settings);
            self.last_used = Some(cx.now);
            self.work.running.insert(call);
        }
    }

    /// Admits or refuses each waiting call that need wait no longer, in order of arrival.
    pub fn dispatch(&mut self, cx: &mut Context) {
        // Whatever else could end a wait leaves an event or a departure, so a long line is not walked for each call.
        let is_routine = std::mem::replace(&mut self.work.events_seen, cx.events) == cx.events;
        let in_line = is_routine && self.phase == Phase::Ready && self.departure.is_none() && !self.yielding;
        for _ in 0..self.work.waiting.len() {
            if in_line && self.work.running.len() >= self.settings.max_in_flight {
                break;
            }
            let Some(mut call) = self.work.waiting.pop_front() else { break };
            match self.check(cx, &mut call) {
                Err(refusal) => self.turn_away(cx, &call, refusal),
                Ok(()) if self.can_run(&call) => {
                    cx.decide(self.ticket(call.number), Decision::Admit);
                    self.run(cx, call);
                }
                Ok(()) => self.work.waiting.push_back(call),
            }
        }
    }

    pub fn turn_away(&mut self, cx: &mut Context, call: &Call, refusal: Refusal) {
        self.weigh_evidence(cx, call, Evidence::Nothing);
        cx.decide(self.ticket(call.number), Decision::Refuse(refusal));
    }

    pub fn refuse_waiters(&mut self, cx: &mut Context, refusal: &Refusal) {
        for call in std::mem::take(&mut self.work.waiting) {
            self.turn_away(cx, &call, refusal.clone());
        }
    }

    pub fn take_waiter(&mut self, number: u64) -> Option<Call> {
        let index = self.work.waiting.iter().position(|call| call.number == number)?;
        self.work.waiting.remove(index)
    }

    pub fn expire_waiters(&mut self, cx: &mut Context) {
        for mut call in std::mem::take(&mut self.work.waiting) {
            if call.deadline <= cx.now {
                if let Some(refusal) = self.refuse_waiting(cx, &call) {
                    if refusal.reason == Reason::FleetFull {
                        self.note_fleet_full(cx, &refusal);
                    }
                    self.turn_away(cx, &call, refusal);
                    continue;
                }
                call.deadline = cx.now + WAIT_EXTENSION;
            }
            self.work.waiting.push_back(call);
        }
    }

    /// Starts and teardowns have bounds of their own, and are not charged to the calls that wait for them.
    fn refuse_waiting(&self, cx: &Context, call: &Call) -> Option<Refusal> {
        match (self.phase, &self.departure) {
            // The calls that hold up its restart began before this one, and will time out before it would.
            (Phase::Ready, Some(why)) if why.is_failure() && cx.now <= call.began + self.settings.call_timeout => None,
            (Phase::Ready, Some(_)) => {
                let last_ends = self.work.running.values().map(|call| call.deadline - cx.now).max();
                Some(self.refuse_unavailable("is finishing its calls before it stops", last_ends))
            }
            (Phase::Ready, None) if !self.yielding => Some(self.refuse_busy()),
            (Phase::Ready | Phase::Queued { stage: QueueStage::NeedsRoom, .. }, _) => Some(self.refuse_fleet_full(cx)),
            (Phase::Reconnecting { .. }, _) => Some(self.refuse_unavailable("is being reconnected", None)),
            _ => None,
        }
    }
}
