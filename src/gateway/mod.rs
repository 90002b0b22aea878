//! The agents' side: HTTP routes, their socket, and sessions. It knows transports, and leaves MCP to the relay.

mod accept;
mod connections;
mod error;
pub mod hello;
mod http;
pub mod limits;
mod listeners;
mod memory;
mod parking;
mod revocation;
mod saved;
mod socket;
mod submission;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use self::connections::{Connection, Connections, Phase, Stage};
use self::http::Sessions;
use self::listeners::Listeners;
pub use self::parking::{HoldBack, Parking};
pub use self::saved::Saved;
use crate::config;
use crate::relay::Relay;
use crate::supervisor::Handle;
use crate::sys::descriptors::Descriptors;
use crate::sys::paths::{SocketFile, StateDir};
use crate::sys::{clock, task};

/// A shutdown checks this often whether the work in progress has ended.
const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// A shutdown waits this long for the last replies to be written.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);
/// The requests that an upgrade held back have all been read after this long.
const RELEASE_TIME: Duration = Duration::from_millis(100);

pub(crate) struct Gateway {
    shared: Arc<Shared>,
    tasks: [AbortHandle; 2],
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
        Ok(Self { tasks: [task::keep_running_with(&shared, accept::run), revocation::start(&shared)], shared })
    }

    /// Moves to the addresses of a config that is about to take effect, or fails and stays where it is.
    pub fn rebind(&self, config: &config::Gateway) -> io::Result<()> {
        self.shared.connections.wake_acceptor();
        self.shared.listeners.lock().configure(config)
    }

    pub fn socket_files(&self) -> Vec<SocketFile> {
        self.shared.listeners.lock().files()
    }

    /// Listens again wherever a socket's file has gone, and gives the outcome for each.
    pub fn mend(&self) -> Vec<io::Result<PathBuf>> {
        self.shared.connections.wake_acceptor();
        self.shared.listeners.lock().mend()
    }

    pub fn parking(&self) -> Parking {
        Parking::new(self.shared.clone())
    }

    /// The saved form includes every connection only after [`Parking::wind_down`] has returned true.
    pub fn save(&self, descriptors: &mut Descriptors) -> io::Result<Saved> {
        let peers = &mut self.shared.relay.peer_saver();
        Ok(Saved {
            relay: self.shared.relay.save(),
            listeners: self.shared.listeners.lock().save(descriptors)?,
            connections: self.shared.connections.save(descriptors, peers)?,
            sessions: self.shared.sessions.save(peers),
        })
    }

    pub async fn shutdown(&self) {
        if self.shared.connections.last_reopened().is_some_and(|at| clock::now() - at < SHUTDOWN_TIMEOUT) {
            timeout(SHUTDOWN_TIMEOUT, self.shared.answer_released()).await.ok();
        }
        self.shared.listeners.lock().close();
        timeout(SHUTDOWN_TIMEOUT, self.shared.wind_down()).await.ok();
        self.close();
    }

    fn close(&self) {
        self.tasks.iter().for_each(AbortHandle::abort);
        self.shared.listeners.lock().close();
        self.shared.connections.close();
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.close();
    }
}

impl Shared {
    /// Serves the requests that an upgrade has just let go, of which some are still in the kernel's queues.
    async fn answer_released(&self) {
        sleep(RELEASE_TIME).await;
        while self.connections.any_in(&[Phase::Receiving, Phase::Answering]) {
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Ends the notification streams, and waits until every connection has been closed.
    async fn wind_down(&self) {
        self.connections.enter(Stage::Stopping);
        while self.connections.live() > 0 {
            self.relay.end_subscriptions();
            sleep(POLL_INTERVAL).await;
        }
    }
}
