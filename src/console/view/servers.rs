//! Draws the table of servers.

use std::collections::BTreeSet;

use ratatui::layout::Rect;
use ratatui::style::Style;
use unicode_width::UnicodeWidthStr;

use super::figures;
use super::hosts::{self, HostColumn};
use super::pane::{Canvas, StyledLine, StyledSpan, cut, highlighted, list_title, pad, span, window};
use super::server_columns::COLUMNS;
use super::table::Table;
use crate::console::app::App;
use crate::console::entry::{Entry, Line, Nesting};
use crate::console::hosts::Host;
use crate::console::problems::ProblemKey;
use crate::console::theme::{self, ACCENT, BAD, BOLD, DELIBERATE, FAINT, GOOD, KEY, PLAIN};
use crate::model::units::count;
use crate::snapshot::{Condition, Health, Row, State};

const GUTTER: usize = 4;

/// The widths of one frame's columns.
struct Layout {
    name_width: usize,
    hosts: HostColumn,
    table: Table<'static, Entry>,
    width: usize,
}

pub fn draw(app: &App, canvas: &mut Canvas, area: Rect) {
    let server_list = &app.server_list;
    let rows = usize::from(canvas.inner(area).height).saturating_sub(1);
    let shown = window(app, server_list.selected, server_list.lines.len(), rows);
    let inner = canvas.pane(area, FAINT, title(app), facts(app, &shown));
    if server_list.lines.is_empty() {
        return canvas.empty(inner, why_empty(app));
    }
    let layout = Layout::fit(app, inner.width.into());
    let heading = [span(pad("    NAME", GUTTER + layout.name_width), FAINT), layout.hosts.heading()];
    let heading = heading.into_iter().chain(layout.table.heading()).collect();
    let line = |(index, line): (usize, &Line)| {
        let (spans, colour) = match line {
            Line::LostHost(id) => layout.lost_host(&app.hosts[*id]),
            Line::Server(entry) => (layout.server(app, entry), colour(&entry.row)),
            Line::Idle(servers) => (idle(app, *servers), ACCENT),
        };
        let is_selected = index == server_list.selected;
        let line: StyledLine = [span(if is_selected { "›" } else { " " }, KEY)].into_iter().chain(spans).collect();
        if is_selected { highlighted(line, colour) } else { line }
    };
    let lines = server_list.lines.iter().enumerate().skip(shown.start).take(rows).map(line);
    canvas.lines(inner, std::iter::once(heading).chain(lines));
}

impl Layout {
    fn fit(app: &App, width: usize) -> Self {
        let longest = app.server_list.entries().map(name_width).max().unwrap_or(0);
        let name_width = longest.clamp(8, (width / 4).saturating_sub(1).max(8)) + 2;
        let hosts = HostColumn::with_age(&app.hosts, width);
        let table = Table::fit(COLUMNS, width.saturating_sub(GUTTER + name_width + hosts.width));
        Self { name_width, hosts, table, width }
    }

    fn server(&self, app: &App, entry: &Entry) -> Vec<StyledSpan> {
        let host = &app.hosts[entry.host];
        let faded = |span: StyledSpan| if entry.is_stale { span.style(FAINT) } else { span };
        let lead = lead(app, entry, self.name_width).map(faded);
        lead.into_iter()
            .chain([self.hosts.cell(host)])
            .chain(self.table.row(entry, host).into_iter().map(faded))
            .collect()
    }

    fn lost_host(&self, host: &Host) -> (Vec<StyledSpan>, Style) {
        let (mark, colour) = if host.has_failed() { (theme::mark(Health::Blocked), BAD) } else { (" ", ACCENT) };
        let mut spans = vec![
            span(pad(&format!(" {mark} (host)"), GUTTER - 1 + self.name_width), colour.patch(BOLD)),
            span(pad(&format!("{}  ", host.label()), self.hosts.width.max(host.label().len() + 2)), colour),
            hosts::link(host),
        ];
        let room = self.width.saturating_sub(spans.iter().map(StyledSpan::width).sum::<usize>() + 1);
        if let Some(why) = &host.snapshot.attachment.lost
            && host.has_failed()
        {
            spans.push(span(cut(&format!(": {why}"), room), colour));
        }
        (spans, colour)
    }
}

fn idle(app: &App, servers: usize) -> Vec<StyledSpan> {
    let (sign, verb) = if app.server_list.shows_idle { ('-', "folds") } else { ('+', "lists") };
    vec![span(format!(" {sign} {}", count(servers, "idle server")), PLAIN), span(format!("  z {verb} them"), FAINT)]
}

fn why_empty(app: &App) -> &'static str {
    match app.hosts.iter().all(|host| host.snapshot.servers.is_empty()) {
        true if app.hosts.live().any(|host| host.is_awaited) => "Reading the history…",
        true if app.hosts.past.is_some() => "No server is on record for this time.",
        true if app.hosts.are_all_lost() => "The supervisor has not been reached yet.",
        true => {
            "No server is configured. Add one to the config, or run `mcpwarden import`, and then `mcpwarden reload`."
        }
        false => "No server matches the filter. Esc clears it.",
    }
}

/// Returns the colour of a row's selection bar, and of its explanation.
pub fn colour(row: &Row) -> Style {
    match row.health() {
        Health::Healthy => ACCENT,
        _ if row.condition() == Condition::Held => DELIBERATE,
        health => theme::of(health),
    }
}

fn title(app: &App) -> Vec<StyledSpan> {
    let servers_of =
        |host: &Host| host.snapshot.servers.chunk_by(|one, other| one.key.server == other.key.server).count();
    let servers: usize = app.hosts.iter().map(servers_of).sum();
    let mut title = list_title(app, format!("Servers {servers}"));
    let lost = app.hosts.iter().filter(|host| host.name.is_some() && host.has_failed()).count();
    title.extend((lost > 0).then(|| span(format!("! {} lost", count(lost, "host")), BAD)));
    for health in [Health::Blocked, Health::AtRisk] {
        let number = app.server_list.problems.count(health);
        title.extend(
            (number > 0).then(|| span(format!("{} {number} {health}", theme::mark(health)), theme::of(health))),
        );
    }
    let is_unknown = |host: &Host| host.is_connecting() || host.is_awaited || host.no_record.is_some();
    if servers > 0 && !app.has_problems() && !app.hosts.iter().any(is_unknown) {
        title.push(span("all well", GOOD));
    }
    title.extend(
        (!app.server_list.marks.is_empty()).then(|| span(format!("{} marked", app.server_list.marks.len()), KEY)),
    );
    title
}

fn facts(app: &App, shown: &std::ops::Range<usize>) -> Vec<StyledSpan> {
    let (above, rest) = app.server_list.lines.split_at_checked(shown.start).unwrap_or_default();
    let below = rest.get(shown.len()..).unwrap_or_default();
    let sides = [("↑", above), ("↓", below)].into_iter().filter(|(_, hidden)| !hidden.is_empty());
    let mut facts: Vec<_> = sides.map(|(arrow, hidden)| off_screen(arrow, hidden)).collect();
    facts.sort_by_key(|fact| fact.style == FAINT);
    let inverted = if app.server_list.inverted { ", inverted" } else { "" };
    facts.push(span(format!("sort: {}{inverted}", app.server_list.order().name), FAINT));
    facts.push(span("rates: last 60s", FAINT));
    facts
}

fn off_screen(arrow: &str, hidden: &[Line]) -> StyledSpan {
    let problems = || hidden.iter().filter_map(Line::entry).filter(|entry| entry.is_problem());
    let Some(worst) = problems().min_by_key(|entry| std::cmp::Reverse(entry.row.health())) else {
        return span(format!("{arrow} {} more", hidden.len()), FAINT);
    };
    let distinct: BTreeSet<_> = problems().map(|entry| ProblemKey::of(&entry.row)).collect();
    let others = (distinct.len() > 1).then(|| format!(" +{}", distinct.len() - 1));
    let name = cut(&figures::short_name(&worst.key), 20);
    let health = worst.row.health();
    span(format!("{arrow} {} {name}{}", theme::mark(health), others.unwrap_or_default()), theme::of(health))
}

fn name_width(entry: &Entry) -> usize {
    entry
        .key
        .scope
        .as_ref()
        .map_or(entry.key.server.as_str().len(), |scope| figures::last_path_part(&scope.shown()).width() + 2)
}

/// Draws the start of a row, which is the mark, the health and the name.
fn lead(app: &App, entry: &Entry, width: usize) -> [StyledSpan; 3] {
    let health = entry.row.health();
    let name = match (&entry.nesting, &entry.key.scope) {
        (Nesting::Member { last }, Some(scope)) => {
            format!("{} {}", if *last { "└" } else { "├" }, figures::last_path_part(&scope.shown()))
        }
        _ => entry.key.server.to_string(),
    };
    let style = match (health, entry.row.state) {
        (Health::Healthy, State::Stopped | State::Disabled) => FAINT,
        (Health::Healthy, _) => PLAIN,
        _ => colour(&entry.row).patch(BOLD),
    };
    [
        span(if app.server_list.marks.contains(&entry.target()) { "*" } else { " " }, KEY),
        span(format!("{} ", theme::mark(health)), style),
        span(pad(&name, width - 1) + " ", style),
    ]
}
