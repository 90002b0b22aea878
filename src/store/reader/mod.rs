//! Answers questions about the past, from a supervisor's database, a state folder's or a replay file's.
//!
//! A write must wait for a statement that reads, so each long search here is made of short statements.

mod calls;
mod chart;
mod export;
mod frames;
mod incidents;
mod serve;
#[cfg(test)]
mod tests;
mod timeline;
mod uptime;
mod zones;

use std::path::Path;

use foldhash::HashMap;
use rusqlite::{Connection, OptionalExtension};

use super::MAX_QUERY_EVENTS;
use super::database::{Database, StoreError};
use super::records::stored_run;
use crate::history::{Millis, Run, Sample};
use crate::snapshot::{CommandError, Event, EventQuery, HistoryQuery, HistoryReply, Period};

type Read<T> = Result<T, StoreError>;

/// No text has this number in `names`.
const NO_NAME: i64 = -1;

pub struct Reader {
    database: Database,
    /// This names the database or the file in errors.
    source: String,
    live: Option<Live>,
}

/// What a running supervisor knows beyond what it has written.
#[derive(Clone, Debug)]
pub struct Live {
    /// Its `to` is the present.
    pub run: Run,
    pub recent_usage: Vec<Sample>,
}

/// A range of times, with both ends included.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Span {
    from: Millis,
    to: Millis,
}

impl Span {
    fn length(self) -> Millis {
        self.to.saturating_sub(self.from).max(0)
    }

    fn contains(self, at: Millis) -> bool {
        (self.from..=self.to).contains(&at)
    }

    fn overlap(self, other: Self) -> Option<Self> {
        let overlap = Self { from: self.from.max(other.from), to: self.to.min(other.to) };
        (overlap.from <= overlap.to).then_some(overlap)
    }
}

impl From<Period> for Span {
    fn from(period: Period) -> Self {
        Self {
            from: period.since.map_or(Millis::MIN, |since| since.timestamp_millis()),
            to: period.until.map_or(Millis::MAX, |until| until.timestamp_millis()),
        }
    }
}

impl From<Run> for Span {
    fn from(run: Run) -> Self {
        Self { from: run.from, to: run.to }
    }
}

/// The runs, in the order in which they happened.
struct Runs {
    all: Vec<Run>,
    live: Option<i64>,
}

impl Runs {
    /// Gives the part of a spell that is still on record, and says whether it lasts until now.
    fn place(&self, run: i64, from: Millis, to: Option<Millis>) -> Option<(Span, bool)> {
        let run = self.all.get(self.all.binary_search_by_key(&run, |run| run.id).ok()?)?;
        let span = Span { from, to: to.unwrap_or(run.to) }.overlap((*run).into())?;
        Some((span, to.is_none() && self.live == Some(run.id)))
    }

    /// If the clock was set back, two runs may have had the same time. The later one counts.
    fn at(&self, at: Millis) -> Option<Run> {
        self.all.iter().rev().copied().find(|run| Span::from(*run).contains(at))
    }
}

impl Reader {
    /// Opens a state database, and changes nothing in it.
    pub fn open(path: &Path, live: Option<Live>) -> Result<Self, CommandError> {
        let source = path.display().to_string();
        match Database::open_to_read(path) {
            Ok(database) => Ok(Self { database, source, live }),
            Err(error) => Err(CommandError::failed(format!("cannot read {source}: {error}"))),
        }
    }

    pub(super) fn of(database: Database, source: String) -> Self {
        Self { database, source, live: None }
    }

    pub fn history(&self, query: HistoryQuery) -> Result<HistoryReply, CommandError> {
        let between = |since, until| Span::from(Period { since: Some(since), until: Some(until) });
        let reply = match query {
            HistoryQuery::Frame(seek) => self.seek(seek).map(|frame| HistoryReply::Frame(frame.map(Box::new))),
            HistoryQuery::Calls(query) => self.calls(&query).map(HistoryReply::Calls),
            HistoryQuery::Call { id } => self.call(id).map(HistoryReply::Calls),
            HistoryQuery::Totals(filter) => self.totals(&filter).map(HistoryReply::Totals),
            HistoryQuery::Incidents { period, server, limit } => {
                self.incidents(period.into(), server.as_ref(), limit).map(HistoryReply::Incidents)
            }
            HistoryQuery::Incident { id } => {
                let unknown = format!("there is no incident {id} in the history; `mcpwarden incidents` lists them");
                let timeline = self.timeline(id).transpose().ok_or_else(|| CommandError::misuse(unknown))?;
                timeline.map(|timeline| HistoryReply::Timeline(Box::new(timeline)))
            }
            HistoryQuery::Uptime { since, until } => self.uptime(between(since, until)).map(HistoryReply::Uptime),
            HistoryQuery::Chart { server, until, span, steps } => {
                self.chart(server.as_ref(), until.timestamp_millis(), span, steps).map(HistoryReply::Chart)
            }
            HistoryQuery::Export { since, until, cursor } => {
                self.export(between(since, until), cursor.unwrap_or_default()).map(HistoryReply::Export)
            }
        };
        reply.map_err(|error| self.failure(&error))
    }

    pub fn events(&self, query: EventQuery) -> Result<Vec<Event>, CommandError> {
        let query = EventQuery { limit: query.limit.min(MAX_QUERY_EVENTS), ..query };
        self.database.events(&query).map_err(|error| self.failure(&error))
    }

    fn failure(&self, error: &StoreError) -> CommandError {
        CommandError::failed(format!("cannot read {}: {error}", self.source))
    }

    fn connection(&self) -> &Connection {
        &self.database.connection
    }

    fn runs(&self) -> Read<Runs> {
        let mut select = self.connection().prepare("SELECT id, from_ms, to_ms FROM runs ORDER BY id")?;
        let mut all: Vec<_> = select.query_map([], stored_run)?.collect::<Result<_, _>>()?;
        let live = self.live.as_ref().map(|live| live.run);
        if let Some(live) = live
            && let Some(stored) = all.iter_mut().rfind(|run| run.id == live.id)
        {
            stored.to = stored.to.max(live.to);
        }
        Ok(Runs { all, live: live.map(|run| run.id) })
    }

    fn number_of(&self, name: &str) -> Read<i64> {
        let id = self.connection().query_row("SELECT id FROM names WHERE text = ?", [name], |row| row.get(0));
        Ok(id.optional()?.unwrap_or(NO_NAME))
    }

    fn names(&self) -> Read<Names<'_>> {
        Ok(Names {
            select: self.connection().prepare("SELECT text FROM names WHERE id = ?")?,
            known: HashMap::default(),
        })
    }
}

/// Turns numbers back into the texts that they stand for.
struct Names<'a> {
    select: rusqlite::Statement<'a>,
    known: HashMap<i64, Option<String>>,
}

impl Names<'_> {
    fn get(&mut self, id: Option<i64>) -> rusqlite::Result<Option<&str>> {
        let Some(id) = id else { return Ok(None) };
        if !self.known.contains_key(&id) {
            self.known.insert(id, self.select.query_row([id], |row| row.get(0)).optional()?);
        }
        Ok(self.known.get(&id).and_then(Option::as_deref))
    }
}
