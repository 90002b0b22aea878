//! Lists what goes wrong in the demo's made-up past.

use std::time::Duration;

use chrono::{DateTime, Utc};

use super::profiles;
use super::script::OPERATOR;
use crate::model::{AgentName, Moment, Reason};
use crate::snapshot::{BreakerState, BreakerView, Event, EventKind, Hold, Impact, LogLine, Row, State, Step};

pub struct Episode {
    pub server: &'static str,
    pub minutes_ago: u32,
    pub minutes: u32,
    /// This puts the row in trouble from now, for so long, and gives the event that tells of it.
    pub begin: fn(&mut Row, Moment, DateTime<Utc>, Duration) -> Event,
    /// Agents are told this meanwhile.
    pub refusal: (Reason, &'static str),
    pub end: (EventKind, &'static str),
}

pub const EPISODES: &[Episode] = &[
    Episode {
        server: "sentry",
        minutes_ago: 95,
        minutes: 10,
        begin: hold,
        refusal: (Reason::Held, "An operator has taken the MCP server sentry out of service: rotating its API key."),
        end: (EventKind::BreakerClosed, "the hold expired"),
    },
    Episode {
        server: "slack",
        minutes_ago: 47,
        minutes: 9,
        begin: fail_to_start,
        refusal: (Reason::Unavailable, "The MCP server slack cannot be started."),
        end: (EventKind::Ready, "ready in 40ms"),
    },
    Episode {
        server: "postgres",
        minutes_ago: 21,
        minutes: 5,
        begin: open_breaker,
        refusal: (Reason::CircuitOpen, "The MCP server postgres is failing. Try again later."),
        end: (EventKind::BreakerClosed, "a trial call succeeded"),
    },
];

impl Episode {
    pub fn is_under_way(&self, minutes_ago: u32) -> bool {
        (self.minutes_ago - self.minutes + 1..=self.minutes_ago).contains(&minutes_ago)
    }
}

fn hold(row: &mut Row, now: Moment, at: DateTime<Utc>, length: Duration) -> Event {
    let (server, reason) = (row.key.server.clone(), Some("rotating its API key".into()));
    let hold = Hold { server, tool: None, by: OPERATOR.into(), reason, at, until: Some(at + length), drained: false };
    let event = Event::about(&row.key, EventKind::BreakerHeld, "held for 10m");
    let event = event.because(hold.reason.clone()).by(Some(OPERATOR.into()));
    let (hold, until) = (Some(hold), Some(now + length));
    row.breaker = BreakerView { state: BreakerState::Held, since: now, until, hold, ..BreakerView::default() };
    event
}

fn fail_to_start(row: &mut Row, now: Moment, at: DateTime<Utc>, _: Duration) -> Event {
    let cause = "exited with status 1";
    *row = Row {
        key: row.key.clone(),
        state: State::Failed,
        since: now,
        owned: true,
        restarts: 5,
        failed_starts: (5, 5),
        last_error: Some(cause.into()),
        log_tail: complaint(row, at),
        ..Row::default()
    };
    Event::about(&row.key, EventKind::Exited, cause)
}

fn open_breaker(row: &mut Row, now: Moment, at: DateTime<Utc>, length: Duration) -> Event {
    let cause = "3 failures in a row, the last: run_query timed out after 2s";
    let (state, until) = (BreakerState::Open, Some(now + length));
    row.breaker = BreakerView { state, since: now, until, cause: Some(cause.into()), ..BreakerView::default() };
    row.next = vec![(now + length, Step::HalfOpen)];
    row.log_tail = complaint(row, at);
    Event::about(&row.key, EventKind::BreakerOpened, cause)
}

fn complaint(row: &Row, at: DateTime<Utc>) -> Vec<LogLine> {
    let line = profiles::named(row.key.server.as_str()).map(|it| LogLine { seq: 1, at, text: it.error_message.into() });
    line.into_iter().collect()
}

pub fn note_refusal(row: &mut Row, agent: &str, now: Moment) {
    let agent = AgentName::from(agent);
    let impact = row.impact.get_or_insert_with(|| Impact { since: now, calls: 0, agents: 0, worst: Vec::new() });
    impact.calls += 1;
    match impact.worst.iter_mut().find(|(name, _)| *name == agent) {
        Some((_, calls)) => *calls += 1,
        None => impact.worst.push((agent, 1)),
    }
    impact.worst.sort_by_key(|(_, calls)| std::cmp::Reverse(*calls));
    impact.agents = impact.worst.len();
}
