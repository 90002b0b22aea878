//! The recent calls of one instance.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::histogram::Histogram;
use super::{Sample, update};
use crate::model::{AgentName, Moment, Outcome, Reason, ToolName};
use crate::snapshot::{Impact, LatencyStep, ToolView, Traffic};

const STEP_SECONDS: u64 = 5;
/// Five minutes.
const STEPS: u64 = 60;
const STEPS_IN_A_MINUTE: u64 = 60 / STEP_SECONDS;
/// Agents choose the names, so further ones are counted together.
pub const MAX_TOOLS: usize = 512;
const OTHER_TOOLS: &str = "(other tools)";
const MAX_HURT_AGENTS: usize = 256;
const WORST_AGENTS: usize = 3;
/// A spell of trouble is over when calls are answered again and none has been hurt for this long.
const RECOVERY: Duration = Duration::from_secs(30);
/// With no call to tell either way, it is over after this long.
const SILENCE: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Instance {
    /// Only the steps that had a call, oldest first, by their number since the clock's zero.
    steps: VecDeque<(u64, Tally)>,
    errors_in_a_row: u32,
    tools: HashMap<ToolName, Tool>,
    other_tools: Tool,
    spell: Option<Spell>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Tally {
    latencies: Histogram,
    errors: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Tool {
    tally: Tally,
    /// Why its last error was not completed, unless that was the server's own answer.
    last_failure: Option<Reason>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Spell {
    since: Moment,
    latest: Moment,
    answered_since: bool,
    calls: u64,
    agents: HashMap<AgentName, u64>,
}

impl Instance {
    pub fn record(&mut self, now: Moment, sample: &Sample) -> bool {
        let outcome = sample.outcome;
        self.follow_spell(now, sample.agent, outcome);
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

    fn follow_spell(&mut self, now: Moment, agent: &AgentName, outcome: Outcome) {
        self.spell.take_if(|spell| spell.is_over(now));
        match (outcome, &mut self.spell) {
            (Outcome::Failed | Outcome::Refused, spell) => {
                spell.get_or_insert_with(|| Spell { since: now, ..Spell::default() }).hurt(now, agent);
            }
            (Outcome::Ok | Outcome::Error, Some(spell)) => spell.answered_since = true,
            _ => {}
        }
    }

    pub fn traffic(&self, now: Moment) -> Traffic {
        let (mut latencies, mut errors) = (Histogram::default(), 0);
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
        let spell = self.spell.as_ref().filter(|spell| !spell.is_over(now))?;
        let mut agents: Vec<_> = spell.agents.iter().collect();
        agents.sort_by_key(|&(name, calls)| (Reverse(calls), name));
        let worst = agents.iter().take(WORST_AGENTS).map(|&(name, calls)| (name.clone(), *calls)).collect();
        Some(Impact { since: spell.since, calls: spell.calls, agents: agents.len(), worst })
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

impl Spell {
    fn hurt(&mut self, now: Moment, agent: &AgentName) {
        (self.latest, self.answered_since) = (now, false);
        self.calls += 1;
        if self.agents.len() < MAX_HURT_AGENTS || self.agents.contains_key(agent) {
            update(&mut self.agents, agent, |calls| *calls += 1);
        }
    }

    fn is_over(&self, now: Moment) -> bool {
        now - self.latest >= if self.answered_since { RECOVERY } else { SILENCE }
    }
}
