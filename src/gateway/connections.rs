//! The table of open connections: what each is doing, which must be closed, and which are parked for an upgrade.
//!
//! A parked connection's task ends, and leaves the connection here as plain data. So resuming after a failed
//! upgrade and restoring after a successful one are the same thing.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::task::AbortHandle;

use super::revocation::Caller;
use super::saved::SavedConnection;
use super::{Shared, http, limits, socket};
use crate::model::{Moment, ServerName};
use crate::relay::{PeerSaver, Relay};
use crate::sys::clock;
use crate::sys::descriptors::Descriptors;

/// Says how far the gateway as a whole has come in an upgrade or a shutdown.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Stage {
    #[default]
    Open,
    /// No new call to certain servers begins.
    Holding,
    /// No new call begins, and everything else is still served.
    Parked,
    /// Notification streams end, and every connection is parked so that it can be saved.
    HandingOver,
    /// Connections wind down as in `HandingOver`, but nothing will be saved, so no request is held back.
    Stopping,
}

/// Says what one connection is doing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// It has yet to send a whole request head, or hello.
    New,
    Idle,
    Receiving,
    Answering,
    /// The reply is complete, but not yet all written.
    Flushing,
    /// It waits for notifications, or is a `connect` between calls. That may last for ever.
    Listening,
    Closing,
}

#[derive(Clone, Copy)]
pub struct Activity {
    pub phase: Phase,
    pub since: Moment,
    /// The client has read none of our pending output since this moment.
    pub unread_since: Option<Moment>,
}

impl Activity {
    /// If we are waiting for the client, gives the moment when the wait began and how long it may last.
    fn silence(&self) -> Option<(Moment, Duration)> {
        match self.phase {
            Phase::New | Phase::Receiving | Phase::Closing => Some((self.since, limits::SILENCE_TIMEOUT)),
            Phase::Idle => Some((self.since, limits::IDLE_CONNECTION_TIMEOUT)),
            Phase::Answering | Phase::Flushing | Phase::Listening => {
                Some((self.unread_since?, limits::SILENCE_TIMEOUT))
            }
        }
    }
}

/// A connection's task publishes its activity here. One sweep checks all connections, so that no call needs a timer.
pub struct Status {
    pub activity: Mutex<Activity>,
    waker: AtomicWaker,
}

impl Status {
    fn new() -> Self {
        let activity = Activity { phase: Phase::New, since: clock::now(), unread_since: None };
        Self { activity: Mutex::new(activity), waker: AtomicWaker::new() }
    }

    pub fn phase(&self) -> Phase {
        self.activity.lock().phase
    }

    pub fn enter(&self, phase: Phase) {
        let mut activity = self.activity.lock();
        activity.phase = phase;
        activity.since = clock::now();
    }

    /// The task is woken when the stage changes, and at each sweep while it is answering.
    pub fn register_waker(&self, cx: &Context) {
        self.waker.register(cx.waker());
    }
}

pub enum Connection {
    Http(http::Connection),
    Socket(Box<socket::Connection>),
}

impl Connection {
    pub fn serve(self, shared: &Arc<Shared>) {
        let Ok(caller) = self.caller() else { return };
        let status = Arc::new(Status::new());
        let mut table = shared.connections.table.lock();
        table.last_key += 1;
        let registration = Registration { shared: shared.clone(), key: table.last_key };
        let key = registration.key;
        let task_status = status.clone();
        let task = tokio::spawn(async move {
            let parked = match self {
                Self::Http(connection) => connection.run(&registration.shared, task_status).await.map(Self::Http),
                Self::Socket(connection) => connection.run(&registration.shared, &task_status).await.map(Self::Socket),
            };
            registration.shared.connections.table.lock().parked.extend(parked);
        });
        table.live.insert(key, LiveConnection { caller, status, task: task.abort_handle() });
    }

    fn caller(&self) -> io::Result<Caller> {
        match self {
            Self::Http(connection) => Ok(connection.caller()),
            Self::Socket(connection) => connection.caller(),
        }
    }

    fn save(&self, descriptors: &mut Descriptors, peers: &mut PeerSaver) -> io::Result<SavedConnection> {
        match self {
            Self::Http(connection) => connection.save(descriptors).map(SavedConnection::Http),
            Self::Socket(connection) => connection.save(descriptors, peers).map(Box::new).map(SavedConnection::Socket),
        }
    }

    pub fn restore(saved: SavedConnection, descriptors: &mut Descriptors, relay: &Relay) -> io::Result<Self> {
        Ok(match saved {
            SavedConnection::Http(saved) => Self::Http(http::Connection::restore(saved, descriptors)?),
            SavedConnection::Socket(saved) => Self::Socket(socket::Connection::restore(*saved, descriptors, relay)?),
        })
    }
}

/// Removes a connection from the table when its task ends or is aborted.
struct Registration {
    shared: Arc<Shared>,
    key: u64,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.shared.connections.table.lock().live.remove(&self.key);
    }
}

#[derive(Default)]
pub struct Connections {
    stage: Mutex<Stage>,
    table: Mutex<Table>,
    acceptor: AtomicWaker,
}

#[derive(Default)]
struct Table {
    live: HashMap<u64, LiveConnection>,
    parked: Vec<Connection>,
    /// Calls to these wait in the stage `Holding`.
    held_servers: BTreeSet<ServerName>,
    reopened: Option<Moment>,
    last_key: u64,
}

struct LiveConnection {
    caller: Caller,
    status: Arc<Status>,
    task: AbortHandle,
}

impl Connections {
    pub fn stage(&self) -> Stage {
        *self.stage.lock()
    }

    /// Tells whether a new request must wait. `server` is the one that it calls, if that is known.
    pub fn holds_back(&self, server: Option<&ServerName>) -> bool {
        match self.stage() {
            Stage::Open | Stage::Stopping => false,
            Stage::Holding => server.is_some_and(|server| self.table.lock().held_servers.contains(server)),
            Stage::Parked | Stage::HandingOver => true,
        }
    }

    /// During an upgrade, a connection that finds no room waits in the kernel's queue and is not refused.
    pub fn is_accepting(&self, acceptor: &Waker) -> bool {
        self.acceptor.register(acceptor);
        let table = self.table.lock();
        match self.stage() {
            Stage::Open => true,
            Stage::Holding | Stage::Parked => table.live.len() + table.parked.len() < limits::connections(),
            Stage::HandingOver | Stage::Stopping => false,
        }
    }

    pub fn wake_acceptor(&self) {
        self.acceptor.wake();
    }

    pub fn enter(&self, stage: Stage) {
        log::debug!("the gateway enters the stage {stage:?}");
        *self.stage.lock() = stage;
        self.acceptor.wake();
        self.table.lock().live.values().for_each(|live| live.status.waker.wake());
    }

    /// Lets calls begin, except to these servers. Gives back the parked connections, which the caller must serve again.
    pub fn reopen(&self, except: BTreeSet<ServerName>) -> Vec<Connection> {
        self.enter(if except.is_empty() { Stage::Open } else { Stage::Holding });
        let mut table = self.table.lock();
        table.held_servers = except;
        table.reopened = Some(clock::now());
        std::mem::take(&mut table.parked)
    }

    pub fn last_reopened(&self) -> Option<Moment> {
        self.table.lock().reopened
    }

    pub fn callers(&self) -> Vec<Caller> {
        self.table.lock().live.values().map(|live| live.caller).collect()
    }

    /// Gives the number that it closed.
    pub fn close_if(&self, must_close: impl Fn(Caller, Phase) -> bool) -> usize {
        let mut table = self.table.lock();
        let closed = table.live.extract_if(|_, live| must_close(live.caller, live.status.phase()));
        closed.inspect(|(_, live)| live.task.abort()).count()
    }

    pub fn close(&self) {
        let Table { live, .. } = std::mem::take(&mut *self.table.lock());
        live.values().for_each(|live| live.task.abort());
    }

    pub fn live(&self) -> usize {
        self.table.lock().live.len()
    }

    pub fn any_answering(&self) -> bool {
        self.any_in(&[Phase::Answering, Phase::Flushing])
    }

    pub fn any_in(&self, phases: &[Phase]) -> bool {
        self.table.lock().live.values().any(|live| phases.contains(&live.status.phase()))
    }

    /// Closes the connection that has kept us waiting the longest. Returns false if we are waiting for none.
    pub fn close_longest_silent(&self) -> bool {
        let mut table = self.table.lock();
        let silent = table.live.iter().filter_map(|(&key, live)| Some((live.status.activity.lock().silence()?.0, key)));
        let Some(longest) = silent.min().and_then(|(_, key)| table.live.remove(&key)) else { return false };
        log::debug!("closed the longest silent connection to make room for a new one");
        longest.task.abort();
        true
    }

    pub fn sweep(&self, now: Moment) {
        for live in self.table.lock().live.values() {
            let activity = *live.status.activity.lock();
            if activity.silence().is_some_and(|(since, timeout)| now - since >= timeout) {
                log::debug!("closed a connection that was silent for too long in the phase {:?}", activity.phase);
                live.task.abort();
            } else if activity.phase == Phase::Answering {
                live.status.waker.wake();
            }
        }
    }

    pub fn save(&self, descriptors: &mut Descriptors, peers: &mut PeerSaver) -> io::Result<Vec<SavedConnection>> {
        self.table.lock().parked.iter().map(|connection| connection.save(descriptors, peers)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(connections: &Connections, phase: Phase, since: u64, unread_since: Option<u64>) -> AbortHandle {
        let at = |seconds| Moment::ZERO + Duration::from_secs(seconds);
        let status = Arc::new(Status::new());
        *status.activity.lock() = Activity { phase, since: at(since), unread_since: unread_since.map(at) };
        let task = tokio::spawn(std::future::pending::<()>()).abort_handle();
        let mut table = connections.table.lock();
        let key = table.live.len() as u64;
        table.live.insert(key, LiveConnection { caller: Caller::Http { exposed: false }, status, task: task.clone() });
        task
    }

    async fn closed<const N: usize>(tasks: &[AbortHandle; N]) -> [bool; N] {
        tokio::task::yield_now().await;
        tasks.each_ref().map(AbortHandle::is_finished)
    }

    #[tokio::test]
    async fn a_silent_client_is_closed_at_its_deadline_and_one_that_waits_for_us_never() {
        let connections = Connections::default();
        let tasks = [
            add(&connections, Phase::New, 0, None),
            add(&connections, Phase::Receiving, 0, None),
            add(&connections, Phase::Flushing, 0, Some(0)),
            add(&connections, Phase::Idle, 0, None),
            add(&connections, Phase::Answering, 0, None),
            add(&connections, Phase::Listening, 0, None),
        ];
        connections.sweep(Moment::ZERO + limits::SILENCE_TIMEOUT - Duration::from_nanos(1));
        assert_eq!(closed(&tasks).await, [false; 6]);
        connections.sweep(Moment::ZERO + limits::SILENCE_TIMEOUT);
        assert_eq!(closed(&tasks).await, [true, true, true, false, false, false]);
        connections.sweep(Moment::ZERO + limits::IDLE_CONNECTION_TIMEOUT);
        assert_eq!(closed(&tasks).await, [true, true, true, true, false, false]);
    }

    #[tokio::test]
    async fn room_is_made_from_the_longest_silent_and_never_from_a_call() {
        let connections = Connections::default();
        let tasks = [
            add(&connections, Phase::Answering, 0, None),
            add(&connections, Phase::New, 9, None),
            add(&connections, Phase::Listening, 0, Some(5)),
        ];
        assert!(connections.close_longest_silent());
        assert_eq!(closed(&tasks).await, [false, false, true]);
        assert!(connections.close_longest_silent());
        assert!(!connections.close_longest_silent());
        assert_eq!(closed(&tasks).await, [false, true, true]);
    }
}
