//! Holds the news of one alert, and words it for people.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::{Value, json};

use super::trouble::{self, Meaning};
use crate::model::units::count;
use crate::model::{KeptErrorText, Text};
use crate::snapshot::{Event, EventKind, Row, SharedCause};

/// An alert carries at most this many events, and only counts the rest.
const MAX_EVENTS: usize = 100;
/// An alert's text has at most this many lines of news, so that it fits in a chat message.
const MAX_LINES: usize = 10;
const MAX_QUOTED_CHARS: usize = 300;
/// Discord refuses a message of more than 2,000 characters, and Slack splits one of more than 4,000.
const MAX_DISCORD_BYTES: usize = 2000;
const MAX_TEXT_BYTES: usize = 3900;
const ROOM_FOR_LAST_LINE: usize = 50;

#[derive(Default)]
pub struct Alert {
    /// The items of each server are together, oldest first.
    pub items: Vec<Item>,
    /// These are the troubles that the items end.
    pub ended: Vec<Arc<Event>>,
}

pub struct Item {
    pub event: Arc<Event>,
    /// It was sent before, and is sent again because it outlasts a trouble that has ended.
    pub is_reminder: bool,
    /// This many earlier events of the same server were not sent.
    pub withheld_before: u64,
}

/// Says how an alert's text will be displayed.
#[derive(Clone, Copy, PartialEq)]
pub enum Markup {
    None,
    /// In a chat, a server's words could page a channel or pose as a link.
    Slack,
    Discord,
}

/// What is known of a trouble's cause, from its event or else from its server's row.
#[derive(Default)]
pub struct Background {
    pub error: Option<KeptErrorText>,
    pub diagnosis: Option<Text>,
    pub shared_cause: Option<SharedCause>,
}

impl Background {
    pub fn of(event: &Event, rows: &[Arc<Row>]) -> Self {
        let is_trouble = matches!(Meaning::of(event), Some(Meaning::Major | Meaning::Minor));
        let row = if is_trouble { trouble::rows_of(event, rows).next() } else { None };
        let behind_breaker = match event.kind {
            EventKind::BreakerOpened => row.and_then(|row| row.error_text.as_ref()?.kept()),
            _ => None,
        };
        let diagnosis = event.diagnosis.as_ref().or_else(|| Some(&row?.diagnosis.as_ref()?.1));
        Self {
            error: event.error.clone().or(behind_breaker),
            diagnosis: diagnosis.map(|diagnosis| diagnosis.message.clone()),
            shared_cause: row.and_then(|row| row.shared_cause.clone()),
        }
    }
}

impl Alert {
    pub fn to_json(&self, host: &str, rows: &[Arc<Row>], markup: Markup) -> Value {
        let events: Vec<_> = self.fitting(MAX_EVENTS).map(|item| &item.event).collect();
        json!({"text": self.text(host, rows, markup), "events": events})
    }

    pub fn text(&self, host: &str, rows: &[Arc<Row>], markup: Markup) -> String {
        let max_bytes = if markup == Markup::Discord { MAX_DISCORD_BYTES } else { MAX_TEXT_BYTES };
        let mut text = String::new();
        for lines in (1..=MAX_LINES).rev() {
            text = self.text_of(lines, host, rows, markup);
            if text.len() <= max_bytes {
                return text;
            }
        }
        // Even one line is too long. No quotation may be left open by the cut.
        let cut = text.floor_char_boundary(max_bytes - ROOM_FOR_LAST_LINE);
        text.truncate(cut);
        if markup != Markup::None && text.matches('`').count() % 2 == 1 {
            text.truncate(text.rfind('`').unwrap_or(0));
        }
        text + "\nand more; see mcpwarden events"
    }

    fn text_of(&self, max_lines: usize, host: &str, rows: &[Arc<Row>], markup: Markup) -> String {
        let mut lines = vec![format!("mcpwarden on {}:", markup.quote(host))];
        let listed: Vec<_> = self.fitting(max_lines).map(|item| (item, Background::of(&item.event, rows))).collect();
        lines.extend(listed.iter().map(|(item, background)| item.line(background, markup)));
        let mut causes_told = BTreeSet::new();
        for (item, background) in &listed {
            let Some(shared) = &background.shared_cause else { continue };
            let clause = shared.describe();
            if causes_told.insert(shared.id) && !lines.iter().any(|line| line.contains(&clause)) {
                lines.push(format!("Besides {}, {}", markup.quote(&subject(&item.event)), markup.quote(&clause)));
            }
        }
        if self.items.len() > listed.len() {
            lines.push(format!("and {} more; see mcpwarden events", self.items.len() - listed.len()));
        }
        lines.join("\n")
    }

    /// Picks at most `max` items. Each server's last comes before any other, so that no cut changes the last word.
    fn fitting(&self, max: usize) -> impl Iterator<Item = &Item> {
        let servers = self.items.chunk_by(|one, next| one.event.server == next.event.server);
        let mut room_for_earlier = max.saturating_sub(servers.clone().count());
        let latest_of = move |items: &'_ [Item]| {
            let earlier = room_for_earlier.min(items.len() - 1);
            room_for_earlier -= earlier;
            items.len() - 1 - earlier
        };
        let firsts = servers.clone().map(latest_of);
        servers.zip(firsts).flat_map(|(items, first)| &items[first..]).take(max)
    }
}

pub fn subject(event: &Event) -> String {
    event.subject().map_or_else(|| "supervisor".into(), |key| key.to_string())
}

impl Item {
    pub fn new(event: Arc<Event>) -> Self {
        Self { event, is_reminder: false, withheld_before: 0 }
    }

    pub fn meaning(&self) -> Option<Meaning> {
        Meaning::of(&self.event)
    }

    pub fn is_trouble(&self) -> bool {
        matches!(self.meaning(), Some(Meaning::Major | Meaning::Minor))
    }

    fn line(&self, background: &Background, markup: Markup) -> String {
        let Event { kind, message, .. } = &*self.event;
        let still = if self.is_reminder { " (not over)" } else { "" };
        let (subject, kind) = (markup.quote(&subject(&self.event)), kind.as_str().replace('_', " "));
        let mut line = format!("{subject} {kind}{still}: {}", markup.quote(&message.in_full()));
        if let Some(error) = &background.error {
            line += &format!("; it said: {}", markup.quote(error.words()));
        }
        if let Some(diagnosis) = &background.diagnosis {
            line += &format!("; diagnosis: {}", markup.quote(diagnosis));
        }
        if self.withheld_before > 0 {
            line += &format!(" (after {} not sent)", count(self.withheld_before, "earlier event"));
        }
        line
    }
}

impl Markup {
    fn quote(self, words: &str) -> String {
        let words: String = words.chars().take(MAX_QUOTED_CHARS).collect();
        match self {
            Self::None => words,
            // A code span disables most markup, but Slack reads its own `<...>` even there, so that is escaped.
            Self::Slack => Self::code(&words.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")),
            Self::Discord => Self::code(&words),
        }
    }

    fn code(words: &str) -> String {
        format!("`{}`", words.replace('`', "'"))
    }
}
