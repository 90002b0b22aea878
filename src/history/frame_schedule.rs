//! Decides when a frame is recorded, and which rows it takes anew.

use std::sync::Arc;

use super::{Frame, Millis, Run};
use crate::model::ToolName;
use crate::snapshot::{BreakerView, Health, Row, Snapshot, Symptom};

/// While calls come, the figures of a server in trouble are sampled this often.
const TROUBLE_INTERVAL: Millis = 5000;
/// A busy fleet is sampled this often, but only when it has had so many calls for each row that the cost is small.
const BUSY_INTERVAL: Millis = 10_000;
const CALLS_FOR_A_ROW: usize = 10;

#[derive(Debug, Default)]
pub struct FrameSchedule {
    /// These are the rows as a reader of the history would now see them.
    rows: Vec<Arc<Row>>,
    last_event: Option<u64>,
    all_sampled_at: Millis,
    calls_since_all_sampled: usize,
    trouble_sampled_at: Millis,
    has_had_call: bool,
}

impl FrameSchedule {
    pub fn called(&mut self) {
        self.calls_since_all_sampled += 1;
        self.has_had_call = true;
    }

    /// The run's `to` is the present.
    pub fn observe(&mut self, snapshot: &Snapshot, run: Run, must_sample: bool) -> Option<Frame> {
        let now = run.to;
        let is_busy = self.calls_since_all_sampled > CALLS_FOR_A_ROW * snapshot.servers.len();
        let samples_all = must_sample || (is_busy && now - self.all_sampled_at >= BUSY_INTERVAL);
        let samples_trouble = self.has_had_call && now - self.trouble_sampled_at >= TROUBLE_INTERVAL;
        let seen = snapshot.events.partition_point(|event| Some(event.seq) <= self.last_event);
        let news = snapshot.events.get(seen..).unwrap_or_default();

        let mut is_change = !news.is_empty() || self.rows.len() != snapshot.servers.len();
        let mut takes_any = samples_all;
        let choose = |row: &Arc<Row>| {
            let old = self.rows.binary_search_by(|old| old.key.cmp(&row.key)).ok().map(|index| &self.rows[index]);
            match old {
                Some(old) if Arc::ptr_eq(old, row) => return old.clone(),
                Some(old) if has_same_state(old, row) => {
                    // A field that is not compared below is still recorded at once if an event tells of its change.
                    let is_named =
                        news.iter().any(|event| event.server.as_ref().is_none_or(|it| *it == row.key.server));
                    if !(samples_all || is_named || (samples_trouble && row.health() != Health::Healthy)) {
                        return old.clone();
                    }
                }
                _ => is_change = true,
            }
            takes_any = true;
            row.clone()
        };
        let rows: Vec<_> = snapshot.servers.iter().map(choose).collect();

        self.last_event = snapshot.events.last().map(|event| event.seq);
        if samples_all {
            self.all_sampled_at = now;
            self.calls_since_all_sampled = 0;
        }
        if samples_trouble {
            self.trouble_sampled_at = now;
            self.has_had_call = false;
        }
        if !is_change && !takes_any {
            return None;
        }
        self.rows = rows.clone();
        let snapshot = Snapshot { servers: rows, events: Vec::new(), ..snapshot.clone() };
        Some(Frame { run: run.id, at: now, is_change, snapshot })
    }
}

/// Compares what is kept exactly. Every other field of a row, including any that is added, is sampled.
fn has_same_state(old: &Row, new: &Row) -> bool {
    let same_breaker = |old: &BreakerView, new: &BreakerView| {
        (old.state, old.since, old.until, &old.cause, &old.hold)
            == (new.state, new.since, new.until, &new.cause, &new.hold)
    };
    let same_tool = |(old, new): (&(ToolName, BreakerView), &(ToolName, BreakerView))| {
        old.0 == new.0 && same_breaker(&old.1, &new.1)
    };
    let same_symptom =
        |(old, new): (&Symptom, &Symptom)| (old.kind, &old.tool, old.since) == (new.kind, &new.tool, new.since);
    (old.state, old.since, old.pid, old.condition()) == (new.state, new.since, new.pid, new.condition())
        && (old.failed_starts, old.keepalive.misses) == (new.failed_starts, new.keepalive.misses)
        && (&old.cause, &old.last_error, &old.shared_cause) == (&new.cause, &new.last_error, &new.shared_cause)
        && same_breaker(&old.breaker, &new.breaker)
        && old.tool_breakers.len() == new.tool_breakers.len()
        && old.tool_breakers.iter().zip(&new.tool_breakers).all(same_tool)
        && old.symptoms.len() == new.symptoms.len()
        && old.symptoms.iter().zip(&new.symptoms).all(same_symptom)
}
