//! How a call ends, and what its agent is told if we cannot complete it.

use serde::{Deserialize, Serialize};

use super::{ServerName, Text, named_enum};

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
        Self { reason, server, delivered: false, retry_after_ms: None, last_error: None, call: None, sentence }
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
