//! An admitted call's way out: its timeout, its outcome, and what that counts as.

use std::time::Duration;

use super::breaker::{Failure, Origin};
use super::breakers::Evidence;
use super::calls::Call;
use super::instance::{Instance, Phase};
use super::lifecycle::Departure;
use super::{CallKind, Completion, Context, Decision, Purpose, Settlement, Trouble, TroubleKind};
use crate::config;
use crate::model::{Cause, Moment, Reason, Refusal, Text, ToolName, units};
use crate::snapshot::EventKind;

impl Call {
    /// Its `call_timeout` and `max_call_time`.
    fn limits(&self, settings: &config::Server) -> (Duration, Duration) {
        let tool = self.demand.tool.as_ref().and_then(|tool| settings.tools.get(tool.as_str()));
        let tool = tool.copied().unwrap_or_default();
        let timeout = tool.call_timeout.unwrap_or(settings.call_timeout);
        (timeout, tool.max_call_time.unwrap_or(settings.max_call_time.max(timeout)))
    }

    pub fn timeout_from(&self, now: Moment, settings: &config::Server) -> Moment {
        let (timeout, longest) = self.limits(settings);
        let paused = self.asking || self.demand.purpose == Purpose::Call(CallKind::Blocking);
        if paused { self.began + longest } else { (self.began + longest).min(now + timeout) }
    }

    fn name(&self) -> Text {
        self.demand.tool.as_ref().map_or_else(|| self.demand.method.clone(), ToolName::shown)
    }
}

impl Instance {
    /// Progress, a question or its answer: each restarts the timeout, or pauses it.
    pub fn stir(&mut self, cx: &Context, number: u64, asking: Option<bool>) {
        let Some(mut call) = self.work.running.remove(number) else { return };
        call.asking = asking.unwrap_or(call.asking);
        call.deadline = call.timeout_from(cx.now, &self.settings);
        self.work.running.insert(call);
        if asking != Some(false) {
            self.heard(cx.now);
        }
    }

    pub fn settle(&mut self, cx: &mut Context, number: u64, outcome: Completion) -> Settlement {
        let lost = matches!(outcome, Completion::Failed(Trouble { kind: TroubleKind::Lost, delivered: true, .. }));
        if lost && self.phase == Phase::Dying && self.work.running.contains_key(&number) {
            return Settlement::Deferred;
        }
        let Some(call) = self.work.running.remove(number) else {
            self.abandon(cx, number);
            return Settlement::Done;
        };
        self.last_used = Some(cx.now);
        match outcome {
            Completion::Cancelled => self.weigh_evidence(cx, &call, Evidence::Nothing),
            Completion::AnsweredWithError if self.settings.breaker.count_tool_errors => {
                let detail = Cause::from(format!("{} returned an error", call.name()));
                let failure = Failure { origin: Origin::Calls, timed_out: false, detail: &detail };
                self.answered(cx, &call, Evidence::AgainstTool(failure));
                self.history.last_error = Some(detail);
            }
            Completion::Answered | Completion::AnsweredWithError => self.answered(cx, &call, Evidence::Success),
            Completion::Failed(trouble) => return Settlement::Refused(self.call_failed(cx, &call, trouble)),
        }
        Settlement::Done
    }

    /// Its holder no longer waits for it, whatever it is.
    fn abandon(&mut self, cx: &mut Context, number: u64) {
        if let Some(call) = self.take_waiter(number) {
            self.weigh_evidence(cx, &call, Evidence::Nothing);
        }
        self.end_lease(cx, number);
        self.work.errands.retain(|(errand, _)| *errand != number);
    }

    pub fn end_lease(&mut self, cx: &Context, number: u64) {
        if self.work.leases.remove(number).is_some() {
            self.last_used = Some(cx.now);
        }
    }

    fn answered(&mut self, cx: &mut Context, call: &Call, evidence: Evidence) {
        self.heard(cx.now);
        self.keepalive.denied = None;
        self.weigh_evidence(cx, call, evidence);
    }

    fn call_failed(&mut self, cx: &mut Context, call: &Call, trouble: Trouble) -> Refusal {
        let failure = |origin| Failure { origin, timed_out: false, detail: &trouble.detail };
        match trouble.kind {
            TroubleKind::Lost => self.weigh_loss(cx, call, failure(Origin::Calls)),
            TroubleKind::Unreachable => self.weigh_loss(cx, call, failure(Origin::Unreachable)),
            TroubleKind::Broken => self.weigh_evidence(cx, call, Evidence::AgainstServer(failure(Origin::Calls))),
            _ => self.weigh_evidence(cx, call, Evidence::Nothing),
        }
        self.note_trouble(cx, &trouble, false);
        self.refuse_trouble(&trouble)
    }

    /// What a link's fault means beyond the call or probe that met it.
    pub fn note_trouble(&mut self, cx: &mut Context, trouble: &Trouble, by_probe: bool) {
        self.history.last_error = Some(trouble.detail.clone());
        match trouble.kind {
            TroubleKind::Unreachable if self.phase == Phase::Ready && self.over_network() => {
                self.depart(Departure::Unreachable(trouble.detail.summary.clone()));
            }
            TroubleKind::RateLimited(rest) => {
                if self.rate_limited_until.is_none() {
                    self.log(cx, EventKind::RateLimited, format!("it asks for a rest of {}", units::duration(rest)));
                }
                self.rate_limited_until = self.rate_limited_until.max(Some(cx.now + rest));
            }
            TroubleKind::NeedsAuth => self.note_denied(cx, &trouble.detail, by_probe),
            _ => {}
        }
    }

    /// One lost link is one failure, however many calls it ends.
    fn weigh_loss(&mut self, cx: &mut Context, call: &Call, failure: Failure) {
        let counts = self.breakers.would_count(call.passes) && (call.losses == self.work.losses || call.passes.trial());
        self.work.losses += u64::from(counts);
        self.weigh_evidence(cx, call, if counts { Evidence::AgainstServer(failure) } else { Evidence::Nothing });
    }

    pub fn time_out(&mut self, cx: &mut Context, number: u64) {
        let Some(call) = self.work.running.remove(number) else { return };
        let (timeout, longest) = call.limits(&self.settings);
        let limit = units::duration(if call.deadline >= call.began + longest { longest } else { timeout });
        let detail = Cause::from(format!("{} timed out after {limit}", call.name()));
        // A person who never answers is no fault of the server's.
        let failure = Failure { origin: Origin::Calls, timed_out: true, detail: &detail };
        self.weigh_evidence(cx, &call, if call.asking { Evidence::Nothing } else { Evidence::AgainstTool(failure) });
        (self.last_used, self.history.last_error) = (Some(cx.now), Some(detail));
        let refusal = self.refuse_delivered(Reason::Timeout, &format!("did not answer within {limit}"));
        cx.decide(self.ticket(number), Decision::Refuse(refusal));
    }

    /// Ends the calls in flight with a link that is no more.
    pub fn lose_calls(&mut self, cx: &mut Context, detail: &Cause) {
        self.history.last_error = Some(detail.clone());
        let refusal =
            self.refuse_trouble(&Trouble { kind: TroubleKind::Lost, delivered: true, detail: detail.clone() });
        for (number, call) in self.work.running.take_all() {
            self.weigh_loss(cx, &call, Failure { origin: Origin::Calls, timed_out: false, detail });
            cx.decide(self.ticket(number), Decision::Refuse(refusal.clone()));
        }
    }

    /// Ends the calls in flight through no fault of the server's.
    pub fn cut_calls(&mut self, cx: &mut Context, reason: Reason, what: &str) {
        let refusal = self.refuse_delivered(reason, what);
        for call in self.work.running.take_all().into_values() {
            self.turn_away(cx, &call, refusal.clone());
        }
        self.work.leases.take_all();
    }
}
