//! The recent calls of one instance.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;

use super::recent::{Recent, Tally};
use super::update;
use crate::model::{AgentName, CallRecord, ErrorText, Moment, Outcome, Reason, Text, ToolName};
use crate::snapshot::{Impact, ToolView, Traffic};

/// Agents choose tools' names, so tools past this number are counted together.
pub const MAX_TOOLS: usize = 512;
const OTHER_TOOLS: &str = "(other tools)";
const MAX_AFFECTED_AGENTS: usize = 256;
const WORST_AGENTS: usize = 3;
/// An impact is forgotten when calls are answered again and none has failed or been refused for this long.
const RECOVERY_TIME: Duration = Duration::from_secs(30);
/// With no call to tell either way, an impact is forgotten after this long.
const IMPACT_EXPIRY: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Default)]
pub struct Instance {
    pub(super) recent: Recent,
    pub(super) errors_in_a_row: u32,
    pub(super) tools: HashMap<ToolName, Tool>,
    pub(super) other_tools: Tool,
    pub(super) impact: Option<ImpactCounts>,
}

#[derive(Clone, Debug, Default)]
pub struct Tool {
    pub(super) tally: Tally,
    /// This says why its last bad call could not be completed. It is `None` if the error was the server's own answer.
    pub(super) last_failure: Option<Reason>,
    /// This is set if its last bad call ended in a JSON-RPC error.
    pub(super) last_code: Option<i64>,
    pub(super) last_error_text: Option<ErrorText>,
    pub(super) last_ok: Option<Moment>,
    pub(super) last_bad: Moment,
}

/// Counts the calls that have failed or been refused lately, and whose they were.
#[derive(Clone, Debug, Default)]
pub struct ImpactCounts {
    pub(super) since: Moment,
    pub(super) latest: Moment,
    /// A call has been answered since `latest`.
    pub(super) answered_since: bool,
    pub(super) calls: u64,
    pub(super) agents: HashMap<AgentName, u64>,
}

impl Instance {
    pub fn record(&mut self, call: &CallRecord) {
        let outcome = call.end.outcome;
        self.recent.record(call);
        // A call that was its agent's own mistake, such as one to an unknown tool, is no trouble of the server's.
        if outcome != Outcome::Refused || call.end.reason.is_some() && !call.end.is_agents_own {
            self.track_impact(call.ended, &call.agent, outcome);
        }
        if !outcome.is_timed() {
            return;
        }
        match &call.tool {
            Some(name) if self.tools.len() >= MAX_TOOLS && !self.tools.contains_key(name) => {
                self.other_tools.record(call)
            }
            Some(name) => update(&mut self.tools, name, |tool| tool.record(call)),
            None => {}
        }
        self.errors_in_a_row = if outcome == Outcome::Ok { 0 } else { self.errors_in_a_row.saturating_add(1) };
    }

    fn track_impact(&mut self, now: Moment, agent: &AgentName, outcome: Outcome) {
        self.impact.take_if(|impact| impact.is_over(now));
        match (outcome, &mut self.impact) {
            (Outcome::Failed | Outcome::Refused, impact) => {
                impact
                    .get_or_insert_with(|| ImpactCounts { since: now, ..ImpactCounts::default() })
                    .add_call(now, agent);
            }
            (Outcome::Ok | Outcome::Error, Some(impact)) => impact.answered_since = true,
            _ => {}
        }
    }

    pub fn traffic(&self, now: Moment) -> Traffic {
        Traffic { errors_in_a_row: self.errors_in_a_row, ..self.recent.traffic(now) }
    }

    pub fn impact(&self, now: Moment) -> Option<Impact> {
        let impact = self.impact.as_ref().filter(|impact| !impact.is_over(now))?;
        let mut agents: Vec<_> = impact.agents.iter().collect();
        agents.sort_by_key(|&(name, calls)| (Reverse(calls), name));
        let worst = agents.iter().take(WORST_AGENTS).map(|&(name, calls)| (name.clone(), *calls)).collect();
        Some(Impact { since: impact.since, calls: impact.calls, agents: agents.len(), worst })
    }
}

/// Sums up each tool's calls over these instances.
pub fn tools<'a>(instances: impl IntoIterator<Item = &'a Instance>) -> Vec<ToolView> {
    let mut sums = BTreeMap::<&ToolName, Tool>::new();
    let mut others = Tool::default();
    for instance in instances {
        instance.tools.iter().for_each(|(name, tool)| sums.entry(name).or_default().add(tool));
        others.add(&instance.other_tools);
    }
    let mut views: Vec<_> = sums.into_iter().map(|(name, tool)| tool.view(name.clone())).collect();
    views.extend(Some(others.view(OTHER_TOOLS.into())).filter(|others| others.calls > 0));
    views
}

impl Tool {
    fn add(&mut self, other: &Self) {
        if other.tally.errors > 0 && other.last_bad >= self.last_bad {
            *self = Self { tally: std::mem::take(&mut self.tally), last_ok: self.last_ok, ..other.clone() };
        }
        self.tally.latencies.merge(&other.tally.latencies);
        self.tally.errors += other.tally.errors;
        self.last_ok = self.last_ok.max(other.last_ok);
    }

    fn record(&mut self, call: &CallRecord) {
        self.tally.record(call);
        if call.end.outcome == Outcome::Ok {
            self.last_ok = Some(call.ended);
        } else {
            self.last_bad = call.ended;
            self.last_failure = call.end.reason;
            self.last_code = call.end.code;
            self.last_error_text = call.end.error.clone();
        }
    }

    fn view(&self, name: ToolName) -> ToolView {
        let Tally { latencies, errors } = &self.tally;
        ToolView {
            name,
            calls: latencies.count(),
            errors: *errors,
            p95: latencies.percentile(95),
            last_error: (*errors > 0).then(|| self.last_error()),
            error_text: self.last_error_text.clone(),
            last_ok: self.last_ok,
        }
    }

    fn last_error(&self) -> Text {
        match (self.last_failure, self.last_code) {
            (Some(reason), _) => reason.as_str().into(),
            (None, Some(code)) => format!("error {code}").into(),
            (None, None) => "isError".into(),
        }
    }
}

impl ImpactCounts {
    fn add_call(&mut self, now: Moment, agent: &AgentName) {
        self.latest = now;
        self.answered_since = false;
        self.calls += 1;
        if self.agents.len() < MAX_AFFECTED_AGENTS || self.agents.contains_key(agent) {
            update(&mut self.agents, agent, |calls| *calls += 1);
        }
    }

    fn is_over(&self, now: Moment) -> bool {
        now - self.latest >= if self.answered_since { RECOVERY_TIME } else { IMPACT_EXPIRY }
    }
}
