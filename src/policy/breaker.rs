//! One circuit breaker, of an instance or of a tool. Holds are laid over it, and kept elsewhere.

use serde::{Deserialize, Serialize};

use super::window::{Counts, Window};
use crate::config;
use crate::model::{Cause, Moment, units};
use crate::snapshot::{BreakerState, BreakerView};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Breaker {
    position: Position,
    since: Moment,
    /// Goes up with each change of position, so that the outcome of a call admitted before it is ignored.
    generation: u64,
    failures_in_a_row: u32,
    hung_trials: u32,
    window: Window,
    cause: Option<(Origin, Cause)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
enum Position {
    #[default]
    Closed,
    Open {
        until: Moment,
    },
    HalfOpen {
        running: u32,
        passed: u32,
    },
}

/// What opened a breaker, and so what it takes to close it. Later variants take more.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Origin {
    Unreachable,
    Crashing,
    Calls,
}

/// A call's admission by one breaker.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    generation: u64,
    pub trial: bool,
}

pub struct Failure<'a> {
    pub origin: Origin,
    pub timed_out: bool,
    pub detail: &'a Cause,
}

/// A change of position, and the sentence that explains it.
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

    pub fn honours(&self, pass: Pass) -> bool {
        pass.generation == self.generation
    }

    /// Admits a call, or confirms the pass that it has.
    pub fn admit(&mut self, held: Option<Pass>, rules: &config::Breaker) -> Option<Pass> {
        if let Some(pass) = held.filter(|&pass| self.honours(pass)) {
            return Some(pass);
        }
        let trial = match &mut self.position {
            Position::Closed => false,
            Position::HalfOpen { running, passed } if *running + *passed < rules.half_open_calls || *running == 0 => {
                *running += 1;
                true
            }
            _ => return None,
        };
        Some(Pass { generation: self.generation, trial })
    }

    /// The call counts for nothing.
    pub fn release(&mut self, pass: Pass) {
        if let (true, Position::HalfOpen { running, .. }) = (self.honours(pass), &mut self.position) {
            *running = running.saturating_sub(1);
        }
    }

    pub fn succeed(&mut self, now: Moment, pass: Pass, rules: &config::Breaker) -> Change {
        if !self.honours(pass) {
            return None;
        }
        self.release(pass);
        (self.failures_in_a_row, self.hung_trials) = (0, 0);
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

    pub fn fail(&mut self, now: Moment, pass: Pass, failure: &Failure, rules: &config::Breaker) -> Change {
        if !self.honours(pass) {
            return None;
        }
        let detail = &failure.detail.summary;
        self.failures_in_a_row += 1;
        self.hung_trials = if pass.trial && failure.timed_out { self.hung_trials + 1 } else { 0 };
        self.window.add(now, rules.window, true);
        let Counts { calls, failures } = self.counts(now, rules);
        let cause = if pass.trial {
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
        self.open(now, failure.origin, &failure.detail.reworded(|_| cause), rules)
    }

    /// True, once, after two trials in a row have timed out.
    pub fn take_hung(&mut self) -> bool {
        let is_hung = self.hung_trials >= 2;
        if is_hung {
            self.hung_trials = 0;
        }
        is_hung
    }

    /// An open breaker keeps its cooldown.
    pub fn open(&mut self, now: Moment, origin: Origin, cause: &Cause, rules: &config::Breaker) -> Change {
        let origin = self.cause.as_ref().map(|(old, _)| *old).filter(|old| *old > origin).unwrap_or(origin);
        self.cause = Some((origin, cause.clone()));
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

    /// The server has been reached, which is evidence of nothing else.
    pub fn reached(&mut self, now: Moment) -> Change {
        match self.cause.as_ref()?.0 {
            Origin::Unreachable => self.close(now, "it can be reached again".into()),
            Origin::Crashing => self.end_cooldown(now, "it has started again"),
            Origin::Calls => None,
        }
    }

    pub fn close(&mut self, now: Moment, why: String) -> Change {
        let was_closed = self.position == Position::Closed;
        // Even if it was closed, the calls in flight are from before the reset or the new settings.
        *self = Self { generation: self.generation + 1, since: self.since, ..Self::default() };
        if was_closed { None } else { self.move_to(now, Position::Closed, why) }
    }

    fn move_to(&mut self, now: Moment, position: Position, sentence: impl Into<Cause>) -> Change {
        (self.position, self.since) = (position, now);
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
