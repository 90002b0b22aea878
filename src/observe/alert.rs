//! Builds the body of an alert.

use std::sync::Arc;

use serde_json::json;

use crate::model::units::count;
use crate::snapshot::Event;

/// An alert carries at most this many events, and only counts the rest.
const MAX_EVENTS: usize = 100;
/// An alert's `text` lists at most this many events, so that it fits in a chat message. Its `events` has the rest.
const MAX_LINES: usize = 10;
const MAX_LINE_CHARS: usize = 300;

#[derive(Default)]
pub struct Alert {
    items: Vec<Item>,
    left_out: usize,
}

pub struct Item {
    pub event: Arc<Event>,
    /// This many earlier events of the same server were not sent.
    pub withheld_before: u64,
}

/// Says how the alert's `text` will be displayed.
#[derive(Clone, Copy)]
pub enum TextFormat {
    Plain,
    /// Slack and similar chats read markup, with which a server's words could page a channel or pose as a link.
    Chat,
}

impl Alert {
    pub fn add(&mut self, item: Item) {
        match self.items.len() {
            ..MAX_EVENTS => self.items.push(item),
            _ => self.left_out += 1,
        }
    }

    pub fn to_json(&self, host: &str, text_format: TextFormat) -> Vec<u8> {
        let mut lines = vec![format!("mcpwarden on {}:", text_format.quote(host))];
        lines.extend(self.items.iter().take(MAX_LINES).map(|item| item.line(text_format)));
        let unlisted = self.items.len().saturating_sub(MAX_LINES) + self.left_out;
        lines.extend((unlisted > 0).then(|| format!("and {unlisted} more; see mcpwarden events")));
        let events: Vec<_> = self.items.iter().map(|item| &item.event).collect();
        format!("{}\n", json!({"text": lines.join("\n"), "events": events})).into_bytes()
    }
}

impl Item {
    fn line(&self, text_format: TextFormat) -> String {
        let Event { kind, message, .. } = &*self.event;
        let subject = text_format.quote(&self.event.subject().map_or_else(|| "fleet".into(), |key| key.to_string()));
        let line = format!("{subject} {}: {}", kind.as_str().replace('_', " "), text_format.quote(&message.in_full()));
        match self.withheld_before {
            0 => line,
            withheld => format!("{line} (after {} not sent)", count(withheld, "earlier event")),
        }
    }
}

impl TextFormat {
    fn quote(self, words: &str) -> String {
        let words: String = words.chars().take(MAX_LINE_CHARS).collect();
        match self {
            Self::Plain => words,
            // A code span disables most markup, but Slack reads its own `<...>` even there, so that is escaped.
            Self::Chat => {
                format!("`{}`", words.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('`', "'"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::model::InstanceKey;
    use crate::snapshot::EventKind;

    impl Alert {
        pub fn kinds(&self) -> Vec<EventKind> {
            self.items.iter().map(|item| item.event.kind).collect()
        }
    }

    fn body(message: &str, events: usize, text_format: TextFormat) -> Value {
        let event = Arc::new(Event::about(&InstanceKey::shared("db"), EventKind::BreakerOpened, message));
        let mut alert = Alert::default();
        (0..events).for_each(|_| alert.add(Item { event: event.clone(), withheld_before: 0 }));
        serde_json::from_slice(&alert.to_json("prod-1", text_format)).unwrap()
    }

    #[test]
    fn a_servers_words_are_not_markup_in_a_chat() {
        let words = "<!channel> `*a*` & <https://example.com|b>";
        let chat = body(words, 1, TextFormat::Chat);
        let quoted = "`&lt;!channel&gt; '*a*' &amp; &lt;https://example.com|b&gt;`";
        assert_eq!(chat["text"], format!("mcpwarden on `prod-1`:\n`db` breaker opened: {quoted}"));
        assert_eq!(chat["events"][0]["message"], words);
        assert_eq!(
            body(words, 1, TextFormat::Plain)["text"],
            format!("mcpwarden on prod-1:\ndb breaker opened: {words}")
        );
    }

    #[test]
    fn a_storm_makes_a_bounded_alert_that_counts_the_rest() {
        let alert = body(&"x".repeat(4000), 1000, TextFormat::Chat);
        let text = alert["text"].as_str().unwrap();
        assert!(text.len() < 4000 && text.contains("and 990 more"), "{text}");
        assert_eq!(alert["events"].as_array().unwrap().len(), MAX_EVENTS);
    }
}
