//! Looks at a hung server's processes, before a cancellation or a restart destroys the evidence.

use super::Handle;
use super::state::State;
use crate::diagnosis::{self, Hang};
use crate::model::{InstanceKey, Moment};
use crate::policy::{HangReport, InstanceId};
use crate::process::Tree;
use crate::upstream::Link;

/// A look that has begun. Its instance's cancellations, stop and some events wait until it is carried out.
pub struct PendingLook {
    key: InstanceKey,
    tree: Tree,
    link: Option<Link>,
    hang: Hang,
}

impl State {
    /// This runs before the policy's next action, so that the call cannot be cancelled on the server first.
    pub fn begin_look(&mut self, now: Moment, id: InstanceId, key: InstanceKey, report: &HangReport) {
        let Some(resources) = self.resources.get(&id) else { return };
        let Some(child) = &resources.child else { return };
        let Some(since) = self.diagnoses.note_hang(now, &key, report) else {
            return log::debug!("{key}: it was looked at too recently to be looked at again");
        };
        if let Some(link) = &resources.link
            && let Some(done) = self.diagnoses.look(&key)
        {
            link.delay_cancellations(done);
        }
        let hang = Hang { since, last_reply: report.last_heard, has_other_calls: report.has_other_calls };
        self.pending_looks.push(PendingLook { key, tree: child.tree.clone(), link: resources.link.clone(), hang });
    }
}

impl Handle {
    pub(super) fn start_looks(&self) {
        let looks = std::mem::take(&mut self.0.state.lock().pending_looks);
        for look in looks {
            tokio::spawn(self.clone().look(look));
        }
    }

    async fn look(self, look: PendingLook) {
        let PendingLook { key, tree, link, mut hang } = look;
        let samples = diagnosis::look(&tree).await;
        // Calls went on while the samples were taken.
        hang.last_reply = hang.last_reply.max(link.and_then(|link| link.last_reply()).unwrap_or_default());
        hang.has_other_calls |= self.0.state.lock().diagnoses.has_recovered(&key);
        let diagnosis = match samples {
            Ok(samples) => diagnosis::diagnose(hang, &samples),
            Err(error) => diagnosis::unreadable(&error),
        };
        log::debug!("{key}: the diagnosis is {}: {}", diagnosis.kind, diagnosis.message);
        self.with(|state, _| {
            for event in state.diagnoses.finish(&key, Some(diagnosis)) {
                state.journal.record(event);
            }
        });
    }

    /// Returns when the looks that are now under way have ended, and their events are recorded.
    pub(super) async fn looks_finished(&self) {
        let looks = self.0.state.lock().diagnoses.looks();
        for done in looks {
            done.cancelled().await;
        }
    }
}
