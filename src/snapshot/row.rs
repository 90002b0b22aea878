//! One instance of a server, as the overview shows it.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::Diagnosis;
use super::{SharedCause, Symptom};
use crate::model::{
    AgentName, Cause, ErrorText, InstanceKey, Moment, ServerName, StopCause, Text, ToolName, named_enum,
};

named_enum! {
    #[derive(Default)]
    State {
        #[default]
        Stopped = "stopped",
        Queued = "queued",
        Starting = "starting",
        Ready = "ready",
        Unresponsive = "unresponsive",
        Reconnecting = "reconnecting",
        Backoff = "backoff",
        Failed = "failed",
        NeedsAuth = "needs_auth",
        Stopping = "stopping",
        Disabled = "disabled",
    } else Unknown = "unknown"
}

named_enum! {
    #[derive(Default)]
    BreakerState {
        #[default]
        Closed = "closed",
        HalfOpen = "half_open",
        Open = "open",
        Held = "held",
    } else Unknown = "unknown"
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub key: InstanceKey,
    pub state: State,
    /// When `state` began.
    pub since: Moment,
    /// Why it is stopped, stopping, queued or draining: "evicted: idle for 10m".
    pub cause: Option<StopCause>,
    /// It is queued only until other servers have finished starting or stopping.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_room: bool,
    /// `stdio`, `http`, `sse` or `websocket`, once a link has been made.
    pub transport: Option<Text>,
    /// The revision that the server speaks, once known.
    pub protocol: Option<Text>,
    /// Whether we run its process, as opposed to only connecting to it.
    pub owned: bool,
    /// Its server has `scope = "client"`.
    #[serde(default)]
    pub private: bool,
    pub pinned: bool,
    pub pid: Option<u32>,
    pub started: Option<Moment>,
    pub last_used: Option<Moment>,
    pub memory_bytes: Option<u64>,
    /// Its tree's use of the CPU over the last few seconds. One core is 100.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_percent: Option<u32>,
    /// When its last hang was looked at, and what was found. This stays until a call succeeds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub diagnosis: Option<(Moment, Diagnosis)>,
    pub in_flight: usize,
    /// Calls that wait for a start, a slot or room in the fleet.
    pub waiting: usize,
    pub restarts: u64,
    pub reconnects: u64,
    /// Failed starts and early deaths in a row, and how many of them make it `failed`.
    pub failed_starts: (u32, u32),
    pub last_error: Option<Cause>,
    /// This is the version that the server gave in its last handshake.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server_version: Option<Text>,
    /// The newest lines of its log, oldest first.
    pub log_tail: Vec<LogLine>,
    pub breaker: BreakerView,
    /// The breakers of single tools that are not closed.
    pub tool_breakers: Vec<(ToolName, BreakerView)>,
    pub keepalive: KeepaliveView,
    /// What the supervisor will do, read from its deadlines, soonest first.
    pub next: Vec<(Moment, Step)>,
    pub traffic: Traffic,
    pub impact: Option<Impact>,
    /// The worst symptom comes first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub symptoms: Vec<Symptom>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared_cause: Option<SharedCause>,
    /// These are the server's words for the last error, if its answers have opened a breaker.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error_text: Option<ErrorText>,
    /// This says how far a change of its process has come, while one is under way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollout: Option<Text>,
    /// This says why the file's settings were rolled back, while its server starts with earlier ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stale: Option<Text>,
    /// Its packages are resolved as their indexes stood at this time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pinned_to: Option<DateTime<Utc>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pin_ends: Option<DateTime<Utc>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollback_offer: Option<RollbackOffer>,
}

/// An `npx` or `uvx` server that used to start no longer does, although its settings have not changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RollbackOffer {
    /// `rollback` would pin it to this time.
    pub to: DateTime<Utc>,
    pub last_good_start: DateTime<Utc>,
    /// This lists the packages that differ from that start's, if they could be seen: "mcp 1.9.4 -> 2.0.0".
    pub differences: Option<Text>,
}

impl Row {
    pub fn when(&self, step: Step) -> Option<Moment> {
        self.next.iter().find(|(_, planned)| *planned == step).map(|(at, _)| *at)
    }
}

named_enum! {
    /// A thing that the supervisor does at a deadline.
    Step {
        Probe = "probe",
        /// The probe now under way is a miss, unless it is answered by then.
        Miss = "miss",
        /// The start or reconnection now under way has failed, unless it is done by then.
        StartTimeout = "start_timeout",
        Start = "start",
        Reconnect = "reconnect",
        HalfOpen = "half_open",
        EndHold = "end_hold",
        EndRateLimit = "end_rate_limit",
        EvictIdle = "evict_idle",
        /// The oldest waiting call is refused.
        QueueTimeout = "queue_timeout",
        /// The restart budget is refilled.
        Stable = "stable",
    } else Unknown = "unknown"
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BreakerView {
    pub state: BreakerState,
    pub since: Moment,
    /// The end of the cooldown, or of the hold.
    pub until: Option<Moment>,
    /// What opened it: "3 failures in a row, the last: run_query timed out after 10s".
    pub cause: Option<Cause>,
    pub hold: Option<Hold>,
    pub failures_in_a_row: u32,
    pub trials_running: u32,
    /// The trials that have passed, and how many close it.
    pub trials_passed: (u32, u32),
}

/// An operator's trip. Its times are on the wall clock, since it outlives a reboot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub server: ServerName,
    pub tool: Option<ToolName>,
    pub by: Text,
    pub reason: Option<Text>,
    pub at: DateTime<Utc>,
    pub until: Option<DateTime<Utc>>,
    /// It came from `drain`, so the server is not started at boot either.
    #[serde(default)]
    pub drained: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KeepaliveView {
    /// When a probe was last answered.
    pub last_ok: Option<Moment>,
    /// When it last answered anything, be it a probe, a call or the handshake.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_reply: Option<Moment>,
    pub last_rtt: Option<Duration>,
    pub misses: u32,
    pub max_misses: u32,
    /// The latest round trips, oldest first. `None` is a miss.
    pub trend: Vec<Option<Duration>>,
}

/// The last minute's calls. Errors include results with `isError`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    pub calls: u64,
    pub errors: u64,
    pub p95: Option<Duration>,
    /// These are not among `calls`.
    #[serde(default)]
    pub refused: u64,
    /// This is timed from each call's arrival, where `p95` is timed from its admission.
    #[serde(default)]
    pub p95_with_wait: Option<Duration>,
    pub errors_in_a_row: u32,
}

impl Traffic {
    /// In the first release, which knew no symptoms, so many errors in a row put a server at risk.
    pub const AT_RISK_ERRORS: u32 = 10;

    /// Counts the calls that got any answer, from the server or from us.
    pub fn answered(&self) -> u64 {
        self.calls.saturating_add(self.refused)
    }

    /// This takes in refusals, and is rounded up so that one error never reads as none. With no calls there is no rate.
    pub fn error_percent(&self) -> Option<u64> {
        let bad = self.errors.saturating_add(self.refused);
        (self.answered() > 0).then(|| bad.saturating_mul(100).div_ceil(self.answered()))
    }

    /// Gives the latency that agents saw. A supervisor of the first release does not time waits.
    pub fn agents_p95(&self) -> Option<Duration> {
        self.p95_with_wait.or(self.p95)
    }
}

/// The calls that were refused or lost since the present trouble began.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Impact {
    pub since: Moment,
    pub calls: u64,
    pub agents: usize,
    /// The few agents that were hurt most, with their counts, worst first.
    pub worst: Vec<(AgentName, u64)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogLine {
    /// This goes up across all servers' logs.
    pub seq: u64,
    pub at: DateTime<Utc>,
    pub text: Text,
}
