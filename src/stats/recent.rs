//! The calls of the last five minutes, in steps of five seconds.

use std::collections::VecDeque;
use std::time::Duration;

use super::histogram::Histogram;
use crate::model::{CallRecord, Moment, Outcome};
use crate::snapshot::{LatencyStep, Traffic};

const STEP_SECONDS: u64 = 5;
const STEPS: u64 = 60;
const STEPS_IN_A_MINUTE: u64 = 60 / STEP_SECONDS;
/// A call that was refused sooner than this did not wait, and would make a blocked server look fast.
const SHORTEST_WAIT: Duration = Duration::from_millis(50);

/// This holds only the steps that had a call, oldest first, each under its number since the clock's zero.
#[derive(Clone, Debug, Default)]
pub struct Recent(pub(super) VecDeque<(u64, Step)>);

#[derive(Clone, Debug, Default)]
pub struct Step {
    pub(super) tally: Tally,
    pub(super) with_wait: Histogram,
    pub(super) refused: u64,
}

/// Counts calls that were admitted, and times them from then.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub(super) latencies: Histogram,
    pub(super) errors: u64,
}

impl Recent {
    pub fn record(&mut self, call: &CallRecord) {
        self.record_within(call, STEPS);
    }

    /// Keeps only what `traffic` needs.
    pub fn record_for_a_minute(&mut self, call: &CallRecord) {
        self.record_within(call, STEPS_IN_A_MINUTE);
    }

    fn record_within(&mut self, call: &CallRecord, steps: u64) {
        if call.end.outcome != Outcome::Cancelled
            && let Some(step) = self.current_step(call.ended, steps)
        {
            step.record(call);
        }
    }

    /// A new step reuses the memory of one that has expired.
    fn current_step(&mut self, now: Moment, steps: u64) -> Option<&mut Step> {
        let number = step_of(now);
        if self.0.back().is_none_or(|(newest, _)| *newest < number) {
            let (_, mut step) = self.0.pop_front_if(|(oldest, _)| *oldest + steps <= number).unwrap_or_default();
            step.clear();
            self.0.push_back((number, step));
        }
        self.0.back_mut().map(|(_, step)| step)
    }

    /// Sums up the last minute.
    pub fn traffic(&self, now: Moment) -> Traffic {
        let mut sum = Step::default();
        for (_, step) in self.0.iter().rev().take_while(|(number, _)| number + STEPS_IN_A_MINUTE > step_of(now)) {
            sum.add(step);
        }
        Traffic {
            calls: sum.tally.latencies.count(),
            errors: sum.tally.errors,
            p95: sum.tally.latencies.percentile(95),
            refused: sum.refused,
            p95_with_wait: sum.with_wait.percentile(95),
            ..Traffic::default()
        }
    }

    pub fn latency(&self, now: Moment) -> Vec<LatencyStep> {
        let empty = Tally::default();
        let view = |number| {
            let Tally { latencies, errors } =
                self.0.iter().find(|(at, _)| *at == number).map_or(&empty, |(_, step)| &step.tally);
            LatencyStep {
                start: Moment::ZERO + Duration::from_secs(number * STEP_SECONDS),
                calls: latencies.count(),
                errors: *errors,
                p50: latencies.percentile(50),
                p95: latencies.percentile(95),
            }
        };
        (step_of(now).saturating_sub(STEPS - 1)..=step_of(now)).map(view).collect()
    }
}

fn step_of(now: Moment) -> u64 {
    (now - Moment::ZERO).as_secs() / STEP_SECONDS
}

impl Step {
    fn record(&mut self, call: &CallRecord) {
        if call.end.outcome.is_timed() {
            self.tally.record(call);
        } else {
            self.refused += 1;
        }
        if call.end.outcome.is_timed() || call.waited >= SHORTEST_WAIT {
            self.with_wait.record(call.waited + call.took);
        }
    }

    fn add(&mut self, other: &Self) {
        self.tally.latencies.merge(&other.tally.latencies);
        self.tally.errors += other.tally.errors;
        self.with_wait.merge(&other.with_wait);
        self.refused += other.refused;
    }

    fn clear(&mut self) {
        self.tally.latencies.clear();
        self.tally.errors = 0;
        self.with_wait.clear();
        self.refused = 0;
    }
}

impl Tally {
    pub fn record(&mut self, call: &CallRecord) {
        self.latencies.record(call.took);
        self.errors += u64::from(call.end.outcome != Outcome::Ok);
    }
}
