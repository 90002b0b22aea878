//! Fills the overview's spare room with the selected server's charts and tools, and with the fleet's traffic.

use std::cmp::Reverse;

use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::text::Line;

use super::pane::{Canvas, StyledLine, StyledSpan, pad, span, take_bottom, why_empty};
use super::{chart, detail, figures, history_chart};
use crate::console::app::App;
use crate::console::hosts::Host;
use crate::console::theme::{ACCENT, BOLD, FAINT, PLAIN};
use crate::console::traffic::{CallCount, SAMPLE_EVERY};
use crate::model::units::count;
use crate::snapshot::{Detail, Row};

/// A chart in a pane with fewer rows says too little.
pub const MIN_ROWS: usize = 9;
const MIN_PANE_WIDTH: u16 = 52;
/// A chart has its axis and its times below the bars.
const AXIS_ROWS: usize = 2;
const NO_CALLS: &str = "No call has ended in the last few minutes.";

type Pane = fn(&App, &mut Canvas, Rect);

/// The last of each list are dropped first.
const ONE_ROW: &[Pane] = &[latency, tools, traffic, busiest];
const OF_SERVER: &[Pane] = &[latency, tools, calls];
const OF_FLEET: &[Pane] = &[traffic, busiest];

pub fn draw(app: &App, canvas: &mut Canvas, mut area: Rect) {
    let height = usize::from(area.height);
    if app.hosts.past.is_some() {
        history_chart::draw_in_overview(app, canvas, area);
    } else if app.server_list.current().is_none() {
        draw_row(OF_FLEET, app, canvas, area);
    } else if height < 2 * MIN_ROWS {
        draw_row(ONE_ROW, app, canvas, area);
    } else {
        draw_row(OF_FLEET, app, canvas, take_bottom(&mut area, (height * 2 / 5).max(MIN_ROWS)));
        draw_row(OF_SERVER, app, canvas, area);
    }
}

fn draw_row(panes: &[Pane], app: &App, canvas: &mut Canvas, area: Rect) {
    let fitting = panes.len().min(usize::from(area.width / MIN_PANE_WIDTH).max(2));
    let areas = Layout::horizontal(vec![Constraint::Fill(1); fitting]).split(area);
    panes.iter().zip(areas.iter()).for_each(|(pane, area)| pane(app, canvas, *area));
}

/// Draws a pane about the selected server, from the detail that its host has answered.
fn server_pane(
    app: &App,
    canvas: &mut Canvas,
    area: Rect,
    title: &str,
    body: impl FnOnce(&Host, &Detail, usize, usize) -> Option<Vec<StyledLine>>,
) {
    let Some(entry) = app.server_list.current() else { return };
    let host = &app.hosts[entry.host];
    let name = span(figures::name_on_host(&entry.row.key, host), FAINT);
    let inner = canvas.pane(area, FAINT, vec![span(title, BOLD), name], Vec::new());
    // Until the next question is asked, the detail is still that of the server that was selected before.
    let is_its_own = app.view_data.target == entry.host.with(entry.row.key.clone());
    let detail = match &app.view_data.detail {
        Some(detail) if is_its_own => detail,
        _ if is_its_own => return canvas.empty(inner, &why_empty(app, "")),
        _ => return,
    };
    match body(host, detail, inner.width.into(), inner.height.into()) {
        Some(lines) => canvas.lines(inner, lines),
        None => canvas.empty(inner, NO_CALLS),
    }
}

fn latency(app: &App, canvas: &mut Canvas, area: Rect) {
    server_pane(app, canvas, area, "Latency, p95", |host, detail, width, rows| {
        chart::latency(&detail.latency, host.now, width, rows.saturating_sub(AXIS_ROWS))
    });
}

fn calls(app: &App, canvas: &mut Canvas, area: Rect) {
    server_pane(app, canvas, area, "Calls", |host, detail, width, rows| {
        chart::calls_by_step(&detail.latency, host.now, width, rows.saturating_sub(AXIS_ROWS))
    });
}

fn tools(app: &App, canvas: &mut Canvas, area: Rect) {
    server_pane(app, canvas, area, "Tools", |host, detail, width, rows| {
        let mut lines = detail::tools(host, detail, width);
        if lines.len() > rows {
            lines.truncate(rows.saturating_sub(1));
            let hidden = detail.tools.len().saturating_sub(rows.saturating_sub(2));
            lines.push(span(format!("and {hidden} quieter; the detail has all"), FAINT).into());
        }
        Some(lines)
    });
}

fn traffic(app: &App, canvas: &mut Canvas, area: Rect) {
    let samples = &app.traffic.samples;
    let tell = |CallCount { calls, errors }| format!("{}, {}", count(calls, "call"), count(errors, "error"));
    let now = samples.back().copied().flatten().map(|latest| span(tell(latest), PLAIN));
    let inner = canvas.pane(area, FAINT, vec![span("Fleet's calls a minute", BOLD)], now.into_iter().collect());
    let width = usize::from(inner.width);
    // One column is one sample, and the time before the console opened stays empty.
    let columns = chart::plot_width(width);
    let sample = |column: usize| samples.get((samples.len() + column).checked_sub(columns)?).copied()?;
    let counts: Vec<_> = (0..columns).map(sample).collect();
    match chart::calls(&counts, SAMPLE_EVERY * columns as u32, usize::from(inner.height).saturating_sub(AXIS_ROWS)) {
        Some(lines) => canvas.lines(inner, lines),
        None => canvas.empty(inner, "No call has ended since this console opened."),
    }
}

fn busiest(app: &App, canvas: &mut Canvas, area: Rect) {
    let inner = canvas.pane(area, FAINT, vec![span("Busiest", BOLD)], vec![span("calls, errors: last 60s", FAINT)]);
    let rows = app.hosts.live().flat_map(|host| host.snapshot.servers.iter().map(move |row| (host, &**row)));
    let mut rows: Vec<_> = rows.filter(|(_, row)| row.traffic.calls > 0).collect();
    rows.sort_by_cached_key(|(_, row)| Reverse(row.traffic.calls));
    let Some(most) = rows.first().map(|(_, row)| row.traffic.calls) else {
        return canvas.empty(inner, "No call has ended in the last minute.");
    };
    let name_width = (usize::from(inner.width) / 3).min(28);
    let bar_width = usize::from(inner.width).saturating_sub(name_width + " 12345 100%".len() + 1);
    let line = |(host, row): (&Host, &Row)| {
        let right = |figure: StyledSpan, width| span(format!("{:>width$}", figure.content), figure.style);
        let mut line = Line::from(span(pad(&figures::name_on_host(&row.key, host), name_width) + " ", PLAIN));
        line.extend(chart::gauge(row.traffic.calls as f64 / most as f64, bar_width, ACCENT));
        line.extend([
            right(figures::counter(row.traffic.calls, PLAIN), 6),
            right(figures::error_rate(&row.traffic), 5),
        ]);
        line
    };
    canvas.lines(inner, rows.into_iter().map(line));
}
