//! Draws the hosts view, the `HOST` column of the other views, and what is known of a lost host.

use ratatui::layout::Rect;
use unicode_width::UnicodeWidthStr;

use super::figures::{self, age, counter, or_dash};
use super::pane::{
    Canvas, StyledLine, StyledSpan, cut, highlighted, list_title, pad, span, take_bottom, window, wrap_beside,
};
use super::table::Align::{Left, Rest, Right};
use super::table::{Column, Table, column};
use crate::console::app::App;
use crate::console::hosts::{Host, Hosts};
use crate::console::problems::urgency;
use crate::console::theme::{self, ACCENT, BAD, BOLD, FAINT, GOOD, PLAIN, WARN};
use crate::model::units::count;
use crate::snapshot::{Health, elapsed};

const MAX_NAME_WIDTH: usize = 24;
const LABEL_WIDTH: usize = 8;
const MAX_LINES_A_SENTENCE: usize = 3;
/// A supervisor sends something every two seconds, so a silence of this length is worth telling.
pub const STALE_AFTER: std::time::Duration = std::time::Duration::from_secs(5);

const COLUMNS: &[Column<()>] = &[
    column("LINK", 10, Left, 0, |(), host| link(host)),
    column("RELEASE", 8, Left, 2, |(), host| known(host, host.snapshot.supervisor.version.to_string())),
    column("UP", 4, Right, 6, |(), host| known(host, age(host.now - host.snapshot.supervisor.started))),
    column("CLOCK", 5, Right, 7, |(), host| clock(host)),
    column("FLEET", 7, Right, 1, |(), host| {
        known(host, format!("{}/{}", host.snapshot.fleet.running, host.snapshot.fleet.max_servers))
    }),
    column("MEM", 5, Right, 4, |(), host| known(host, figures::size(host.snapshot.fleet.memory_bytes))),
    column("BUSY", 4, Right, 5, |(), host| known(host, host.snapshot.fleet.in_flight.to_string())),
    column("CALLS", 5, Right, 3, |(), host| match host.is_lost() {
        true => or_dash(None),
        false => counter(host.snapshot.servers.iter().map(|row| row.traffic.calls).fold(0, u64::saturating_add), PLAIN),
    }),
    column("PROBLEMS", 20, Rest, 0, |(), host| problems(host)),
];

/// The column that says which host a line is about. It takes no room in a console on one supervisor.
#[derive(Clone, Copy)]
pub struct HostColumn {
    pub width: usize,
    shows_age: bool,
}

impl HostColumn {
    /// The lines of a lost host are marked with their age. `room` is the width of the whole line.
    pub fn with_age(hosts: &Hosts, room: usize) -> Self {
        let age_width = hosts.iter().filter_map(stale_age).map(|age| age.len()).max().unwrap_or(0);
        Self { width: Self::plain(hosts, room).width + age_width, shows_age: true }
    }

    pub fn plain(hosts: &Hosts, room: usize) -> Self {
        let longest = hosts.iter().filter_map(|host| Some(host.name.as_ref()?.width())).max();
        let most = (room / 4).clamp("HOST".len(), MAX_NAME_WIDTH);
        Self { width: longest.map_or(0, |longest| longest.clamp("HOST".len(), most) + 2), shows_age: false }
    }

    pub fn heading(self) -> StyledSpan {
        span(pad("HOST", self.width), FAINT)
    }

    /// A long name keeps its end, which is what tells `agents-prod-eu-1` from `agents-prod-eu-2`.
    pub fn cell(self, host: &Host) -> StyledSpan {
        let Some(name) = &host.name else { return span("", PLAIN) };
        let age = if self.shows_age { stale_age(host) } else { None };
        let style = if age.is_some() { WARN } else { ACCENT };
        let age = age.unwrap_or_default();
        let name = super::pane::cut_start(name, self.width.saturating_sub(age.len() + 2));
        span(pad(&(name + &age), self.width), style)
    }
}

fn stale_age(host: &Host) -> Option<String> {
    let is_stale = host.name.is_some() && host.was_reached() && (host.is_lost() || host.age >= STALE_AFTER);
    is_stale.then(|| format!(" {} ago", age(host.age)))
}

pub fn draw(app: &App, canvas: &mut Canvas, mut area: Rect) {
    let hosts = app.view_data.listed_hosts(&app.hosts);
    let selected = app.view_data.selected(&app.hosts);
    if let Some(host) = hosts.get(selected) {
        let lines = explanation(host, canvas.inner_width(area));
        let rows = (lines.len() + canvas.frame_rows()).min(usize::from(area.height) / 2);
        draw_explanation(host, lines, canvas, take_bottom(&mut area, rows));
    }
    let title = list_title(app, format!("Hosts {}", hosts.len()));
    let inner = canvas.pane(area, FAINT, title, vec![span("enter lists its servers", FAINT)]);
    if hosts.is_empty() {
        return canvas.empty(inner, "No host matches the filter. Esc clears it.");
    }
    let names = HostColumn::plain(&app.hosts, inner.width.into());
    let table = Table::fit(COLUMNS, usize::from(inner.width).saturating_sub(names.width));
    let shown = window(app, selected, hosts.len(), usize::from(inner.height).saturating_sub(1));
    let line = |(index, host): (usize, &&Host)| {
        let line = [names.cell(host)].into_iter().chain(table.row(&(), host)).collect();
        if index == selected { highlighted(line, ACCENT) } else { line }
    };
    let heading = [names.heading()].into_iter().chain(table.heading()).collect();
    canvas.lines(inner, [heading].into_iter().chain(hosts.iter().enumerate().skip(shown.start).map(line)));
}

fn known(host: &Host, figure: String) -> StyledSpan {
    if host.was_reached() { span(figure, if host.is_lost() { FAINT } else { PLAIN }) } else { or_dash(None) }
}

pub fn link(host: &Host) -> StyledSpan {
    match age(host.age) {
        _ if host.is_connecting() => span("connecting", ACCENT),
        age if host.is_lost() && host.was_reached() => span(format!("lost {age}"), BAD.patch(BOLD)),
        _ if host.is_lost() => span("lost", BAD.patch(BOLD)),
        age if host.age >= STALE_AFTER => span(format!("silent {age}"), WARN),
        _ if host.snapshot.attachment.read_only => span("read-only", GOOD),
        _ => span("live", GOOD),
    }
}

/// Shows how far the host's clock is from ours.
fn clock(host: &Host) -> StyledSpan {
    match host.skew.abs().to_std() {
        Ok(skew) if !skew.is_zero() => {
            span(format!("{}{}", if host.skew.num_seconds() < 0 { '-' } else { '+' }, age(skew)), WARN)
        }
        _ => known(host, "ok".into()),
    }
}

/// Names the servers in trouble, worst first.
fn problems(host: &Host) -> StyledSpan {
    if let Some(why) = &host.snapshot.attachment.lost {
        return if host.is_connecting() { or_dash(None) } else { span(format!("! {why}"), BAD) };
    }
    let mut rows: Vec<_> = host.snapshot.servers.iter().filter(|row| row.health() != Health::Healthy).collect();
    rows.sort_by_key(|row| std::cmp::Reverse(urgency(row)));
    let Some(worst) = rows.first().map(|row| row.health()) else { return span("none", FAINT) };
    let names: Vec<_> = rows.iter().map(|row| cut(&figures::short_name(&row.key), 20)).collect();
    span(format!("{} {}: {}", theme::mark(worst), rows.len(), names.join(", ")), theme::of(worst))
}

/// Says how the link to a host stands, and what the host answered to the last action.
pub fn explanation(host: &Host, width: usize) -> Vec<StyledLine> {
    let mut sentences = match &host.snapshot.attachment.lost {
        Some(_) if host.is_connecting() => vec![("LINK", "It has not answered yet.".to_owned())],
        Some(why) => {
            let next = "It is tried again every few seconds. Until it answers, nothing is sent to it.";
            vec![("WHY", why.to_string()), ("IMPACT", impact(host)), ("NEXT", next.into())]
        }
        None => vec![("LINK", identity(host))],
    };
    sentences.extend(host.last_action.as_ref().map(|outcome| match outcome {
        Ok(done) => ("ACTION", done.clone()),
        Err(failure) => ("ACTION", format!("Failed: {failure}")),
    }));
    let style = if host.has_failed() { BAD } else { ACCENT }.patch(BOLD);
    let lines = |(label, text): (&str, String)| {
        wrap_beside(vec![span(pad(label, LABEL_WIDTH), style)], &text, PLAIN, width, MAX_LINES_A_SENTENCE)
    };
    sentences.into_iter().flat_map(lines).collect()
}

fn impact(host: &Host) -> String {
    if !host.was_reached() {
        return "It has never answered this console, so its servers are not listed.".into();
    }
    let rows = count(host.snapshot.servers.len(), "row");
    format!("Whether it serves its agents is unknown. The table keeps its {rows} from {} ago.", elapsed(host.age))
}

fn identity(host: &Host) -> String {
    let supervisor = &host.snapshot.supervisor;
    let side = if host.skew.num_seconds() < 0 { "behind" } else { "ahead of" };
    let skew = host.skew.abs().to_std().ok().filter(|skew| !skew.is_zero());
    let skew =
        skew.map(|skew| format!(" Its clock is {} {side} ours, and its events are moved to match.", elapsed(skew)));
    format!(
        "mcpwarden {} on {}, pid {}, generation {}.{}",
        supervisor.version,
        supervisor.host,
        supervisor.pid,
        supervisor.generation,
        skew.unwrap_or_default()
    )
}

pub fn draw_explanation(host: &Host, lines: Vec<StyledLine>, canvas: &mut Canvas, area: Rect) {
    let (headline, border) = match host.is_lost() {
        true if host.is_connecting() => ("connecting", FAINT),
        true => ("cannot be reached", BAD),
        false => ("connected", FAINT),
    };
    let title = span(format!("{}: {headline}", host.label()), if host.has_failed() { BAD } else { ACCENT }.patch(BOLD));
    let inner = canvas.pane(area, border, vec![title], Vec::new());
    canvas.lines(inner, lines);
}
