//! The bound on connections, kept by account so that none can lock another out.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::access::Credentials;

pub const MAX_PER_ACCOUNT: usize = 128;
/// Beyond this many in all, only the owner and root are let in.
pub const MAX_CONNECTIONS: usize = 512;

#[derive(Default)]
pub struct Seats(Mutex<Occupants>);

#[derive(Default)]
struct Occupants {
    by_arrival: BTreeMap<u64, Occupant>,
    arrivals: u64,
}

struct Occupant {
    uid: u32,
    /// Until it has said hello, it can be sent away to make room.
    silent: Option<CancellationToken>,
}

/// Freed on drop.
pub struct Seat {
    seats: Arc<Seats>,
    number: u64,
    pub displaced: CancellationToken,
}

impl Seats {
    pub fn take(self: &Arc<Self>, peer: Credentials) -> Option<Seat> {
        let mut occupants = self.0.lock();
        let Occupants { by_arrival, arrivals } = &mut *occupants;
        let own = || by_arrival.iter().filter(|(_, occupant)| occupant.uid == peer.uid);
        if own().count() >= MAX_PER_ACCOUNT || (by_arrival.len() >= MAX_CONNECTIONS && !peer.is_owner()) {
            let (&oldest, _) = own().find(|(_, occupant)| occupant.silent.is_some())?;
            by_arrival.remove(&oldest)?.silent?.cancel();
        }
        *arrivals += 1;
        let displaced = CancellationToken::new();
        by_arrival.insert(*arrivals, Occupant { uid: peer.uid, silent: Some(displaced.clone()) });
        Some(Seat { seats: self.clone(), number: *arrivals, displaced })
    }
}

impl Seat {
    pub fn keep(&self) {
        if let Some(occupant) = self.seats.0.lock().by_arrival.get_mut(&self.number) {
            occupant.silent = None;
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.seats.0.lock().by_arrival.remove(&self.number);
    }
}
