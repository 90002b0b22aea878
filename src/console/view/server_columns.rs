//! Lists the columns of the table of servers, and fills their cells.

use ratatui::style::Style;

use super::chart;
use super::figures::{self, age, countdown, counter, or_dash};
use super::pane::{StyledSpan, span};
use super::servers::colour;
use super::table::Align::{Left, Rest, Right};
use super::table::{Column, column};
use crate::console::entry::{Entry, Nesting};
use crate::console::hosts::Host;
use crate::console::theme::{ACCENT, BAD, BOLD, DELIBERATE, FAINT, GOOD, PLAIN, WARN};
use crate::model::StopCause;
use crate::model::units::count;
use crate::snapshot::{BreakerState, Condition, Health, Row, State, Step, Symptom};

const TREND_WIDTH: usize = 10;

/// The ranks follow what an incident needs: first what agents are getting, then whether the server lives.
pub const COLUMNS: &[Column<Entry>] = &[
    column("STATE", 12, Left, 0, |entry, _| state(entry.figures().state)),
    column("BREAKER", 9, Left, 0, |entry, host| breaker(entry.figures(), host)),
    column("PING", 4, Right, 5, |entry, host| last_alive(entry.figures(), host)),
    column("NEXT", 4, Right, 6, |entry, host| next_probe(entry.figures(), host)),
    column("RTT", 5, Right, 10, |entry, _| or_dash(entry.figures().keepalive.last_rtt.map(figures::latency))),
    column("TREND", TREND_WIDTH, Left, 12, |entry, _| trend(entry.figures())),
    column("BUSY", 4, Right, 2, |entry, _| busy(entry.figures())),
    column("CALLS", 5, Right, 3, |entry, _| counter(entry.figures().traffic.answered(), PLAIN)),
    column("ERR", 4, Right, 1, |entry, _| figures::error_rate(&entry.figures().traffic)),
    column("P95", 5, Right, 4, |entry, _| or_dash(entry.figures().traffic.agents_p95().map(figures::latency))),
    column("MEM", 5, Right, 7, |entry, _| or_dash(entry.figures().memory_bytes.map(figures::size))),
    column("CPU", 4, Right, 9, |entry, _| or_dash(entry.figures().cpu_percent.map(figures::cpu))),
    column("RESTART", 7, Right, 11, |entry, _| counter(entry.figures().restarts, WARN)),
    column("RECONN", 6, Right, 13, |entry, _| counter(entry.figures().reconnects, PLAIN)),
    column("NOTE", 22, Rest, 8, note),
];

/// Any reply proves that a server lives, so a busy one is seldom probed.
fn last_alive(row: &Row, host: &Host) -> StyledSpan {
    or_dash(row.keepalive.last_ok.max(row.keepalive.last_reply).map(|at| age(host.now - at)))
}

fn state(state: State) -> StyledSpan {
    let style = match state {
        State::Ready => GOOD,
        State::Stopped | State::Disabled => FAINT,
        State::Starting | State::Stopping => ACCENT,
        State::Queued | State::Unresponsive | State::Reconnecting | State::Unknown => WARN,
        State::Backoff | State::Failed | State::NeedsAuth => BAD,
    };
    span(state.as_str(), style)
}

pub fn breaker_style(state: BreakerState) -> Style {
    match state {
        BreakerState::Closed => GOOD,
        BreakerState::HalfOpen | BreakerState::Unknown => WARN,
        BreakerState::Open => BAD,
        BreakerState::Held => DELIBERATE,
    }
}

fn breaker(row: &Row, host: &Host) -> StyledSpan {
    let left = row.breaker.until.map(|until| countdown(until - host.now)).unwrap_or_default();
    let text = match row.breaker.state {
        BreakerState::Closed if row.tool_breakers.is_empty() => return span("closed", FAINT),
        BreakerState::Closed => return span(count(row.tool_breakers.len(), "tool"), WARN),
        BreakerState::HalfOpen => "HALF-OPEN".into(),
        BreakerState::Unknown => "unknown".into(),
        BreakerState::Open => format!("OPEN {left}"),
        BreakerState::Held => format!("HELD {left}"),
    };
    span(text, breaker_style(row.breaker.state).patch(BOLD))
}

fn next_probe(row: &Row, host: &Host) -> StyledSpan {
    or_dash(row.when(Step::Probe).map(|at| countdown(at - host.now)).or(row.when(Step::Miss).map(|_| "now".into())))
}

fn trend(row: &Row) -> StyledSpan {
    let trend = chart::trend(&row.keepalive.trend, TREND_WIDTH);
    if matches!(row.state, State::Ready | State::Unresponsive) { trend } else { trend.style(FAINT) }
}

fn busy(row: &Row) -> StyledSpan {
    match row.waiting {
        0 => counter(row.in_flight as u64, BOLD),
        waiting => span(format!("{}+{waiting}", row.in_flight), WARN),
    }
}

fn note(entry: &Entry, host: &Host) -> StyledSpan {
    let row = &entry.row;
    if let Nesting::Group { instances, .. } = &entry.nesting
        && row.symptoms.is_empty()
    {
        return span(count(instances.len(), "instance"), FAINT);
    }
    if let Some(time) = row.pinned_to
        && row.health() == Health::Healthy
    {
        return span(format!("pinned to {}", figures::day_and_time(time)), DELIBERATE);
    }
    let idle = row.last_used.map(|used| host.now - used).filter(|idle| idle.as_secs() >= 120 && row.in_flight == 0);
    let text = match (row.condition(), &row.breaker.hold, &row.cause) {
        (Condition::Held, Some(hold), _) => hold.reason.as_ref().map_or(format!("by {}", hold.by), ToString::to_string),
        (Condition::Unresponsive, ..) => {
            format!("missed {} of {} probes", row.keepalive.misses, row.keepalive.max_misses)
        }
        (Condition::Stopped, _, Some(StopCause::Evicted(_))) => {
            format!("evicted {} ago", age(host.now - row.since))
        }
        (Condition::Stopped | Condition::Stopping | Condition::Draining, _, Some(cause)) => cause.to_string(),
        (Condition::Stopped, ..) => "starts when called".into(),
        (Condition::Serving, ..) if row.pinned => "pinned".into(),
        (Condition::Serving, ..) if host.snapshot.fleet.next_out.as_ref() == Some(&row.key) => "next out".into(),
        (Condition::Serving, ..) => idle.map(|idle| format!("idle {}", age(idle))).unwrap_or_default(),
        (Condition::Symptom(_), ..) => row.symptoms.first().map(Symptom::note).unwrap_or_default(),
        _ => row.headline().into(),
    };
    span(text, if row.health() == Health::Healthy { FAINT } else { colour(row) })
}
