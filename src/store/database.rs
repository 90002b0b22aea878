//! Reads and writes the database's tables.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use chrono::{DateTime, Utc};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags, Params, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::batch::Batch;
use super::records::{self, LastFrame};
use super::retention::CATALOG_RETENTION;
use super::{Loaded, calls, schema};
use crate::history::frame::FrameError;
use crate::model::ServerName;
use crate::snapshot::saved::{SavedAgentHold, SavedEvent, SavedHold};
use crate::snapshot::{Event, EventQuery, RECENT_EVENTS};

/// Past this, the oldest go.
const MAX_CATALOG_BYTES: i64 = 64 << 20;
/// A copy of a larger file would keep the holds off the disk for too long.
const MAX_COPIED_BYTES: i64 = 256 << 20;
/// How long a write waits for someone who is reading the file with another program.
const BUSY_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a reader waits for a write, which is slow when much is deleted at once.
const READER_BUSY_TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("it is from a newer release (schema version {0})")]
    Newer(u32),
    #[error("{0}")]
    Damaged(rusqlite::Error),
    /// The file may be sound, but the disk is full, a permission is missing or it is locked.
    #[error("{0}")]
    Unusable(String),
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => Self::Damaged(error),
            _ => Self::Unusable(error.to_string()),
        }
    }
}

macro_rules! unusable {
    ($($error:ty),+) => {
        $(impl From<$error> for StoreError {
            fn from(error: $error) -> Self {
                Self::Unusable(error.to_string())
            }
        })+
    };
}

unusable!(serde_json::Error, std::io::Error, FrameError);

pub struct Database {
    pub(super) connection: Connection,
    pub(super) max_catalog_bytes: i64,
    pub(super) last_frame: Option<LastFrame>,
}

impl Database {
    pub fn open(path: &Path) -> Result<Self, StoreError> {
        // SQLite would let everyone read a new file. If this fails, so does SQLite, and says why.
        let _ = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
        let mut connection = Connection::open(path)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        // A newer release may use a write-ahead log, and merely closing its file must not change it.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        schema::migrate(&mut connection, schema::MIGRATIONS)?;
        // With a rollback journal, unlike a write-ahead log, the holds can still be read on a full disk.
        connection
            .execute_batch("PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = FULL; PRAGMA cache_size = -128")?;
        Ok(Self::with(connection))
    }

    /// This is not read-only, because SQLite may have to roll back the write of a supervisor that was killed.
    pub fn open_to_read(path: &Path) -> Result<Self, StoreError> {
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(path, flags)?;
        connection.busy_timeout(READER_BUSY_TIMEOUT)?;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        // A full disk must not keep the past from being read.
        connection.execute_batch("PRAGMA temp_store = MEMORY; PRAGMA cache_size = -512")?;
        schema::stand_in(&connection)?;
        Ok(Self::with(connection))
    }

    /// Reads a file that another program has locked, or that cannot be written, as it now stands. Nothing is changed.
    pub fn peek(path: &Path, now: DateTime<Utc>) -> Result<Loaded, StoreError> {
        let uri = url::Url::from_file_path(path).map_err(|()| StoreError::Unusable("its path is relative".into()))?;
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
        let connection = Connection::open_with_flags(format!("{uri}?immutable=1"), flags)?;
        connection.execute_batch("PRAGMA temp_store = MEMORY")?;
        schema::stand_in(&connection)?;
        Self::with(connection).load(now)
    }

    /// Writes all that this holds to a new file. It works even if this one has been deleted.
    pub fn copy_to(&self, path: &Path) -> Result<(), StoreError> {
        let used = "SELECT (page_count - freelist_count) * page_size
                    FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
        if number(&self.connection, used)? > MAX_COPIED_BYTES {
            return Err(StoreError::Unusable("it was too large to copy".into()));
        }
        let draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        self.connection.execute("VACUUM INTO CAST(? AS TEXT)", [draft.path().as_os_str().as_encoded_bytes()])?;
        draft.as_file().sync_all()?;
        draft.persist_noclobber(path).map_err(std::io::Error::from)?;
        Ok(())
    }

    /// SQLite keeps this in memory, and what does not fit there in a file that has no name.
    pub fn temporary() -> Result<Self, StoreError> {
        let mut connection = Connection::open("")?;
        connection.execute_batch("PRAGMA cache_size = -32768")?;
        schema::migrate(&mut connection, schema::MIGRATIONS)?;
        Ok(Self::with(connection))
    }

    fn with(connection: Connection) -> Self {
        Self { connection, max_catalog_bytes: MAX_CATALOG_BYTES, last_frame: None }
    }

    pub fn load(&self, now: DateTime<Utc>) -> Result<Loaded, StoreError> {
        let since = now - CATALOG_RETENTION;
        let mut catalogs = self.connection.prepare("SELECT key, body FROM catalogs WHERE at_micros >= ?")?;
        let catalogs = catalogs.query_map([since.timestamp_micros()], |row| Ok((row.get(0)?, row.get(1)?)))?;
        let mut known_good = self.connection.prepare("SELECT server, json FROM known_good")?;
        let known_good = known_good.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?;
        Ok(Loaded {
            known_good: known_good.collect::<Result<_, _>>()?,
            next_seq: unsigned(number(&self.connection, "SELECT max(seq) FROM sqlite_sequence WHERE name = 'events'")?)
                + 1,
            recent: self.events(&EventQuery { limit: RECENT_EVENTS, ..EventQuery::default() })?,
            holds: self.documents::<SavedHold, _>("SELECT json FROM holds", [])?,
            agent_holds: self.documents::<SavedAgentHold, _>("SELECT json FROM agent_holds", [])?,
            catalogs: catalogs.collect::<Result<_, _>>()?,
            earlier: records::load_earlier(&self.connection)?,
            last_call_id: self.last_call_id()?,
            warnings: Vec::new(),
        })
    }

    fn last_call_id(&self) -> rusqlite::Result<u64> {
        let unzoned = format!("SELECT max(id) FROM calls WHERE seq >= {}", calls::first_unzoned(&self.connection)?);
        let zoned = number(&self.connection, "SELECT max(highest_id) FROM call_zones")?;
        Ok(unsigned(zoned.max(number(&self.connection, &unzoned)?)))
    }

    pub fn write(&mut self, batch: &Batch, now: DateTime<Utc>) -> Result<(), StoreError> {
        let transaction = self.connection.transaction()?;
        batch.events.iter().try_for_each(|event| write_event(&transaction, event))?;
        if let Some(holds) = &batch.holds {
            replace_documents(&transaction, "holds", holds.iter().map(SavedHold::from))?;
        }
        if let Some(holds) = &batch.agent_holds {
            replace_documents(&transaction, "agent_holds", holds.iter().map(SavedAgentHold::from))?;
        }
        for (key, body) in &batch.catalogs {
            transaction.execute("DELETE FROM catalogs WHERE key = ?", [key])?;
            if let Some(body) = body {
                transaction
                    .execute("INSERT INTO catalogs VALUES (?, ?, ?)", params![key, now.timestamp_micros(), body])?;
            }
        }
        for (server, record) in &batch.known_good {
            match record {
                Some(json) => transaction.execute("INSERT OR REPLACE INTO known_good VALUES (?, ?)", [server, json])?,
                None => transaction.execute("DELETE FROM known_good WHERE server = ?", [server])?,
            };
        }
        let mut last_frame = self.last_frame.clone();
        records::write(&transaction, &batch.records, &mut last_frame)?;
        transaction.commit()?;
        self.last_frame = last_frame;
        Ok(())
    }

    pub fn events(&self, query: &EventQuery) -> Result<Vec<Event>, StoreError> {
        // SQLite uses the index only if the comparison stands alone.
        let server = if query.server.is_some() { "server = ?1" } else { "?1 IS NULL" };
        // The plus keeps SQLite from using the index of times, after which it would have to sort all that matches.
        let order = if query.after.is_some() { "ASC" } else { "DESC" };
        let sql = format!(
            "SELECT json FROM events WHERE {server} AND (?2 IS NULL OR kind = ?2) AND +at_micros BETWEEN ?3 AND ?7
             AND (?8 = '[]' OR kind IN (SELECT value FROM json_each(?8))) AND seq > ?4 AND seq < ?5 ORDER BY seq {order} LIMIT ?6"
        );
        let mut events = self.documents::<SavedEvent, Event>(
            &sql,
            params![
                query.server.as_ref().map(ServerName::as_str),
                query.kind.map(|kind| kind.as_str()),
                query.since.map_or(i64::MIN, |since| since.timestamp_micros()),
                query.after.map_or(-1, signed),
                query.before.map_or(i64::MAX, signed),
                signed(query.limit as u64),
                query.until.map_or(i64::MAX, |until| until.timestamp_micros()),
                serde_json::to_string(&query.kinds)?,
            ],
        )?;
        events.sort_by_key(|event| event.seq);
        Ok(events)
    }

    /// One row that cannot be read does not cost the others.
    pub(super) fn documents<Saved: DeserializeOwned + Into<T>, T>(
        &self,
        sql: &str,
        params: impl Params,
    ) -> rusqlite::Result<Vec<T>> {
        let mut statement = self.connection.prepare(sql)?;
        let parse = |row: &rusqlite::Row| {
            Ok(row.get_ref(0)?.as_bytes().ok().and_then(|json| serde_json::from_slice(json).ok()).map(Saved::into))
        };
        statement.query_map(params, parse)?.filter_map(Result::transpose).collect()
    }
}

fn replace_documents(
    connection: &Connection,
    table: &str,
    documents: impl Iterator<Item = impl Serialize>,
) -> Result<(), StoreError> {
    connection.execute(&format!("DELETE FROM {table}"), [])?;
    for document in documents {
        connection.execute(&format!("INSERT INTO {table} VALUES (?)"), [serde_json::to_string(&document)?])?;
    }
    Ok(())
}

pub fn write_event(connection: &Connection, event: &Event) -> Result<(), StoreError> {
    let json = serde_json::to_string(&SavedEvent::from(event))?;
    let server = event.server.as_ref().map(ServerName::as_str);
    let values = params![signed(event.seq), event.at.timestamp_micros(), server, event.kind.as_str(), json];
    connection.execute("INSERT OR REPLACE INTO events VALUES (?, ?, ?, ?, ?)", values)?;
    Ok(())
}

/// Runs a query that gives one number. Null is taken as 0.
pub fn number(connection: &Connection, sql: &str) -> rusqlite::Result<i64> {
    connection.query_row(sql, [], |row| row.get::<_, Option<i64>>(0)).map(Option::unwrap_or_default)
}

pub fn unsigned(number: i64) -> u64 {
    u64::try_from(number).unwrap_or(0)
}

pub fn signed(number: u64) -> i64 {
    i64::try_from(number).unwrap_or(i64::MAX)
}
