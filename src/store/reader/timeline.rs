//! Gathers what a post-mortem needs to know of one incident.

use std::collections::VecDeque;

use rusqlite::OptionalExtension;

use super::incidents::Outline;
use super::{Read, Reader, Runs, Span};
use crate::history::{Millis, wall_time};
use crate::model::{InstanceKey, ServerName, Text};
use crate::snapshot::saved::SavedEvent;
use crate::snapshot::{Event, LogLine, Timeline, VersionChange};
use crate::store::database::signed;

/// These kinds of event tell of a change that may have caused what follows.
const CHANGES: &[&str] = &[
    "reloaded",
    "upgraded",
    "supervisor_started",
    "unclean_end",
    "ready",
    "tools_changed",
    "rolled_back",
    "pinned",
    "pin_ended",
];
const CHANGES_SPAN: Millis = 3_600_000;
const MAX_CHANGES: usize = 10;
/// The event that begins trouble comes a little before the snapshot that shows it, and the one that ends it may come
/// a little after.
const EVENT_SLACK: Millis = 1500;
const FIRST_EVENTS: usize = 100;
const LAST_EVENTS: usize = 50;
const MAX_STDERR_LINES: i64 = 400;

impl Reader {
    pub(super) fn timeline(&self, id: u64) -> Read<Option<Timeline>> {
        let sql = "SELECT incident FROM spells WHERE opened_as = ?1 UNION ALL SELECT incident FROM spells WHERE incident = ?1";
        let Some(id) = self.connection().query_row(sql, [signed(id)], |row| row.get(0)).optional()? else {
            return Ok(None);
        };
        let runs = self.runs()?;
        let Some(outline) = self.outlines(&runs, Some(id))?.pop() else { return Ok(None) };
        let zones = self.zones()?;
        let mut first_failures = Vec::new();
        for search in self.failures_in(&outline)? {
            first_failures.extend(self.page(&zones, search, 1)?.calls);
        }
        let mut timeline = Timeline {
            incident: self.incident(&outline, &zones)?,
            changes: Vec::new(),
            versions: self.version_changes(&runs, &outline)?,
            events: Vec::new(),
            events_left_out: 0,
            first_failure: first_failures.into_iter().min_by_key(|call| call.seq),
            stderr: self.stderr(id)?,
            was_cut_short: outline.was_cut_short && !outline.is_lasting,
        };
        self.add_events(&outline, &mut timeline)?;
        Ok(Some(timeline))
    }

    fn add_events(&self, outline: &Outline, timeline: &mut Timeline) -> Read<()> {
        let first_error = outline.servers.iter().map(|(_, span)| span.from).min().unwrap_or(outline.span.from);
        let during = Span { from: first_error.min(outline.span.from - EVENT_SLACK), to: outline.span.to + EVENT_SLACK };
        let mut select = self.connection().prepare(
            "SELECT at_micros / 1000, server, kind, json FROM events
             WHERE at_micros BETWEEN ? * 1000 AND ? * 1000 ORDER BY at_micros",
        )?;
        let mut rows = select.query([during.from - CHANGES_SPAN, during.to])?;
        let (mut changes, mut last_events) = (VecDeque::new(), VecDeque::new());
        while let Some(row) = rows.next()? {
            let text = |column: usize| row.get_ref(column).ok().and_then(|value| value.as_str().ok());
            let is_ours = text(1).is_none_or(|server| outline.servers.iter().any(|(name, _)| name.as_str() == server));
            let at = row.get(0)?;
            let is_change = at < first_error && text(2).is_some_and(|kind| CHANGES.contains(&kind));
            if !is_ours || !(is_change || during.contains(at)) {
                continue;
            }
            let Some(event) = text(3).and_then(|json| serde_json::from_str::<SavedEvent>(json).ok()) else { continue };
            if is_change {
                push_bounded(&mut changes, event.into(), MAX_CHANGES);
            } else if timeline.events.len() < FIRST_EVENTS {
                timeline.events.push(event.into());
            } else {
                timeline.events_left_out += push_bounded(&mut last_events, event.into(), LAST_EVENTS);
            }
        }
        timeline.changes = changes.into();
        timeline.events.extend(last_events);
        Ok(())
    }

    /// Compares the versions at its start with the earliest that were recorded in the hour before.
    fn version_changes(&self, runs: &Runs, outline: &Outline) -> Read<Vec<VersionChange>> {
        let versions_at = |at: Millis| -> Read<Vec<(ServerName, Text)>> {
            let Some(run) = runs.at(at) else { return Ok(Vec::new()) };
            let rows = self.snapshot_at(run, at)?.into_iter().flat_map(|snapshot| snapshot.servers);
            Ok(rows.filter_map(|row| Some((row.key.server.clone(), row.server_version.clone()?))).collect())
        };
        let began = outline.span.from;
        let mut select = self.connection().prepare(
            "SELECT min(at_micros) / 1000 FROM events WHERE at_micros BETWEEN ? * 1000 AND ? * 1000
             AND kind = 'ready' AND +server = ?",
        )?;
        let (at_start, an_hour_before) = (versions_at(began)?, versions_at(began - CHANGES_SPAN)?);
        let mut changes = Vec::new();
        for (server, _) in outline.servers.iter().take(MAX_CHANGES) {
            let of_server = |versions: &[(ServerName, Text)]| {
                versions.iter().find(|(name, _)| name == server).map(|(_, version)| version.clone())
            };
            let hour = rusqlite::params![began - CHANGES_SPAN, began, server.as_str()];
            let Some(first_ready) = select.query_row(hour, |row| row.get::<_, Option<Millis>>(0))? else { continue };
            let before = match of_server(&an_hour_before) {
                None => of_server(&versions_at(began.min(first_ready + EVENT_SLACK / 2))?),
                known => known,
            };
            if let Some((before, after)) = before.zip(of_server(&at_start)).filter(|(before, after)| before != after) {
                changes.push(VersionChange { server: server.clone(), before, after });
            }
        }
        Ok(changes)
    }

    fn stderr(&self, incident: i64) -> Read<Vec<(InstanceKey, Vec<LogLine>)>> {
        let mut select = self.connection().prepare(
            "SELECT spell, at_ms, text FROM stderr WHERE spell IN (SELECT id FROM spells WHERE incident = ?)
             ORDER BY spell, rowid LIMIT ?",
        )?;
        let line = |row: &rusqlite::Row| {
            Ok((row.get(0)?, LogLine { seq: 0, at: wall_time(row.get(1)?), text: row.get::<_, String>(2)?.into() }))
        };
        let lines: Vec<(i64, _)> = select.query_map([incident, MAX_STDERR_LINES], line)?.collect::<Result<_, _>>()?;
        let mut logs = Vec::new();
        for of_spell in lines.chunk_by(|one, next| one.0 == next.0) {
            if let Some((spell, _)) = of_spell.first() {
                logs.push((self.instance_of(*spell)?, of_spell.iter().map(|(_, line)| line.clone()).collect()));
            }
        }
        Ok(logs)
    }
}

/// Says how many events were pushed out.
fn push_bounded(events: &mut VecDeque<Event>, event: Event, limit: usize) -> u64 {
    events.push_back(event);
    events.drain(..events.len().saturating_sub(limit)).count() as u64
}
