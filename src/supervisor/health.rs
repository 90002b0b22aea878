//! Feeds the health monitor, records what it finds, and stores the usual times that it has learned.

use std::time::Duration;

use super::Handle;
use super::state::State;
use crate::config::Config;
use crate::health::{CanaryResult, FinishedCall, Measurement, Monitor, Observation, SavedMonitor, UsualTimes};
use crate::model::{CallRecord, InstanceKey, Moment, ServerName, Text, ToolName, TreeSample};
use crate::policy::{InstanceId, Policy};
use crate::snapshot::{Row, Traffic};
use crate::sys::paths::StateDir;
use crate::sys::{blocking, disk};

/// Usual times are stored at a stop, and this often in case there is no clean one.
const STORE_INTERVAL: Duration = Duration::from_secs(600);

fn is_ready(policy: &Policy, key: &InstanceKey) -> bool {
    policy.id(key).is_some_and(|id| policy.is_ready(id))
}

impl State {
    pub(super) fn tell_health_of_call(&mut self, call: &CallRecord) {
        if let Some(call) = FinishedCall::of(call, |key| is_ready(&self.policy, key)) {
            self.health.called(call);
        }
    }

    pub(super) fn tell_health_of_sample(
        &mut self,
        now: Moment,
        id: InstanceId,
        key: &InstanceKey,
        sample: &TreeSample,
    ) {
        if let Some(activity) = self.policy.activity(now, id) {
            let TreeSample { memory_bytes, runnable, .. } = *sample;
            self.health.sampled(now, key, Measurement { memory_bytes, runnable, activity });
        }
    }

    pub(super) fn canary_finished(&mut self, now: Moment, key: &InstanceKey, result: CanaryResult) {
        self.health.canary_finished(now, key, result);
    }

    /// The ends of the symptoms are recorded at once, so that they are on disk when the operator is answered.
    pub(super) fn reset_health(&mut self, now: Moment, server: &ServerName, tool: Option<&ToolName>, by: &Text) {
        self.health.reset(now, server, tool, by);
        self.apply_actions();
        self.judge_health(now, &self.policy.rows());
    }

    /// The policy and the statistics must have been restored already.
    pub(super) fn restore_health(&mut self, now: Moment, saved: SavedMonitor, config: &Config) {
        let is_from_first_release = saved.is_missing();
        self.health = Monitor::restore(saved, now, config);
        if !is_from_first_release {
            return;
        }
        for (_, row) in self.policy.rows() {
            let in_a_row = self.stats.traffic(&row.key, now).errors_in_a_row;
            if in_a_row >= Traffic::AT_RISK_ERRORS {
                self.health.inherit_errors(now, &row.key, in_a_row);
            }
        }
    }

    /// This runs for each snapshot, so that a symptom and its event appear together. A shutdown is neither a symptom
    /// nor a recovery.
    pub(super) fn judge_health(&mut self, now: Moment, rows: &[(InstanceId, Row)]) {
        if self.policy.is_shutting_down() {
            return;
        }
        let observations = rows.iter().map(|(id, row)| Observation { row, wait: self.policy.queue_wait(*id) });
        for event in self.health.judge(now, &self.policy.fleet(), observations) {
            self.record(event);
        }
    }
}

/// A file that cannot be read costs nothing but the times, which are learned again.
pub(super) fn load_usual_times(state_dir: &StateDir) -> UsualTimes {
    let text = std::fs::read_to_string(state_dir.usual_times()).unwrap_or_default();
    serde_json::from_str(&text).unwrap_or_default()
}

impl Handle {
    pub(super) async fn keep_storing_usual_times(self) {
        loop {
            tokio::time::sleep(STORE_INTERVAL).await;
            self.store_usual_times().await;
        }
    }

    pub(super) async fn store_usual_times(&self) {
        let times = self.0.state.lock().health.usual_times();
        let path = self.0.state_dir.usual_times();
        let store = move || -> anyhow::Result<()> {
            let text = serde_json::to_string(&times)?;
            // An idle supervisor must not keep writing what the file already holds.
            let is_stored = std::fs::read_to_string(&path).map_or(times.is_empty(), |stored| stored == text);
            if is_stored { Ok(()) } else { disk::replace(&path, &text, disk::PRIVATE) }
        };
        if let Err(error) = blocking::run(store).await {
            log::debug!("the usual times of tools are not stored: {error:#}");
        }
    }
}
