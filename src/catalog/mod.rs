//! Remembered handshakes and lists. They outlive the processes that gave them.
//!
//! Each instance has a catalog of its own. What a new instance of a scoped server first lists is also kept under the
//! server's name alone, and serves the agents whose instances have not started yet.

mod changes;
mod list;
pub mod names;
mod pages;
mod saved;
mod stored;

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

pub use changes::Changes;
pub use list::{Item, List, ListMetadata, Listing};
pub use pages::{Next, Pages};
pub use saved::SavedCatalog;

use crate::model::{InstanceKey, Moment, ServerName, Text, secrets};
use crate::wire::Handshake;
use crate::wire::era::ListKind;
use crate::wire::object::text_at;

const MAX_VERSION_CHARS: usize = 64;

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
    /// The stored catalogs of these servers are out of date.
    unsaved: BTreeSet<ServerName>,
    /// These servers fell silent or failed when they were asked for a list that they had not declared.
    upset_by_guesses: BTreeSet<ServerName>,
}

struct Entry {
    handshake: Arc<Handshake>,
    /// This is read from the handshake once, since every snapshot shows it.
    server_version: Option<Text>,
    /// In the entry of a scoped server, these are digests of the sets of tools that its instances have begun with.
    variants: Vec<u64>,
    /// Lists are accepted only from this link.
    link: Option<u64>,
    slots: [ListSlot; ListKind::ALL.len()],
}

#[derive(Default)]
struct ListSlot {
    list: Option<Arc<List>>,
    /// A list that was requested before this moment is out of date.
    outdated_at: Moment,
    /// The server announced a change, which agents hear of once the new list is here.
    announced: bool,
    /// No agent has had the chance to change what this instance lists.
    is_initial: bool,
    fetch_lock: Arc<tokio::sync::Mutex<()>>,
}

impl Entry {
    fn new(handshake: Arc<Handshake>) -> Self {
        Self {
            server_version: version_in(&handshake),
            handshake,
            variants: Vec::new(),
            link: None,
            slots: Default::default(),
        }
    }
}

fn version_in(handshake: &Handshake) -> Option<Text> {
    let version = Text::new(text_at(handshake.server_info()?, &["version"])?);
    let version: String = version.trim().chars().take(MAX_VERSION_CHARS).collect();
    (!version.is_empty()).then(|| version.into())
}

/// Gives the key under which a server's catalog stands for all its instances.
fn server_key(key: &InstanceKey) -> InstanceKey {
    InstanceKey::shared(key.server.clone())
}

impl State {
    fn slot(&mut self, key: &InstanceKey, kind: ListKind) -> Option<&mut ListSlot> {
        Some(&mut self.entries.get_mut(key)?.slots[kind as usize])
    }

    fn own_list(&self, key: &InstanceKey, kind: ListKind) -> Option<&Arc<List>> {
        self.entries.get(key)?.slots[kind as usize].list.as_ref()
    }

    fn list(&self, key: &InstanceKey, kind: ListKind) -> Option<&Arc<List>> {
        self.own_list(key, kind).or_else(|| self.own_list(&server_key(key), kind))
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
        let answers_announcement = list.terms.fetched >= slot.outdated_at && std::mem::take(&mut slot.announced);
        differs || answers_announcement
    }
}

impl Catalogs {
    /// Sets the function that is told of each changed list.
    pub fn observe(&self, observer: impl Fn(&InstanceKey, ListKind, Change) + Send + Sync + 'static) {
        *self.observer.lock() = Some(Arc::new(observer));
    }

    pub fn handshake(&self, key: &InstanceKey) -> Option<Arc<Handshake>> {
        let state = self.state.lock();
        state.entries.get(key).or_else(|| state.entries.get(&server_key(key))).map(|entry| entry.handshake.clone())
    }

    pub fn server_version(&self, key: &InstanceKey) -> Option<Text> {
        self.state.lock().entries.get(key)?.server_version.clone()
    }

    pub fn list(&self, key: &InstanceKey, kind: ListKind) -> Option<Arc<List>> {
        self.state.lock().list(key, kind).cloned()
    }

    pub fn has_own_list(&self, key: &InstanceKey, kind: ListKind) -> bool {
        self.state.lock().own_list(key, kind).is_some()
    }

    pub fn takes_guesses(&self, server: &ServerName) -> bool {
        !self.state.lock().upset_by_guesses.contains(server)
    }

    /// Has the server asked for no undeclared list again, until its settings change.
    pub fn stop_guessing(&self, server: &ServerName) {
        self.state.lock().upset_by_guesses.insert(server.clone());
    }

    pub fn tool_names(&self, key: &InstanceKey) -> Vec<String> {
        let tools = self.list(key, ListKind::Tools);
        tools.iter().flat_map(|list| list.items()).map(|tool| tool.key.to_string()).collect()
    }

    /// Remembers a link's handshake. If it is a new one, the lists from before it are served only until they have been
    /// fetched again.
    pub fn meet(&self, key: &InstanceKey, link: u64, handshake: Arc<Handshake>, now: Moment) {
        let mut state = self.state.lock();
        let known = state.entries.get(key);
        if known.is_some_and(|entry| entry.link == Some(link) && Arc::ptr_eq(&entry.handshake, &handshake)) {
            return;
        }
        // A secret in one instance's handshake may be its own agent's.
        let is_for_all = !secrets::found_in(&String::from_utf8_lossy(&handshake.result));
        for key in is_for_all.then(|| server_key(key)).into_iter().chain([key.clone()]) {
            let entry = state.entries.entry(key).or_insert_with(|| Entry::new(handshake.clone()));
            entry.handshake = handshake.clone();
            entry.server_version = version_in(&handshake);
        }
        if let Some(entry) = state.entries.get_mut(key) {
            entry.link = Some(link);
            for slot in &mut entry.slots {
                slot.outdated_at = now;
                slot.is_initial = true;
            }
        }
        state.unsaved.insert(key.server.clone());
        self.changed.notify_one();
    }

    /// Notes that a list has changed on its server.
    pub fn outdate(&self, key: &InstanceKey, kind: ListKind, announced: bool, now: Moment) {
        if let Some(slot) = self.state.lock().slot(key, kind) {
            log::debug!("the {kind:?} list of {key} is out of date");
            slot.outdated_at = now;
            slot.is_initial = false;
            slot.announced |= announced;
        }
    }

    /// Tells whether the list must be fetched first for someone who asked at this moment.
    pub fn is_stale(&self, key: &InstanceKey, kind: ListKind, asked: Moment) -> bool {
        let mut state = self.state.lock();
        let Some(ListSlot { list: Some(list), outdated_at, .. }) = state.slot(key, kind) else { return true };
        list.terms.fetched < *outdated_at || list.terms.ttl.is_some_and(|ttl| list.terms.fetched + ttl < asked)
    }

    /// Whoever fetches a list holds this, so that all who want it meanwhile share one fetch.
    pub fn turn(&self, key: &InstanceKey, kind: ListKind) -> Arc<tokio::sync::Mutex<()>> {
        self.state.lock().slot(key, kind).map(|slot| slot.fetch_lock.clone()).unwrap_or_default()
    }

    /// Keeps a list that was fetched over this link, and returns true if agents were told of a change.
    pub fn put(&self, key: &InstanceKey, link: u64, list: List) -> bool {
        let kind = list.kind;
        let list = Arc::new(list);
        let mut state = self.state.lock();
        let Some(entry) = state.entries.get_mut(key).filter(|entry| entry.link == Some(link)) else {
            log::debug!("ignored a {kind:?} list of {key}, since link {link} is no longer its link");
            return false;
        };
        let is_initial = std::mem::take(&mut entry.slots[kind as usize].is_initial);
        // Resources are an instance's own data, such as the files of its workspace.
        let suits_all_instances =
            is_initial && !list.terms.private && (kind != ListKind::Resources || list.items().is_empty());
        let change = if state.list(key, kind).is_some() { Change::Altered } else { Change::Appeared };
        let stands_for_server = key.scope.is_some() && suits_all_instances && !list.quotes_a_secret();
        let keys = [Some(key.clone()), stands_for_server.then(|| server_key(key))];
        let changed: Vec<_> = keys.into_iter().flatten().filter(|key| state.replace(key, &list)).collect();
        if !state.unsaved.is_empty() {
            self.changed.notify_one();
        }
        drop(state);
        changed.iter().for_each(|key| self.announce(key, kind, change));
        !changed.is_empty()
    }

    /// Drops the lists that were private to the old credential, and outdates any that are being fetched with it.
    pub fn forget_private(&self, key: &InstanceKey, now: Moment) {
        for kind in ListKind::ALL {
            let forgotten = self.state.lock().slot(key, kind).and_then(|slot| {
                slot.outdated_at = now;
                slot.list.take_if(|list| list.terms.private)
            });
            if forgotten.is_some_and(|list| !list.items().is_empty()) {
                log::debug!("dropped the private {kind:?} list of {key}, since its credential changed");
                self.announce(key, kind, Change::Altered);
            }
        }
    }

    pub fn forget_server(&self, server: &str) {
        let mut state = self.state.lock();
        state.entries.retain(|key, _| key.server.as_str() != server);
        state.upset_by_guesses.retain(|name| name.as_str() != server);
        state.unsaved.insert(server.into());
        self.changed.notify_one();
    }

    /// Forgets a scoped instance's catalog. A shared instance's catalog belongs to its server, and stays.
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
