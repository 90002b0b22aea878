//! Holds the symptoms of one instance, and decides when a finding begins or ends one.

use std::time::Duration;

use crate::model::{AgentName, ErrorText, InstanceKey, Moment, Text, ToolName, units};
use crate::snapshot::{Event, EventKind, SharedCause, Symptom, SymptomKind};

/// With no call to tell either way, a symptom ends after this long.
pub const LAPSE: Duration = Duration::from_secs(3600);
/// Agents choose tools' names and their own, so an instance has at most this many symptoms of each kind about single
/// tools, and as many for agents.
pub const MAX_OF_A_KIND: usize = 32;

/// Identifies a symptom within its instance.
#[derive(Clone, Copy, PartialEq)]
pub struct Subject<'a> {
    pub kind: SymptomKind,
    pub tool: Option<&'a ToolName>,
    /// This is set if the symptom is that agent's, and not the server's.
    pub agent: Option<&'a AgentName>,
}

impl<'a> Subject<'a> {
    pub fn server(kind: SymptomKind) -> Self {
        Self { kind, tool: None, agent: None }
    }

    pub fn tool(kind: SymptomKind, tool: &'a ToolName) -> Self {
        Self { kind, tool: Some(tool), agent: None }
    }
}

/// What is known of a symptom's condition at one moment.
pub enum Finding {
    Present(Evidence),
    /// The clause says what is seen instead.
    Absent(&'static str),
    /// Nothing shows it and nothing disproves it, so a symptom neither begins nor ends.
    Unknown,
}

pub struct Evidence {
    pub seen_at: Moment,
    pub message: String,
    pub error: Option<ErrorText>,
}

#[derive(Debug)]
pub struct ActiveSymptom {
    pub symptom: Symptom,
    pub agent: Option<AgentName>,
    /// Its condition last held at this time.
    pub last_present: Moment,
    /// This says what is seen instead, while the condition is false and the symptom has yet to end.
    pub improvement: Option<&'static str>,
}

impl ActiveSymptom {
    /// Its message tells of the last evidence, which must not be taken for the present once things have improved.
    fn shown(&self) -> Symptom {
        let mut symptom = self.symptom.clone();
        if let Some(improvement) = self.improvement {
            symptom.message = format!("{improvement}; before that, {}", symptom.message).into();
        }
        symptom
    }

    pub fn subject(&self) -> Subject<'_> {
        Subject { kind: self.symptom.kind, tool: self.symptom.tool.as_ref(), agent: self.agent.as_ref() }
    }
}

/// A beginning or an end that is still to be recorded as an event.
#[derive(Debug)]
pub enum Change {
    Began(Symptom),
    Ended { reason: &'static str, tool: Option<ToolName>, message: String, by: Option<Text> },
}

impl Change {
    pub fn into_event(self, key: &InstanceKey, shared_cause: Option<SharedCause>) -> Event {
        let event = match self {
            Self::Began(Symptom { kind, tool, message, error, .. }) => {
                let message = match shared_cause {
                    Some(shared) if error.is_some() => format!("{message}; {}", shared.describe()).into(),
                    _ => message,
                };
                let event = Event::about(key, EventKind::AtRisk, message).because(Some(kind.as_str().into()));
                Event { tool, error: error.and_then(|error| error.kept()), ..event }
            }
            Self::Ended { reason, tool, message, by } => {
                Event { tool, ..Event::about(key, EventKind::Recovered, message).because(Some(reason.into())).by(by) }
            }
        };
        log::debug!("{key}: {}: {}", event.kind, event.message.summary);
        event
    }
}

#[derive(Debug, Default)]
pub struct Symptoms {
    pub active: Vec<ActiveSymptom>,
    pub changes: Vec<Change>,
}

impl Symptoms {
    pub fn get(&self, subject: Subject) -> Option<&Symptom> {
        self.active.iter().find(|active| active.subject() == subject).map(|active| &active.symptom)
    }

    pub fn has(&self, subject: Subject) -> bool {
        self.get(subject).is_some()
    }

    /// Notes that a condition holds. The evidence is worded only if that begins a symptom, since this runs for each call.
    pub fn confirm(&mut self, now: Moment, subject: Subject, evidence: impl FnOnce() -> Evidence) {
        if let Some(active) = self.active.iter_mut().find(|active| active.subject() == subject) {
            active.last_present = active.last_present.max(now);
            active.improvement = None;
        } else if self.has_room_for(subject) {
            self.begin(now, subject, evidence());
        }
    }

    /// Notes that the condition of a symptom has held until now.
    pub fn renew(&mut self, now: Moment, subject: Subject) {
        if let Some(active) = self.active.iter_mut().find(|active| active.subject() == subject) {
            active.last_present = now;
            active.improvement = None;
        }
    }

    /// Begins, rewords or ends a symptom. It ends once its condition has been false for half of `window`, and then
    /// this returns true.
    pub fn update(&mut self, now: Moment, subject: Subject, finding: Finding, window: Duration) -> bool {
        match (finding, self.active.iter_mut().find(|active| active.subject() == subject)) {
            (Finding::Present(evidence), None) => self.confirm(now, subject, || evidence),
            (Finding::Present(evidence), Some(active)) => {
                active.last_present = now;
                active.improvement = None;
                active.symptom.last_seen = evidence.seen_at;
                active.symptom.message = evidence.message.into();
                active.symptom.error = evidence.error;
            }
            (Finding::Absent(why), Some(active)) if now - active.last_present >= window / 2 => {
                self.end(now, subject, why);
                return true;
            }
            // Refusals are absent between any two of them, and their sentence is about the past already.
            (Finding::Absent(why), Some(active)) if subject.kind != SymptomKind::Refusing => {
                active.improvement = Some(why);
            }
            (_, Some(active)) => active.improvement = None,
            (_, None) => {}
        }
        false
    }

    pub fn end(&mut self, now: Moment, subject: Subject, why: &str) {
        self.end_where(now, why, None, |other| other == subject);
    }

    pub fn end_where(&mut self, now: Moment, why: &str, by: Option<&Text>, matches: impl Fn(Subject) -> bool) {
        for ended in self.active.extract_if(.., |active| matches(active.subject())) {
            if ended.agent.is_none() {
                let Symptom { kind, tool, since, .. } = ended.symptom;
                let of_tool = tool.as_ref().map(|tool| format!(" of {tool}")).unwrap_or_default();
                let message =
                    format!("the symptom {kind}{of_tool} ended after {}: {why}", units::duration(now - since));
                self.changes.push(Change::Ended { reason: kind.as_str(), tool, message, by: by.cloned() });
            }
        }
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    /// Lists the server's own symptoms, with the worst first.
    pub fn of_server(&self) -> Vec<Symptom> {
        let own = self.active.iter().filter(|active| active.agent.is_none());
        let mut symptoms: Vec<_> = own.map(ActiveSymptom::shown).collect();
        symptoms.sort_by_key(|symptom| (symptom.kind, symptom.tool.is_some(), symptom.since));
        symptoms
    }

    pub fn of_agents(&self) -> impl Iterator<Item = (&AgentName, Symptom)> {
        self.active.iter().filter_map(|active| Some((active.agent.as_ref()?, active.shown())))
    }

    fn has_room_for(&self, subject: Subject) -> bool {
        let class = |subject: Subject| (subject.kind, subject.tool.is_some(), subject.agent.is_some());
        self.active.iter().filter(|active| class(active.subject()) == class(subject)).count() < MAX_OF_A_KIND
    }

    fn begin(&mut self, now: Moment, subject: Subject, evidence: Evidence) {
        let symptom = Symptom {
            kind: subject.kind,
            tool: subject.tool.cloned(),
            since: now,
            last_seen: evidence.seen_at,
            message: evidence.message.into(),
            error: evidence.error,
        };
        if subject.agent.is_none() {
            self.changes.push(Change::Began(symptom.clone()));
        }
        self.active.push(ActiveSymptom {
            symptom,
            agent: subject.agent.cloned(),
            last_present: now,
            improvement: None,
        });
    }
}
