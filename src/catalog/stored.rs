//! Catalogs on disk: one for each server, under its name.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Catalogs, Entry, List, Listing};
use crate::snapshot::InstanceKey;
use crate::wire::Handshake;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    handshake: Arc<Handshake>,
    lists: Vec<Listing>,
}

impl Catalogs {
    /// One that cannot be read is only a catalog not yet seen.
    pub fn load(&self, stored: Vec<(String, Vec<u8>)>) {
        for (server, bytes) in stored {
            let readable = serde_json::from_slice::<Stored>(&bytes).ok().filter(|stored| stored.version == VERSION);
            let Some(Stored { handshake, lists, .. }) = readable else { continue };
            let mut entry = Entry::new(handshake);
            for listing in lists {
                let slot = &mut entry.slots[listing.kind as usize];
                slot.list = Some(Arc::new(List::new(&server, listing).0));
            }
            self.state.lock().entries.insert(InstanceKey::shared(server), entry);
        }
    }

    /// What to store under each key, or `None` to delete it. A private list is not kept: its credential may change meanwhile.
    pub fn take_changes(&self) -> Vec<(String, Option<Vec<u8>>)> {
        let mut state = self.state.lock();
        let encode = |entry: &Entry| {
            let lists = entry.slots.iter().filter_map(|slot| slot.list.as_ref()).filter(|list| !list.terms.private);
            let lists = lists.map(|list| list.listing()).collect();
            serde_json::to_vec(&Stored { version: VERSION, handshake: entry.handshake.clone(), lists }).ok()
        };
        let servers = std::mem::take(&mut state.unsaved).into_iter();
        servers
            .map(|server| (server.to_string(), state.entries.get(&InstanceKey::shared(server)).and_then(encode)))
            .collect()
    }
}
