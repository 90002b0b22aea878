//! The bound on connections, kept by account so that none can lock another out.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::access::PeerIds;

pub const MAX_PER_ACCOUNT: usize = 128;
/// Beyond this many in all, only the owner and root are let in.
pub const MAX_CONNECTIONS: usize = 512;

#[derive(Default)]
pub struct ConnectionLimit(Mutex<Connections>);

#[derive(Default)]
struct Connections {
    by_arrival: BTreeMap<u64, Entry>,
    arrivals: u64,
}

struct Entry {
    uid: u32,
    /// Until it has said hello, it can be sent away to make room.
    silent: Option<CancellationToken>,
}

/// Counts one connection towards the limit until it is dropped.
pub struct ConnectionGuard {
    limit: Arc<ConnectionLimit>,
    number: u64,
    pub displaced: CancellationToken,
}

impl ConnectionLimit {
    pub fn take(self: &Arc<Self>, peer: PeerIds) -> Option<ConnectionGuard> {
        let mut connections = self.0.lock();
        let Connections { by_arrival, arrivals } = &mut *connections;
        let own = || by_arrival.iter().filter(|(_, entry)| entry.uid == peer.uid);
        if own().count() >= MAX_PER_ACCOUNT || (by_arrival.len() >= MAX_CONNECTIONS && !peer.is_owner()) {
            let (&oldest, _) = own().find(|(_, entry)| entry.silent.is_some())?;
            by_arrival.remove(&oldest)?.silent?.cancel();
        }
        *arrivals += 1;
        let displaced = CancellationToken::new();
        by_arrival.insert(*arrivals, Entry { uid: peer.uid, silent: Some(displaced.clone()) });
        Some(ConnectionGuard { limit: self.clone(), number: *arrivals, displaced })
    }
}

impl ConnectionGuard {
    pub fn mark_working(&self) {
        if let Some(entry) = self.limit.0.lock().by_arrival.get_mut(&self.number) {
            entry.silent = None;
        }
    }
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        self.limit.0.lock().by_arrival.remove(&self.number);
    }
}
