//! What one process tree uses.

use std::time::Duration;

/// The two times are totals for one tree. They never fall, so the difference of two samples is what was used between
/// them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TreeSample {
    pub memory_bytes: u64,
    /// This includes the time of children that have ended.
    pub cpu: Duration,
    /// The time in which the tree was running or waiting for a CPU. It grows no faster than the clock.
    pub runnable: Duration,
}
