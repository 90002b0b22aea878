//! Numbers events, keeps the newest, and passes them on to the store.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;

use super::Handle;
use super::listing::launch_digest;
use crate::policy::Policy;
use crate::snapshot::{Event, EventKind, RECENT_EVENTS};
use crate::store::Store;
use crate::sys::{shortage, task};

/// Lists come in bursts, after a handshake or a change.
const CATALOG_BATCH: Duration = Duration::from_millis(200);

/// An observer hears of each event under the supervisor's lock, so it must not block.
pub type Observer = Box<dyn Fn(&Arc<Event>) + Send>;

pub struct Journal {
    store: Store,
    next_seq: u64,
    pub recent: VecDeque<Arc<Event>>,
    observer: Observer,
}

impl Journal {
    pub fn new(store: Store, next_seq: u64, stored: Vec<Event>, observer: Observer) -> Self {
        Self { store, next_seq, recent: stored.into_iter().map(Arc::new).collect(), observer }
    }

    pub fn record(&mut self, event: Event) {
        let event = Arc::new(Event { seq: self.next_seq, at: Utc::now(), ..event });
        (self.observer)(&event);
        self.append(event);
    }

    /// Takes over the previous binary's newest events, of which the last few may not have reached the store.
    pub fn inherit(&mut self, events: Vec<Arc<Event>>) {
        let stored_up_to = self.next_seq;
        events.into_iter().filter(|event| event.seq >= stored_up_to).for_each(|event| self.append(event));
    }

    fn append(&mut self, event: Arc<Event>) {
        self.next_seq = event.seq + 1;
        self.store.record(event.clone());
        self.recent.push_back(event);
        self.recent.drain(..self.recent.len().saturating_sub(RECENT_EVENTS));
    }

    pub fn store_holds(&self, policy: &Policy) {
        self.store.set_holds(policy.holds());
        self.store.set_agent_holds(policy.agent_holds());
    }
}

impl Handle {
    pub(super) async fn keep_storing_catalogs(self) {
        loop {
            self.catalogs().changed().await;
            tokio::time::sleep(CATALOG_BATCH).await;
            self.store_catalogs();
        }
    }

    fn store_catalogs(&self) {
        let config = self.config();
        let rolled_back = self.0.state.lock().rolled_back_digests();
        let digest = |server: &str| rolled_back.get(server).copied().or_else(|| launch_digest(&config, server));
        for (key, catalog) in self.catalogs().take_changes(digest) {
            match catalog {
                Some(bytes) => self.0.store.put_catalog(key, bytes),
                None => self.0.store.forget_catalog(key),
            }
        }
    }

    pub(super) fn record_own_warnings(&self) {
        let warnings = [
            self.0.store.take_warnings(),
            self.0.processes.take_warnings(),
            shortage::take_warnings(),
            task::take_warnings(),
        ];
        for warning in warnings.into_iter().flatten() {
            self.record(Event::new(EventKind::Warning, warning));
        }
    }

    pub fn mend_store(&self) {
        self.0.store.mend();
    }

    /// Returns once all that has happened is on disk, or says why it is not.
    pub async fn make_durable(&self) -> Result<(), String> {
        self.looks_finished().await;
        self.store_catalogs();
        self.checkpoint();
        self.0.store.flush().await
    }
}
