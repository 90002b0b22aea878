//! What an operator can ask of the supervisor, and what comes back.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use super::{
    AgentView, CallOutput, CallView, Detail, Event, EventKind, HistoryQuery, HistoryReply, ListedTool, LogLine,
    ToolCall,
};
use crate::model::{AgentEnvironment, AgentName, InstanceKey, ServerName, Text, ToolName};

/// Commands are grouped by who handles them. The grouping does not show on the control socket.
///
/// A `target` with no scope means every instance of its server. Each command is answered when it is done.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Command {
    Server(ServerCommand),
    Query(Query),
    Daemon(DaemonCommand),
    Check(CheckCommand),
    Alerts(AlertsCommand),
}

/// An operator acts on servers or calls. The supervisor handles these.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ServerCommand {
    Probe {
        target: InstanceKey,
    },
    Trip {
        server: ServerName,
        tool: Option<ToolName>,
        reason: Option<Text>,
        duration: Option<Duration>,
    },
    Reset {
        server: ServerName,
        tool: Option<ToolName>,
    },
    Evict {
        target: InstanceKey,
        force: bool,
    },
    Restart {
        target: InstanceKey,
        force: bool,
    },
    Drain {
        server: ServerName,
        reason: Option<Text>,
        duration: Option<Duration>,
    },
    Cancel {
        call: u64,
    },
    Call(ToolCall),
    // These are commands of their own, so that no older supervisor can take one for a trip or a reset of the server.
    TripAgent {
        agent: AgentName,
        server: Option<ServerName>,
        reason: Option<Text>,
        duration: Option<Duration>,
    },
    ResetAgent {
        agent: AgentName,
        server: Option<ServerName>,
    },
    /// Pins a server's package indexes to `to`, or else to its last known good time, and restarts it.
    Rollback {
        server: ServerName,
        to: Option<DateTime<Utc>>,
        duration: Option<Duration>,
    },
    EndRollback {
        server: ServerName,
    },
}

/// A query changes nothing, so a client may safely ask it again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Query {
    Logs { target: InstanceKey, after: Option<u64> },
    Events(EventQuery),
    Detail { target: InstanceKey },
    Tools { target: InstanceKey },
    Calls,
    Agents,
    History(HistoryQuery),
}

/// These concern the whole process, and the daemon takes them one at a time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DaemonCommand {
    /// This is `ReloadWith` no option, in the form that every release understands.
    Reload,
    ReloadWith(ReloadOptions),
    Stop,
    Upgrade {
        wait: Duration,
    },
}

/// The alerter handles these.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AlertsCommand {
    TestAlerts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReloadOptions {
    /// The answer says what would change, and nothing does.
    pub dry_run: bool,
    /// The answer comes before the verdicts on new settings.
    pub no_wait: bool,
    /// New settings stay even if they do not start.
    pub force: bool,
}

/// These try settings that are not in force, outside the fleet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckCommand {
    Check(Check),
}

/// Probes a server that runs as `config` now describes it, or else starts a throwaway copy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Check {
    pub server: ServerName,
    pub config: std::path::PathBuf,
    pub folder: Option<std::path::PathBuf>,
    /// A copy is started even if the server runs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fresh: bool,
    /// This stands in for an agent's, if the server has `environment = "agent"`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub environment: Option<AgentEnvironment>,
}

impl Command {
    pub fn is_query(&self) -> bool {
        matches!(self, Self::Query(_))
    }
}

macro_rules! into_command {
    ($($group:ident($kind:ty)),+) => {
        $(impl From<$kind> for Command {
            fn from(command: $kind) -> Self {
                Self::$group(command)
            }
        })+
    };
}

into_command!(Server(ServerCommand), Query(Query), Daemon(DaemonCommand), Check(CheckCommand), Alerts(AlertsCommand));

/// Matches are returned oldest first: the oldest `limit` of them if `after` is set, otherwise the newest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EventQuery {
    pub server: Option<ServerName>,
    pub kind: Option<EventKind>,
    /// Unless this is empty, an event must be of one of these kinds. The first release knows only `kind`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kinds: Vec<EventKind>,
    pub since: Option<DateTime<Utc>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<DateTime<Utc>>,
    pub after: Option<u64>,
    pub before: Option<u64>,
    pub limit: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    /// What was done, a sentence to a line.
    Done(Vec<Text>),
    Logs(Vec<LogLine>),
    Events(Vec<Event>),
    Detail(Box<Detail>),
    Calls(Vec<CallView>),
    Agents(Vec<AgentView>),
    History(HistoryReply),
    Tools(Vec<ListedTool>),
    Called(CallOutput),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CommandError {
    pub lines: Vec<Text>,
    /// The request or the config was wrong (exit status 2), as opposed to the attempt having failed (1).
    pub misuse: bool,
}

impl CommandError {
    pub fn failed(message: impl std::fmt::Display) -> Self {
        Self { lines: message.to_string().lines().map(Text::new).collect(), misuse: false }
    }

    pub fn misuse(message: impl std::fmt::Display) -> Self {
        Self { misuse: true, ..Self::failed(message) }
    }
}

impl std::fmt::Display for CommandError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.lines.join("\n"))
    }
}

impl std::error::Error for CommandError {}

pub type Answer = Result<Reply, CommandError>;

#[derive(Debug)]
pub struct Request<C = Command> {
    pub command: C,
    /// The account that asked. Over a socket, the supervisor's side sets it from the peer's credentials.
    pub by: Text,
    pub reply: oneshot::Sender<Answer>,
}

/// Sends commands to a supervisor, wherever it is.
#[derive(Clone, Debug)]
pub struct Commander {
    requests: mpsc::Sender<Request>,
    by: Text,
}

impl Commander {
    pub fn channel(by: Text) -> (Self, mpsc::Receiver<Request>) {
        let (requests, receiver) = mpsc::channel(64);
        (Self { requests, by }, receiver)
    }

    pub fn on_behalf_of(&self, by: Text) -> Self {
        Self { requests: self.requests.clone(), by }
    }

    pub async fn ask(&self, command: impl Into<Command>) -> Answer {
        let command = command.into();
        let gone = || CommandError::failed("the supervisor went away before it answered");
        let (reply, answer) = oneshot::channel();
        self.requests.send(Request { command, by: self.by.clone(), reply }).await.map_err(|_| gone())?;
        answer.await.map_err(|_| gone())?
    }
}
