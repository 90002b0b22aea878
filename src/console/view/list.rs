//! Draws a table that scrolls, of items that may come from several hosts.

use ratatui::layout::Rect;

use super::hosts::HostColumn;
use super::pane::{Canvas, highlighted, window};
use super::table::{Column, Table};
use crate::console::app::App;
use crate::console::hosts::On;
use crate::console::theme::ACCENT;

/// A list in which nothing is selected stays at its top.
pub fn draw<T>(
    app: &App,
    canvas: &mut Canvas,
    area: Rect,
    columns: &[Column<T>],
    items: &[&On<T>],
    selected: Option<usize>,
) {
    let hosts = HostColumn::with_age(&app.hosts, area.width.into());
    let table = Table::fit(columns, usize::from(area.width).saturating_sub(hosts.width));
    let rows = usize::from(area.height).saturating_sub(1);
    let first = selected.map_or(0, |selected| window(app, selected, items.len(), rows).start);
    let line = |(index, item): (usize, &&On<T>)| {
        let host = &app.hosts[item.host];
        let line = [hosts.cell(host)].into_iter().chain(table.row(&item.item, host)).collect();
        if Some(index) == selected { highlighted(line, ACCENT) } else { line }
    };
    let heading = [hosts.heading()].into_iter().chain(table.heading()).collect();
    canvas.lines(area, [heading].into_iter().chain(items.iter().enumerate().skip(first).map(line)));
}

/// Adds a count to a title, unless the history has not answered, since zero would then be a guess.
pub fn counted(app: &App, name: &str, count: impl std::fmt::Display) -> String {
    if app.view_data.records.status() == Some(&Ok(())) { format!("{name} {count}") } else { name.into() }
}

/// Says why nothing from the history is shown. `nothing` is the reason if it answered and no filter is set.
pub fn why_no_records(app: &App, nothing: &str) -> String {
    match app.view_data.records.status() {
        Some(Err(error)) => format!("The history cannot be read: {error}"),
        None if app.hosts.live().all(|host| !app.view_data.concerns(host.id)) => {
            "This cannot be fetched until the link is back.".into()
        }
        None => "Reading the history…".into(),
        Some(Ok(())) if !app.view_data.filter.0.is_empty() => "Nothing matches the filter. Esc clears it.".into(),
        Some(Ok(())) => nothing.into(),
    }
}
