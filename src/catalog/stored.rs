//! Catalogs on disk: one for each server, under its name.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Catalogs, Entry, List, Listing};
use crate::snapshot::{InstanceKey, Text};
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

impl Catalogs {
    /// One that cannot be read is only a catalog not yet seen.
    pub fn load(&self, stored: Vec<(String, Vec<u8>)>, launch_of: impl Fn(&str) -> Option<u32>) {
        for (server, bytes) in stored {
            let holds = |stored: &Stored| stored.version == VERSION && Some(stored.launch) == launch_of(&server);
            let Some(Stored { handshake, lists, .. }) = serde_json::from_slice(&bytes).ok().filter(holds) else {
                continue;
            };
            let mut entry = Entry::new(handshake);
            for listing in lists {
                let slot = &mut entry.slots[listing.kind as usize];
                slot.list = Some(Arc::new(List::new(&server, listing).0));
            }
            self.state.lock().entries.insert(InstanceKey::shared(server), entry);
        }
    }

    /// What to store under each key, or `None` to delete it.
    pub fn take_changes(&self, launch_of: impl Fn(&str) -> Option<u32>) -> Vec<(String, Option<Vec<u8>>)> {
        let mut state = self.state.lock();
        let servers = std::mem::take(&mut state.unsaved);
        let encode =
            |server: &Text| state.entries.get(&InstanceKey::shared(server.clone()))?.encode(launch_of(server)?);
        servers.iter().map(|server| (server.to_string(), encode(server))).collect()
    }
}

impl Entry {
    /// A private list is left out, since its credential may change while we are away.
    fn encode(&self, launch: u32) -> Option<Vec<u8>> {
        let lists = self.slots.iter().filter_map(|slot| slot.list.as_ref()).filter(|list| !list.terms.private);
        let lists = lists.map(|list| list.listing()).collect();
        serde_json::to_vec(&Stored { version: VERSION, launch, handshake: self.handshake.clone(), lists }).ok()
    }
}
