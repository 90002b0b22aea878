//! The saved form of one instance's recent calls.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::restore_map;
use crate::model::{Moment, Reason};
use crate::stats::histogram::Histogram;
use crate::stats::instance::{Incident, Instance, Tally, Tool};

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedInstance {
    /// Each tally is under the number of its five-second step since the clock's zero.
    steps: Vec<(u64, SavedTally)>,
    errors_in_a_row: u32,
    tools: BTreeMap<String, SavedTool>,
    other_tools: SavedTool,
    #[serde(rename = "spell")]
    incident: Option<SavedIncident>,
}

impl From<&Instance> for SavedInstance {
    fn from(instance: &Instance) -> Self {
        Self {
            steps: instance.steps.iter().map(|(step, tally)| (*step, tally.into())).collect(),
            errors_in_a_row: instance.errors_in_a_row,
            tools: instance.tools.iter().map(|(name, tool)| (name.as_str().into(), tool.into())).collect(),
            other_tools: (&instance.other_tools).into(),
            incident: instance.incident.as_ref().map(Into::into),
        }
    }
}

impl From<SavedInstance> for Instance {
    fn from(saved: SavedInstance) -> Self {
        Self {
            steps: saved.steps.into_iter().map(|(step, tally)| (step, tally.into())).collect(),
            errors_in_a_row: saved.errors_in_a_row,
            tools: restore_map(saved.tools),
            other_tools: saved.other_tools.into(),
            incident: saved.incident.map(Into::into),
        }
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

impl From<&Tally> for SavedTally {
    fn from(tally: &Tally) -> Self {
        let latencies = SavedHistogram { buckets: tally.latencies.buckets.clone(), longest: tally.latencies.longest };
        Self { latencies, errors: tally.errors }
    }
}

impl From<SavedTally> for Tally {
    fn from(saved: SavedTally) -> Self {
        let latencies = Histogram { buckets: saved.latencies.buckets, longest: saved.latencies.longest };
        Self { latencies, errors: saved.errors }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedTool {
    tally: SavedTally,
    last_failure: Option<String>,
}

impl From<&Tool> for SavedTool {
    fn from(tool: &Tool) -> Self {
        Self { tally: (&tool.tally).into(), last_failure: tool.last_failure.map(|reason| reason.as_str().into()) }
    }
}

impl From<SavedTool> for Tool {
    fn from(saved: SavedTool) -> Self {
        Self { tally: saved.tally.into(), last_failure: saved.last_failure.as_deref().and_then(Reason::from_word) }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedIncident {
    since: Moment,
    latest: Moment,
    answered_since: bool,
    calls: u64,
    agents: BTreeMap<String, u64>,
}

impl From<&Incident> for SavedIncident {
    fn from(incident: &Incident) -> Self {
        Self {
            since: incident.since,
            latest: incident.latest,
            answered_since: incident.answered_since,
            calls: incident.calls,
            agents: incident.agents.iter().map(|(name, calls)| (name.as_str().into(), *calls)).collect(),
        }
    }
}

impl From<SavedIncident> for Incident {
    fn from(saved: SavedIncident) -> Self {
        Self {
            since: saved.since,
            latest: saved.latest,
            answered_since: saved.answered_since,
            calls: saved.calls,
            agents: restore_map(saved.agents),
        }
    }
}
