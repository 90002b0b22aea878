//! Searches finished calls.

use std::ops::ControlFlow;
use std::time::Duration;

use foldhash::HashMap;
use rusqlite::Row;

use super::zones::Zone;
use super::{NO_NAME, Names, Read, Reader, Span};
use crate::history::{Call, CallDetail, CallKey, Kept, wall_time};
use crate::model::{AgentName, InstanceKey, KeptErrorText, Outcome, Reason};
use crate::snapshot::{AgentTotals, CallFilter, CallPage, CallQuery, PastCall};
use crate::store::calls::stored_outcome;
use crate::store::database::{signed, unsigned};

const MAX_CALLS_A_PAGE: usize = 2000;

/// A filter with its names turned into numbers.
#[derive(Clone, Copy)]
pub struct Search {
    pub failed: bool,
    pub server: Option<i64>,
    pub agent: Option<i64>,
    pub tool: Option<i64>,
    pub span: Span,
    pub after: i64,
    pub before: i64,
    pub newest_first: bool,
}

impl Search {
    pub fn within(span: Span) -> Self {
        Self {
            failed: false,
            server: None,
            agent: None,
            tool: None,
            span,
            after: 0,
            before: i64::MAX,
            newest_first: false,
        }
    }

    /// The numbers are written into the text, so that SQLite sees which comparisons there are.
    fn sql(&self, columns: &str) -> String {
        let rows = if self.failed { "INDEXED BY failed_calls WHERE outcome != 0 AND" } else { "WHERE" };
        let mut sql = format!("SELECT {columns} FROM calls {rows} seq BETWEEN ? AND ?");
        for (column, number) in [("server", self.server), ("agent", self.agent), ("tool", self.tool)] {
            sql.extend(number.map(|number| format!(" AND {column} = {number}")));
        }
        let order = if self.newest_first { "DESC" } else { "ASC" };
        format!("{sql} AND at_ms BETWEEN ? AND ? ORDER BY seq {order}")
    }
}

impl Reader {
    fn search(&self, filter: &CallFilter) -> Read<Search> {
        let number = |name: Option<String>| name.map(|name| self.number_of(&name)).transpose();
        Ok(Search {
            failed: filter.failed,
            server: number(filter.server.as_ref().map(ToString::to_string))?,
            agent: number(filter.agent.as_ref().map(ToString::to_string))?,
            tool: number(filter.tool.as_ref().map(ToString::to_string))?,
            ..Search::within(filter.period.into())
        })
    }

    /// Shows `visit` these columns of each match, until it breaks.
    pub(super) fn scan(
        &self,
        zones: &[Zone],
        search: Search,
        columns: &str,
        mut visit: impl FnMut(&Row) -> Read<ControlFlow<()>>,
    ) -> Read<()> {
        let is_wanted = |zone: &&Zone| {
            zone.span.overlap(search.span).is_some() && zone.last_seq > search.after && zone.first_seq < search.before
        };
        let mut zones: Vec<_> = zones.iter().filter(is_wanted).collect();
        if zones.is_empty() || [search.server, search.agent, search.tool].contains(&Some(NO_NAME)) {
            return Ok(());
        }
        if search.newest_first {
            zones.reverse();
        }
        let mut select = self.connection().prepare(&search.sql(columns))?;
        for zone in zones {
            let (first, last) = (zone.first_seq.max(search.after + 1), zone.last_seq.min(search.before - 1));
            let mut rows = select.query([first, last, search.span.from, search.span.to])?;
            while let Some(row) = rows.next()? {
                if visit(row)?.is_break() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    pub(super) fn calls(&self, query: &CallQuery) -> Read<CallPage> {
        // The zones are read first, so that no call in them has a name that was not yet there to be found.
        let zones = self.zones()?;
        let search = Search {
            after: query.after.map_or(0, signed),
            before: query.before.map_or(i64::MAX, signed),
            newest_first: query.after.is_none(),
            ..self.search(&query.filter)?
        };
        self.page(&zones, search, query.limit.min(MAX_CALLS_A_PAGE))
    }

    pub(super) fn page(&self, zones: &[Zone], search: Search, limit: usize) -> Read<CallPage> {
        let end = zones.iter().map(|zone| zone.last_seq).max().unwrap_or(0);
        let mut page = CallPage { last_seq: unsigned(end), ..CallPage::default() };
        if limit == 0 {
            return Ok(page);
        }
        let mut names = self.names()?;
        self.scan(zones, search, "*", |row| {
            let (seq, call) = stored_call(row, &mut names)?;
            if let Kept::Counted(count) = call.kept {
                page.counted_only += u64::from(count);
            }
            page.calls.extend(past_call(seq, call));
            if page.calls.len() < limit {
                return Ok(ControlFlow::Continue(()));
            }
            if !search.newest_first {
                page.last_seq = unsigned(seq);
            }
            Ok(ControlFlow::Break(()))
        })?;
        page.calls.sort_by_key(|call| call.seq);
        Ok(page)
    }

    pub(super) fn call(&self, id: u64) -> Read<CallPage> {
        let (id, mut names, mut page) = (signed(id), self.names()?, CallPage::default());
        let mut select = self.connection().prepare("SELECT * FROM calls WHERE seq BETWEEN ? AND ? AND id = ?")?;
        for zone in self.zones()?.iter().rev().filter(|zone| (zone.ids.0..=zone.ids.1).contains(&id)) {
            if let Some(row) = select.query([zone.first_seq, zone.last_seq, id])?.next()? {
                let (seq, call) = stored_call(row, &mut names)?;
                page.calls.extend(past_call(seq, call));
                break;
            }
        }
        Ok(page)
    }

    pub(super) fn totals(&self, filter: &CallFilter) -> Read<Vec<AgentTotals>> {
        let zones = self.zones()?;
        self.totals_of(&zones, [self.search(filter)?])
    }

    /// Gives the agents by name. No call may match more than one of the searches.
    pub(super) fn totals_of(
        &self,
        zones: &[Zone],
        searches: impl IntoIterator<Item = Search>,
    ) -> Read<Vec<AgentTotals>> {
        let mut agents = HashMap::<i64, AgentTotals>::default();
        for search in searches {
            self.scan(zones, search, "agent, outcome, count", |row| {
                let (totals, count) = (agents.entry(row.get(0)?).or_default(), unsigned(row.get(2)?));
                totals.calls += count;
                if stored_outcome(row.get(1)?) == Outcome::Ok {
                    totals.ok += count;
                }
                Ok(ControlFlow::Continue(()))
            })?;
        }
        let (mut names, mut named) = (self.names()?, Vec::new());
        for (agent, totals) in agents {
            named.push(AgentTotals { name: AgentName::new(names.get(Some(agent))?.unwrap_or_default()), ..totals });
        }
        named.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(named)
    }
}

/// Reads all the columns of `calls`, and gives the call with its `seq`.
pub fn stored_call(row: &Row, names: &mut Names) -> rusqlite::Result<(i64, Call)> {
    let mut name = |column: usize| Ok::<_, rusqlite::Error>(names.get(row.get(column)?)?.map(String::from));
    let micros = |column: usize| row.get(column).map(|micros| Duration::from_micros(unsigned(micros)));
    let scope = name(9)?.map(Into::into);
    let key = CallKey {
        instance: name(4)?.map(|server| InstanceKey { server: server.into(), scope }),
        agent: name(5)?.unwrap_or_default().into(),
        method: name(10)?.unwrap_or_default().into(),
        tool: name(11)?.map(Into::into),
        outcome: stored_outcome(row.get(2)?),
    };
    let kept = match row.get::<_, Option<i64>>(8)? {
        None => Kept::Counted(row.get(3)?),
        Some(id) => Kept::Whole(CallDetail {
            id: unsigned(id),
            reason: name(13)?.as_deref().and_then(Reason::from_word),
            delivered: row.get(12)?,
            code: row.get(14)?,
            waited: micros(6)?,
            took: micros(7)?,
            sentence: name(15)?.map(Into::into),
            error: name(16)?.map(KeptErrorText::from_stored),
            trace_id: row.get(17)?,
        }),
    };
    Ok((row.get(0)?, Call { at: row.get(1)?, key, kept }))
}

fn past_call(seq: i64, call: Call) -> Option<PastCall> {
    let Call { at, key, kept: Kept::Whole(detail) } = call else { return None };
    Some(PastCall {
        seq: unsigned(seq),
        id: detail.id,
        at: wall_time(at),
        instance: key.instance,
        agent: key.agent,
        method: key.method,
        tool: key.tool,
        outcome: key.outcome,
        reason: detail.reason,
        delivered: detail.delivered,
        code: detail.code,
        waited: detail.waited,
        took: detail.took,
        sentence: detail.sentence,
        error: detail.error.map(Into::into),
        trace_id: detail.trace_id.map(|id| format!("{:032x}", u128::from_be_bytes(id)).into()),
    })
}
