//! Remembers when each server's latest run of errors began, since trouble is declared only after several of them.

use foldhash::HashMap;

use super::Millis;
use crate::model::{Outcome, ToolName};
use crate::snapshot::{BreakerState, Row, SymptomKind};

const MAX_TOOLS: usize = 64;
/// A snapshot shows trouble at most this long after the call that caused it.
const PUBLISHING_DELAY: Millis = 2000;

/// These are errors that came in a row, or each within a window of the one before.
#[derive(Clone, Copy, Debug)]
struct Streak {
    first: Millis,
    last: Millis,
    /// This is the first error since the last success.
    first_in_a_row: Option<Millis>,
}

#[derive(Debug, Default)]
pub struct FirstErrors {
    /// These are the calls that we failed or refused.
    incomplete: Option<Streak>,
    /// These are the calls that failed or were answered with an error.
    errors: Option<Streak>,
    errors_of_tools: HashMap<ToolName, Option<Streak>>,
}

fn extend(streak: &mut Option<Streak>, at: Millis, window: Millis) {
    let earlier = streak.filter(|streak| streak.first_in_a_row.is_some() || at - streak.last <= window);
    *streak = Some(Streak {
        first: earlier.map_or(at, |streak| streak.first),
        last: at,
        first_in_a_row: earlier.and_then(|streak| streak.first_in_a_row).or(Some(at)),
    });
}

impl FirstErrors {
    pub fn succeeded(&mut self, tool: Option<&ToolName>) {
        let of_tool = tool.and_then(|tool| self.errors_of_tools.get_mut(tool));
        for streak in [&mut self.incomplete, &mut self.errors].into_iter().chain(of_tool).flatten() {
            streak.first_in_a_row = None;
        }
    }

    pub fn went_wrong(&mut self, at: Millis, outcome: Outcome, tool: Option<&ToolName>, window: Millis) {
        if matches!(outcome, Outcome::Failed | Outcome::Refused) {
            extend(&mut self.incomplete, at, window);
        }
        if !matches!(outcome, Outcome::Failed | Outcome::Error) {
            return;
        }
        extend(&mut self.errors, at, window);
        let Some(tool) = tool else { return };
        if self.errors_of_tools.len() >= MAX_TOOLS && !self.errors_of_tools.contains_key(tool) {
            let stalest = self.errors_of_tools.iter().min_by_key(|(_, streak)| streak.map(|streak| streak.last));
            if let Some(stalest) = stalest.map(|(tool, _)| tool.clone()) {
                self.errors_of_tools.remove(&stalest);
            }
        }
        extend(self.errors_of_tools.entry(tool.clone()).or_default(), at, window);
    }

    /// Gives the time of the first error that led to the trouble which a row has just begun to show.
    pub fn behind(&self, row: &Row, now: Millis, window: Millis, counts_tool_errors: bool) -> Option<Millis> {
        let of_tool = |tool: &ToolName| self.errors_of_tools.get(tool).copied().flatten();
        let mut streaks = vec![self.incomplete];
        for symptom in row.symptoms.iter().filter(|symptom| symptom.kind == SymptomKind::Errors) {
            streaks.push(symptom.tool.as_ref().map_or(self.errors, of_tool));
        }
        if counts_tool_errors {
            if row.breaker.state != BreakerState::Closed || row.breaker.failures_in_a_row > 0 {
                streaks.push(self.errors);
            }
            streaks.extend(row.tool_breakers.iter().map(|(tool, _)| of_tool(tool)));
        }
        let window_began = now - window - PUBLISHING_DELAY;
        let recent = streaks.into_iter().flatten().filter(|streak| streak.last >= window_began);
        recent.map(|streak| streak.first.max(window_began).min(streak.first_in_a_row.unwrap_or(now))).min()
    }
}
