//! Draws the calls in flight, and the agents that make them. Neither view has a call's arguments or results.

use ratatui::layout::Rect;

use super::figures::{self, age, countdown, counter, or_dash};
use super::hosts::HostColumn;
use super::pane::{Canvas, highlighted, list_title, span, why_empty, window};
use super::table::Align::{Left, Rest, Right};
use super::table::{Column, Table, column};
use crate::console::app::App;
use crate::console::hosts::On;
use crate::console::theme::{ACCENT, BAD, BOLD, FAINT, GOOD, PLAIN, WARN};
use crate::snapshot::{AgentView, CallView};

const CALLS: &[Column<CallView>] = &[
    column("ID", 6, Right, 4, |call, _| span(call.id.to_string(), FAINT)),
    column("SERVER", 15, Left, 0, |call, _| span(figures::short_name(&call.instance), BOLD)),
    column("AGENT", 15, Left, 1, |call, _| span(call.agent.to_string(), PLAIN)),
    column("STAGE", 7, Left, 2, |call, _| {
        span(call.stage.as_str(), if &*call.stage == "running" { GOOD } else { WARN })
    }),
    column("AGE", 4, Right, 0, |call, host| span(age(host.now - call.began), PLAIN)),
    column("TIMEOUT", 7, Right, 3, |call, host| or_dash(call.deadline.map(|at| countdown(at - host.now)))),
    column("TOOL", 14, Rest, 0, |call, _| span(call.label().as_str(), PLAIN)),
];

const AGENTS: &[Column<AgentView>] = &[
    column("AGENT", 20, Left, 0, |agent, _| span(agent.name.to_string(), BOLD)),
    column("LINKS", 5, Right, 3, |agent, _| counter(agent.connections as u64, PLAIN)),
    column("BUSY", 4, Right, 1, |agent, _| counter(agent.in_flight as u64, BOLD)),
    column("CALLS", 5, Right, 0, |agent, _| counter(agent.calls, PLAIN)),
    column("ERRORS", 6, Right, 0, |agent, _| counter(agent.errors, WARN)),
    column("REFUSED", 7, Right, 0, |agent, _| counter(agent.refused, BAD)),
    column("SEEN", 4, Right, 2, |agent, host| or_dash(agent.last_seen.map(|at| age(host.now - at)))),
    column("SERVERS", 16, Rest, 4, |agent, _| span(agent.servers.join(", "), FAINT)),
];

pub fn calls(app: &App, canvas: &mut Canvas, area: Rect) {
    let calls = app.view_data.listed_calls(&app.hosts);
    let order = if app.hosts.are_named() { "by host, oldest first" } else { "oldest first" };
    let title = list_title(app, format!("Calls in flight {}", calls.len()));
    let inner = canvas.pane(area, FAINT, title, vec![span(order, FAINT)]);
    list(app, canvas, inner, CALLS, &calls, "No call is in flight.");
}

pub fn agents(app: &App, canvas: &mut Canvas, area: Rect) {
    let agents = app.view_data.listed_agents(&app.hosts);
    let inner = canvas.pane(area, FAINT, list_title(app, format!("Agents {}", agents.len())), Vec::new());
    list(app, canvas, inner, AGENTS, &agents, "No agent has connected. Point one at `mcpwarden connect`.");
}

fn list<T>(app: &App, canvas: &mut Canvas, area: Rect, columns: &[Column<T>], items: &[&On<T>], nothing: &str) {
    if items.is_empty() {
        return canvas.empty(area, &why_empty(app, nothing));
    }
    let hosts = HostColumn::with_age(&app.hosts, area.width.into());
    let table = Table::fit(columns, usize::from(area.width).saturating_sub(hosts.width));
    let selected = app.view_data.selected(&app.hosts);
    let shown = window(app, selected, items.len(), usize::from(area.height).saturating_sub(1));
    let line = |(index, item): (usize, &&On<T>)| {
        let host = &app.hosts[item.host];
        let line = [hosts.cell(host)].into_iter().chain(table.row(&item.item, host)).collect();
        if index == selected { highlighted(line, ACCENT) } else { line }
    };
    let heading = [hosts.heading()].into_iter().chain(table.heading()).collect();
    canvas.lines(area, [heading].into_iter().chain(items.iter().enumerate().skip(shown.start).map(line)));
}
