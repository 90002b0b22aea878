//! Gauges and charts made of block characters.

use std::time::Duration;

use ratatui::style::Style;

use super::figures;
use super::pane::{Text, Words, span, spread};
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

/// How many of `steps` the value reaches. Anything at all reaches the first.
fn scaled(value: Duration, top: Duration, steps: usize) -> usize {
    ((value.div_duration_f64(top) * steps as f64).round() as usize).max(1)
}

pub fn gauge(share: f64, width: usize, style: Style) -> [Words; 2] {
    // Only nothing looks empty, and only all of it looks full.
    let filled =
        if share >= 1.0 { width } else { ((share * width as f64).ceil() as usize).min(width.saturating_sub(1)) };
    [span("■".repeat(filled), style), span("·".repeat(width - filled), FAINT)]
}

/// The latest round trips, with `×` for a miss. The usual one is a low bar, so that only a change stands out.
pub fn trend(round_trips: &[Option<Duration>], width: usize) -> Words {
    // Without a floor, the noise in a healthy pipe would look like a storm.
    const FLOOR: Duration = Duration::from_millis(1);
    let shown = || round_trips.iter().skip(round_trips.len().saturating_sub(width));
    let mut answered: Vec<_> = shown().flatten().copied().collect();
    answered.sort_unstable();
    let usual = answered.get(answered.len() / 2).map_or(FLOOR, |median| FLOOR.max(*median));
    let bars: String = shown().map(|trip| trip.map_or("×", |trip| block(scaled(trip, usual, 2).min(6)))).collect();
    span(bars, if shown().any(Option::is_none) { WARN } else { ACCENT })
}

/// p95 as bars, with the steps that had errors marked on the axis. `None` if no step has a latency.
pub fn latency(steps: &[LatencyStep], now: Moment, width: usize, rows: usize) -> Option<Vec<Text>> {
    let columns = width.saturating_sub(AXIS_WIDTH + 1).max(1);
    let first_used = steps.iter().position(|step| step.calls > 0)?.min(steps.len().saturating_sub(MIN_STEPS));
    let steps = steps.get(first_used.max(steps.len().saturating_sub(columns))..)?;
    let top = steps.iter().filter_map(|step| step.p95).max()?;
    let spaced = columns >= steps.len() * 3;
    let column = |x: usize| {
        let (index, next) = (x * steps.len() / columns, (x + 1) * steps.len() / columns);
        steps.get(index).filter(|_| !spaced || index == next)
    };
    let columns = || (0..columns).map(column);

    let bars = |row: usize| {
        let label = if row + 1 == rows { figures::latency(top) } else { String::new() };
        [span(format!("{label:>6} │"), FAINT)]
            .into_iter()
            .chain(columns().map(|step| bar(step, top, row, rows)))
            .collect()
    };
    let mut lines: Vec<Text> = (0..rows).rev().map(bars).collect();
    let failed = |step: Option<&LatencyStep>| step.is_some_and(|step| step.errors > 0);
    let tick = |step| if failed(step) { span("×", BAD) } else { span("─", FAINT) };
    lines.push([span("     0 ╰", FAINT)].into_iter().chain(columns().map(tick)).collect());
    lines.push(time_axis(now - steps.first()?.start, AXIS_WIDTH + 1, width));
    Some(lines)
}

/// One row's part of a step's bar.
fn bar(step: Option<&LatencyStep>, top: Duration, row: usize, rows: usize) -> Words {
    let Some(LatencyStep { p95: Some(p95), calls, errors, .. }) = step else { return " ".into() };
    let colour = match errors {
        0 => ACCENT,
        _ if errors * 2 < *calls => WARN,
        _ => BAD,
    };
    span(block(scaled(*p95, top, rows * 8).saturating_sub(row * 8)), colour)
}

pub fn time_axis(reach: Duration, indent: usize, width: usize) -> Text {
    let start = span(format!("{:indent$}{} ago", "", figures::age(reach)), FAINT);
    spread(start.into(), span("now", FAINT).into(), width)
}
