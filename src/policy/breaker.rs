//! The circuit breaker of an instance or of a tool. Operators' holds are kept apart from it, in `holds`.

use super::window::{Counts, Window};
use crate::config;
use crate::model::{Cause, Moment, units};
use crate::snapshot::{BreakerState, BreakerView};

#[derive(Debug, Default)]
pub struct Breaker {
    pub(super) position: Position,
    pub(super) since: Moment,
    /// This goes up with each change of position, so that the outcome of a call admitted before the change is ignored.
    pub(super) generation: u64,
    pub(super) failures_in_a_row: u32,
    /// This counts the trial calls in a row that timed out.
    pub(super) hung_trials: u32,
    pub(super) window: Window,
    pub(super) cause: Option<(OpenReason, Cause)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Position {
    #[default]
    Closed,
    Open {
        until: Moment,
    },
    /// Trial calls are let through. This counts those in flight and those that have succeeded.
    HalfOpen {
        running: u32,
        passed: u32,
    },
}

/// What opened a breaker, which decides what closes it. Each variant needs more evidence than the one before.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum OpenReason {
    /// The breaker closes as soon as the server is reached.
    Unreachable,
    /// Trial calls are let through as soon as the server has started.
    Crashing,
    /// Trial calls are let through only after the cooldown, or after an operator's probe.
    Calls,
}

/// Records that one breaker has let a call through.
#[derive(Clone, Copy, Debug)]
pub struct BreakerAdmission {
    generation: u64,
    pub trial: bool,
}

/// What a breaker is told of a call that failed.
pub struct FailedCall<'a> {
    pub open_reason: OpenReason,
    pub timed_out: bool,
    pub detail: &'a Cause,
}

/// A breaker's new state and the sentence that explains it, or `None` if it has not moved.
pub type Change = Option<(BreakerState, Cause)>;

impl Breaker {
    pub fn state(&self) -> BreakerState {
        match self.position {
            Position::Closed => BreakerState::Closed,
            Position::Open { .. } => BreakerState::Open,
            Position::HalfOpen { .. } => BreakerState::HalfOpen,
        }
    }

    pub fn cooldown_ends(&self) -> Option<Moment> {
        match self.position {
            Position::Open { until } => Some(until),
            _ => None,
        }
    }

    pub fn counts(&self, now: Moment, rules: &config::Breaker) -> Counts {
        self.window.counts(now, rules.window)
    }

    /// Returns true if the breaker has not moved or been reset since it gave this admission.
    pub fn is_current(&self, admission: BreakerAdmission) -> bool {
        admission.generation == self.generation
    }

    /// Admits a call, or confirms the admission that it already has. Returns `None` if the call must be refused.
    pub fn admit(&mut self, held: Option<BreakerAdmission>, rules: &config::Breaker) -> Option<BreakerAdmission> {
        if let Some(admission) = held.filter(|&admission| self.is_current(admission)) {
            return Some(admission);
        }
        let trial = match &mut self.position {
            Position::Closed => false,
            Position::HalfOpen { running, passed } if *running + *passed < rules.half_open_calls || *running == 0 => {
                *running += 1;
                true
            }
            _ => return None,
        };
        Some(BreakerAdmission { generation: self.generation, trial })
    }

    /// Frees a trial's place without counting its call as a success or a failure.
    pub fn release(&mut self, admission: BreakerAdmission) {
        if self.is_current(admission)
            && let Position::HalfOpen { running, .. } = &mut self.position
        {
            *running = running.saturating_sub(1);
        }
    }

    pub fn succeed(&mut self, now: Moment, admission: BreakerAdmission, rules: &config::Breaker) -> Change {
        if !self.is_current(admission) {
            return None;
        }
        self.release(admission);
        self.failures_in_a_row = 0;
        self.hung_trials = 0;
        let Position::HalfOpen { passed, .. } = &mut self.position else {
            self.window.add(now, rules.window, false);
            return None;
        };
        *passed += 1;
        let passed = *passed;
        if passed < rules.half_open_calls {
            return None;
        }
        self.close(now, format!("{} succeeded", units::count(passed, "trial call")))
    }

    pub fn fail(
        &mut self,
        now: Moment,
        admission: BreakerAdmission,
        failure: &FailedCall,
        rules: &config::Breaker,
    ) -> Change {
        if !self.is_current(admission) {
            return None;
        }
        let detail = &failure.detail.summary;
        self.failures_in_a_row += 1;
        self.hung_trials = if admission.trial && failure.timed_out { self.hung_trials + 1 } else { 0 };
        self.window.add(now, rules.window, true);
        let Counts { calls, failures } = self.counts(now, rules);
        let cause = if admission.trial {
            format!("the trial call failed: {detail}")
        } else if self.failures_in_a_row >= rules.failures {
            match self.failures_in_a_row {
                1 => format!("a call failed: {detail}"),
                many => format!("{many} calls in a row failed, the last: {detail}"),
            }
        } else if failures >= rules.window_failures.into() && failures as f64 >= rules.failure_rate * calls as f64 {
            format!("{failures} of {calls} calls failed within {}, the last: {detail}", units::duration(rules.window))
        } else {
            return None;
        };
        self.open(now, failure.open_reason, &failure.detail.reworded(|_| cause), rules)
    }

    /// Returns true once after two trials in a row have timed out.
    pub fn take_hung(&mut self) -> bool {
        let is_hung = self.hung_trials >= 2;
        if is_hung {
            self.hung_trials = 0;
        }
        is_hung
    }

    /// Opens the breaker. One that is open already takes the new cause and keeps its cooldown.
    pub fn open(&mut self, now: Moment, open_reason: OpenReason, cause: &Cause, rules: &config::Breaker) -> Change {
        let open_reason =
            self.cause.as_ref().map(|(old, _)| *old).filter(|old| *old > open_reason).unwrap_or(open_reason);
        self.cause = Some((open_reason, cause.clone()));
        if self.state() == BreakerState::Open {
            return None;
        }
        let sentence = cause.reworded(|cause| format!("{cause}; cooldown {}", units::duration(rules.cooldown)));
        self.move_to(now, Position::Open { until: now + rules.cooldown }, sentence)
    }

    pub fn end_cooldown(&mut self, now: Moment, why: &str) -> Change {
        self.cooldown_ends()?;
        self.move_to(now, Position::HalfOpen { running: 0, passed: 0 }, format!("{why}; trial calls are let through"))
    }

    /// Notes that the server has been reached. That does not help a breaker that failed calls opened.
    pub fn reached(&mut self, now: Moment) -> Change {
        match self.cause.as_ref()?.0 {
            OpenReason::Unreachable => self.close(now, "it can be reached again".into()),
            OpenReason::Crashing => self.end_cooldown(now, "it has started again"),
            OpenReason::Calls => None,
        }
    }

    pub fn close(&mut self, now: Moment, why: String) -> Change {
        let was_closed = self.position == Position::Closed;
        // Even if it was closed, the calls in flight are from before the reset or the new settings.
        *self = Self { generation: self.generation + 1, since: self.since, ..Self::default() };
        if was_closed { None } else { self.move_to(now, Position::Closed, why) }
    }

    fn move_to(&mut self, now: Moment, position: Position, sentence: impl Into<Cause>) -> Change {
        self.position = position;
        self.since = now;
        self.generation += 1;
        Some((self.state(), sentence.into()))
    }

    /// No call crosses an upgrade, so none is a trial after it.
    pub fn forget_trials(&mut self) {
        if let Position::HalfOpen { running, .. } = &mut self.position {
            *running = 0;
        }
    }

    pub fn view(&self, rules: &config::Breaker) -> BreakerView {
        let (trials_running, passed) = match self.position {
            Position::HalfOpen { running, passed } => (running, passed),
            _ => (0, 0),
        };
        BreakerView {
            state: self.state(),
            since: self.since,
            until: self.cooldown_ends(),
            cause: self.cause.as_ref().map(|(_, cause)| cause.clone()),
            hold: None,
            failures_in_a_row: self.failures_in_a_row,
            trials_running,
            trials_passed: (passed, rules.half_open_calls),
        }
    }
}
