//! Draws everything about one instance, as a page that scrolls.

use std::cmp::Reverse;
use std::time::Duration;

use ratatui::layout::Rect;
use ratatui::text::Line;
use unicode_width::UnicodeWidthStr;

use super::figures::{self, counter, or_dash};
use super::pane::{Canvas, StyledLine, list_title, pad, scrolled, side_by_side, span, why_empty, wrap_beside};
use super::server_columns::breaker_style;
use super::table::Align::{Left, Rest, Right};
use super::table::{Column, Table, column};
use super::{chart, history_chart, list, why};
use crate::console::app::App;
use crate::console::hosts::Host;
use crate::console::theme::{ACCENT, BOLD, FAINT, PLAIN, WARN};
use crate::model::Moment;
use crate::model::units::{self, count};
use crate::snapshot::{BreakerState, Detail, Row, ToolView, elapsed};

const TWO_COLUMNS_FROM: usize = 110;
const COLUMN_GAP: usize = 4;
const CHART_ROWS: usize = 6;
const MIN_HISTORY_ROWS: usize = 12;
const MAX_EXPLANATION_LINES: usize = 40;
const MAX_TOOLS: usize = 200;
const MAX_ERROR_LINES: usize = 4;
const CHANGES_LISTED: usize = 3;

const TOOLS: &[Column<ToolView>] = &[
    column("TOOL", 16, Rest, 0, |tool, _| span(tool.name.to_string(), PLAIN)),
    column("CALLS", 5, Right, 0, |tool, _| counter(tool.calls, PLAIN)),
    column("ERRORS", 6, Right, 0, |tool, _| counter(tool.errors, WARN)),
    column("P95", 5, Right, 1, |tool, _| or_dash(tool.p95.map(figures::latency))),
    column("LAST ERROR", 15, Left, 2, |tool, _| {
        tool.last_error.as_deref().map_or(or_dash(None), |error| span(error, WARN))
    }),
];

const ALL_TOOLS: &[Column<ToolView>] = &[
    column("TOOL", 24, Left, 0, |tool, _| span(tool.name.to_string(), BOLD)),
    column("CALLS", 5, Right, 0, |tool, _| counter(tool.calls, PLAIN)),
    column("ERRORS", 6, Right, 0, |tool, _| counter(tool.errors, WARN)),
    column("P95", 5, Right, 2, |tool, _| or_dash(tool.p95.map(figures::latency))),
    column("LAST OK", 7, Right, 3, |tool, host| or_dash(tool.last_ok.map(|at| figures::age(host.now - at)))),
    column("LAST ERROR", 15, Rest, 1, |tool, _| {
        tool.last_error_shown().map_or(or_dash(None), |error| span(error.as_str(), WARN))
    }),
];

pub fn draw_tools(app: &App, canvas: &mut Canvas, area: Rect) {
    let target = &app.view_data.target;
    let tools: Vec<_> = app.view_data.listed_tools().into_iter().map(|tool| target.host.with(tool.clone())).collect();
    let title = list_title(app, format!("Tools of {}", figures::name_on_host(target, &app.hosts[target.host])));
    let inner = canvas.pane(area, FAINT, title, vec![span(count(tools.len(), "tool"), FAINT)]);
    if tools.is_empty() {
        return canvas.empty(inner, &why_empty(app, "It has listed no tool."));
    }
    let selected = app.view_data.selected(&app.hosts);
    list::draw(app, canvas, inner, ALL_TOOLS, &tools.iter().collect::<Vec<_>>(), Some(selected));
}

pub fn draw(app: &App, canvas: &mut Canvas, area: Rect) {
    let host = &app.hosts[app.view_data.target.host];
    let Some(row) = host.snapshot.servers.iter().find(|row| app.view_data.target.covers(&row.key)) else {
        let inner = canvas.pane(area, FAINT, vec![span(figures::short_name(&app.view_data.target), BOLD)], Vec::new());
        return canvas.empty(inner, "This instance is gone. Esc goes back.");
    };
    let inner = canvas.inner(area);
    let width = usize::from(inner.width);
    let mut page = why::lines(app, host, row, width, MAX_EXPLANATION_LINES);
    match &app.view_data.detail {
        Some(detail) => page.extend(sections(host, row, detail, width)),
        None if app.hosts.past.is_some() => {
            let rows = usize::from(inner.height).saturating_sub(page.len() + 2).max(MIN_HISTORY_ROWS);
            let title = format!("The {} before", app.view_data.window().name);
            page.extend(section(&title, history_chart::stacked(app, width, rows), width));
        }
        None => page.extend([Line::default(), span(why_empty(app, ""), FAINT).into()]),
    }
    let (shown, more) = scrolled(app, page, inner.height.into());
    canvas.pane(area, FAINT, vec![why::title(app, host, row)], more.into_iter().chain(why::facts(host, row)).collect());
    canvas.lines(inner, shown);
}

fn sections(host: &Host, row: &Row, detail: &Detail, full_width: usize) -> Vec<StyledLine> {
    let two_columns = full_width >= TWO_COLUMNS_FROM;
    let width = if two_columns { (full_width - COLUMN_GAP) / 2 } else { full_width };
    let pair = |first, second| {
        if two_columns { side_by_side(first, second, width + COLUMN_GAP) } else { [first, second].concat() }
    };
    let chart = chart::latency(&detail.latency, host.now, width, CHART_ROWS);
    let chart = chart.unwrap_or_else(|| vec![span("No call has ended in the last few minutes.", FAINT).into()]);
    [
        pair(section("Breaker", breaker(host, row, detail, width), width), section("Latency, p95", chart, width)),
        pair(section("Tools", tools(host, detail, width), width), section("Settings", settings(detail, width), width)),
    ]
    .concat()
}

pub fn section(title: &str, body: Vec<StyledLine>, width: usize) -> Vec<StyledLine> {
    let rule = span(format!(" {}", "─".repeat(width.saturating_sub(title.len() + 1))), FAINT);
    [Line::default(), Line::from(vec![span(title, ACCENT.patch(BOLD)), rule])].into_iter().chain(body).collect()
}

fn breaker(host: &Host, row: &Row, detail: &Detail, width: usize) -> Vec<StyledLine> {
    let window = &detail.window;
    let fact = |label, text: String| wrap_beside(vec![span(pad(label, 10), FAINT)], &text, PLAIN, width, 2);
    let in_window = format!(
        "{} of {} in {} count against it; opens at {} and {:.0}%",
        window.failures,
        count(window.calls, "call"),
        units::duration(window.length),
        window.opens_at_failures,
        window.opens_at_rate * 100.0
    );
    let in_a_row = format!("{} failed; opens at {}", row.breaker.failures_in_a_row, window.opens_at_failures_in_a_row);
    let mut lines =
        [fact("Window", in_window), fact("In a row", in_a_row), timeline(host.now, &detail.timeline, width)].concat();
    let change = |(at, state): &(Moment, BreakerState)| {
        let state = span(pad(&state.as_str().replace('_', "-"), 10), breaker_style(*state));
        Line::from(vec![state, span(format!("{} ago", elapsed(host.now - *at)), FAINT)])
    };
    lines.extend(detail.timeline.iter().rev().take(CHANGES_LISTED).map(change));
    lines
}

/// Draws the breaker's states from before its oldest known change until now. Each state has its own height as well as
/// its own colour.
fn timeline(now: Moment, changes: &[(Moment, BreakerState)], width: usize) -> Vec<StyledLine> {
    let Some((first, _)) = changes.first() else {
        return vec![span("It has not changed since the supervisor started.", FAINT).into()];
    };
    let time_span = Duration::from_secs(((now - *first).as_secs() / 60 + 1) * 60);
    let step = time_span / width.max(1) as u32;
    let cell = |index: usize| {
        let end = now - step * (width - 1 - index) as u32;
        let within = changes.iter().filter(|(at, _)| (end - step..=end).contains(at));
        let before = changes.iter().rfind(|(at, _)| *at <= end);
        // The worst state in a step is the one shown, so that no short opening is missed.
        let state = within.chain(before).map(|(_, state)| *state).max().unwrap_or_default();
        let symbol = match state {
            BreakerState::Closed => "▁",
            BreakerState::HalfOpen => "▄",
            BreakerState::Held => "▆",
            BreakerState::Open => "█",
            BreakerState::Unknown => "?",
        };
        span(symbol, breaker_style(state))
    };
    vec![Line::default(), (0..width).map(cell).collect(), chart::time_axis(time_span, 0, width)]
}

pub fn tools(host: &Host, detail: &Detail, width: usize) -> Vec<StyledLine> {
    if detail.tools.is_empty() {
        return vec![span("It has listed no tool.", FAINT).into()];
    }
    let mut tools: Vec<_> = detail.tools.iter().collect();
    tools.sort_by_key(|tool| Reverse((tool.errors, tool.calls)));
    let table = Table::fit(TOOLS, width);
    let rest =
        tools.len().checked_sub(MAX_TOOLS + 1).map(|more| span(format!("and {} quieter", more + 1), FAINT).into());
    let rows =
        tools.into_iter().take(MAX_TOOLS).flat_map(|tool| [vec![table.row(tool, host)], words(tool, width)].concat());
    [table.heading()].into_iter().chain(rows).chain(rest).collect()
}

/// The words of an error go under their tool's row, since no column is wide enough for them.
fn words(tool: &ToolView, width: usize) -> Vec<StyledLine> {
    let Some(text) = &tool.error_text else { return Vec::new() };
    wrap_beside(vec![span("  ", FAINT)], text.for_operator(), WARN, width, MAX_ERROR_LINES)
}

fn settings(detail: &Detail, width: usize) -> Vec<StyledLine> {
    let key_width = detail.settings.iter().map(|(key, _)| key.width()).max().unwrap_or(0).min(width / 2);
    let setting =
        |key: &str, value: &str| wrap_beside(vec![span(pad(key, key_width) + "  ", FAINT)], value, PLAIN, width, 4);
    detail.settings.iter().flat_map(|(key, value)| setting(key, value)).collect()
}
