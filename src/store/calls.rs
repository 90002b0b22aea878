//! Writes finished calls.
//!
//! Calls are stored in the order in which they ended, with each name replaced by a number. They are grouped in zones
//! of ten minutes at most. A zone knows its range of times and ids, and each server's totals. That serves as a far
//! smaller index than one entry for each call would be, and it stays right when the clock is set back.

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;
use rusqlite::{Connection, OptionalExtension, Statement, params};

use super::database::{number, signed};
use super::totals::Totals;
use crate::history::{Call, CallDetail, Kept, Millis};
use crate::model::Outcome;

pub const ZONE_SPAN: Millis = 10 * 60_000;
const MAX_ZONE_ROWS: i64 = 4096;

/// An outcome is stored as its place in this list, so add only to the end.
const OUTCOMES: [Outcome; 5] = [Outcome::Ok, Outcome::Error, Outcome::Failed, Outcome::Refused, Outcome::Cancelled];

pub fn stored_outcome(number: i64) -> Outcome {
    usize::try_from(number).ok().and_then(|index| OUTCOMES.get(index)).copied().unwrap_or(Outcome::Failed)
}

fn outcome_number(outcome: Outcome) -> i64 {
    (0..).zip(OUTCOMES).find_map(|(number, known)| (known == outcome).then_some(number)).unwrap_or(0)
}

/// The calls from this `seq` on are in no zone yet.
pub fn first_unzoned(connection: &Connection) -> rusqlite::Result<i64> {
    Ok(number(connection, "SELECT (SELECT last_seq FROM call_zones ORDER BY first_seq DESC LIMIT 1)")? + 1)
}

/// The zone that calls are being added to.
struct OpenZone {
    first_seq: i64,
    began: Millis,
}

fn open_zone(connection: &Connection) -> rusqlite::Result<Option<OpenZone>> {
    let first = "SELECT seq, at_ms FROM calls WHERE seq >= ? ORDER BY seq LIMIT 1";
    let zone = |row: &rusqlite::Row| Ok(OpenZone { first_seq: row.get(0)?, began: row.get(1)? });
    connection.query_row(first, [first_unzoned(connection)?], zone).optional()
}

fn last_seq(connection: &Connection) -> rusqlite::Result<i64> {
    number(connection, "SELECT max(seq) FROM sqlite_sequence WHERE name = 'calls'")
}

/// Calls are deleted only from closed zones, since the open one is known by its first call.
pub fn close_zone_begun_before(connection: &Connection, cutoff: Millis) -> rusqlite::Result<()> {
    match open_zone(connection)? {
        Some(zone) if zone.began < cutoff => close_zone(connection, zone.first_seq, last_seq(connection)?),
        _ => Ok(()),
    }
}

pub fn write<'a>(connection: &Connection, calls: impl IntoIterator<Item = &'a Call>) -> rusqlite::Result<()> {
    let mut calls = calls.into_iter().peekable();
    if calls.peek().is_none() {
        return Ok(());
    }
    let mut zone = open_zone(connection)?;
    let first_seq = last_seq(connection)? + 1;
    let mut names = Names::new(connection)?;
    let mut insert =
        connection.prepare("INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?;
    for (next_seq, call) in (first_seq..).zip(calls) {
        let is_over = |zone: &mut OpenZone| {
            next_seq - zone.first_seq >= MAX_ZONE_ROWS || zone.began / ZONE_SPAN != call.at / ZONE_SPAN
        };
        if let Some(full) = zone.take_if(is_over) {
            close_zone(connection, full.first_seq, next_seq - 1)?;
        }
        names.enter_zone(zone.get_or_insert(OpenZone { first_seq: next_seq, began: call.at }).first_seq);
        insert_call(&mut insert, &mut names, next_seq, call)?;
    }
    Ok(())
}

fn insert_call(insert: &mut Statement, names: &mut Names, seq: i64, call: &Call) -> rusqlite::Result<()> {
    let nothing = CallDetail::default();
    let (detail, id, count) = match &call.kept {
        Kept::Whole(detail) => (detail, Some(signed(detail.id)), 1),
        Kept::Counted(count) => (&nothing, None, *count),
    };
    let micros = |span: Duration| i64::try_from(span.as_micros()).unwrap_or(i64::MAX);
    let (key, instance) = (&call.key, call.key.instance.as_ref());
    insert.execute(params![
        seq,
        call.at,
        outcome_number(key.outcome),
        count,
        names.of(instance.map(|key| key.server.as_str()))?,
        names.shown(Some((key.agent.as_str(), &key.agent)))?,
        micros(detail.waited),
        micros(detail.took),
        id,
        names.shown(instance.and_then(|key| key.scope.as_ref()).map(|scope| (scope.as_str(), scope)))?,
        names.of(Some(&key.method))?,
        names.shown(key.tool.as_ref().map(|tool| (tool.as_str(), tool)))?,
        detail.delivered,
        names.of(detail.reason.map(|reason| reason.as_str()))?,
        detail.code,
        names.of(detail.sentence.as_deref())?,
        names.of(detail.error.as_ref().map(|error| error.words().as_str()))?,
        detail.trace_id,
    ])?;
    Ok(())
}

fn close_zone(connection: &Connection, first_seq: i64, last_seq: i64) -> rusqlite::Result<()> {
    connection.execute(
        "INSERT INTO call_zones SELECT ?1, ?2, min(at_ms), max(at_ms), min(id), max(id)
         FROM calls WHERE seq BETWEEN ?1 AND ?2",
        [first_seq, last_seq],
    )?;
    let mut servers = BTreeMap::<i64, Totals>::new();
    let mut select = connection.prepare(Totals::SELECT_CALLS)?;
    let mut rows = select.query([first_seq, last_seq])?;
    while let Some(row) = rows.next()? {
        servers.entry(row.get(1)?).or_default().add_call(row)?;
    }
    let mut insert = connection.prepare("INSERT INTO call_totals VALUES (?, ?, ?, ?, ?, ?)")?;
    for (server, totals) in servers {
        let [calls, ok, cancelled] = [totals.calls, totals.ok, totals.cancelled].map(signed);
        insert.execute(params![first_seq, server, calls, ok, cancelled, totals.stored_latencies()])?;
    }
    Ok(())
}

/// Gives each text its number. A text notes the last zone that used it, so that it can be deleted with that zone.
struct Names<'a> {
    find: Statement<'a>,
    touch: Statement<'a>,
    zone: i64,
    known: HashMap<String, i64>,
    /// This is keyed by the exact name, so that each is redacted only once.
    known_exactly: HashMap<String, i64>,
}

impl<'a> Names<'a> {
    fn new(connection: &'a Connection) -> rusqlite::Result<Self> {
        let touch = "INSERT INTO names (text, last_zone) VALUES (?1, ?2)
                     ON CONFLICT (text) DO UPDATE SET last_zone = ?2 RETURNING id";
        Ok(Self {
            find: connection.prepare("SELECT id FROM names WHERE text = ? AND last_zone = ?")?,
            touch: connection.prepare(touch)?,
            zone: 0,
            known: HashMap::default(),
            known_exactly: HashMap::default(),
        })
    }

    fn enter_zone(&mut self, zone: i64) {
        if std::mem::replace(&mut self.zone, zone) != zone {
            self.known.clear();
            self.known_exactly.clear();
        }
    }

    fn of(&mut self, text: Option<&str>) -> rusqlite::Result<Option<i64>> {
        let Some(text) = text else { return Ok(None) };
        if let Some(id) = self.known.get(text) {
            return Ok(Some(*id));
        }
        let id = match self.find.query_row(params![text, self.zone], |row| row.get(0)).optional()? {
            Some(id) => id,
            None => self.touch.query_row(params![text, self.zone], |row| row.get(0))?,
        };
        self.known.insert(text.into(), id);
        Ok(Some(id))
    }

    /// A name is stored as it is shown, since no secret may reach the disk.
    fn shown(&mut self, name: Option<(&str, &impl ToString)>) -> rusqlite::Result<Option<i64>> {
        let Some((exact, shown)) = name else { return Ok(None) };
        if let Some(id) = self.known_exactly.get(exact) {
            return Ok(Some(*id));
        }
        let id = self.of(Some(&shown.to_string()))?;
        self.known_exactly.extend(id.map(|id| (exact.to_owned(), id)));
        Ok(id)
    }
}
