//! The values that go into the policy and come out of it.

use std::time::Duration;

use crate::model::{AgentName, Cause, InstanceKey, Moment, Refusal, Text, ToolName};
use crate::snapshot::Event;

/// Numbers an instance for as long as it exists. No number is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct InstanceId(pub(super) u64);

/// Identifies one call, lease or operator's request until it is settled or the policy ends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallId {
    pub instance: InstanceId,
    pub number: u64,
}

/// One life of an instance, which lasts from resolving its command until its tree is gone. Reports from an earlier life
/// are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Life {
    pub instance: InstanceId,
    pub generation: u64,
}

/// Says who wants to use an instance, and for what.
#[derive(Clone, Debug)]
pub struct AdmissionRequest {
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
    /// The supervisor needs only a ready link, as for fetching a list. This is never a breaker's trial and is not
    /// counted.
    Link(Room),
    /// An operator asks for the server to start, whatever its breaker and backoff say.
    ForcedStart,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallKind {
    /// The call begins new work.
    Fresh,
    /// The call continues leased work, so it passes a drain, a hold or an open breaker while the lease lasts.
    FollowUp,
    /// The call is a follow-up that blocks by design, so it has no `call_timeout` and is never a trial.
    Blocking,
    /// An operator's call passes holds and breakers, and moves none.
    Forced,
    /// The call is sent at once to a server that is ready, or not at all.
    Canary,
}

/// Says what room in the fleet may be used to start a server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Room {
    /// The server starts only if that evicts nobody.
    Free,
    /// Other servers may be evicted for it.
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
    /// The answer was a result with `isError`, or JSON-RPC's internal error.
    AnsweredWithError,
    Cancelled,
    Failed(InstanceError),
}

/// Describes a failure to start, probe or call an instance.
#[derive(Clone, Debug, PartialEq)]
pub struct InstanceError {
    pub kind: InstanceErrorKind,
    /// The request may have reached the server.
    pub delivered: bool,
    pub detail: Cause,
}

impl InstanceError {
    pub fn unreachable(detail: impl Into<Cause>) -> Self {
        Self { kind: InstanceErrorKind::Unreachable, delivered: false, detail: detail.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InstanceErrorKind {
    /// No connection or process could be made.
    Unreachable,
    /// The link ended before the answer came.
    Lost,
    /// The server answered with HTTP 5xx, or with a reply that cannot be parsed.
    BadReply,
    TooLarge,
    /// The server asks to be left alone for this long.
    RateLimited(Duration),
    NeedsAuth,
    /// The server wants a new token, and the issuer of our login is down.
    IssuerDown,
    /// The server refused the request with some other HTTP status.
    Rejected,
    /// The server does not read what we send.
    NotReading,
}

/// Tells the caller of `settle` what is left for it to do.
#[derive(Debug, PartialEq)]
pub enum Settlement {
    Done,
    Refused(Refusal),
    /// The server's process is dying. An `Action::Decide` will follow, once the cause is known.
    Deferred,
}

/// What the supervisor has seen of an instance's process or link.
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
    StartFailed(InstanceError),
    /// The server has asked to be left alone for this long, in answer to something that was no call or probe.
    RateLimited(Duration),
    /// A network link dropped.
    LinkLost(Text),
    /// The process or its stdout has ended. `Died` follows.
    Dying,
    Died(Cause),
    Probed {
        probe: u64,
        error: Option<InstanceError>,
    },
    /// The whole tree has ended. This answers `Order::Stop`.
    Gone,
}

/// What the supervisor must do. Actions are to be carried out in the order in which they are given.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Order(Life, InstanceKey, Order),
    /// This second life is now its instance's first, and the calls that are admitted from here on go to its link.
    Switch(Life, InstanceKey),
    Decide(CallId, Decision),
    Record(Event),
    /// A call to a process of ours has timed out, or it has missed a probe. Its tree must be looked at before that call
    /// is cancelled or the tree is stopped.
    Diagnose(InstanceId, InstanceKey, HangReport),
    /// The holds must be stored again.
    HoldsChanged,
    /// The instance no longer exists, so whatever is kept for it can be dropped.
    Forget(InstanceId, InstanceKey),
}

/// What the policy knows of a call that timed out, or of a probe that was missed.
#[derive(Clone, Debug, PartialEq)]
pub struct HangReport {
    pub tool: Option<ToolName>,
    /// When the call began or, for a probe, when the server was last heard from.
    pub since: Moment,
    pub last_heard: Moment,
    /// Other calls ran at some time since then.
    pub has_other_calls: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    /// Expand the server's settings and find its program.
    Resolve,
    /// Do the same for a second life of the instance, and leave the first as it is.
    ResolveSecond,
    /// Spawn the server if it has a command, and link to it.
    Start,
    /// Replace the link, and keep the process.
    Reconnect,
    /// Send a probe, and give this number back in `Report::Probed`.
    Probe(u64),
    ReplaceIdleConnections,
    /// Close the link and end the tree. `Report::Gone` must follow.
    Stop,
}

/// The policy's answer to a call or an operator's request that had to wait.
#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Admit,
    /// Ends a waiting call, or one in flight.
    Refuse(Refusal),
    /// Ends an operator's request, with a sentence that gives its result.
    Finish(Result<Text, Cause>),
}
