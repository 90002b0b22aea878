//! The saved forms of an instance's circuit breakers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::Moment;
use crate::model::saved::{SavedCause, or_default};
use crate::policy::breaker::{Breaker, OpenReason, Position};
use crate::policy::breakers::Breakers;
use crate::policy::window::{Counts, Window};
use crate::snapshot::BreakerState;

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedBreakers {
    server: SavedBreaker,
    tools: BTreeMap<String, SavedBreaker>,
    /// Each entry holds the word for a breaker's state. One whose word is unknown is left out when it is restored.
    #[serde(default, deserialize_with = "or_default")]
    timeline: Vec<(Moment, String)>,
}

impl From<&Breakers> for SavedBreakers {
    fn from(breakers: &Breakers) -> Self {
        Self {
            server: (&breakers.server).into(),
            tools: breakers.tools.iter().map(|(name, breaker)| (name.as_str().into(), breaker.into())).collect(),
            timeline: breakers.timeline.iter().map(|&(at, state)| (at, state.as_str().into())).collect(),
        }
    }
}

impl From<SavedBreakers> for Breakers {
    fn from(saved: SavedBreakers) -> Self {
        let timeline = saved.timeline.into_iter().filter_map(|(at, word)| Some((at, BreakerState::from_word(&word)?)));
        Self {
            server: saved.server.into(),
            tools: saved.tools.into_iter().map(|(name, breaker)| (name.into(), breaker.into())).collect(),
            timeline: timeline.collect(),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedBreaker {
    position: SavedPosition,
    since: Moment,
    generation: u64,
    failures_in_a_row: u32,
    hung_trials: u32,
    window: Vec<(Moment, SavedCounts)>,
    cause: Option<(SavedOpenReason, SavedCause)>,
}

impl From<&Breaker> for SavedBreaker {
    fn from(breaker: &Breaker) -> Self {
        Self {
            position: breaker.position.into(),
            since: breaker.since,
            generation: breaker.generation,
            failures_in_a_row: breaker.failures_in_a_row,
            hung_trials: breaker.hung_trials,
            window: breaker.window.0.iter().map(|&(start, counts)| (start, counts.into())).collect(),
            cause: breaker.cause.as_ref().map(|(reason, cause)| ((*reason).into(), cause.into())),
        }
    }
}

impl From<SavedBreaker> for Breaker {
    fn from(saved: SavedBreaker) -> Self {
        Self {
            position: saved.position.into(),
            since: saved.since,
            generation: saved.generation,
            failures_in_a_row: saved.failures_in_a_row,
            hung_trials: saved.hung_trials,
            window: Window(saved.window.into_iter().map(|(start, counts)| (start, counts.into())).collect()),
            cause: saved.cause.map(|(reason, cause)| (reason.into(), cause.into())),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedCounts {
    calls: u64,
    failures: u64,
}

impl From<Counts> for SavedCounts {
    fn from(counts: Counts) -> Self {
        Self { calls: counts.calls, failures: counts.failures }
    }
}

impl From<SavedCounts> for Counts {
    fn from(saved: SavedCounts) -> Self {
        Self { calls: saved.calls, failures: saved.failures }
    }
}

#[derive(Debug, Serialize, Deserialize)]
enum SavedPosition {
    Closed,
    Open { until: Moment },
    HalfOpen { running: u32, passed: u32 },
}

impl From<Position> for SavedPosition {
    fn from(live: Position) -> Self {
        match live {
            Position::Closed => Self::Closed,
            Position::Open { until } => Self::Open { until },
            Position::HalfOpen { running, passed } => Self::HalfOpen { running, passed },
        }
    }
}

impl From<SavedPosition> for Position {
    fn from(saved: SavedPosition) -> Self {
        match saved {
            SavedPosition::Closed => Self::Closed,
            SavedPosition::Open { until } => Self::Open { until },
            SavedPosition::HalfOpen { running, passed } => Self::HalfOpen { running, passed },
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum SavedOpenReason {
    Unreachable,
    Crashing,
    Calls,
}

impl From<OpenReason> for SavedOpenReason {
    fn from(live: OpenReason) -> Self {
        match live {
            OpenReason::Unreachable => Self::Unreachable,
            OpenReason::Crashing => Self::Crashing,
            OpenReason::Calls => Self::Calls,
        }
    }
}

impl From<SavedOpenReason> for OpenReason {
    fn from(saved: SavedOpenReason) -> Self {
        match saved {
            SavedOpenReason::Unreachable => Self::Unreachable,
            SavedOpenReason::Crashing => Self::Crashing,
            SavedOpenReason::Calls => Self::Calls,
        }
    }
}
