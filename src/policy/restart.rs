//! Handles deaths and failed starts. Each spends from the restart budget and backs off, but no server is given up for
//! good.

use std::time::Duration;

use super::breaker::OpenReason;
use super::instance::{Instance, MemorySize, Phase};
use super::lifecycle::AfterStop;
use super::remote::ATTEMPT_GAP;
use super::{Context, InstanceError, InstanceErrorKind};
use crate::model::{Cause, Moment, units};
use crate::snapshot::EventKind;

impl Instance {
    pub fn died(&mut self, cx: &mut Context, detail: Cause) {
        self.record(cx, EventKind::Exited, detail.clone());
        if self.phase == Phase::Starting {
            return self.give_up_start(cx, &InstanceError::unreachable(detail));
        }
        self.lose_calls(cx, &detail);
        self.stop(cx, AfterStop::Retry(OpenReason::Crashing));
    }

    pub fn start_failed(&mut self, cx: &mut Context, error: InstanceError) {
        // A server that is retried for ever would otherwise fill the history with one error.
        let repeated = self.budget.failures >= self.settings.restart.attempts
            && self.history.last_error.as_ref() == Some(&error.detail);
        if !repeated && !matches!(error.kind, InstanceErrorKind::NeedsAuth | InstanceErrorKind::RateLimited(_)) {
            self.record(cx, EventKind::StartFailed, error.detail.clone());
        }
        self.give_up_start(cx, &error);
    }

    fn give_up_start(&mut self, cx: &mut Context, error: &InstanceError) {
        if self.fail_trial(cx, &error.detail) {
            return;
        }
        self.note_error(cx, error, true);
        self.budget.last_start_failed = true;
        if !self.work.waiting.is_empty() {
            self.note_wanted(cx);
        }
        let (after, refusal) = match error.kind {
            InstanceErrorKind::NeedsAuth => (AfterStop::AwaitAuth, self.refuse_needs_auth()),
            InstanceErrorKind::RateLimited(rest) => (AfterStop::AwaitRateLimit, self.refuse_rate_limited(rest)),
            _ => {
                let what = if self.owned() { "could not be started" } else { "cannot be reached" };
                if self.work.waiting.iter().any(|call| call.admissions.trial()) {
                    let cause = error.detail.reworded(|detail| format!("it {what} for a trial: {detail}"));
                    self.open_breaker(cx, OpenReason::Unreachable, &cause);
                }
                let retry = self.backoff(self.budget.failures + 1).max(self.settings.restart.backoff);
                let retry = if self.is_out_of_reach() { retry.min(ATTEMPT_GAP) } else { retry };
                (AfterStop::Retry(OpenReason::Unreachable), self.refuse_unavailable(what, Some(retry)))
            }
        };
        self.refuse_waiters(cx, &refusal);
        self.stop(cx, after);
    }

    /// Moves on once the instance has no process or link left.
    pub fn gone(&mut self, cx: &mut Context, after: AfterStop) {
        self.tree = None;
        self.size = MemorySize { known: self.size.known, ..MemorySize::default() };
        self.keepalive.misses = 0;
        self.finish_stop_requests(cx);
        match after {
            AfterStop::StayStopped => self.enter(cx, Phase::Stopped),
            AfterStop::Start => self.enqueue(cx),
            AfterStop::Retry(open_reason) => self.retry(cx, open_reason),
            AfterStop::AwaitAuth => self.enter(cx, Phase::NeedsAuth { retry_at: self.slow_retry(cx.now) }),
            AfterStop::AwaitRateLimit => {
                let until = self.rate_limited_until.unwrap_or_default().max(cx.now + self.settings.restart.backoff);
                self.enter(cx, Phase::Backoff { until });
            }
        }
        self.hasten_attempt(cx.now);
        self.dispatch(cx);
    }

    /// Spends one attempt from the restart budget. The first restart is immediate, and later ones back off.
    fn retry(&mut self, cx: &mut Context, open_reason: OpenReason) {
        self.budget.failures = self.budget.failures.saturating_add(1);
        let failures = self.budget.failures;
        let attempts = self.settings.restart.attempts;
        if failures >= attempts {
            let error = self.history.last_error.clone().unwrap_or_default();
            let cause = error
                .reworded(|error| format!("it failed {} in a row, the last: {error}", units::count(failures, "time")));
            if failures == attempts {
                self.record(cx, EventKind::Failed, cause.clone());
            }
            self.open_breaker(cx, open_reason, &cause);
            self.wait_for_call(cx);
        } else if failures == 1 {
            self.enqueue(cx);
        } else {
            // Jitter only shortens, so that `max_backoff` is a true bound.
            let until = cx.now + self.backoff(failures).mul_f64(1.0 - cx.random_fraction() / 4.0);
            self.enter(cx, Phase::Backoff { until });
        }
    }

    fn backoff(&self, failures: u32) -> Duration {
        let rules = &self.settings.restart;
        rules.backoff.saturating_mul(2u32.saturating_pow(failures.saturating_sub(2))).min(rules.max_backoff)
    }

    /// Leaves the instance to wait for a call. An eager one that was not stopped on purpose also waits for its next
    /// slow retry.
    pub fn wait_for_call(&mut self, cx: &mut Context) {
        let phase = match self.slow_retry(cx.now) {
            retry_at if self.budget.failures >= self.settings.restart.attempts => Phase::Failed { retry_at },
            Some(retry_at) if self.history.replacing => Phase::RestartNeedsRoom { retry_at },
            _ => Phase::Stopped,
        };
        self.enter(cx, phase);
    }

    fn slow_retry(&self, now: Moment) -> Option<Moment> {
        self.eager().then(|| now + self.settings.restart.max_backoff)
    }
}
