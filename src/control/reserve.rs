//! Descriptors set aside, so that operators are still answered when the process has run out.

use std::os::fd::OwnedFd;

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

const SPARE_DESCRIPTORS: usize = 8;

#[derive(Default)]
pub struct Reserve(Mutex<Vec<OwnedFd>>);

impl Reserve {
    /// Takes as many as are missing, or as can be had.
    pub fn refill(&self) {
        let mut spares = self.0.lock();
        let missing = SPARE_DESCRIPTORS - spares.len();
        spares.extend((0..missing).map_while(|_| eventfd(0, EventfdFlags::CLOEXEC).ok()));
    }

    /// Frees the spares just while `work` runs, so that no other task of the runtime can take them.
    pub fn lend<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.lock().clear();
        let outcome = work();
        self.refill();
        outcome
    }

    pub fn in_use(&self) -> bool {
        self.0.lock().len() < SPARE_DESCRIPTORS
    }
}
