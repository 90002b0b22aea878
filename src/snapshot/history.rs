//! Questions about the past, and their answers. A supervisor, a state folder and a replay file all answer them alike.
//!
//! A query refuses fields that it does not know, so that an older supervisor cannot misread a newer one.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::{DiagnosisKind, Event, LogLine, Snapshot};
use crate::model::{AgentName, Cause, ErrorText, InstanceKey, Outcome, Reason, ServerName, Text, ToolName};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum HistoryQuery {
    /// This is answered by `HistoryReply::Frame`.
    Frame(Seek),
    /// This is answered by `HistoryReply::Calls`.
    Calls(CallQuery),
    /// This is answered by `HistoryReply::Calls`, with one call or none.
    Call {
        id: u64,
    },
    /// This counts each agent's calls exactly, even those of a flood.
    Totals(CallFilter),
    /// This lists the newest `limit` incidents that overlap the period, oldest first.
    Incidents {
        period: Period,
        server: Option<ServerName>,
        limit: usize,
    },
    /// This is answered by `HistoryReply::Timeline`.
    Incident {
        id: u64,
    },
    Uptime {
        since: DateTime<Utc>,
        until: DateTime<Utc>,
    },
    /// This divides the `span` before `until` into at most `steps` steps of one round length. The last one holds
    /// `until`, and may not be full yet. With no server, it covers the fleet.
    Chart {
        server: Option<ServerName>,
        until: DateTime<Utc>,
        span: Duration,
        steps: usize,
    },
    /// This gives the next piece of a replay file. The first has no cursor.
    Export {
        since: DateTime<Utc>,
        until: DateTime<Utc>,
        cursor: Option<ExportCursor>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HistoryReply {
    /// There is no frame if no supervisor ran at that time, or if there is nothing further in that direction.
    Frame(Option<Box<PastFrame>>),
    Calls(CallPage),
    Totals(Vec<AgentTotals>),
    Incidents(Vec<Incident>),
    Timeline(Box<Timeline>),
    Uptime(Vec<Uptime>),
    Chart(Vec<ChartStep>),
    Export(ExportPiece),
}

/// Both ends are included, and a missing end is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Period {
    pub since: Option<DateTime<Utc>>,
    pub until: Option<DateTime<Utc>>,
}

/// Says which moment of the past is wanted. All but `At` pass over the time in which no supervisor ran.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Seek {
    At(DateTime<Utc>),
    /// This finds that time or, if no supervisor ran then, the last moment before it at which one did.
    AtOrBefore(DateTime<Utc>),
    AtOrAfter(DateTime<Utc>),
    /// A change is one of a state, a breaker, a symptom or a cause, or an event.
    ChangeBefore(DateTime<Utc>),
    ChangeAfter(DateTime<Utc>),
    /// This finds the first moment of the incident that began last before this time.
    IncidentBefore(DateTime<Utc>),
    IncidentAfter(DateTime<Utc>),
    /// This finds the last moment that was recorded.
    End,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PastFrame {
    /// Its `wall` is the time that was found, which the next seek should start from.
    pub snapshot: Snapshot,
    /// After a seek to an incident, this is the incident's id and the instance that it began with.
    pub incident: Option<(u64, InstanceKey)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CallFilter {
    /// This leaves out the calls whose outcome is `ok`.
    pub failed: bool,
    pub server: Option<ServerName>,
    pub agent: Option<AgentName>,
    pub tool: Option<ToolName>,
    pub period: Period,
}

/// Matches are returned oldest first: the oldest `limit` of them if `after` is set, otherwise the newest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CallQuery {
    pub filter: CallFilter,
    /// This and `before` are a `seq` of an earlier answer.
    pub after: Option<u64>,
    pub before: Option<u64>,
    pub limit: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CallPage {
    pub calls: Vec<PastCall>,
    /// This many more calls matched among those listed, but came in a flood and were only counted.
    pub counted_only: u64,
    /// The search got as far as this `seq`. A follower sends it as its next `after`.
    pub last_seq: u64,
    /// This says why the newest calls are missing, if they could not be stored.
    pub warning: Option<Text>,
}

/// A call that has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PastCall {
    /// This is its place in the history, for paging.
    pub seq: u64,
    pub id: u64,
    /// This is when it ended.
    pub at: DateTime<Utc>,
    /// This is `None` if the call named no server.
    pub instance: Option<InstanceKey>,
    pub agent: AgentName,
    pub method: Text,
    pub tool: Option<ToolName>,
    pub outcome: Outcome,
    pub reason: Option<Reason>,
    pub delivered: bool,
    /// This is the code of a JSON-RPC error.
    pub code: Option<i64>,
    pub waited: Duration,
    pub took: Duration,
    /// This is what we told its agent of `reason`. It can quote stderr, so a viewer does not get it.
    pub sentence: Option<Text>,
    pub error: Option<ErrorText>,
    /// This is 32 hexadecimal digits.
    pub trace_id: Option<Text>,
}

impl PastCall {
    /// Gives its tool as shown, or its method if it is no tool call.
    pub fn label(&self) -> Text {
        self.tool.as_ref().map_or_else(|| self.method.clone(), ToolName::shown)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AgentTotals {
    pub name: AgentName,
    pub calls: u64,
    pub ok: u64,
}

/// A spell in which a server was blocked or at risk, with those that came soon after it or shared its cause.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    pub id: u64,
    pub from: DateTime<Utc>,
    /// This is `None` while it lasts.
    pub to: Option<DateTime<Utc>>,
    /// The server that it began with comes first.
    pub servers: Vec<ServerName>,
    pub cause: Cause,
    /// It was nothing but operators' holds.
    pub planned: bool,
    /// This counts the calls that did not succeed, from the first error that led to it.
    pub calls: u64,
    /// These are the agents that were hurt most, with their counts, worst first.
    pub agents: Vec<(AgentName, u64)>,
}

impl Incident {
    pub fn length(&self, now: DateTime<Utc>) -> Duration {
        (self.to.unwrap_or(now) - self.from).to_std().unwrap_or_default()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timeline {
    pub incident: Incident,
    /// These are the latest reloads, upgrades, starts and changes of tools in the hour before it.
    pub changes: Vec<Event>,
    pub versions: Vec<VersionChange>,
    /// These are its servers' events and the supervisor's own. A long incident has only its first and its last ones.
    pub events: Vec<Event>,
    pub events_left_out: u64,
    /// This is the first call that did not succeed.
    pub first_failure: Option<PastCall>,
    /// This is what each server wrote around the start of its trouble. It is empty for a viewer.
    pub stderr: Vec<(InstanceKey, Vec<LogLine>)>,
    /// It ended only because its supervisor did, or the recording.
    pub was_cut_short: bool,
}

impl Timeline {
    /// Gives the lines that say why it happened. A hang is diagnosed after its incident has begun, so that finding comes
    /// from the events.
    pub fn causes(&self) -> impl Iterator<Item = String> {
        let finding = self.events.iter().find_map(|event| {
            let diagnosis = event.diagnosis.as_ref().filter(|diagnosis| diagnosis.kind != DiagnosisKind::Unknown)?;
            Some(format!("diagnosis of {}: {}", event.server.as_ref()?, diagnosis.message))
        });
        [self.incident.cause.in_full().to_string()].into_iter().chain(finding)
    }
}

/// A server gave another version in its handshake than it had earlier in the hour.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VersionChange {
    pub server: ServerName,
    pub before: Text,
    pub after: Text,
}

/// How one server spent a period. The four durations do not overlap, and the rest of the period was healthy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Uptime {
    pub name: ServerName,
    pub calls: u64,
    pub ok: u64,
    pub cancelled: u64,
    pub blocked: Duration,
    pub at_risk: Duration,
    pub held: Duration,
    pub unknown: Duration,
    pub incidents: u64,
}

impl Uptime {
    /// Gives the share of calls that succeeded, leaving out those that were cancelled.
    pub fn availability(&self) -> Option<f64> {
        let calls = self.calls.saturating_sub(self.cancelled);
        (calls > 0).then(|| self.ok as f64 / calls as f64)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ChartStep {
    pub start: DateTime<Utc>,
    /// This is false for a gap, in which no supervisor ran.
    pub is_known: bool,
    pub calls: u64,
    /// This counts the calls that were answered with an error, failed or were refused.
    pub errors: u64,
    /// Latencies include waiting, and are high by at most a tenth.
    pub p50: Option<Duration>,
    pub p95: Option<Duration>,
    /// This is the mean, where 100 is one core.
    pub cpu_percent: Option<f64>,
    /// This is the peak.
    pub memory_bytes: Option<u64>,
    /// This counts the exits and restarts of servers, and the starts of the supervisor.
    pub restarts: u32,
    /// This counts reloads and upgrades.
    pub reloads: u32,
}

/// Says how far an export has got. Only the reader that gave it out knows what it means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ExportCursor {
    pub part: usize,
    pub after: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExportPiece {
    /// This is the version of the replay format that the lines are in.
    pub version: u32,
    pub lines: Vec<String>,
    /// The last piece has no cursor.
    pub next: Option<ExportCursor>,
}

impl HistoryReply {
    /// Drops the words of servers' errors. This names every variant, so that a new one must be thought about.
    pub fn withhold_error_text(&mut self) {
        match self {
            Self::Frame(frame) => frame.iter_mut().for_each(|frame| frame.snapshot.withhold_error_text()),
            Self::Calls(page) => page.calls.iter_mut().for_each(|call| call.error = None),
            Self::Timeline(timeline) => {
                timeline.first_failure.iter_mut().for_each(|call| call.error = None);
                timeline.changes.iter_mut().chain(&mut timeline.events).for_each(Event::withhold_error_text);
            }
            Self::Totals(_) | Self::Incidents(_) | Self::Uptime(_) | Self::Chart(_) | Self::Export(_) => {}
        }
    }
}

impl From<HistoryQuery> for super::Command {
    fn from(query: HistoryQuery) -> Self {
        super::Query::History(query).into()
    }
}
