//! Tells in sentences what happened to a finished call.

use chrono::TimeDelta;

use super::PastCall;
use crate::model::time::stamp;
use crate::model::{Outcome, Refusal, units};

impl PastCall {
    /// Says who called what, and how that ended.
    pub fn story(&self) -> Vec<String> {
        let server = self.instance.as_ref().map_or_else(|| "no known server".into(), ToString::to_string);
        let began = TimeDelta::from_std(self.waited.saturating_add(self.took))
            .ok()
            .and_then(|span| self.at.checked_sub_signed(span));
        let began = stamp(began.unwrap_or(self.at));
        let mut lines =
            vec![format!("Call {}: at {began}, {} called {} on {server}.", self.id, self.agent, self.label())];
        if self.waited.as_millis() > 0 {
            lines.push(format!("It waited {} in mcpwarden.", units::duration(self.waited)));
        }
        lines.push(self.ending());
        lines.extend(self.error.as_ref().map(|error| format!("The error was: {}", error.for_operator())));
        if self.outcome == Outcome::Error && self.error.is_none() {
            lines.push("The error's words are not available; see `error_text` in the config.".into());
        }
        lines.extend(self.sentence.as_ref().map(|sentence| format!("The agent was told: {sentence}")));
        let fate = Refusal::fate(self.delivered);
        if !matches!(self.outcome, Outcome::Ok | Outcome::Error)
            && !self.sentence.as_ref().is_some_and(|it| it.contains(fate))
        {
            lines.push(
                if self.delivered { "It was delivered, so it may have taken effect." } else { "It was not delivered." }
                    .into(),
            );
        }
        lines.extend(self.trace_id.as_ref().map(|trace| format!("Its trace is {trace}.")));
        lines
    }

    pub fn ending(&self) -> String {
        let took = units::duration(self.took);
        let code = self.code.map(|code| format!("JSON-RPC error {code}"));
        let reason = self
            .reason
            .map(|reason| reason.to_string())
            .or(code.clone())
            .map(|it| format!(" ({it})"))
            .unwrap_or_default();
        match self.outcome {
            Outcome::Ok => format!("It succeeded in {took}."),
            Outcome::Error => {
                format!("The server answered after {took} with {}.", code.as_deref().unwrap_or("an error result"))
            }
            Outcome::Failed => format!("It failed after {took}{reason}."),
            Outcome::Refused => format!("mcpwarden refused it{reason}."),
            Outcome::Cancelled => format!("It was cancelled after {took}."),
        }
    }
}
