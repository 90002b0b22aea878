//! Learns how long a tool usually takes, and judges the symptom `slow`.

use std::collections::VecDeque;
use std::time::Duration;

use super::symptoms::{Evidence, Finding, LAPSE, Subject, Symptoms};
use crate::config::HealthRules;
use crate::model::{Moment, ToolName, units};
use crate::snapshot::SymptomKind::Slow;

pub const RECENT_CALLS: usize = 5;
const MIN_USUAL_CALLS: usize = 20;
pub const MAX_USUAL_CALLS: usize = 128;
/// Once the usual calls are complete, one is replaced at most this often. They then span half an hour or more, so
/// that a busy tool cannot make a slowdown usual within seconds.
const LEARNING_GAP: Duration = Duration::from_secs(15);
const MIN_EXCESS: Duration = Duration::from_secs(1);
/// A tool that is often this slow by nature must be slow this many times in a row.
const SLOW_CALLS_OF_AN_UNEVEN_TOOL: usize = 25;

#[derive(Debug, Default)]
pub struct Latency {
    /// These are the times of the last successful calls, oldest first.
    pub recent: VecDeque<Duration>,
    /// These are the times of earlier calls outside slow spells, oldest first.
    pub usual: VecDeque<Duration>,
    learned_at: Moment,
    pub last_slow_call: Moment,
    slow_in_a_row: usize,
    /// Calls or a canary have shown that the slow spell is over.
    pub has_recovered: bool,
    /// A spell lasted an hour or was reset. If the next calls are still slow, what is usual is learned afresh.
    pub accepts_slowness: bool,
}

fn median(times: &VecDeque<Duration>) -> Duration {
    let mut sorted = Vec::from_iter(times.iter().copied());
    sorted.sort_unstable();
    sorted.get(sorted.len() / 2).copied().unwrap_or_default()
}

impl Latency {
    pub fn knows_usual(&self) -> bool {
        self.usual.len() >= MIN_USUAL_CALLS
    }

    pub fn add(&mut self, now: Moment, took: Duration, name: &ToolName, symptoms: &mut Symptoms, rules: &HealthRules) {
        let subject = Subject::tool(Slow, name);
        let has_symptom = symptoms.has(subject);
        self.recent.push_back(took);
        if self.recent.len() > RECENT_CALLS
            && let Some(earlier) = self.recent.pop_front()
            && !has_symptom
            && !self.are_recent_calls_slow(rules)
        {
            self.learn(now, earlier);
        }
        let is_call_slow = self.is_slow(took, rules);
        self.slow_in_a_row = if is_call_slow { self.slow_in_a_row + 1 } else { 0 };
        let is_slow = self.are_recent_calls_slow(rules);
        if self.recent.len() == RECENT_CALLS && std::mem::take(&mut self.accepts_slowness) && is_slow {
            self.usual.clear();
        } else if !is_slow {
            self.has_recovered = true;
        } else if is_call_slow || !has_symptom {
            self.has_recovered = false;
            self.last_slow_call = now;
            if has_symptom || self.slow_in_a_row >= self.slow_calls_needed() {
                symptoms.confirm(now, subject, || self.evidence(name));
            }
        }
    }

    pub fn note_good_canary(&mut self, took: Duration, rules: &HealthRules) {
        self.has_recovered |= !self.is_slow(took, rules);
    }

    pub fn judge(&mut self, now: Moment, name: &ToolName, symptoms: &mut Symptoms, rules: &HealthRules) {
        let subject = Subject::tool(Slow, name);
        let Some(since) = symptoms.get(subject).map(|symptom| symptom.since) else { return };
        if !self.has_recovered && now - since >= LAPSE {
            symptoms.end(now, subject, "it lapsed after an hour, and calls that are still as slow now count as usual");
            return self.accept_slowness();
        }
        let finding = if self.has_recovered {
            Finding::Absent("calls are quick again")
        } else {
            Finding::Present(self.evidence(name))
        };
        if symptoms.update(now, subject, finding, rules.window) {
            self.recent.clear();
        }
    }

    pub fn accept_slowness(&mut self) {
        self.recent.clear();
        self.accepts_slowness = true;
    }

    fn learn(&mut self, now: Moment, took: Duration) {
        if self.usual.len() >= MAX_USUAL_CALLS {
            if now - self.learned_at < LEARNING_GAP {
                return;
            }
            self.usual.pop_front();
        }
        self.usual.push_back(took);
        self.learned_at = now;
    }

    /// The first test spares every quick call the sorting.
    fn is_slow(&self, took: Duration, rules: &HealthRules) -> bool {
        if took < MIN_EXCESS || !self.knows_usual() {
            return false;
        }
        let usual = median(&self.usual);
        took - MIN_EXCESS >= usual && took.as_secs_f64() >= usual.as_secs_f64() * rules.slow_factor
    }

    fn are_recent_calls_slow(&self, rules: &HealthRules) -> bool {
        let may_be_slow = self.recent.len() == RECENT_CALLS && self.recent.iter().any(|took| *took >= MIN_EXCESS);
        may_be_slow && self.is_slow(median(&self.recent), rules)
    }

    /// Says how many slow calls in a row it takes to begin the symptom. The median alone decides, unless a tenth of
    /// the usual calls were about as slow. For such a tool, three slow calls among five are mere chance.
    fn slow_calls_needed(&self) -> usize {
        let (usual, like_these) = (median(&self.usual), median(&self.recent) / 2);
        // Slow calls at the very beginning were a warm-up, and those at the very end are this slowdown.
        let after_warm_up = self.usual.iter().skip_while(|took| **took > usual);
        let before_slowdown = Vec::from_iter(after_warm_up).into_iter().rev().skip_while(|took| **took > usual);
        let as_slow = before_slowdown.filter(|took| **took > usual.max(like_these)).count();
        if as_slow * 10 >= self.usual.len() { SLOW_CALLS_OF_AN_UNEVEN_TOOL } else { 0 }
    }

    fn evidence(&self, name: &ToolName) -> Evidence {
        let [recent, usual] = [&self.recent, &self.usual].map(|times| units::duration(median(times)));
        let message =
            format!("the last {RECENT_CALLS} good calls to {name} took a median of {recent}, where {usual} is usual");
        Evidence { seen_at: self.last_slow_call, message, error: None }
    }
}
