//! Catalogs on disk, one for each server under its name, and in an upgrade's handover.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Catalogs, Entry, List, Listing};
use crate::model::{InstanceKey, ServerName, secrets};
use crate::wire::Handshake;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// A digest of the launch settings, without which the catalog does not hold.
    launch: u32,
    handshake: Arc<Handshake>,
    lists: Vec<Listing>,
}

/// It has what the disk does not: private lists, and scoped instances' own.
#[derive(Serialize, Deserialize)]
pub struct SavedCatalog {
    key: InstanceKey,
    handshake: Arc<Handshake>,
    lists: Vec<Listing>,
}

impl Catalogs {
    /// One that cannot be read is only a catalog not yet seen.
    pub fn load(&self, stored: Vec<(String, Vec<u8>)>, launch_of: impl Fn(&str) -> Option<u32>) {
        for (server, bytes) in stored {
            let holds = |stored: &Stored| stored.version == VERSION && Some(stored.launch) == launch_of(&server);
            if let Some(Stored { handshake, lists, .. }) = serde_json::from_slice(&bytes).ok().filter(holds) {
                self.restore(SavedCatalog { key: InstanceKey::shared(server), handshake, lists });
            }
        }
    }

    pub fn save(&self) -> Vec<SavedCatalog> {
        let save = |(key, entry): (&InstanceKey, &Entry)| SavedCatalog {
            key: key.clone(),
            handshake: entry.handshake.clone(),
            lists: entry.lists().map(List::listing).collect(),
        };
        self.state.lock().entries.iter().map(save).collect()
    }

    pub fn restore(&self, SavedCatalog { key, handshake, lists }: SavedCatalog) {
        let mut entry = Entry::new(handshake);
        for listing in lists {
            let slot = &mut entry.slots[listing.kind as usize];
            slot.list = Some(Arc::new(List::new(key.server.as_str(), listing).0));
        }
        self.state.lock().entries.insert(key, entry);
    }

    /// What to store under each key, or `None` to delete it.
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

    /// A private list is left out, since its credential may change while we are away. So is a catalog that quotes
    /// a secret, since agents must get it as it came.
    fn encode(&self, launch: u32) -> Option<Vec<u8>> {
        let lists = self.lists().filter(|list| !list.terms.private).map(List::listing).collect();
        let stored = Stored { version: VERSION, launch, handshake: self.handshake.clone(), lists };
        let text = serde_json::to_string(&stored).ok()?;
        let greeting = String::from_utf8_lossy(&self.handshake.result);
        (!secrets::found_in(&text) && !secrets::found_in(&greeting)).then(|| text.into_bytes())
    }
}
