//! Puts spells of trouble together as incidents.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::calls::Search;
use super::zones::Zone;
use super::{Read, Reader, Runs, Span};
use crate::history::{Standing, wall_time};
use crate::model::saved::SavedCause;
use crate::model::{Cause, InstanceKey, ServerName};
use crate::snapshot::Incident;
use crate::store::database::unsigned;

const MAX_INCIDENTS: usize = 10_000;
const MAX_AGENTS: usize = 100;
const MAX_SERVERS: usize = 2000;

/// What can be known of an incident without reading its calls or its words.
pub struct Outline {
    pub id: i64,
    pub span: Span,
    pub is_lasting: bool,
    /// Its last spell ended with its run.
    pub was_cut_short: bool,
    pub planned: bool,
    /// Each server comes with the span from the first error that led to its trouble to the end of that trouble.
    pub servers: Vec<(ServerName, Span)>,
    pub first_spell: i64,
    /// This spell tells the cause best. A failure says more than a hold, and a block says more than a risk.
    telling_spell: i64,
    telling_rank: (bool, Standing),
}

impl Reader {
    /// Gives all incidents or one, in the order in which they began.
    pub(super) fn outlines(&self, runs: &Runs, only: Option<i64>) -> Read<Vec<Outline>> {
        let mut select = self.connection().prepare(
            "SELECT incident, id, run, from_ms, to_ms, lead_ms, planned, standing, server FROM spells
             WHERE incident BETWEEN ? AND ? ORDER BY incident, id",
        )?;
        let mut rows = select.query([only.unwrap_or(0), only.unwrap_or(i64::MAX)])?;
        let mut outlines = BTreeMap::new();
        while let Some(row) = rows.next()? {
            let (id, spell, to, planned) = (row.get(0)?, row.get(1)?, row.get(4)?, row.get::<_, bool>(6)?);
            let Some((span, is_lasting)) = runs.place(row.get(2)?, row.get(3)?, to) else { continue };
            let standing = row.get_ref(7)?.as_str().ok().and_then(Standing::from_word).unwrap_or(Standing::AtRisk);
            let outline = outlines.entry(id).or_insert(Outline {
                id,
                span,
                is_lasting,
                was_cut_short: false,
                planned,
                servers: Vec::new(),
                first_spell: spell,
                telling_spell: spell,
                telling_rank: (!planned, standing),
            });
            if span.to >= outline.span.to {
                outline.span.to = span.to;
                outline.was_cut_short = to.is_none() && !is_lasting;
            }
            outline.is_lasting |= is_lasting;
            outline.planned &= planned;
            if (!planned, standing) > outline.telling_rank {
                outline.telling_spell = spell;
                outline.telling_rank = (!planned, standing);
            }
            outline.add_server(row.get_ref(8)?.as_str().unwrap_or_default(), Span { from: row.get(5)?, to: span.to });
        }
        let mut outlines: Vec<_> = outlines.into_values().collect();
        outlines.sort_by_key(|outline| (outline.span.from, outline.id));
        Ok(outlines)
    }

    pub(super) fn incidents(&self, period: Span, server: Option<&ServerName>, limit: usize) -> Read<Vec<Incident>> {
        let mut outlines = self.outlines(&self.runs()?, None)?;
        outlines.retain(|outline| {
            let has_server = server.is_none_or(|wanted| outline.servers.iter().any(|(name, _)| name == wanted));
            has_server && outline.span.overlap(period).is_some()
        });
        let zones = self.zones()?;
        let newest = outlines.iter().skip(outlines.len().saturating_sub(limit.min(MAX_INCIDENTS)));
        newest.map(|outline| self.incident(outline, &zones)).collect()
    }

    pub(super) fn incident(&self, outline: &Outline, zones: &[Zone]) -> Read<Incident> {
        let totals = self.totals_of(zones, self.failures_in(outline)?)?;
        let mut agents: Vec<_> = totals.into_iter().map(|agent| (agent.name, agent.calls)).collect();
        let calls = agents.iter().map(|(_, calls)| calls).sum();
        agents.sort_by_key(|(_, calls)| Reverse(*calls));
        agents.truncate(MAX_AGENTS);
        let sql = "SELECT cause FROM spells WHERE id = ?";
        let cause = self.database.documents::<SavedCause, Cause>(sql, [outline.telling_spell])?;
        Ok(Incident {
            id: unsigned(outline.id),
            from: wall_time(outline.span.from),
            to: (!outline.is_lasting).then(|| wall_time(outline.span.to)),
            servers: outline.servers.iter().map(|(name, _)| name.clone()).collect(),
            cause: cause.into_iter().next().unwrap_or_default(),
            planned: outline.planned,
            calls,
            agents,
        })
    }

    pub(super) fn failures_in(&self, outline: &Outline) -> Read<Vec<Search>> {
        let search = |(server, span): &(ServerName, Span)| {
            Ok(Search { failed: true, server: Some(self.number_of(server.as_str())?), ..Search::within(*span) })
        };
        outline.servers.iter().map(search).collect()
    }

    pub(super) fn instance_of(&self, spell: i64) -> Read<InstanceKey> {
        let key = |row: &rusqlite::Row| {
            let scope = row.get::<_, Option<String>>(1)?.map(Into::into);
            Ok(InstanceKey { server: row.get::<_, String>(0)?.into(), scope })
        };
        Ok(self.connection().query_row("SELECT server, instance FROM spells WHERE id = ?", [spell], key)?)
    }
}

impl Outline {
    fn add_server(&mut self, name: &str, hurt: Span) {
        if let Some((_, span)) = self.servers.iter_mut().find(|(known, _)| known.as_str() == name) {
            *span = Span { from: span.from.min(hurt.from), to: span.to.max(hurt.to) };
        } else if self.servers.len() < MAX_SERVERS {
            self.servers.push((name.into(), hurt));
        }
    }
}
