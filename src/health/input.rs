//! What the monitor is told.

use std::time::Duration;

use crate::model::{AgentName, CallRecord, ErrorText, InstanceKey, Moment, Outcome, Reason, Text, ToolName};
use crate::policy::{Activity, QueueWait};
use crate::snapshot::Row;
use crate::wire::era::code::INVALID_PARAMS;

/// What an agent's call says of its server's health.
#[derive(Clone, Debug)]
pub struct FinishedCall {
    pub at: Moment,
    pub instance: InstanceKey,
    pub tool: Option<ToolName>,
    pub agent: AgentName,
    pub result: CallResult,
}

#[derive(Clone, Debug)]
pub enum CallResult {
    /// It is timed from delivery. A call that blocks by design, or that waited for its agent's answer, has no time.
    Ok {
        took: Option<Duration>,
    },
    Error(CallError),
    Refused(Reason),
}

#[derive(Clone, Debug)]
pub enum CallError {
    /// The call ended in `isError` or a JSON-RPC error, under any HTTP status.
    Answered(Option<ErrorText>),
    /// The server answered with error -32602, which never counts against it.
    InvalidParams(Option<ErrorText>),
    /// The call was admitted, and we could not complete it.
    Failed(Option<Reason>),
}

impl FinishedCall {
    /// A cancelled call says nothing. Neither does a refusal that the breaker or the state shows, or that is the
    /// agent's own doing. `is_ready` says whether the state of an instance is `ready`.
    pub fn of(call: &CallRecord, is_ready: impl FnOnce(&InstanceKey) -> bool) -> Option<Self> {
        let instance = call.instance.as_ref()?;
        let end = &call.end;
        let result = match (end.outcome, end.reason) {
            (Outcome::Ok, _) => CallResult::Ok { took: (!call.has_paused).then_some(call.took) },
            (Outcome::Error, _) if end.code == Some(INVALID_PARAMS) => {
                CallResult::Error(CallError::InvalidParams(end.error.clone()))
            }
            (Outcome::Error, _) => CallResult::Error(CallError::Answered(end.error.clone())),
            (Outcome::Failed, _) if end.error.is_some() => CallResult::Error(CallError::Answered(end.error.clone())),
            (Outcome::Failed, reason) => CallResult::Error(CallError::Failed(reason)),
            (Outcome::Refused, _) if end.is_agents_own => return None,
            (Outcome::Refused, Some(reason @ (Reason::Busy | Reason::FleetFull))) => CallResult::Refused(reason),
            (Outcome::Refused, Some(Reason::Unavailable)) if is_ready(instance) => {
                CallResult::Refused(Reason::Unavailable)
            }
            (Outcome::Refused | Outcome::Cancelled, _) => return None,
        };
        let (tool, agent) = (call.tool.clone(), call.agent.clone());
        Some(Self { at: call.ended, instance: instance.clone(), tool, agent, result })
    }
}

impl CallError {
    pub(super) fn text(&self) -> Option<&ErrorText> {
        match self {
            Self::Answered(text) | Self::InvalidParams(text) => text.as_ref(),
            Self::Failed(_) => None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct CanaryResult {
    pub tool: ToolName,
    /// A good canary gives its time from delivery.
    pub outcome: Result<Duration, CanaryError>,
}

#[derive(Clone, Debug)]
pub struct CanaryError {
    /// This is a clause in our own words, such as "it timed out". It must quote neither the result nor stderr.
    pub summary: Text,
    pub text: Option<ErrorText>,
}

/// One measurement of a process tree that has finished its handshake.
#[derive(Clone, Copy, Debug)]
pub struct Measurement {
    pub memory_bytes: u64,
    /// This is the total time for which it has run or waited for a CPU.
    pub runnable: Duration,
    pub activity: Activity,
}

/// The policy's view of one instance, at the moment of judging.
#[derive(Clone, Copy, Debug)]
pub struct Observation<'a> {
    pub row: &'a Row,
    pub wait: Option<QueueWait>,
}
