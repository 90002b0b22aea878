//! The supervisor's side of one control connection.
//!
//! It holds no queue. While a write waits for a slow reader, newer snapshots replace each other in the watch, and
//! the next update is the difference from the last one sent.

use std::io;
use std::time::Duration;

use serde_json::value::RawValue;
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::access::{Peer, PeerIds, Role};
use super::limit::ConnectionGuard;
use super::protocol::{Ask, Frame, Greeting, HEARTBEAT, Hello, Lines, MAX_ASK_BYTES, MAX_PENDING, send};
use super::server::Shared;
use super::update::Update;
use crate::config;
use crate::model::Text;
use crate::snapshot::{Answer, Command, CommandError, Commander, DaemonCommand, Query, Snapshot};
use crate::sys::blocking;

const HELLO_TIMEOUT: Duration = Duration::from_secs(30);
/// A reader that takes nothing for this long is dropped. A console that wakes up reconnects.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_EVENTS_PER_ANSWER: usize = 1000;

struct Connection {
    peer: Peer,
    commander: Commander,
    lines: Lines<OwnedReadHalf>,
    writer: OwnedWriteHalf,
    snapshots: watch::Receiver<Snapshot>,
    /// What the reader has been sent, if it follows.
    sent: Option<Snapshot>,
    next_heartbeat: Instant,
    pending: JoinSet<(u64, Answer)>,
    asked_to_stop: bool,
}

pub async fn serve(stream: UnixStream, ids: PeerIds, guard: &ConnectionGuard, shared: &Shared) -> io::Result<()> {
    let mut configs = shared.supervisor.config.clone();
    let groups = configs.borrow_and_update().control.clone();
    let Some(mut connection) = open(stream, identify(ids, groups.clone(), shared).await, shared).await? else {
        return Ok(());
    };
    guard.mark_working();
    let role = connection.peer.role;
    let rights_changed = async {
        while role < Role::Owner && configs.changed().await.is_ok() {
            let is_same = configs.borrow_and_update().control == groups;
            // The members of a group may have changed while the config has not.
            if !is_same || !identify(ids, groups.clone(), shared).await.is_ok_and(|peer| peer.role == role) {
                return true;
            }
        }
        false
    };
    tokio::select! {
        // A guest whose rights a reload may have changed must come in again.
        true = rights_changed => return Ok(()),
        outcome = connection.run(shared) => outcome?,
    }
    if connection.asked_to_stop {
        // The kernel closes it at our exit, which tells `stop` that this process has ended, locally or over ssh.
        std::mem::forget(connection.writer);
    }
    Ok(())
}

async fn identify(ids: PeerIds, groups: config::Control, shared: &Shared) -> Result<Peer, Text> {
    let identify = move || Peer::identify(ids, &groups);
    if shared.reserve.in_use() {
        // Reading the account database takes descriptors too.
        return shared.reserve.lend(identify);
    }
    blocking::run(identify).await
}

/// Greets the peer and reads its hello. A peer that is turned away gets no connection.
async fn open(stream: UnixStream, peer: Result<Peer, Text>, shared: &Shared) -> io::Result<Option<Connection>> {
    let (reader, mut writer) = stream.into_split();
    let read_only = peer.as_ref().is_ok_and(|peer| peer.read_only);
    let greeting = Greeting { read_only, refusal: peer.as_ref().err().cloned(), ..shared.greeting() };
    send(&mut writer, &greeting, STALL_TIMEOUT).await?;
    let Ok(mut peer) = peer else { return Ok(None) };

    let mut lines = Lines::new(reader, MAX_ASK_BYTES);
    let Some(hello) = shared.closing.run_until_cancelled(timeout(HELLO_TIMEOUT, lines.next())).await else {
        return Ok(None);
    };
    let hello: Hello = serde_json::from_slice(&hello??)?;
    peer.read_only |= hello.read_only;
    if hello.follow {
        (shared.supervisor.refresh)();
    }
    Ok(Some(Connection {
        commander: shared.supervisor.commander.on_behalf_of(peer.name.clone()),
        peer,
        lines,
        writer,
        snapshots: shared.supervisor.snapshots.clone(),
        sent: hello.follow.then(Snapshot::default),
        next_heartbeat: Instant::now() + HEARTBEAT,
        pending: JoinSet::new(),
        asked_to_stop: false,
    }))
}

impl Connection {
    /// Returns `Ok` when the supervisor shuts down, and an error when the peer is gone.
    async fn run(&mut self, shared: &Shared) -> io::Result<()> {
        self.update().await?;
        loop {
            tokio::select! {
                line = self.lines.next(), if self.pending.len() < MAX_PENDING => self.take(&line?)?,
                Some(done) = self.pending.join_next() => self.answer(done?).await?,
                Ok(()) = self.snapshots.changed(), if self.sent.is_some() => self.update().await?,
                () = sleep_until(self.next_heartbeat) => self.heartbeat().await?,
                () = shared.closing.cancelled() => break,
            }
        }
        while let Some(done) = self.pending.join_next().await {
            self.answer(done?).await?;
        }
        Ok(())
    }

    fn take(&mut self, line: &[u8]) -> io::Result<()> {
        let Ask::<&RawValue> { id, command } = serde_json::from_slice(line)?;
        let (command, commander) = (self.parse_and_permit(command), self.commander.clone());
        self.asked_to_stop |= command == Ok(DaemonCommand::Stop.into());
        self.pending.spawn(async move { (id, async { commander.ask(command?).await }.await) });
        Ok(())
    }

    fn parse_and_permit(&self, command: &RawValue) -> Result<Command, CommandError> {
        let unknown = "the supervisor does not know this command; `mcpwarden upgrade` moves it to the installed binary";
        let mut command = serde_json::from_str(command.get()).map_err(|_| CommandError::misuse(unknown))?;
        self.peer.permit(&command)?;
        if let Command::Query(Query::Events(query)) = &mut command {
            query.limit = query.limit.min(MAX_EVENTS_PER_ANSWER);
        }
        Ok(command)
    }

    /// The supervisor publishes a command's effect before it answers, and the reader gets them in that order.
    async fn answer(&mut self, (id, mut answer): (u64, Answer)) -> io::Result<()> {
        if self.snapshots.has_changed().unwrap_or(true) {
            self.update().await?;
        }
        if let Ok(reply) = &mut answer {
            self.peer.censor_reply(reply);
        }
        self.send(Frame::Answer { id, answer }).await
    }

    async fn heartbeat(&mut self) -> io::Result<()> {
        match self.sent {
            Some(_) => self.update().await,
            None => self.send(Frame::Alive).await,
        }
    }

    async fn update(&mut self) -> io::Result<()> {
        let Some(sent) = &mut self.sent else { return Ok(()) };
        let newest = self.snapshots.borrow_and_update().clone();
        let mut update = Update::between(sent, &newest);
        *sent = newest;
        self.peer.censor_update(&mut update);
        self.send(Frame::Update(Box::new(update))).await
    }

    async fn send(&mut self, frame: Frame) -> io::Result<()> {
        send(&mut self.writer, &frame, STALL_TIMEOUT).await?;
        self.next_heartbeat = Instant::now() + HEARTBEAT;
        Ok(())
    }
}
