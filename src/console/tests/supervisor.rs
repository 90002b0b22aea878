//! Stands in for a supervisor with a history, and answers whatever a console asks.
//!
//! It has run for an hour. On host N, the last server was held from `HELD_FROM + 100 N` for 300 seconds.

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};

use super::fixture::*;
use crate::console::app::{Job, JobResult};
use crate::console::hosts::Host;
use crate::model::{ErrorText, ErrorTextMode, Moment, Outcome, Reason};
use crate::snapshot::*;

pub const STARTED: i64 = -3600;
pub const HELD_FROM: i64 = -1000;
const CALLS_ON_RECORD: u64 = 6000;

impl Console {
    /// Draws and answers until nothing more is asked, and returns all that was.
    pub fn settle(&mut self, width: u16, height: u16) -> Vec<Command> {
        self.settle_with(width, height, |host, command| Some(answer(host, command)))
    }

    /// A host stays silent where `answer` gives nothing.
    pub fn settle_with(
        &mut self,
        width: u16,
        height: u16,
        answer: impl Fn(&Host, &Command) -> Option<Answer>,
    ) -> Vec<Command> {
        let mut asked = Vec::new();
        for _ in 0..100 {
            self.screen(width, height);
            let jobs = self.0.jobs();
            if jobs.is_empty() {
                return asked;
            }
            for job in jobs {
                let (Job::Query { command, .. } | Job::Seek { command, .. }) = &job else { panic!("{job:?} acts") };
                asked.push(command.item.clone());
                let Some(answer) = answer(&self.0.hosts[command.host], command) else { continue };
                let answer = command.host.with(answer);
                self.0.finish_job(match job {
                    Job::Query { ticket, .. } => JobResult::Answered { ticket, answer },
                    Job::Seek { ticket, .. } => JobResult::Found { ticket, answer },
                    _ => continue,
                });
            }
        }
        panic!("the console does not stop asking");
    }

    /// Presses each key, and answers what it leads to.
    pub fn drive(&mut self, keys: &str) -> &mut Self {
        for key in keys.chars() {
            self.press(&key.to_string()).settle(80, 24);
        }
        self
    }
}

pub fn answer(host: &Host, command: &Command) -> Answer {
    Ok(match command {
        Command::Query(Query::History(query)) => Reply::History(history(host, query)),
        Command::Query(Query::Detail { .. }) => detail(),
        Command::Query(Query::Calls) => calls(&[7, 9]),
        Command::Query(Query::Agents) => Reply::Agents(agents()),
        Command::Query(Query::Logs { after: None, .. }) => Reply::Logs(vec![
            log(1, "listening on stdio"),
            log(2, &"a long line about a 接続 that timed out, ".repeat(5)),
        ]),
        Command::Query(Query::Logs { .. }) => Reply::Logs(Vec::new()),
        Command::Query(Query::Events(_)) => Reply::Events(Vec::new()),
        other => panic!("{other:?} is no query"),
    })
}

fn agents() -> Vec<AgentView> {
    let agent = |name: &str, calls, errors| AgentView {
        name: name.into(),
        calls,
        errors,
        servers: vec!["postgres".into(), "slack".into()],
        last_seen: Some(at(-4)),
        last_minute: Some(Traffic { calls: calls / 100, errors: errors / 100, ..Traffic::default() }),
        ..AgentView::default()
    };
    let message = "it has made the same call to run_query 20 times, and got the same error".into();
    let symptom =
        Symptom { kind: SymptomKind::Looping, tool: None, since: at(-60), last_seen: at(0), message, error: None };
    let symptoms = vec![AgentSymptom { server: "postgres".into(), symptom }];
    let (by, reason) = ("root".into(), Some("it loops".into()));
    let holds =
        vec![AgentHold { agent: "nightly-report".into(), server: None, by, reason, at: wall(-30), until: None }];
    let runaway = AgentView { refused: 30, symptoms, holds, ..agent("nightly-report", 12_040, 900) };
    vec![runaway, agent("support-bot", 310, 2), agent("web-tester", 48_000, 0)]
}

fn history(host: &Host, query: &HistoryQuery) -> HistoryReply {
    match query {
        HistoryQuery::Frame(seek) => HistoryReply::Frame(frame(host, *seek).map(Box::new)),
        HistoryQuery::Calls(query) => HistoryReply::Calls(page(query)),
        HistoryQuery::Totals(_) => {
            HistoryReply::Totals(vec![AgentTotals { name: "nightly-report".into(), calls: 900, ok: 863 }])
        }
        HistoryQuery::Incidents { .. } => HistoryReply::Incidents(incidents(host)),
        HistoryQuery::Incident { .. } => HistoryReply::Timeline(Box::new(timeline(host))),
        HistoryQuery::Uptime { .. } => HistoryReply::Uptime(uptime(host)),
        HistoryQuery::Chart { until, span, steps, .. } => HistoryReply::Chart(chart(*until, *span, *steps)),
        other => panic!("a console has no use for {other:?}"),
    }
}

fn held_from(host: &Host) -> i64 {
    HELD_FROM + 100 * host.id.0 as i64
}

fn held_server(host: &Host) -> &Row {
    host.present().servers.last().unwrap()
}

fn frame(host: &Host, seek: Seek) -> Option<PastFrame> {
    let second = |at: DateTime<Utc>| (host.our_time(at) - wall(0)).num_seconds();
    let changes = [STARTED, held_from(host), held_from(host) + 300];
    let found = match seek {
        Seek::At(at) => second(at),
        Seek::AtOrBefore(at) => second(at).min(0),
        Seek::AtOrAfter(at) => second(at).max(STARTED),
        Seek::ChangeBefore(at) => changes.into_iter().rfind(|change| *change < second(at))?,
        Seek::ChangeAfter(at) => changes.into_iter().find(|change| *change > second(at))?,
        Seek::IncidentBefore(at) => Some(held_from(host)).filter(|from| *from < second(at))?,
        Seek::IncidentAfter(at) => Some(held_from(host)).filter(|from| *from > second(at))?,
        Seek::End => 0,
    };
    if !(STARTED..=0).contains(&found) {
        return None;
    }
    let mut snapshot = Snapshot { wall: host.its_time(wall(found)), ..host.present().clone() };
    snapshot.events.retain(|event| event.at <= wall(found));
    if (changes[1]..changes[2]).contains(&found) {
        let row = Arc::make_mut(snapshot.servers.last_mut()?);
        let (server, by, reason) = (row.key.server.clone(), "ops".into(), Some("schema migration".into()));
        let hold = Some(Hold { server, tool: None, by, reason, at: wall(changes[1]), until: None, drained: false });
        row.breaker = BreakerView { state: BreakerState::Held, since: Moment::ZERO, hold, ..BreakerView::default() };
    }
    let is_incident = matches!(seek, Seek::IncidentBefore(_) | Seek::IncidentAfter(_));
    Some(PastFrame { snapshot, incident: is_incident.then(|| (2, held_server(host).key.clone())) })
}

/// Two calls have ended each second, and of every seven one was refused and one got an error.
fn call(seq: u64) -> PastCall {
    let (outcome, reason) = match seq % 7 {
        0 => (Outcome::Refused, Some(Reason::CircuitOpen)),
        3 => (Outcome::Error, None),
        _ => (Outcome::Ok, None),
    };
    let [agent, server, tool] =
        [["nightly-report", "postgres", "run_query"], ["support-bot", "slack", "post_message"]][seq as usize % 2];
    let words = || (outcome == Outcome::Error).then_some("relation orders does not exist");
    PastCall {
        seq,
        id: 1_790_000_000_000_000 + seq,
        at: wall((seq as i64 - CALLS_ON_RECORD as i64) / 2),
        instance: Some(key(server)),
        agent: agent.into(),
        method: "tools/call".into(),
        tool: Some(tool.into()),
        outcome,
        reason,
        delivered: reason.is_none(),
        code: None,
        waited: Duration::ZERO,
        took: Duration::from_millis(seq * 7919 % 400),
        sentence: reason.map(|_| "The MCP server is failing. Try again in 18s.".into()),
        error: ErrorText::read(ErrorTextMode::Shown, words),
        trace_id: None,
    }
}

fn page(CallQuery { filter, after, before, limit }: &CallQuery) -> CallPage {
    let matches = |call: &PastCall| {
        !(filter.failed && call.outcome == Outcome::Ok)
            && filter.agent.as_ref().is_none_or(|agent| call.agent == *agent)
            && filter.tool.as_ref().is_none_or(|tool| call.tool.as_ref() == Some(tool))
            && filter.server.as_ref().is_none_or(|server| call.instance == Some(key(server.as_str())))
            && filter.period.until.is_none_or(|until| call.at <= until)
    };
    let range = after.unwrap_or(0) + 1..before.unwrap_or(CALLS_ON_RECORD + 1);
    let mut calls: Vec<_> = range.rev().map(call).filter(matches).take(*limit).collect();
    calls.reverse();
    CallPage { calls, last_seq: CALLS_ON_RECORD, ..CallPage::default() }
}

fn incidents(host: &Host) -> Vec<Incident> {
    let planned = Incident {
        id: 2,
        from: wall(held_from(host)),
        to: Some(wall(held_from(host) + 300)),
        servers: vec![held_server(host).key.server.clone()],
        cause: "held by ops: schema migration".into(),
        planned: true,
        calls: 37,
        agents: vec![("nightly-report".into(), 30), ("support-bot".into(), 7)],
    };
    let cause = "3 failures in a row, the last: run_query timed out after 10s".into();
    let servers = vec!["postgres".into(), "slack".into()];
    let ongoing = Incident { id: 3, from: wall(-112), to: None, servers, cause, planned: false, ..planned.clone() };
    vec![planned, ongoing]
}

fn timeline(host: &Host) -> Timeline {
    let server = held_server(host).key.to_string();
    let happened =
        |seconds, kind, message| Event { at: wall(held_from(host) + seconds), ..event(1, &server, kind, message) };
    Timeline {
        incident: incidents(host).remove(0),
        changes: vec![happened(-90, EventKind::ToolsChanged, "added: migrate")],
        versions: vec![VersionChange { server: server.as_str().into(), before: "1.4".into(), after: "2.0".into() }],
        events: vec![
            happened(0, EventKind::BreakerHeld, "held by ops: schema migration"),
            happened(300, EventKind::BreakerClosed, "reset by ops"),
        ],
        events_left_out: 0,
        first_failure: Some(call(4004)),
        stderr: vec![(key(&server), vec![log(1, "migrating to schema 12")])],
        was_cut_short: false,
    }
}

fn uptime(host: &Host) -> Vec<Uptime> {
    let server = |(row, number): (&Arc<Row>, u64)| Uptime {
        name: row.key.server.clone(),
        calls: number % 4 * 900,
        ok: number % 4 * (900 - number % 3 * 19),
        blocked: Duration::from_secs(number % 4 * (number % 3) * 70),
        unknown: Duration::from_secs(82_800),
        incidents: number % 4 * (number % 3),
        ..Uptime::default()
    };
    host.present().servers.iter().zip(0..).map(server).collect()
}

/// It has a gap in its second tenth, then a restart, and later a reload that errors follow.
fn chart(until: DateTime<Utc>, span: Duration, steps: usize) -> Vec<ChartStep> {
    let steps = steps.min(60) as u32;
    let step = |index: u32| {
        let (start, tenth) = (until - span + span / steps * index, index * 10 / steps);
        let is_first_of = |wanted| u32::from(tenth == wanted && (index - 1) * 10 / steps != wanted);
        if tenth == 1 {
            return ChartStep { start, ..ChartStep::default() };
        }
        let calls = u64::from(80 + index * 7919 % 40);
        ChartStep {
            start,
            is_known: true,
            calls,
            errors: if tenth == 7 { calls / 2 } else { 0 },
            p50: None,
            p95: Some(Duration::from_millis(if tenth == 7 { 2000 } else { calls * 3 })),
            cpu_percent: Some(calls as f64 / 10.0),
            memory_bytes: Some(u64::from(60 + index) << 20),
            restarts: is_first_of(2),
            reloads: is_first_of(7),
        }
    };
    (0..steps).map(step).collect()
}
