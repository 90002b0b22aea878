//! The recent calls of one instance.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;

use super::histogram::Histogram;
use super::{Sample, update};
use crate::model::{AgentName, Moment, Outcome, Reason, ToolName};
use crate::snapshot::{Impact, LatencyStep, ToolView, Traffic};

const STEP_SECONDS: u64 = 5;
/// The steps that are kept cover five minutes.
const STEPS: u64 = 60;
const STEPS_IN_A_MINUTE: u64 = 60 / STEP_SECONDS;
/// Agents choose tools' names, so tools past this number are counted together.
pub const MAX_TOOLS: usize = 512;
const OTHER_TOOLS: &str = "(other tools)";
const MAX_AFFECTED_AGENTS: usize = 256;
const WORST_AGENTS: usize = 3;
/// An incident is over when calls are answered again and none has failed or been refused for this long.
const RECOVERY_TIME: Duration = Duration::from_secs(30);
/// With no call to tell either way, an incident is over after this long.
const INCIDENT_EXPIRY: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Default)]
pub struct Instance {
    /// This holds only the steps that had a call, oldest first, each under its number since the clock's zero.
    pub(super) steps: VecDeque<(u64, Tally)>,
    pub(super) errors_in_a_row: u32,
    pub(super) tools: HashMap<ToolName, Tool>,
    pub(super) other_tools: Tool,
    pub(super) incident: Option<Incident>,
}

#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub(super) latencies: Histogram,
    pub(super) errors: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Tool {
    pub(super) tally: Tally,
    /// This says why its last bad call could not be completed. It is `None` if the error was the server's own answer.
    pub(super) last_failure: Option<Reason>,
}

/// A stretch of time in which calls failed or were refused.
#[derive(Clone, Debug, Default)]
pub struct Incident {
    pub(super) since: Moment,
    pub(super) latest: Moment,
    /// A call has been answered since `latest`.
    pub(super) answered_since: bool,
    pub(super) calls: u64,
    pub(super) agents: HashMap<AgentName, u64>,
}

impl Instance {
    pub fn record(&mut self, now: Moment, sample: &Sample) -> bool {
        let outcome = sample.outcome;
        self.track_incident(now, sample.agent, outcome);
        if !outcome.is_timed() {
            return false;
        }
        if let Some(tally) = self.current_step(now) {
            tally.record(sample);
        }
        match sample.tool {
            Some(name) if self.tools.len() >= MAX_TOOLS && !self.tools.contains_key(name) => {
                self.other_tools.record(sample)
            }
            Some(name) => update(&mut self.tools, name, |tool| tool.record(sample)),
            None => {}
        }
        self.errors_in_a_row = if outcome == Outcome::Ok { 0 } else { self.errors_in_a_row.saturating_add(1) };
        self.errors_in_a_row == Traffic::AT_RISK_ERRORS
    }

    /// Gives the tally for `now`. A new step reuses the memory of one that has expired.
    fn current_step(&mut self, now: Moment) -> Option<&mut Tally> {
        let step = step_of(now);
        if self.steps.back().is_none_or(|(newest, _)| *newest < step) {
            let (_, mut tally) = self.steps.pop_front_if(|(oldest, _)| *oldest + STEPS <= step).unwrap_or_default();
            tally.latencies.clear();
            tally.errors = 0;
            self.steps.push_back((step, tally));
        }
        self.steps.back_mut().map(|(_, tally)| tally)
    }

    fn track_incident(&mut self, now: Moment, agent: &AgentName, outcome: Outcome) {
        self.incident.take_if(|incident| incident.is_over(now));
        match (outcome, &mut self.incident) {
            (Outcome::Failed | Outcome::Refused, incident) => {
                incident.get_or_insert_with(|| Incident { since: now, ..Incident::default() }).add_call(now, agent);
            }
            (Outcome::Ok | Outcome::Error, Some(incident)) => incident.answered_since = true,
            _ => {}
        }
    }

    pub fn traffic(&self, now: Moment) -> Traffic {
        let mut latencies = Histogram::default();
        let mut errors = 0;
        for (_, tally) in self.steps.iter().rev().take_while(|(step, _)| step + STEPS_IN_A_MINUTE > step_of(now)) {
            latencies.merge(&tally.latencies);
            errors += tally.errors;
        }
        Traffic {
            calls: latencies.count(),
            errors,
            p95: latencies.percentile(95),
            errors_in_a_row: self.errors_in_a_row,
        }
    }

    pub fn latency(&self, now: Moment) -> Vec<LatencyStep> {
        let empty = Tally::default();
        let view = |step| {
            let Tally { latencies, errors } =
                self.steps.iter().find(|(at, _)| *at == step).map_or(&empty, |(_, tally)| tally);
            let start = Moment::ZERO + Duration::from_secs(step * STEP_SECONDS);
            LatencyStep {
                start,
                calls: latencies.count(),
                errors: *errors,
                p50: latencies.percentile(50),
                p95: latencies.percentile(95),
            }
        };
        (step_of(now).saturating_sub(STEPS - 1)..=step_of(now)).map(view).collect()
    }

    pub fn tools(&self) -> Vec<ToolView> {
        let mut views: Vec<_> = self.tools.iter().map(|(name, tool)| tool.view(name.clone())).collect();
        views.sort_by(|left, right| left.name.cmp(&right.name));
        views.extend(Some(self.other_tools.view(OTHER_TOOLS.into())).filter(|others| others.calls > 0));
        views
    }

    pub fn impact(&self, now: Moment) -> Option<Impact> {
        let incident = self.incident.as_ref().filter(|incident| !incident.is_over(now))?;
        let mut agents: Vec<_> = incident.agents.iter().collect();
        agents.sort_by_key(|&(name, calls)| (Reverse(calls), name));
        let worst = agents.iter().take(WORST_AGENTS).map(|&(name, calls)| (name.clone(), *calls)).collect();
        Some(Impact { since: incident.since, calls: incident.calls, agents: agents.len(), worst })
    }
}

fn step_of(now: Moment) -> u64 {
    (now - Moment::ZERO).as_secs() / STEP_SECONDS
}

impl Tally {
    fn record(&mut self, sample: &Sample) {
        self.latencies.record(sample.duration);
        self.errors += u64::from(sample.outcome != Outcome::Ok);
    }
}

impl Tool {
    fn record(&mut self, sample: &Sample) {
        self.tally.record(sample);
        if sample.outcome != Outcome::Ok {
            self.last_failure = sample.reason;
        }
    }

    fn view(&self, name: ToolName) -> ToolView {
        let Tally { latencies, errors } = &self.tally;
        let last_error = (*errors > 0).then(|| self.last_failure.map_or("isError", Reason::as_str).into());
        ToolView { name, calls: latencies.count(), errors: *errors, p95: latencies.percentile(95), last_error }
    }
}

impl Incident {
    fn add_call(&mut self, now: Moment, agent: &AgentName) {
        self.latest = now;
        self.answered_since = false;
        self.calls += 1;
        if self.agents.len() < MAX_AFFECTED_AGENTS || self.agents.contains_key(agent) {
            update(&mut self.agents, agent, |calls| *calls += 1);
        }
    }

    fn is_over(&self, now: Moment) -> bool {
        now - self.latest >= if self.answered_since { RECOVERY_TIME } else { INCIDENT_EXPIRY }
    }
}
