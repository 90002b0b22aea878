//! Draws the latest events under the overview, and the whole history in a view of its own.

use std::collections::BinaryHeap;

use ratatui::layout::Rect;
use ratatui::style::Style;

use super::figures;
use super::hosts::HostColumn;
use super::pane::{Canvas, StyledLine, following, highlighted, list_title, pad, span, tail, why_empty, wrap_beside};
use crate::console::app::{App, View};
use crate::console::hosts::{HostId, Hosts};
use crate::console::repeats::{self, Folded};
use crate::console::theme::{ACCENT, BAD, BOLD, DELIBERATE, FAINT, GOOD, PLAIN, WARN};
use crate::model::time::shown;
use crate::snapshot::{Event, EventKind};

const KIND_WIDTH: usize = 14;
const MAX_LINES_AN_EVENT: usize = 6;
/// The pane under the overview counts repeats among this many events at most, which bounds the work of a frame.
const MAX_RECENT_EVENTS: usize = 2000;

pub fn recent(app: &App, canvas: &mut Canvas, area: Rect) {
    let inner = canvas.pane(area, FAINT, vec![span("Events", BOLD)], vec![span("e for history", FAINT)]);
    // Starts are left out, since each is followed at once by an event that says how it went.
    let events = newest_first(&app.hosts).take(MAX_RECENT_EVENTS).filter(|(_, event)| event.kind != EventKind::Started);
    let folded = repeats::fold(events, inner.height.into());
    if folded.is_empty() {
        return canvas.empty(inner, "Nothing has happened yet.");
    }
    let hosts = HostColumn::plain(&app.hosts, inner.width.into());
    let line = |line: &Folded| {
        let event = Event { at: app.hosts[line.host].our_time(line.event.at), ..line.event.clone() };
        lines(app, hosts, &Folded { event: &event, ..*line }, inner.width.into(), 1)
    };
    canvas.lines(inner, folded.iter().flat_map(line));
}

/// Merges the events of all snapshots by our clock, reading only as many as are taken.
fn newest_first(hosts: &Hosts) -> impl Iterator<Item = (HostId, &Event)> {
    let before = move |id: HostId, end: usize| {
        let index = end.checked_sub(1)?;
        Some((hosts[id].our_time(hosts[id].snapshot.events.get(index)?.at), id, index))
    };
    let mut next: BinaryHeap<_> = hosts.iter().filter_map(|host| before(host.id, host.snapshot.events.len())).collect();
    std::iter::from_fn(move || {
        let (_, id, index) = next.pop()?;
        next.extend(before(id, index));
        Some((id, hosts[id].snapshot.events.get(index)?.as_ref()))
    })
}

pub fn history(app: &App, canvas: &mut Canvas, area: Rect) {
    let events = app.view_data.listed_events(&app.hosts);
    let total: usize = events.iter().map(|line| line.count).sum();
    let folded = (total > events.len()).then(|| span("z unfolds repeats", FAINT));
    let older = app.view_data.is_full(&app.hosts).then(|| span("older: mcpwarden events --since", FAINT));
    let title = list_title(app, format!("{:?} {total}", app.view));
    let inner = canvas.pane(area, FAINT, title, [following(app)].into_iter().chain(folded).chain(older).collect());
    app.viewport.page.set(inner.height.into());
    if events.is_empty() {
        let nothing =
            if app.view == View::Evictions { "No server has been evicted." } else { "Nothing has happened yet." };
        return canvas.empty(inner, &why_empty(app, nothing));
    }
    let selected = app.view_data.selected(&app.hosts);
    let hosts = HostColumn::plain(&app.hosts, inner.width.into());
    let item = |index: usize| {
        let lines = events.get(index).map(|event| lines(app, hosts, event, inner.width.into(), MAX_LINES_AN_EVENT));
        let chosen = index == selected && app.view_data.cursor.is_some();
        lines.into_iter().flatten().map(|line| if chosen { highlighted(line, ACCENT) } else { line }).collect()
    };
    canvas.lines(inner, tail(events.len(), selected, inner.height.into(), item));
}

pub fn lines(app: &App, hosts: HostColumn, line: &Folded, width: usize, max_lines: usize) -> Vec<StyledLine> {
    let event = line.event;
    let today = shown(event.at).date_naive() == shown(app.hosts.wall()).date_naive();
    let time = shown(event.at).format(if today { "%H:%M:%S  " } else { "%b %d %H:%M  " }).to_string();
    let name = event.subject().map_or_else(|| "-".into(), |key| figures::short_name(&key));
    let (kind, style) = label(event.kind);
    let kind = if app.view == View::Evictions { event.reason.as_deref().unwrap_or(kind) } else { kind };
    let lead = vec![
        span(time, FAINT),
        hosts.cell(&app.hosts[line.host]),
        span(pad(&name, (width / 9).clamp(9, 24)) + " ", BOLD),
        span(pad(&kind.replace('_', " "), KIND_WIDTH), style),
        span(if line.count > 1 { format!("×{} ", line.count) } else { String::new() }, style.patch(BOLD)),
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
    let reason = event.reason.as_ref().filter(|reason| {
        !matches!(event.kind, EventKind::Evicted | EventKind::AtRisk) && !message.contains(reason.as_str())
    });
    message.extend(reason.map(|reason| format!(": {reason}")));
    let by = event.by.as_ref().filter(|by| !message.contains(by.as_str()));
    message.extend(by.map(|by| format!(" (by {by})")));
    message.extend(event.diagnosis.as_ref().map(|diagnosis| format!(" (diagnosis: {})", diagnosis.message)));
    message.extend(event.error.as_ref().map(|error| format!(" (error: {})", error.words())));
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
        ToolsChanged => ("tools differ", ACCENT),
        ProtocolError => ("bad protocol", WARN),
        SupervisorStarted => ("booted", ACCENT),
        SupervisorStopped => ("shut down", ACCENT),
        AgentHeld | Pinned => (kind.as_str(), DELIBERATE),
        AgentReleased => ("agent reset", GOOD),
        PinEnded => (kind.as_str(), ACCENT),
        RolledBack => (kind.as_str(), BAD),
        Failed => ("FAILED", BAD),
        Exited | StartFailed | NeedsAuth | FleetFull | UncleanEnd => (kind.as_str(), BAD),
        Restarting | LinkLost | AtRisk | RateLimited | Warning => (kind.as_str(), WARN),
        Ready | Reconnected | Recovered => (kind.as_str(), GOOD),
        Evicted => (kind.as_str(), DELIBERATE),
        Reloaded | Upgraded | Probed | Called => (kind.as_str(), ACCENT),
        _ => (kind.as_str(), FAINT),
    }
}
