//! Builds the body that each kind of webhook takes.

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, SecondsFormat, Utc};
use serde_json::{Map, Value, json};

use super::alert::{self, Alert, Background, Markup};
use super::trouble::{self, Meaning};
use crate::config::AlertFormat;
use crate::snapshot::{Event, EventKind, Row};

/// Alertmanager is sent all that fires this often.
pub const REPEAT_INTERVAL: Duration = Duration::from_secs(60);
/// Alertmanager resolves an alert that has not been repeated for this long. A few repeats may be lost within it.
const EXPIRY: Duration = Duration::from_secs(300);

/// All that a body is made from.
pub struct Contents<'a> {
    pub alert: &'a Alert,
    /// These troubles have been sent, now or earlier, and have not ended.
    pub firing: &'a [Arc<Event>],
    pub rows: &'a [Arc<Row>],
    pub host: &'a str,
    pub now: DateTime<Utc>,
}

impl Contents<'_> {
    pub fn for_command(&self) -> Value {
        self.alert.to_json(self.host, self.rows, Markup::None)
    }

    pub fn for_webhook(&self, format: AlertFormat) -> Value {
        let Self { alert, host, rows, .. } = self;
        match format {
            AlertFormat::Json => alert.to_json(host, rows, Markup::Slack),
            AlertFormat::Slack => json!({"text": alert.text(host, rows, Markup::Slack)}),
            AlertFormat::Discord => {
                json!({"content": alert.text(host, rows, Markup::Discord), "allowed_mentions": {"parse": []}})
            }
            AlertFormat::Alertmanager => self.for_alertmanager(),
        }
    }

    /// An eviction or a test fires once, and expires.
    fn for_alertmanager(&self) -> Value {
        let passing = self.alert.items.iter().filter(|item| matches!(item.meaning(), Some(Meaning::Notice) | None));
        let firing = self.firing.iter().chain(passing.map(|item| &item.event));
        let resolved = self.alert.ended.iter().map(|event| self.postable(event, self.now));
        resolved.chain(firing.map(|event| self.postable(event, self.now + EXPIRY))).collect()
    }

    /// The labels identify the alert, so they hold nothing that changes while a trouble lasts.
    fn postable(&self, event: &Event, ends: DateTime<Utc>) -> Value {
        let kind = trouble::topic(event);
        let is_critical = matches!(event.kind, EventKind::BreakerOpened | EventKind::Failed) && event.tool.is_none();
        let labels = object([
            ("alertname", Some(format!("Mcpwarden{}", camel_case(event.kind.as_str())))),
            ("kind", Some(kind.into())),
            ("severity", Some(if is_critical { "critical" } else { "warning" }.into())),
            ("host", Some(self.host.into())),
            ("server", event.server.as_ref().map(ToString::to_string)),
            ("scope", event.instance.as_ref().map(ToString::to_string)),
            ("tool", event.tool.as_ref().map(ToString::to_string)),
        ]);
        let background = Background::of(event, self.rows);
        let annotations = object([
            ("summary", Some(format!("{} on {}: {}", alert::subject(event), self.host, kind.replace('_', " ")))),
            ("description", Some(event.message.in_full().to_string())),
            ("error", background.error.map(|error| error.words().to_string())),
            ("diagnosis", background.diagnosis.map(|diagnosis| diagnosis.to_string())),
            ("shared_cause", background.shared_cause.map(|shared| shared.describe())),
        ]);
        // Alertmanager refuses an alert that ends before it starts, as one would after the clock was set back.
        let [starts, ends] = [event.at.min(ends), ends].map(|time| time.to_rfc3339_opts(SecondsFormat::Millis, true));
        json!({"labels": labels, "annotations": annotations, "startsAt": starts, "endsAt": ends})
    }
}

fn object<const N: usize>(fields: [(&str, Option<String>); N]) -> Map<String, Value> {
    fields.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?.into()))).collect()
}

fn camel_case(words: &str) -> String {
    let capitalise = |word: &str| {
        let (first, rest) = word.split_at_checked(1).unwrap_or_default();
        first.to_ascii_uppercase() + rest
    };
    words.split('_').map(capitalise).collect()
}
