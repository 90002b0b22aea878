//! Keeps each instance's latest diagnosis, and the events that wait for one. There is no I/O and no clock here.

use std::time::Duration;

use foldhash::HashMap;
use tokio_util::sync::CancellationToken;

use crate::model::{InstanceKey, Moment, ToolName};
use crate::policy::HangReport;
use crate::snapshot::{Diagnosis, Event, EventKind};

const LOOK_INTERVAL: Duration = Duration::from_secs(10);
/// A restart that comes longer than this after the last timeout or missed probe has another cause.
const EXPLAINS_FOR: Duration = Duration::from_secs(60);
/// Further events are recorded at once, and so out of order.
const MAX_WAITING_EVENTS: usize = 256;

#[derive(Default)]
pub struct Diagnoses(HashMap<InstanceKey, Entry>);

/// What is known of the last hang that was looked at.
#[derive(Default)]
struct Entry {
    looked_at: Moment,
    since: Moment,
    tool: Option<ToolName>,
    /// The process that was looked at has ended.
    is_outdated: bool,
    /// A call has succeeded since the look began.
    has_recovered: bool,
    /// Until then, a restart or the opening of a breaker is put down to this hang.
    explains_until: Option<Moment>,
    diagnosis: Option<Diagnosis>,
    look: Option<Look>,
}

#[derive(Default)]
struct Look {
    done: CancellationToken,
    /// Each event is marked if it is to carry the diagnosis. The others wait only to keep their order.
    events: Vec<(Event, bool)>,
}

impl Diagnoses {
    /// Notes a timeout or a missed probe. If a look is due, this begins it and returns when the hang began.
    pub fn note_hang(&mut self, now: Moment, key: &InstanceKey, hang: &HangReport) -> Option<Moment> {
        let mut entry = Entry {
            looked_at: now,
            since: hang.since,
            tool: hang.tool.clone(),
            explains_until: Some(now + EXPLAINS_FOR),
            look: Some(Look::default()),
            ..Entry::default()
        };
        if let Some(last) = self.0.get_mut(key) {
            if last.look.is_some() || now - last.looked_at < LOOK_INTERVAL {
                let is_same_hang = !last.is_outdated && (!last.has_recovered || last.tool == hang.tool);
                last.explains_until = is_same_hang.then_some(now + EXPLAINS_FOR);
                return None;
            }
            // A server that has said nothing since its last hang began is still in it, and this call only queued up.
            if !last.is_outdated && hang.last_heard <= last.since {
                entry.since = last.since.min(hang.since);
            }
            if !last.has_recovered {
                entry.diagnosis = last.diagnosis.take();
            }
        }
        let since = entry.since;
        self.0.insert(key.clone(), entry);
        Some(since)
    }

    /// Ends a look, and gives back the events that waited for it.
    pub fn finish(&mut self, key: &InstanceKey, diagnosis: Option<Diagnosis>) -> Vec<Event> {
        let Some(entry) = self.0.get_mut(key) else { return Vec::new() };
        let look = entry.look.take().unwrap_or_default();
        look.done.cancel();
        entry.diagnosis = diagnosis;
        let complete = |(event, is_explained)| if is_explained { entry.explain(event) } else { event };
        look.events.into_iter().map(complete).collect()
    }

    /// Adds the diagnosis to an event that it explains. Returns `None` if the event must wait for a look to end.
    pub fn pass(&mut self, now: Moment, event: Event) -> Option<Event> {
        let Some(entry) = event.subject().and_then(|key| self.0.get_mut(&key)) else { return Some(event) };
        if matches!(event.kind, EventKind::Exited | EventKind::Started) {
            entry.is_outdated = true;
            entry.explains_until = None;
        }
        let is_explained = matches!(event.kind, EventKind::Restarting | EventKind::BreakerOpened)
            && entry.explains_until.is_some_and(|until| now <= until);
        match &mut entry.look {
            Some(look) if (is_explained || !look.events.is_empty()) && look.events.len() < MAX_WAITING_EVENTS => {
                look.events.push((event, is_explained));
                None
            }
            None if is_explained => Some(entry.explain(event)),
            _ => Some(event),
        }
    }

    pub fn note_success(&mut self, key: &InstanceKey) {
        if let Some(entry) = self.0.get_mut(key) {
            entry.has_recovered = true;
            entry.explains_until = None;
        }
    }

    pub fn has_recovered(&self, key: &InstanceKey) -> bool {
        self.0.get(key).is_some_and(|entry| entry.has_recovered)
    }

    /// Gives the diagnosis and its time, until a call succeeds.
    pub fn shown(&self, key: &InstanceKey) -> Option<(Moment, Diagnosis)> {
        let entry = self.0.get(key).filter(|entry| !entry.has_recovered)?;
        Some((entry.looked_at, entry.diagnosis.clone()?))
    }

    /// Takes back what `shown` gave before an upgrade.
    pub fn restore(&mut self, key: InstanceKey, looked_at: Moment, diagnosis: Diagnosis) {
        self.0.insert(key, Entry { looked_at, diagnosis: Some(diagnosis), ..Entry::default() });
    }

    /// If this instance is being looked at, gives a token that is cancelled when the look ends.
    pub fn look(&self, key: &InstanceKey) -> Option<CancellationToken> {
        Some(self.0.get(key)?.look.as_ref()?.done.clone())
    }

    pub fn looks(&self) -> Vec<CancellationToken> {
        self.0.keys().filter_map(|key| self.look(key)).collect()
    }

    /// Gives back the events that were waiting.
    pub fn forget(&mut self, key: &InstanceKey) -> Vec<Event> {
        let events = self.finish(key, None);
        self.0.remove(key);
        events
    }
}

impl Entry {
    fn explain(&self, event: Event) -> Event {
        Event { diagnosis: self.diagnosis.clone(), ..event }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot::DiagnosisKind;

    fn at(second: u64) -> Moment {
        Moment::ZERO + Duration::from_secs(second)
    }

    fn db() -> InstanceKey {
        InstanceKey::shared("db")
    }

    fn spinning() -> Option<Diagnosis> {
        Some(Diagnosis { kind: DiagnosisKind::Spinning, message: "it spins".into() })
    }

    fn hang(tool: &str, since: u64, last_heard: u64) -> HangReport {
        HangReport { tool: Some(tool.into()), since: at(since), last_heard: at(last_heard), has_other_calls: false }
    }

    /// Has looked at a call to `query` that began at second 5, and timed out at second 6.
    fn diagnosed() -> Diagnoses {
        let mut diagnoses = Diagnoses::default();
        assert_eq!(diagnoses.note_hang(at(6), &db(), &hang("query", 5, 4)), Some(at(5)));
        diagnoses.finish(&db(), spinning());
        diagnoses
    }

    fn pass(diagnoses: &mut Diagnoses, second: u64, kind: EventKind) -> Option<Diagnosis> {
        diagnoses.pass(at(second), Event::about(&db(), kind, "")).unwrap().diagnosis
    }

    #[test]
    fn an_instance_is_looked_at_once_in_ten_seconds() {
        let mut diagnoses = diagnosed();
        assert_eq!(diagnoses.note_hang(at(15), &db(), &hang("query", 14, 13)), None);
        assert!(diagnoses.note_hang(at(15), &InstanceKey::shared("other"), &hang("query", 14, 13)).is_some());
        assert_eq!(diagnoses.note_hang(at(16), &db(), &hang("query", 15, 13)), Some(at(15)));
    }

    #[test]
    fn a_call_to_a_server_that_has_stayed_silent_belongs_to_the_earlier_hang() {
        assert_eq!(diagnosed().note_hang(at(30), &db(), &hang("query", 29, 4)), Some(at(5)));
    }

    #[test]
    fn a_restart_waits_for_the_look_and_only_its_own_instances_later_events_wait_with_it() {
        let mut diagnoses = Diagnoses::default();
        diagnoses.note_hang(at(6), &db(), &hang("query", 5, 4));
        let done = diagnoses.look(&db()).unwrap();
        let mut waits = |key: &InstanceKey, kind| diagnoses.pass(at(6), Event::about(key, kind, "")).is_none();
        assert!(!waits(&db(), EventKind::KeepaliveMissed));
        assert!(waits(&db(), EventKind::Restarting) && waits(&db(), EventKind::Failed));
        assert!(!waits(&InstanceKey::shared("other"), EventKind::Restarting) && !done.is_cancelled());

        let events: Vec<_> =
            diagnoses.finish(&db(), spinning()).into_iter().map(|it| (it.kind, it.diagnosis)).collect();
        assert_eq!(events, [(EventKind::Restarting, spinning()), (EventKind::Failed, None)]);
        assert!(done.is_cancelled());
    }

    #[test]
    fn a_diagnosis_explains_nothing_that_comes_much_later_or_befalls_another_process() {
        let mut diagnoses = diagnosed();
        assert_eq!(pass(&mut diagnoses, 66, EventKind::Restarting), spinning());
        assert_eq!(pass(&mut diagnoses, 67, EventKind::Restarting), None);

        let mut diagnoses = diagnosed();
        pass(&mut diagnoses, 7, EventKind::Started);
        diagnoses.note_hang(at(9), &db(), &hang("query", 8, 7));
        assert_eq!(pass(&mut diagnoses, 9, EventKind::BreakerOpened), None);
        assert_eq!(diagnoses.shown(&db()), spinning().map(|diagnosis| (at(6), diagnosis)));
    }

    #[test]
    fn after_a_success_it_is_not_shown_and_explains_only_another_timeout_of_its_tool() {
        let mut diagnoses = diagnosed();
        diagnoses.note_success(&db());
        assert_eq!(diagnoses.shown(&db()), None);
        diagnoses.note_hang(at(8), &db(), &hang("export", 7, 7));
        assert_eq!(pass(&mut diagnoses, 8, EventKind::BreakerOpened), None);
        diagnoses.note_hang(at(9), &db(), &hang("query", 8, 7));
        assert_eq!(pass(&mut diagnoses, 9, EventKind::BreakerOpened), spinning());
    }
}
