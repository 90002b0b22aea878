//! Feeds the sizes of process trees to the policy, off the path of calls.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use tokio::time::{sleep, timeout};

use super::Handle;

const INTERVAL: Duration = Duration::from_secs(1);
/// A fleet so large that a round is slow is measured less often, but no less often than this.
const LONGEST_INTERVAL: Duration = Duration::from_secs(5);
/// New servers ask for a round at once, but get none sooner than this after the last.
const SHORTEST_GAP: Duration = Duration::from_millis(50);

impl Handle {
    pub(super) async fn keep_measuring(self) {
        loop {
            let began = Instant::now();
            self.measure().await;
            self.record_own_warnings();
            let cost = began.elapsed();
            sleep((cost * 4).clamp(SHORTEST_GAP, INTERVAL)).await;
            let _ = timeout((cost * 100).clamp(INTERVAL, LONGEST_INTERVAL), self.0.measure_soon.notified()).await;
        }
    }

    async fn measure(&self) {
        let lives: HashMap<_, _> = {
            let state = self.0.state.lock();
            let resources = state.resources.values();
            resources
                .filter_map(|resources| Some((resources.child.as_ref()?.tree.id(), resources.life.as_ref()?.0)))
                .collect()
        };
        if lives.is_empty() {
            return;
        }
        let processes = self.0.processes.clone();
        let sizes = tokio::task::spawn_blocking(move || processes.measure()).await.unwrap_or_default();
        let sizes = sizes.into_iter().filter_map(|(tree, bytes)| Some((*lives.get(&tree)?, bytes)));
        self.with(|state, now| state.policy.measured(now, sizes));
    }
}
