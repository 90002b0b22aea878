//! Draws one server's live log, and highlights the words that are searched for.

use aho_corasick::{AhoCorasick, MatchKind};
use ratatui::layout::Rect;

use super::figures;
use super::pane::{Canvas, StyledLine, following, highlighted, list_title, span, tail, why_empty, wrap_beside};
use crate::console::app::App;
use crate::console::theme::{ACCENT, FAINT, PLAIN, WARN, badge};
use crate::model::time::shown;
use crate::model::units::count;

pub fn draw(app: &App, canvas: &mut Canvas, area: Rect) {
    let log = app.view_data.listed_logs();
    let target = &app.view_data.target;
    let title = list_title(app, format!("Log of {}", figures::name_on_host(target, &app.hosts[target.host])));
    let extent = if app.hosts.past.is_some() { span("only its last lines are recorded", WARN) } else { following(app) };
    let inner = canvas.pane(area, FAINT, title, vec![extent, span(count(log.len(), "line"), FAINT)]);
    let (width, rows) = (usize::from(inner.width), usize::from(inner.height));
    app.viewport.page.set(rows);
    if log.is_empty() {
        return canvas.empty(inner, &why_empty(app, "It has written nothing to stderr."));
    }
    let mut finder = AhoCorasick::builder();
    let matcher = app.filter().matcher();
    let words = matcher.wanted_words();
    let finder = finder.ascii_case_insensitive(true).match_kind(MatchKind::LeftmostLongest).build(words).ok();
    let selected = app.view_data.selected(&app.hosts);
    let item = |index: usize| {
        let Some(line) = log.get(index) else { return Vec::new() };
        let time = span(shown(app.hosts[target.host].our_time(line.at)).format("%H:%M:%S  ").to_string(), FAINT);
        let decorate = |line| match &finder {
            _ if index == selected && app.view_data.cursor.is_some() => highlighted(line, ACCENT),
            Some(finder) => highlight_matches(line, finder),
            None => line,
        };
        wrap_beside(vec![time], &line.text, PLAIN, width, rows).into_iter().map(decorate).collect()
    };
    canvas.lines(inner, tail(log.len(), selected, rows, item));
}

fn highlight_matches(mut line: StyledLine, finder: &AhoCorasick) -> StyledLine {
    let text = line.spans.pop().unwrap_or_default().content;
    let piece = |from, to, style| span(text.get(from..to).unwrap_or_default(), style);
    let mut done = 0;
    for found in finder.find_iter(text.as_ref()) {
        line.extend([piece(done, found.start(), PLAIN), piece(found.start(), found.end(), badge(WARN))]);
        done = found.end();
    }
    line.push_span(piece(done, text.len(), PLAIN));
    line
}
