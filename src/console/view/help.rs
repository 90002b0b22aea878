//! Draws the help screen, which has the table of keys and a legend for the overview.

use ratatui::layout::Rect;
use ratatui::text::Line;

use super::pane::{Canvas, StyledLine, pad, scrolled, side_by_side, span, wrap_beside};
use crate::console::app::App;
use crate::console::keys::{self, Binding, SECTIONS};
use crate::console::theme::{BOLD, FAINT, KEY, PLAIN};

const KEYS_WIDTH: usize = 8;
const COLUMN_WIDTH: usize = 41;
/// Two keys with short help share a line, so that all the keys fit on a small screen.
const HALF_WIDTH: usize = 19;
const TWO_COLUMNS_FROM: usize = 76;

const LEGEND: &[(&str, &str)] = &[
    ("!  ~", "blocked: its calls are refused; at risk: they may soon be"),
    (
        "BREAKER",
        "closed lets calls through; OPEN refuses them until its countdown ends; HALF-OPEN lets a trial through; HELD is an operator's trip",
    ),
    (
        "PING",
        "since it last answered a probe or a call; NEXT is the time to the next probe, RTT its round trip, and TREND the last ten, with × for a miss",
    ),
    ("BUSY", "calls in flight, and after a + those that wait"),
    ("CALLS", "in the last minute, as are ERR and P95"),
    ("RESTART", "times its process was replaced; RECONN counts links made again to a process that lived"),
    ("-", "no data, which is not zero"),
];

pub fn draw(app: &App, canvas: &mut Canvas, area: Rect) {
    let inner = canvas.inner(area);
    let width = usize::from(inner.width);
    let (left, right) = SECTIONS.split_at(SECTIONS.len() / 2);
    let column = |half: &[(&str, &[Binding])]| {
        let sections: Vec<_> = half.iter().map(|keys| section(app, keys)).collect();
        let spaced = sections.join(&Line::default());
        if spaced.len() <= usize::from(inner.height) { spaced } else { sections.concat() }
    };
    let [left, right] = [left, right].map(column);
    let mut page =
        if width >= TWO_COLUMNS_FROM { side_by_side(left, right, COLUMN_WIDTH) } else { [left, right].concat() };
    page.extend([Line::default(), span("Reading the table", BOLD).into()]);
    let term = |term| vec![span(pad(term, KEYS_WIDTH), KEY)];
    page.extend(LEGEND.iter().flat_map(|(name, meaning)| wrap_beside(term(name), meaning, PLAIN, width.min(100), 5)));

    let (shown, more) = scrolled(app, page, inner.height.into());
    let title = vec![span("Help", BOLD), span("capital keys ask first: y confirms", FAINT)];
    canvas.pane(area, FAINT, title, more.into_iter().collect());
    canvas.lines(inner, shown);
}

fn section(app: &App, (title, bindings): &(&str, &[Binding])) -> Vec<StyledLine> {
    let line = |binding: &Binding| {
        let names: Vec<_> = binding.keys.iter().map(keys::name).collect();
        Line::from(vec![span(pad(&names.join(" "), KEYS_WIDTH), KEY), span(binding.help, PLAIN)])
    };
    let offered = bindings.iter().filter(|binding| !binding.help.is_empty() && app.offers(binding.action));
    let mut lines = vec![Line::from(span(*title, BOLD))];
    let mut has_room = false;
    for entry in offered.map(line) {
        let is_short = entry.width() < HALF_WIDTH;
        match lines.last_mut() {
            Some(last) if has_room && is_short => {
                last.push_span(" ".repeat(HALF_WIDTH - last.width()));
                last.extend(entry.spans);
                has_room = false;
            }
            _ => {
                lines.push(entry);
                has_room = is_short;
            }
        }
    }
    lines
}
