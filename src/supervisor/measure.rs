//! Samples the memory and CPU of process trees, off the path of calls.

use std::time::Duration;

use foldhash::HashMap;
use tokio::time::{Instant, sleep, timeout_at};

use super::Handle;
use super::state::State;
use crate::model::{Moment, TreeSample};
use crate::policy::Life;
use crate::sys::blocking;

const INTERVAL: Duration = Duration::from_secs(1);
/// A fleet so large that a round is slow is measured less often, but no less often than this.
const LONGEST_INTERVAL: Duration = Duration::from_secs(5);
/// New servers ask for a round at once, but get none sooner than this after the last.
const SHORTEST_GAP: Duration = Duration::from_millis(50);
/// Symptoms need five samples in a health `window`. One more allows for a round that is late.
const SAMPLES_IN_A_WINDOW: u32 = 6;

impl Handle {
    pub(super) async fn keep_measuring(self) {
        loop {
            let began = Instant::now();
            self.measure().await;
            self.record_own_warnings();
            let cost = began.elapsed();
            let interval = (cost * 100).clamp(INTERVAL, LONGEST_INTERVAL).min(self.interval_for_symptoms());
            sleep((cost * 4).min(interval / 2).min(INTERVAL).max(SHORTEST_GAP)).await;
            let _ = timeout_at(began + interval, self.0.measure_soon.notified()).await;
        }
    }

    fn interval_for_symptoms(&self) -> Duration {
        let config = self.config();
        let owned = config.servers.values().filter(|server| server.launch.command.is_some());
        owned.map(|server| server.health.window / SAMPLES_IN_A_WINDOW).min().unwrap_or(Duration::MAX)
    }

    async fn measure(&self) {
        let lives: HashMap<_, _> = {
            let state = self.0.state.lock();
            state
                .all_resources()
                .filter_map(|resources| Some((resources.child.as_ref()?.tree.id(), resources.life.as_ref()?.0)))
                .collect()
        };
        if lives.is_empty() {
            return;
        }
        let processes = self.0.processes.clone();
        let samples = blocking::run(move || processes.measure()).await;
        let samples: Vec<_> = samples.into_iter().filter_map(|(id, sample)| Some((*lives.get(&id)?, sample))).collect();
        self.with(|state, now| {
            samples.iter().for_each(|(life, sample)| state.add_sample(now, *life, sample));
            state.policy.measured(now, samples.iter().map(|(life, sample)| (*life, sample.memory_bytes)));
        });
    }
}

impl State {
    /// Takes in one sample of a tree, unless that life of its instance is over.
    fn add_sample(&mut self, now: Moment, life: Life, sample: &TreeSample) {
        let Some(resources) = self.resources.get_mut(&life.instance) else { return };
        let Some((_, key)) = resources.life.as_ref().filter(|(current, _)| *current == life) else { return };
        let growth = resources.recent_cpu.add(now, sample.cpu);
        self.stats.add_cpu(&key.server, growth);
        let key = key.clone();
        self.tell_health_of_sample(now, life.instance, &key, sample);
    }
}
