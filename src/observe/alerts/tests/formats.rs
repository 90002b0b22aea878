use std::sync::Arc;

use chrono::DateTime;
use serde_json::{Value, json};

use super::event;
use crate::config::AlertFormat;
use crate::model::{ErrorText, ErrorTextMode, InstanceKey};
use crate::observe::alerts::alert::{Alert, Item};
use crate::observe::alerts::format::Contents;
use crate::snapshot::{Diagnosis, DiagnosisKind, Event, Row, SharedCause};

const FORMATS: [AlertFormat; 4] =
    [AlertFormat::Json, AlertFormat::Slack, AlertFormat::Discord, AlertFormat::Alertmanager];

fn saying(line: &str, message: &str) -> Arc<Event> {
    Arc::new(Event { message: message.into(), ..(*event(line)).clone() })
}

fn body(format: AlertFormat, events: &[Arc<Event>], rows: &[Arc<Row>]) -> Value {
    let alert = Alert { items: events.iter().cloned().map(Item::new).collect(), ended: Vec::new() };
    Contents { alert: &alert, firing: events, rows, host: "prod-1", now: DateTime::default() }.for_webhook(format)
}

#[test]
fn a_servers_words_are_not_markup_in_a_chat() {
    let words = "<!channel> `*a*` & @everyone";
    let events = [saying("db breaker_opened", words)];
    let text = "mcpwarden on `prod-1`:\n`db` breaker opened: `&lt;!channel&gt; '*a*' &amp; @everyone`";
    assert_eq!(body(AlertFormat::Slack, &events, &[]), json!({"text": text}));
    assert_eq!(body(AlertFormat::Json, &events, &[]), json!({"text": text, "events": events}));
    let content = "mcpwarden on `prod-1`:\n`db` breaker opened: `<!channel> '*a*' & @everyone`";
    assert_eq!(
        body(AlertFormat::Discord, &events, &[]),
        json!({"content": content, "allowed_mentions": {"parse": []}})
    );
}

#[test]
fn a_storm_makes_a_bounded_alert_that_keeps_each_servers_last_word() {
    let mut events = vec![saying("a breaker_closed", &"x".repeat(4000)); 999];
    events.extend([event("a failed"), event("b needs_auth")]);
    let alert = body(AlertFormat::Json, &events, &[]);
    let text = alert["text"].as_str().unwrap();
    assert!(text.len() < 4000 && text.ends_with("`b` needs auth: `why`\nand 991 more; see mcpwarden events"), "{text}");
    assert_eq!([&alert["events"][98]["kind"], &alert["events"][99]["kind"]], ["failed", "needs_auth"]);
    assert!(alert["events"][100].is_null());
}

#[test]
fn discord_gets_no_more_than_it_takes_and_no_open_quotation() {
    let long = "🔥".repeat(400);
    let diagnosis = Some(Diagnosis { kind: DiagnosisKind::Unknown, message: long.as_str().into() });
    let diagnosed = Arc::new(Event { diagnosis, ..(*saying("a breaker_opened", &long)).clone() });
    for events in [vec![diagnosed], vec![saying("a failed", &"x".repeat(400)); 20]] {
        let alert = body(AlertFormat::Discord, &events, &[]);
        let content = alert["content"].as_str().unwrap();
        assert!(content.len() <= 2000 && content.matches('`').count().is_multiple_of(2), "{content}");
        assert!(content.ends_with("more; see mcpwarden events"), "{content}");
    }
}

#[test]
fn every_format_has_the_diagnosis_the_shared_cause_and_only_words_that_are_kept() {
    for (format, mode) in FORMATS.into_iter().flat_map(|one| [(one, ErrorTextMode::Kept), (one, ErrorTextMode::Shown)])
    {
        let row = Row {
            key: InstanceKey::shared("db"),
            error_text: ErrorText::read(mode, || Some("pelican")),
            diagnosis: Some((Default::default(), Diagnosis { kind: DiagnosisKind::Spinning, message: "spins".into() })),
            shared_cause: Some(SharedCause { id: 1, others: vec!["billing".into()], more: 0 }),
            ..Row::default()
        };
        let alert = body(format, &[event("db breaker_opened")], &[Arc::new(row)]).to_string();
        assert!(alert.contains("spins") && alert.contains("billing went bad"), "{alert}");
        assert_eq!(alert.contains("pelican"), mode == ErrorTextMode::Kept, "{alert}");
    }
}

#[test]
fn alertmanager_knows_a_trouble_by_labels_that_its_end_repeats() {
    let trouble = event("db at_risk errors lookup");
    let fired = body(AlertFormat::Alertmanager, std::slice::from_ref(&trouble), &[]);
    let labels = json!({
        "alertname": "McpwardenAtRisk", "kind": "errors", "severity": "warning", "host": "prod-1", "server": "db",
        "tool": "lookup",
    });
    assert_eq!([&fired[0]["labels"], &fired[0]["endsAt"]], [&labels, &json!("1970-01-01T00:05:00.000Z")]);

    let alert = Alert { items: vec![Item::new(event("db recovered errors lookup"))], ended: vec![trouble] };
    let contents = Contents { alert: &alert, firing: &[], rows: &[], host: "prod-1", now: DateTime::default() };
    let resolved = contents.for_webhook(AlertFormat::Alertmanager);
    assert_eq!([&resolved[0]["labels"], &resolved[0]["endsAt"]], [&labels, &json!("1970-01-01T00:00:00.000Z")]);
    assert!(resolved[1].is_null());
}
