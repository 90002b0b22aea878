//! Draws the agents, and what is wrong with the selected one.

use ratatui::layout::Rect;
use ratatui::style::Style;

use super::figures::{self, age, counter, or_dash};
use super::list::{self, why_no_records};
use super::pane::{Canvas, StyledLine, StyledSpan, list_title, pad, span, take_bottom, why_empty, wrap_beside};
use super::table::Align::{Left, Rest, Right};
use super::table::{Column, column};
use crate::console::app::App;
use crate::console::hosts::Host;
use crate::console::theme::{BAD, BOLD, DELIBERATE, FAINT, PLAIN, WARN};
use crate::model::time::stamp;
use crate::snapshot::{AgentHold, AgentSymptom, AgentTotals, AgentView};

const LABEL_WIDTH: usize = 8;
const MAX_LINES_A_SENTENCE: usize = 3;

const AGENTS: &[Column<AgentView>] = &[
    column("AGENT", 20, Left, 0, |agent, _| name(agent)),
    column("LINKS", 5, Right, 4, |agent, _| counter(agent.connections as u64, PLAIN)),
    column("BUSY", 4, Right, 2, |agent, _| counter(agent.in_flight as u64, BOLD)),
    column("CALLS", 5, Right, 0, |agent, _| counter(agent.calls, PLAIN)),
    column("ERRORS", 6, Right, 0, |agent, _| counter(agent.errors, WARN)),
    column("REFUSED", 7, Right, 0, |agent, _| counter(agent.refused, BAD)),
    column("/MIN", 5, Right, 6, |agent, _| match &agent.last_minute {
        Some(traffic) => counter(traffic.answered(), PLAIN),
        None => or_dash(None),
    }),
    column("ERR", 4, Right, 6, |agent, _| agent.last_minute.as_ref().map_or(or_dash(None), figures::error_rate)),
    column("SEEN", 4, Right, 3, |agent, host| or_dash(agent.last_seen.map(|at| age(host.now - at)))),
    column("NOTE", 20, Left, 1, note),
    column("SERVERS", 16, Rest, 5, |agent, _| span(agent.servers.join(", "), FAINT)),
];

const PAST_AGENTS: &[Column<AgentTotals>] = &[
    column("AGENT", 24, Left, 0, |agent, _| span(agent.name.to_string(), BOLD)),
    column("CALLS", 5, Right, 0, |agent, _| counter(agent.calls, PLAIN)),
    column("FAILED", 6, Right, 0, |agent, _| counter(agent.calls.saturating_sub(agent.ok), WARN)),
    column("", 0, Rest, 1, |_, _| span("", PLAIN)),
];

fn mark(agent: &AgentView) -> (char, Style) {
    match (&agent.holds[..], &agent.symptoms[..]) {
        ([], []) => (' ', PLAIN),
        ([], _) => ('~', WARN),
        _ => ('!', DELIBERATE),
    }
}

fn name(agent: &AgentView) -> StyledSpan {
    let (mark, style) = mark(agent);
    span(format!("{mark} {}", agent.name), style.patch(BOLD))
}

fn note(agent: &AgentView, _: &Host) -> StyledSpan {
    let hold = |hold: &AgentHold| hold.server.as_ref().map_or("HELD".into(), |server| format!("HELD on {server}"));
    let symptom = |it: &AgentSymptom| format!("{} on {}", it.symptom.kind, it.server);
    let notes: Vec<_> = agent.holds.iter().map(hold).chain(agent.symptoms.iter().map(symptom)).collect();
    span(notes.join(", "), mark(agent).1)
}

pub fn draw(app: &App, canvas: &mut Canvas, mut area: Rect) {
    if app.hosts.past.is_some() {
        return draw_past(app, canvas, area);
    }
    let agents = app.view_data.listed_agents(&app.hosts);
    let selected = app.view_data.selected(&app.hosts);
    if let Some(agent) = agents.get(selected) {
        let lines = explanation(agent, canvas.inner_width(area));
        if !lines.is_empty() {
            let rows = (lines.len() + canvas.frame_rows()).min(usize::from(area.height) / 2);
            let pane = take_bottom(&mut area, rows);
            let (_, colour) = mark(agent);
            let inner = canvas.pane(pane, colour, vec![span(agent.name.to_string(), colour.patch(BOLD))], Vec::new());
            canvas.lines(inner, lines);
        }
    }
    let choices = &app.view_data.choices;
    let inverted = if choices.inverts_agents { ", inverted" } else { "" };
    let order = span(format!("sort: {}{inverted}", choices.agent_order().name), FAINT);
    let inner = canvas.pane(area, FAINT, list_title(app, format!("Agents {}", agents.len())), vec![order]);
    if agents.is_empty() {
        return canvas.empty(inner, &why_empty(app, "No agent has connected. Point one at `mcpwarden connect`."));
    }
    list::draw(app, canvas, inner, AGENTS, &agents, Some(selected));
}

fn explanation(agent: &AgentView, width: usize) -> Vec<StyledLine> {
    let symptom = |it: &AgentSymptom| ("WHY", format!("On {}: {}", it.server, it.symptom.for_operator()));
    let holds = agent.holds.iter().map(|hold| ("HOLD", describe_hold(hold)));
    let lay_out = |(label, text): (&str, String)| {
        let label = span(pad(label, LABEL_WIDTH), mark(agent).1.patch(BOLD));
        wrap_beside(vec![label], &text, PLAIN, width, MAX_LINES_A_SENTENCE)
    };
    holds.chain(agent.symptoms.iter().map(symptom)).flat_map(lay_out).collect()
}

fn describe_hold(hold: &AgentHold) -> String {
    let end = hold.until.map_or("R ends it".into(), |until| format!("It ends at {}", stamp(until)));
    format!("Since {} it is {}. {end}.", stamp(hold.at), hold.describe())
}

fn draw_past(app: &App, canvas: &mut Canvas, area: Rect) {
    let agents = app.view_data.listed_past_agents(&app.hosts);
    let facts = vec![span("calls in the hour before", FAINT)];
    let inner = canvas.pane(area, FAINT, list_title(app, format!("Agents {}", agents.len())), facts);
    if agents.is_empty() {
        return canvas.empty(inner, &why_no_records(app, "No agent made a call in the hour before this."));
    }
    list::draw(app, canvas, inner, PAST_AGENTS, &agents, Some(app.view_data.selected(&app.hosts)));
}
