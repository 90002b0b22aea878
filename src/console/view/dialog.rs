//! Draws a confirmation over the view that it was opened from.

use ratatui::layout::{Constraint, Margin, Rect};
use ratatui::text::Line;
use ratatui::widgets::{Block, BorderType, Clear, Widget};

use super::footer::hint;
use super::pane::{Canvas, StyledLine, cut_start, pad, span, take_bottom, wrap_beside};
use crate::console::app::App;
use crate::console::dialog::{Dialog, Form};
use crate::console::theme::{ACCENT, BAD, BOLD, FAINT, KEY, PLAIN, WARN, badge};

const MAX_WIDTH: u16 = 72;
const LABEL_WIDTH: usize = 8;

pub fn draw(dialog: &Dialog, app: &App, canvas: &mut Canvas, area: Rect) {
    let outer_width = area.width.min(MAX_WIDTH);
    let width = usize::from(outer_width) - 6;
    let colour = if dialog.force { BAD } else { WARN };
    let mut lines = wrap_beside(Vec::new(), &format!("{}?", dialog.title(&app.hosts)), colour.patch(BOLD), width, 3);
    lines.push(Line::default());
    // A list of many hosts may take a third of the screen.
    let most = usize::from(area.height / 3).max(3);
    lines.extend(
        dialog.consequences(&app.hosts).iter().flat_map(|text| wrap_beside(Vec::new(), text, PLAIN, width, most)),
    );
    let mut controls = dialog.form.as_ref().map(|form| fields(dialog, form, width)).unwrap_or_default();
    controls.push(choices(dialog));
    let room = usize::from(canvas.buffer.area.height).saturating_sub(controls.len() + 3).max(2);
    if lines.len() > room {
        let hidden = lines.drain(room - 1..).count();
        lines.push(span(format!("… and {hidden} more lines, which a taller terminal shows"), WARN).into());
    }
    lines.push(Line::default());

    canvas.buffer.set_style(area, FAINT);
    let height = (lines.len() + controls.len() + 2) as u16;
    let frame = canvas.buffer.area.centered(Constraint::Length(outer_width), Constraint::Length(height));
    Clear.render(frame, canvas.buffer);
    Block::bordered().border_type(BorderType::Rounded).border_style(colour).render(frame, canvas.buffer);
    let mut inner = frame.inner(Margin::new(3, 1));
    canvas.lines(take_bottom(&mut inner, controls.len()), controls);
    canvas.lines(inner, lines);
}

fn fields(dialog: &Dialog, form: &Form, width: usize) -> Vec<StyledLine> {
    let field = |(index, ((label, placeholder), value)): (usize, (&(&str, &str), &String))| {
        let focused = index == form.focus;
        let label = span(pad(label, LABEL_WIDTH), if focused { KEY } else { FAINT });
        let mut line = Line::from(vec![label, span(cut_start(value, width - LABEL_WIDTH - 1), BOLD)]);
        line.extend(focused.then(|| span(" ", badge(ACCENT))));
        line.extend(value.is_empty().then(|| span(*placeholder, FAINT)));
        line
    };
    let error = span(form.error.clone().unwrap_or_default(), BAD);
    dialog.fields().iter().zip(&form.values).enumerate().map(field).chain([error.into()]).collect()
}

fn choices(dialog: &Dialog) -> StyledLine {
    let verb = dialog.verb.word().to_lowercase();
    let extra = match (dialog.verb.can_force(), dialog.force) {
        (true, false) => Some("force"),
        (true, true) => Some("do not force"),
        _ => dialog.fields().first().map(|_| "add reason, expiry"),
    };
    let (yes, extra, no) = match dialog.form {
        Some(_) => ("enter", Some("next field"), hint("esc", "go back")),
        None => ("y", extra, hint("any other key", "go back")),
    };
    let yes = [span(format!(" {yes} "), badge(ACCENT).patch(BOLD)), span(format!(" {verb}  "), BOLD)];
    yes.into_iter().chain(extra.into_iter().flat_map(|word| hint("tab", word))).chain(no).collect()
}
