//! Draws charts of the history, one above another over one axis, on which restarts and reloads are marked.

use std::time::Duration;

use chrono::{DateTime, Utc};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Style;
use ratatui::text::Line;

use super::list::why_no_records;
use super::pane::{Canvas, StyledLine, StyledSpan, joined, list_title, span, spread};
use super::{chart, figures};
use crate::console::app::App;
use crate::console::theme::{ACCENT, BAD, BOLD, DELIBERATE, FAINT, GOOD, WARN};
use crate::model::time::shown;
use crate::snapshot::{ChartStep, elapsed};

/// These are the axis, and the times under it.
const AXIS_ROWS: usize = 2;
/// With this many rows, all the charts can be read one above another.
pub const STACKED_ROWS: usize = 22;
const MIN_PANE_WIDTH: u16 = 44;
/// The times under the axis are at least this far apart.
const LABEL_SPACING: usize = 24;
const GAP: &str = "░";

struct Metric {
    title: &'static str,
    value: fn(&ChartStep) -> Option<f64>,
    figure: fn(f64) -> String,
    /// Its steps can be added up.
    is_count: bool,
    style: Style,
}

/// The last are dropped first.
const METRICS: &[Metric] = &[
    Metric { title: "Calls", value: |step| Some(step.calls as f64), figure: number, is_count: true, style: ACCENT },
    Metric { title: "Errors", value: |step| Some(step.errors as f64), figure: number, is_count: true, style: BAD },
    Metric {
        title: "Latency, p95",
        value: |step| step.p95.map(|p95| p95.as_secs_f64()),
        figure: |seconds| figures::latency(Duration::try_from_secs_f64(seconds).unwrap_or_default()),
        is_count: false,
        style: WARN,
    },
    Metric {
        title: "CPU",
        value: |step| step.cpu_percent,
        figure: |percent| if percent < 9.95 { format!("{percent:.1}%") } else { figures::cpu(percent.round() as u32) },
        is_count: false,
        style: GOOD,
    },
    Metric {
        title: "Memory",
        value: |step| step.memory_bytes.map(|bytes| bytes as f64),
        figure: |bytes| figures::size(bytes as u64),
        is_count: false,
        style: DELIBERATE,
    },
];

fn number(value: f64) -> String {
    figures::counter(value as u64, FAINT).content.into()
}

fn subject(app: &App) -> String {
    let target = &app.view_data.target;
    match &app.hosts[target.host].name {
        _ if !app.view_data.has_target() => "the whole fleet".into(),
        Some(host) => format!("{} on {host}", target.server),
        None => target.server.to_string(),
    }
}

pub fn draw(app: &App, canvas: &mut Canvas, area: Rect) {
    let title = list_title(app, format!("Charts of {} over the last {}", subject(app), app.view_data.window().name));
    let steps = app.view_data.records.chart(&app.hosts);
    let bar = step_length(&steps).map(|length| span(format!("a bar is {}", elapsed(length)), FAINT));
    let inner = canvas.pane(area, FAINT, title, bar.into_iter().collect());
    let mut lines = stacked(app, inner.width.into(), usize::from(inner.height).saturating_sub(1));
    if !steps.is_empty() {
        lines.push(legend(inner.width.into()));
    }
    canvas.lines(inner, lines);
}

/// Fills the overview's spare room while it shows the past.
pub fn draw_in_overview(app: &App, canvas: &mut Canvas, area: Rect) {
    if usize::from(area.height) >= STACKED_ROWS {
        return draw(app, canvas, area);
    }
    let fitting = METRICS.len().min(usize::from(area.width / MIN_PANE_WIDTH).max(2));
    let areas = Layout::horizontal(vec![Constraint::Fill(1); fitting]).split(area);
    let steps = app.view_data.records.chart(&app.hosts);
    for (metric, area) in METRICS.iter().zip(areas.iter()) {
        let title = vec![span(metric.title, BOLD), span(subject(app), FAINT)];
        let inner = canvas.pane(*area, FAINT, title, vec![span(app.view_data.window().name, FAINT)]);
        let columns = columns(app, &steps, inner.width.into());
        if columns.is_empty() {
            canvas.empty(inner, &why_no_records(app, ""));
        } else {
            let bars = metric.bars(&columns, usize::from(inner.height).saturating_sub(AXIS_ROWS));
            canvas.lines(inner, bars.into_iter().chain(axis(app, &columns)));
        }
    }
}

/// Gives as many of the charts as fit in `rows`, or else says why there are none.
pub fn stacked(app: &App, width: usize, rows: usize) -> Vec<StyledLine> {
    let steps = app.view_data.records.chart(&app.hosts);
    let columns = columns(app, &steps, width);
    if columns.is_empty() {
        return super::pane::wrap(&why_no_records(app, ""), width).map(|line| span(line, FAINT).into()).collect();
    }
    let room = rows.saturating_sub(AXIS_ROWS);
    let fitting = (room / 2).clamp(1, METRICS.len());
    let mut lines = Vec::new();
    for (index, metric) in METRICS.iter().take(fitting).enumerate() {
        let height = room / fitting + usize::from(index < room % fitting);
        lines.push(metric.heading(&steps));
        lines.extend(metric.bars(&columns, height.saturating_sub(1)));
    }
    lines.extend(axis(app, &columns));
    lines
}

/// Gives the step of each column, and notes how many steps the next question should ask for.
fn columns<'a>(app: &App, steps: &'a [ChartStep], width: usize) -> Vec<&'a ChartStep> {
    let columns = chart::plot_width(width);
    app.view_data.chart_steps.set(columns);
    (0..columns).filter_map(|column| steps.get(column * steps.len() / columns)).collect()
}

fn step_length(steps: &[ChartStep]) -> Option<Duration> {
    (steps.get(1)?.start - steps.first()?.start).to_std().ok()
}

impl Metric {
    fn heading(&self, steps: &[ChartStep]) -> StyledLine {
        let values = || steps.iter().filter(|step| step.is_known).filter_map(self.value);
        let summary = match values().next_back() {
            None => "no data".into(),
            Some(_) if self.is_count => format!("{} in all", (self.figure)(values().sum())),
            Some(last) => format!("last {}", (self.figure)(last)),
        };
        Line::from(vec![span(self.title, self.style.patch(BOLD)), span(format!("  {summary}"), FAINT)])
    }

    fn bars(&self, columns: &[&ChartStep], rows: usize) -> Vec<StyledLine> {
        let top = columns.iter().filter_map(|step| (self.value)(step)).fold(0.0, f64::max);
        let part = |step: &ChartStep, row: usize| match (self.value)(step) {
            Some(value) if value > 0.0 => chart::bar_part(value / top, row, rows, self.style),
            _ if !step.is_known => span(GAP, FAINT),
            _ => " ".into(),
        };
        let line = |row: usize| {
            let label = if row + 1 == rows && top > 0.0 { (self.figure)(top) } else { String::new() };
            [span(format!("{label:>6} │"), FAINT)]
                .into_iter()
                .chain(columns.iter().map(|step| part(step, row)))
                .collect()
        };
        (0..rows).rev().map(line).collect()
    }
}

/// A step that is several columns wide has its mark in the first.
fn axis(app: &App, columns: &[&ChartStep]) -> [StyledLine; AXIS_ROWS] {
    let tick = |(index, step): (usize, &&ChartStep)| {
        let is_first = index == 0 || columns[index - 1].start != step.start;
        match (step.restarts > 0, step.reloads > 0) {
            (true, true) if is_first => span("■", BAD),
            (true, false) if is_first => span("↑", BAD),
            (false, true) if is_first => span("●", ACCENT),
            _ => span("─", FAINT),
        }
    };
    let ticks = [span("     0 ╰", FAINT)].into_iter().chain(columns.iter().enumerate().map(tick)).collect();
    [ticks, times(app, columns)]
}

fn times(app: &App, columns: &[&ChartStep]) -> StyledLine {
    let format = match app.view_data.window().length.as_secs() {
        ..3600 => "%H:%M:%S",
        3600 => "%H:%M",
        _ => "%a %H:%M",
    };
    let label = |at: DateTime<Utc>| shown(at).format(format).to_string();
    let indent = " ".repeat(chart::AXIS_WIDTH + 1);
    let starts = columns.iter().step_by(LABEL_SPACING).take(((columns.len() + 4) / LABEL_SPACING).max(1));
    let starts: String = starts.map(|step| format!("{:LABEL_SPACING$}", label(step.start))).collect();
    let end = app.hosts.past.map_or("now".into(), label);
    let width = indent.len() + columns.len();
    spread(span(indent + starts.trim_end(), FAINT).into(), span(end, FAINT).into(), width)
}

fn legend(width: usize) -> StyledLine {
    let parts: [StyledSpan; 4] = [
        span("        ↑ restart", BAD),
        span("● reload or upgrade", ACCENT),
        span("■ both", BAD),
        span(format!("{GAP} no supervisor ran"), FAINT),
    ];
    joined(parts, "   ", width)
}
