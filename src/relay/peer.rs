//! The gateway's handle on one agent.

use std::path::PathBuf;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::HeaderMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::agent::{Agent, Facts};
use super::exchange::Exchange;
use super::intake::Request;
use super::mailbox::Mailbox;
use super::watchers::SavedWatcher;
use super::{Hub, dispatch};
use crate::model::{AgentName, ServerName};
use crate::wire::era::{self, BATCHING_VERSION, LATEST_LEGACY_VERSION};
use crate::wire::{Kind, Message, Payload};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PeerInfo {
    /// `None` is the whole fleet.
    pub server: Option<ServerName>,
    pub name: Option<AgentName>,
    /// As the agent gave it.
    pub workspace: Option<PathBuf>,
    /// Where its private servers run.
    pub folder: Option<PathBuf>,
    pub kind: PeerKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PeerKind {
    Connect,
    /// A legacy agent over HTTP.
    Session,
    /// Modern requests over HTTP, each of which stands alone.
    Stateless,
}

/// The agent has left when the last clone is dropped.
#[derive(Clone)]
pub struct Peer(Arc<Presence>);

struct Presence(Arc<Agent>);

impl Drop for Presence {
    fn drop(&mut self) {
        self.0.leave();
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedPeer {
    number: u64,
    info: PeerInfo,
    facts: Facts,
    watchers: Vec<SavedWatcher>,
    notifications: Vec<Payload>,
}

impl Peer {
    pub(super) fn new(hub: &Arc<Hub>, info: PeerInfo) -> Self {
        Self::numbered(hub, hub.number(), info)
    }

    fn numbered(hub: &Arc<Hub>, number: u64, info: PeerInfo) -> Self {
        Self(Arc::new(Presence(Arc::new(Agent { hub: hub.clone(), number, info, state: Mutex::default() }))))
    }

    pub(super) fn restore(hub: &Arc<Hub>, saved: SavedPeer) -> Self {
        let peer = Self::numbered(hub, saved.number, saved.info);
        let agent = peer.agent();
        if let Some(scope) = &saved.facts.scope {
            hub.owners.insert(scope, agent);
        }
        agent.state.lock().facts = saved.facts;
        agent.count_connection();
        saved.notifications.into_iter().for_each(|notification| agent.notifications().put(notification));
        saved.watchers.into_iter().for_each(|watcher| hub.watchers.restore(agent, watcher));
        peer
    }

    pub fn save(&self) -> SavedPeer {
        let agent = self.agent();
        let facts = agent.state.lock().facts.clone();
        let (watchers, notifications) = (agent.hub.watchers.save(agent), agent.notifications().waiting());
        SavedPeer { number: agent.number, info: agent.info.clone(), facts, watchers, notifications }
    }

    /// Only a request begins an exchange. `headers` are given if it came over HTTP.
    pub fn receive(&self, message: Message, headers: Option<&HeaderMap>) -> Option<Exchange> {
        let agent = self.agent();
        match message.kind() {
            Kind::Request => {
                return Some(match Request::accept(agent, message, headers) {
                    Ok(request) => Exchange::new(request.clone(), dispatch::request(request)),
                    Err(reply) => Exchange::refusing(reply),
                });
            }
            Kind::Notification => dispatch::notification(agent, &message),
            Kind::Result | Kind::Error => agent.hub.questions.answer(agent, message),
        }
        None
    }

    /// What belongs to no request. It takes over from any earlier stream, with what that had not read.
    pub fn notifications(&self) -> Notifications {
        let mut state = self.agent().state.lock();
        state.notifications = Arc::new(state.notifications.succeed());
        Notifications(state.notifications.clone())
    }

    /// The legacy version that it has agreed on, if it has.
    pub fn version(&self) -> Option<&'static str> {
        era::legacy_version(&self.agent().hello()?.version)
    }

    pub fn takes_batches(&self) -> bool {
        self.version() == Some(BATCHING_VERSION)
    }

    /// Clients of earlier revisions fail on an event that has no data.
    pub fn takes_priming_events(&self) -> bool {
        self.version() == Some(LATEST_LEGACY_VERSION)
    }

    fn agent(&self) -> &Arc<Agent> {
        &self.0.0
    }
}

pub struct Notifications(Arc<Mailbox>);

impl Notifications {
    /// Ends when the agent has left, or has opened a newer stream.
    pub fn poll_next(&mut self, context: &mut Context) -> Poll<Option<Payload>> {
        self.0.poll_next(context)
    }
}
