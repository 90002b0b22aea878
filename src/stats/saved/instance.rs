//! The saved form of one instance's recent calls.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::restore_map;
use crate::model::{Moment, Reason};
use crate::stats::histogram::Histogram;
use crate::stats::instance::{ImpactCounts, Instance, Tool};
use crate::stats::recent::{Recent, Step, Tally};

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedInstance {
    steps: SavedRecent,
    errors_in_a_row: u32,
    tools: BTreeMap<String, SavedTool>,
    other_tools: SavedTool,
    #[serde(rename = "spell")]
    incident: Option<SavedImpact>,
}

impl From<&Instance> for SavedInstance {
    fn from(instance: &Instance) -> Self {
        Self {
            steps: (&instance.recent).into(),
            errors_in_a_row: instance.errors_in_a_row,
            tools: instance.tools.iter().map(|(name, tool)| (name.as_str().into(), tool.into())).collect(),
            other_tools: (&instance.other_tools).into(),
            incident: instance.impact.as_ref().map(Into::into),
        }
    }
}

impl From<SavedInstance> for Instance {
    fn from(saved: SavedInstance) -> Self {
        Self {
            recent: saved.steps.into(),
            errors_in_a_row: saved.errors_in_a_row,
            tools: restore_map(saved.tools),
            other_tools: saved.other_tools.into(),
            impact: saved.incident.map(Into::into),
        }
    }
}

/// Each step of five seconds is under its number since the clock's zero.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SavedRecent(Vec<(u64, SavedStep)>);

impl From<&Recent> for SavedRecent {
    fn from(recent: &Recent) -> Self {
        Self(recent.0.iter().map(|(number, step)| (*number, step.into())).collect())
    }
}

impl From<SavedRecent> for Recent {
    fn from(saved: SavedRecent) -> Self {
        Self(saved.0.into_iter().map(|(number, step)| (number, step.into())).collect())
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedStep {
    latencies: SavedHistogram,
    errors: u64,
    /// The first release did not time waits, so its latencies stand in for these.
    #[serde(default)]
    with_wait: Option<SavedHistogram>,
    #[serde(default)]
    refused: u64,
}

impl From<&Step> for SavedStep {
    fn from(step: &Step) -> Self {
        Self {
            latencies: (&step.tally.latencies).into(),
            errors: step.tally.errors,
            with_wait: Some((&step.with_wait).into()),
            refused: step.refused,
        }
    }
}

impl From<SavedStep> for Step {
    fn from(saved: SavedStep) -> Self {
        let latencies = Histogram::from(saved.latencies);
        let with_wait = saved.with_wait.map_or_else(|| latencies.clone(), Into::into);
        Self { tally: Tally { latencies, errors: saved.errors }, with_wait, refused: saved.refused }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedTally {
    latencies: SavedHistogram,
    errors: u64,
}

/// Latencies are in microseconds.
#[derive(Debug, Serialize, Deserialize)]
struct SavedHistogram {
    buckets: Vec<(u32, u64)>,
    longest: u32,
}

impl From<&Histogram> for SavedHistogram {
    fn from(histogram: &Histogram) -> Self {
        Self { buckets: histogram.buckets.clone(), longest: histogram.longest }
    }
}

impl From<SavedHistogram> for Histogram {
    fn from(saved: SavedHistogram) -> Self {
        Self { buckets: saved.buckets, longest: saved.longest }
    }
}

/// The words of its last error are not saved, since they may never reach a file.
#[derive(Debug, Serialize, Deserialize)]
struct SavedTool {
    tally: SavedTally,
    last_failure: Option<String>,
    #[serde(default)]
    last_code: Option<i64>,
    #[serde(default)]
    last_ok: Option<Moment>,
}

impl From<&Tool> for SavedTool {
    fn from(tool: &Tool) -> Self {
        Self {
            tally: SavedTally { latencies: (&tool.tally.latencies).into(), errors: tool.tally.errors },
            last_failure: tool.last_failure.map(|reason| reason.as_str().into()),
            last_code: tool.last_code,
            last_ok: tool.last_ok,
        }
    }
}

impl From<SavedTool> for Tool {
    fn from(saved: SavedTool) -> Self {
        Self {
            tally: Tally { latencies: saved.tally.latencies.into(), errors: saved.tally.errors },
            last_failure: saved.last_failure.as_deref().and_then(Reason::from_word),
            last_code: saved.last_code,
            last_error_text: None,
            last_bad: Moment::ZERO,
            last_ok: saved.last_ok,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedImpact {
    since: Moment,
    latest: Moment,
    answered_since: bool,
    calls: u64,
    agents: BTreeMap<String, u64>,
}

impl From<&ImpactCounts> for SavedImpact {
    fn from(impact: &ImpactCounts) -> Self {
        Self {
            since: impact.since,
            latest: impact.latest,
            answered_since: impact.answered_since,
            calls: impact.calls,
            agents: impact.agents.iter().map(|(name, calls)| (name.as_str().into(), *calls)).collect(),
        }
    }
}

impl From<SavedImpact> for ImpactCounts {
    fn from(saved: SavedImpact) -> Self {
        Self {
            since: saved.since,
            latest: saved.latest,
            answered_since: saved.answered_since,
            calls: saved.calls,
            agents: restore_map(saved.agents),
        }
    }
}
