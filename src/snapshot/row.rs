//! One instance of a server, as the overview shows it.

use std::fmt;
use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::{Moment, Text, named_enum};

/// A server and its scope's key: a workspace's path, or an agent's id.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct InstanceKey {
    pub server: Text,
    pub scope: Option<Text>,
}

impl InstanceKey {
    pub fn shared(server: impl Into<Text>) -> Self {
        Self { server: server.into(), scope: None }
    }

    /// As the target of a command, a key with no scope means every instance of its server.
    pub fn covers(&self, other: &Self) -> bool {
        self.server == other.server && (self.scope.is_none() || self.scope == other.scope)
    }
}

impl fmt::Display for InstanceKey {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.scope {
            Some(scope) => write!(formatter, "{}@{scope}", self.server),
            None => self.server.fmt(formatter),
        }
    }
}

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
    }
}

named_enum! {
    #[derive(Default)]
    BreakerState {
        #[default]
        Closed = "closed",
        HalfOpen = "half_open",
        Open = "open",
        Held = "held",
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub key: InstanceKey,
    pub state: State,
    /// When `state` began.
    pub since: Moment,
    /// Why it is stopped, stopping, queued or draining: "evicted: idle for 10m".
    pub cause: Option<Text>,
    /// `stdio`, `http`, `sse` or `websocket`, once a link has been made.
    pub transport: Option<Text>,
    /// The revision that the server speaks, once known.
    pub protocol: Option<Text>,
    /// We run its process, as opposed to only connecting to it.
    pub owned: bool,
    pub pinned: bool,
    pub pid: Option<u32>,
    pub started: Option<Moment>,
    pub last_used: Option<Moment>,
    pub memory_bytes: Option<u64>,
    pub in_flight: usize,
    /// Calls that wait for a start, a slot or room in the fleet.
    pub waiting: usize,
    pub restarts: u64,
    pub reconnects: u64,
    /// Failed starts and early deaths in a row, and how many of them make it `failed`.
    pub failed_starts: (u32, u32),
    pub last_error: Option<Text>,
    /// The newest lines of its log, oldest first.
    pub log_tail: Vec<LogLine>,
    pub breaker: BreakerView,
    /// The breakers of single tools that are not closed.
    pub tool_breakers: Vec<(Text, BreakerView)>,
    pub keepalive: KeepaliveView,
    /// What the supervisor will do, read from its deadlines, soonest first.
    pub next: Vec<(Moment, Step)>,
    pub traffic: Traffic,
    pub impact: Option<Impact>,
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
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BreakerView {
    pub state: BreakerState,
    pub since: Moment,
    /// The end of the cooldown, or of the hold.
    pub until: Option<Moment>,
    /// What opened it: "3 failures in a row, the last: run_query timed out after 10s".
    pub cause: Option<Text>,
    pub hold: Option<Hold>,
    pub failures_in_a_row: u32,
    pub trials_running: u32,
    /// The trials that have passed, and how many close it.
    pub trials_passed: (u32, u32),
}

/// An operator's trip. Its times are on the wall clock, since it outlives a reboot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub server: Text,
    pub tool: Option<Text>,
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
    pub errors_in_a_row: u32,
}

impl Traffic {
    /// So many errors in a row put a server at risk, though its breaker counts none of them.
    pub const AT_RISK_ERRORS: u32 = 10;

    /// Rounded up, so that one error never reads as none. `None` if there was no call.
    pub fn error_percent(&self) -> Option<u64> {
        (self.calls > 0).then(|| self.errors.saturating_mul(100).div_ceil(self.calls))
    }
}

/// The calls that were refused or lost in the present spell of trouble.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Impact {
    pub since: Moment,
    pub calls: u64,
    pub agents: usize,
    /// The few agents that were hurt most, with their counts, worst first.
    pub worst: Vec<(Text, u64)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogLine {
    /// Goes up across all servers' logs.
    pub seq: u64,
    pub at: DateTime<Utc>,
    pub text: Text,
}
