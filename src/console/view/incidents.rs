//! Draws the list of incidents, one incident's timeline, and how each server spent a period.

use std::time::Duration;

use ratatui::layout::Rect;
use ratatui::style::Style;
use ratatui::text::Line;

use super::detail::section;
use super::figures::{self, counter, or_dash};
use super::hosts::HostColumn;
use super::list::{self, why_no_records};
use super::pane::{Canvas, StyledLine, StyledSpan, list_title, scrolled, span, take_bottom, wrap_beside};
use super::table::Align::{Left, Rest, Right};
use super::table::{Column, column};
use super::{chart, events};
use crate::console::app::App;
use crate::console::dialog::first_few;
use crate::console::hosts::Host;
use crate::console::repeats::Folded;
use crate::console::theme::{BAD, BOLD, DELIBERATE, FAINT, GOOD, PLAIN, WARN};
use crate::model::time::shown;
use crate::model::units::{self, count};
use crate::snapshot::{Event, Incident, LogLine, Timeline, Uptime, VersionChange, elapsed};

const MAX_LINES_A_SENTENCE: usize = 12;
const SUMMARY_ROWS: usize = 4;

const INCIDENTS: &[Column<Incident>] = &[
    column("ID", 4, Right, 3, |incident, _| span(incident.id.to_string(), FAINT)),
    column("BEGAN", 12, Left, 0, |incident, host| span(figures::day_and_time(host.our_time(incident.from)), PLAIN)),
    column("LASTED", 7, Right, 1, |incident, host| match incident.to {
        Some(to) => span(figures::age(incident.length(to)), PLAIN),
        None => span(format!("{}…", figures::age(incident.length(host.present().wall))), colour(incident).patch(BOLD)),
    }),
    column("SERVERS", 14, Left, 0, |incident, _| span(servers(incident), BOLD)),
    column("CALLS", 5, Right, 2, |incident, _| counter(incident.calls, WARN)),
    column("AGENTS", 6, Right, 4, |incident, _| counter(incident.agents.len() as u64, PLAIN)),
    column("CAUSE", 22, Rest, 0, |incident, _| match incident.planned {
        true => span(format!("planned: {}", incident.cause.summary), DELIBERATE),
        false => span(incident.cause.summary.as_str(), if incident.to.is_none() { BAD } else { PLAIN }),
    }),
];

const UPTIME: &[Column<Uptime>] = &[
    column("NAME", 16, Left, 0, |server, _| span(server.name.to_string(), BOLD)),
    column("CALLS", 5, Right, 1, |server, _| counter(server.calls, PLAIN)),
    column("SERVED", 7, Right, 0, |server, _| availability(server)),
    column("BLOCKED", 7, Right, 0, |server, _| length(server.blocked, BAD)),
    column("AT RISK", 7, Right, 2, |server, _| length(server.at_risk, WARN)),
    column("HELD", 7, Right, 3, |server, _| length(server.held, DELIBERATE)),
    column("UNKNOWN", 7, Right, 4, |server, _| length(server.unknown, PLAIN)),
    column("INCIDENTS", 9, Right, 1, |server, _| counter(server.incidents, WARN)),
    column("", 20, Rest, 5, |server, _| match server.availability() {
        Some(share) => chart::gauge(share, 20, availability(server).style)[0].clone(),
        None => span("", PLAIN),
    }),
];

fn colour(incident: &Incident) -> Style {
    if incident.planned { DELIBERATE } else { BAD }
}

fn servers(incident: &Incident) -> String {
    match &incident.servers[..] {
        [] => "-".into(),
        [only] => only.to_string(),
        [first, others @ ..] => format!("{first} +{}", others.len()),
    }
}

/// This rounds down, so that one failure never reads as none.
fn availability(server: &Uptime) -> StyledSpan {
    let Some(share) = server.availability() else { return or_dash(None) };
    let style = match share {
        0.999.. => GOOD,
        0.95.. => WARN,
        _ => BAD,
    };
    span(format!("{:.2}%", (share * 1e4 + 1e-9).floor() / 100.0), style)
}

fn length(length: Duration, style: Style) -> StyledSpan {
    if length.as_secs() == 0 { span("0", FAINT) } else { span(elapsed(length), style) }
}

pub fn draw(app: &App, canvas: &mut Canvas, mut area: Rect) {
    let incidents = app.view_data.listed_incidents(&app.hosts);
    let selected = app.view_data.selected(&app.hosts);
    if let Some(incident) = incidents.get(selected) {
        let host = &app.hosts[incident.host];
        let rows = (SUMMARY_ROWS + canvas.frame_rows()).min(usize::from(area.height) / 3);
        let facts = vec![span("enter opens its timeline", FAINT)];
        let inner = canvas.pane(take_bottom(&mut area, rows), FAINT, vec![title(incident, host)], facts);
        let label = |name: &str| vec![span(format!("{name:8}"), colour(incident).patch(BOLD))];
        let cause = wrap_beside(label("CAUSE"), &incident.cause.in_full(), PLAIN, inner.width.into(), 2);
        let impact = wrap_beside(label("IMPACT"), &impact(incident), PLAIN, inner.width.into(), 2);
        canvas.lines(inner, [cause, impact].concat());
    }
    let mut title = list_title(app, list::counted(app, "Incidents", incidents.len()));
    let ongoing = incidents.iter().filter(|incident| incident.to.is_none()).count();
    title.extend((ongoing > 0).then(|| span(format!("{ongoing} not over"), BAD)));
    let inner = canvas.pane(area, FAINT, title, vec![span("newest first", FAINT)]);
    if incidents.is_empty() {
        return canvas.empty(inner, &why_no_records(app, "No incident is on record."));
    }
    list::draw(app, canvas, inner, INCIDENTS, &incidents, Some(selected));
}

fn title(incident: &Incident, host: &Host) -> StyledSpan {
    let on_host = host.name.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
    span(format!("Incident {}: {}{on_host}", incident.id, first_few(&incident.servers)), colour(incident).patch(BOLD))
}

fn impact(incident: &Incident) -> String {
    if incident.calls == 0 {
        return "No call was refused, lost or answered with an error.".into();
    }
    let agents: Vec<_> = incident.agents.iter().map(|(name, calls)| format!("{name} ({calls})")).collect();
    format!("{} did not succeed: {}.", count(incident.calls, "call"), agents.join(", "))
}

pub fn uptime(app: &App, canvas: &mut Canvas, area: Rect) {
    let servers = app.view_data.listed_uptime(&app.hosts);
    let title = list_title(app, format!("Uptime over the last {}", app.view_data.window().name));
    let facts = vec![span("worst first", FAINT), span("unknown: no supervisor ran", FAINT)];
    let inner = canvas.pane(area, FAINT, title, facts);
    if servers.is_empty() {
        return canvas.empty(inner, &why_no_records(app, "No server is on record for that period."));
    }
    list::draw(app, canvas, inner, UPTIME, &servers, Some(app.view_data.selected(&app.hosts)));
}

pub fn timeline(app: &App, canvas: &mut Canvas, area: Rect) {
    let Some(timeline) = &app.view_data.records.timeline else {
        let inner = canvas.pane(area, FAINT, vec![span("Incident", BOLD)], Vec::new());
        return canvas.empty(inner, &why_no_records(app, ""));
    };
    let host = &app.hosts[app.view_data.subject.host.unwrap_or_default()];
    let inner = canvas.inner(area);
    let (lines, more) = scrolled(app, page(app, host, timeline, inner.width.into()), inner.height.into());
    let as_markdown = span(format!("as Markdown: mcpwarden incidents {}", timeline.incident.id), FAINT);
    canvas.pane(area, FAINT, vec![title(&timeline.incident, host)], more.into_iter().chain([as_markdown]).collect());
    canvas.lines(inner, lines);
}

fn page(app: &App, host: &Host, timeline: &Timeline, width: usize) -> Vec<StyledLine> {
    let incident = &timeline.incident;
    let text = |sentence: String| wrap_beside(Vec::new(), &sentence, PLAIN, width, MAX_LINES_A_SENTENCE);
    let event = |event: &Event| {
        let event = Event { at: host.our_time(event.at), ..event.clone() };
        let line = Folded { host: host.id, event: &event, count: 1 };
        events::lines(app, HostColumn::plain(&app.hosts, width), &line, width, MAX_LINES_A_SENTENCE)
    };
    let first_failure = timeline.first_failure.iter().flat_map(|call| call.story());
    let cause = timeline.causes().chain(first_failure).flat_map(text).collect();
    let version = |VersionChange { server, before, after }: &VersionChange| {
        text(format!("The version of {server} went from {before} to {after}."))
    };
    let mut changes: Vec<_> = timeline.versions.iter().flat_map(version).collect();
    changes.extend(timeline.changes.iter().flat_map(event));
    if changes.is_empty() {
        changes = text("No reload, upgrade, start or change of tools was recorded in the hour before.".into());
    }
    let mut happened: Vec<_> = timeline.events.iter().flat_map(event).collect();
    if timeline.events_left_out > 0 {
        happened.extend(text(format!("This leaves out {} from the middle.", count(timeline.events_left_out, "event"))));
    }
    let mut page = [
        text(course(timeline, host)),
        section("Cause", cause, width),
        section("Who was hurt", text(impact(incident)), width),
        section("What had just changed", changes, width),
        section("What the supervisor and operators did", happened, width),
    ]
    .concat();
    let stderr = |line: &LogLine| {
        let time = span(shown(host.our_time(line.at)).format("%H:%M:%S  ").to_string(), FAINT);
        wrap_beside(vec![time], &line.text, PLAIN, width, MAX_LINES_A_SENTENCE)
    };
    for (key, lines) in &timeline.stderr {
        let lines: Vec<Line> = lines.iter().flat_map(stderr).collect();
        page.extend(section(&format!("Stderr of {} around the start", key.server), lines, width));
    }
    page
}

/// Says when the incident began, and how long it lasted.
fn course(timeline: &Timeline, host: &Host) -> String {
    let incident = &timeline.incident;
    let from = shown(host.our_time(incident.from)).format("%b %d at %H:%M:%S");
    let length = units::duration(incident.length(host.present().wall));
    let planned = if incident.planned { " It was planned: an operator's hold." } else { "" };
    let course = match incident.to {
        None => format!("has lasted {length} so far"),
        Some(_) if timeline.was_cut_short => format!("was not over when the record ended, {length} later"),
        Some(_) => format!("lasted {length}"),
    };
    format!("It began on {from}, and {course}.{planned}")
}
