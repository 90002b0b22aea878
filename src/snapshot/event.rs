use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::{InstanceKey, Text, named_enum};

/// Serialises as a line of `events --json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// Set, with `at`, when the event is recorded.
    pub seq: u64,
    pub at: DateTime<Utc>,
    /// `None` for an event of the supervisor's own.
    pub server: Option<Text>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance: Option<Text>,
    pub kind: EventKind,
    pub message: Text,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<Text>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by: Option<Text>,
    /// Whose breaker it is about, so that alerts can tell them apart. Readers have it in the message.
    #[serde(skip)]
    pub tool: Option<Text>,
}

impl Event {
    pub fn new(kind: EventKind, message: impl Into<Text>) -> Self {
        let (seq, at, server, instance, reason, by, tool) = Default::default();
        Self { seq, at, server, instance, kind, message: message.into(), reason, by, tool }
    }

    pub fn about(key: &InstanceKey, kind: EventKind, message: impl Into<Text>) -> Self {
        Self { server: Some(key.server.clone()), instance: key.scope.clone(), ..Self::new(kind, message) }
    }

    /// The instance that it is about, unless it is the supervisor's own.
    pub fn subject(&self) -> Option<InstanceKey> {
        Some(InstanceKey { server: self.server.clone()?, scope: self.instance.clone() })
    }

    pub fn because(self, reason: Option<Text>) -> Self {
        Self { reason, ..self }
    }

    pub fn by(self, by: Option<Text>) -> Self {
        Self { by, ..self }
    }
}

named_enum! {
    EventKind {
        Started = "started",
        Ready = "ready",
        Exited = "exited",
        StartFailed = "start_failed",
        /// The restart budget is spent.
        Failed = "failed",
        Restarting = "restarting",
        Evicted = "evicted",
        LinkLost = "link_lost",
        Reconnected = "reconnected",
        KeepaliveMissed = "keepalive_missed",
        Probed = "probed",
        BreakerOpened = "breaker_opened",
        BreakerHalfOpen = "breaker_half_open",
        BreakerClosed = "breaker_closed",
        BreakerHeld = "breaker_held",
        AtRisk = "at_risk",
        NeedsAuth = "needs_auth",
        RateLimited = "rate_limited",
        FleetFull = "fleet_full",
        CallCancelled = "call_cancelled",
        /// A server broke the protocol.
        ProtocolError = "protocol_error",
        SupervisorStarted = "supervisor_started",
        SupervisorStopped = "supervisor_stopped",
        UncleanEnd = "unclean_end",
        Reloaded = "reloaded",
        Upgraded = "upgraded",
        /// Trouble of our own, such as with the disk or an alert.
        Warning = "warning",
        /// From a later release.
        #[serde(other)]
        Other = "other",
    }
}

named_enum! {
    EvictionReason {
        OverCap = "over_cap",
        OverMemory = "over_memory",
        OverLimit = "over_limit",
        Idle = "idle",
        AgentLeft = "agent_left",
        Operator = "operator",
    }
}
