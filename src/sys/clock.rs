//! The supervisor's one clock.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::model::Moment;

/// The host's monotonic clock, which keeps counting across an `exec`.
pub fn now() -> Moment {
    #[cfg(test)]
    if let Some((moment, instant)) = TOKIO_ORIGIN.get() {
        return moment + instant.elapsed();
    }
    Moment::ZERO + Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()
}

#[cfg(test)]
thread_local! {
    /// Both clocks were read together when this thread began to follow tokio's.
    static TOKIO_ORIGIN: std::cell::Cell<Option<(Moment, tokio::time::Instant)>> = const { std::cell::Cell::new(None) };
}

/// Makes this thread's clock move with tokio's, so that a test can pause and advance both as one.
#[cfg(test)]
pub fn follow_tokio() {
    TOKIO_ORIGIN.set(Some((now(), tokio::time::Instant::now())));
}

/// Gives the time since the host booted, which also counts while it is suspended. Processes' starts are on this clock.
pub fn since_boot() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}
