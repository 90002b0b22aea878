//! Builds snapshots: a few times a second while things change, and never for each call.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::Utc;
use tokio::time::{sleep, timeout};

use super::Handle;
use super::state::State;
use crate::clock;
use crate::snapshot::{Moment, Row, Snapshot};

const SHORTEST_GAP: Duration = Duration::from_millis(100);
/// Rates age and logs grow with no change to the state.
const LONGEST_GAP: Duration = Duration::from_secs(1);
const LOG_TAIL_LINES: usize = 3;

impl Handle {
    pub(super) async fn keep_publishing(self) {
        loop {
            let _ = timeout(LONGEST_GAP, self.0.changed.notified()).await;
            let began = Instant::now();
            self.publish();
            // However large the fleet, this takes about a hundredth of our time.
            sleep((began.elapsed() * 100).clamp(SHORTEST_GAP, LONGEST_GAP)).await;
        }
    }

    /// For a reader that looks once, and must see all that happened before it came.
    pub fn publish_if_changed(&self) {
        let is_behind = self.0.state.lock().unpublished;
        if is_behind {
            self.publish();
        }
    }

    pub fn publish(&self) {
        let mut state = self.0.state.lock();
        state.unpublished = false;
        let now = clock::now();
        let servers = rows(&state, now, &self.0.snapshots.borrow().servers);
        let snapshot = Snapshot {
            now,
            wall: Utc::now(),
            supervisor: self.0.identity.clone(),
            fleet: state.policy.fleet(),
            servers,
            events: state.journal.recent.clone().into(),
            attachment: Default::default(),
        };
        drop(state);
        self.0.snapshots.send_replace(snapshot);
    }
}

fn rows(state: &State, now: Moment, previous: &[Arc<Row>]) -> Vec<Arc<Row>> {
    let mut previous = previous.iter().peekable();
    let complete = |(id, mut row): (_, Row)| {
        row.traffic = state.stats.traffic(&row.key, now);
        row.impact = state.stats.impact(&row.key, now);
        row.log_tail = state.runners.get(&id).map(|runner| runner.log.tail(0, LOG_TAIL_LINES)).unwrap_or_default();
        while previous.next_if(|old| old.key < row.key).is_some() {}
        match previous.peek() {
            Some(&old) if **old == row => old.clone(),
            _ => Arc::new(row),
        }
    };
    state.policy.rows().into_iter().map(complete).collect()
}
