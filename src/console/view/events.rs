//! Draws the latest events under the overview, and the whole history in a view of its own.

use ratatui::layout::Rect;
use ratatui::style::Style;

use super::figures;
use super::pane::{Canvas, StyledLine, following, highlighted, list_title, pad, span, tail, why_empty, wrap_beside};
use crate::console::app::{App, View};
use crate::console::theme::{ACCENT, BAD, BOLD, DELIBERATE, FAINT, GOOD, PLAIN, WARN};
use crate::console::view_data::MAX_EVENTS;
use crate::snapshot::{Event, EventKind};

const KIND_WIDTH: usize = 14;
const MAX_LINES_AN_EVENT: usize = 6;

pub fn recent(app: &App, canvas: &mut Canvas, area: Rect) {
    let inner = canvas.pane(area, FAINT, vec![span("Events", BOLD)], vec![span("e for history", FAINT)]);
    // Starts are left out, since each is followed at once by an event that says how it went.
    let events: Vec<_> = app.snapshot.events.iter().filter(|event| event.kind != EventKind::Started).collect();
    if events.is_empty() {
        return canvas.empty(inner, "Nothing has happened yet.");
    }
    let shown = events.iter().skip(events.len().saturating_sub(inner.height.into()));
    canvas.lines(inner, shown.flat_map(|event| lines(app, event, inner.width.into(), 1)));
}

pub fn history(app: &App, canvas: &mut Canvas, area: Rect) {
    let events = app.view_data.listed_events();
    let full = app.view_data.events.len() >= MAX_EVENTS;
    let older = full.then(|| span("older: mcpwarden events --since", FAINT));
    let title = list_title(app, format!("{:?} {}", app.view, events.len()));
    let inner = canvas.pane(area, FAINT, title, [following(app)].into_iter().chain(older).collect());
    app.viewport.page.set(inner.height.into());
    if events.is_empty() {
        let nothing =
            if app.view == View::Evictions { "No server has been evicted." } else { "Nothing has happened yet." };
        return canvas.empty(inner, &why_empty(app, nothing));
    }
    let selected = app.view_data.selected();
    let item = |index: usize| {
        let lines = events.get(index).map(|event| lines(app, event, inner.width.into(), MAX_LINES_AN_EVENT));
        let chosen = index == selected && app.view_data.cursor.is_some();
        lines.into_iter().flatten().map(|line| if chosen { highlighted(line, ACCENT) } else { line }).collect()
    };
    canvas.lines(inner, tail(events.len(), selected, inner.height.into(), item));
}

fn lines(app: &App, event: &Event, width: usize, max_lines: usize) -> Vec<StyledLine> {
    let today = event.at.date_naive() == app.snapshot.wall.date_naive();
    let time = event.at.format(if today { "%H:%M:%S  " } else { "%b %d %H:%M  " }).to_string();
    let name = event.subject().map_or_else(|| "-".into(), |key| figures::short_name(&key));
    let (kind, style) = label(event.kind);
    let kind = if app.view == View::Evictions { event.reason.as_deref().unwrap_or(kind) } else { kind };
    let lead = vec![
        span(time, FAINT),
        span(pad(&name, (width / 9).clamp(9, 24)) + " ", BOLD),
        span(pad(&kind.replace('_', " "), KIND_WIDTH), style),
    ];
    let message = if max_lines == 1 { abridged(event) } else { message(event) };
    wrap_beside(lead, &message, PLAIN, width, max_lines)
}

/// Keeps only the last line of a server's stderr, and shortens `files@/a/long/path` as the table does.
fn abridged(event: &Event) -> String {
    let mut event = event.clone();
    event.message.stderr = event.message.stderr.and_then(|stderr| stderr.rsplit(" | ").next().map(Into::into));
    let message = message(&event);
    let shorten = |word: &str| match word.split_once("@/") {
        Some((server, path)) => format!("{server}@{}", figures::last_path_part(path)),
        None => word.to_owned(),
    };
    message.split(' ').map(shorten).collect::<Vec<_>>().join(" ")
}

/// Adds the reason and the operator, unless the message tells them already.
fn message(event: &Event) -> String {
    let mut message = event.message.in_full().to_string();
    let reason =
        event.reason.as_ref().filter(|reason| event.kind != EventKind::Evicted && !message.contains(reason.as_str()));
    message.extend(reason.map(|reason| format!(": {reason}")));
    let by = event.by.as_ref().filter(|by| !message.contains(by.as_str()));
    message.extend(by.map(|by| format!(" (by {by})")));
    message
}

fn label(kind: EventKind) -> (&'static str, Style) {
    use EventKind::*;
    match kind {
        BreakerOpened => ("OPENED", BAD),
        BreakerHalfOpen => ("half-open", WARN),
        BreakerClosed => ("closed", GOOD),
        BreakerHeld => ("held", DELIBERATE),
        KeepaliveMissed => ("missed probe", WARN),
        CallCancelled => ("cancelled", DELIBERATE),
        ProtocolError => ("bad protocol", WARN),
        SupervisorStarted => ("booted", ACCENT),
        SupervisorStopped => ("shut down", ACCENT),
        Failed => ("FAILED", BAD),
        Exited | StartFailed | NeedsAuth | FleetFull | UncleanEnd => (kind.as_str(), BAD),
        Restarting | LinkLost | AtRisk | RateLimited | Warning => (kind.as_str(), WARN),
        Ready | Reconnected => (kind.as_str(), GOOD),
        Evicted => (kind.as_str(), DELIBERATE),
        Reloaded | Upgraded | Probed => (kind.as_str(), ACCENT),
        _ => (kind.as_str(), FAINT),
    }
}
