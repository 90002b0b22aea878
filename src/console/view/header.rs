//! Draws the host's name, the state of the link, and the fleet against its caps.

use ratatui::text::Line;

use super::hosts::STALE_AFTER;
use super::pane::{StyledLine, StyledSpan, cut, joined, span, spread};
use super::{chart, figures};
use crate::console::app::{App, Load, View};
use crate::console::hosts::{Host, Hosts};
use crate::console::keys::{self, Action};
use crate::console::theme::{ACCENT, BAD, BOLD, DELIBERATE, FAINT, GOOD, KEY, PLAIN, WARN, badge};
use crate::model::time::shown;
use crate::model::units::count;
use crate::snapshot::{Fleet, Upgrade, elapsed};

/// When the tabs do not fit they are dropped in this order, but never the one on screen.
const MINOR_TABS: [View; 4] = [View::Uptime, View::Evictions, View::Charts, View::Events];

pub fn lines(app: &App, width: usize) -> Vec<StyledLine> {
    let gauges = match app.hosts.are_named() {
        true => gauges(&total_fleet(&app.hosts), app.calls_in_flight(), width),
        false => gauges(&app.hosts.first().snapshot.fleet, app.calls_in_flight(), width),
    };
    vec![identity(app, width), gauges]
}

/// Adds up the fleets of the hosts that answer. They have a memory budget together only if each has one.
fn total_fleet(hosts: &Hosts) -> Fleet {
    let mut total = Fleet { max_memory_bytes: (!hosts.are_all_lost()).then_some(0), ..Fleet::default() };
    for fleet in hosts.live().filter(|host| host.no_record.is_none()).map(|host| &host.snapshot.fleet) {
        total.running = total.running.saturating_add(fleet.running);
        total.max_servers = total.max_servers.saturating_add(fleet.max_servers);
        total.memory_bytes = total.memory_bytes.saturating_add(fleet.memory_bytes);
        total.max_memory_bytes = total.max_memory_bytes.zip(fleet.max_memory_bytes).map(|(a, b)| a.saturating_add(b));
        total.queue.extend(fleet.queue.iter().cloned());
        total.upgrade = total.upgrade.or_else(|| fleet.upgrade.clone());
    }
    total
}

fn identity(app: &App, width: usize) -> StyledLine {
    let mut right = if app.hosts.past.is_some() { replay(&app.hosts, width) } else { live(&app.hosts, width) };
    let mut left = Line::from(vec![span(" mcpwarden ", badge(ACCENT).patch(BOLD)), " ".into()]);
    let room = width.saturating_sub(left.width() + right.width() + 1);
    left.extend(joined(subject(&app.hosts), "  ", room).spans);
    let room = width.saturating_sub(left.width() + right.width() + 2);
    let mut choices = (0..=MINOR_TABS.len()).map(|dropped| tabs(app, &MINOR_TABS[..dropped]));
    if let Some(tabs) = choices.find(|tabs| tabs.width() <= room) {
        right.spans.splice(..0, tabs.spans);
    }
    spread(left, right, width)
}

fn live(hosts: &Hosts, width: usize) -> StyledLine {
    let mut line = Line::default();
    if hosts.iter().all(|host| host.snapshot.attachment.read_only) {
        line.extend([span(" read-only ", badge(WARN)), " ".into()]);
    }
    line.push_span(if hosts.are_named() { links(hosts) } else { link(hosts.first()) });
    if width >= 70 {
        line.push_span(span(format!("  {} ", clock(hosts, "%H:%M:%S")), PLAIN));
    }
    line
}

fn replay(hosts: &Hosts, width: usize) -> StyledLine {
    let behind = (hosts.present_wall() - hosts.wall()).to_std().unwrap_or_default();
    let badge_text = if hosts.has_clock { format!(" replay -{} ", figures::age(behind)) } else { " replay ".into() };
    let time = clock(hosts, if width >= 70 { "%b %d %H:%M:%S" } else { "%H:%M:%S" });
    Line::from(vec![span(badge_text, badge(DELIBERATE).patch(BOLD)), span(format!(" {time} "), DELIBERATE.patch(BOLD))])
}

fn clock(hosts: &Hosts, format: &str) -> String {
    let time = shown(hosts.wall());
    let zone = if time.offset().local_minus_utc() == 0 { "UTC".into() } else { time.offset().to_string() };
    format!("{} {zone}", time.format(format))
}

fn subject(hosts: &Hosts) -> Vec<StyledSpan> {
    if hosts.are_named() {
        return vec![span(count(hosts.count(), "host"), BOLD)];
    }
    let Host { snapshot, now, no_record, .. } = hosts.first();
    let mut subject = vec![span(cut(&snapshot.supervisor.host, 24), BOLD)];
    if no_record.is_none() {
        subject.push(span(format!("up {}", elapsed(*now - snapshot.supervisor.started)), FAINT));
    }
    subject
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

fn tabs(app: &App, dropped: &[View]) -> StyledLine {
    let current = app.current_tab();
    let tab = |tab: View| {
        let (number, name) = if tab == current { (KEY, KEY.underlined()) } else { (ACCENT, FAINT) };
        let binding = keys::bindings(app.view).find(|binding| binding.action == Action::Show(tab));
        let key = binding.and_then(|binding| binding.keys.first()).map(keys::name).unwrap_or_default();
        [span(format!("{key} "), number), span(format!("{tab:?}"), name), "  ".into()]
    };
    app.tabs().into_iter().filter(|tab| *tab == current || !dropped.contains(tab)).flat_map(tab).collect()
}

fn gauges(fleet: &Fleet, load: Load, width: usize) -> StyledLine {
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
    let in_flight = span(format!("{} in flight", load.in_flight), PLAIN);
    let waiting = (load.waiting > 0).then(|| span(format!("{} waiting", load.waiting), WARN));
    let upgrade = fleet.upgrade.as_ref().map(|upgrade| span(upgrade_note(upgrade), WARN.patch(BOLD)));
    let facts = upgrade.into_iter().chain(queue).chain(next_out).chain([in_flight]).chain(waiting);
    let mut facts = joined(facts, " · ", width.saturating_sub(line.width() + 3));
    facts.push_span(" ");
    spread(line, facts, width)
}

fn upgrade_note(upgrade: &Upgrade) -> String {
    match upgrade.waiting_for.as_slice() {
        [] => "upgrading".into(),
        [server] => format!("upgrade waits: {}", cut(&server.shown(), 12)),
        servers => format!("upgrade waits: {}", count(servers.len(), "server")),
    }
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
