//! The outcome of the last action, and the keys that work here.

use ratatui::text::Line;

use super::pane::{Text, Words, cut_start, hanging, span};
use crate::console::app::{App, Focus, Tone, View};
use crate::console::keys::{self, Action};
use crate::console::theme::{ACCENT, BAD, BOLD, FAINT, GOOD, KEY, PLAIN, chip};

const NOTICE_LINES: usize = 3;

pub fn lines(app: &App, width: usize) -> Vec<Text> {
    let notice = match (&app.notice, &app.snapshot.attachment.lost) {
        (Some(notice), _) => Some(match notice.tone {
            Tone::Working => (" … ", ACCENT, notice.text.clone()),
            Tone::Done => (" ok ", GOOD, notice.text.clone()),
            Tone::Failed => (" failed ", BAD, notice.text.clone()),
        }),
        (None, Some(why)) => Some((" retrying ", BAD, why.to_string())),
        (None, None) => None,
    };
    let lay_out = |(label, style, text): (_, _, String)| {
        hanging(vec![span(label, chip(style)), " ".into()], &text, PLAIN, width, NOTICE_LINES)
    };
    let mut lines = notice.map(lay_out).unwrap_or_default();
    lines.push(match app.focus {
        Focus::View => hints(app, width),
        Focus::Filter => prompt(&app.filter().0, width),
        Focus::Dialog(_) => Line::default(),
    });
    lines
}

pub fn hint(key: &str, word: &str) -> [Words; 2] {
    [span(format!(" {key}"), KEY), span(format!(" {word} "), FAINT)]
}

fn prompt(filter: &str, width: usize) -> Text {
    let typed = [span(" /", KEY), span(cut_start(filter, width - 30), BOLD), span(" ", chip(ACCENT)), "  ".into()];
    typed.into_iter().chain(hint("enter", "keep")).chain(hint("esc", "clear")).collect()
}

fn hints(app: &App, width: usize) -> Text {
    let useful = |action: Action| match action {
        Action::Back => app.view != View::Servers || !app.filter().0.is_empty() || !app.roster.marks.is_empty(),
        action => !action.changes_things() || !(app.snapshot.attachment.read_only || app.is_lost()),
    };
    let offered = keys::bindings(app.view).filter(|binding| useful(binding.action));
    let mut hints: Vec<_> = offered
        .filter_map(|binding| {
            let (word, rank) = binding.hint?;
            Some((rank, hint(&keys::name(binding.keys.first()?), word)))
        })
        .collect();
    while hints.iter().flat_map(|(_, hint)| hint).map(Words::width).sum::<usize>() > width {
        let least = hints.iter().enumerate().max_by_key(|(_, (rank, _))| *rank).map_or(0, |(index, _)| index);
        hints.remove(least);
    }
    hints.into_iter().flat_map(|(_, hint)| hint).collect()
}
