//! Ends admitted calls, by their completion or their timeout, and decides what each end counts as.

use std::time::Duration;

use super::breaker::{FailedCall, OpenReason};
use super::breakers::Evidence;
use super::calls::TrackedCall;
use super::instance::{Instance, Phase};
use super::lifecycle::PendingStop;
use super::{
    Action, CallKind, Completion, Context, Decision, HangReport, InstanceError, InstanceErrorKind, Purpose, Settlement,
};
use crate::config;
use crate::model::{Cause, Moment, Reason, Refusal, Text, ToolName, units};
use crate::snapshot::EventKind;

impl TrackedCall {
    /// Gives its `call_timeout` and `max_call_time`. A tool's own settings come before its server's.
    fn limits(&self, settings: &config::Server) -> (Duration, Duration) {
        let tool = self.request.tool.as_ref().and_then(|tool| settings.tools.get(tool.as_str()));
        let tool = tool.copied().unwrap_or_default();
        let timeout = tool.call_timeout.unwrap_or(settings.call_timeout);
        (timeout, tool.max_call_time.unwrap_or(settings.max_call_time.max(timeout)))
    }

    /// Gives its deadline if the server is silent from `now` on.
    pub fn timeout_from(&self, now: Moment, settings: &config::Server) -> Moment {
        let (timeout, longest) = self.limits(settings);
        let paused = self.asking || self.request.purpose == Purpose::Call(CallKind::Blocking);
        if paused { self.began + longest } else { (self.began + longest).min(now + timeout) }
    }

    fn name(&self) -> Text {
        self.request.tool.as_ref().map_or_else(|| self.request.method.clone(), ToolName::shown)
    }
}

impl Instance {
    /// Restarts a call's timeout on progress or on the answer to a question, and pauses it on a question.
    pub fn note_activity(&mut self, cx: &Context, number: u64, asking: Option<bool>) {
        let Some(mut call) = self.work.running.remove(number) else { return };
        call.asking = asking.unwrap_or(call.asking);
        call.deadline = call.timeout_from(cx.now, &self.settings);
        self.work.running.insert(call);
        // The answer to a question comes from the agent, and says nothing of the server.
        if asking != Some(false) {
            self.note_alive(cx.now);
        }
    }

    pub fn settle(&mut self, cx: &mut Context, number: u64, outcome: Completion) -> Settlement {
        let lost =
            matches!(outcome, Completion::Failed(InstanceError { kind: InstanceErrorKind::Lost, delivered: true, .. }));
        if lost && self.phase == Phase::Dying && self.work.running.contains_key(&number) {
            return Settlement::Deferred;
        }
        let Some(call) = self.work.running.remove(number) else {
            self.abandon(cx, number);
            return Settlement::Done;
        };
        self.note_use(cx.now, &call);
        match outcome {
            Completion::Cancelled => self.record_evidence(cx, &call, Evidence::Nothing),
            Completion::AnsweredWithError if call.is_canary() => {
                let detail = Cause::from(format!("the canary {} got a wrong answer", call.name()));
                let failure = FailedCall { open_reason: OpenReason::Calls, timed_out: false, detail: &detail };
                self.answered(cx, &call, Evidence::AgainstTool(failure));
            }
            Completion::AnsweredWithError if self.settings.breaker.count_tool_errors => {
                let detail = Cause::from(format!("{} returned an error", call.name()));
                let failure = FailedCall { open_reason: OpenReason::Calls, timed_out: false, detail: &detail };
                self.answered(cx, &call, Evidence::AgainstTool(failure));
                self.history.last_error = Some(detail);
            }
            Completion::Answered | Completion::AnsweredWithError => self.answered(cx, &call, Evidence::Success),
            Completion::Failed(error) => return Settlement::Refused(self.call_failed(cx, &call, error)),
        }
        Settlement::Done
    }

    /// Drops a waiting call, a lease or an operator's request that its holder no longer wants.
    fn abandon(&mut self, cx: &mut Context, number: u64) {
        if let Some(call) = self.take_waiter(cx, number) {
            self.record_evidence(cx, &call, Evidence::Nothing);
        }
        self.end_lease(cx, number);
        self.work.operator_requests.retain(|(operator_request, _)| *operator_request != number);
    }

    pub fn end_lease(&mut self, cx: &Context, number: u64) {
        if self.work.leases.remove(number).is_some() {
            self.last_used = Some(cx.now);
        }
    }

    fn answered(&mut self, cx: &mut Context, call: &TrackedCall, evidence: Evidence) {
        self.note_alive(cx.now);
        self.keepalive.denied = None;
        self.record_evidence(cx, call, evidence);
    }

    fn call_failed(&mut self, cx: &mut Context, call: &TrackedCall, error: InstanceError) -> Refusal {
        let failure = |open_reason| FailedCall { open_reason, timed_out: false, detail: &error.detail };
        match error.kind {
            InstanceErrorKind::Lost => self.record_loss(cx, call, failure(OpenReason::Calls)),
            InstanceErrorKind::Unreachable => self.record_loss(cx, call, failure(OpenReason::Unreachable)),
            InstanceErrorKind::BadReply => {
                self.record_evidence(cx, call, Evidence::AgainstServer(failure(OpenReason::Calls)))
            }
            _ => self.record_evidence(cx, call, Evidence::Nothing),
        }
        self.note_error(cx, &error, false);
        self.refuse_error(&error)
    }

    /// Acts on what an error means for the instance, beyond the call or probe that met it.
    pub fn note_error(&mut self, cx: &mut Context, error: &InstanceError, by_probe: bool) {
        self.history.last_error = Some(error.detail.clone());
        match error.kind {
            InstanceErrorKind::Unreachable if self.phase == Phase::Ready && self.over_network() => {
                self.request_stop(PendingStop::Unreachable(error.detail.summary.clone()));
            }
            InstanceErrorKind::RateLimited(rest) => self.note_rate_limit(cx, rest),
            InstanceErrorKind::Lost => self.look_into_loss(cx, by_probe, &error.detail),
            InstanceErrorKind::NeedsAuth => self.note_denied(cx, &error.detail, by_probe),
            _ => {}
        }
    }

    pub fn note_rate_limit(&mut self, cx: &mut Context, rest: Duration) {
        if self.rate_limited_until.is_none() {
            self.record(cx, EventKind::RateLimited, format!("it asks for a rest of {}", units::duration(rest)));
        }
        self.rate_limited_until = self.rate_limited_until.max(Some(cx.now + rest));
    }

    /// One lost link is one failure, however many calls it ends.
    fn record_loss(&mut self, cx: &mut Context, call: &TrackedCall, failure: FailedCall) {
        let counts =
            self.breakers.would_count(call.admissions) && (call.losses == self.work.losses || call.admissions.trial());
        self.work.losses += u64::from(counts);
        self.record_evidence(cx, call, if counts { Evidence::AgainstServer(failure) } else { Evidence::Nothing });
    }

    pub fn time_out(&mut self, cx: &mut Context, number: u64) {
        let Some(call) = self.work.running.remove(number) else { return };
        let (timeout, longest) = call.limits(&self.settings);
        let limit = units::duration(if call.deadline >= call.began + longest { longest } else { timeout });
        let detail = Cause::from(format!("{} timed out after {limit}", call.name()));
        // A person who never answers is no fault of the server's.
        if !call.asking {
            let has_other_calls = self.in_flight() > 0 || self.last_used > Some(call.began);
            let last_heard = self.keepalive.last_heard;
            let tool = call.request.tool.clone();
            self.report_hang(cx, HangReport { tool, since: call.began, last_heard, has_other_calls });
        }
        let failure = FailedCall { open_reason: OpenReason::Calls, timed_out: true, detail: &detail };
        self.record_evidence(cx, &call, if call.asking { Evidence::Nothing } else { Evidence::AgainstTool(failure) });
        self.note_use(cx.now, &call);
        self.history.last_error = Some(detail);
        let refusal = self.refuse_delivered(Reason::Timeout, &format!("did not answer within {limit}"));
        cx.decide(self.call_id(number), Decision::Refuse(refusal));
    }

    /// This must come before the events and the decisions that the hang leads to.
    pub fn report_hang(&self, cx: &mut Context, report: HangReport) {
        if self.tree.is_some() {
            cx.actions.push_back(Action::Diagnose(self.id, self.key.clone(), report));
        }
    }

    /// Ends the calls in flight on a link that has been lost.
    pub fn lose_calls(&mut self, cx: &mut Context, detail: &Cause) {
        self.history.last_error = Some(detail.clone());
        let refusal = self.refuse_error(&InstanceError {
            kind: InstanceErrorKind::Lost,
            delivered: true,
            detail: detail.clone(),
        });
        for (number, call) in self.work.running.take_all() {
            self.record_loss(cx, &call, FailedCall { open_reason: OpenReason::Calls, timed_out: false, detail });
            cx.decide(self.call_id(number), Decision::Refuse(refusal.clone()));
        }
    }

    /// Ends the calls in flight through no fault of the server's.
    pub fn abort_calls(&mut self, cx: &mut Context, reason: Reason, what: &str) {
        let refusal = self.refuse_delivered(reason, what);
        for call in self.work.running.take_all().into_values() {
            self.refuse_call(cx, &call, refusal.clone());
        }
        self.work.leases.take_all();
    }
}
