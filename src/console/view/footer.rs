//! Draws the result of the last action, and the keys that work in this view.

use ratatui::text::Line;

use super::pane::{StyledLine, StyledSpan, cut_start, span, wrap_beside};
use crate::console::app::{App, Focus, NoticeKind, View};
use crate::console::keys::{self, Action};
use crate::console::theme::{ACCENT, BAD, BOLD, FAINT, GOOD, KEY, PLAIN, badge};

const NOTICE_LINES: usize = 3;

pub fn lines(app: &App, width: usize) -> Vec<StyledLine> {
    // A named host that is lost has a line in the table to say why.
    let lost = if app.hosts.are_named() { &None } else { &app.hosts.first().snapshot.attachment.lost };
    let notice = match (&app.notice, lost) {
        (Some(notice), _) => Some(match notice.kind {
            NoticeKind::Working => (" … ", ACCENT, notice.text.clone()),
            NoticeKind::Done => (" ok ", GOOD, notice.text.clone()),
            NoticeKind::Failed => (" failed ", BAD, notice.text.clone()),
        }),
        (None, Some(why)) => Some((" retrying ", BAD, why.to_string())),
        (None, None) => None,
    };
    let lay_out = |(label, style, text): (_, _, String)| {
        wrap_beside(vec![span(label, badge(style)), " ".into()], &text, PLAIN, width, NOTICE_LINES)
    };
    let mut lines = notice.map(lay_out).unwrap_or_default();
    lines.push(match app.focus {
        Focus::View => hints(app, width),
        Focus::Filter => prompt(&app.filter().0, width),
        Focus::Dialog(_) => Line::default(),
    });
    lines
}

pub fn hint(key: &str, word: &str) -> [StyledSpan; 2] {
    [span(format!(" {key}"), KEY), span(format!(" {word} "), FAINT)]
}

fn prompt(filter: &str, width: usize) -> StyledLine {
    let typed = [span(" /", KEY), span(cut_start(filter, width - 30), BOLD), span(" ", badge(ACCENT)), "  ".into()];
    typed.into_iter().chain(hint("enter", "keep")).chain(hint("esc", "clear")).collect()
}

fn hints(app: &App, width: usize) -> StyledLine {
    let useful = |action: Action| match action {
        Action::Back => app.view != View::Servers || !app.filter().0.is_empty() || !app.server_list.marks.is_empty(),
        action if action.changes_things() => app.hosts.live().any(|host| !host.snapshot.attachment.read_only),
        action => app.offers(action),
    };
    let offered = keys::bindings(app.view).filter(|binding| useful(binding.action));
    let mut hints: Vec<_> = offered
        .filter_map(|binding| {
            let (word, rank) = binding.hint?;
            Some((rank, hint(&keys::name(binding.keys.first()?), word)))
        })
        .collect();
    while hints.iter().flat_map(|(_, hint)| hint).map(StyledSpan::width).sum::<usize>() > width {
        let least = hints.iter().enumerate().max_by_key(|(_, (rank, _))| *rank).map_or(0, |(index, _)| index);
        hints.remove(least);
    }
    hints.into_iter().flat_map(|(_, hint)| hint).collect()
}
