//! Explains why the selected server is as it is, whom that hurts and what happens next.

use ratatui::layout::Rect;

use super::pane::{Canvas, StyledLine, StyledSpan, pad, span, wrap_beside};
use super::{chart, figures, servers};
use crate::console::app::App;
use crate::console::theme::{BOLD, FAINT, PLAIN};
use crate::model::units::count;
use crate::snapshot::{BreakerState, Health, Row, elapsed, explain};

const LABEL_WIDTH: usize = 8;
const GAUGE_WIDTH: usize = 16;

/// Fits the explanation into `rows` lines. Older lines of stderr are dropped first, and then the longest sentence is
/// cut.
pub fn lines(app: &App, row: &Row, width: usize, rows: usize) -> Vec<StyledLine> {
    let mut explanation = explain(row, &app.snapshot, app.now);
    let label = |label| vec![span(pad(label, LABEL_WIDTH), servers::colour(row).patch(BOLD))];
    let mut max_lines = rows;
    loop {
        let part = |(name, text): (_, String)| wrap_beside(label(name), &text, PLAIN, width, max_lines);
        let lines: Vec<_> = explanation.lines().into_iter().flat_map(part).collect();
        match (explanation.evidence.len(), max_lines) {
            _ if lines.len() <= rows => return with_cooldown(lines, app, row, width),
            (2.., _) | (1, ..=1) => drop(explanation.evidence.remove(0)),
            (_, 2..) => max_lines -= 1,
            _ => return lines.into_iter().take(rows).collect(),
        }
    }
}

fn with_cooldown(mut lines: Vec<StyledLine>, app: &App, row: &Row, width: usize) -> Vec<StyledLine> {
    let breaker = &row.breaker;

    if matches!(breaker.state, BreakerState::Open | BreakerState::Held)
        && let Some(until) = breaker.until
        && let Some(last) = lines.last_mut()
        && last.width() + GAUGE_WIDTH + 2 <= width
    {
        let share = (app.now - breaker.since).div_duration_f64(until - breaker.since);
        last.push_span("  ");
        last.extend(chart::gauge(share, GAUGE_WIDTH, servers::colour(row)));
    }
    lines
}

pub fn draw(app: &App, row: &Row, lines: Vec<StyledLine>, canvas: &mut Canvas, area: Rect) {
    let border = if row.health() == Health::Healthy { FAINT } else { servers::colour(row) };
    let inner = canvas.pane(area, border, vec![title(row)], facts(app, row));
    canvas.lines(inner, lines);
}

pub fn title(row: &Row) -> StyledSpan {
    span(format!("{}: {}", figures::short_name(&row.key), row.condition().headline()), servers::colour(row).patch(BOLD))
}

pub fn facts(app: &App, row: &Row) -> Vec<StyledSpan> {
    let facts = [
        Some(count(row.restarts, "restart")),
        Some(count(row.reconnects, "reconnect")),
        row.pid.map(|pid| format!("pid {pid}")),
        row.started.map(|started| format!("up {}", elapsed(app.now - started))),
        row.transport.as_deref().map(str::to_owned),
        row.protocol.as_deref().map(|revision| format!("MCP {revision}")),
        row.key.scope.as_ref().map(ToString::to_string),
    ];
    facts.into_iter().flatten().map(|fact| span(fact, FAINT)).collect()
}
