use serde::{Deserialize, Serialize};

use super::{Text, named_enum};

/// Why we could not complete a call. Serialises as the object that its agent receives.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    pub reason: Reason,
    pub server: Text,
    /// The server may have acted.
    pub delivered: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_error: Option<Text>,
    /// What a model can act on. It names the server.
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

    /// For one who knows better than its author.
    pub fn with_fate(self, delivered: bool) -> Self {
        let sentence = self.sentence.replace(Self::fate(self.delivered), Self::fate(delivered)).into();
        Self { delivered, sentence, ..self }
    }

    /// Of a call that never reached its server.
    pub fn new(reason: Reason, server: Text, sentence: impl Into<Text>) -> Self {
        Self { reason, server, delivered: false, retry_after_ms: None, last_error: None, sentence: sentence.into() }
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

/// How a call ended, as statistics count it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Ok,
    /// A result with `isError`, or a JSON-RPC error.
    ServerError,
    /// Admitted, and then not completed.
    Failed(Reason),
    /// Never admitted.
    Refused(Reason),
}
