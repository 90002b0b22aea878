//! One budget for all the messages in memory.
//!
//! A message is charged as it arrives, and its charge lives as long as any piece of its bytes. So no queue on its way
//! needs to know of the budget.
//!
//! The budget has eight parts, each of `max_message`. Large messages share five. Two are reserves, each for one reply
//! that found those full, and the last is left for small messages. A request never waits, and is refused if it does not
//! fit. A reply may wait, but one with a reserve can always be finished, so calls never wait for each other in a circle.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use bytes::Bytes;

const PARTS: usize = 8;
const SHARED_PARTS: usize = 5;
const RESERVES: usize = 2;
/// What is kept only in case someone wants it may fill the budget this far.
const SPARE_PARTS: usize = 3;
/// A low `max_message` must not limit how many ordinary calls are in flight.
const MIN_PART_BYTES: usize = 1 << 20;

/// A message of up to this size is not counted, and so always passes. It costs no more than the connection it came on.
pub const UNCOUNTED_BYTES: usize = 8 << 10;
/// A message is large when it is over this size.
pub const LARGE_BYTES: usize = 64 << 10;

/// This has no limit until the gateway sets one.
pub static BUDGET: Budget = Budget::unlimited();

#[derive(Debug)]
pub struct Budget {
    part: AtomicUsize,
    used: AtomicUsize,
    reserves_taken: AtomicUsize,
    /// This counts the large messages that have been passed on and freed.
    freed: AtomicU64,
    refusals: AtomicUsize,
}

/// Holds one message's share of a budget, and gives it back on drop.
#[derive(Debug)]
pub struct Charge {
    budget: &'static Budget,
    bytes: usize,
    has_reserve: bool,
}

struct Charged {
    bytes: Bytes,
    charge: Charge,
}

impl Budget {
    const fn unlimited() -> Self {
        Self {
            part: AtomicUsize::new(usize::MAX),
            used: AtomicUsize::new(0),
            reserves_taken: AtomicUsize::new(0),
            freed: AtomicU64::new(0),
            refusals: AtomicUsize::new(0),
        }
    }

    pub fn set_max_message(&self, bytes: usize) {
        self.part.store(bytes.max(MIN_PART_BYTES), Relaxed);
    }

    pub fn total(&self) -> usize {
        self.part.load(Relaxed).saturating_mul(PARTS)
    }

    /// Tells whether a request of the largest size would be refused now.
    pub fn is_short(&self) -> bool {
        !self.is_within(SHARED_PARTS - 1, 0)
    }

    /// Tells whether a message that could be done without, and that is already counted, may be kept.
    pub fn can_spare(&self, bytes: usize) -> bool {
        bytes <= UNCOUNTED_BYTES || self.is_within(SPARE_PARTS, 0)
    }

    /// Tells whether a reply of our own, which is already counted, may be kept. It may unless others fill every part.
    pub fn can_keep(&self, bytes: usize) -> bool {
        bytes <= UNCOUNTED_BYTES || self.used.load(Relaxed).saturating_sub(bytes) <= self.total()
    }

    /// While this number changes, room is being made.
    pub fn freed_messages(&self) -> u64 {
        self.freed.load(Relaxed)
    }

    pub fn note_refusal(&self) {
        self.refusals.fetch_add(1, Relaxed);
    }

    /// Gives the number of messages that found no room since this was last asked.
    pub fn take_refusals(&self) -> usize {
        self.refusals.swap(0, Relaxed)
    }

    /// Counts a message of this size, whether or not it fits.
    pub fn charge(&'static self, bytes: usize) -> Charge {
        let mut charge = Charge { budget: self, bytes: 0, has_reserve: false };
        charge.grow_to(bytes);
        charge
    }

    /// Counts bytes that we have made ourselves, whether or not they fit.
    pub fn count(&'static self, bytes: impl Into<Bytes>) -> Bytes {
        let bytes = bytes.into();
        self.charge(bytes.len()).attach(bytes)
    }

    fn is_within(&self, parts: usize, more: usize) -> bool {
        self.used.load(Relaxed).saturating_add(more) <= self.part.load(Relaxed).saturating_mul(parts)
    }

    fn take_reserve(&self) -> bool {
        self.reserves_taken.fetch_update(Relaxed, Relaxed, |taken| (taken < RESERVES).then_some(taken + 1)).is_ok()
    }
}

impl Charge {
    pub fn grow_to(&mut self, bytes: usize) {
        if bytes > UNCOUNTED_BYTES.max(self.bytes) {
            self.budget.used.fetch_add(bytes - self.bytes, Relaxed);
            self.bytes = bytes;
        }
    }

    /// Tells whether a request may grow to this size.
    pub fn fits_request(&self, bytes: usize) -> bool {
        let parts = if bytes > LARGE_BYTES { SHARED_PARTS } else { PARTS };
        bytes <= UNCOUNTED_BYTES || self.budget.is_within(parts, bytes.saturating_sub(self.bytes))
    }

    /// Tells whether more of a reply may be read, and takes a reserve if that is needed.
    pub fn admits_more_reply(&mut self) -> bool {
        if self.bytes < LARGE_BYTES || self.has_reserve || self.budget.is_within(SHARED_PARTS, 0) {
            return true;
        }
        self.has_reserve = self.budget.take_reserve();
        self.has_reserve
    }

    /// Moves the charge out, and leaves an empty one.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, self.budget.charge(0))
    }

    /// The charge is given back when the last piece of the result is dropped.
    pub fn attach(self, bytes: Bytes) -> Bytes {
        if self.bytes == 0 { bytes } else { Bytes::from_owner(Charged { bytes, charge: self }) }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.budget.used.fetch_sub(self.bytes, Relaxed);
            self.budget.reserves_taken.fetch_sub(self.has_reserve.into(), Relaxed);
        }
    }
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Charged {
    fn drop(&mut self) {
        if self.charge.bytes >= LARGE_BYTES {
            self.charge.budget.freed.fetch_add(1, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PART: usize = MIN_PART_BYTES;

    fn budget() -> &'static Budget {
        let budget = Box::leak(Box::new(Budget::unlimited()));
        budget.set_max_message(PART);
        budget
    }

    #[test]
    fn a_message_is_counted_until_its_last_piece_is_gone() {
        let budget = budget();
        let piece = budget.count(vec![0; PART]).slice(..1);
        assert_eq!((budget.used.load(Relaxed), budget.freed_messages()), (PART, 0));
        drop(piece);
        assert_eq!((budget.used.load(Relaxed), budget.freed_messages()), (0, 1));
    }

    #[test]
    fn large_requests_are_refused_first_and_the_smallest_never() {
        let budget = budget();
        let fits = |bytes| budget.charge(0).fits_request(bytes);
        let _large = budget.charge(SHARED_PARTS * PART - LARGE_BYTES - 1);
        assert_eq!([LARGE_BYTES + 1, LARGE_BYTES + 2].map(fits), [true, false]);
        let _rest = budget.charge((PARTS - SHARED_PARTS) * PART + 1);
        assert_eq!([LARGE_BYTES, LARGE_BYTES + 1].map(fits), [true, false]);
        let _last = budget.charge(LARGE_BYTES);
        assert_eq!([UNCOUNTED_BYTES, UNCOUNTED_BYTES + 1].map(fits), [true, false]);
        let own_replies = [(); 2].map(|()| (budget.charge(PART), budget.can_keep(PART)));
        assert_eq!(own_replies.map(|(_, is_kept)| is_kept), [true, false]);
    }

    #[test]
    fn replies_that_arrive_side_by_side_all_finish_within_the_budget() {
        for seed in 0..50 {
            let (budget, mut rng) = (budget(), fastrand::Rng::with_seed(seed));
            let _requests = budget.charge(rng.usize(..=SHARED_PARTS * PART));
            let mut arriving: Vec<_> = (0..12).map(|_| budget.charge(0)).collect();
            while !arriving.is_empty() {
                rng.shuffle(&mut arriving);
                let next = arriving.iter_mut().position(Charge::admits_more_reply).expect("every reply waits");
                let bytes = arriving[next].bytes + LARGE_BYTES;
                arriving[next].grow_to(bytes);
                assert!(budget.is_within(PARTS, 0), "seed {seed}");
                arriving.retain(|reply| reply.bytes < PART);
            }
        }
    }
}
