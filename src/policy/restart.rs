//! Deaths and failed starts: the restart budget, its backoff, and never giving up for good.

use std::time::Duration;

use super::breaker::Origin;
use super::instance::{Instance, Phase, Size};
use super::lifecycle::Then;
use super::{Context, Trouble, TroubleKind};
use crate::model::{Cause, Moment, units};
use crate::snapshot::EventKind;

impl Instance {
    pub fn died(&mut self, cx: &mut Context, detail: Cause) {
        self.log(cx, EventKind::Exited, detail.clone());
        if self.phase == Phase::Starting {
            return self.give_up_start(cx, &Trouble::unreachable(detail));
        }
        self.lose_calls(cx, &detail);
        self.stop(cx, Then::Retry(Origin::Crashing));
    }

    pub fn start_failed(&mut self, cx: &mut Context, trouble: Trouble) {
        let repeated = self.budget.failures >= self.settings.restart.attempts
            && self.history.last_error.as_ref() == Some(&trouble.detail);
        if !repeated && !matches!(trouble.kind, TroubleKind::NeedsAuth | TroubleKind::RateLimited(_)) {
            self.log(cx, EventKind::StartFailed, trouble.detail.clone());
        }
        self.give_up_start(cx, &trouble);
    }

    fn give_up_start(&mut self, cx: &mut Context, trouble: &Trouble) {
        self.note_trouble(cx, trouble, true);
        self.budget.last_start_failed = true;
        let (then, refusal) = match trouble.kind {
            TroubleKind::NeedsAuth => (Then::AwaitAuth, self.refuse_needs_auth()),
            TroubleKind::RateLimited(rest) => (Then::AwaitRateLimit, self.refuse_rate_limited(rest)),
            _ => {
                let what = if self.owned() { "could not be started" } else { "cannot be reached" };
                if self.work.waiting.iter().any(|call| call.passes.trial()) {
                    self.open_breaker(
                        cx,
                        Origin::Unreachable,
                        &trouble.detail.reworded(|detail| format!("it {what} for a trial: {detail}")),
                    );
                }
                let retry = self.backoff(self.budget.failures + 1).max(self.settings.restart.backoff);
                (Then::Retry(Origin::Unreachable), self.refuse_unavailable(what, Some(retry)))
            }
        };
        self.refuse_waiters(cx, &refusal);
        self.stop(cx, then);
    }

    pub fn gone(&mut self, cx: &mut Context, then: Then) {
        self.tree = None;
        self.size = Size { known: self.size.known, ..Size::default() };
        self.keepalive.misses = 0;
        self.finish_departures(cx);
        match then {
            Then::Rest => self.enter(cx, Phase::Stopped),
            Then::Start => self.enqueue(cx),
            Then::Retry(origin) => self.retry(cx, origin),
            Then::AwaitAuth => self.enter(cx, Phase::NeedsAuth { retry_at: self.slow_retry(cx.now) }),
            Then::AwaitRateLimit => {
                let until = self.rate_limited_until.unwrap_or_default().max(cx.now + self.settings.restart.backoff);
                self.enter(cx, Phase::Backoff { until });
            }
        }
        self.dispatch(cx);
    }

    fn retry(&mut self, cx: &mut Context, origin: Origin) {
        self.budget.failures = self.budget.failures.saturating_add(1);
        let (failures, attempts) = (self.budget.failures, self.settings.restart.attempts);
        if failures >= attempts {
            let error = self.history.last_error.clone().unwrap_or_default();
            let cause = error
                .reworded(|error| format!("it failed {} in a row, the last: {error}", units::count(failures, "time")));
            if failures == attempts {
                self.log(cx, EventKind::Failed, cause.clone());
            }
            self.open_breaker(cx, origin, &cause);
            self.rest(cx);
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

    /// Waits for a call, or if it is eager and was not stopped on purpose, for its next slow retry.
    pub fn rest(&mut self, cx: &mut Context) {
        let phase = match self.slow_retry(cx.now) {
            retry_at if self.budget.failures >= self.settings.restart.attempts => Phase::Failed { retry_at },
            Some(retry_at) if self.history.replacing => Phase::CrowdedOut { retry_at },
            _ => Phase::Stopped,
        };
        self.enter(cx, phase);
    }

    fn slow_retry(&self, now: Moment) -> Option<Moment> {
        self.eager().then(|| now + self.settings.restart.max_backoff)
    }
}
