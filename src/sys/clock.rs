//! The supervisor's one clock.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::model::Moment;

/// The host's monotonic clock, which keeps counting across an `exec`.
pub fn now() -> Moment {
    Moment::ZERO + Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()
}
