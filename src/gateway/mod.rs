//! The agents' side: HTTP routes, their socket, and sessions. It knows transports, and leaves MCP to the relay.

mod accept;
mod call;
mod connections;
pub mod hello;
mod http;
pub mod limits;
mod listeners;
mod problem;
mod socket;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::JoinHandle;

use self::connections::{Connection, Connections, SavedConnection, Stage};
use self::http::{SavedSession, Sessions, Uploads};
use self::listeners::{Listeners, SavedListener};
use crate::config;
use crate::relay::{self, Relay};
use crate::supervisor::Handle;
use crate::sys::descriptors::Descriptors;
use crate::sys::paths::StateDir;

/// How often a park or a shutdown looks whether the work in progress has ended.
const QUIET_POLL: Duration = Duration::from_millis(2);
/// How long the last replies may take to leave.
const FAREWELL: Duration = Duration::from_secs(1);

pub(crate) struct Gateway {
    shared: Arc<Shared>,
    acceptor: JoinHandle<()>,
}

struct Shared {
    supervisor: Handle,
    relay: Relay,
    listeners: Mutex<Listeners>,
    connections: Connections,
    sessions: Sessions,
    uploads: Uploads,
}

#[derive(Serialize, Deserialize)]
pub struct Saved {
    relay: relay::Saved,
    listeners: Vec<SavedListener>,
    connections: Vec<SavedConnection>,
    sessions: Vec<SavedSession>,
}

impl Gateway {
    pub fn start(
        supervisor: Handle,
        state: &StateDir,
        inherited: Option<(Saved, &mut Descriptors)>,
    ) -> io::Result<Self> {
        let mut listeners = Listeners::new(state.agent_socket());
        let (mut connections, mut sessions) = (Vec::new(), Sessions::default());
        let relay = match inherited {
            None => {
                listeners.configure(&supervisor.config().gateway)?;
                Relay::new(supervisor.clone(), None)
            }
            Some((saved, descriptors)) => {
                let relay = Relay::new(supervisor.clone(), Some(saved.relay));
                listeners.restore(saved.listeners, descriptors)?;
                sessions = Sessions::restore(saved.sessions, &relay);
                // One that cannot be taken up again is closed, and costs no other.
                let restore = |saved| Connection::restore(saved, descriptors, &relay).ok();
                connections.extend(saved.connections.into_iter().filter_map(restore));
                relay
            }
        };
        let shared = Arc::new(Shared {
            supervisor,
            relay,
            listeners: Mutex::new(listeners),
            connections: Connections::default(),
            sessions,
            uploads: Uploads::default(),
        });
        connections.into_iter().for_each(|connection| connection.serve(&shared));
        Ok(Self { acceptor: tokio::spawn(accept::run(shared.clone())), shared })
    }

    /// Moves to the addresses of a config that is about to take effect, or fails and stays where it is.
    pub fn rebind(&self, config: &config::Gateway) -> io::Result<()> {
        self.shared.connections.wake_acceptor();
        self.shared.listeners.lock().configure(config)
    }

    /// Lets no new call begin until the result is dropped. New calls wait, and none is refused.
    pub fn park(&self) -> Parked {
        self.shared.connections.enter(Stage::Parked);
        Parked(self.shared.clone())
    }

    /// Complete once [`Parked::quiet`] has resolved.
    pub fn save(&self, descriptors: &mut Descriptors) -> io::Result<Saved> {
        Ok(Saved {
            relay: self.shared.relay.save(),
            listeners: self.shared.listeners.lock().save(descriptors)?,
            connections: self.shared.connections.save(descriptors)?,
            sessions: self.shared.sessions.save(),
        })
    }

    pub async fn shutdown(self) {
        self.shared.listeners.lock().close();
        tokio::time::timeout(FAREWELL, self.shared.wind_down(Stage::Stopping)).await.ok();
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.acceptor.abort();
        self.shared.listeners.lock().close();
        self.shared.connections.close();
    }
}

impl Shared {
    /// Ends the notification streams, and waits until every connection has been shelved or closed.
    async fn wind_down(&self, stage: Stage) {
        self.connections.enter(stage);
        while self.connections.live() > 0 {
            self.relay.end_subscriptions();
            tokio::time::sleep(QUIET_POLL).await;
        }
    }
}

pub struct Parked(Arc<Shared>);

impl Parked {
    /// Resolves when no request is in progress and all is ready to be saved.
    pub async fn quiet(&self) {
        // Streams end last, so that an upgrade which gives up on a slow call has disturbed nobody.
        while self.0.connections.any_at_work() || self.0.sessions.any_calling() || self.0.supervisor.open_calls() > 0 {
            tokio::time::sleep(QUIET_POLL).await;
        }
        self.0.wind_down(Stage::Leaving).await;
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        self.0.connections.reopen().into_iter().for_each(|connection| connection.serve(&self.0));
    }
}
