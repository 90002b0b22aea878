//! Saves and restores catalogs, for the state database and for an upgrade.

use std::sync::Arc;

use super::saved::{SavedCatalog, SavedList, StoredCatalog, VERSION};
use super::{Catalogs, Entry, List, Listing};
use crate::model::{InstanceKey, ServerName, secrets};

impl Catalogs {
    /// Loads the stored catalogs. One that cannot be used is skipped, and is fetched again when its server starts.
    pub fn load(&self, stored: Vec<(String, Vec<u8>)>, launch_of: impl Fn(&str) -> Option<u32>) {
        for (server, bytes) in stored {
            match serde_json::from_slice::<StoredCatalog>(&bytes) {
                Ok(stored) if stored.version == VERSION && Some(stored.launch) == launch_of(&server) => {
                    let key = (&InstanceKey::shared(server)).into();
                    self.restore(SavedCatalog { key, handshake: stored.handshake, lists: stored.lists });
                }
                Ok(_) => log::debug!("the stored catalog of {server} is for other settings or another release"),
                Err(_) => log::debug!("the stored catalog of {server} cannot be read"),
            }
        }
    }

    pub fn save(&self) -> Vec<SavedCatalog> {
        let save = |(key, entry): (&InstanceKey, &Entry)| SavedCatalog {
            key: key.into(),
            handshake: entry.handshake.as_ref().into(),
            lists: entry.lists().map(SavedList::from).collect(),
        };
        self.state.lock().entries.iter().map(save).collect()
    }

    pub fn restore(&self, SavedCatalog { key, handshake, lists }: SavedCatalog) {
        let key = InstanceKey::from(key);
        let mut entry = Entry::new(Arc::new(handshake.into()));
        for listing in lists.into_iter().map(Listing::from) {
            let slot = &mut entry.slots[listing.kind as usize];
            slot.list = Some(Arc::new(List::new(key.server.as_str(), listing).0));
        }
        self.state.lock().entries.insert(key, entry);
    }

    /// Gives what to store under each server's name, or `None` where the stored catalog should be deleted.
    pub fn take_changes(&self, launch_of: impl Fn(&str) -> Option<u32>) -> Vec<(String, Option<Vec<u8>>)> {
        let mut state = self.state.lock();
        let servers = std::mem::take(&mut state.unsaved);
        let encode = |server: &ServerName| {
            state.entries.get(&InstanceKey::shared(server.clone()))?.encode(launch_of(server.as_str())?)
        };
        servers.iter().map(|server| (server.as_str().to_owned(), encode(server))).collect()
    }
}

impl Entry {
    fn lists(&self) -> impl Iterator<Item = &List> {
        self.slots.iter().filter_map(|slot| slot.list.as_deref())
    }

    /// A private list is left out, since its credential may change before the next start. A catalog that quotes a
    /// secret is not stored at all, since agents must get it unredacted.
    fn encode(&self, launch: u32) -> Option<Vec<u8>> {
        let lists = self.lists().filter(|list| !list.terms.private).map(SavedList::from).collect();
        let stored = StoredCatalog { version: VERSION, launch, handshake: self.handshake.as_ref().into(), lists };
        let text = serde_json::to_string(&stored).ok()?;
        let handshake = String::from_utf8_lossy(&self.handshake.result);
        (!secrets::found_in(&text) && !secrets::found_in(&handshake)).then(|| text.into_bytes())
    }
}
