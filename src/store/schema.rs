//! The tables, and how an older file gets them.

use rusqlite::Connection;

use super::database::StoreError;

/// A file's version is how many of these it has had. Add to the end, and never edit one that has been released.
pub const MIGRATIONS: &[&str] = &["
    CREATE TABLE events (
        seq INTEGER PRIMARY KEY AUTOINCREMENT,
        at_micros INTEGER NOT NULL,
        server TEXT,
        kind TEXT NOT NULL,
        json TEXT NOT NULL
    );
    CREATE INDEX events_by_server ON events (server);
    CREATE TABLE holds (json TEXT NOT NULL);
    CREATE TABLE catalogs (key TEXT PRIMARY KEY, at_micros INTEGER NOT NULL, body BLOB NOT NULL);
"];

/// Applies all the migrations that are missing, or none of them.
pub fn migrate(connection: &mut Connection, migrations: &[&str]) -> Result<(), StoreError> {
    let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    let missing = migrations.get(version as usize..).ok_or(StoreError::Newer(version))?;
    if !missing.is_empty() {
        let transaction = connection.transaction()?;
        missing.iter().try_for_each(|migration| transaction.execute_batch(migration))?;
        transaction.pragma_update(None, "user_version", migrations.len() as u32)?;
        transaction.commit()?;
    }
    Ok(())
}
