//! What the supervisor publishes and answers: snapshots, events and commands.

mod call_story;
mod command;
mod detail;
mod diagnosis;
mod event;
mod explain;
mod history;
mod row;
pub mod saved;
mod sharing;
mod symptom;
mod tools;
mod upgrade;
mod withhold;

use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

pub use command::*;
pub use detail::*;
pub use diagnosis::*;
pub use event::*;
pub use explain::{Condition, Explanation, Health, elapsed, explain, remaining};
pub use history::*;
pub use row::*;
pub use symptom::*;
pub use tools::*;
pub use upgrade::Upgrade;

use crate::model::{InstanceKey, Moment, Text};

/// How many of the newest events a snapshot carries. Older ones are a query away.
pub const RECENT_EVENTS: usize = 200;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// When it was built, on the clock that all its moments are on.
    pub now: Moment,
    /// This is the same instant as `now`.
    pub wall: DateTime<Utc>,
    pub supervisor: Identity,
    pub fleet: Fleet,
    /// The rows are sorted by key. A scoped server with no instance has one row, with no scope. An unchanged row keeps its `Arc`.
    pub servers: Vec<Arc<Row>>,
    /// The newest events, with the oldest of them first.
    pub events: Vec<Arc<Event>>,
    #[serde(skip)]
    pub attachment: Attachment,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub host: Text,
    pub version: Text,
    pub pid: u32,
    /// This starts at 1, and goes up by one with each upgrade.
    pub generation: u64,
    pub started: Moment,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fleet {
    /// Process trees that we own, from spawn until they are gone.
    pub running: usize,
    pub max_servers: usize,
    /// The measured memory of all our process trees.
    pub memory_bytes: u64,
    pub max_memory_bytes: Option<u64>,
    /// Instances that wait for room, in order of arrival.
    pub queue: Vec<InstanceKey>,
    pub in_flight: usize,
    /// The instance that would be evicted if room were needed now.
    pub next_out: Option<InstanceKey>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upgrade: Option<Upgrade>,
}

/// The state of a reader's own connection, filled in on the reader's side.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attachment {
    pub read_only: bool,
    /// Why the link to the supervisor is down, while it is. The rest of the snapshot is then the last one seen.
    pub lost: Option<Text>,
    /// The first connection is still being made, so the link is down but has not failed.
    pub is_first_attempt: bool,
}
