//! How a call ends, and what its agent is told if we cannot complete it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{AgentName, ServerName, Text, named_enum, units};

/// Why we could not complete a call. Serialises as the object that its agent receives.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    pub reason: Reason,
    pub server: ServerName,
    /// The server may have acted.
    pub delivered: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_error: Option<Text>,
    /// This is the id of the call's record.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub call: Option<u64>,
    /// The sentence names the server and tells a model what it can do.
    #[serde(skip)]
    pub sentence: Text,
    /// The cause is the agent's own hold, limits or loop, so this says nothing of the server.
    #[serde(skip)]
    pub is_agents_own: bool,
}

impl Refusal {
    pub fn fate(delivered: bool) -> &'static str {
        match delivered {
            true => "The call may have taken effect, so check before you repeat it.",
            false => "The call was not delivered.",
        }
    }

    /// Corrects `delivered`, and the sentence with it, for a caller who knows what became of the call.
    pub fn with_fate(self, delivered: bool) -> Self {
        let sentence = self.sentence.replace(Self::fate(self.delivered), Self::fate(delivered)).into();
        Self { delivered, sentence, ..self }
    }

    /// Refuses a call that never reached its server.
    pub fn new(reason: Reason, server: ServerName, sentence: impl Into<Text>) -> Self {
        let sentence = sentence.into();
        Self {
            reason,
            server,
            delivered: false,
            retry_after_ms: None,
            last_error: None,
            call: None,
            sentence,
            is_agents_own: false,
        }
    }

    /// Refuses a call for its agent's own hold, limits or loop. `what` completes "The agent NAME ...".
    pub fn of_agent(
        reason: Reason,
        server: &ServerName,
        agent: &AgentName,
        what: &str,
        retry: Option<Duration>,
    ) -> Self {
        let sentence =
            format!("The MCP server {server} was not called, as the agent {agent} {what}. {}", Self::fate(false));
        Self { is_agents_own: true, ..Self::new(reason, server.clone(), sentence).with_retry(retry) }
    }

    /// Says how long to wait, both in the sentence and in `retry_after_ms`.
    pub fn with_retry(self, retry: Option<Duration>) -> Self {
        let Some(wait) = retry else { return self };
        let sentence = format!("{} Try again in {}.", self.sentence, units::duration(wait)).into();
        let milliseconds = u64::try_from(wait.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX);
        Self { sentence, retry_after_ms: Some(milliseconds), ..self }
    }
}

named_enum! {
    Reason {
        CircuitOpen = "circuit_open",
        Held = "held",
        FleetFull = "fleet_full",
        Busy = "busy",
        Unavailable = "unavailable",
        Timeout = "timeout",
        ConnectionLost = "connection_lost",
        Cancelled = "cancelled",
        TooLarge = "too_large",
        RateLimited = "rate_limited",
        NeedsAuth = "needs_auth",
    }
}

named_enum! {
    /// How a call ended for its agent.
    Outcome {
        Ok = "ok",
        /// The server answered with `isError` or a JSON-RPC error.
        Error = "error",
        /// The call was admitted, and then could not be completed.
        Failed = "failed",
        /// The call was never admitted.
        Refused = "refused",
        Cancelled = "cancelled",
    }
}

impl Outcome {
    pub fn of_incomplete(reason: Reason, was_admitted: bool) -> Self {
        match reason {
            Reason::Cancelled => Self::Cancelled,
            _ if was_admitted => Self::Failed,
            _ => Self::Refused,
        }
    }

    /// Whether such a call says anything of its server's speed and health.
    pub fn is_timed(self) -> bool {
        matches!(self, Self::Ok | Self::Error | Self::Failed)
    }
}
