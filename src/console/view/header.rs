//! Draws the host's name, the state of the link, and the fleet against its caps.

use ratatui::text::Line;

use super::hosts::STALE_AFTER;
use super::pane::{StyledLine, StyledSpan, cut, joined, span, spread};
use super::{chart, figures};
use crate::console::app::{App, View};
use crate::console::hosts::{Host, Hosts};
use crate::console::keys::{self, Action};
use crate::console::theme::{ACCENT, BAD, BOLD, FAINT, GOOD, KEY, PLAIN, WARN, badge};
use crate::model::units::count;
use crate::snapshot::{Fleet, elapsed};

pub fn lines(app: &App, width: usize) -> Vec<StyledLine> {
    let gauges = match app.hosts.are_named() {
        true => gauges(&total_fleet(&app.hosts), width),
        false => gauges(&app.hosts.first().snapshot.fleet, width),
    };
    vec![identity(app, width), gauges]
}

/// Adds up the fleets of the hosts that answer. They have a memory budget together only if each has one.
fn total_fleet(hosts: &Hosts) -> Fleet {
    let mut total = Fleet { max_memory_bytes: (!hosts.are_all_lost()).then_some(0), ..Fleet::default() };
    for fleet in hosts.live().map(|host| &host.snapshot.fleet) {
        total.running = total.running.saturating_add(fleet.running);
        total.max_servers = total.max_servers.saturating_add(fleet.max_servers);
        total.memory_bytes = total.memory_bytes.saturating_add(fleet.memory_bytes);
        total.max_memory_bytes = total.max_memory_bytes.zip(fleet.max_memory_bytes).map(|(a, b)| a.saturating_add(b));
        total.in_flight = total.in_flight.saturating_add(fleet.in_flight);
        total.queue.extend(fleet.queue.iter().cloned());
    }
    total
}

fn identity(app: &App, width: usize) -> StyledLine {
    let hosts = &app.hosts;
    let mut right = Line::default();
    if hosts.iter().all(|host| host.snapshot.attachment.read_only) {
        right.extend([span(" read-only ", badge(WARN)), " ".into()]);
    }
    right.push_span(if hosts.are_named() { links(hosts) } else { link(hosts.first()) });
    if width >= 70 {
        right.push_span(span(hosts.wall().format("  %H:%M:%S UTC ").to_string(), PLAIN));
    }
    let mut left = Line::from(vec![span(" mcpwarden ", badge(ACCENT).patch(BOLD)), " ".into()]);
    let room = width.saturating_sub(left.width() + right.width() + 1);
    left.extend(joined(subject(hosts), "  ", room).spans);
    let tabs = tabs(app);
    if left.width() + tabs.width() + right.width() + 4 <= width {
        right.spans.splice(..0, tabs.spans);
    }
    spread(left, right, width)
}

fn subject(hosts: &Hosts) -> Vec<StyledSpan> {
    if hosts.are_named() {
        return vec![span(count(hosts.count(), "host"), BOLD)];
    }
    let Host { snapshot, now, .. } = hosts.first();
    let uptime = format!("up {}", elapsed(*now - snapshot.supervisor.started));
    vec![span(cut(&snapshot.supervisor.host, 24), BOLD), span(uptime, FAINT)]
}

fn link(host: &Host) -> StyledSpan {
    match figures::age(host.age) {
        age if host.is_lost() => span(format!(" disconnected {age} "), badge(BAD).patch(BOLD)),
        age if host.age >= STALE_AFTER => span(format!(" silent for {age} "), badge(WARN)),
        _ => span("● live", GOOD),
    }
}

fn links(hosts: &Hosts) -> StyledSpan {
    let lost = hosts.iter().filter(|host| host.has_failed()).count();
    let silent = hosts.live().filter(|host| host.age >= STALE_AFTER).count();
    match hosts.iter().filter(|host| host.is_connecting()).count() {
        _ if lost > 0 => span(format!(" {lost} disconnected "), badge(BAD).patch(BOLD)),
        _ if silent > 0 => span(format!(" {silent} silent "), badge(WARN)),
        0 => span("● live", GOOD),
        connecting => span(format!("{connecting} connecting"), ACCENT),
    }
}

fn tabs(app: &App) -> StyledLine {
    let current = if matches!(app.view, View::Detail | View::Logs) { View::Servers } else { app.view };
    let tab = |tab: View| {
        let (number, name) = if tab == current { (KEY, KEY.underlined()) } else { (ACCENT, FAINT) };
        let binding = keys::bindings(app.view).find(|binding| binding.action == Action::Show(tab));
        let key = binding.and_then(|binding| binding.keys.first()).map(keys::name).unwrap_or_default();
        [span(format!("{key} "), number), span(format!("{tab:?}"), name), "  ".into()]
    };
    app.tabs().into_iter().flat_map(tab).chain(["  ".into()]).collect()
}

fn gauges(fleet: &Fleet, width: usize) -> StyledLine {
    let bar = (width / 10).clamp(4, 20).min(if width < 100 { 6 } else { 20 });
    let (running, cap) = (fleet.running, fleet.max_servers);
    let full = if running >= cap && cap > 0 { " at cap" } else { "" };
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
