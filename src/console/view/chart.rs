//! Draws gauges and charts with block characters.

use std::time::Duration;

use ratatui::style::Style;

use super::figures;
use super::pane::{StyledLine, StyledSpan, span, spread};
use crate::console::theme::{ACCENT, BAD, FAINT, WARN};
use crate::console::traffic::CallCount;
use crate::model::Moment;
use crate::snapshot::LatencyStep;

const EIGHTHS: [&str; 9] = [" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"];
pub const AXIS_WIDTH: usize = 7;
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

/// One column of a chart. A height of `None` leaves it empty.
#[derive(Clone, Copy, Default)]
struct Bar {
    height: Option<f64>,
    count: CallCount,
}

/// Gives the number of columns that are left for bars.
pub fn plot_width(width: usize) -> usize {
    width.saturating_sub(AXIS_WIDTH + 1).max(1)
}

/// Draws p95 as bars. It returns `None` if no step has a latency.
pub fn latency(steps: &[LatencyStep], now: Moment, width: usize, rows: usize) -> Option<Vec<StyledLine>> {
    let (columns, start) = spread_steps(steps, width)?;
    let top = columns.iter().flatten().filter_map(|step| step.p95).max()?;
    let bar = |step: &LatencyStep| Bar { height: step.p95.map(|p95| p95.div_duration_f64(top)), count: count_of(step) };
    let bars: Vec<_> = columns.into_iter().map(|step| step.map(bar).unwrap_or_default()).collect();
    Some(plot(&bars, &figures::latency(top), now - start, rows))
}

pub fn calls_by_step(steps: &[LatencyStep], now: Moment, width: usize, rows: usize) -> Option<Vec<StyledLine>> {
    let (columns, start) = spread_steps(steps, width)?;
    calls(&columns.into_iter().map(|step| step.map(count_of)).collect::<Vec<_>>(), now - start, rows)
}

/// Draws a column for each count. It returns `None` if there is no call in any.
pub fn calls(counts: &[Option<CallCount>], time_span: Duration, rows: usize) -> Option<Vec<StyledLine>> {
    let top = counts.iter().flatten().map(|count| count.calls).max().filter(|top| *top > 0)?;
    let bar = |count: CallCount| Bar { height: (count.calls > 0).then(|| count.calls as f64 / top as f64), count };
    let bars: Vec<_> = counts.iter().map(|count| count.map(bar).unwrap_or_default()).collect();
    Some(plot(&bars, &figures::counter(top, FAINT).content, time_span, rows))
}

fn count_of(step: &LatencyStep) -> CallCount {
    CallCount { calls: step.calls, errors: step.errors }
}

/// Gives the step of each column, with gaps between wide bars, and the start of the first.
fn spread_steps(steps: &[LatencyStep], width: usize) -> Option<(Vec<Option<&LatencyStep>>, Moment)> {
    let columns = plot_width(width);
    let first_used = steps.iter().position(|step| step.calls > 0)?.min(steps.len().saturating_sub(MIN_STEPS));
    let steps = steps.get(first_used.max(steps.len().saturating_sub(columns))..)?;
    let spaced = columns >= steps.len() * 3;
    let column = |x: usize| {
        let (index, next) = (x * steps.len() / columns, (x + 1) * steps.len() / columns);
        if spaced && index != next { None } else { steps.get(index) }
    };
    Some(((0..columns).map(column).collect(), steps.first()?.start))
}

/// Draws the bars over an axis, on which those that had errors are marked.
fn plot(bars: &[Bar], top: &str, time_span: Duration, rows: usize) -> Vec<StyledLine> {
    let line = |row: usize| {
        let label = if row + 1 == rows { top } else { "" };
        [span(format!("{label:>6} │"), FAINT)].into_iter().chain(bars.iter().map(|bar| bar.part(row, rows))).collect()
    };
    let mut lines: Vec<StyledLine> = (0..rows).rev().map(line).collect();
    let tick = |bar: &Bar| if bar.count.errors > 0 { span("×", BAD) } else { span("─", FAINT) };
    lines.push([span("     0 ╰", FAINT)].into_iter().chain(bars.iter().map(tick)).collect());
    lines.push(time_axis(time_span, AXIS_WIDTH + 1, AXIS_WIDTH + 1 + bars.len()));
    lines
}

impl Bar {
    fn part(&self, row: usize, rows: usize) -> StyledSpan {
        let Some(height) = self.height else { return " ".into() };
        let colour = match self.count.errors {
            0 => ACCENT,
            errors if errors.saturating_mul(2) < self.count.calls => WARN,
            _ => BAD,
        };
        bar_part(height, row, rows, colour)
    }
}

/// Draws the part of a bar that lies in one row. `height` is from 0 to 1, and even the lowest bar can be seen.
pub fn bar_part(height: f64, row: usize, rows: usize, colour: Style) -> StyledSpan {
    let eighths = ((height * (rows * 8) as f64).round() as usize).max(1);
    StyledSpan::styled(block(eighths.saturating_sub(row * 8)), colour)
}

pub fn time_axis(time_span: Duration, indent: usize, width: usize) -> StyledLine {
    let start = span(format!("{:indent$}{} ago", "", figures::age(time_span)), FAINT);
    spread(start.into(), span("now", FAINT).into(), width)
}
