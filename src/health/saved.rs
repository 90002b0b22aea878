//! The monitor's part of an upgrade's handover: its symptoms, runs of errors, usual times and spells of trouble.
//!
//! These types fix the JSON, and may only gain `#[serde(default)]` fields. Counts and samples within the window are
//! left behind. Without them a symptom neither begins nor ends, and they are back within a window.
//! The words of errors are among them, since a handover stays in memory.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::blame::Callers;
use super::instance::Instance;
use super::latency::{MAX_USUAL_CALLS, RECENT_CALLS};
use super::symptoms::{ActiveSymptom, Subject};
use super::tally::Tally;
use super::tools::Tool;
use super::trouble::TroubleSpell;
use super::usual::{UsualTimes, to_micros};
use super::{CallError, Monitor};
use crate::config::Config;
use crate::model::saved::SavedKey;
use crate::model::{ErrorText, ErrorTextMode, InstanceKey, Moment, ToolName};
use crate::snapshot::{EventKind, Symptom, SymptomKind};

const VERSION: u32 = 1;

/// The default, whose version is 0, stands for a handover that has no such part or an unreadable one.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SavedMonitor {
    version: u32,
    instances: Vec<SavedInstance>,
    absent: UsualTimes,
    last_cause_id: u64,
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedInstance {
    key: SavedKey,
    symptoms: Vec<SavedSymptom>,
    tally: SavedTally,
    tools: BTreeMap<String, SavedTool>,
    canary_failures: u32,
    trouble: Option<SavedTrouble>,
    cause_id: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedSymptom {
    kind: String,
    tool: Option<String>,
    agent: Option<String>,
    since: Moment,
    last_seen: Moment,
    message: String,
    error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedTrouble {
    since: Moment,
    worst: String,
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedTally {
    errors_in_a_row: u32,
    has_recovered: bool,
    last_error_at: Option<Moment>,
    last_error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedTool {
    tally: SavedTally,
    errors_in_server_run: u32,
    erring_agents: Vec<(String, SavedTally)>,
    blamed: Option<String>,
    recent_micros: Vec<u64>,
    usual_micros: Vec<u64>,
    last_slow_call: Moment,
    is_quick_again: bool,
    accepts_slowness: bool,
}

fn save_words(error: Option<&ErrorText>) -> Option<String> {
    error.map(|error| error.for_operator().to_string())
}

fn restore_times(micros: Vec<u64>, most: usize) -> VecDeque<Duration> {
    micros.into_iter().take(most).map(Duration::from_micros).collect()
}

impl Monitor {
    /// Whatever has begun or ended since the last `judge` would have no event, so the caller judges first.
    pub fn save(&self) -> SavedMonitor {
        let save = |(key, instance)| {
            let cause_id = self.shared_causes.members.get(key).map(|member| member.group);
            SavedInstance::of(key, instance, cause_id)
        };
        SavedMonitor {
            version: VERSION,
            instances: self.instances.iter().map(save).collect(),
            absent: self.absent.clone(),
            last_cause_id: self.shared_causes.last_id,
        }
    }

    pub fn restore(saved: SavedMonitor, now: Moment, config: &Config) -> Self {
        let mut monitor = Self::default();
        monitor.configure(now, config);
        if saved.version != VERSION {
            return monitor;
        }
        monitor.shared_causes.last_id = saved.last_cause_id;
        for one in saved.instances {
            let (key, cause_id) = (InstanceKey::from(one.key.clone()), one.cause_id);
            let Some(instance) = monitor.instance(&key) else { continue };
            one.restore_into(now, instance);
            if let Some(group) = cause_id {
                monitor.shared_causes.join(&key, group, Vec::new());
            }
        }
        monitor.absent = saved.absent;
        monitor
    }

    /// The first release handed over no symptoms, but only the errors in a row by which it judged.
    pub fn inherit_errors(&mut self, now: Moment, key: &InstanceKey, in_a_row: u32) {
        if let Some(instance) = self.instance(key) {
            instance.tally.errors_in_a_row = in_a_row;
            instance.tally.last_error = Some((now, CallError::Answered(None)));
        }
    }
}

impl SavedMonitor {
    pub fn is_missing(&self) -> bool {
        self.version != VERSION
    }
}

impl SavedInstance {
    fn of(key: &InstanceKey, instance: &Instance, cause_id: Option<u64>) -> Self {
        let save_tool = |(name, tool): (&ToolName, _)| (name.as_str().into(), SavedTool::of(tool, instance.run));
        Self {
            key: key.into(),
            symptoms: instance.symptoms.active.iter().map(SavedSymptom::of).collect(),
            tally: SavedTally::of(&instance.tally),
            tools: instance.tools.named.iter().map(save_tool).collect(),
            canary_failures: instance.canary_failures,
            trouble: instance.trouble.map(|spell| SavedTrouble { since: spell.since, worst: spell.worst.to_string() }),
            cause_id,
        }
    }

    fn restore_into(self, now: Moment, instance: &mut Instance) {
        let mode = instance.settings.error_text;
        instance.symptoms.active = self.symptoms.into_iter().filter_map(|one| one.restore(now, mode)).collect();
        instance.tally = self.tally.restore(mode);
        instance.tools.named = self.tools.into_iter().map(|(name, tool)| (name.into(), tool.restore(mode))).collect();
        instance.canary_failures = self.canary_failures;
        instance.trouble = self
            .trouble
            .and_then(|spell| Some(TroubleSpell { since: spell.since, worst: EventKind::from_word(&spell.worst)? }));
    }
}

impl SavedSymptom {
    fn of(active: &ActiveSymptom) -> Self {
        let Subject { kind, tool, agent } = active.subject();
        Self {
            kind: kind.to_string(),
            tool: tool.map(|tool| tool.as_str().into()),
            agent: agent.map(|agent| agent.as_str().into()),
            since: active.symptom.since,
            last_seen: active.symptom.last_seen,
            message: active.symptom.message.to_string(),
            error: save_words(active.symptom.error.as_ref()),
        }
    }

    fn restore(self, now: Moment, mode: ErrorTextMode) -> Option<ActiveSymptom> {
        let symptom = Symptom {
            kind: SymptomKind::from_word(&self.kind)?,
            tool: self.tool.map(Into::into),
            since: self.since,
            last_seen: self.last_seen,
            message: self.message.into(),
            error: ErrorText::read(mode, || self.error),
        };
        Some(ActiveSymptom { symptom, agent: self.agent.map(Into::into), last_present: now, improvement: None })
    }
}

impl SavedTally {
    fn of(tally: &Tally) -> Self {
        let last_error = tally.last_error.as_ref().map(|(_, error)| error);
        Self {
            errors_in_a_row: tally.errors_in_a_row,
            has_recovered: tally.has_recovered,
            last_error_at: tally.last_error_at(),
            last_error: save_words(last_error.and_then(CallError::text)),
        }
    }

    fn restore(self, mode: ErrorTextMode) -> Tally {
        let error = CallError::Answered(ErrorText::read(mode, || self.last_error));
        Tally {
            errors_in_a_row: self.errors_in_a_row,
            has_recovered: self.has_recovered,
            last_error: self.last_error_at.map(|at| (at, error)),
            ..Tally::default()
        }
    }
}

impl SavedTool {
    fn of(tool: &Tool, server_run: u64) -> Self {
        let agents = tool.erring_agents.iter();
        Self {
            tally: SavedTally::of(&tool.tally),
            errors_in_server_run: if tool.server_run == server_run { tool.errors_in_server_run } else { 0 },
            erring_agents: agents.map(|(agent, tally)| (agent.as_str().into(), SavedTally::of(tally))).collect(),
            blamed: tool.callers.blamed().map(|agent| agent.as_str().into()),
            recent_micros: to_micros(&tool.latency.recent),
            usual_micros: to_micros(&tool.latency.usual),
            last_slow_call: tool.latency.last_slow_call,
            is_quick_again: tool.latency.has_recovered,
            accepts_slowness: tool.latency.accepts_slowness,
        }
    }

    fn restore(self, mode: ErrorTextMode) -> Tool {
        let mut tool = Tool { errors_in_server_run: self.errors_in_server_run, ..Tool::default() };
        tool.tally = self.tally.restore(mode);
        let agents = self.erring_agents.into_iter();
        tool.erring_agents = agents.map(|(agent, tally)| (agent.into(), tally.restore(mode))).collect();
        if let Some((agent, failed_at)) = self.blamed.zip(tool.tally.last_error_at()) {
            tool.callers = Callers::blaming(agent.into(), failed_at);
        }
        tool.latency.recent = restore_times(self.recent_micros, RECENT_CALLS);
        tool.latency.usual = restore_times(self.usual_micros, MAX_USUAL_CALLS);
        tool.latency.last_slow_call = self.last_slow_call;
        tool.latency.has_recovered = self.is_quick_again;
        tool.latency.accepts_slowness = self.accepts_slowness;
        tool
    }
}
