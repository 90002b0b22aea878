//! Keeps counts since the supervisor started, for metrics. Their keys are servers' names and our own enums, so they are
//! few.

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;

use super::update;
use crate::model::{CallRecord, Outcome, Reason, ServerName};
use crate::snapshot::{Event, EventKind, EvictionReason};

/// The upper bounds of the duration histogram's buckets, in seconds.
pub const DURATION_BOUNDS: [f64; 14] =
    [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0];

/// Metrics count these kinds of event for each server.
pub const COUNTED_EVENTS: &[EventKind] = &[
    EventKind::Started,
    EventKind::Exited,
    EventKind::StartFailed,
    EventKind::Reconnected,
    EventKind::KeepaliveMissed,
    EventKind::BreakerOpened,
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Totals {
    pub servers: HashMap<ServerName, ServerTotals>,
    /// This counts the calls that we could not complete.
    pub incomplete: BTreeMap<Reason, u64>,
    pub evictions: BTreeMap<EvictionReason, u64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServerTotals {
    pub calls: BTreeMap<Outcome, u64>,
    /// This counts the timed calls in each bucket of [`DURATION_BOUNDS`], and then those past the last. It is not
    /// cumulative.
    pub durations: [u64; DURATION_BOUNDS.len() + 1],
    pub time_spent: Duration,
    /// This is the CPU time of all its process trees.
    pub cpu: Duration,
    pub events: BTreeMap<EventKind, u64>,
}

impl Totals {
    pub(super) fn record(&mut self, call: &CallRecord, server: Option<&ServerName>) {
        if let Some(server) = server {
            update(&mut self.servers, server, |server| server.record(call));
        }
        if let Some(reason) = call.end.reason {
            *self.incomplete.entry(reason).or_default() += 1;
        }
    }

    pub(super) fn note(&mut self, event: &Event) {
        if COUNTED_EVENTS.contains(&event.kind)
            && let Some(server) = &event.server
        {
            update(&mut self.servers, server, |server| *server.events.entry(event.kind).or_default() += 1);
        }
        let reason = EvictionReason::ALL.iter().find(|reason| event.reason.as_deref() == Some(reason.as_str()));
        if event.kind == EventKind::Evicted
            && let Some(reason) = reason
        {
            *self.evictions.entry(*reason).or_default() += 1;
        }
    }
}

impl ServerTotals {
    fn record(&mut self, call: &CallRecord) {
        let outcome = call.end.outcome;
        *self.calls.entry(outcome).or_default() += 1;
        if outcome.is_timed() {
            let seconds = call.took.as_secs_f64();
            self.durations[DURATION_BOUNDS.partition_point(|bound| *bound < seconds)] += 1;
            self.time_spent = self.time_spent.saturating_add(call.took);
        }
    }
}
