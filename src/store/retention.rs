//! Deletes history that is too old, or that does not fit.
//!
//! Every table is cut at the same time, so that what is left tells a whole story. Holds are never deleted here: only a
//! reset or their own expiry ends them.

use chrono::{DateTime, TimeDelta, Utc};
use rusqlite::Connection;

use super::calls;
use super::database::{Database, StoreError, number, signed};
use crate::config;
use crate::history::{Millis, millis};

pub const CATALOG_RETENTION: TimeDelta = TimeDelta::days(30);
/// When the history is too large, this share of its span goes at a time.
const TRIM_SHARE: i64 = 50;
const MAX_TRIM_ROUNDS: usize = 500;

/// Each of these deletes what is older than `?1`. A new table of history needs a line here.
const DELETIONS: &[&str] = &[
    "DELETE FROM events WHERE at_micros < ?1 * 1000",
    "DELETE FROM calls WHERE seq IN (SELECT seq FROM call_zones CROSS JOIN calls ON seq BETWEEN first_seq AND last_seq
                                     WHERE from_ms < ?1 AND at_ms < ?1)",
    "DELETE FROM call_totals WHERE zone IN (SELECT first_seq FROM call_zones WHERE to_ms < ?1)",
    "DELETE FROM call_zones WHERE to_ms < ?1",
    "DELETE FROM samples WHERE to_ms < ?1",
    // The newest run stays however old it seems, since its supervisor may go on adding to it.
    "DELETE FROM runs WHERE to_ms < ?1 AND id < (SELECT max(id) FROM runs)",
    "UPDATE runs SET from_ms = min(?1, to_ms) WHERE from_ms < ?1",
    "DELETE FROM spells WHERE to_ms < ?1 OR run NOT IN (SELECT id FROM runs)",
    "DELETE FROM frames WHERE seq IN (SELECT seq FROM frames WHERE at_ms < ?1 AND run NOT IN (SELECT id FROM runs))",
    // A frame is needed until a later full one makes up for it.
    "DELETE FROM frames WHERE seq IN (
         SELECT frames.seq FROM (SELECT run, max(seq) AS full_seq FROM frames WHERE is_full AND at_ms <= ?1 GROUP BY run)
         CROSS JOIN frames USING (run) WHERE at_ms <= ?1 AND frames.seq < full_seq)",
];

/// Each of these deletes what nothing refers to any more.
const SWEEPS: &[&str] = &[
    "DELETE FROM stderr WHERE spell NOT IN (SELECT id FROM spells)",
    "DELETE FROM names WHERE last_zone
         < coalesce((SELECT min(first_seq) FROM call_zones), (SELECT min(seq) FROM calls), last_zone + 1)",
];

const USED: &str = "SELECT (page_count - freelist_count) * page_size
                    FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
const FILE_SIZE: &str = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
const CATALOGS: &str = "SELECT sum(length(body)) FROM catalogs";
const OLDEST: &str = "SELECT min(at) FROM (SELECT min(at_micros) / 1000 AS at FROM events
                      UNION ALL SELECT min(from_ms) FROM runs UNION ALL SELECT min(to_ms) FROM call_zones)";
/// After the clock has been set back, the newest records are later than the present.
const NEWEST: &str =
    "SELECT max(at) FROM (SELECT max(at_micros) / 1000 AS at FROM events UNION ALL SELECT max(to_ms) FROM runs)";

impl Database {
    pub fn expire(&mut self, now: DateTime<Utc>, limits: config::History) -> Result<(), StoreError> {
        let transaction = self.connection.transaction()?;
        delete_before(&transaction, now.timestamp_millis().saturating_sub(millis(limits.keep)))?;
        transaction
            .execute("DELETE FROM catalogs WHERE at_micros < ?", [(now - CATALOG_RETENTION).timestamp_micros()])?;
        Ok(transaction.commit()?)
    }

    /// Drops the oldest until the rest fits. Their pages are used again, so the file stops growing.
    pub fn trim(&mut self, limits: config::History) -> Result<(), StoreError> {
        let max_size = signed(limits.max_size);
        if number(&self.connection, FILE_SIZE)? <= max_size.min(self.max_catalog_bytes) {
            return Ok(());
        }
        let transaction = self.connection.transaction()?;
        let drop_catalog = "DELETE FROM catalogs WHERE rowid = (SELECT min(rowid) FROM catalogs)";
        while number(&transaction, CATALOGS)? > self.max_catalog_bytes && transaction.execute(drop_catalog, [])? > 0 {}
        let allowed = max_size.saturating_add(number(&transaction, CATALOGS)?);
        drop_oldest(&transaction, allowed)?;
        transaction.commit()?;
        // The file is this much too large only if the limit has been lowered, or after one huge write.
        let (used, file_size) = (number(&self.connection, USED)?, number(&self.connection, FILE_SIZE)?);
        if used <= allowed && file_size > allowed.saturating_add(allowed / 4) {
            self.connection.execute_batch("VACUUM")?;
        }
        Ok(())
    }
}

fn drop_oldest(connection: &Connection, allowed: i64) -> rusqlite::Result<()> {
    let mut cutoff = Millis::MIN;
    for _ in 0..MAX_TRIM_ROUNDS {
        if number(connection, USED)? <= allowed {
            break;
        }
        let (oldest, newest) = (number(connection, OLDEST)?.max(cutoff), number(connection, NEWEST)?);
        if oldest >= newest {
            break;
        }
        cutoff = oldest + (newest - oldest) / TRIM_SHARE + 1;
        delete_before(connection, cutoff)?;
    }
    Ok(())
}

fn delete_before(connection: &Connection, cutoff: Millis) -> rusqlite::Result<()> {
    calls::close_zone_begun_before(connection, cutoff)?;
    DELETIONS.iter().try_for_each(|deletion| connection.execute(deletion, [cutoff]).map(drop))?;
    SWEEPS.iter().try_for_each(|sweep| connection.execute(sweep, []).map(drop))
}
