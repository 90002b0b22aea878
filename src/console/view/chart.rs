//! Draws gauges and charts with block characters.

use std::time::Duration;

use ratatui::style::Style;

use super::figures;
use super::pane::{StyledLine, StyledSpan, span, spread};
use crate::console::theme::{ACCENT, BAD, FAINT, WARN};
use crate::model::Moment;
use crate::snapshot::LatencyStep;

const EIGHTHS: [&str; 9] = [" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"];
const AXIS_WIDTH: usize = 7;
/// The time before a server's first call is left out of its chart, as long as this many steps remain.
const MIN_STEPS: usize = 8;

fn block(eighths: usize) -> &'static str {
    EIGHTHS[eighths.min(8)]
}

/// Scales a value so that `top` is `steps`. The result is at least 1, so that every value can be seen.
fn scaled(value: Duration, top: Duration, steps: usize) -> usize {
    ((value.div_duration_f64(top) * steps as f64).round() as usize).max(1)
}

pub fn gauge(share: f64, width: usize, style: Style) -> [StyledSpan; 2] {
    // The gauge looks empty only at zero, and full only when it really is.
    let filled =
        if share >= 1.0 { width } else { ((share * width as f64).ceil() as usize).min(width.saturating_sub(1)) };
    [span("■".repeat(filled), style), span("·".repeat(width - filled), FAINT)]
}

/// Draws the latest round trips, with `×` for a miss. The median is a low bar, so that only a change stands out.
pub fn trend(round_trips: &[Option<Duration>], width: usize) -> StyledSpan {
    // Without a floor, the noise in a healthy pipe would look like a storm.
    const FLOOR: Duration = Duration::from_millis(1);
    let shown = || round_trips.iter().skip(round_trips.len().saturating_sub(width));
    let mut answered: Vec<_> = shown().flatten().copied().collect();
    answered.sort_unstable();
    let usual = answered.get(answered.len() / 2).map_or(FLOOR, |median| FLOOR.max(*median));
    let bars: String = shown().map(|trip| trip.map_or("×", |trip| block(scaled(trip, usual, 2).min(6)))).collect();
    span(bars, if shown().any(Option::is_none) { WARN } else { ACCENT })
}

/// Draws p95 as bars, and marks the steps that had errors on the axis. It returns `None` if no step has a latency.
pub fn latency(steps: &[LatencyStep], now: Moment, width: usize, rows: usize) -> Option<Vec<StyledLine>> {
    let columns = width.saturating_sub(AXIS_WIDTH + 1).max(1);
    let first_used = steps.iter().position(|step| step.calls > 0)?.min(steps.len().saturating_sub(MIN_STEPS));
    let steps = steps.get(first_used.max(steps.len().saturating_sub(columns))..)?;
    let top = steps.iter().filter_map(|step| step.p95).max()?;
    let spaced = columns >= steps.len() * 3;
    let column = |x: usize| {
        let (index, next) = (x * steps.len() / columns, (x + 1) * steps.len() / columns);
        if spaced && index != next { None } else { steps.get(index) }
    };
    let columns = || (0..columns).map(column);

    let bars = |row: usize| {
        let label = if row + 1 == rows { figures::latency(top) } else { String::new() };
        [span(format!("{label:>6} │"), FAINT)]
            .into_iter()
            .chain(columns().map(|step| bar(step, top, row, rows)))
            .collect()
    };
    let mut lines: Vec<StyledLine> = (0..rows).rev().map(bars).collect();
    let failed = |step: Option<&LatencyStep>| step.is_some_and(|step| step.errors > 0);
    let tick = |step| if failed(step) { span("×", BAD) } else { span("─", FAINT) };
    lines.push([span("     0 ╰", FAINT)].into_iter().chain(columns().map(tick)).collect());
    lines.push(time_axis(now - steps.first()?.start, AXIS_WIDTH + 1, width));
    Some(lines)
}

/// Draws the part of a step's bar that lies in one row.
fn bar(step: Option<&LatencyStep>, top: Duration, row: usize, rows: usize) -> StyledSpan {
    let Some(LatencyStep { p95: Some(p95), calls, errors, .. }) = step else { return " ".into() };
    let colour = match errors {
        0 => ACCENT,
        _ if errors * 2 < *calls => WARN,
        _ => BAD,
    };
    span(block(scaled(*p95, top, rows * 8).saturating_sub(row * 8)), colour)
}

pub fn time_axis(time_span: Duration, indent: usize, width: usize) -> StyledLine {
    let start = span(format!("{:indent$}{} ago", "", figures::age(time_span)), FAINT);
    spread(start.into(), span("now", FAINT).into(), width)
}
