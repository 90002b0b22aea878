//! Builds snapshots: a few times a second while things change, and never for each call.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::Utc;
use tokio::time::{sleep, timeout};

use super::Handle;
use super::state::State;
use crate::catalog::Catalogs;
use crate::model::Moment;
use crate::policy::InstanceId;
use crate::snapshot::{Fleet, Row, Snapshot, Upgrade};
use crate::sys::clock;

const SHORTEST_GAP: Duration = Duration::from_millis(100);
/// Rates age and logs grow with no change to the state.
const LONGEST_GAP: Duration = Duration::from_secs(1);
const LOG_TAIL_LINES: usize = 3;

impl Handle {
    pub(super) async fn keep_publishing(self) {
        loop {
            let deadline = self.0.state.lock().health.next_deadline();
            let longest_gap = deadline.map_or(LONGEST_GAP, |at| LONGEST_GAP.min(at - clock::now()));
            let _ = timeout(longest_gap, self.0.changed.notified()).await;
            let began = Instant::now();
            self.publish();
            // However large the fleet, this takes about a hundredth of our time.
            sleep((began.elapsed() * 100).clamp(SHORTEST_GAP, LONGEST_GAP)).await;
        }
    }

    pub fn show_upgrade(&self, upgrade: Option<Upgrade>) {
        let has_changed = self.0.state.lock().upgrade != upgrade;
        if has_changed {
            self.with(|state, _| state.upgrade = upgrade);
        }
    }

    /// A reader that looks only once needs this, to see all that happened before it came.
    pub fn publish_if_changed(&self) {
        let is_behind = self.0.state.lock().unpublished;
        if is_behind {
            self.publish();
        }
    }

    pub fn publish(&self) {
        let mut state = self.0.state.lock();
        state.unpublished = false;
        state.forget_unneeded_files();
        let now = clock::now();
        let policy_rows = state.policy.rows();
        state.judge_health(now, &policy_rows);
        let servers = rows(&state, self.catalogs(), now, policy_rows, &self.0.snapshots.borrow().servers);
        let snapshot = Snapshot {
            now,
            wall: Utc::now(),
            supervisor: self.0.identity.clone(),
            fleet: fleet(&state),
            servers,
            events: state.journal.recent.clone().into(),
            attachment: Default::default(),
        };
        self.record_snapshot(&mut state, &snapshot);
        drop(state);
        self.0.snapshots.send_replace(snapshot);
    }
}

/// Snapshots hold keys as they are shown, so that a reader sorts and compares them as we do.
fn fleet(state: &State) -> Fleet {
    let mut fleet = Fleet { upgrade: state.upgrade.clone(), ..state.policy.fleet() };
    fleet.queue.iter_mut().chain(&mut fleet.next_out).for_each(|key| *key = key.as_shown());
    fleet
}

fn rows(
    state: &State,
    catalogs: &Catalogs,
    now: Moment,
    policy_rows: Vec<(InstanceId, Row)>,
    previous: &[Arc<Row>],
) -> Vec<Arc<Row>> {
    let complete = |(id, mut row): (_, Row)| {
        row.traffic = state.stats.traffic(&row.key, now);
        row.server_version = catalogs.server_version(&row.key);
        row.impact = state.stats.impact(&row.key, now);
        row.log_tail =
            state.resources.get(&id).map(|resources| resources.log.tail(0, LOG_TAIL_LINES)).unwrap_or_default();
        if row.pid.is_some() {
            row.cpu_percent = state.resources.get(&id).and_then(|resources| resources.recent_cpu.percent());
        }
        row.diagnosis = state.diagnoses.shown(&row.key);
        state.show_packages(id, &mut row);
        state.health.complete(&mut row);
        row.key = row.key.as_shown();
        match previous.binary_search_by(|old| old.key.cmp(&row.key)).map(|index| &previous[index]) {
            Ok(old) if **old == row => old.clone(),
            _ => Arc::new(row),
        }
    };
    let mut rows: Vec<_> = policy_rows.into_iter().map(complete).collect();
    rows.sort_by(|one, other| one.key.cmp(&other.key));
    rows
}
