//! Draws the result of the last action, and the keys that work in this view.

use ratatui::text::Line;

use super::pane::{StyledLine, StyledSpan, cut_start, span, wrap_beside};
use crate::console::app::{App, Focus, NoticeKind, View};
use crate::console::dialog::{Verb, first_few};
use crate::console::keys::{self, Action};
use crate::console::theme::{ACCENT, BAD, BOLD, FAINT, GOOD, KEY, PLAIN, WARN, badge};

const NOTICE_LINES: usize = 3;
/// In the past these stand in place of the actions. Each is a key, its word and its rank.
const REWIND_HINTS: [(&str, &str, u8); 3] = [("[ ]", "step", 0), ("{ }", "incident", 1), ("t", "time", 1)];

pub fn lines(app: &App, width: usize) -> Vec<StyledLine> {
    // A named host that is lost has a line in the table to say why.
    let lost = if app.hosts.are_named() { &None } else { &app.hosts.first().snapshot.attachment.lost };
    let notice = match (&app.notice, lost) {
        (Some(notice), _) => Some(match notice.kind {
            NoticeKind::Working => (" … ", ACCENT, notice.text.clone()),
            NoticeKind::Done => (" ok ", GOOD, notice.text.clone()),
            NoticeKind::Note => (" note ", ACCENT, notice.text.clone()),
            NoticeKind::Failed => (" failed ", BAD, notice.text.clone()),
        }),
        (None, Some(why)) => Some((" retrying ", BAD, why.to_string())),
        (None, None) => missing_records(app).map(|text| (" no record ", WARN, text)),
    };
    let lay_out = |(label, style, text): (_, _, String)| {
        wrap_beside(vec![span(label, badge(style)), " ".into()], &text, PLAIN, width, NOTICE_LINES)
    };
    let mut lines = notice.map(lay_out).unwrap_or_default();
    lines.push(match &app.focus {
        Focus::View => hints(app, width),
        Focus::Filter if app.view == View::Calls => {
            prompt("/", &app.filter().0, "words, agent:A, server:S, tool:T", ["keep", "clear"], width)
        }
        Focus::Filter => prompt("/", &app.filter().0, "", ["keep", "clear"], width),
        Focus::Time(typed) => prompt("Go to ", typed, "90m, 14:02 or 2026-03-01 14:02", ["go", "cancel"], width),
        Focus::Dialog(_) => Line::default(),
    });
    lines
}

pub fn hint(key: &str, word: &str) -> [StyledSpan; 2] {
    [span(format!(" {key}"), KEY), span(format!(" {word} "), FAINT)]
}

fn missing_records(app: &App) -> Option<String> {
    let why = app.hosts.iter().find_map(|host| host.no_record.as_ref())?;
    if !app.hosts.are_named() {
        return Some(why.clone());
    }
    let having = |same: bool| {
        let hosts = app.hosts.iter().filter(|host| host.no_record.as_ref().is_some_and(|it| (it == why) == same));
        first_few(&app.hosts.names(hosts.map(|host| host.id)))
    };
    let others = Some(having(false)).filter(|names| !names.is_empty());
    Some(format!("{}: {why}{}", having(true), others.map(|names| format!(". Nor of {names}")).unwrap_or_default()))
}

/// `words` say what Enter and Escape do.
fn prompt(label: &str, typed: &str, placeholder: &str, words: [&str; 2], width: usize) -> StyledLine {
    let text = span(cut_start(typed, width - 30 - label.len()), BOLD);
    let placeholder = span(if typed.is_empty() { placeholder } else { "" }, FAINT);
    let field = [span(format!(" {label}"), KEY), text, span(" ", badge(ACCENT)), placeholder, "  ".into()];
    field.into_iter().chain(hint("enter", words[0])).chain(hint("esc", words[1])).collect()
}

fn hints(app: &App, width: usize) -> StyledLine {
    let is_past = app.hosts.past.is_some();
    let has_way_back = app.view != View::Servers || !app.trail.is_empty() || app.back_returns_to_live();
    let useful = |action: Action| match action {
        Action::Back => has_way_back || !app.filter().0.is_empty() || !app.server_list.marks.is_empty(),
        Action::Travel(_) | Action::Mark | Action::MarkAcrossHosts if is_past => false,
        action if action.changes_things() => {
            !is_past && app.hosts.live().any(|host| !host.snapshot.attachment.read_only)
        }
        action => app.offers(action),
    };
    let offered = keys::bindings(app.view).filter(|binding| useful(binding.action));
    let mut hints: Vec<_> = offered
        .filter_map(|binding| {
            let (word, rank) = binding.hint?;
            let word = if binding.action == Action::Back && app.back_returns_to_live() { "live" } else { word };
            Some((rank, hint(&keys::name(binding.keys.first()?), word)))
        })
        .collect();
    if app.server_list.current().is_some_and(|entry| entry.row.rollback_offer.is_some()) {
        let rollback = keys::bindings(app.view).find(|binding| binding.action == Action::Confirm(Verb::Rollback));
        let key = rollback.filter(|binding| useful(binding.action)).and_then(|binding| binding.keys.first());
        hints.splice(..0, key.map(|key| (0, hint(&keys::name(key), "roll back"))));
    }
    if is_past {
        hints.splice(..0, REWIND_HINTS.map(|(key, word, rank)| (rank, hint(key, word))));
    }
    while hints.iter().flat_map(|(_, hint)| hint).map(StyledSpan::width).sum::<usize>() > width {
        let least = hints.iter().enumerate().max_by_key(|(_, (rank, _))| *rank).map_or(0, |(index, _)| index);
        hints.remove(least);
    }
    hints.into_iter().flat_map(|(_, hint)| hint).collect()
}
