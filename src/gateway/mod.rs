//! The agents' side: HTTP routes, their socket, and sessions. It knows transports, and leaves MCP to the relay.

mod accept;
mod connections;
mod error;
pub mod hello;
mod http;
pub mod limits;
mod listeners;
mod memory;
mod saved;
mod socket;
mod submission;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinHandle;

use self::connections::{Connection, Connections, Stage};
use self::http::Sessions;
use self::listeners::Listeners;
pub use self::saved::Saved;
use crate::config;
use crate::relay::Relay;
use crate::supervisor::Handle;
use crate::sys::clock;
use crate::sys::descriptors::Descriptors;
use crate::sys::paths::StateDir;

/// An upgrade or a shutdown checks this often whether the work in progress has ended.
const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// A shutdown waits this long for the last replies to be written.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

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
}

impl Gateway {
    pub fn start(
        supervisor: Handle,
        state: &StateDir,
        inherited: Option<(Saved, &mut Descriptors)>,
    ) -> io::Result<Self> {
        memory::keep_budget(&supervisor);
        let mut listeners = Listeners::new(state.agent_socket());
        let mut connections = Vec::new();
        let mut sessions = Sessions::default();
        let relay = match inherited {
            None => {
                listeners.configure(&supervisor.config().gateway)?;
                Relay::new(supervisor.clone(), clock::now, None)
            }
            Some((saved, descriptors)) => {
                let relay = Relay::new(supervisor.clone(), clock::now, Some(saved.relay));
                listeners.restore(saved.listeners, descriptors)?;
                sessions = Sessions::restore(saved.sessions, &relay);
                // A connection that cannot be restored is closed, and does not affect the others.
                for connection in saved.connections {
                    match Connection::restore(connection, descriptors, &relay) {
                        Ok(connection) => connections.push(connection),
                        Err(error) => log::debug!("dropped a connection that could not be restored: {error}"),
                    }
                }
                relay
            }
        };
        let shared = Arc::new(Shared {
            supervisor,
            relay,
            listeners: Mutex::new(listeners),
            connections: Connections::default(),
            sessions,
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

    /// The saved form includes every connection only after [`Parked::quiet`] has resolved.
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
        tokio::time::timeout(SHUTDOWN_TIMEOUT, self.shared.wind_down(Stage::Stopping)).await.ok();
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
    /// Ends the notification streams, and waits until every connection has been parked or closed.
    async fn wind_down(&self, stage: Stage) {
        self.connections.enter(stage);
        while self.connections.live() > 0 {
            self.relay.end_subscriptions();
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

/// Holds new calls back for an upgrade. Dropping it serves the parked connections again.
pub struct Parked(Arc<Shared>);

impl Parked {
    /// Resolves when no request is in progress and all is ready to be saved.
    pub async fn quiet(&self) {
        // Streams end last, so that an upgrade which gives up on a slow call has disturbed nobody.
        while self.0.connections.any_answering() || self.0.sessions.any_calling() || self.0.supervisor.open_calls() > 0
        {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        self.0.wind_down(Stage::HandingOver).await;
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        self.0.connections.reopen().into_iter().for_each(|connection| connection.serve(&self.0));
    }
}
