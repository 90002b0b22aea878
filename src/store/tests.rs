use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::LazyLock;

use chrono::{DateTime, SubsecRound, TimeDelta, Utc};
use rusqlite::Connection;
use tempfile::TempDir;

use super::batch::MAX_UNSAVED_EVENTS;
use super::database::{Database, StoreError};
use super::*;
use crate::model::InstanceKey;
use crate::snapshot::EventKind;

fn place() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("history.db");
    (folder, path)
}

/// Odd ones are evictions of `a`, and even ones starts of `b`. Each is a second after the last.
fn event(seq: u64) -> Arc<Event> {
    let (server, kind) = [("b", EventKind::Started), ("a", EventKind::Evicted)][seq as usize % 2];
    static FIRST: LazyLock<DateTime<Utc>> = LazyLock::new(|| Utc::now().trunc_subsecs(0) - TimeDelta::days(1));
    let at = *FIRST + TimeDelta::seconds(seq as i64);
    Arc::new(Event { seq, at, ..Event::about(&InstanceKey::shared(server), kind, "it's \"so\"; --") })
}

fn hold() -> Hold {
    Hold {
        server: "a".into(),
        tool: None,
        by: "root".into(),
        reason: None,
        at: event(0).at,
        until: None,
        drained: true,
    }
}

fn batch(seqs: impl Iterator<Item = u64>) -> Batch {
    Batch { events: seqs.map(event).collect(), ..Batch::default() }
}

fn all() -> EventQuery {
    EventQuery { limit: usize::MAX, ..EventQuery::default() }
}

fn seqs(events: &[Event]) -> Vec<u64> {
    events.iter().map(|event| event.seq).collect()
}

fn files_set_aside(folder: &TempDir) -> Vec<Vec<u8>> {
    let files = fs::read_dir(folder).unwrap().map(|file| file.unwrap().path());
    files.filter(|file| file.to_string_lossy().contains(".damaged-")).map(|file| fs::read(file).unwrap()).collect()
}

#[tokio::test]
async fn what_was_flushed_is_there_for_the_next_run_and_for_nobody_else() {
    let (_folder, path) = place();
    let (store, first) = Store::open(&path);
    assert_eq!((first.next_seq, first.warnings), (1, vec![]));
    (1..=300).for_each(|seq| store.record(event(seq)));
    store.set_holds(vec![hold()]);
    store.put_catalog("kept", vec![0, 255]);
    store.put_catalog("dropped", vec![1]);
    store.flush().await.unwrap();
    store.forget_catalog("dropped");
    store.flush().await.unwrap();

    let (_, loaded) = Store::open(&path);
    assert_eq!((loaded.next_seq, seqs(&loaded.recent)), (301, (101..=300).collect()));
    assert_eq!(loaded.recent[0], *event(101));
    assert_eq!((loaded.holds, loaded.catalogs), (vec![hold()], vec![("kept".to_owned(), vec![0, 255])]));
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
}

#[tokio::test]
async fn a_query_gets_the_same_answer_from_disk_and_from_memory() {
    let (folder, path) = place();
    for path in [path, folder.path().join("missing/history.db")] {
        let (store, _) = Store::open(&path);
        (1..=9).for_each(|seq| store.record(event(seq)));
        for (query, expected) in [
            (EventQuery { limit: 2, ..all() }, vec![8, 9]),
            (EventQuery { limit: 2, after: Some(3), ..all() }, vec![4, 5]),
            (EventQuery { limit: 2, before: Some(7), server: Some("a".into()), ..all() }, vec![3, 5]),
            (EventQuery { kind: Some(EventKind::Started), since: Some(event(6).at), ..all() }, vec![6, 8]),
            (
                EventQuery { kinds: vec![EventKind::Evicted, EventKind::Ready], until: Some(event(4).at), ..all() },
                vec![1, 3],
            ),
            (EventQuery { server: Some("' OR ''='".into()), ..all() }, vec![]),
            (EventQuery { after: Some(u64::MAX), ..all() }, vec![]),
        ] {
            assert_eq!(seqs(&store.events(query.clone()).await.unwrap()), expected, "{query:?}");
        }
    }
}

#[tokio::test]
async fn while_nothing_can_be_written_the_newest_events_and_every_hold_wait_in_memory() {
    let (folder, _) = place();
    let path = folder.path().join("missing/history.db");
    let (store, loaded) = Store::open(&path);
    assert!(loaded.warnings[0].contains("stay in memory"), "{loaded:?}");
    store.set_holds(vec![hold()]);
    (1..=MAX_UNSAVED_EVENTS as u64 + 5).for_each(|seq| store.record(event(seq)));
    assert!(store.flush().await.unwrap_err().contains("cannot write"));
    assert_eq!(store.take_warnings(), [""; 0]);

    fs::create_dir(path.parent().unwrap()).unwrap();
    store.flush().await.unwrap();
    assert_eq!(store.take_warnings(), ["history is being saved again, with 5 events lost"]);
    assert_eq!(seqs(&store.events(EventQuery { after: Some(0), limit: 1, ..all() }).await.unwrap()), [6]);
    assert_eq!(Store::open(&path).1.holds, [hold()]);
}

#[test]
fn a_full_disk_is_not_taken_for_damage_and_loses_nothing_already_written() {
    let (_folder, path) = place();
    let mut database = Database::open(&path).unwrap();
    database.write(&Batch { holds: Some(vec![hold()]), ..batch(1..3) }, Utc::now()).unwrap();
    database.connection.execute_batch("PRAGMA max_page_count = 1").unwrap();
    let error = database.write(&Batch { holds: Some(vec![]), ..batch(3..500) }, Utc::now()).unwrap_err();
    assert!(matches!(&error, StoreError::Unusable(cause) if cause.contains("full")), "{error:?}");
    let loaded = database.load(Utc::now()).unwrap();
    assert_eq!((seqs(&loaded.recent), loaded.holds), (vec![1, 2], vec![hold()]));
}

#[tokio::test]
async fn a_damaged_file_is_set_aside_whole_and_history_starts_again() {
    let (folder, path) = place();
    fs::write(&path, [b'x'; 5000]).unwrap();
    let (store, loaded) = Store::open(&path);
    assert!(loaded.warnings[0].contains("holds and remembered lists are lost"), "{loaded:?}");
    store.record(event(1));
    store.flush().await.unwrap();
    assert_eq!(files_set_aside(&folder), [[b'x'; 5000]]);
    assert_eq!(Store::open(&path).1.next_seq, 2);
}

#[tokio::test]
async fn damage_that_comes_while_we_run_does_not_cost_the_holds() {
    let (folder, path) = place();
    let (store, _) = Store::open(&path);
    store.set_holds(vec![hold()]);
    store.flush().await.unwrap();
    fs::write(&path, [b'x'; 5000]).unwrap();
    store.record(event(1));
    store.flush().await.unwrap();
    assert!(store.take_warnings()[0].contains("was set aside"));
    let (_, loaded) = Store::open(&path);
    assert_eq!((seqs(&loaded.recent), loaded.holds, files_set_aside(&folder).len()), (vec![1], vec![hold()], 1));
}

#[tokio::test]
async fn a_file_that_is_deleted_comes_back_whole_and_one_that_is_emptied_with_the_holds() {
    let (_folder, path) = place();
    let (store, _) = Store::open(&path);
    store.set_holds(vec![hold()]);
    store.put_catalog("kept", vec![1]);
    store.change(|batch| drop(batch.known_good.insert("pinned".into(), Some("{}".into()))));
    store.record(event(1));
    store.flush().await.unwrap();

    fs::remove_file(&path).unwrap();
    store.record(event(2));
    store.mend();
    store.flush().await.unwrap();
    let (_, loaded) = Store::open(&path);
    assert_eq!((seqs(&loaded.recent), loaded.holds, loaded.catalogs.len()), (vec![1, 2], vec![hold()], 1));
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);

    fs::write(&path, "").unwrap();
    store.mend();
    store.flush().await.unwrap();
    let (_, loaded) = Store::open(&path);
    assert_eq!((loaded.holds, loaded.known_good.len()), (vec![hold()], 1));
}

#[tokio::test]
async fn a_file_that_is_locked_at_boot_gives_its_holds_at_once_and_is_written_when_it_is_free() {
    let (_folder, path) = place();
    Database::open(&path).unwrap().write(&Batch { holds: Some(vec![hold()]), ..batch(1..3) }, Utc::now()).unwrap();
    let other = Connection::open(&path).unwrap();
    other.execute_batch("BEGIN EXCLUSIVE").unwrap();
    let (store, loaded) = Store::open(&path);
    assert!(loaded.warnings[0].contains("locked"), "{loaded:?}");
    assert_eq!((loaded.next_seq, loaded.holds), (3, vec![hold()]));

    store.record(event(3));
    drop(other);
    store.flush().await.unwrap();
    let (_, loaded) = Store::open(&path);
    assert_eq!((seqs(&loaded.recent), loaded.holds), (vec![1, 2, 3], vec![hold()]));
}

#[tokio::test]
async fn a_newer_releases_file_is_left_untouched() {
    let (folder, path) = place();
    Connection::open(&path).unwrap().execute_batch("PRAGMA journal_mode = WAL; PRAGMA user_version = 99").unwrap();
    let before = fs::read(&path).unwrap();
    let (store, loaded) = Store::open(&path);
    assert!(loaded.warnings[0].contains("newer release (schema version 99)"), "{loaded:?}");
    store.record(event(1));
    assert!(store.flush().await.is_err());
    assert_eq!(seqs(&store.events(all()).await.unwrap()), [1]);
    assert!(fs::read(&path).unwrap() == before && files_set_aside(&folder).is_empty());
}

#[test]
fn migrations_keep_the_data_and_apply_wholly_or_not_at_all() {
    let (_folder, path) = place();
    let mut database = Database::open(&path).unwrap();
    database.write(&batch(1..3), Utc::now()).unwrap();
    let next = [schema::MIGRATIONS, &["ALTER TABLE events ADD COLUMN extra TEXT"]].concat();
    assert!(schema::migrate(&mut database.connection, &[&next[..], &["NOT SQL"]].concat()).is_err());
    assert!(Database::open(&path).is_ok());
    for _ in 0..2 {
        schema::migrate(&mut database.connection, &next).unwrap();
    }
    assert_eq!(seqs(&database.events(&all()).unwrap()), [1, 2]);
    assert!(matches!(Database::open(&path), Err(StoreError::Newer(_))));
}

#[test]
fn after_thirty_days_only_holds_and_the_numbering_are_left() {
    let (_folder, path) = place();
    let (mut database, written) = (Database::open(&path).unwrap(), event(1).at);
    let catalogs = [("a".to_owned(), Some(vec![1]))].into();
    database.write(&Batch { holds: Some(vec![hold()]), catalogs, ..batch(1..2) }, written).unwrap();
    let mut left_after = |age| {
        database.expire(written + age, config::History::default()).unwrap();
        let loaded = database.load(written).unwrap();
        (loaded.recent.len(), loaded.catalogs.len(), loaded.holds.len(), loaded.next_seq)
    };
    assert_eq!(left_after(TimeDelta::days(30)), (1, 1, 1, 2));
    assert_eq!(left_after(TimeDelta::days(30) + TimeDelta::seconds(1)), (0, 0, 1, 2));
}

#[test]
fn the_file_stops_growing_at_its_limits_and_keeps_the_newest() {
    const EMPTY_TABLES: u64 = 24 * 4096;
    let size_with = |limit| {
        let (_folder, path) = place();
        let mut database = Database { max_catalog_bytes: limit, ..Database::open(&path).unwrap() };
        for round in 0..20 {
            let catalogs = [(round.to_string(), Some(vec![0; 30_000]))].into();
            database.write(&Batch { catalogs, ..batch(round * 100..round * 100 + 100) }, Utc::now()).unwrap();
            database.trim(config::History { max_size: limit as u64 + EMPTY_TABLES, ..Default::default() }).unwrap();
        }
        let loaded = database.load(Utc::now()).unwrap();
        assert!(seqs(&loaded.recent).ends_with(&[1998, 1999]) && loaded.catalogs.iter().any(|(key, _)| key == "19"));
        fs::metadata(&path).unwrap().len()
    };
    assert!(size_with(100_000) < 300_000 + EMPTY_TABLES);
    assert!(size_with(10_000_000) > 900_000);
}
