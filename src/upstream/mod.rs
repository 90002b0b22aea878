//! A link to one server, over any transport and in either era.
//!
//! Every transport feeds one table of calls (`calls`) through one router (`inbound`). A link reports faults and
//! never restarts anything: that is the supervisor's decision.

mod bridge;
mod calls;
mod channel;
mod credentials;
mod error;
mod handshake;
mod inbound;
mod link;
pub mod oauth;
mod outbox;
mod probe;
mod remote;
mod replies;
mod stdio;
#[cfg(test)]
mod tests;

use std::os::fd::OwnedFd;
use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;
use url::Url;

pub use credentials::Credentials;
pub use error::{Fault, LinkError};
pub use link::{Link, SavedLink};
pub use oauth::oauth_file;
pub use remote::SavedSession;
pub use replies::Replies;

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
    /// What we declare to a legacy server.
    pub capabilities: serde_json::Value,
    /// From before an upgrade, to go on with in place of a handshake.
    pub session: Option<SavedSession>,
}

/// Called in order of arrival, perhaps before `Link::open` returns, and only ever from the link's own tasks.
pub type Sink = Arc<dyn Fn(LinkEvent) + Send + Sync>;

#[derive(Debug)]
pub enum LinkEvent {
    /// A notification, or a request of the server's, that belongs to no call.
    Message(Message),
    /// Output that is not JSON-RPC.
    Noise(Bytes),
    Violation(String),
    /// The server had forgotten our session, and a new one is open.
    Renewed,
    CredentialChanged,
    /// The link ended by itself, and its calls have failed. Not sent after `Link::close`.
    Closed(LinkError),
}

pub struct Request<'a> {
    /// From `Link::next_id`. The payload already has it as its id, and as its progress token if it has one.
    pub id: u64,
    pub payload: Payload,
    pub method: &'a str,
    /// `Mcp-Name` and `Mcp-Param-*`. The link adds the version, session, method and credentials.
    pub headers: HeaderMap,
}
