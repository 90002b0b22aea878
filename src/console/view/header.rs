//! Draws the host's name, the state of the link, and the fleet against its caps.

use std::time::Duration;

use ratatui::text::Line;

use super::pane::{StyledLine, StyledSpan, cut, joined, span, spread};
use super::{chart, figures};
use crate::console::app::{App, TABS, View};
use crate::console::theme::{ACCENT, BAD, BOLD, FAINT, GOOD, KEY, PLAIN, WARN, badge};
use crate::snapshot::{Fleet, elapsed};

/// The supervisor publishes about once a second, so the header reports a silence of this length.
const STALE_AFTER: Duration = Duration::from_secs(5);

pub fn lines(app: &App, width: usize) -> Vec<StyledLine> {
    vec![identity(app, width), gauges(&app.snapshot.fleet, width)]
}

fn identity(app: &App, width: usize) -> StyledLine {
    let supervisor = &app.snapshot.supervisor;
    let mut right = link(app);
    let clock = app.snapshot.wall + (app.now - app.snapshot.now);
    if width >= 70 {
        right.push_span(span(clock.format("  %H:%M:%S UTC ").to_string(), PLAIN));
    }
    let mut left = Line::from(vec![span(" mcpwarden ", badge(ACCENT).patch(BOLD)), " ".into()]);
    let uptime = span(format!("up {}", elapsed(app.now - supervisor.started)), FAINT);
    let room = width.saturating_sub(left.width() + right.width() + 1);
    left.extend(joined([span(cut(&supervisor.host, 24), BOLD), uptime], "  ", room).spans);
    let tabs = tabs(app.view);
    if left.width() + tabs.width() + right.width() + 4 <= width {
        right.spans.splice(..0, tabs.spans);
    }
    spread(left, right, width)
}

fn link(app: &App) -> StyledLine {
    let mut line = Line::default();
    if app.snapshot.attachment.read_only {
        line.extend([span(" read-only ", badge(WARN)), " ".into()]);
    }
    line.push_span(match figures::age(app.age) {
        age if app.is_lost() => span(format!(" disconnected {age} "), badge(BAD).patch(BOLD)),
        age if app.age >= STALE_AFTER => span(format!(" silent for {age} "), badge(WARN)),
        _ => span("● live", GOOD),
    });
    line
}

fn tabs(view: View) -> StyledLine {
    let current = if matches!(view, View::Detail | View::Logs) { View::Servers } else { view };
    let tab = |(index, tab): (usize, View)| {
        let (number, name) = if tab == current { (KEY, KEY.underlined()) } else { (ACCENT, FAINT) };
        [span(format!("{} ", index + 1), number), span(format!("{tab:?}"), name), "  ".into()]
    };
    TABS.into_iter().enumerate().flat_map(tab).chain(["  ".into()]).collect()
}

fn gauges(fleet: &Fleet, width: usize) -> StyledLine {
    let bar = (width / 10).clamp(4, 20).min(if width < 100 { 6 } else { 20 });
    let (running, cap) = (fleet.running, fleet.max_servers);
    let full = if running >= cap { " at cap" } else { "" };
    let mut line =
        Line::from(gauge(" Fleet ", running as f64 / cap.max(1) as f64, bar, format!("{running}/{cap}{full}")));
    let used = figures::size(fleet.memory_bytes);
    line.extend(match fleet.max_memory_bytes {
        Some(max) => {
            let share = fleet.memory_bytes as f64 / max.max(1) as f64;
            gauge("  Memory ", share, bar, format!("{used}/{}", figures::size(max)))
        }
        None => vec![span("  Memory ", FAINT), span(used, PLAIN)],
    });

    let queue = fleet.queue.first().map(|first| match fleet.queue.len() - 1 {
        0 => span(format!("queued: {}", figures::short_name(first)), WARN),
        more => span(format!("queued: {} +{more}", figures::short_name(first)), WARN),
    });
    let next_out = fleet.next_out.as_ref().map(|key| span(format!("next out: {}", figures::short_name(key)), PLAIN));
    let facts = queue.into_iter().chain(next_out).chain([span(format!("{} in flight", fleet.in_flight), PLAIN)]);
    let mut facts = joined(facts, " · ", width.saturating_sub(line.width() + 3));
    facts.push_span(" ");
    spread(line, facts, width)
}

fn gauge(label: &str, share: f64, width: usize, figure: String) -> Vec<StyledSpan> {
    let style = match share {
        ..0.9 => GOOD,
        ..=1.0 => WARN,
        _ => BAD,
    };
    let [filled, rest] = chart::gauge(share, width, style);
    vec![span(label, FAINT), filled, rest, span(format!(" {figure}"), PLAIN)]
}
