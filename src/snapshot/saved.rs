//! The forms in which events and holds are stored in the database and handed over in an upgrade.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::{AgentHold, Diagnosis, DiagnosisKind, Event, EventKind, Hold};
use crate::model::KeptErrorText;
use crate::model::saved::SavedCause;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedEvent {
    seq: u64,
    at: DateTime<Utc>,
    server: Option<String>,
    /// This is the name as it was shown, since an event is only read and no secret may reach the disk.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    instance: Option<String>,
    kind: String,
    message: SavedCause,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    by: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    diagnosis: Option<SavedDiagnosis>,
    /// Like `instance`, this is the name as it was shown.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    tool: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

impl From<&Event> for SavedEvent {
    fn from(event: &Event) -> Self {
        Self {
            seq: event.seq,
            at: event.at,
            server: event.server.as_ref().map(|server| server.as_str().into()),
            instance: event.instance.as_ref().map(ToString::to_string),
            kind: event.kind.as_str().into(),
            message: (&event.message).into(),
            reason: event.reason.as_deref().map(Into::into),
            by: event.by.as_deref().map(Into::into),
            diagnosis: event.diagnosis.as_ref().map(Into::into),
            tool: event.tool.as_ref().map(ToString::to_string),
            error: event.error.as_ref().map(|error| error.words().to_string()),
        }
    }
}

impl From<SavedEvent> for Event {
    fn from(saved: SavedEvent) -> Self {
        Self {
            seq: saved.seq,
            at: saved.at,
            server: saved.server.map(Into::into),
            instance: saved.instance.map(Into::into),
            reason: saved.reason.map(Into::into),
            by: saved.by.map(Into::into),
            diagnosis: saved.diagnosis.map(Into::into),
            tool: saved.tool.map(Into::into),
            error: saved.error.map(KeptErrorText::from_stored),
            ..Self::new(EventKind::from_word(&saved.kind).unwrap_or(EventKind::Other), saved.message)
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedDiagnosis {
    kind: String,
    message: String,
}

impl From<&Diagnosis> for SavedDiagnosis {
    fn from(diagnosis: &Diagnosis) -> Self {
        Self { kind: diagnosis.kind.as_str().into(), message: diagnosis.message.to_string() }
    }
}

impl From<SavedDiagnosis> for Diagnosis {
    fn from(saved: SavedDiagnosis) -> Self {
        let kind = DiagnosisKind::from_word(&saved.kind).unwrap_or(DiagnosisKind::Unknown);
        Self { kind, message: saved.message.into() }
    }
}

/// Its names are exact, since the hold must apply to the same tool after a restart.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedHold {
    server: String,
    tool: Option<String>,
    by: String,
    reason: Option<String>,
    at: DateTime<Utc>,
    until: Option<DateTime<Utc>>,
    #[serde(default)]
    drained: bool,
}

impl From<&Hold> for SavedHold {
    fn from(hold: &Hold) -> Self {
        Self {
            server: hold.server.as_str().into(),
            tool: hold.tool.as_ref().map(|tool| tool.as_str().into()),
            by: hold.by.to_string(),
            reason: hold.reason.as_deref().map(Into::into),
            at: hold.at,
            until: hold.until,
            drained: hold.drained,
        }
    }
}

impl From<SavedHold> for Hold {
    fn from(saved: SavedHold) -> Self {
        Self {
            server: saved.server.into(),
            tool: saved.tool.map(Into::into),
            by: saved.by.into(),
            reason: saved.reason.map(Into::into),
            at: saved.at,
            until: saved.until,
            drained: saved.drained,
        }
    }
}

/// Its names are exact, since the hold must apply to the same agent after a restart.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedAgentHold {
    agent: String,
    server: Option<String>,
    by: String,
    reason: Option<String>,
    at: DateTime<Utc>,
    until: Option<DateTime<Utc>>,
}

impl From<&AgentHold> for SavedAgentHold {
    fn from(hold: &AgentHold) -> Self {
        Self {
            agent: hold.agent.as_str().into(),
            server: hold.server.as_ref().map(|server| server.as_str().into()),
            by: hold.by.to_string(),
            reason: hold.reason.as_deref().map(Into::into),
            at: hold.at,
            until: hold.until,
        }
    }
}

impl From<SavedAgentHold> for AgentHold {
    fn from(saved: SavedAgentHold) -> Self {
        Self {
            agent: saved.agent.into(),
            server: saved.server.map(Into::into),
            by: saved.by.into(),
            reason: saved.reason.map(Into::into),
            at: saved.at,
            until: saved.until,
        }
    }
}
