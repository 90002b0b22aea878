//! Writes an incident's timeline in Markdown, for a post-mortem.
//!
//! Text from servers, agents and operators stands only in indented blocks, where none of it can become markup.

use chrono::{DateTime, Utc};

use crate::cli::table::{self, Column};
use crate::cli::{events, logs};
use crate::model::time::stamp;
use crate::model::units::{self, count};
use crate::model::{AgentName, Outcome};
use crate::snapshot::{EventKind, Incident, PastCall, Timeline, VersionChange};

const SERVERS_NAMED: usize = 5;

const AGENT_COLUMNS: &[Column<(AgentName, u64), ()>] =
    &[("AGENT", |(name, _), ()| name.to_string()), ("CALLS", |(_, calls), ()| calls.to_string())];

/// These events tell how trouble ended.
const ENDINGS: &[EventKind] = &[EventKind::Recovered, EventKind::BreakerClosed, EventKind::Reconnected];

pub fn server_names(incident: &Incident) -> String {
    let named: Vec<_> = incident.servers.iter().take(SERVERS_NAMED).map(ToString::to_string).collect();
    match incident.servers.len() - named.len() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

struct Page(Vec<String>);

impl Page {
    fn paragraph(&mut self, text: impl Into<String>) {
        self.0.extend([String::new(), text.into()]);
    }

    fn heading(&mut self, title: &str) {
        self.paragraph(format!("## {title}"));
    }

    fn block(&mut self, lines: impl IntoIterator<Item = String>) {
        let mut lines = lines.into_iter().map(|line| format!("    {line}")).peekable();
        if lines.peek().is_some() {
            self.0.push(String::new());
            self.0.extend(lines);
        }
    }
}

pub fn markdown(timeline: &Timeline, now: DateTime<Utc>) -> Vec<String> {
    let incident = &timeline.incident;
    let mut page = Page(vec![format!("# Incident {}: {}", incident.id, server_names(incident))]);
    page.paragraph(summary(incident, now));
    cause(&mut page, timeline);
    changes(&mut page, timeline);
    page.heading("Who was hurt");
    if incident.calls == 0 {
        page.paragraph("No call was refused, lost or answered with an error.");
    } else {
        page.paragraph(format!("{} did not succeed.", count(incident.calls, "call")));
        page.block(table::render(AGENT_COLUMNS, &incident.agents, &()));
    }
    page.heading("What the supervisor and operators did");
    if timeline.events.is_empty() {
        page.paragraph("No event was recorded.");
    }
    page.block(timeline.events.iter().map(events::describe));
    if timeline.events_left_out > 0 {
        page.paragraph(format!("The list leaves out {} from its middle.", count(timeline.events_left_out, "event")));
    }
    ending(&mut page, timeline);
    for (key, lines) in &timeline.stderr {
        page.heading(&format!("Stderr of {} around the start", key.server));
        page.block(lines.iter().map(logs::describe));
    }
    page.0
}

fn summary(incident: &Incident, now: DateTime<Utc>) -> String {
    let (from, length) = (stamp(incident.from), units::duration(incident.length(now)));
    let planned = if incident.planned { " It was planned: an operator's hold." } else { "" };
    match incident.to {
        Some(to) => format!("It lasted {length}, from {from} to {}.{planned}", stamp(to)),
        None => format!("It began at {from}, and has lasted {length} so far.{planned}"),
    }
}

fn cause(page: &mut Page, timeline: &Timeline) {
    page.heading("Cause");
    let incident = &timeline.incident;
    let servers = (incident.servers.len() > SERVERS_NAMED).then(|| {
        format!("servers: {}", incident.servers.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "))
    });
    page.block(timeline.causes().chain(servers));
    let Some(call) = &timeline.first_failure else { return };
    page.paragraph(format!("The first call that did not succeed was {}, at {}.", call.id, stamp(call.at)));
    page.block(first_failure(call));
    if call.outcome == Outcome::Error && call.error.is_none() {
        page.paragraph(format!(
            "The server's words are here only with `error_text = \"kept\"`. `mcpwarden calls {}` may still have them.",
            call.id
        ));
    }
}

fn first_failure(call: &PastCall) -> impl Iterator<Item = String> {
    let what = format!("{} called {}. {}", call.agent, call.label(), call.ending());
    [what].into_iter().chain(call.error.as_ref().map(|error| format!("The error was: {}", error.for_operator())))
}

fn changes(page: &mut Page, timeline: &Timeline) {
    page.heading("What had just changed");
    if timeline.changes.is_empty() && timeline.versions.is_empty() {
        page.paragraph("No reload, upgrade, start or change of tools was recorded in the hour before.");
    }
    let version = |VersionChange { server, before, after }: &VersionChange| {
        format!("The version of {server} went from {before} to {after}.")
    };
    page.block(timeline.versions.iter().map(version).chain(timeline.changes.iter().map(events::describe)));
}

fn ending(page: &mut Page, timeline: &Timeline) {
    page.heading("How it ended");
    let Some(to) = timeline.incident.to else { return page.paragraph("It has not ended.") };
    if timeline.was_cut_short {
        return page.paragraph(format!(
            "The record ends at {}, with the trouble still there. What followed is unknown.",
            stamp(to)
        ));
    }
    page.paragraph(format!("From {} on, nothing was blocked or at risk.", stamp(to)));
    let endings: Vec<_> = timeline.events.iter().filter(|event| ENDINGS.contains(&event.kind)).collect();
    page.block(endings.iter().skip(endings.len().saturating_sub(2)).map(|event| events::describe(event)));
}
