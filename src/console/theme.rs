//! Defines the styles, and adapts them to a terminal with no colour or no Unicode.
//!
//! Only the terminal's own background and its ANSI colours are used, so that light and dark themes both work.

use ratatui::buffer::Buffer;
use ratatui::style::{Color, Modifier, Style};

use crate::snapshot::Health;

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = PLAIN.add_modifier(Modifier::BOLD);
pub const FAINT: Style = PLAIN.add_modifier(Modifier::DIM);
pub const ACCENT: Style = PLAIN.fg(Color::Cyan);
pub const KEY: Style = BOLD.fg(Color::Cyan);
pub const GOOD: Style = PLAIN.fg(Color::Green);
pub const WARN: Style = PLAIN.fg(Color::Yellow);
pub const BAD: Style = PLAIN.fg(Color::Red);
/// This marks evictions, and whatever an operator did on purpose.
pub const DELIBERATE: Style = PLAIN.fg(Color::Magenta);

pub fn of(health: Health) -> Style {
    match health {
        Health::Healthy => GOOD,
        Health::AtRisk => WARN,
        Health::Blocked => BAD,
    }
}

pub fn mark(health: Health) -> &'static str {
    match health {
        Health::Healthy => " ",
        Health::AtRisk => "~",
        Health::Blocked => "!",
    }
}

/// Turns a style's colour into a solid background.
pub fn badge(style: Style) -> Style {
    PLAIN.fg(Color::Black).bg(style.fg.unwrap_or(Color::Cyan))
}

const ASCII_FALLBACKS: &[(&str, char)] = &[
    ("─━·–—", '-'),
    ("│", '|'),
    ("╭╮╰╯├┤", '+'),
    ("└", '`'),
    ("▁", '_'),
    ("▂░…", '.'),
    ("▃▄", ':'),
    ("▅▆", '='),
    ("▇█■", '#'),
    ("●", '*'),
    ("×", 'x'),
    ("›", '>'),
    ("↑", '^'),
    ("↓", 'v'),
];

#[derive(Clone, Copy, Debug)]
pub struct Theme {
    pub colour: bool,
    pub unicode: bool,
}

impl Theme {
    pub fn detect(ascii: bool) -> Self {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let locale = ["LC_ALL", "LC_CTYPE", "LANG"].into_iter().find_map(variable).unwrap_or_default();
        Self { colour: variable("NO_COLOR").is_none(), unicode: !ascii && locale.to_lowercase().contains("utf") }
    }

    /// Removes what the terminal cannot show. It works on the finished frame, so that no view has to remember to.
    pub fn adapt(self, frame: &mut Buffer) {
        for cell in &mut frame.content {
            // Under NO_COLOR, crossterm's colour commands reset all attributes, so none may be sent.
            if !self.colour {
                cell.modifier.set(Modifier::REVERSED, cell.bg != Color::Reset);
                cell.set_fg(Color::Reset).set_bg(Color::Reset);
            }
            if !self.unicode && !cell.symbol().is_ascii() {
                let fallback = ASCII_FALLBACKS.iter().find(|(symbols, _)| symbols.contains(cell.symbol()));
                cell.set_char(fallback.map_or('?', |(_, ascii)| *ascii));
            }
        }
    }
}
