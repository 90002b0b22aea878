//! A link to one server, over any transport and in either era.
//!
//! Every transport feeds one table of calls (`calls`) through one router (`inbound`). A link reports faults and
//! never restarts anything: that is the supervisor's decision.

mod calls;
mod channel;
mod credentials;
mod doubts;
mod error;
mod handshake;
mod inbound;
mod link;
mod mixed_output;
pub mod oauth;
mod outbox;
mod probe;
mod remote;
mod replies;
mod rmcp_transport;
mod room;
mod saved;
mod stdio;
#[cfg(test)]
mod tests;

use std::os::fd::OwnedFd;
use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;
use url::Url;

pub use credentials::Credentials;
pub use error::{LinkError, LinkErrorKind};
pub use link::Link;
pub use oauth::oauth_file;
pub use replies::Replies;
pub use saved::{SavedLink, SavedSession};

use crate::config::{Protocol, Transport};
use crate::wire::{Message, Payload};

pub enum Target {
    Stdio { stdin: OwnedFd, stdout: OwnedFd },
    Remote { url: Url, credentials: Credentials },
}

#[derive(Clone, Debug)]
pub struct Options {
    pub transport: Transport,
    pub protocol: Protocol,
    pub max_message: usize,
    /// We declare these capabilities to a legacy server.
    pub capabilities: serde_json::Value,
    /// A session from before an upgrade is continued in place of a handshake.
    pub session: Option<SavedSession>,
}

/// A sink is called in order of arrival, and only from the link's own tasks. That may be before `Link::open` returns.
pub type Sink = Arc<dyn Fn(LinkEvent) + Send + Sync>;

#[derive(Debug)]
pub enum LinkEvent {
    /// The server sent a notification or a request that belongs to no call.
    Message(Message),
    /// The server wrote something that is not JSON-RPC.
    Noise(Bytes),
    /// The server broke the protocol in the way that this describes.
    Violation(String),
    /// The server had forgotten our session, and a new one is open.
    Renewed,
    CredentialChanged,
    /// The link ended by itself, and its calls have failed. This is never sent after `Link::close`.
    Closed(LinkError),
}

pub struct Request<'a> {
    /// The id comes from `Link::next_id`. The payload already has it as its id, and as its progress token if it has
    /// one.
    pub id: u64,
    pub payload: Payload,
    pub method: &'a str,
    /// These are `Mcp-Name` and `Mcp-Param-*`. The link adds the version, session, method and credentials.
    pub headers: HeaderMap,
}
