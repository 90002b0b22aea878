//! The statistics' part of an upgrade's handover.
//!
//! These types fix the JSON, and may only gain `#[serde(default)]` fields. No statistic is worth a failed upgrade, so
//! a part that cannot be read starts again from zero, and a count under a word that we do not know is dropped.

mod instance;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::instance::{SavedInstance, SavedRecent};
use super::agents::{Agent, Agents};
use super::{Server, ServerTotals, Stats, Totals};
use crate::model::saved::or_default;
use crate::model::{Moment, Outcome, Reason};
use crate::snapshot::{EventKind, EvictionReason};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SavedStats {
    #[serde(default, deserialize_with = "or_default")]
    servers: BTreeMap<String, SavedServer>,
    #[serde(default, deserialize_with = "or_default")]
    agents: BTreeMap<String, SavedAgent>,
    #[serde(default, deserialize_with = "or_default")]
    totals: SavedTotals,
}

impl Stats {
    pub fn save(&self) -> SavedStats {
        SavedStats {
            servers: self.servers.iter().map(|(name, server)| (name.as_str().into(), server.into())).collect(),
            agents: self.agents.0.iter().map(|(name, agent)| (name.as_str().into(), agent.into())).collect(),
            totals: (&self.totals).into(),
        }
    }

    pub fn restore(saved: SavedStats) -> Self {
        Self {
            servers: restore_map(saved.servers),
            agents: Agents(restore_map(saved.agents)),
            totals: saved.totals.into(),
        }
    }
}

/// Turns a map by exact name into its live form.
fn restore_map<Name: From<String>, Saved: Into<Live>, Live, Map: FromIterator<(Name, Live)>>(
    saved: BTreeMap<String, Saved>,
) -> Map {
    saved.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedServer {
    shared: SavedInstance,
    scoped: BTreeMap<String, SavedInstance>,
}

impl From<&Server> for SavedServer {
    fn from(server: &Server) -> Self {
        Self {
            shared: (&server.shared).into(),
            scoped: server.scoped.iter().map(|(name, instance)| (name.as_str().into(), instance.into())).collect(),
        }
    }
}

impl From<SavedServer> for Server {
    fn from(saved: SavedServer) -> Self {
        Self { shared: saved.shared.into(), scoped: restore_map(saved.scoped) }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedAgent {
    calls: u64,
    errors: u64,
    refused: u64,
    last_seen: Moment,
    servers: Vec<String>,
    #[serde(default)]
    last_minute: SavedRecent,
}

impl From<&Agent> for SavedAgent {
    fn from(agent: &Agent) -> Self {
        Self {
            calls: agent.calls,
            errors: agent.errors,
            refused: agent.refused,
            last_seen: agent.last_seen,
            last_minute: (&agent.last_minute).into(),
            servers: agent.servers.iter().map(|server| server.as_str().into()).collect(),
        }
    }
}

impl From<SavedAgent> for Agent {
    fn from(saved: SavedAgent) -> Self {
        Self {
            // Each connection that survives the upgrade is counted again as it is restored.
            connections: 0,
            calls: saved.calls,
            errors: saved.errors,
            refused: saved.refused,
            last_seen: saved.last_seen,
            last_minute: saved.last_minute.into(),
            servers: saved.servers.into_iter().map(Into::into).collect(),
        }
    }
}

/// Each count is under the word that metrics use for it.
type SavedCounts = BTreeMap<String, u64>;

fn save_counts(counts: &BTreeMap<impl Display, u64>) -> SavedCounts {
    counts.iter().map(|(word, count)| (word.to_string(), *count)).collect()
}

fn restore_counts<Key: Ord>(saved: SavedCounts, from_word: fn(&str) -> Option<Key>) -> BTreeMap<Key, u64> {
    saved.into_iter().filter_map(|(word, count)| Some((from_word(&word)?, count))).collect()
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct SavedTotals {
    servers: BTreeMap<String, SavedServerTotals>,
    incomplete: SavedCounts,
    evictions: SavedCounts,
}

impl From<&Totals> for SavedTotals {
    fn from(totals: &Totals) -> Self {
        Self {
            servers: totals.servers.iter().map(|(name, server)| (name.as_str().into(), server.into())).collect(),
            incomplete: save_counts(&totals.incomplete),
            evictions: save_counts(&totals.evictions),
        }
    }
}

impl From<SavedTotals> for Totals {
    fn from(saved: SavedTotals) -> Self {
        Self {
            servers: restore_map(saved.servers),
            incomplete: restore_counts(saved.incomplete, Reason::from_word),
            evictions: restore_counts(saved.evictions, EvictionReason::from_word),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedServerTotals {
    calls: SavedCounts,
    /// The length is fixed here, so that a change to `DURATION_BOUNDS` does not compile without a conversion.
    durations: [u64; 15],
    time_spent: Duration,
    #[serde(default, skip_serializing_if = "Duration::is_zero")]
    cpu: Duration,
    events: SavedCounts,
}

impl From<&ServerTotals> for SavedServerTotals {
    fn from(totals: &ServerTotals) -> Self {
        Self {
            calls: save_counts(&totals.calls),
            durations: totals.durations,
            time_spent: totals.time_spent,
            cpu: totals.cpu,
            events: save_counts(&totals.events),
        }
    }
}

impl From<SavedServerTotals> for ServerTotals {
    fn from(saved: SavedServerTotals) -> Self {
        Self {
            calls: restore_counts(saved.calls, Outcome::from_word),
            durations: saved.durations,
            time_spent: saved.time_spent,
            cpu: saved.cpu,
            events: restore_counts(saved.events, EventKind::from_word),
        }
    }
}
