//! All that the monitor remembers of one instance. It outlasts the instance's restarts.

use std::sync::Arc;

use super::fingerprint::Fingerprint;
use super::resources::Resources;
use super::shared_cause::Onset;
use super::symptoms::{Evidence, Finding, Subject, Symptoms};
use super::tally::Tally;
use super::tools::{Tool, Tools};
use super::trouble::TroubleSpell;
use super::waits::Refusals;
use super::{CallError, CallResult, FinishedCall, Observation};
use crate::config;
use crate::model::{ErrorText, Moment, Text, ToolName};
use crate::snapshot::SymptomKind::{Canary, Errors, Refusing, Slow, Stale};
use crate::snapshot::{EventKind, Fleet, Row, State};

/// This many of an instance's newest symptoms are compared with those of other servers.
const MAX_ONSETS: usize = 4;

#[derive(Debug, Default)]
pub struct Instance {
    pub settings: Arc<config::Server>,
    pub symptoms: Symptoms,
    /// This counts the calls to all of its tools together.
    pub tally: Tally,
    /// This numbers the present run of errors in `tally`. Whatever ends a run raises it.
    pub run: u64,
    pub tools: Tools,
    pub refusals: Option<Refusals>,
    pub resources: Resources,
    pub canary_failures: u32,
    pub trouble: Option<TroubleSpell>,
    /// This is the last round of judging that saw it.
    pub last_round: u64,
}

impl Instance {
    pub fn new(settings: Arc<config::Server>) -> Self {
        Self { settings, ..Self::default() }
    }

    pub fn configure(&mut self, now: Moment, settings: Arc<config::Server>) {
        if settings.canary != self.settings.canary {
            self.forget_canary(now, "the config has changed the canary");
        }
        if settings.error_text != self.settings.error_text {
            self.forget_error_text();
        }
        self.settings = settings;
    }

    pub fn called(&mut self, call: &FinishedCall) {
        match &call.result {
            CallResult::Ok { took } => {
                let rules = self.settings.health;
                let (tool, symptoms) = self.count_success(call);
                if let (Some(name), Some(took)) = (&call.tool, took) {
                    tool.latency.add(call.at, *took, name, symptoms, &rules);
                }
            }
            CallResult::Error(error) => self.count_error(call, error),
            CallResult::Refused(reason) => self.count_refusal(call.at, *reason),
        }
    }

    pub fn judge(&mut self, now: Moment, fleet: &Fleet, observation: &Observation) {
        self.judge_errors(now);
        for (name, tool) in &mut self.tools.named {
            tool.latency.judge(now, name, &mut self.symptoms, &self.settings.health);
        }
        self.judge_queueing(now, observation);
        self.judge_refusing(now, observation.row);
        self.judge_resources(now, observation.row, fleet);
        self.judge_canary(now, observation.row);
        self.judge_stale(now, observation.row);
        self.judge_trouble(now, observation.row);
    }

    /// Only a reload begins or ends this symptom, so it cannot flap and ends at once.
    fn judge_stale(&mut self, now: Moment, row: &Row) {
        let subject = Subject::server(Stale);
        let Some(error) = &row.stale else { return self.symptoms.end(now, subject, "the file and the process agree") };
        // A time that moved would change the row, and so send it to every console, at each snapshot.
        let seen_at = self.symptoms.get(subject).map_or(now, |symptom| symptom.since);
        let message = format!("it was rolled back to its old settings, as those in the file failed: {error}");
        let evidence = Evidence { seen_at, message, error: None };
        self.symptoms.update(now, subject, Finding::Present(evidence), self.settings.health.window);
    }

    /// The symptoms that are measured afresh all the time are left alone, since they would begin again at once.
    pub fn reset(&mut self, now: Moment, only: Option<&ToolName>, by: &Text) {
        let covers = |name: Option<&ToolName>| only.is_none_or(|only| name.is_some_and(|name| only.covers(name)));
        for (name, tool) in self.tools.iter_mut().filter(|(name, _)| covers(*name)) {
            *tool =
                Tool { latency: std::mem::take(&mut tool.latency), last_called: tool.last_called, ..Tool::default() };
            if name.is_some_and(|name| self.symptoms.has(Subject::tool(Slow, name))) {
                tool.latency.accept_slowness();
            }
        }
        // The server's tally holds the errors of every tool, and would hold those that are forgotten against it.
        if only.is_none() || !self.symptoms.has(Subject::server(Errors)) {
            self.tally = Tally::default();
            self.run += 1;
        }
        if only.is_none() {
            self.refusals = None;
        }
        if only.is_none_or(|name| self.symptoms.has(Subject::tool(Canary, name))) {
            self.canary_failures = 0;
        }
        let ends = |subject: Subject| matches!(subject.kind, Errors | Slow | Refusing | Canary) && covers(subject.tool);
        self.symptoms.end_where(now, &format!("reset by {by}"), Some(by), ends);
    }

    pub fn end_all(&mut self, now: Moment, why: &str) {
        self.symptoms.end_where(now, why, None, |_| true);
        self.end_trouble(now, why);
    }

    /// Gives the words of the error that a breaker has counted. The breaker itself never sees them.
    pub fn error_behind_breaker(&self, row: &Row) -> Option<&ErrorText> {
        if self.is_breaker_counting_answers(row) { self.tally.last_error.as_ref()?.1.text() } else { None }
    }

    fn is_breaker_counting_answers(&self, row: &Row) -> bool {
        self.settings.breaker.count_tool_errors
            && row.state == State::Ready
            && self.trouble.is_some_and(|spell| spell.worst == EventKind::BreakerOpened)
            && matches!(self.tally.last_error, Some((_, CallError::Answered(_))))
    }

    /// Lists the errors with which it has gone bad, or gives `None` if it has not.
    pub fn onsets(&self, row: &Row) -> Option<Vec<Onset>> {
        let own = self.symptoms.active.iter().filter(|active| active.agent.is_none()).map(|active| &active.symptom);
        let symptoms: Vec<_> = own.filter(|symptom| matches!(symptom.kind, Errors | Canary)).collect();
        let spell = self.trouble.filter(|spell| spell.worst != EventKind::FleetFull);
        if symptoms.is_empty() && spell.is_none() {
            return None;
        }
        let onset = |since, error: &str, tool: Option<&ToolName>| {
            let tool = tool.or_else(|| self.last_tool_to_fail()).map_or("", ToolName::as_str);
            Some(Onset { since, error: Fingerprint::of(error, &[row.key.server.as_str(), tool])? })
        };
        let newest = symptoms.iter().rev().take(MAX_ONSETS);
        let of_symptoms =
            newest.filter_map(|one| onset(one.since, one.error.as_ref()?.for_operator(), one.tool.as_ref()));
        let of_spell = spell.and_then(|spell| onset(spell.since, &self.error_of_spell(row)?, None));
        Some(of_symptoms.chain(of_spell).collect())
    }

    fn error_of_spell(&self, row: &Row) -> Option<Text> {
        if self.is_breaker_counting_answers(row) {
            return self.error_behind_breaker(row).map(|error| error.for_operator().clone());
        }
        row.last_error.as_ref().map(|cause| cause.in_full())
    }

    fn last_tool_to_fail(&self) -> Option<&ToolName> {
        self.tools.iter().max_by_key(|(_, tool)| tool.tally.last_error_at())?.0
    }

    /// Words that were read under one setting must not be shown or kept under another.
    fn forget_error_text(&mut self) {
        self.symptoms.active.iter_mut().for_each(|active| active.symptom.error = None);
        self.tally.forget_error_text();
        for (_, tool) in self.tools.iter_mut() {
            tool.tally.forget_error_text();
            tool.erring_agents.iter_mut().for_each(|(_, tally)| tally.forget_error_text());
        }
    }
}
