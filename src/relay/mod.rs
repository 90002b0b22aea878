//! All that MCP means between agents and servers, whatever transport carries it.
//!
//! The relay is built in layers. Each imports only those listed below it, and `tests/layers.rs` checks that.
//!
//! | Layer | Its job |
//! |---|---|
//! | `entry` | Takes messages from agents and news from the supervisor, and picks what serves each |
//! | `call` | Takes a call through admission to its server, and brings the reply back |
//! | `features` | Handshakes, lists, routing, questions, tasks and subscriptions |
//! | `state` | Agents, requests, instances, and the tables that they share |
//! | `saved` | The forms in which that state crosses an upgrade |
//!
//! # Lock order
//!
//! Each lock is private to its type, and none is held across an `await`. Code that holds a lock may take only those
//! of a later step:
//!
//! 1. A shared table: `SuspendedCalls`, `Watchers`, `Questions`, `Tasks` or `Instances`.
//! 2. An `Agent`, an `Instance` or `Targets`.
//! 3. An `InFlight` or a `Mailbox`.
//! 4. The locks of the supervisor, the catalogs and the links, which call the relay with no lock held.

mod call;
mod entry;
mod features;
mod saved;
mod state;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use http::StatusCode;

pub use self::call::continues_a_call;
use self::entry::Shared;
pub use self::entry::{Exchange, Notifications, Outgoing, Peer, PeerSaver, opens_session};
pub use self::saved::{Saved, SavedPeer};
use self::state::{Clock, Hub, no_such_server};
pub use self::state::{PeerInfo, PeerKind, refusal_reply};
use crate::supervisor::Handle;
pub use crate::wire::era::is_modern;

#[derive(Clone)]
pub struct Relay(Arc<Shared>);

/// Says why an agent is turned away before it can send anything.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Rejection {
    pub status: StatusCode,
    pub message: String,
}

impl Relay {
    pub fn new(supervisor: Handle, clock: Clock, saved: Option<Saved>) -> Self {
        let hub = Arc::new(Hub::new(supervisor, clock, saved.unwrap_or_default()));
        entry::listen_to_supervisor(&hub);
        Self(Arc::new(Shared { hub, suspended: Default::default() }))
    }

    pub fn save(&self) -> Saved {
        self.0.hub.save()
    }

    /// Takes on a new agent, unless it asks for a server that the config does not have.
    pub fn peer(&self, info: PeerInfo) -> Result<Peer, Rejection> {
        match &info.server {
            Some(server) if !self.0.hub.supervisor.config().servers.contains_key(server.as_str()) => {
                log::debug!("an agent is turned away, since no server is named {server}");
                Err(Rejection { status: StatusCode::NOT_FOUND, message: no_such_server(server) })
            }
            _ => Ok(Peer::new(&self.0, info)),
        }
    }

    /// Gives a peer for an agent that was turned away, so that its call can be counted.
    pub fn rejected_peer(&self, info: PeerInfo) -> Peer {
        Peer::new(&self.0, info)
    }

    pub fn peer_saver(&self) -> PeerSaver {
        PeerSaver::new(&self.0)
    }

    pub fn restore_peer(&self, saved: SavedPeer) -> Peer {
        Peer::restore(&self.0, saved)
    }

    /// Tells whether any server waits for an agent's answer.
    pub fn awaits_answers(&self) -> bool {
        !self.0.hub.questions.is_empty() || !self.0.suspended.is_empty()
    }

    /// Ends each subscription that holds an HTTP response open, with the reply that says it ended well.
    pub fn end_subscriptions(&self) {
        self.0.hub.watchers.end_streams();
    }
}
