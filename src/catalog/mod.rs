//! Remembered handshakes and lists. They outlive the processes that gave them.
//!
//! An instance has its own. For a scoped server, what a fresh instance first said also stands under the
//! server's bare name, and serves the agents whose instances have not started yet.

mod list;
pub mod names;
mod pages;
mod stored;

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

pub use list::{Item, List, Listing, Terms};
pub use pages::{Next, Pages};
pub use stored::SavedCatalog;

use crate::model::{InstanceKey, Moment, ServerName};
use crate::wire::Handshake;
use crate::wire::era::ListKind;

type Observer = Arc<dyn Fn(&InstanceKey, ListKind, Change) + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    /// There was no list before.
    Appeared,
    Altered,
}

#[derive(Default)]
pub struct Catalogs {
    state: Mutex<State>,
    observer: Mutex<Option<Observer>>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    entries: HashMap<InstanceKey, Entry>,
    /// Servers whose stored form is out of date.
    unsaved: BTreeSet<ServerName>,
}

struct Entry {
    handshake: Arc<Handshake>,
    /// The only link whose lists are accepted.
    link: Option<u64>,
    slots: [Slot; ListKind::ALL.len()],
}

#[derive(Default)]
struct Slot {
    list: Option<Arc<List>>,
    /// A list that was asked for before this is out of date.
    outdated: Moment,
    /// The server announced a change, which agents hear of once the new list is here.
    announced: bool,
    /// No agent has had the chance to change what this instance lists.
    pristine: bool,
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Entry {
    fn new(handshake: Arc<Handshake>) -> Self {
        Self { handshake, link: None, slots: Default::default() }
    }
}

fn bare(key: &InstanceKey) -> InstanceKey {
    InstanceKey { server: key.server.clone(), scope: None }
}

impl State {
    fn slot(&mut self, key: &InstanceKey, kind: ListKind) -> Option<&mut Slot> {
        Some(&mut self.entries.get_mut(key)?.slots[kind as usize])
    }

    fn own_list(&self, key: &InstanceKey, kind: ListKind) -> Option<&Arc<List>> {
        self.entries.get(key)?.slots[kind as usize].list.as_ref()
    }

    fn list(&self, key: &InstanceKey, kind: ListKind) -> Option<&Arc<List>> {
        self.own_list(key, kind).or_else(|| self.own_list(&bare(key), kind))
    }

    /// Returns whether those who see this key's list should hear of it.
    fn replace(&mut self, key: &InstanceKey, list: &Arc<List>) -> bool {
        let old = self.list(key, list.kind);
        let differs = old.map_or(!list.items().is_empty(), |old| !old.has_same_items(list));
        if key.scope.is_none() && (differs || old.is_none_or(|old| old.terms.private != list.terms.private)) {
            self.unsaved.insert(key.server.clone());
        }
        let Some(slot) = self.slot(key, list.kind) else { return false };
        slot.list = Some(list.clone());
        let answers_announcement = list.terms.fetched >= slot.outdated && std::mem::take(&mut slot.announced);
        differs || answers_announcement
    }
}

impl Catalogs {
    /// Sets who hears of each changed list.
    pub fn observe(&self, observer: impl Fn(&InstanceKey, ListKind, Change) + Send + Sync + 'static) {
        *self.observer.lock() = Some(Arc::new(observer));
    }

    pub fn handshake(&self, key: &InstanceKey) -> Option<Arc<Handshake>> {
        let state = self.state.lock();
        state.entries.get(key).or_else(|| state.entries.get(&bare(key))).map(|entry| entry.handshake.clone())
    }

    pub fn list(&self, key: &InstanceKey, kind: ListKind) -> Option<Arc<List>> {
        self.state.lock().list(key, kind).cloned()
    }

    pub fn has_own_list(&self, key: &InstanceKey, kind: ListKind) -> bool {
        self.state.lock().own_list(key, kind).is_some()
    }

    pub fn tool_names(&self, key: &InstanceKey) -> Vec<String> {
        let tools = self.list(key, ListKind::Tools);
        tools.iter().flat_map(|list| list.items()).map(|tool| tool.key.to_string()).collect()
    }

    /// Remembers a link's handshake. If it is a new one, the lists from before it are served only until they are fetched again.
    pub fn meet(&self, key: &InstanceKey, link: u64, handshake: Arc<Handshake>, now: Moment) {
        let mut state = self.state.lock();
        let known = state.entries.get(key);
        if known.is_some_and(|entry| entry.link == Some(link) && Arc::ptr_eq(&entry.handshake, &handshake)) {
            return;
        }
        for key in [bare(key), key.clone()] {
            state.entries.entry(key).or_insert_with(|| Entry::new(handshake.clone())).handshake = handshake.clone();
        }
        if let Some(entry) = state.entries.get_mut(key) {
            entry.link = Some(link);
            entry.slots.iter_mut().for_each(|slot| (slot.outdated, slot.pristine) = (now, true));
        }
        state.unsaved.insert(key.server.clone());
        self.changed.notify_one();
    }

    /// Notes that a list has changed on its server.
    pub fn outdate(&self, key: &InstanceKey, kind: ListKind, announced: bool, now: Moment) {
        if let Some(slot) = self.state.lock().slot(key, kind) {
            (slot.outdated, slot.pristine) = (now, false);
            slot.announced |= announced;
        }
    }

    /// Whether someone who asked at this moment should have the list fetched first.
    pub fn is_stale(&self, key: &InstanceKey, kind: ListKind, asked: Moment) -> bool {
        let mut state = self.state.lock();
        let Some(Slot { list: Some(list), outdated, .. }) = state.slot(key, kind) else { return true };
        list.terms.fetched < *outdated || list.terms.ttl.is_some_and(|ttl| list.terms.fetched + ttl < asked)
    }

    /// Whoever fetches a list holds this, so that all who want it meanwhile share one fetch.
    pub fn turn(&self, key: &InstanceKey, kind: ListKind) -> Arc<tokio::sync::Mutex<()>> {
        self.state.lock().slot(key, kind).map(|slot| slot.turn.clone()).unwrap_or_default()
    }

    /// Returns whether the list is news.
    pub fn put(&self, key: &InstanceKey, link: u64, list: List) -> bool {
        let (kind, list) = (list.kind, Arc::new(list));
        let mut state = self.state.lock();
        let Some(entry) = state.entries.get_mut(key).filter(|entry| entry.link == Some(link)) else { return false };
        let is_pristine = std::mem::take(&mut entry.slots[kind as usize].pristine);
        // Resources are an instance's own data, such as the files of its workspace.
        let is_typical = is_pristine && !list.terms.private && (kind != ListKind::Resources || list.items().is_empty());
        let change = if state.list(key, kind).is_some() { Change::Altered } else { Change::Appeared };
        let keys = [Some(key.clone()), (key.scope.is_some() && is_typical).then(|| bare(key))];
        let changed: Vec<_> = keys.into_iter().flatten().filter(|key| state.replace(key, &list)).collect();
        if !state.unsaved.is_empty() {
            self.changed.notify_one();
        }
        drop(state);
        changed.iter().for_each(|key| self.announce(key, kind, change));
        !changed.is_empty()
    }

    /// Drops what only the old credential might see, and what is being fetched with it.
    pub fn forget_private(&self, key: &InstanceKey, now: Moment) {
        for kind in ListKind::ALL {
            let forgotten = self.state.lock().slot(key, kind).and_then(|slot| {
                slot.outdated = now;
                slot.list.take_if(|list| list.terms.private)
            });
            if forgotten.is_some_and(|list| !list.items().is_empty()) {
                self.announce(key, kind, Change::Altered);
            }
        }
    }

    pub fn forget_server(&self, server: &str) {
        let mut state = self.state.lock();
        state.entries.retain(|key, _| key.server.as_str() != server);
        state.unsaved.insert(server.into());
        self.changed.notify_one();
    }

    /// A shared instance's catalog is its server's, and stays.
    pub fn forget_instance(&self, key: &InstanceKey) {
        if key.scope.is_some() {
            self.state.lock().entries.remove(key);
        }
    }

    /// Waits until there may be something for `take_changes`.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    fn announce(&self, key: &InstanceKey, kind: ListKind, change: Change) {
        let observer = self.observer.lock().clone();
        if let Some(observer) = observer {
            observer(key, kind, change);
        }
    }
}
