//! The answers to queries. None of them holds a call's arguments or results.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::{AgentSymptom, BreakerState, Traffic};
use crate::model::{AgentName, ErrorText, InstanceKey, Moment, ServerName, Text, ToolName};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Detail {
    pub key: InstanceKey,
    pub window: BreakerWindow,
    /// The breaker's latest changes, oldest first.
    pub timeline: Vec<(Moment, BreakerState)>,
    /// The last few minutes in equal steps, oldest first.
    pub latency: Vec<LatencyStep>,
    /// Every tool that is listed or has been called.
    pub tools: Vec<ToolView>,
    /// The settings in effect, as config keys and their values.
    pub settings: Vec<(Text, Text)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BreakerWindow {
    pub length: Duration,
    pub calls: u64,
    pub failures: u64,
    pub opens_at_failures: u32,
    pub opens_at_rate: f64,
    pub opens_at_failures_in_a_row: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LatencyStep {
    pub start: Moment,
    pub calls: u64,
    pub errors: u64,
    pub p50: Option<Duration>,
    pub p95: Option<Duration>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ToolView {
    pub name: ToolName,
    pub calls: u64,
    pub errors: u64,
    pub p95: Option<Duration>,
    /// How its last failure ended, such as `timeout` or `isError`.
    pub last_error: Option<Text>,
    /// These are the words of that failure, if it had any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error_text: Option<ErrorText>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_ok: Option<Moment>,
}

impl ToolView {
    /// Gives the server's words for the last failure, or else how it ended. It is for operators' eyes alone.
    pub fn last_error_shown(&self) -> Option<&Text> {
        self.error_text.as_ref().map(ErrorText::for_operator).or(self.last_error.as_ref())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CallView {
    pub id: u64,
    pub instance: InstanceKey,
    pub agent: AgentName,
    pub method: Text,
    pub tool: Option<ToolName>,
    pub began: Moment,
    /// When it times out, or is refused if it still waits.
    pub deadline: Option<Moment>,
    /// `waiting`, `running`, `trial`, `asking` (its agent has a question to answer) or `task`.
    pub stage: Text,
}

impl CallView {
    /// Gives its tool as shown, or its method if it is no tool call.
    pub fn label(&self) -> Text {
        self.tool.as_ref().map_or_else(|| self.method.clone(), ToolName::shown)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AgentView {
    pub name: AgentName,
    /// Its open sessions and `connect` processes.
    pub connections: usize,
    pub in_flight: usize,
    pub calls: u64,
    pub errors: u64,
    pub refused: u64,
    pub last_seen: Option<Moment>,
    /// The servers that it has called.
    pub servers: Vec<ServerName>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub symptoms: Vec<AgentSymptom>,
    /// A hold on its calls to all servers comes first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub holds: Vec<AgentHold>,
    /// A supervisor of the first release does not count this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_minute: Option<Traffic>,
}

/// An operator's trip of one agent. Its times are on the wall clock, since it outlives a reboot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AgentHold {
    pub agent: AgentName,
    /// With no server, it covers the agent's calls to all of them.
    pub server: Option<ServerName>,
    pub by: Text,
    pub reason: Option<Text>,
    pub at: DateTime<Utc>,
    pub until: Option<DateTime<Utc>>,
}

impl AgentHold {
    /// Gives a clause such as "held on db by ann: filing duplicates".
    pub fn describe(&self) -> String {
        let place = self.server.as_ref().map(|server| format!(" on {server}")).unwrap_or_default();
        let reason = self.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        format!("held{place} by {}{reason}", self.by)
    }
}
