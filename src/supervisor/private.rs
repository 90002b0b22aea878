//! The supervisor's part in running a private server as its agent's client would have run it.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::Handle;
use super::runner::Runner;
use crate::model::InstanceKey;
use crate::upstream::Link;

/// A start waits this long for an agent to give the roots that its server asked for.
const ROOTS_WAIT: Duration = Duration::from_secs(1);
const ROOTS_POLL: Duration = Duration::from_millis(5);
/// A server checks its new roots on the disk before it uses them, and nothing tells us when it is done.
const ROOTS_SETTLING: Duration = Duration::from_millis(50);

impl Handle {
    pub fn is_running_or_starting(&self, key: &InstanceKey) -> bool {
        let state = self.0.state.lock();
        state.policy.id(key).is_some_and(|id| state.policy.is_running_or_starting(id))
    }

    /// Restarts a private instance, unless it has served a call.
    pub fn restart_unused(&self, key: &InstanceKey, why: &str) {
        self.with(|state, now| state.policy.restart_unused(now, key, why));
    }
}

impl Runner {
    /// Keeps the calls that wait for a start from overtaking the roots, without which the server may deny them.
    pub async fn await_roots(&self, link: &Link) {
        let awaits_roots = || self.handle.0.listener.get().is_some_and(|listener| listener.awaits_roots(link));
        if self.with_resources(|resources| std::mem::take(&mut resources.asked_for_roots)) != Some(true) {
            return;
        }
        let answered = async {
            while awaits_roots() {
                sleep(ROOTS_POLL).await;
            }
            sleep(ROOTS_SETTLING).await;
        };
        if timeout(ROOTS_WAIT, answered).await.is_err() {
            log::debug!("{}: it is ready without the roots that it asked for", self.key);
        }
    }
}
