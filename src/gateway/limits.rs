//! The bounds on what agents can make the gateway hold. The others are `max_message` and `wire::BUDGET`.

use std::time::Duration;

use rustix::process::{Resource, getrlimit};

/// At this many connections, the longest silent one is closed to make room. If none is silent, the new one is refused.
pub const CONNECTIONS: usize = 10_000;
pub const SESSIONS: usize = 10_000;
/// This many calls may be in flight on one `connect`, in one session, or in one batch.
pub const CALLS: usize = 1024;
/// This bounds a request's line and headers.
pub const HEADER_BYTES: usize = 64 << 10;
/// The hello of a `connect` carries its environment, in base64.
pub const HELLO_BYTES: usize = 2 * crate::model::MAX_ENVIRONMENT_BYTES;
/// With more than this unsent to an agent, its notifications are dropped and its requests are not read.
pub const BACKLOG_BYTES: usize = 4 << 20;
/// A `connect` that has this much unread, beyond one `max_message`, is closed.
pub const UNREAD_BYTES: usize = 64 << 20;
/// While the budget for messages is short, a `connect` with more than `max_message` unread is closed once it has read
/// nothing for this long. One with less has `SILENCE_TIMEOUT`.
pub const HOARDING_TIMEOUT: Duration = Duration::from_secs(2);
/// A call's stream keeps this much of what it has already sent, for an agent that resumes it.
pub const REPLAY_BYTES: usize = 256 << 10;
/// All ended calls together keep this much for resuming. Beyond it, a stream can be resumed only while its call runs.
pub const RETAINED_REPLAY_BYTES: usize = 32 << 20;
/// A stream can be resumed for this long after its call has ended.
pub const REPLAY_RETENTION: Duration = Duration::from_secs(30);

/// We wait this long for a first request or hello, for more of a body, and for an HTTP client to read more of its
/// reply.
pub const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
pub const IDLE_CONNECTION_TIMEOUT: Duration = Duration::from_secs(10 * 60);
pub const IDLE_SESSION_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);
/// At the limit of sessions, one that has been idle this long may be ended to make room.
pub const MIN_IDLE_TO_EVICT: Duration = Duration::from_secs(60);

pub fn descriptors() -> usize {
    getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

/// Connections may use a third of the descriptors. An upgrade copies each of theirs, and the last third is left for
/// servers and operators.
pub fn connections() -> usize {
    CONNECTIONS.min(descriptors() / 3)
}
