//! Explains why the selected server is as it is, whom that hurts and what happens next.

use ratatui::layout::Rect;

use super::pane::{Canvas, StyledLine, StyledSpan, pad, span, wrap_beside};
use super::{chart, figures, servers};
use crate::console::app::App;
use crate::console::dialog::first_few;
use crate::console::hosts::Host;
use crate::console::theme::{BOLD, DELIBERATE, FAINT, PLAIN};
use crate::model::units::count;
use crate::snapshot::{BreakerState, Health, Row, elapsed, explain};

const LABEL_WIDTH: usize = 8;
const GAUGE_WIDTH: usize = 16;

/// Fits the explanation into `rows` lines. Older lines of stderr are dropped first, and then the longest sentence is
/// cut.
pub fn lines(app: &App, host: &Host, row: &Row, width: usize, rows: usize) -> Vec<StyledLine> {
    let mut explanation = explain(row, &host.snapshot, host.now);
    let label = |label| vec![span(pad(label, LABEL_WIDTH), servers::colour(row).patch(BOLD))];
    let about_hosts = about_hosts(app, host, row);
    // A problem needs the room more.
    let sharing = if row.health() == Health::Healthy { host.snapshot.sharing(&row.key.server) } else { None };
    let sharing = sharing.map(|sharing| ("MEMORY", sharing.to_string()));
    let mut max_lines = rows;
    loop {
        let part = |(name, text): (_, String)| wrap_beside(label(name), &text, PLAIN, width, max_lines);
        let parts = about_hosts.clone().into_iter().chain(explanation.lines()).chain(sharing.clone());
        let lines: Vec<_> = parts.flat_map(part).collect();
        match (explanation.evidence.len(), max_lines) {
            _ if lines.len() <= rows => return with_cooldown(lines, host, row, width),
            (2.., _) | (1, ..=1) => drop(explanation.evidence.remove(0)),
            (_, 2..) => max_lines -= 1,
            _ => return lines.into_iter().take(rows).collect(),
        }
    }
}

/// Says that the row is out of date, or which hosts have the same problem.
fn about_hosts(app: &App, host: &Host, row: &Row) -> Option<(&'static str, String)> {
    if let (Some(name), Some(why)) = (&host.name, &host.snapshot.attachment.lost) {
        return Some(("LINK", format!("This is as it was {} ago. {name} is lost: {why}", elapsed(host.age))));
    }
    let sharing = app.server_list.problems.hosts_sharing(row, host.id);
    let names = app.hosts.names(sharing.iter().copied());
    (names.len() > 1).then(|| ("HOSTS", format!("{}. m marks them all. On {}:", first_few(&names), host.label())))
}

fn with_cooldown(mut lines: Vec<StyledLine>, host: &Host, row: &Row, width: usize) -> Vec<StyledLine> {
    let breaker = &row.breaker;

    if matches!(breaker.state, BreakerState::Open | BreakerState::Held)
        && let Some(until) = breaker.until
        && let Some(last) = lines.last_mut()
        && last.width() + GAUGE_WIDTH + 2 <= width
    {
        let share = (host.now - breaker.since).div_duration_f64(until - breaker.since);
        last.push_span("  ");
        last.extend(chart::gauge(share, GAUGE_WIDTH, servers::colour(row)));
    }
    lines
}

pub fn draw(app: &App, host: &Host, row: &Row, lines: Vec<StyledLine>, canvas: &mut Canvas, area: Rect) {
    let border = if row.health() == Health::Healthy { FAINT } else { servers::colour(row) };
    let inner = canvas.pane(area, border, vec![title(app, host, row)], facts(host, row));
    canvas.lines(inner, lines);
}

pub fn title(app: &App, host: &Host, row: &Row) -> StyledSpan {
    let headline = row.headline();
    let text = match app.server_list.problems.hosts_sharing(row, host.id).len() {
        ..=1 => format!("{}: {headline}", figures::name_on_host(&row.key, host)),
        sharing => format!("{} on {sharing} of {} hosts: {headline}", figures::short_name(&row.key), app.hosts.count()),
    };
    span(text, servers::colour(row).patch(BOLD))
}

pub fn facts(host: &Host, row: &Row) -> Vec<StyledSpan> {
    let facts = [
        Some(count(row.restarts, "restart")),
        Some(count(row.reconnects, "reconnect")),
        row.pid.map(|pid| format!("pid {pid}")),
        row.started.map(|started| format!("up {}", elapsed(host.now - started))),
        row.server_version.as_deref().map(|version| format!("version {version}")),
        row.cpu_percent.map(|percent| format!("CPU {percent}%")),
        row.transport.as_deref().map(str::to_owned),
        row.protocol.as_deref().map(|revision| format!("MCP {revision}")),
        row.key.scope.as_ref().map(ToString::to_string),
    ];
    let pin = row.pinned_to.map(|time| span(format!("pinned to {}", figures::day_and_time(time)), DELIBERATE));
    pin.into_iter().chain(facts.into_iter().flatten().map(|fact| span(fact, FAINT))).collect()
}
