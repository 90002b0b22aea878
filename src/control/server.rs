//! Listens on the control sockets, and hands each connection to a task of its own.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io::{self, Write};
use std::os::unix::net;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::access::PeerIds;
use super::limit::ConnectionLimit;
use super::protocol::{Greeting, PROTOCOL, encode};
use super::{connection, features};
use crate::config::{self, Config};
use crate::snapshot::{Commander, Snapshot};
use crate::sys::descriptors::{Descriptors, Slot};
use crate::sys::paths::{self, SocketFile, StateDir};
use crate::sys::reserve::Reserve;
use crate::sys::task;

const SPARE_DESCRIPTORS: usize = 8;
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// How long the last answers get to leave, at shutdown.
const LAST_ANSWERS_TIMEOUT: Duration = Duration::from_secs(1);

/// Only the listeners cross an upgrade, and clients reconnect.
#[derive(Debug, Serialize, Deserialize)]
pub struct Saved {
    listeners: Vec<(PathBuf, Slot)>,
}

pub struct Server {
    own_socket: PathBuf,
    sockets: Mutex<BTreeMap<PathBuf, Socket>>,
    shared: Arc<Shared>,
}

/// A listening socket. Dropping it stops the accepting, and its connections stay open.
struct Socket {
    file: SocketFile,
    listener: Arc<UnixListener>,
    task: JoinHandle<()>,
    _open: DropGuard,
}

/// All that operators reach of the supervisor.
pub struct Supervisor {
    pub snapshots: watch::Receiver<Snapshot>,
    /// Brings `snapshots` up to date, ahead of its pace.
    pub refresh: Box<dyn Fn() + Send + Sync>,
    pub commander: Commander,
    pub config: watch::Receiver<Arc<Config>>,
}

pub(super) struct Shared {
    pub supervisor: Supervisor,
    pub limit: Arc<ConnectionLimit>,
    pub reserve: Reserve,
    pub closing: CancellationToken,
}

impl Server {
    pub fn start(
        supervisor: Supervisor,
        state: &StateDir,
        inherited: Option<(Saved, &mut Descriptors)>,
    ) -> io::Result<Self> {
        let shared = Arc::new(Shared::new(supervisor));
        let mut sockets = BTreeMap::new();
        if let Some((saved, descriptors)) = inherited {
            for (path, slot) in saved.listeners {
                sockets.insert(path.clone(), Socket::open(&path, descriptors.take(slot)?.into(), &shared)?);
            }
        }
        let server = Self { own_socket: state.control_socket(), sockets: Mutex::new(sockets), shared };
        if server.sockets.lock().is_empty() {
            server.rebind(&server.shared.supervisor.config.borrow().control)?;
        }
        Ok(server)
    }

    /// Listens where these settings say. If a new socket cannot be made, the old one stays.
    pub fn rebind(&self, settings: &config::Control) -> io::Result<()> {
        let wanted: Vec<_> = settings.socket.iter().chain([&self.own_socket]).collect();
        let mut sockets = self.sockets.lock();
        for &path in &wanted {
            if !sockets.contains_key(path) {
                sockets.insert(path.clone(), self.listen(path)?);
            }
        }
        sockets.extract_if(.., |path, _| !wanted.contains(&path)).for_each(|(_, socket)| socket.file.remove());
        Ok(())
    }

    fn listen(&self, path: &Path) -> io::Result<Socket> {
        // A file has one group and [control] names two, so the peer's credentials alone guard the shared socket.
        let mode = if path == self.own_socket { 0o600 } else { 0o666 };
        Socket::open(path, paths::bind(path, mode)?, &self.shared)
    }

    pub fn socket_files(&self) -> Vec<SocketFile> {
        self.sockets.lock().values().map(|socket| socket.file.clone()).collect()
    }

    /// Listens again wherever a socket's file has gone, and gives the outcome for each.
    pub fn mend(&self) -> Vec<io::Result<PathBuf>> {
        let mend = |(path, socket): (&PathBuf, &mut Socket)| {
            *socket = self.listen(path)?;
            Ok(path.clone())
        };
        self.sockets.lock().iter_mut().filter(|(_, socket)| !socket.file.is_in_place()).map(mend).collect()
    }

    pub fn save(&self, descriptors: &mut Descriptors) -> io::Result<Saved> {
        let keep = |(path, socket): (&PathBuf, &Socket)| Ok((path.clone(), descriptors.keep(&socket.listener)?));
        Ok(Saved { listeners: self.sockets.lock().iter().map(keep).collect::<io::Result<_>>()? })
    }

    /// Removes the sockets, and lets the answers that are ready leave.
    pub async fn shutdown(self) {
        let close = |socket: Socket| {
            socket.file.remove();
            socket.task
        };
        let last_answers = join_all(self.sockets.into_inner().into_values().map(close));
        self.shared.closing.cancel();
        let _ = tokio::time::timeout(LAST_ANSWERS_TIMEOUT, last_answers).await;
    }
}

impl Socket {
    fn open(path: &Path, listener: net::UnixListener, shared: &Arc<Shared>) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let (listener, closed) = (Arc::new(UnixListener::from_std(listener)?), CancellationToken::new());
        let task = tokio::spawn(accept_all(listener.clone(), closed.clone(), shared.clone()));
        Ok(Self { file: SocketFile::at(path), listener, task, _open: closed.drop_guard() })
    }
}

impl Shared {
    pub fn new(supervisor: Supervisor) -> Self {
        let reserve = Reserve::new(SPARE_DESCRIPTORS);
        Self { supervisor, limit: Arc::default(), reserve, closing: CancellationToken::new() }
    }

    pub fn greeting(&self) -> Greeting {
        let us = &self.supervisor.snapshots.borrow().supervisor;

        Greeting {
            protocol: PROTOCOL,
            version: us.version.clone(),
            pid: us.pid,
            generation: us.generation,
            understands: features::added(),
            ..Greeting::default()
        }
    }
}

async fn accept_all(listener: Arc<UnixListener>, closed: CancellationToken, shared: Arc<Shared>) {
    let mut connections = JoinSet::new();
    while task::has_panicked(accept_until(&listener, &closed, &shared, &mut connections)).await {}
    drop(listener);
    while connections.join_next().await.is_some() {}
}

async fn accept_until(
    listener: &UnixListener,
    closed: &CancellationToken,
    shared: &Arc<Shared>,
    connections: &mut JoinSet<()>,
) {
    while let Some(accepted) = closed.run_until_cancelled(accept(listener, &shared.reserve)).await {
        while connections.try_join_next().is_some() {}
        match accepted {
            Ok(stream) => drop(admit(stream, shared, connections)),
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
        tokio::task::yield_now().await;
    }
}

async fn accept(listener: &UnixListener, reserve: &Reserve) -> io::Result<UnixStream> {
    let accepted = poll_fn(|context| match listener.poll_accept(context) {
        Poll::Ready(Err(_)) => reserve.lend(|| listener.poll_accept(context)),
        outcome => outcome,
    });
    Ok(accepted.await?.0)
}

fn admit(stream: UnixStream, shared: &Arc<Shared>, connections: &mut JoinSet<()>) -> io::Result<()> {
    let ids = stream.peer_cred().map(|peer| PeerIds { uid: peer.uid(), gid: peer.gid() })?;
    let Some(guard) = shared.limit.take(ids) else {
        let refusal = Some("the supervisor has too many control connections; close some consoles".into());
        return stream.into_std()?.write_all(&encode(&Greeting { refusal, ..shared.greeting() })?);
    };
    let shared = shared.clone();
    connections.spawn(async move {
        let _ = guard.displaced.run_until_cancelled(connection::serve(stream, ids, &guard, &shared)).await;
        shared.reserve.refill();
    });
    Ok(())
}
