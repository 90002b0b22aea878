//! The tables, and how an older file gets them.

use rusqlite::Connection;

use super::database::StoreError;

/// A file's version is how many of these it has had. Add to the end, and never edit one that has been released.
pub const MIGRATIONS: &[&str] = &[EVENTS_HOLDS_AND_CATALOGS, THE_PAST, AGENT_HOLDS, KNOWN_GOOD];

const EVENTS_HOLDS_AND_CATALOGS: &str = "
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
";

/// A column that ends in `_ms` is a time on the wall clock. The columns that most searches read come first.
const THE_PAST: &str = "
    CREATE INDEX events_by_time ON events (at_micros);

    CREATE TABLE runs (id INTEGER PRIMARY KEY, from_ms INTEGER NOT NULL, to_ms INTEGER NOT NULL);
    CREATE TABLE spells (
        id INTEGER PRIMARY KEY, run INTEGER NOT NULL, server TEXT NOT NULL, standing TEXT NOT NULL,
        from_ms INTEGER NOT NULL, to_ms INTEGER,
        incident INTEGER, opened_as INTEGER, planned INTEGER, lead_ms INTEGER, instance TEXT, cause TEXT
    );
    CREATE INDEX spells_by_incident ON spells (incident) WHERE incident IS NOT NULL;
    CREATE INDEX spells_by_first_incident ON spells (opened_as) WHERE opened_as IS NOT NULL;
    CREATE TABLE stderr (spell INTEGER NOT NULL, at_ms INTEGER NOT NULL, text TEXT NOT NULL);
    CREATE INDEX stderr_by_spell ON stderr (spell);

    CREATE TABLE frames (
        seq INTEGER PRIMARY KEY, run INTEGER NOT NULL, at_ms INTEGER NOT NULL,
        is_full INTEGER NOT NULL, is_change INTEGER NOT NULL, version INTEGER NOT NULL, body BLOB NOT NULL
    );
    CREATE INDEX frames_by_time ON frames (at_ms, run, is_full, is_change);
    CREATE TABLE samples (from_ms INTEGER NOT NULL, to_ms INTEGER NOT NULL, usage BLOB NOT NULL);
    CREATE INDEX samples_by_time ON samples (to_ms);

    -- A row with no id stands for `count` calls of a flood. Each name, reason, sentence and error is an id in `names`.
    CREATE TABLE calls (
        seq INTEGER PRIMARY KEY AUTOINCREMENT, at_ms INTEGER NOT NULL, outcome INTEGER NOT NULL, count INTEGER NOT NULL,
        server INTEGER, agent INTEGER NOT NULL, waited_us INTEGER NOT NULL, took_us INTEGER NOT NULL, id INTEGER,
        instance INTEGER, method INTEGER NOT NULL, tool INTEGER, delivered INTEGER NOT NULL,
        reason INTEGER, code INTEGER, sentence INTEGER, error INTEGER, trace_id BLOB
    );
    CREATE INDEX failed_calls ON calls (seq, agent, server) WHERE outcome != 0;
    CREATE TABLE names (id INTEGER PRIMARY KEY, text TEXT NOT NULL UNIQUE, last_zone INTEGER NOT NULL);
    CREATE TABLE call_zones (
        first_seq INTEGER PRIMARY KEY, last_seq INTEGER NOT NULL, from_ms INTEGER NOT NULL, to_ms INTEGER NOT NULL,
        lowest_id INTEGER, highest_id INTEGER
    );
    CREATE TABLE call_totals (
        zone INTEGER, server INTEGER, calls INTEGER NOT NULL, ok INTEGER NOT NULL, cancelled INTEGER NOT NULL,
        latencies BLOB NOT NULL, PRIMARY KEY (zone, server)
    ) WITHOUT ROWID;
";

const AGENT_HOLDS: &str = "CREATE TABLE agent_holds (json TEXT NOT NULL);";

const KNOWN_GOOD: &str = "CREATE TABLE known_good (server TEXT PRIMARY KEY, json TEXT NOT NULL);";

fn version(connection: &Connection) -> rusqlite::Result<u32> {
    connection.pragma_query_value(None, "user_version", |row| row.get(0))
}

/// Gives a reader of an older file empty stand-ins for the tables that it lacks. The file is not changed, since the
/// release that wrote it may be started again.
pub fn stand_in(connection: &Connection) -> Result<(), StoreError> {
    let version = version(connection)?;
    let missing = MIGRATIONS.get(version as usize..).ok_or(StoreError::Newer(version))?;
    for statement in missing.iter().flat_map(|migration| migration.split(';')) {
        if statement.contains("CREATE TABLE") {
            connection.execute_batch(&statement.replace("CREATE TABLE", "CREATE TEMP TABLE"))?;
        }
    }
    Ok(())
}

/// Applies all the migrations that are missing, or none of them.
pub fn migrate(connection: &mut Connection, migrations: &[&str]) -> Result<(), StoreError> {
    let version = version(connection)?;
    let missing = migrations.get(version as usize..).ok_or(StoreError::Newer(version))?;
    if !missing.is_empty() {
        let transaction = connection.transaction()?;
        missing.iter().try_for_each(|migration| transaction.execute_batch(migration))?;
        transaction.pragma_update(None, "user_version", migrations.len() as u32)?;
        transaction.commit()?;
    }
    Ok(())
}
