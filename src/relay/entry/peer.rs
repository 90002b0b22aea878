//! The gateway's handle on one agent.

use std::sync::Arc;
use std::task::{Context, Poll};

use foldhash::HashMap;
use http::HeaderMap;

use super::dispatch::{self, Shared};
use super::exchange::Exchange;
use super::intake;
use crate::model::{CallEnd, ErrorText, ErrorTextMode, ServerName};
use crate::relay::features::subscriptions;
use crate::relay::saved::{SavedPeer, SavedWatcher};
use crate::relay::state::{Agent, Mailbox, PeerInfo};
use crate::wire::era::{self, BATCHING_VERSION, LATEST_LEGACY_VERSION};
use crate::wire::{Kind, Message, PartialEnvelope, Payload};

/// An upgrade carries this much of the logs that wait for agents, in all. A server's chatter waits in every abandoned
/// session, and each would get a copy of its own.
const SAVED_LOG_BYTES: usize = 4 << 20;

/// The agent has left when the last clone is dropped.
#[derive(Clone)]
pub struct Peer(Arc<LeaveOnDrop>);

struct LeaveOnDrop {
    shared: Arc<Shared>,
    agent: Arc<Agent>,
}

impl Drop for LeaveOnDrop {
    fn drop(&mut self) {
        // What a stateless agent has begun outlives the connection that it came over.
        if self.agent.is_connected() {
            self.shared.suspended.agent_left(&self.agent);
            self.shared.hub.agent_left(&self.agent);
        }
    }
}

impl Peer {
    pub(in crate::relay) fn new(shared: &Arc<Shared>, info: PeerInfo) -> Self {
        let agent = Arc::new(Agent::new(shared.hub.next_number(), info));
        log::debug!("{agent} has arrived, as {:?} for server {:?}", agent.info.kind, agent.info.server);
        Self(Arc::new(LeaveOnDrop { shared: shared.clone(), agent }))
    }

    pub(in crate::relay) fn restore(shared: &Arc<Shared>, saved: SavedPeer) -> Self {
        let hub = &shared.hub;
        let (agent, watchers) = Agent::restore(saved, &hub.supervisor);
        let agent = Arc::new(agent);
        if let Some(name) = agent.profile(|profile| profile.private_name.clone()) {
            hub.targets.add_owner(name, &agent);
        }
        watchers.into_iter().for_each(|watcher| subscriptions::restore_watcher(hub, &agent, watcher));
        Self(Arc::new(LeaveOnDrop { shared: shared.clone(), agent }))
    }

    /// Gives the server that the agent is connected to, or `None` for the whole fleet.
    pub fn server(&self) -> Option<&str> {
        self.0.agent.info.server.as_ref().map(ServerName::as_str)
    }

    /// Takes one message. Only a request begins an exchange. `headers` are given if the message came over HTTP.
    pub fn receive(&self, message: Message, headers: Option<&HeaderMap>) -> Option<Exchange> {
        let LeaveOnDrop { shared, agent } = &*self.0;
        match message.kind() {
            Kind::Request => {
                return Some(match intake::accept(&shared.hub, agent, message, headers) {
                    Ok(request) => Exchange::new(request.clone(), dispatch::request(shared.clone(), request)),
                    Err(reply) => Exchange::refusing(reply),
                });
            }
            Kind::Notification => dispatch::notification(&shared.hub, agent, &message),
            Kind::Result | Kind::Error => shared.hub.questions.answer(agent, message),
        }
        None
    }

    /// Ends the questions that an unusable message was meant to answer, if any.
    pub fn answer_lost(&self, envelope: &PartialEnvelope, why: &str) {
        let LeaveOnDrop { shared, agent } = &*self.0;
        let why = format!("The agent's answer is lost: {why}.");
        match envelope {
            PartialEnvelope { has_method: false, id: Some(id), .. } => {
                shared.hub.questions.answer_lost(agent, id, &why)
            }
            PartialEnvelope { request_state: Some(state), .. } => shared.suspended.retry_lost(agent, state, &why),
            _ => {}
        }
    }

    /// Counts a call that the gateway answers with a JSON-RPC error of its own, and gives the id of its record. Any
    /// other message is ignored.
    pub fn record_rejected(&self, message: &Message, headers: Option<&HeaderMap>, code: i64, why: &str) -> Option<u64> {
        let end = CallEnd::own_error(code, ErrorText::read(ErrorTextMode::Shown, || Some(why)), false);
        intake::record_if_call(&self.0.shared.hub, &self.0.agent, message, headers, end)
    }

    /// Opens the stream of messages that belong to no request. It takes over from any earlier stream.
    pub fn notifications(&self) -> Notifications {
        Notifications(self.0.agent.reopen_notifications())
    }

    /// Gives the legacy version that the agent has agreed on, if it has.
    pub fn version(&self) -> Option<&'static str> {
        era::legacy_version(&self.0.agent.hello()?.version)
    }

    pub fn takes_batches(&self) -> bool {
        self.version() == Some(BATCHING_VERSION)
    }

    /// Clients of earlier revisions fail on an event that has no data.
    pub fn takes_priming_events(&self) -> bool {
        self.version() == Some(LATEST_LEGACY_VERSION)
    }
}

/// Saves the agents of one handover.
pub struct PeerSaver {
    /// These are kept by the number of their agent.
    watchers: HashMap<u64, Vec<SavedWatcher>>,
    log_bytes_left: usize,
}

impl PeerSaver {
    pub(in crate::relay) fn new(shared: &Shared) -> Self {
        Self { watchers: shared.hub.watchers.save(), log_bytes_left: SAVED_LOG_BYTES }
    }

    pub fn save(&mut self, peer: &Peer) -> SavedPeer {
        let agent = &peer.0.agent;
        agent.save(self.watchers.remove(&agent.number).unwrap_or_default(), &mut self.log_bytes_left)
    }
}

pub struct Notifications(Arc<Mailbox>);

impl Notifications {
    /// The stream ends when the agent has left, or has opened a newer one.
    pub fn poll_next(&mut self, context: &mut Context) -> Poll<Option<Payload>> {
        self.0.poll_next(context)
    }
}
