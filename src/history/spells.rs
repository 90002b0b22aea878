//! Follows each server's standing, and groups its spells of trouble into incidents.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;

use super::first_errors::FirstErrors;
use super::{LastIncident, Millis, Records, Run, Spell, Standing, StderrLine, Trouble, millis};
use crate::config::{self, Config};
use crate::model::{CallRecord, Cause, InstanceKey, Outcome, ServerName};
use crate::snapshot::{BreakerState, BreakerView, Condition, Health, LogLine, Row, Snapshot};

/// An incident keeps this many lines of stderr from before its start, and as many from just after it.
const STDERR_LINES: usize = 20;
const STDERR_BEFORE: Millis = 10 * 60_000;
const STDERR_AFTER: Millis = 5000;

/// Gives the newest lines of an instance's log that follow a `seq`, up to a limit.
pub type Logs<'a> = &'a dyn Fn(&Row, u64, usize) -> Vec<LogLine>;

#[derive(Debug, Default)]
pub struct Spells {
    settings: BTreeMap<Arc<str>, Arc<config::Server>>,
    servers: HashMap<ServerName, Server>,
    pub last_spell: i64,
    pub last_incident: i64,
}

#[derive(Debug, Default)]
struct Server {
    spell: Option<Spell>,
    /// This is its latest incident, and when it was last in trouble.
    incident: Option<(i64, Millis)>,
    /// The calls before this belong to an earlier incident.
    counts_calls_from: Millis,
    stderr: Option<StderrCapture>,
    first_errors: FirstErrors,
}

#[derive(Debug)]
struct StderrCapture {
    spell: i64,
    key: InstanceKey,
    until: Millis,
    last_seq: u64,
    room: usize,
}

impl Spells {
    pub fn configure(&mut self, config: &Config) {
        self.settings = config.servers.clone();
    }

    pub fn remember(&mut self, last: LastIncident) {
        self.servers.entry(last.server).or_default().incident = Some((last.id, last.ended));
    }

    pub fn called(&mut self, at: Millis, call: &CallRecord) {
        let Some(name) = call.instance.as_ref().map(|key| &key.server) else { return };
        let Some(server) = self.servers.get_mut(name) else { return };
        if call.end.outcome == Outcome::Ok {
            server.first_errors.succeeded(call.tool.as_ref());
        } else if let Some(settings) = self.settings.get(name.as_str()) {
            server.first_errors.went_wrong(at, call.end.outcome, call.tool.as_ref(), millis(settings.health.window));
        }
    }

    /// The open spells end with their run.
    pub fn end_run(&mut self) {
        for server in self.servers.values_mut() {
            *server = Server { incident: server.incident, ..Server::default() };
        }
    }

    pub fn open(&self) -> impl Iterator<Item = &Spell> {
        self.servers.values().flat_map(|server| &server.spell)
    }

    /// The run's `to` is the present.
    pub fn observe(&mut self, snapshot: &Snapshot, run: Run, logs: Logs, records: &mut Records) {
        for rows in snapshot.servers.chunk_by(|one, next| one.key.server == next.key.server) {
            let Some(worst) = rows.iter().max_by_key(|row| (standing(row), !is_planned(row))) else { continue };
            self.follow(worst, run, logs, records);
            if let Some(server) = self.servers.get_mut(&worst.key.server) {
                server.capture_stderr(rows, run.to, logs, records);
            }
        }
        snapshot.servers.iter().for_each(|row| self.join_shared_cause(row, records));
        self.servers.retain(|name, server| {
            let exists = snapshot.servers.binary_search_by(|row| row.key.server.cmp(name)).is_ok();
            if !exists {
                server.end_spell(run.to, records);
            }
            exists
        });
    }

    fn follow(&mut self, row: &Row, run: Run, logs: Logs, records: &mut Records) {
        let (now, standing) = (run.to, standing(row));
        let server = self.servers.entry(row.key.server.clone()).or_default();
        if let Some(spell) = &server.spell {
            if let Some(trouble) = &spell.trouble {
                server.incident = Some((trouble.incident, now));
            }
            let is_same_trouble = spell.trouble.as_ref().is_none_or(|trouble| trouble.planned == is_planned(row));
            if spell.standing == standing && is_same_trouble {
                return;
            }
        }
        server.end_spell(now, records);
        self.last_spell += 1;
        let name = row.key.server.as_str();
        let mut spell = Spell {
            id: self.last_spell,
            run: run.id,
            server: name.into(),
            standing,
            from: now,
            to: None,
            trouble: None,
        };
        if standing != Standing::Healthy {
            let settings = self.settings.get(name).cloned().unwrap_or_default();
            let incident = server.join_or_open(now, millis(settings.health.window), &mut self.last_incident);
            let trouble = server.trouble(row, incident, run, &settings);
            if !trouble.planned && server.stderr.is_none() {
                server.begin_stderr(spell.id, row, now, logs, records);
            }
            spell.trouble = Some(trouble);
        }
        records.spells.insert(spell.id, spell.clone());
        server.spell = Some(spell);
    }

    /// Servers that share a cause may be found to do so only after each has opened an incident. The earlier one stays.
    fn join_shared_cause(&mut self, row: &Row, records: &mut Records) {
        for other in row.shared_cause.iter().flat_map(|shared| &shared.others) {
            let (Some(ours), Some(theirs)) = (self.open_incident(&row.key.server), self.open_incident(other)) else {
                continue;
            };
            if ours != theirs {
                let (later, earlier) = (ours.max(theirs), ours.min(theirs));
                self.servers.values_mut().for_each(|server| server.renumber(later, earlier));
                records.merges.push((later, earlier));
            }
        }
    }

    fn open_incident(&self, server: &ServerName) -> Option<i64> {
        Some(self.servers.get(server)?.spell.as_ref()?.trouble.as_ref()?.incident)
    }
}

impl Server {
    fn end_spell(&mut self, now: Millis, records: &mut Records) {
        if let Some(spell) = self.spell.take() {
            records.spells.insert(spell.id, Spell { to: Some(now), ..spell });
        }
    }

    /// The distance is absolute, because the clock may have been set back since the last incident.
    fn join_or_open(&mut self, now: Millis, window: Millis, last_incident: &mut i64) -> i64 {
        let incident = match self.incident {
            Some((id, ended)) if (now - ended).abs() < window => id,
            earlier => {
                self.counts_calls_from = earlier.map_or(0, |(_, ended)| ended + 1);
                self.stderr = None;
                *last_incident += 1;
                *last_incident
            }
        };
        self.incident = Some((incident, now));
        incident
    }

    fn trouble(&self, row: &Row, incident: i64, run: Run, settings: &config::Server) -> Trouble {
        let planned = is_planned(row);
        let first_error = if planned {
            holds(row).filter_map(|breaker| Some(breaker.hold.as_ref()?.at.timestamp_millis())).max()
        } else {
            self.first_errors.behind(row, run.to, millis(settings.health.window), settings.breaker.count_tool_errors)
        };
        Trouble {
            incident,
            opened_as: incident,
            instance: row.key.scope.as_ref().map(ToString::to_string),
            planned,
            lead: first_error.unwrap_or(run.to).max(self.counts_calls_from).max(run.from).min(run.to),
            cause: (&cause(row)).into(),
        }
    }

    fn begin_stderr(&mut self, spell: i64, row: &Row, now: Millis, logs: Logs, records: &mut Records) {
        let lines = logs(row, 0, STDERR_LINES);
        let last_seq = lines.last().map_or(0, |line| line.seq);
        let recent = lines.iter().map(|line| stderr_line(spell, line)).filter(|line| line.at >= now - STDERR_BEFORE);
        records.stderr.extend(recent);
        let until = now + STDERR_AFTER;
        self.stderr = Some(StderrCapture { spell, key: row.key.clone(), until, last_seq, room: STDERR_LINES });
    }

    fn capture_stderr(&mut self, rows: &[Arc<Row>], now: Millis, logs: Logs, records: &mut Records) {
        let Some(capture) = self.stderr.as_mut().filter(|capture| now <= capture.until) else { return };
        let Some(row) = rows.iter().find(|row| row.key == capture.key) else { return };
        for line in logs(row, capture.last_seq, capture.room) {
            capture.last_seq = line.seq;
            capture.room = capture.room.saturating_sub(1);
            records.stderr.push(stderr_line(capture.spell, &line));
        }
    }

    fn renumber(&mut self, from: i64, to: i64) {
        let open = self.spell.iter_mut().flat_map(|spell| &mut spell.trouble).map(|trouble| &mut trouble.incident);
        let latest = self.incident.iter_mut().map(|(id, _)| id);
        open.chain(latest).filter(|id| **id == from).for_each(|id| *id = to);
    }
}

fn stderr_line(spell: i64, line: &LogLine) -> StderrLine {
    StderrLine { spell, at: line.at.timestamp_millis(), text: line.text.to_string() }
}

fn standing(row: &Row) -> Standing {
    match row.health() {
        Health::Healthy => Standing::Healthy,
        Health::AtRisk => Standing::AtRisk,
        Health::Blocked if row.condition() == Condition::Held => Standing::Held,
        Health::Blocked => Standing::Blocked,
    }
}

fn holds(row: &Row) -> impl Iterator<Item = &BreakerView> {
    let breakers = std::iter::once(&row.breaker).chain(row.tool_breakers.iter().map(|(_, breaker)| breaker));
    breakers.filter(|breaker| breaker.state == BreakerState::Held)
}

/// Says whether nothing is wrong but an operator's hold, on the server or on some of its tools.
fn is_planned(row: &Row) -> bool {
    match row.condition() {
        Condition::Held => true,
        Condition::ToolsBlocked => row.symptoms.is_empty() && holds(row).count() == row.tool_breakers.len(),
        _ => false,
    }
}

/// Unlike a row's explanation, this speaks of no time that has passed, so it stays true.
fn cause(row: &Row) -> Cause {
    let headline = row.headline();
    if is_planned(row)
        && let Some(hold) = holds(row).find_map(|breaker| breaker.hold.as_ref())
    {
        let tool = hold.tool.as_ref().map(|tool| format!("{tool} was ")).unwrap_or_default();
        let reason = hold.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        return format!("{tool}held by {}{reason}", hold.by).into();
    }
    let symptom = row.symptoms.first().map(|symptom| Cause::from(symptom.message.clone()));
    let detail = match row.condition() {
        Condition::Open | Condition::HalfOpen => row.breaker.cause.clone().or_else(|| row.last_error.clone()),
        Condition::ToolsBlocked => row.tool_breakers.iter().find_map(|(_, breaker)| breaker.cause.clone()).or(symptom),
        Condition::Queued => row.cause.as_ref().map(|cause| cause.to_string().into()),
        Condition::Unresponsive => None,
        _ if row.health() == Health::Blocked => row.last_error.clone(),
        _ => symptom.or_else(|| row.last_error.clone()),
    };
    detail.map_or_else(|| headline.into(), |detail| detail.reworded(|detail| format!("{headline}: {detail}")))
}
