//! Descriptors set aside, so that a newcomer is still answered when the process has run out.

use std::fs::File;

use parking_lot::Mutex;

pub struct Reserve {
    size: usize,
    spares: Mutex<Vec<File>>,
}

impl Reserve {
    pub fn new(size: usize) -> Self {
        let reserve = Self { size, spares: Mutex::default() };
        reserve.refill();
        reserve
    }

    /// Takes as many as are missing, or as can be had.
    pub fn refill(&self) {
        let mut spares = self.spares.lock();
        let missing = self.size - spares.len();
        spares.extend((0..missing).map_while(|_| File::open("/dev/null").ok()));
    }

    /// Frees the spares just while `work` runs, so that no other task of the runtime can take them.
    pub fn lend<T>(&self, work: impl FnOnce() -> T) -> T {
        self.spares.lock().clear();
        let outcome = work();
        self.refill();
        outcome
    }

    pub fn in_use(&self) -> bool {
        self.spares.lock().len() < self.size
    }
}
