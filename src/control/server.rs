//! Listens on the control sockets, and hands each connection to a task of its own.

use std::future::poll_fn;
use std::io::{self, Write};
use std::os::unix::net;
use std::path::PathBuf;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::access::Credentials;
use super::connection;
use super::protocol::{Greeting, PROTOCOL, encode};
use super::reserve::Reserve;
use super::seats::Seats;
use crate::config::Config;
use crate::handover::{Descriptors, Slot};
use crate::paths::{self, StateDir};
use crate::snapshot::{Commander, Snapshot};

const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// How long the last answers get to leave, at shutdown.
const FAREWELL: Duration = Duration::from_secs(1);

/// Only the listeners cross an upgrade: clients reconnect.
#[derive(Debug, Serialize, Deserialize)]
pub struct Saved {
    listeners: Vec<(PathBuf, Slot)>,
}

pub struct Server {
    listeners: Vec<(PathBuf, Arc<UnixListener>)>,
    accepting: JoinSet<()>,
    shared: Arc<Shared>,
}

pub(super) struct Shared {
    pub snapshots: watch::Receiver<Snapshot>,
    pub commander: Commander,
    pub config: watch::Receiver<Arc<Config>>,
    pub seats: Arc<Seats>,
    pub reserve: Reserve,
    pub closing: CancellationToken,
}

impl Server {
    pub fn start(
        snapshots: watch::Receiver<Snapshot>,
        commander: Commander,
        config: watch::Receiver<Arc<Config>>,
        state: &StateDir,
        inherited: Option<(Saved, &mut Descriptors)>,
    ) -> io::Result<Self> {
        let mut inherited = inherited.map_or(Ok(Vec::new()), |(saved, descriptors)| saved.open(descriptors))?;
        // A file has one group and [control] names two, so the peer's credentials alone guard the shared socket.
        let for_others = config.borrow().control.socket.clone().map(|path| (path, 0o666));
        let own = Some((state.control_socket(), 0o600)).filter(|own| for_others.as_ref().is_none_or(|o| o.0 != own.0));
        let mut listeners = Vec::new();
        for (path, mode) in for_others.into_iter().chain(own) {
            let kept = inherited.extract_if(.., |(was, _)| *was == path).next();
            let listener = kept.map_or_else(|| paths::bind(&path, mode, None), |(_, listener)| Ok(listener))?;
            listener.set_nonblocking(true)?;
            listeners.push((path, Arc::new(UnixListener::from_std(listener)?)));
        }
        let shared = Arc::new(Shared::new(snapshots, commander, config));
        let accepting = listeners.iter().map(|(_, listener)| accept_all(listener.clone(), shared.clone())).collect();
        Ok(Self { listeners, accepting, shared })
    }

    pub fn save(&self, descriptors: &mut Descriptors) -> io::Result<Saved> {
        let kept = self.listeners.iter().map(|(path, listener)| Ok((path.clone(), descriptors.keep(listener)?)));
        Ok(Saved { listeners: kept.collect::<io::Result<_>>()? })
    }

    /// Removes the sockets, and lets the answers that are ready leave.
    pub async fn shutdown(self) {
        for (path, _) in &self.listeners {
            let _ = std::fs::remove_file(path);
        }
        self.shared.closing.cancel();
        let _ = tokio::time::timeout(FAREWELL, self.accepting.join_all()).await;
    }
}

impl Saved {
    fn open(self, descriptors: &mut Descriptors) -> io::Result<Vec<(PathBuf, net::UnixListener)>> {
        self.listeners.into_iter().map(|(path, slot)| Ok((path, descriptors.take(slot)?.into()))).collect()
    }
}

impl Shared {
    pub fn new(
        snapshots: watch::Receiver<Snapshot>,
        commander: Commander,
        config: watch::Receiver<Arc<Config>>,
    ) -> Self {
        let reserve = Reserve::default();
        reserve.refill();
        Self { snapshots, commander, config, seats: Arc::default(), reserve, closing: CancellationToken::new() }
    }

    pub fn greeting(&self) -> Greeting {
        let us = &self.snapshots.borrow().supervisor;
        let (version, pid, generation) = (us.version.clone(), us.pid, us.generation);
        Greeting { protocol: PROTOCOL, version, pid, generation, read_only: false, refusal: None }
    }
}

async fn accept_all(listener: Arc<UnixListener>, shared: Arc<Shared>) {
    let mut connections = JoinSet::new();
    while let Some(accepted) = shared.closing.run_until_cancelled(accept(&listener, &shared.reserve)).await {
        while connections.try_join_next().is_some() {}
        match accepted {
            Ok(stream) => drop(admit(stream, &shared, &mut connections)),
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
        tokio::task::yield_now().await;
    }
    while connections.join_next().await.is_some() {}
}

async fn accept(listener: &UnixListener, reserve: &Reserve) -> io::Result<UnixStream> {
    let accepted = poll_fn(|context| match listener.poll_accept(context) {
        Poll::Ready(Err(_)) => reserve.lend(|| listener.poll_accept(context)),
        outcome => outcome,
    });
    Ok(accepted.await?.0)
}

fn admit(stream: UnixStream, shared: &Arc<Shared>, connections: &mut JoinSet<()>) -> io::Result<()> {
    let credentials = stream.peer_cred().map(|peer| Credentials { uid: peer.uid(), gid: peer.gid() })?;
    let Some(seat) = shared.seats.take(credentials) else {
        let refusal = Some("the supervisor has too many control connections; close some consoles".into());
        return stream.into_std()?.write_all(&encode(&Greeting { refusal, ..shared.greeting() })?);
    };
    let shared = shared.clone();
    connections.spawn(async move {
        let _ = seat.displaced.run_until_cancelled(connection::serve(stream, credentials, &seat, &shared)).await;
        shared.reserve.refill();
    });
    Ok(())
}
