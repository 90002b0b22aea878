//! What is kept of the past, on its way to the disk.

use std::collections::BTreeMap;
use std::time::Duration;

use chrono::{DateTime, Utc};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::Sample;
use crate::model::saved::SavedCause;
use crate::model::{AgentName, InstanceKey, KeptErrorText, Outcome, Reason, Text, ToolName, named_enum};
use crate::snapshot::Snapshot;

/// A time on the wall clock, in milliseconds since 1970.
pub type Millis = i64;

/// While the disk cannot be written, no more than these wait in memory.
pub const MAX_UNSAVED_CALLS: usize = 20_000;
const MAX_UNSAVED_FRAMES: usize = 600;
const MAX_UNSAVED_OTHERS: usize = 5_000;
/// When calls must give way, this many of each agent's latest failures stay whole.
const FAILURES_SPARED: usize = 200;

pub fn millis(span: Duration) -> Millis {
    Millis::try_from(span.as_millis()).unwrap_or(Millis::MAX)
}

pub fn wall_time(at: Millis) -> DateTime<Utc> {
    DateTime::from_timestamp_millis(at).unwrap_or_default()
}

/// A negative length is taken as none.
pub fn duration(length: Millis) -> Duration {
    Duration::from_millis(u64::try_from(length).unwrap_or(0))
}

/// A stretch in which a supervisor ran and the wall clock did not jump. All other time is unknown.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    /// A later run has a higher id, whatever the clock said.
    pub id: i64,
    pub from: Millis,
    /// This moves on with each write.
    pub to: Millis,
}

named_enum! {
    /// How a server stands, as uptime counts it. The variants are ordered from best to worst.
    Standing {
        Healthy = "healthy",
        AtRisk = "at_risk",
        Blocked = "blocked",
        Held = "held",
    }
}

/// A stretch of one run in which a server had one standing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spell {
    pub id: i64,
    pub run: i64,
    pub server: String,
    pub standing: Standing,
    pub from: Millis,
    /// If this is `None`, the spell lasts as long as its run.
    pub to: Option<Millis>,
    pub trouble: Option<Trouble>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trouble {
    pub incident: i64,
    /// This keeps the id that an operator may have seen before two incidents turned out to be one.
    pub opened_as: i64,
    /// This is the instance that was worst off, as it is shown.
    pub instance: Option<String>,
    pub planned: bool,
    /// This is when the first error that led to it came.
    pub lead: Millis,
    pub cause: SavedCause,
}

/// A line that a server wrote around the start of a spell.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StderrLine {
    pub spell: i64,
    pub at: Millis,
    pub text: String,
}

#[derive(Clone, Debug)]
pub struct Frame {
    pub run: i64,
    pub at: Millis,
    /// This is false if only figures were sampled.
    pub is_change: bool,
    /// It has no events, and a row that is not recorded anew keeps the `Arc` of the frame before.
    pub snapshot: Snapshot,
}

/// All that is known even of a call that is only counted.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CallKey {
    pub instance: Option<InstanceKey>,
    pub agent: AgentName,
    pub method: Text,
    pub tool: Option<ToolName>,
    pub outcome: Outcome,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub at: Millis,
    pub key: CallKey,
    pub kept: Kept,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kept {
    Whole(CallDetail),
    /// This stands for so many calls of a flood.
    Counted(u32),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CallDetail {
    pub id: u64,
    pub reason: Option<Reason>,
    pub delivered: bool,
    pub code: Option<i64>,
    pub waited: Duration,
    pub took: Duration,
    pub sentence: Option<Text>,
    pub error: Option<KeptErrorText>,
    pub trace_id: Option<[u8; 16]>,
}

#[derive(Debug, Default)]
pub struct Records {
    /// A run or a spell replaces its earlier self.
    pub runs: BTreeMap<i64, Run>,
    pub spells: BTreeMap<i64, Spell>,
    /// Each pair is an incident and the earlier one that it has turned out to be a part of.
    pub merges: Vec<(i64, i64)>,
    pub stderr: Vec<StderrLine>,
    pub frames: Vec<Frame>,
    pub samples: Vec<Sample>,
    pub calls: Vec<Call>,
    /// The calls of a flood are counted by the second in which they ended. The value has the time of the first.
    pub counted: HashMap<(i64, CallKey), (Millis, u32)>,
    pub lost_calls: u64,
}

impl Records {
    /// Nothing is handed to the store without the run that it belongs to.
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    pub fn count(&mut self, period: Millis, at: Millis, key: CallKey, calls: u32) {
        let (first, count) = self.counted.entry((at - at.rem_euclid(period), key)).or_insert((at, 0));
        *first = at.min(*first);
        *count = count.saturating_add(calls);
    }

    pub fn absorb(&mut self, newer: Self) {
        self.runs.extend(newer.runs);
        self.spells.extend(newer.spells);
        self.merges.extend(newer.merges);
        self.stderr.extend(newer.stderr);
        self.frames.extend(newer.frames);
        self.samples.extend(newer.samples);
        self.calls.extend(newer.calls);
        newer.counted.into_iter().for_each(|((_, key), (at, calls))| self.count(1000, at, key, calls));
        self.lost_calls += newer.lost_calls;
        self.shed();
    }

    /// Keeps what waits within its bounds. The oldest gives way.
    fn shed(&mut self) {
        keep_newest(&mut self.frames, MAX_UNSAVED_FRAMES);
        keep_newest(&mut self.samples, MAX_UNSAVED_FRAMES);
        keep_newest(&mut self.merges, MAX_UNSAVED_OTHERS);
        keep_newest(&mut self.stderr, MAX_UNSAVED_OTHERS);
        while self.spells.len() > MAX_UNSAVED_OTHERS {
            self.spells.pop_first();
        }
        while self.runs.len() > MAX_UNSAVED_OTHERS {
            self.runs.pop_first();
        }
        if self.calls.len() > MAX_UNSAVED_CALLS {
            self.count_old_calls();
        }
        if self.counted.len() > MAX_UNSAVED_CALLS {
            self.coarsen_counts();
        }
    }

    /// Turns calls into counts, so that totals stay exact. Each agent keeps its latest failures.
    fn count_old_calls(&mut self) {
        let mut failures = HashMap::<AgentName, usize>::default();
        for call in std::mem::take(&mut self.calls).into_iter().rev() {
            let spared = failures.entry(call.key.agent.clone()).or_default();
            if call.key.outcome != Outcome::Ok && *spared < FAILURES_SPARED && self.calls.len() < MAX_UNSAVED_CALLS / 2
            {
                *spared += 1;
                self.calls.push(call);
            } else {
                self.count(1000, call.at, call.key, 1);
            }
        }
        self.calls.reverse();
    }

    /// Counts by the hour, and if that is not enough, loses the oldest counts.
    fn coarsen_counts(&mut self) {
        let mut counts: Vec<_> = self.counted.drain().collect();
        counts.sort_by_key(|(_, (at, _))| std::cmp::Reverse(*at));
        for ((_, key), (at, calls)) in counts {
            if self.counted.len() < MAX_UNSAVED_CALLS / 2 {
                self.count(3_600_000, at, key, calls);
            } else {
                self.lost_calls += u64::from(calls);
            }
        }
    }
}

fn keep_newest<T>(items: &mut Vec<T>, limit: usize) {
    items.drain(..items.len().saturating_sub(limit));
}
