//! Draws frames, and fits lines into the room that they are given.

use ratatui::buffer::Buffer;
use ratatui::layout::{Margin, Rect};
use ratatui::style::Style;
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, BorderType, Borders, Widget};
use unicode_truncate::UnicodeTruncateStr;
use unicode_width::UnicodeWidthStr;

use crate::console::app::{App, View};
use crate::console::dialog::first_few;
use crate::console::theme::{self, FAINT};

pub type StyledSpan = Span<'static>;
pub type StyledLine = Line<'static>;

pub fn span(text: impl Into<String>, style: Style) -> StyledSpan {
    Span::styled(text.into(), style)
}

pub struct Canvas<'a> {
    pub buffer: &'a mut Buffer,
}

impl<'a> Canvas<'a> {
    pub fn new(buffer: &'a mut Buffer) -> Self {
        Self { buffer }
    }

    /// Panes are boxes on a large terminal, and have only a rule above them on a small one.
    pub fn is_large(&self) -> bool {
        self.buffer.area.width >= 100 && self.buffer.area.height >= 30
    }

    pub fn frame_rows(&self) -> usize {
        if self.is_large() { 2 } else { 1 }
    }

    pub fn inner_width(&self, area: Rect) -> usize {
        self.inner(area).width.into()
    }

    pub fn inner(&self, area: Rect) -> Rect {
        let height = area.height.saturating_sub(self.frame_rows() as u16);
        Rect { y: area.y + 1, height, ..area.inner(Margin::new(if self.is_large() { 2 } else { 1 }, 0)) }
    }

    /// Draws a frame and returns its inside. Of `facts`, as many as fit stand opposite the title.
    pub fn pane(&mut self, area: Rect, border: Style, title: Vec<StyledSpan>, facts: Vec<StyledSpan>) -> Rect {
        let borders = if self.is_large() { Borders::ALL } else { Borders::TOP };
        Block::new().borders(borders).border_type(BorderType::Rounded).border_style(border).render(area, self.buffer);
        let rule = Rect { height: 1, ..area.inner(Margin::new(if self.is_large() { 2 } else { 1 }, 0)) };
        let title = padded(joined(title, " · ", rule.width.saturating_sub(2).into()));
        let room = usize::from(rule.width).saturating_sub(title.width() + 4);
        let facts = padded(joined(facts.into_iter().skip_while(|fact| fact.width() > room), " · ", room));
        self.overwrite(rule.x, rule.y, &title);
        self.overwrite(rule.right().saturating_sub(facts.width() as u16), rule.y, &facts);
        self.inner(area)
    }

    fn overwrite(&mut self, x: u16, y: u16, line: &StyledLine) {
        self.buffer.set_style(Rect::new(x, y, line.width() as u16, 1), Style::reset());
        self.buffer.set_line(x, y, line, line.width() as u16);
    }

    pub fn lines(&mut self, area: Rect, lines: impl IntoIterator<Item = StyledLine>) {
        for (row, line) in area.intersection(self.buffer.area).rows().zip(lines) {
            self.buffer.set_style(row, line.style);
            self.buffer.set_line(row.x, row.y, &line, row.width);
        }
    }

    /// Says why a pane is empty.
    pub fn empty(&mut self, area: Rect, why: &str) {
        self.lines(area, wrap(why, area.width.into()).map(|line| span(line, FAINT).into()));
    }
}

pub fn take_top(area: &mut Rect, rows: usize) -> Rect {
    let height = rows.min(area.height.into()) as u16;
    let taken = Rect { height, ..*area };
    area.y += height;
    area.height -= height;
    taken
}

pub fn take_bottom(area: &mut Rect, rows: usize) -> Rect {
    let height = rows.min(area.height.into()) as u16;
    area.height -= height;
    Rect { y: area.bottom(), height, ..*area }
}

fn padded(mut line: StyledLine) -> StyledLine {
    if !line.spans.is_empty() {
        line.spans.insert(0, " ".into());
        line.spans.push(" ".into());
    }
    line
}

/// Joins as many whole parts as fit. Only the first is ever cut.
pub fn joined(parts: impl IntoIterator<Item = StyledSpan>, separator: &'static str, width: usize) -> StyledLine {
    let mut line = Line::default();
    for part in parts {
        match line.width() {
            0 => line.push_span(span(cut(&part.content, width), part.style)),
            used if used + separator.width() + part.width() <= width => line.extend([span(separator, FAINT), part]),
            _ => break,
        }
    }
    line
}

pub fn cut(text: &str, width: usize) -> String {
    match width {
        _ if text.width() <= width => text.to_owned(),
        0 => String::new(),
        _ => format!("{}…", text.unicode_truncate(width - 1).0),
    }
}

/// Keeps the end, which is what tells one path from another.
pub fn cut_start(text: &str, width: usize) -> String {
    if text.width() <= width {
        text.to_owned()
    } else {
        format!("…{}", text.unicode_truncate_start(width.saturating_sub(1)).0)
    }
}

/// Cuts or pads the text to exactly `width` columns.
pub fn pad(text: &str, width: usize) -> String {
    let text = cut(text, width);
    let fill = " ".repeat(width.saturating_sub(text.width()));
    text + &fill
}

pub fn wrap(text: &str, width: usize) -> impl Iterator<Item = String> {
    // A name with a hyphen in it stays whole.
    let options = textwrap::Options::new(width.max(2)).word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::wrap(text, options).into_iter().map(String::from)
}

/// Wraps text to the right of `lead`, in at most `max_lines` lines.
pub fn wrap_beside(lead: Vec<StyledSpan>, text: &str, style: Style, width: usize, max_lines: usize) -> Vec<StyledLine> {
    let indent: usize = lead.iter().map(Span::width).sum();
    let room = width.saturating_sub(indent);
    let mut pieces: Vec<_> = if max_lines == 1 { vec![text.to_owned()] } else { wrap(text, room).collect() };
    let rest = pieces.split_off(max_lines.min(pieces.len()).saturating_sub(1));
    pieces.push(cut(&rest.join(" "), room));
    let leads = std::iter::once(lead).chain(std::iter::repeat_with(|| vec![" ".repeat(indent).into()]));
    leads.zip(pieces).map(|(lead, piece)| lead.into_iter().chain([span(piece, style)]).collect()).collect()
}

/// Puts `right` at the end of a line of `width` columns.
pub fn spread(mut left: StyledLine, right: StyledLine, width: usize) -> StyledLine {
    left.push_span(" ".repeat(width.saturating_sub(left.width() + right.width())));
    left.extend(right.spans);
    left
}

pub fn side_by_side(left: Vec<StyledLine>, right: Vec<StyledLine>, offset: usize) -> Vec<StyledLine> {
    let rows = left.len().max(right.len());
    let (mut left, mut right) = (left.into_iter(), right.into_iter());
    let row = |_| {
        let right = right.next().unwrap_or_default();
        let width = offset + right.width();
        spread(left.next().unwrap_or_default(), right, width)
    };
    (0..rows).map(row).collect()
}

/// Turns the whole line into a solid bar.
pub fn highlighted(mut line: StyledLine, colour: Style) -> StyledLine {
    line.spans.iter_mut().for_each(|span| span.style = Style::new());
    line.style(theme::badge(colour))
}

/// Scrolls no more than it must to show `selected`, and returns the range that is shown.
pub fn window(app: &App, selected: usize, length: usize, rows: usize) -> std::ops::Range<usize> {
    let top = app.viewport.top.get().min(selected).max((selected + 1).saturating_sub(rows.max(1)));
    let top = top.min(length.saturating_sub(rows));
    app.viewport.top.set(top);
    app.viewport.page.set(rows);
    top..length.min(top + rows)
}

/// Returns the part of a long page that is scrolled to, and a hint if there is more below.
pub fn scrolled(app: &App, lines: Vec<StyledLine>, rows: usize) -> (Vec<StyledLine>, Option<StyledSpan>) {
    let top = app.viewport.top.get().min(lines.len().saturating_sub(rows));
    app.viewport.top.set(top);
    app.viewport.page.set(rows);
    let more = (top + rows < lines.len()).then(|| span("j for more ↓", theme::ACCENT));
    (lines.into_iter().skip(top).take(rows).collect(), more)
}

/// Fills `rows` with items of any height, ending at `selected` if there are enough before it.
pub fn tail(length: usize, selected: usize, rows: usize, item: impl Fn(usize) -> Vec<StyledLine>) -> Vec<StyledLine> {
    let before = (0..length.min(selected + 1)).rev().flat_map(|index| item(index).into_iter().rev());
    let mut lines: Vec<_> = before.take(rows).collect();
    lines.reverse();
    let room = rows - lines.len();
    lines.extend((selected + 1..length).flat_map(item).take(room));
    lines
}

/// Says why a queried list is empty. `nothing` is the reason to give when the query succeeded and no filter is set.
pub fn why_empty(app: &App, nothing: &str) -> String {
    match app.view_data.status() {
        Some(Err(error)) => error.clone(),
        None if app.hosts.past.is_some() => match app.view {
            View::Events | View::Evictions | View::Logs => "Nothing is on record for this time.".into(),
            _ => "This is not recorded, so it is known only live.".into(),
        },
        None if app.view_data.is_unreachable(&app.hosts) => "This cannot be fetched until the link is back.".into(),
        None => "Asking the supervisor…".into(),
        Some(Ok(())) if !app.filter().0.is_empty() => "Nothing matches the filter. Esc clears it.".into(),
        Some(Ok(())) => nothing.into(),
    }
}

/// Makes a list's title, with its filter if it has one, and the hosts that are missing from it.
pub fn list_title(app: &App, name: String) -> Vec<StyledSpan> {
    let filter = Some(&app.filter().0).filter(|filter| !filter.is_empty());
    let mut title = vec![span(name, theme::BOLD)];
    let subject = &app.view_data.subject;
    let names = [
        subject.agent.as_ref().map(|agent| format!("of {agent}")),
        subject.tool.as_ref().map(|tool| format!("to {tool}")),
        subject.server.as_ref().map(|server| format!("on {server}")),
        subject.host.and_then(|host| app.hosts[host].name.as_ref()).map(|host| format!("at {host}")),
    ];
    let names = names.into_iter().flatten().collect::<Vec<_>>().join(" ");
    title.extend((!names.is_empty()).then(|| span(names, theme::KEY)));
    title.extend(filter.map(|filter| span(format!("/{filter}"), theme::KEY)));
    let missing = app.hosts.names(app.view_data.missing_hosts(&app.hosts));
    if app.hosts.are_named() && app.view != View::Servers && !missing.is_empty() {
        title.push(span(format!("no answer from {}", first_few(&missing)), theme::WARN));
    }
    let without_history = app.hosts.names(app.view_data.records.failed_hosts());
    if app.hosts.are_named() && app.view != View::Servers && !without_history.is_empty() {
        title.push(span(format!("no history from {}", first_few(&without_history)), theme::WARN));
    }
    title
}

pub fn following(app: &App) -> StyledSpan {
    if app.view_data.cursor.is_none() { span("following", FAINT) } else { span("paused, G follows", theme::WARN) }
}
