//! The one record that each call of an agent leaves. Statistics, health, history and traces all read it.

use std::time::Duration;

use super::{AgentName, ErrorText, InstanceKey, Moment, Outcome, Reason, Refusal, Text, ToolName, TraceParent};

/// What became of one call. It never holds the arguments or the result, and cloning it allocates nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct CallRecord {
    /// Ids rise in the order in which calls end, also across restarts, and fit in a JSON number.
    pub id: u64,
    pub ended: Moment,
    /// This is `None` if the call named no server. It may name one that has left the config.
    pub instance: Option<InstanceKey>,
    pub agent: AgentName,
    pub method: Text,
    pub tool: Option<ToolName>,
    pub traceparent: Option<TraceParent>,
    /// This runs from its arrival to its admission, or to its end if it was never admitted.
    pub waited: Duration,
    /// This runs from its admission to its end.
    pub took: Duration,
    /// It blocks by design, or waited for its agent's answer, so `took` says nothing of its server's speed.
    pub has_paused: bool,
    pub end: CallEnd,
}

/// How a call ended for its agent.
#[derive(Clone, Debug, PartialEq)]
pub struct CallEnd {
    pub outcome: Outcome,
    /// This says why we could not complete the call. If we answered with a plain JSON-RPC error, as for an unknown
    /// tool, there is a `code` and no reason.
    pub reason: Option<Reason>,
    /// The server may have acted.
    pub delivered: bool,
    /// This is the code of a JSON-RPC error, whether the server's or ours. An `isError` result has none.
    pub code: Option<i64>,
    /// These are the words of an `isError` result or of a JSON-RPC error.
    pub error: Option<ErrorText>,
    /// This is what we told the agent of `reason`.
    pub sentence: Option<Text>,
    /// It was refused for its agent's own hold, limits or loop.
    pub is_agents_own: bool,
}

impl CallEnd {
    pub const OK: Self = Self {
        outcome: Outcome::Ok,
        reason: None,
        delivered: true,
        code: None,
        error: None,
        sentence: None,
        is_agents_own: false,
    };

    /// The server answered with `isError`, or with a JSON-RPC error that has this code.
    pub fn server_error(code: Option<i64>, error: Option<ErrorText>) -> Self {
        Self { outcome: Outcome::Error, code, error, ..Self::OK }
    }

    /// We answered with a JSON-RPC error of our own.
    pub fn own_error(code: i64, error: Option<ErrorText>, delivered: bool) -> Self {
        let outcome = if delivered { Outcome::Failed } else { Outcome::Refused };
        Self { outcome, delivered, code: Some(code), error, ..Self::OK }
    }

    pub fn incomplete(refusal: &Refusal, was_admitted: bool) -> Self {
        Self {
            outcome: Outcome::of_incomplete(refusal.reason, was_admitted),
            reason: Some(refusal.reason),
            delivered: refusal.delivered,
            sentence: Some(refusal.sentence.clone()),
            is_agents_own: refusal.is_agents_own,
            ..Self::OK
        }
    }

    /// The agent gave up, or went away.
    pub fn cancelled(delivered: bool) -> Self {
        Self { outcome: Outcome::Cancelled, reason: Some(Reason::Cancelled), delivered, ..Self::OK }
    }
}

impl CallRecord {
    /// Gives a good call of a tool, for tests and benchmarks to change.
    pub fn example(instance: &InstanceKey, tool: &str, agent: &str, ended: Moment) -> Self {
        Self {
            id: 1,
            ended,
            instance: Some(instance.clone()),
            agent: agent.into(),
            method: "tools/call".into(),
            tool: Some(tool.into()),
            traceparent: None,
            waited: Duration::ZERO,
            took: Duration::ZERO,
            has_paused: false,
            end: CallEnd::OK,
        }
    }
}
