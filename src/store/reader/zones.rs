//! Finds the zones that hold a period's calls, and adds up their totals.

use foldhash::HashMap;

use super::{Read, Reader, Span};
use crate::history::Millis;
use crate::store::database::number;
use crate::store::totals::Totals;

#[derive(Clone, Copy, Debug)]
pub struct Zone {
    pub first_seq: i64,
    pub last_seq: i64,
    pub span: Span,
    pub ids: (i64, i64),
    /// The newest calls are in a zone that is still open, which has no totals and may hold any id.
    pub is_closed: bool,
}

/// Says which calls to add up, and how.
pub struct Grouping<'a> {
    pub span: Span,
    /// This is a server's number in `names`.
    pub server: Option<i64>,
    pub needs_latencies: bool,
    /// This gives the group of a call, from its time and its server. Over time, a group has no holes.
    pub group: &'a dyn Fn(Millis, i64) -> i64,
}

impl Reader {
    /// Gives the zones in order. The last one is the open one.
    pub(super) fn zones(&self) -> Read<Vec<Zone>> {
        let sql =
            "SELECT first_seq, last_seq, from_ms, to_ms, ifnull(lowest_id, 0), ifnull(highest_id, -1) FROM call_zones";
        let zone = |row: &rusqlite::Row| {
            Ok(Zone {
                first_seq: row.get(0)?,
                last_seq: row.get(1)?,
                span: Span { from: row.get(2)?, to: row.get(3)? },
                ids: (row.get(4)?, row.get(5)?),
                is_closed: true,
            })
        };
        let mut zones: Vec<_> = self.connection().prepare(sql)?.query_map([], zone)?.collect::<Result<_, _>>()?;
        let first_seq = zones.last().map_or(0, |zone| zone.last_seq + 1);
        let last_seq = number(self.connection(), "SELECT max(seq) FROM calls")?;
        let times = "SELECT ifnull(min(at_ms), 0), ifnull(max(at_ms), -1) FROM calls WHERE seq BETWEEN ? AND ?";
        let span = |row: &rusqlite::Row| Ok(Span { from: row.get(0)?, to: row.get(1)? });
        let span = self.connection().query_row(times, [first_seq, last_seq], span)?;
        zones.push(Zone { first_seq, last_seq, span, ids: (0, i64::MAX), is_closed: false });
        Ok(zones)
    }

    /// A zone's own totals serve if all of it is in the span and in one group. Otherwise its calls are read.
    pub(super) fn add_up(&self, by: &Grouping) -> Read<HashMap<i64, Totals>> {
        let mut groups = HashMap::<i64, Totals>::default();
        let mut of_zone = self.connection().prepare(Totals::SELECT_ZONE)?;
        let mut of_calls = self.connection().prepare(Totals::SELECT_CALLS)?;
        let (lowest, highest) = by.server.map_or((0, i64::MAX), |server| (server, server));
        for zone in self.zones()? {
            let Some(overlap) = zone.span.overlap(by.span) else { continue };
            if zone.is_closed && overlap == zone.span && (by.group)(overlap.from, 0) == (by.group)(overlap.to, 0) {
                let mut rows = of_zone.query([zone.first_seq, lowest, highest])?;
                while let Some(row) = rows.next()? {
                    let totals = groups.entry((by.group)(overlap.from, row.get(0)?)).or_default();
                    totals.add_counts(row)?;
                    if by.needs_latencies {
                        totals.add_latencies(row)?;
                    }
                }
                continue;
            }
            let mut rows = of_calls.query([zone.first_seq, zone.last_seq])?;
            while let Some(row) = rows.next()? {
                let (at, server) = (row.get(0)?, row.get(1)?);
                if by.span.contains(at) && (lowest..=highest).contains(&server) {
                    groups.entry((by.group)(at, server)).or_default().add_call(row)?;
                }
            }
        }
        Ok(groups)
    }
}
