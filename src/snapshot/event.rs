//! Something that happened to a server or to the supervisor.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::Diagnosis;
use crate::model::{Cause, InstanceKey, InstanceName, KeptErrorText, ServerName, Text, ToolName, named_enum};

/// Serialises as a line of `events --json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// This and `at` are set when the event is recorded.
    pub seq: u64,
    pub at: DateTime<Utc>,
    /// An event of the supervisor's own has no server.
    pub server: Option<ServerName>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance: Option<InstanceName>,
    pub kind: EventKind,
    pub message: Cause,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<Text>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by: Option<Text>,
    /// What was found of the hang that led to a restart, or to the opening of a breaker.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub diagnosis: Option<Diagnosis>,
    /// This is set for a symptom or a breaker of one tool.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool: Option<ToolName>,
    /// These are the server's words for the error behind it, if the server has `error_text = "kept"`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<KeptErrorText>,
}

impl Event {
    pub fn new(kind: EventKind, message: impl Into<Cause>) -> Self {
        Self {
            seq: 0,
            at: DateTime::default(),
            server: None,
            instance: None,
            kind,
            message: message.into(),
            reason: None,
            by: None,
            diagnosis: None,
            tool: None,
            error: None,
        }
    }

    pub fn about(key: &InstanceKey, kind: EventKind, message: impl Into<Cause>) -> Self {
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
        /// An operator has held an agent. The event names a server if the hold is on that one alone.
        AgentHeld = "agent_held",
        AgentReleased = "agent_released",
        /// A symptom has begun. Its kind is the event's `reason`.
        AtRisk = "at_risk",
        /// A symptom or a spell of other trouble has ended. Its `reason` is the symptom's kind, or the kind of the
        /// worst event in the spell.
        Recovered = "recovered",
        NeedsAuth = "needs_auth",
        RateLimited = "rate_limited",
        FleetFull = "fleet_full",
        /// An agent was not offered a private server.
        LeftOut = "left_out",
        CallCancelled = "call_cancelled",
        /// An operator made a call.
        Called = "called",
        ToolsChanged = "tools_changed",
        /// A server broke the protocol.
        ProtocolError = "protocol_error",
        SupervisorStarted = "supervisor_started",
        SupervisorStopped = "supervisor_stopped",
        UncleanEnd = "unclean_end",
        Reloaded = "reloaded",
        /// New settings did not start, so the server goes on with its earlier ones.
        RolledBack = "rolled_back",
        /// An operator's `rollback` has pinned a server's packages to a time.
        Pinned = "pinned",
        PinEnded = "pin_ended",
        Upgraded = "upgraded",
        /// An operator sent a test alert.
        AlertTest = "alert_test",
        /// Trouble of our own, such as with the disk or an alert.
        Warning = "warning",
    } else Other = "other"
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
