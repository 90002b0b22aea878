//! Draws the console's state. Each panel has a file of its own.

mod agents;
mod calls;
mod chart;
mod dashboard;
mod detail;
mod dialog;
mod events;
mod figures;
mod footer;
mod header;
mod help;
mod history_chart;
mod hosts;
mod incidents;
mod list;
mod logs;
mod pane;
mod server_columns;
mod servers;
mod table;
mod why;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::widgets::{Paragraph, Widget, Wrap};

use super::app::{App, Focus, View};
use super::entry::Line;
use super::theme;
use pane::{Canvas, take_bottom, take_top};

const MIN_WIDTH: u16 = 50;
const MIN_HEIGHT: u16 = 10;
/// The table keeps this many rows, even if the panes below it must be dropped.
const MIN_TABLE_ROWS: u16 = 6;
/// The pane of events is dropped if it cannot have this many rows.
const MIN_EVENT_ROWS: u16 = 1;
/// Events keep a fifth of the room, and at least this many rows, before charts get any.
const EVENT_ROWS_BESIDE_CHARTS: usize = 5;

pub fn draw(app: &App, buffer: &mut Buffer) {
    let mut area = buffer.area;
    app.viewport.too_small.set(area.width < MIN_WIDTH || area.height < MIN_HEIGHT);
    if app.viewport.too_small.get() {
        let text =
            format!("Terminal too small: {}x{}, needs {MIN_WIDTH}x{MIN_HEIGHT}. q quits.", area.width, area.height);
        return Paragraph::new(text).wrap(Wrap { trim: true }).render(area, buffer);
    }
    let canvas = &mut Canvas::new(buffer);
    let header = header::lines(app, area.width.into());
    canvas.lines(take_top(&mut area, header.len()), header);
    let footer = footer::lines(app, area.width.into());
    canvas.lines(take_bottom(&mut area, footer.len()), footer);

    match app.view {
        View::Servers => overview(app, canvas, area),
        View::Detail => detail::draw(app, canvas, area),
        View::Logs => logs::draw(app, canvas, area),
        View::Tools => detail::draw_tools(app, canvas, area),
        View::Calls => calls::draw(app, canvas, area),
        View::Call => calls::story(app, canvas, area),
        View::Agents => agents::draw(app, canvas, area),
        View::Incidents => incidents::draw(app, canvas, area),
        View::Timeline => incidents::timeline(app, canvas, area),
        View::Uptime => incidents::uptime(app, canvas, area),
        View::Charts => history_chart::draw(app, canvas, area),
        View::Evictions | View::Events => events::history(app, canvas, area),
        View::Hosts => hosts::draw(app, canvas, area),
        View::Help => help::draw(app, canvas, area),
    }
    if app.hosts.first().is_lost() && !app.hosts.are_named() {
        canvas.buffer.set_style(area, theme::FAINT);
    }
    if let Focus::Dialog(confirmation) = &app.focus {
        dialog::draw(confirmation, app, canvas, area);
    }
}

/// The explanation is given room first, then the table, and then events. Charts get what is left.
fn overview(app: &App, canvas: &mut Canvas, mut area: Rect) {
    let frame = canvas.frame_rows();
    let table_wants = app.server_list.lines.len().max(1) + 1 + frame;
    let table_needs = table_wants.min(usize::from(MIN_TABLE_ROWS) + frame);
    let spare = usize::from(area.height).saturating_sub(table_needs + frame).min(usize::from(area.height) / 2);
    let width = canvas.inner_width(area);
    let subject = app.server_list.current_line();
    let explanation = match subject {
        Some(Line::Server(entry)) => why::lines(app, &app.hosts[entry.host], &entry.row, width, spare),
        Some(Line::LostHost(id)) => hosts::explanation(&app.hosts[*id], width).into_iter().take(spare).collect(),
        _ => Vec::new(),
    };
    let explanation_rows = if explanation.is_empty() { 0 } else { explanation.len() + frame };

    let events_need = usize::from(MIN_EVENT_ROWS) + frame;
    let left = usize::from(area.height) - explanation_rows;
    let events_keep = if canvas.is_large() { left / 4 } else { 0 };
    let below = left.saturating_sub(table_wants).max(events_keep);
    // The past has charts of one server only.
    let has_subject = app.hosts.past.is_none() || app.server_list.current().is_some();
    let chart_rows = if has_subject { rows_for_charts(canvas, area, left.saturating_sub(table_wants)) } else { 0 };
    app.viewport.has_charts.set(chart_rows > 0);
    if below - chart_rows >= events_need {
        events::recent(app, canvas, take_bottom(&mut area, below - chart_rows));
    }
    if chart_rows > 0 {
        dashboard::draw(app, canvas, take_bottom(&mut area, chart_rows));
    }
    let pane = take_bottom(&mut area, explanation_rows);
    match subject {
        _ if explanation.is_empty() => {}
        Some(Line::Server(entry)) => why::draw(app, &app.hosts[entry.host], &entry.row, explanation, canvas, pane),
        Some(Line::LostHost(id)) => hosts::draw_explanation(&app.hosts[*id], explanation, canvas, pane),
        _ => {}
    }
    servers::draw(app, canvas, area);
}

/// `spare` is the number of rows that neither the table nor the explanation needs.
fn rows_for_charts(canvas: &Canvas, area: Rect, spare: usize) -> usize {
    let for_events = (EVENT_ROWS_BESIDE_CHARTS + canvas.frame_rows()).max(usize::from(area.height) / 5);
    match spare.saturating_sub(for_events) {
        rows if rows >= dashboard::MIN_ROWS && canvas.is_large() => rows,
        _ => 0,
    }
}
