//! Draws the table of servers.

use ratatui::layout::Rect;
use ratatui::style::Style;
use unicode_width::UnicodeWidthStr;

use super::chart;
use super::figures::{self, age, countdown, counter, or_dash};
use super::pane::{Canvas, StyledLine, StyledSpan, cut, highlighted, list_title, pad, span, window};
use super::table::Align::{Left, Rest, Right};
use super::table::{Column, Table, column};
use crate::console::app::App;
use crate::console::server_list::{Entry, Nesting};
use crate::console::theme::{self, ACCENT, BAD, BOLD, DELIBERATE, FAINT, GOOD, KEY, PLAIN, WARN};
use crate::model::StopCause;
use crate::model::units::count;
use crate::snapshot::{BreakerState, Condition, Health, Row, State, Step};

const GUTTER: usize = 4;
const TREND_WIDTH: usize = 10;

const COLUMNS: &[Column<Entry>] = &[
    column("STATE", 12, Left, 0, |entry, _| state(entry.figures().state)),
    column("BREAKER", 9, Left, 0, |entry, app| breaker(entry.figures(), app)),
    column("PING", 4, Right, 3, |entry, app| or_dash(entry.figures().keepalive.last_ok.map(|at| age(app.now - at)))),
    column("NEXT", 4, Right, 3, |entry, app| next_probe(entry.figures(), app)),
    column("RTT", 5, Right, 4, |entry, _| or_dash(entry.figures().keepalive.last_rtt.map(figures::latency))),
    column("TREND", TREND_WIDTH, Left, 8, |entry, _| trend(entry.figures())),
    column("BUSY", 4, Right, 2, |entry, _| busy(entry.figures())),
    column("CALLS", 5, Right, 9, |entry, _| counter(entry.figures().traffic.calls, PLAIN)),
    column("ERR", 4, Right, 1, |entry, _| figures::error_rate(&entry.figures().traffic)),
    column("P95", 5, Right, 6, |entry, _| or_dash(entry.figures().traffic.p95.map(figures::latency))),
    column("MEM", 5, Right, 5, |entry, _| or_dash(entry.figures().memory_bytes.map(figures::size))),
    column("RESTART", 7, Right, 10, |entry, _| counter(entry.figures().restarts, WARN)),
    column("RECONN", 6, Right, 11, |entry, _| counter(entry.figures().reconnects, PLAIN)),
    column("NOTE", 22, Rest, 7, note),
];

pub fn draw(app: &App, canvas: &mut Canvas, area: Rect) {
    let server_list = &app.server_list;
    let rows = usize::from(canvas.inner(area).height).saturating_sub(1);
    let shown = window(app, server_list.selected, server_list.entries.len(), rows);
    let inner = canvas.pane(area, FAINT, title(app), facts(app, &shown));
    if server_list.entries.is_empty() {
        return canvas.empty(inner, why_empty(app));
    }
    let width = usize::from(inner.width);
    let longest = server_list.entries.iter().map(name_width).max().unwrap_or(0);
    let name_width = longest.clamp(8, (width / 4).max(8)) + 2;
    let table = Table::fit(COLUMNS, width.saturating_sub(GUTTER + name_width));

    let heading = [span(pad("    NAME", GUTTER + name_width), FAINT)].into_iter().chain(table.heading()).collect();
    let line = |(index, entry): (usize, &Entry)| {
        let line: StyledLine = lead(app, entry, index, name_width).into_iter().chain(table.row(entry, app)).collect();
        if index == server_list.selected { highlighted(line, colour(&entry.row)) } else { line }
    };
    let lines = server_list.entries.iter().enumerate().skip(shown.start).take(rows).map(line);
    canvas.lines(inner, std::iter::once(heading).chain(lines));
}

fn why_empty(app: &App) -> &'static str {
    match app.snapshot.servers.is_empty() {
        true if app.is_lost() => "The supervisor has not been reached yet.",
        true => {
            "No server is configured. Add one to the config, or run `mcpwarden import`, and then `mcpwarden reload`."
        }
        false => "No server matches the filter. Esc clears it.",
    }
}

/// Returns the colour of a row's selection bar, and of its explanation.
pub fn colour(row: &Row) -> Style {
    match row.health() {
        Health::Healthy => ACCENT,
        _ if row.condition() == Condition::Held => DELIBERATE,
        health => theme::of(health),
    }
}

fn title(app: &App) -> Vec<StyledSpan> {
    let rows = &app.snapshot.servers;
    let mut title =
        list_title(app, format!("Servers {}", rows.chunk_by(|one, other| one.key.server == other.key.server).count()));
    for health in [Health::Blocked, Health::AtRisk] {
        let number = rows.iter().filter(|row| row.health() == health).count();
        title.extend(
            (number > 0).then(|| span(format!("{} {number} {health}", theme::mark(health)), theme::of(health))),
        );
    }
    if !rows.is_empty() && rows.iter().all(|row| row.health() == Health::Healthy) {
        title.push(span("all well", GOOD));
    }
    title.extend(
        (!app.server_list.marks.is_empty()).then(|| span(format!("{} marked", app.server_list.marks.len()), KEY)),
    );
    title
}

fn facts(app: &App, shown: &std::ops::Range<usize>) -> Vec<StyledSpan> {
    let (above, rest) = app.server_list.entries.split_at_checked(shown.start).unwrap_or_default();
    let below = rest.get(shown.len()..).unwrap_or_default();
    let sides = [("↑", above), ("↓", below)].into_iter().filter(|(_, hidden)| !hidden.is_empty());
    let mut facts: Vec<_> = sides.map(|(arrow, hidden)| off_screen(arrow, hidden)).collect();
    facts.sort_by_key(|fact| fact.style == FAINT);
    let inverted = if app.server_list.inverted { ", inverted" } else { "" };
    facts.push(span(format!("sort: {}{inverted}", app.server_list.order().name), FAINT));
    facts.push(span("rates: last 60s", FAINT));
    facts
}

fn off_screen(arrow: &str, hidden: &[Entry]) -> StyledSpan {
    let problems = || hidden.iter().filter(|entry| entry.is_problem());
    let Some(worst) = problems().min_by_key(|entry| std::cmp::Reverse(entry.row.health())) else {
        return span(format!("{arrow} {} more", hidden.len()), FAINT);
    };
    let others = Some(problems().count() - 1).filter(|others| *others > 0).map(|others| format!(" +{others}"));
    let name = cut(&figures::short_name(&worst.key), 20);
    let health = worst.row.health();
    span(format!("{arrow} {} {name}{}", theme::mark(health), others.unwrap_or_default()), theme::of(health))
}

fn name_width(entry: &Entry) -> usize {
    entry
        .key
        .scope
        .as_ref()
        .map_or(entry.key.server.as_str().len(), |scope| figures::last_path_part(&scope.shown()).width() + 2)
}

/// Draws the start of a row, which is the cursor, the mark, the health and the name.
fn lead(app: &App, entry: &Entry, index: usize, width: usize) -> [StyledSpan; 4] {
    let health = entry.row.health();
    let name = match (&entry.nesting, &entry.key.scope) {
        (Nesting::Member { last }, Some(scope)) => {
            format!("{} {}", if *last { "└" } else { "├" }, figures::last_path_part(&scope.shown()))
        }
        _ => entry.key.server.to_string(),
    };
    let style = match (health, entry.row.state) {
        (Health::Healthy, State::Stopped | State::Disabled) => FAINT,
        (Health::Healthy, _) => PLAIN,
        _ => colour(&entry.row).patch(BOLD),
    };
    [
        span(if index == app.server_list.selected { "›" } else { " " }, KEY),
        span(if app.server_list.marks.contains(&entry.key) { "*" } else { " " }, KEY),
        span(format!("{} ", theme::mark(health)), style),
        span(pad(&name, width - 1) + " ", style),
    ]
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

fn breaker(row: &Row, app: &App) -> StyledSpan {
    let left = row.breaker.until.map(|until| countdown(until - app.now)).unwrap_or_default();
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

fn next_probe(row: &Row, app: &App) -> StyledSpan {
    or_dash(row.when(Step::Probe).map(|at| countdown(at - app.now)).or(row.when(Step::Miss).map(|_| "now".into())))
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

fn note(entry: &Entry, app: &App) -> StyledSpan {
    let row = &entry.row;
    if let Nesting::Group { instances, .. } = entry.nesting {
        return span(count(instances, "instance"), FAINT);
    }
    let idle = row.last_used.map(|used| app.now - used).filter(|idle| idle.as_secs() >= 120 && row.in_flight == 0);
    let text = match (row.condition(), &row.breaker.hold, &row.cause) {
        (Condition::Held, Some(hold), _) => hold.reason.as_ref().map_or(format!("by {}", hold.by), ToString::to_string),
        (Condition::Unresponsive, ..) => {
            format!("missed {} of {} probes", row.keepalive.misses, row.keepalive.max_misses)
        }
        (Condition::Stopped, _, Some(StopCause::Evicted(_))) => {
            format!("evicted {} ago", age(app.now - row.since))
        }
        (Condition::Stopped | Condition::Stopping | Condition::Draining, _, Some(cause)) => cause.to_string(),
        (Condition::Stopped, ..) => "starts when called".into(),
        (Condition::Serving, ..) if row.pinned => "pinned".into(),
        (Condition::Serving, ..) if app.snapshot.fleet.next_out.as_ref() == Some(&row.key) => "next out".into(),
        (Condition::Serving, ..) => idle.map(|idle| format!("idle {}", age(idle))).unwrap_or_default(),
        (condition, ..) => condition.headline().into(),
    };
    span(text, if row.health() == Health::Healthy { FAINT } else { colour(row) })
}
