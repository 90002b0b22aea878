//! Draws the agents, and what is wrong with the selected one.

use ratatui::layout::Rect;

use super::figures::{age, counter, or_dash};
use super::list::{self, why_no_records};
use super::pane::{Canvas, StyledLine, StyledSpan, list_title, pad, span, take_bottom, why_empty, wrap_beside};
use super::table::Align::{Left, Rest, Right};
use super::table::{Column, column};
use crate::console::app::App;
use crate::console::hosts::Host;
use crate::console::theme::{BAD, BOLD, FAINT, PLAIN, WARN};
use crate::snapshot::{AgentSymptom, AgentTotals, AgentView};

const LABEL_WIDTH: usize = 8;
const MAX_LINES_A_SENTENCE: usize = 3;

const AGENTS: &[Column<AgentView>] = &[
    column("AGENT", 20, Left, 0, |agent, _| name(agent)),
    column("LINKS", 5, Right, 4, |agent, _| counter(agent.connections as u64, PLAIN)),
    column("BUSY", 4, Right, 2, |agent, _| counter(agent.in_flight as u64, BOLD)),
    column("CALLS", 5, Right, 0, |agent, _| counter(agent.calls, PLAIN)),
    column("ERRORS", 6, Right, 0, |agent, _| counter(agent.errors, WARN)),
    column("REFUSED", 7, Right, 0, |agent, _| counter(agent.refused, BAD)),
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

fn name(agent: &AgentView) -> StyledSpan {
    let (mark, style) = if agent.symptoms.is_empty() { (' ', PLAIN) } else { ('~', WARN) };
    span(format!("{mark} {}", agent.name), style.patch(BOLD))
}

fn note(agent: &AgentView, _: &Host) -> StyledSpan {
    let tell = |it: &AgentSymptom| format!("{} on {}", it.symptom.kind, it.server);
    span(agent.symptoms.iter().map(tell).collect::<Vec<_>>().join(", "), WARN)
}

pub fn draw(app: &App, canvas: &mut Canvas, mut area: Rect) {
    if app.hosts.past.is_some() {
        return draw_past(app, canvas, area);
    }
    let agents = app.view_data.listed_agents(&app.hosts);
    let selected = app.view_data.selected(&app.hosts);
    if let Some(agent) = agents.get(selected) {
        let lines = explanation(agent, &app.hosts[agent.host], canvas.inner_width(area));
        if !lines.is_empty() {
            let rows = (lines.len() + canvas.frame_rows()).min(usize::from(area.height) / 2);
            let pane = take_bottom(&mut area, rows);
            let inner = canvas.pane(pane, WARN, vec![span(agent.name.to_string(), WARN.patch(BOLD))], Vec::new());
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

fn explanation(agent: &AgentView, _host: &Host, width: usize) -> Vec<StyledLine> {
    let symptom = |it: &AgentSymptom| ("WHY", format!("On {}: {}", it.server, it.symptom.for_operator()));
    let lay_out = |(label, text): (&str, String)| {
        wrap_beside(vec![span(pad(label, LABEL_WIDTH), WARN.patch(BOLD))], &text, PLAIN, width, MAX_LINES_A_SENTENCE)
    };
    agent.symptoms.iter().map(symptom).flat_map(lay_out).collect()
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
