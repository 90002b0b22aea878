//! Judges the symptom `errors`, of a tool, of a whole server and of an agent.

use super::instance::Instance;
use super::symptoms::{Evidence, Finding, LAPSE, Subject, Symptoms};
use super::tally::{ErrorCounts, Tally};
use super::tools::{MAX_ERRING_AGENTS, Tool};
use super::{CallError, FinishedCall};
use crate::config::HealthRules;
use crate::model::{AgentName, Moment, ToolName};
use crate::snapshot::SymptomKind::Errors;

const LAPSED: &str = "it lapsed, as no call for an hour has shown whether it is over";

fn of_agent<'a>(tool: Option<&'a ToolName>, agent: &'a AgentName) -> Subject<'a> {
    Subject { kind: Errors, tool, agent: Some(agent) }
}

fn to_tool(name: Option<&ToolName>) -> String {
    name.map(|name| format!(" to {name}")).unwrap_or_default()
}

/// Updates a symptom that rests on a tally. If no call settles it for an hour, it lapses and its calls are forgotten.
fn update(
    now: Moment,
    symptoms: &mut Symptoms,
    subject: Subject,
    tally: &mut Tally,
    finding: Finding,
    rules: &HealthRules,
) {
    symptoms.update(now, subject, finding, rules.window);
    let last_seen =
        symptoms.get(subject).map(|symptom| symptom.last_seen.max(tally.last_error_at().unwrap_or_default()));
    if !tally.has_recovered && last_seen.is_some_and(|at| now - at >= LAPSE) {
        symptoms.end(now, subject, LAPSED);
        *tally = Tally::default();
    }
}

impl Instance {
    pub fn count_success(&mut self, call: &FinishedCall) -> (&mut Tool, &mut Symptoms) {
        let rules = &self.settings.health;
        self.tally.add_success(call.at, rules);
        self.run += 1;
        let tool = self.tools.get_or_add(call.tool.as_ref(), &self.symptoms);
        tool.last_called = call.at;
        tool.tally.add_success(call.at, rules);
        tool.callers.add(call.at, &call.agent, true, rules.window);
        if let Some((_, tally)) = tool.erring_agents.iter_mut().find(|(agent, _)| *agent == call.agent) {
            tally.add_success(call.at, rules);
        }
        (tool, &mut self.symptoms)
    }

    /// A run of errors may be over before the next `judge`, so the symptoms that it begins are begun here.
    pub fn count_error(&mut self, call: &FinishedCall, error: &CallError) {
        let (now, name) = (call.at, call.tool.as_ref());
        let rules = &self.settings.health;
        let tool = self.tools.get_or_add(name, &self.symptoms);
        tool.last_called = now;
        tool.count_agents_error(call, error, &mut self.symptoms, rules);
        if matches!(error, CallError::InvalidParams(_)) {
            return;
        }
        tool.tally.add_error(now, error, rules);
        tool.callers.add(now, &call.agent, false, rules.window);
        if std::mem::replace(&mut tool.server_run, self.run) != self.run {
            tool.errors_in_server_run = 0;
        }
        tool.errors_in_server_run = tool.errors_in_server_run.saturating_add(1);
        if let Some(name) = name
            && let Some(counts) = tool.excess_errors(now, rules)
        {
            self.symptoms.confirm(now, Subject::tool(Errors, name), || tool.evidence(name, counts, rules));
        }
        self.tally.add_error(now, error, rules);
        if let Some(counts) = self.excess_errors(now) {
            self.symptoms.confirm(now, Subject::server(Errors), || server_evidence(&self.tally, counts, rules));
        }
    }

    pub fn judge_errors(&mut self, now: Moment) {
        let rules = &self.settings.health;
        for (name, tool) in self.tools.iter_mut() {
            tool.judge_agents(now, name, &mut self.symptoms, rules);
            if let Some(name) = name {
                tool.judge_errors(now, name, &mut self.symptoms, rules);
            }
        }
        let subject = Subject::server(Errors);
        if self.symptoms.has(subject) || self.tally.has_recent_error(now, rules) {
            let finding = match self.excess_errors(now) {
                Some(counts) => Finding::Present(server_evidence(&self.tally, counts, rules)),
                None => self.tally.finding_without_errors(),
            };
            update(now, &mut self.symptoms, subject, &mut self.tally, finding, rules);
        }
    }

    /// Counts the errors of the whole server, if they are too many. Those of a blamed agent are left out. So are those
    /// of a tool that has the symptom itself, until the whole server has it too.
    fn excess_errors(&self, now: Moment) -> Option<ErrorCounts> {
        let rules = &self.settings.health;
        let mut counts = self.tally.counts(now, rules);
        let has_symptom = self.symptoms.has(Subject::server(Errors));
        let is_told_apart = |name| !has_symptom && self.symptoms.has(Subject::tool(Errors, name));
        for (name, tool) in self.tools.iter().filter(|(_, tool)| tool.tally.last_error.is_some()) {
            if !counts.are_too_many(rules) {
                break;
            }
            if tool.callers.blamed().is_some() || name.is_some_and(is_told_apart) {
                let in_a_row = if tool.server_run == self.run { tool.errors_in_server_run } else { 0 };
                counts = counts.without(tool.tally.counts(now, rules).recent.failures, in_a_row);
            }
        }
        counts.are_too_many(rules).then_some(counts)
    }

    pub fn note_good_canary(&mut self, name: &ToolName) {
        if self.symptoms.has(Subject::server(Errors)) {
            self.tally.note_good_canary();
            self.run += 1;
        }
        if self.symptoms.has(Subject::tool(Errors, name)) {
            self.tools.get_or_add(Some(name), &self.symptoms).tally.note_good_canary();
            self.tally.errors_in_a_row = 0;
            self.run += 1;
        }
    }
}

fn server_evidence(tally: &Tally, counts: ErrorCounts, rules: &HealthRules) -> Evidence {
    tally.evidence(counts.describe("", rules))
}

impl Tool {
    /// Counts the tool's errors, if they are too many and are not one agent's alone.
    fn excess_errors(&self, now: Moment, rules: &HealthRules) -> Option<ErrorCounts> {
        let counts = self.tally.counts(now, rules);
        (counts.are_too_many(rules) && self.callers.blamed().is_none()).then_some(counts)
    }

    fn evidence(&self, name: &ToolName, counts: ErrorCounts, rules: &HealthRules) -> Evidence {
        let mut message = counts.describe(&to_tool(Some(name)), rules);
        if let Some(only_agent) = self.callers.describe_only_agent(counts.calls_described(rules)) {
            message += &format!(", and {only_agent}");
        }
        self.tally.evidence(message)
    }

    fn judge_errors(&mut self, now: Moment, name: &ToolName, symptoms: &mut Symptoms, rules: &HealthRules) {
        let subject = Subject::tool(Errors, name);
        if !self.tally.has_recent_error(now, rules) && !symptoms.has(subject) {
            return;
        }
        if let Some(agent) = self.callers.blamed()
            && symptoms.has(of_agent(Some(name), agent))
        {
            return symptoms.end(now, subject, &format!("it has worked for others, and failed only for {agent}"));
        }
        let finding = match self.excess_errors(now, rules) {
            Some(counts) => Finding::Present(self.evidence(name, counts, rules)),
            None => self.tally.finding_without_errors(),
        };
        update(now, symptoms, subject, &mut self.tally, finding, rules);
    }

    fn count_agents_error(
        &mut self,
        call: &FinishedCall,
        error: &CallError,
        symptoms: &mut Symptoms,
        rules: &HealthRules,
    ) {
        // The list is kept in the order of last errors, so its first agent is the one to give way.
        let known = self.erring_agents.iter().position(|(agent, _)| *agent == call.agent);
        let mut tally = known.map(|index| self.erring_agents.remove(index).1).unwrap_or_default();
        if self.erring_agents.len() >= MAX_ERRING_AGENTS {
            let (agent, _) = self.erring_agents.remove(0);
            symptoms.end(call.at, of_agent(call.tool.as_ref(), &agent), "");
        }
        tally.add_error(call.at, error, rules);
        self.erring_agents.push((call.agent.clone(), tally));
    }

    /// An agent has the symptom while its own errors are too many, and either it is blamed or the server calls its
    /// arguments invalid.
    fn judge_agents(&mut self, now: Moment, name: Option<&ToolName>, symptoms: &mut Symptoms, rules: &HealthRules) {
        let is_tool_failing = self.tally.has_recent_error(now, rules) && self.callers.blamed().is_none();
        self.erring_agents.retain_mut(|(agent, tally)| {
            let subject = of_agent(name, agent);
            let is_invalid = matches!(tally.last_error, Some((_, CallError::InvalidParams(_))));
            if is_tool_failing && !is_invalid {
                symptoms.end(now, subject, "");
                return true;
            }
            let counts = tally.counts(now, rules);
            let is_at_fault = is_invalid || self.callers.blamed() == Some(agent);
            let finding = if is_at_fault && counts.are_too_many(rules) {
                let why = if is_invalid { "the server calls its arguments invalid" } else { "those of others succeed" };
                Finding::Present(tally.evidence(format!(
                    "{}, and {why}",
                    counts.describe(&format!("{} by this agent", to_tool(name)), rules)
                )))
            } else {
                tally.finding_without_errors()
            };
            update(now, symptoms, subject, tally, finding, rules);
            symptoms.has(subject) || tally.errors_in_a_row > 0 || tally.has_recent_error(now, rules)
        });
    }
}
