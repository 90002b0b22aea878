//! The thread that owns the database, and what it does when that fails.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fs, mem};

use chrono::Utc;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::batch::Batch;
use super::database::{Database, StoreError};
use super::{Inbox, Loaded};
use crate::config;
use crate::model::units::count;
use crate::snapshot::{Event, EventQuery};
use crate::sys::paths::FileId;

/// Changes within this time share one transaction, unless someone waits for them.
const BATCH_DELAY: Duration = Duration::from_millis(100);
/// With the wait for the next snapshot, this has records on disk within two seconds.
const RECORDS_DELAY: Duration = Duration::from_millis(800);
const RETRY_DELAY: Duration = Duration::from_secs(5);
const LONGEST_EXPIRY_INTERVAL: Duration = Duration::from_secs(3600);
const MAX_WARNINGS: usize = 16;

pub type Reply<T> = oneshot::Sender<Result<T, String>>;

pub enum Request {
    Write,
    WriteRecords,
    Mend,
    Flush(Reply<()>),
    Events(EventQuery, Reply<Vec<Event>>),
}

enum Disk {
    Open(Box<Database>),
    /// There is no file, or we have read all that it holds, so we keep trying to open one.
    Blank,
    /// The file may hold what we could not read, so we leave it alone, for this reason.
    Off(String),
}

pub struct Writer {
    path: PathBuf,
    disk: Disk,
    /// This is the file that was opened last.
    file: Option<FileId>,
    inbox: Arc<Mutex<Inbox>>,
    unsaved: Batch,
    /// The holds and pins that were last written. They go into a new file if this one is damaged or lost.
    standing: Batch,
    /// The operator has been told that writes fail, and not yet that they work again.
    failing: bool,
    /// This is when old history was last deleted, and under which limits.
    expired: Option<(Instant, config::History)>,
}

impl Writer {
    pub fn open(path: &Path, inbox: Arc<Mutex<Inbox>>) -> (Self, Loaded) {
        let mut writer = Self {
            path: path.to_owned(),
            disk: Disk::Blank,
            file: None,
            inbox,
            unsaved: Batch::default(),
            standing: Batch::default(),
            failing: false,
            expired: None,
        };
        match Database::open(path).and_then(|database| Ok((database.load(Utc::now())?, database))) {
            Ok((loaded, database)) => {
                writer.disk = Disk::Open(Box::new(database));
                writer.standing = Batch::standing_in(&loaded);
                writer.file = FileId::at(path);
                return (writer, loaded);
            }
            Err(StoreError::Damaged(cause)) => writer.set_aside(&cause, "events, holds and remembered lists"),
            Err(error) if fs::metadata(path).is_ok_and(|file| file.len() > 0) => {
                let Ok(loaded) = Database::peek(path, Utc::now()) else {
                    writer.give_up(&error);
                    return (writer, Loaded::default());
                };
                writer.standing = Batch::standing_in(&loaded);
                writer.report(&error);
                return (writer, loaded);
            }
            Err(error) => drop(writer.report(&error)),
        }
        (writer, Loaded::default())
    }

    pub fn run(&mut self, requests: &Receiver<Request>) {
        let mut write: Option<Instant> = None;
        loop {
            let request = match write {
                Some(due) => requests.recv_timeout(due.saturating_duration_since(Instant::now())),
                None => requests.recv().map_err(RecvTimeoutError::from),
            };
            match request {
                Ok(request @ (Request::Write | Request::WriteRecords)) => {
                    let delay = if matches!(request, Request::Write) { BATCH_DELAY } else { RECORDS_DELAY };
                    // While writes fail, news does not hasten the next try.
                    if write.is_none() || !self.failing {
                        write = write.into_iter().chain([Instant::now() + delay]).min();
                    }
                    continue;
                }
                Ok(Request::Mend) if !self.mend() => continue,
                Ok(Request::Mend) => drop(self.save()),
                Ok(Request::Flush(reply)) => drop(reply.send(self.save())),
                Ok(Request::Events(query, reply)) => drop(reply.send(self.events(&query))),
                Err(RecvTimeoutError::Timeout) => drop(self.save()),
                Err(RecvTimeoutError::Disconnected) => return drop(self.save()),
            }
            write = (!self.unsaved.is_empty()).then(|| Instant::now() + RETRY_DELAY);
        }
    }

    fn save(&mut self) -> Result<(), String> {
        self.unsaved.absorb(mem::take(&mut self.inbox.lock().batch));
        if self.unsaved.is_empty() {
            return Ok(());
        }
        self.with_database(|database, unsaved| database.write(unsaved, Utc::now()))
            .map_err(|error| self.report(&error))?;
        let mut saved = mem::take(&mut self.unsaved);
        self.standing.absorb(saved.take_standing());
        let lost_calls = saved.records.lost_calls;
        if mem::take(&mut self.failing) || saved.lost_events > 0 || lost_calls > 0 {
            let calls = if lost_calls > 0 { format!(" and {}", count(lost_calls, "call")) } else { String::new() };
            self.warn(format!("history is being saved again, with {}{calls} lost", count(saved.lost_events, "event")));
        }
        self.keep_within_limits();
        Ok(())
    }

    /// This follows a write, so that an idle supervisor does not touch the disk for it. Whatever stops this stops the
    /// next write too, and is reported then.
    fn keep_within_limits(&mut self) {
        let Some(limits) = self.inbox.lock().limits else { return };
        let interval = (limits.keep / 10).min(LONGEST_EXPIRY_INTERVAL);
        if self.expired.is_none_or(|(at, under)| under != limits || at.elapsed() >= interval) {
            self.expired = Some((Instant::now(), limits));
            let _ = self.with_database(|database, _| database.expire(Utc::now(), limits));
        }
        let _ = self.with_database(|database, _| database.trim(limits));
    }

    fn events(&mut self, query: &EventQuery) -> Result<Vec<Event>, String> {
        let saving = self.save();
        let saved = match self.with_database(|database, _| database.events(query)) {
            Err(error) if saving.is_ok() => return Err(format!("cannot read {}: {error}", self.path.display())),
            saved => saved.unwrap_or_default(),
        };
        Ok(self.unsaved.complete(query, saved))
    }

    /// If the file proves to be damaged, the work is done again on a new one.
    fn with_database<T>(
        &mut self,
        work: impl Fn(&mut Database, &Batch) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        match self.attempt(&work) {
            Err(StoreError::Damaged(cause)) => {
                self.set_aside(&cause, "earlier events and remembered lists");
                self.attempt(&work)
            }
            outcome => outcome,
        }
    }

    fn attempt<T>(&mut self, work: &impl Fn(&mut Database, &Batch) -> Result<T, StoreError>) -> Result<T, StoreError> {
        match &mut self.disk {
            Disk::Open(database) => work(database, &self.unsaved),
            Disk::Off(cause) => Err(StoreError::Unusable(cause.clone())),
            Disk::Blank => {
                let mut database = Database::open(&self.path)?;
                database.write(&self.standing, Utc::now())?;
                self.disk = Disk::Open(Box::new(database));
                self.file = FileId::at(&self.path);
                self.attempt(work)
            }
        }
    }

    /// Makes the file again if it has been deleted, emptied or replaced, and tells whether it had.
    fn mend(&mut self) -> bool {
        let found = fs::metadata(&self.path);
        let is_deleted = found.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound);
        let is_replaced = found.is_ok_and(|file| file.len() == 0 || Some(FileId::from(file)) != self.file);
        let outcome = match &self.disk {
            Disk::Open(database) if is_deleted => match database.copy_to(&self.path) {
                Ok(()) => "was deleted, and is made again with all that it held".to_owned(),
                Err(error) => {
                    format!(
                        "was deleted, and is made again with the holds and pins; its history is lost, since {error}"
                    )
                }
            },
            Disk::Open(_) if is_replaced => {
                "was replaced, and the holds and pins are written to the new file".to_owned()
            }
            Disk::Off(_) if is_deleted => "has been moved away, so a new one is begun".to_owned(),
            _ => return false,
        };
        self.disk = Disk::Blank;
        self.warn(format!("{} {outcome}", self.path.display()));
        if let Err(error) = self.with_database(|_, _| Ok(())) {
            self.report(&error);
        }
        true
    }

    fn set_aside(&mut self, cause: &rusqlite::Error, lost: &str) {
        self.disk = Disk::Blank;
        let aside = self.path.with_added_extension(Utc::now().format("damaged-%Y%m%dT%H%M%S%3f").to_string());
        if let Err(error) = fs::rename(&self.path, &aside) {
            return self.give_up(&StoreError::Unusable(format!("it is damaged and cannot be set aside: {error}")));
        }
        let (path, aside) = (self.path.display(), aside.display());
        self.warn(format!("{path} is damaged ({cause}) and was set aside as {aside}; its {lost} are lost"));
    }

    fn give_up(&mut self, error: &StoreError) {
        (self.disk, self.failing) = (Disk::Off(error.to_string()), true);
        self.warn(format!(
            "{} is left untouched, since {error}. Its holds do not apply, and history is kept in memory only. \
             Move the file away, or mend that and restart the supervisor",
            self.path.display()
        ));
    }

    /// Warns at the first failure, and not again until a write has worked.
    fn report(&mut self, error: &StoreError) -> String {
        let cause = format!("cannot write {}: {error}", self.path.display());
        if !mem::replace(&mut self.failing, true) {
            self.warn(format!("{cause}. Calls are not affected; new events and holds stay in memory until it works"));
        }
        cause
    }

    fn warn(&self, warning: String) {
        let warnings = &mut self.inbox.lock().warnings;
        if warnings.len() < MAX_WARNINGS {
            warnings.push(warning);
        }
    }
}
