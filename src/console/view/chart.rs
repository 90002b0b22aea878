//! Gauges and charts made of block characters.

use std::time::Duration;

use ratatui::style::Style;

use super::figures;
use super::pane::{Text, Words, span, spread};
use crate::console::theme::{ACCENT, BAD, FAINT, WARN};
use crate::snapshot::{LatencyStep, Moment};

const EIGHTHS: [&str; 9] = [" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"];
const AXIS_WIDTH: usize = 7;

fn block(eighths: usize) -> &'static str {
    EIGHTHS[eighths.min(8)]
}

/// How many of `steps` the value reaches. Anything at all reaches the first.
fn scaled(value: Duration, top: Duration, steps: usize) -> usize {
    ((value.div_duration_f64(top) * steps as f64).round() as usize).max(1)
}

pub fn gauge(share: f64, width: usize, style: Style) -> [Words; 2] {
    let filled = ((share * width as f64).ceil() as usize).min(width);
    [span("■".repeat(filled), style), span("·".repeat(width - filled), FAINT)]
}

/// The latest round trips, with `×` for a miss.
pub fn trend(round_trips: &[Option<Duration>], width: usize) -> Words {
    // Without a floor, the noise in a healthy pipe would look like a storm.
    const FLOOR: Duration = Duration::from_millis(10);
    let shown = || round_trips.iter().skip(round_trips.len().saturating_sub(width));
    let top = shown().flatten().copied().fold(FLOOR, Duration::max);
    let bars: String = shown().map(|trip| trip.map_or("×", |trip| block(scaled(trip, top, 7)))).collect();
    span(bars, if shown().any(Option::is_none) { WARN } else { ACCENT })
}

/// p95 as bars, with the steps that had errors marked on the axis. `None` if no step has a latency.
pub fn latency(steps: &[LatencyStep], now: Moment, width: usize, rows: usize) -> Option<Vec<Text>> {
    let columns = width.saturating_sub(AXIS_WIDTH + 1).max(1);
    let steps = steps.get(steps.len().saturating_sub(columns)..)?;
    let top = steps.iter().filter_map(|step| step.p95).max()?;
    let column = |x| steps.get(x * steps.len() / columns);
    let columns = || (0..columns).filter_map(column);
    let colour = |step: &LatencyStep| if step.errors * 2 >= step.calls.max(1) { BAD } else { ACCENT };

    let bars = |row: usize| {
        let label = if row + 1 == rows { figures::latency(top) } else { String::new() };
        let bar = |step: &LatencyStep| {
            let height = step.p95.map_or(0, |p95| scaled(p95, top, rows * 8));
            span(block(height.saturating_sub(row * 8)), colour(step))
        };
        [span(format!("{label:>6} │"), FAINT)].into_iter().chain(columns().map(bar)).collect()
    };
    let mut lines: Vec<Text> = (0..rows).rev().map(bars).collect();
    let tick = |step: &LatencyStep| if step.errors > 0 { span("×", BAD) } else { span("─", FAINT) };
    lines.push([span("     0 ╰", FAINT)].into_iter().chain(columns().map(tick)).collect());
    lines.push(time_axis(now - steps.first()?.start, AXIS_WIDTH + 1, width));
    Some(lines)
}

pub fn time_axis(reach: Duration, indent: usize, width: usize) -> Text {
    let start = span(format!("{:indent$}{} ago", "", figures::age(reach)), FAINT);
    spread(start.into(), span("now", FAINT).into(), width)
}
