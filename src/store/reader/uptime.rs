//! Adds up how each server spent a period.

use std::collections::{BTreeMap, BTreeSet};

use super::zones::Grouping;
use super::{Read, Reader, Span};
use crate::history::{Millis, Standing, duration};
use crate::snapshot::Uptime;

#[derive(Default)]
struct Server {
    uptime: Uptime,
    known: Millis,
    /// If the clock was set back, spells may overlap. No time before this is counted again.
    counted_until: Option<Millis>,
    incidents: BTreeSet<i64>,
}

impl Server {
    fn add(&mut self, standing: Standing, span: Span) {
        let length = Span { from: self.counted_until.map_or(span.from, |until| until.max(span.from)), ..span }.length();
        self.counted_until = self.counted_until.max(Some(span.to));
        self.known += length;
        match standing {
            Standing::Healthy => {}
            Standing::AtRisk => self.uptime.at_risk += duration(length),
            Standing::Blocked => self.uptime.blocked += duration(length),
            Standing::Held => self.uptime.held += duration(length),
        }
    }
}

impl Reader {
    /// Gives every server that was in the config, or was called, in that period.
    pub(super) fn uptime(&self, period: Span) -> Read<Vec<Uptime>> {
        let mut servers = self.standings(period)?;
        let by_server = Grouping { span: period, server: None, needs_latencies: false, group: &|_, server| server };
        let mut names = self.names()?;
        for (number, totals) in self.add_up(&by_server)? {
            let Some(name) = names.get(Some(number))? else { continue };
            let uptime = &mut servers.entry(name.into()).or_default().uptime;
            uptime.calls = totals.calls;
            uptime.ok = totals.ok;
            uptime.cancelled = totals.cancelled;
        }
        let complete = |(name, server): (String, Server)| Uptime {
            name: name.into(),
            unknown: duration(period.length() - server.known),
            incidents: server.incidents.len() as u64,
            ..server.uptime
        };
        Ok(servers.into_iter().map(complete).collect())
    }

    fn standings(&self, period: Span) -> Read<BTreeMap<String, Server>> {
        let runs = self.runs()?;
        let mut servers = BTreeMap::<String, Server>::new();
        // The servers of the last run are listed even if that was before the period, which is then unknown for them.
        let mut select = self.connection().prepare(
            "SELECT server, standing, incident, run, from_ms, to_ms FROM spells
             WHERE from_ms <= ?2 AND ifnull(to_ms, ?1) >= ?1 ORDER BY from_ms",
        )?;
        let mut rows = select.query([period.from, period.to])?;
        while let Some(row) = rows.next()? {
            let (run, standing) = (row.get(3)?, row.get_ref(1)?.as_str().ok().and_then(Standing::from_word));
            let span = runs.place(run, row.get(4)?, row.get(5)?).and_then(|(span, _)| span.overlap(period));
            if let Some((span, standing)) = span.zip(standing) {
                let server = servers.entry(row.get(0)?).or_default();
                server.add(standing, span);
                server.incidents.extend(row.get::<_, Option<i64>>(2)?);
            } else if runs.all.last().is_some_and(|last| last.id == run) {
                servers.entry(row.get(0)?).or_default();
            }
        }
        Ok(servers)
    }
}
