//! History on disk, in SQLite: events, holds, catalogs, and what the recorder keeps of the past.
//!
//! Callers only add to a batch in memory. One thread writes it, so a slow or full disk delays no call. A
//! [`Reader`] answers questions about the past on a connection of its own, so a long search delays no write.
//!
//! To add a table, add a migration in `schema`, a field in `Batch` that `Database::write` stores, and one in
//! [`Loaded`]. If it holds history, it also needs a line in `retention`.

mod batch;
mod calls;
mod database;
mod reader;
mod records;
pub mod replay;
mod retention;
mod schema;
#[cfg(test)]
mod tests;
mod totals;
mod writer;

use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::config;
use crate::history::{Earlier, Records};
use crate::snapshot::{AgentHold, Event, EventQuery, Hold};
use batch::Batch;
pub use reader::{Live, Reader};
use writer::{Request, Writer};

/// No query returns more events than this.
pub const MAX_QUERY_EVENTS: usize = 10_000;
const MAX_REQUESTS: usize = 256;

#[derive(Clone)]
pub struct Store {
    inbox: Arc<Mutex<Inbox>>,
    requests: SyncSender<Request>,
    /// The writer waits here until its thread has started, which the host may refuse for a while.
    unstarted: Arc<Mutex<Option<Unstarted>>>,
}

type Unstarted = (Writer, Receiver<Request>);

/// What passes between the callers and the writer.
#[derive(Default)]
struct Inbox {
    batch: Batch,
    /// Nothing is deleted until these are known.
    limits: Option<config::History>,
    warnings: Vec<String>,
}

/// What earlier runs left.
#[derive(Debug)]
pub struct Loaded {
    pub next_seq: u64,
    /// The newest events, with the oldest of them first.
    pub recent: Vec<Event>,
    pub holds: Vec<Hold>,
    pub agent_holds: Vec<AgentHold>,
    pub catalogs: Vec<(String, Vec<u8>)>,
    /// Each server's name, with its last good start and its pin as JSON.
    pub known_good: Vec<(String, String)>,
    pub earlier: Earlier,
    pub last_call_id: u64,
    pub warnings: Vec<String>,
}

impl Default for Loaded {
    fn default() -> Self {
        Self {
            next_seq: 1,
            recent: Vec::new(),
            holds: Vec::new(),
            agent_holds: Vec::new(),
            catalogs: Vec::new(),
            known_good: Vec::new(),
            earlier: Earlier::default(),
            last_call_id: 0,
            warnings: Vec::new(),
        }
    }
}

impl Store {
    /// If the file cannot be used, history is kept in memory, and a warning says so.
    pub fn open(path: &Path) -> (Self, Loaded) {
        let inbox = Arc::<Mutex<Inbox>>::default();
        let (writer, mut loaded) = Writer::open(path, inbox.clone());
        let (requests, receiver) = mpsc::sync_channel(MAX_REQUESTS);
        let store = Self { inbox, requests, unstarted: Arc::new(Mutex::new(Some((writer, receiver)))) };
        loaded.warnings = store.take_warnings();
        loaded.warnings.extend(store.start_writer().err());
        (store, loaded)
    }

    fn start_writer(&self) -> Result<(), String> {
        if self.unstarted.lock().is_none() {
            return Ok(());
        }
        let unstarted = self.unstarted.clone();
        let started = std::thread::Builder::new().name("store".into()).spawn(move || {
            let taken = unstarted.lock().take();
            if let Some((mut writer, requests)) = taken {
                while panic::catch_unwind(AssertUnwindSafe(|| writer.run(&requests))).is_err() {}
            }
        });
        started.map(drop).map_err(|error| format!("history stays in memory until its thread can be started: {error}"))
    }

    /// Has the file made again if it has gone. The caller must know that the folder is still its own.
    pub fn mend(&self) {
        if self.start_writer().is_ok() {
            let _ = self.requests.try_send(Request::Mend);
        }
    }

    pub fn record(&self, event: Arc<Event>) {
        self.change(|batch| batch.add_event(event));
    }

    pub fn add_records(&self, records: Records) {
        if records.is_empty() {
            return;
        }
        let _ = self.start_writer();
        let mut inbox = self.inbox.lock();
        if inbox.batch.is_empty() {
            let _ = self.requests.try_send(Request::WriteRecords);
        }
        inbox.batch.records.absorb(records);
    }

    /// The limits apply from the next write on.
    pub fn set_limits(&self, limits: config::History) {
        self.inbox.lock().limits = Some(limits);
    }

    /// Replaces all holds.
    pub fn set_holds(&self, holds: Vec<Hold>) {
        self.change(|batch| batch.holds = Some(holds));
    }

    /// Replaces all holds on agents.
    pub fn set_agent_holds(&self, holds: Vec<AgentHold>) {
        self.change(|batch| batch.agent_holds = Some(holds));
    }

    /// A record of `None` is deleted.
    pub fn set_known_good(&self, server: &str, record: Option<String>) {
        self.change(|batch| drop(batch.known_good.insert(server.into(), record)));
    }

    pub fn put_catalog(&self, key: impl Into<String>, catalog: Vec<u8>) {
        self.change(|batch| drop(batch.catalogs.insert(key.into(), Some(catalog))));
    }

    pub fn forget_catalog(&self, key: impl Into<String>) {
        self.change(|batch| drop(batch.catalogs.insert(key.into(), None)));
    }

    /// Returns when all that came before is durable, or says why it is only in memory.
    pub async fn flush(&self) -> Result<(), String> {
        self.ask(Request::Flush).await
    }

    /// Sees every event recorded before it, saved or not.
    pub async fn events(&self, query: EventQuery) -> Result<Vec<Event>, String> {
        let query = EventQuery { limit: query.limit.min(MAX_QUERY_EVENTS), ..query };
        self.ask(|reply| Request::Events(query, reply)).await
    }

    /// What has gone wrong, or come right, since the last call.
    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.inbox.lock().warnings)
    }

    fn change(&self, change: impl FnOnce(&mut Batch)) {
        let mut inbox = self.inbox.lock();
        if !inbox.batch.is_urgent() {
            // If the queue is full, the writer is about to look anyway.
            let _ = self.requests.try_send(Request::Write);
        }
        change(&mut inbox.batch);
    }

    async fn ask<T>(&self, request: impl FnOnce(writer::Reply<T>) -> Request) -> Result<T, String> {
        self.start_writer()?;
        let (reply, answer) = oneshot::channel();
        let stalled = || "the history database is not keeping up; check its disk".to_owned();
        self.requests.try_send(request(reply)).map_err(|_| stalled())?;
        answer.await.map_err(|_| stalled())?
    }
}
