//! All that MCP means between agents and servers, whatever transport carries it.
//!
//! A [`Peer`] takes an agent's messages. `intake` checks each request and `dispatch` picks what serves it: an
//! answer from the catalog, or a `call`, which is routed, admitted and flown to its server. What a server says
//! of its own accord comes in through `notices` and `questions`.

mod agent;
mod bridge;
mod call;
mod dispatch;
mod exchange;
mod flight;
mod greeting;
mod instance;
mod intake;
mod listen;
mod lists;
mod mailbox;
mod notices;
mod outcome;
mod parking;
mod peer;
mod questions;
mod route;
mod scope;
mod seat;
mod tasks;
mod upkeep;
mod watchers;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use http::StatusCode;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use exchange::{Exchange, Outgoing};
pub use intake::opens_session;
pub use outcome::{Rejection, refusal_reply};
pub use parking::continues_a_call;
pub use peer::{Notifications, Peer, PeerInfo, PeerKind, SavedPeer};

pub use crate::wire::era::is_modern;

use crate::config;
use crate::model::InstanceKey;
use crate::supervisor::{Handle, Listener};
use crate::sys::clock;
use crate::upstream::Link;
use crate::wire::Message;

#[derive(Clone)]
pub struct Relay(Arc<Hub>);

/// What all agents share.
struct Hub {
    supervisor: Handle,
    roster: Mutex<Arc<scope::Roster>>,
    /// Numbers agents and watchers.
    counter: AtomicU64,
    owners: scope::Owners,
    instances: instance::Instances,
    watchers: watchers::Watchers,
    questions: questions::Questions,
    parked: parking::Lot,
    tasks: tasks::Tasks,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Saved {
    counter: u64,
    instances: Vec<instance::SavedInstance>,
    tasks: Vec<tasks::SavedTask>,
}

impl Relay {
    pub fn new(supervisor: Handle, saved: Option<Saved>) -> Self {
        let saved = saved.unwrap_or_default();
        let hub = Arc::new(Hub {
            roster: Mutex::new(Arc::new(scope::Roster::of(supervisor.config()))),
            counter: AtomicU64::new(saved.counter),
            owners: Default::default(),
            instances: instance::Instances::restore(saved.instances, &supervisor),
            watchers: Default::default(),
            questions: Default::default(),
            parked: Default::default(),
            tasks: tasks::Tasks::restore(saved.tasks, &supervisor),
            supervisor,
        });
        let weak = Arc::downgrade(&hub);
        hub.supervisor.catalogs().observe(move |key, kind, change| {
            if let Some(hub) = weak.upgrade() {
                hub.watchers.list_changed(key, kind, change);
            }
        });
        hub.supervisor.set_listener(Arc::new(Ear(Arc::downgrade(&hub))));
        tokio::spawn(announce_reloads(Arc::downgrade(&hub), hub.supervisor.reconfigured()));
        Self(hub)
    }

    pub fn save(&self) -> Saved {
        let hub = &self.0;
        Saved { counter: hub.counter.load(Ordering::Relaxed), instances: hub.instances.save(), tasks: hub.tasks.save() }
    }

    pub fn peer(&self, info: PeerInfo) -> Result<Peer, Rejection> {
        match &info.server {
            Some(server) if !self.0.supervisor.config().servers.contains_key(server.as_str()) => {
                Err(Rejection { status: StatusCode::NOT_FOUND, message: scope::no_such_server(server) })
            }
            _ => Ok(Peer::new(&self.0, info)),
        }
    }

    pub fn restore_peer(&self, saved: SavedPeer) -> Peer {
        Peer::restore(&self.0, saved)
    }

    /// Ends each subscription that holds an HTTP response open, with the reply that says it ended well.
    pub fn end_subscriptions(&self) {
        self.0.watchers.end_streams();
    }
}

impl Hub {
    fn number(&self) -> u64 {
        self.counter.fetch_add(1, Ordering::Relaxed) + 1
    }
}

async fn announce_reloads(hub: Weak<Hub>, mut configs: tokio::sync::watch::Receiver<Arc<config::Config>>) {
    let mut old = configs.borrow_and_update().clone();
    while configs.changed().await.is_ok() {
        let (Some(hub), new) = (hub.upgrade(), configs.borrow_and_update().clone()) else { return };
        hub.watchers.reconfigured(&old, &new);
        old = new;
    }
}

/// How the supervisor reaches us.
struct Ear(Weak<Hub>);

impl Listener for Ear {
    fn capabilities(&self, key: &InstanceKey) -> serde_json::Value {
        self.0.upgrade().map_or_else(|| serde_json::json!({}), |hub| hub.capabilities_for(key))
    }

    fn linked(&self, key: &InstanceKey, link: &Link) {
        if let Some(hub) = self.0.upgrade() {
            upkeep::start(&hub, &hub.instances.get(key), link);
        }
    }

    fn heard(&self, key: &InstanceKey, link: &Link, message: Message) {
        if let Some(hub) = self.0.upgrade() {
            notices::hear(&hub, &hub.instances.get(key), link, message, None);
        }
    }

    fn unlinked(&self, key: &InstanceKey) {
        if let Some(hub) = self.0.upgrade() {
            hub.instances.unlink(key);
        }
    }

    fn credential_changed(&self, key: &InstanceKey) {
        if let Some(hub) = self.0.upgrade() {
            hub.supervisor.catalogs().forget_private(key, clock::now());
        }
    }
}

/// A background task that ends with its owner.
struct Job(tokio::task::AbortHandle);

impl Job {
    fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work).abort_handle())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.0.abort();
    }
}
