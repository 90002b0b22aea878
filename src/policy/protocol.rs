//! What goes into the policy, and what comes out.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::{AgentName, Cause, InstanceKey, Refusal, Text, ToolName};
use crate::snapshot::Event;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct InstanceId(pub(super) u64);

/// Stands for one call, lease or operator's errand. Whoever waits on it keeps the waker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallId {
    pub instance: InstanceId,
    pub number: u64,
}

/// One life of an instance, from resolving its command until its tree is gone. Reports from an earlier one are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Life {
    pub instance: InstanceId,
    pub generation: u64,
}

/// A request for an instance's attention.
#[derive(Clone, Debug)]
pub struct Demand {
    pub purpose: Purpose,
    pub agent: AgentName,
    pub method: Text,
    pub tool: Option<ToolName>,
    /// The agent holds a connection, so an instance private to it may hold its state.
    pub connected: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Call(CallKind),
    /// Needs only a ready link. It is no trial and counts for nothing.
    Link(Room),
    /// An operator's: starts the server whatever its breaker and backoff say.
    ForcedStart,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallKind {
    Fresh,
    /// Continues leased work, so it passes a drain, a hold or an open breaker while the lease lasts.
    FollowUp,
    /// A follow-up that blocks by design, and so has no `call_timeout` and is never a trial.
    Blocking,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Room {
    /// Start only if that evicts nobody.
    Free,
    Any,
}

#[derive(Debug, PartialEq)]
pub enum Admission {
    Admitted(CallId),
    /// An `Action::Decide` will follow.
    Waiting(CallId),
    Refused(Refusal),
}

/// How an admitted call ended, as its caller saw it.
#[derive(Clone, Debug, PartialEq)]
pub enum Completion {
    Answered,
    /// A result with `isError`, or JSON-RPC's internal error.
    AnsweredWithError,
    Cancelled,
    Failed(Trouble),
}

/// A fault of a link, in starting, probing or calling.
#[derive(Clone, Debug, PartialEq)]
pub struct Trouble {
    pub kind: TroubleKind,
    pub delivered: bool,
    pub detail: Cause,
}

impl Trouble {
    pub fn unreachable(detail: impl Into<Cause>) -> Self {
        Self { kind: TroubleKind::Unreachable, delivered: false, detail: detail.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TroubleKind {
    Unreachable,
    Lost,
    /// HTTP 5xx, or a reply that cannot be parsed.
    Broken,
    TooLarge,
    RateLimited(Duration),
    NeedsAuth,
    /// Any other refusal by HTTP.
    Rejected,
    /// It does not read what we send.
    Clogged,
}

#[derive(Debug, PartialEq)]
pub enum Settlement {
    Done,
    Refused(Refusal),
    /// Its process is dying. An `Action::Decide` will follow, once the cause is known.
    Deferred,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    Resolved,
    Spawned {
        pid: u32,
    },
    Linked {
        transport: Text,
        protocol: Text,
    },
    /// Resolving, spawning, connecting or reconnecting failed.
    StartFailed(Trouble),
    /// A network link dropped.
    LinkLost(Text),
    /// Its process or its stdout has ended. `Died` follows.
    Dying,
    Died(Cause),
    Probed {
        probe: u64,
        trouble: Option<Trouble>,
    },
    /// After `Order::Stop`: the whole tree has ended.
    Gone,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Order(Life, InstanceKey, Order),
    Decide(CallId, Decision),
    Record(Event),
    HoldsChanged,
    /// The instance is no more.
    Forget(InstanceId, InstanceKey),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    /// Expand its settings and find its program.
    Resolve,
    /// Spawn it, if it is ours, and link to it.
    Start,
    /// Replace the link, and keep the process.
    Reconnect,
    Probe(u64),
    ReplaceIdleConnections,
    Stop,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Admit,
    /// Ends a waiting call, or one in flight.
    Refuse(Refusal),
    /// An errand's result, in a sentence.
    Finish(Result<Text, Cause>),
}
