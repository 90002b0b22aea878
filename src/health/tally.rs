//! Counts the errors in one series of calls: a server's, a tool's, or those of one agent to one tool.

use super::CallError;
use super::symptoms::{Evidence, Finding};
use crate::config::HealthRules;
use crate::model::{Moment, units};
use crate::policy::{Counts, Window};

/// This many good calls in a row show a recovery, even while the window still holds too many errors.
const CONVINCING_SUCCESSES: u32 = 3;

#[derive(Debug, Default)]
pub struct Tally {
    pub window: Window,
    pub errors_in_a_row: u32,
    pub successes_in_a_row: u32,
    pub last_error: Option<(Moment, CallError)>,
    /// Calls since the last error have shown that it works. Errors that merely grow old show nothing.
    pub has_recovered: bool,
}

/// The errors that are held against a series of calls.
#[derive(Clone, Copy, Debug, Default)]
pub struct ErrorCounts {
    pub recent: Counts,
    pub in_a_row: u32,
}

impl ErrorCounts {
    pub fn are_too_many(self, rules: &HealthRules) -> bool {
        self.in_a_row >= rules.min_errors || self.is_rate_too_high(rules)
    }

    fn is_rate_too_high(self, rules: &HealthRules) -> bool {
        let Counts { calls, failures } = self.recent;
        failures >= rules.min_errors.into() && failures as f64 / calls as f64 >= rules.error_rate
    }

    /// Counts as if those errors had not been called at all.
    pub fn without(self, errors: u64, in_a_row: u32) -> Self {
        let Counts { calls, failures } = self.recent;
        let recent = Counts { calls: calls.saturating_sub(errors), failures: failures.saturating_sub(errors) };
        Self { recent, in_a_row: self.in_a_row.saturating_sub(in_a_row) }
    }

    /// Says how many calls `describe` speaks of.
    pub fn calls_described(self, rules: &HealthRules) -> u64 {
        if self.in_a_row >= rules.min_errors { self.in_a_row.into() } else { self.recent.calls }
    }

    /// `which` follows the word "calls", as " to export" does.
    pub fn describe(self, which: &str, rules: &HealthRules) -> String {
        let calls = units::count(self.calls_described(rules), "call");
        match self.in_a_row {
            1 if rules.min_errors == 1 => format!("the last call{which} failed"),
            in_a_row if in_a_row >= rules.min_errors => format!("the last {calls}{which} failed"),
            _ => format!("{} of {calls}{which} failed within {}", self.recent.failures, units::duration(rules.window)),
        }
    }
}

impl Tally {
    pub fn add_success(&mut self, now: Moment, rules: &HealthRules) {
        self.window.add(now, rules.window, false);
        self.successes_in_a_row = self.successes_in_a_row.saturating_add(1);
        let ends_a_long_run = std::mem::take(&mut self.errors_in_a_row) >= rules.min_errors;
        self.has_recovered = self.has_recovered
            || ends_a_long_run
            || self.successes_in_a_row >= CONVINCING_SUCCESSES
            || !self.counts(now, rules).are_too_many(rules);
    }

    pub fn add_error(&mut self, now: Moment, error: &CallError, rules: &HealthRules) {
        self.window.add(now, rules.window, true);
        self.errors_in_a_row = self.errors_in_a_row.saturating_add(1);
        self.successes_in_a_row = 0;
        self.last_error = Some((now, error.clone()));
        self.has_recovered = false;
    }

    /// A good canary shows a recovery, but is not counted as a call.
    pub fn note_good_canary(&mut self) {
        self.errors_in_a_row = 0;
        self.has_recovered = true;
    }

    pub fn forget_error_text(&mut self) {
        if let Some((_, CallError::Answered(text) | CallError::InvalidParams(text))) = &mut self.last_error {
            *text = None;
        }
    }

    pub fn counts(&self, now: Moment, rules: &HealthRules) -> ErrorCounts {
        ErrorCounts { recent: self.window.counts(now, rules.window), in_a_row: self.errors_in_a_row }
    }

    pub fn last_error_at(&self) -> Option<Moment> {
        self.last_error.as_ref().map(|(at, _)| *at)
    }

    pub fn has_recent_error(&self, now: Moment, rules: &HealthRules) -> bool {
        self.last_error_at().is_some_and(|at| now - at < rules.window)
    }

    /// Adds what is known of the last error to a clause that says how many there were.
    pub fn evidence(&self, mut message: String) -> Evidence {
        let error = self.last_error.as_ref().map(|(_, error)| error);
        if let Some(CallError::Failed(Some(reason))) = error {
            message += &format!("; the last error was {reason}");
        }
        Evidence {
            seen_at: self.last_error_at().unwrap_or_default(),
            message,
            error: error.and_then(CallError::text).cloned(),
        }
    }

    /// Gives the finding for a series whose errors are not too many at present.
    pub fn finding_without_errors(&self) -> Finding {
        if self.has_recovered { Finding::Absent("calls succeed again") } else { Finding::Unknown }
    }
}
