//! Reads and writes the database's tables.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, Params, params};
use serde::de::DeserializeOwned;

use super::batch::Batch;
use super::{Loaded, schema};
use crate::model::ServerName;
use crate::snapshot::saved::{SavedEvent, SavedHold};
use crate::snapshot::{Event, EventQuery, RECENT_EVENTS};

const RETENTION: TimeDelta = TimeDelta::days(30);
/// Past either of these, the oldest go.
const MAX_EVENT_BYTES: i64 = 64 << 20;
const MAX_CATALOG_BYTES: i64 = 64 << 20;
/// How long a write waits for someone who is reading the file with another program.
const BUSY_TIMEOUT: Duration = Duration::from_secs(1);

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

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> Self {
        Self::Unusable(error.to_string())
    }
}

pub struct Database {
    pub(super) connection: Connection,
    pub(super) max_event_bytes: i64,
    pub(super) max_catalog_bytes: i64,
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
        Ok(Self { connection, max_event_bytes: MAX_EVENT_BYTES, max_catalog_bytes: MAX_CATALOG_BYTES })
    }

    pub fn load(&self, now: DateTime<Utc>) -> Result<Loaded, StoreError> {
        let since = now - RETENTION;
        let mut catalogs = self.connection.prepare("SELECT key, body FROM catalogs WHERE at_micros >= ?")?;
        let catalogs = catalogs.query_map([since.timestamp_micros()], |row| Ok((row.get(0)?, row.get(1)?)))?;
        Ok(Loaded {
            next_seq: self.number("SELECT max(seq) FROM sqlite_sequence WHERE name = 'events'")?.unsigned_abs() + 1,
            recent: self.events(&EventQuery { since: Some(since), limit: RECENT_EVENTS, ..EventQuery::default() })?,
            holds: self.documents::<SavedHold, _>("SELECT json FROM holds", [])?,
            catalogs: catalogs.collect::<Result<_, _>>()?,
            warnings: Vec::new(),
        })
    }

    pub fn write(&mut self, batch: &Batch, now: DateTime<Utc>) -> Result<(), StoreError> {
        let transaction = self.connection.transaction()?;
        let mut insert = transaction.prepare("INSERT OR REPLACE INTO events VALUES (?, ?, ?, ?, ?)")?;
        for event in &batch.events {
            let (at, json) = (event.at.timestamp_micros(), serde_json::to_string(&SavedEvent::from(&**event))?);
            insert.execute(params![
                signed(event.seq),
                at,
                event.server.as_ref().map(ServerName::as_str),
                event.kind.as_str(),
                json
            ])?;
        }
        drop(insert);
        if let Some(holds) = &batch.holds {
            transaction.execute("DELETE FROM holds", [])?;
            for hold in holds {
                transaction
                    .execute("INSERT INTO holds VALUES (?)", [serde_json::to_string(&SavedHold::from(hold))?])?;
            }
        }
        for (key, body) in &batch.catalogs {
            transaction.execute("DELETE FROM catalogs WHERE key = ?", [key])?;
            if let Some(body) = body {
                transaction
                    .execute("INSERT INTO catalogs VALUES (?, ?, ?)", params![key, now.timestamp_micros(), body])?;
            }
        }
        Ok(transaction.commit()?)
    }

    pub fn events(&self, query: &EventQuery) -> Result<Vec<Event>, StoreError> {
        // SQLite uses the index only if the comparison stands alone.
        let server = if query.server.is_some() { "server = ?1" } else { "?1 IS NULL" };
        let order = if query.after.is_some() { "ASC" } else { "DESC" };
        let sql = format!(
            "SELECT json FROM events WHERE {server} AND (?2 IS NULL OR kind = ?2) AND at_micros >= ?3
             AND seq > ?4 AND seq < ?5 ORDER BY seq {order} LIMIT ?6"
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
            ],
        )?;
        events.sort_by_key(|event| event.seq);
        Ok(events)
    }

    /// Holds are never too old: only a reset or their own expiry ends them.
    pub fn expire(&self, now: DateTime<Utc>) -> Result<(), StoreError> {
        let cutoff = [(now - RETENTION).timestamp_micros()];
        self.connection.execute("DELETE FROM events WHERE at_micros < ?", cutoff)?;
        self.connection.execute("DELETE FROM catalogs WHERE at_micros < ?", cutoff)?;
        Ok(())
    }

    /// Drops the oldest until the rest fit. Their pages are used again, so the file stops growing.
    pub fn trim(&self) -> Result<(), StoreError> {
        const USED: &str = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
        const CATALOGS: &str = "SELECT sum(length(body)) FROM catalogs";
        const DROP_CATALOG: &str = "DELETE FROM catalogs WHERE rowid = (SELECT min(rowid) FROM catalogs)";
        const DROP_EVENTS: &str = "DELETE FROM events WHERE seq IN (SELECT seq FROM events ORDER BY seq LIMIT (SELECT count(*) / 10 + 1 FROM events))";

        if self.number(USED)? > self.max_event_bytes.min(self.max_catalog_bytes) {
            while self.number(CATALOGS)? > self.max_catalog_bytes && self.connection.execute(DROP_CATALOG, [])? > 0 {}
            let allowed = self.max_event_bytes + self.number(CATALOGS)?;
            while self.number(USED)? > allowed && self.connection.execute(DROP_EVENTS, [])? > 0 {}
        }
        Ok(())
    }

    fn number(&self, sql: &str) -> rusqlite::Result<i64> {
        self.connection.query_row(sql, [], |row| row.get::<_, Option<i64>>(0)).map(Option::unwrap_or_default)
    }

    /// One row that cannot be read does not cost the others.
    fn documents<Saved: DeserializeOwned + Into<T>, T>(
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

fn signed(number: u64) -> i64 {
    i64::try_from(number).unwrap_or(i64::MAX)
}
