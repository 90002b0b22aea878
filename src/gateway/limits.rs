//! The bounds on what agents can make the gateway hold, but for `max_message`, which is a setting.

use std::time::Duration;

use rustix::process::{Resource, getrlimit};

/// At this many, the longest silent connection makes room. If none is silent, the newcomer is refused.
pub const CONNECTIONS: usize = 10_000;
pub const SESSIONS: usize = 10_000;
/// In flight on one `connect`, in one session, or in one batch.
pub const CALLS: usize = 1024;
/// Of a request's line and headers, or of a `connect`'s hello.
pub const HEADER_BYTES: usize = 64 << 10;
/// The large request bodies that are still arriving may together hold this many times `max_message`.
pub const UPLOADS: usize = 8;
/// Unsent to one agent. Past it, that agent's notifications are dropped and its requests are not read.
pub const BACKLOG_BYTES: usize = 4 << 20;
/// A `connect` that has this much unread, beyond one `max_message`, is closed.
pub const UNREAD_BYTES: usize = 64 << 20;
/// Of what a call's stream has already sent, for an agent that resumes it.
pub const REPLAY_BYTES: usize = 256 << 10;
/// Of all the ended calls whose streams can still be resumed. Past it, a stream can be resumed only while its call runs.
pub const LINGERING_BYTES: usize = 32 << 20;
pub const LINGER: Duration = Duration::from_secs(30);

/// For a first request or hello, for more of a body, and for an HTTP client to read more of its reply.
pub const SILENCE: Duration = Duration::from_secs(30);
pub const IDLE_CONNECTION: Duration = Duration::from_secs(10 * 60);
pub const IDLE_SESSION: Duration = Duration::from_secs(24 * 60 * 60);
/// At the limit, a session that has been idle this long makes room.
pub const SPARE_SESSION: Duration = Duration::from_secs(60);

pub fn descriptors() -> usize {
    getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

/// An upgrade copies each connection's descriptor, and the last third is left for servers and operators.
pub fn connections() -> usize {
    CONNECTIONS.min(descriptors() / 3)
}
