//! Says what an event means for alerts: which trouble it begins, and which troubles it ends.

use std::sync::Arc;

use crate::snapshot::{Condition, Event, EventKind, EvictionReason, Row, SymptomKind};

const MAJOR: &[EventKind] =
    &[EventKind::AtRisk, EventKind::BreakerOpened, EventKind::Failed, EventKind::NeedsAuth, EventKind::FleetFull];
const MINOR: &[EventKind] = &[
    EventKind::Exited,
    EventKind::StartFailed,
    EventKind::KeepaliveMissed,
    EventKind::LinkLost,
    EventKind::RateLimited,
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Meaning {
    /// It begins a trouble that is worth an alert.
    Major,
    /// It begins a trouble that usually mends itself. That is told only if the last word would otherwise be an end.
    Minor,
    /// It shows that a minor trouble has mended itself.
    Mended,
    End,
    /// It is worth an alert, and needs no end.
    Notice,
}

impl Meaning {
    pub fn of(event: &Event) -> Option<Self> {
        match event.kind {
            kind if MAJOR.contains(&kind) => Some(Self::Major),
            kind if MINOR.contains(&kind) => Some(Self::Minor),
            EventKind::Ready | EventKind::Reconnected => Some(Self::Mended),
            EventKind::Recovered | EventKind::BreakerClosed => Some(Self::End),
            EventKind::Evicted if event.reason.as_deref() == Some(EvictionReason::OverLimit.as_str()) => {
                Some(Self::Notice)
            }
            _ => None,
        }
    }
}

/// Gives the word for what an event is about: a symptom's kind, or else a kind of event.
pub fn topic(event: &Event) -> &str {
    match (event.kind, &event.reason) {
        (EventKind::AtRisk | EventKind::Recovered | EventKind::Evicted, Some(reason)) => reason,
        (kind, _) => kind.as_str(),
    }
}

pub fn is_end_of_minor(event: &Event) -> bool {
    event.kind == EventKind::Recovered && MINOR.iter().any(|kind| kind.as_str() == topic(event))
}

/// Names are compared as they are shown, since stored events and rows have them in no other form.
fn is_shown_alike(one: &Option<impl ToString>, other: &Option<impl ToString>) -> bool {
    one.as_ref().map(ToString::to_string) == other.as_ref().map(ToString::to_string)
}

pub fn is_same_instance(one: &Event, other: &Event) -> bool {
    is_shown_alike(&one.instance, &other.instance)
}

fn is_same_subject(one: &Event, other: &Event) -> bool {
    is_same_instance(one, other) && is_shown_alike(&one.tool, &other.tool)
}

/// Both events must be about the same server.
pub fn is_repeat(one: &Event, other: &Event) -> bool {
    one.kind == other.kind && topic(one) == topic(other) && is_same_subject(one, other)
}

/// Both events must be about the same server.
pub fn ends(end: &Event, trouble: &Event) -> bool {
    match (end.kind, trouble.kind) {
        (EventKind::BreakerClosed, EventKind::BreakerOpened | EventKind::Failed) => is_same_subject(end, trouble),
        (EventKind::Recovered, EventKind::AtRisk) => topic(end) == topic(trouble) && is_same_subject(end, trouble),
        (EventKind::Recovered, kind) if MAJOR.contains(&kind) || MINOR.contains(&kind) => {
            SymptomKind::from_word(topic(end)).is_none() && is_same_instance(end, trouble)
        }
        _ => false,
    }
}

/// An event that names no instance is about all instances of its server.
pub fn rows_of<'a>(event: &'a Event, rows: &'a [Arc<Row>]) -> impl Iterator<Item = &'a Arc<Row>> {
    let of_server = rows.iter().filter(|row| Some(&row.key.server) == event.server.as_ref());
    of_server.filter(|row| event.instance.is_none() || is_shown_alike(&row.key.scope, &event.instance))
}

/// Says whether the rows leave it possible that a trouble goes on.
pub fn may_go_on(trouble: &Event, rows: &[Arc<Row>]) -> bool {
    rows_of(trouble, rows).any(|row| match trouble.kind {
        EventKind::AtRisk => row
            .symptoms
            .iter()
            .any(|one| one.kind.as_str() == topic(trouble) && is_shown_alike(&one.tool, &trouble.tool)),
        _ => !matches!(row.condition(), Condition::Serving | Condition::Stopped | Condition::Disabled),
    })
}

/// Makes the end of a trouble that the health monitor knows nothing of.
pub fn end_of(trouble: &Event) -> Event {
    let message = format!("the earlier trouble ({}) is no longer seen", topic(trouble));
    Event {
        server: trouble.server.clone(),
        instance: trouble.instance.clone(),
        tool: trouble.tool.clone(),
        ..Event::new(EventKind::Recovered, message).because(Some(topic(trouble).into()))
    }
}
