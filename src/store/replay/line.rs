//! The lines of a replay file. Like every saved form, they may gain optional fields and never change.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::history::{Call, CallDetail, CallKey, Kept, Millis, Run, Sample, Spell, StderrLine};
use crate::model::{InstanceKey, Outcome, Reason, ServerName};
use crate::snapshot::saved::SavedEvent;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Line {
    Run(Run),
    Spell(Spell),
    Stderr(StderrLine),
    Frame(SavedFrame),
    Sample(Sample),
    Event(SavedEvent),
    Call(SavedCall),
}

#[derive(Serialize, Deserialize)]
pub struct SavedFrame {
    pub run: i64,
    pub at: Millis,
    pub is_full: bool,
    pub is_change: bool,
    pub body: Box<RawValue>,
}

/// A call with no `id` stands for `count` calls of a flood. The words of its error are never here.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedCall {
    pub at: Millis,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    count: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    server: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    instance: Option<String>,
    agent: String,
    /// This is left out if it is `tools/call`.
    #[serde(skip_serializing_if = "Option::is_none")]
    method: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool: Option<String>,
    /// These are the microseconds that it waited, and that it took.
    us: (u64, u64),
    /// This is left out for a call that succeeded.
    #[serde(skip_serializing_if = "Option::is_none")]
    end: Option<SavedEnd>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trace: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct SavedEnd {
    outcome: String,
    reason: Option<String>,
    delivered: bool,
    code: Option<i64>,
    sentence: Option<String>,
}

const USUAL_METHOD: &str = "tools/call";

impl From<Call> for SavedCall {
    fn from(Call { at, key, kept }: Call) -> Self {
        let (id, count, detail) = match kept {
            Kept::Whole(detail) => (Some(detail.id), None, detail),
            Kept::Counted(count) => (None, Some(count), CallDetail::default()),
        };
        let micros = |span: Duration| u64::try_from(span.as_micros()).unwrap_or(u64::MAX);
        let end = (key.outcome != Outcome::Ok).then(|| SavedEnd {
            outcome: key.outcome.as_str().into(),
            reason: detail.reason.map(|reason| reason.as_str().into()),
            delivered: detail.delivered,
            code: detail.code,
            sentence: detail.sentence.as_deref().map(Into::into),
        });
        Self {
            at,
            id,
            count,
            server: key.instance.as_ref().map(|key| key.server.to_string()),
            instance: key.instance.and_then(|key| key.scope).map(|scope| scope.to_string()),
            agent: key.agent.to_string(),
            method: (key.method.as_str() != USUAL_METHOD).then(|| key.method.to_string()),
            tool: key.tool.map(|tool| tool.to_string()),
            us: (micros(detail.waited), micros(detail.took)),
            end,
            trace: detail.trace_id.map(|id| format!("{:032x}", u128::from_be_bytes(id))),
        }
    }
}

impl From<SavedCall> for Call {
    fn from(saved: SavedCall) -> Self {
        let end = saved.end.as_ref();
        let key = CallKey {
            instance: saved.server.map(|server| InstanceKey {
                server: ServerName::new(ServerName::new(server).shown().as_str()),
                scope: saved.instance.map(Into::into),
            }),
            agent: saved.agent.into(),
            method: saved.method.as_deref().unwrap_or(USUAL_METHOD).into(),
            tool: saved.tool.map(Into::into),
            outcome: end.map_or(Outcome::Ok, |end| Outcome::from_word(&end.outcome).unwrap_or(Outcome::Failed)),
        };
        let Some(id) = saved.id else {
            return Self { at: saved.at, key, kept: Kept::Counted(saved.count.unwrap_or(1)) };
        };
        let detail = CallDetail {
            id,
            reason: end.and_then(|end| end.reason.as_deref()).and_then(Reason::from_word),
            delivered: end.is_none_or(|end| end.delivered),
            code: end.and_then(|end| end.code),
            waited: Duration::from_micros(saved.us.0),
            took: Duration::from_micros(saved.us.1),
            sentence: end.and_then(|end| end.sentence.as_deref()).map(Into::into),
            error: None,
            trace_id: saved.trace.and_then(|id| u128::from_str_radix(&id, 16).ok()).map(u128::to_be_bytes),
        };
        Self { at: saved.at, key, kept: Kept::Whole(detail) }
    }
}
