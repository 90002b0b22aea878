//! The state of one instance. Its deadlines are worked out from this state, so none can outlive its reason.

use std::sync::Arc;

use super::breakers::Breakers;
use super::call_table::CallTable;
use super::keepalive::Keepalive;
use super::lifecycle::{AfterStop, PendingStop};
use super::load::ServingTime;
use super::operator::OperatorRequest;
use super::room_queue::RoomEntry;
use super::trial::Change;
use super::wait_queue::WaitQueue;
use super::waiting::WaitConditions;
use super::{Action, CallId, Context, InstanceId, Life, Order};
use crate::config::{self, Scope};
use crate::model::{Cause, InstanceKey, Moment, StopCause, Text};
use crate::snapshot::{Event, EventKind};

#[derive(Debug)]
pub struct Instance {
    pub id: InstanceId,
    pub key: InstanceKey,
    pub settings: Arc<config::Server>,
    pub phase: Phase,
    /// The present phase began at this time.
    pub since: Moment,
    /// This numbers its present life.
    pub generation: u64,
    /// This is set once the instance is to stop. It then takes no new call, and stops when those in flight have ended.
    pub pending_stop: Option<PendingStop>,
    /// The instance takes no new call, so that it will become idle and can be evicted. The fleet's plan sets and clears
    /// this.
    pub making_room: bool,
    /// While this is set, the instance is forgotten as soon as it has stopped.
    pub retired: Option<Retirement>,
    /// An agent that holds a connection has used it.
    pub connected: bool,
    pub tree: Option<OwnedTree>,
    pub size: MemorySize,
    pub budget: RestartBudget,
    pub breakers: Breakers,
    pub keepalive: Keepalive,
    pub rate_limited_until: Option<Moment>,
    pub last_used: Option<Moment>,
    pub history: History,
    pub change: Change,
    pub work: OpenWork,
    pub room: RoomEntry,
    /// This is its entry in `Policy::deadlines`, which is at or before its earliest deadline.
    pub scheduled_at: Option<Moment>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Stopped,
    /// It wants to start. Instances that wait for room are served in the order of `arrival`.
    Queued {
        arrival: u64,
        stage: QueueStage,
    },
    Starting,
    Ready,
    /// Its process or stdout has ended, and the cause is about to be reported.
    Dying,
    /// Its link is being replaced. `attempt_at` is `None` once the attempt is under way.
    Reconnecting {
        attempt_at: Option<Moment>,
    },
    Stopping(AfterStop),
    /// It has failed, and calls are refused until it is restarted.
    Backoff {
        until: Moment,
    },
    /// Its restart found no free room. Unlike in backoff, a call may start it.
    RestartNeedsRoom {
        retry_at: Moment,
    },
    /// The restart budget is spent.
    Failed {
        retry_at: Option<Moment>,
    },
    /// The server refused our credential as it started.
    NeedsAuth {
        retry_at: Option<Moment>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum QueueStage {
    Resolving,
    NeedsRoom,
    /// Room is on its way. Only a teardown or other starts stand before it.
    Promised,
    /// It has room, and waits for the first start of its command to reach a handshake.
    AwaitsSibling,
}

/// Why an instance is to be forgotten.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Retirement {
    /// Nobody needs it. A new call takes this back.
    Unneeded,
    /// The config no longer has its server, or has changed its scope.
    Unconfigured,
}

/// A process tree that we own, from the order to spawn it until it is gone.
#[derive(Clone, Copy, Debug)]
pub struct OwnedTree {
    pub pid: Option<u32>,
    pub spawned: Moment,
}

/// The memory of an instance's tree, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemorySize {
    /// This is the latest measurement of the present tree.
    pub measured: Option<u64>,
    /// `measured` was taken after this life's handshake, so the tree has done its first growing.
    pub measured_when_ready: bool,
    /// This is the last size that was measured when it was ready, in this life or an earlier one. A new instance begins
    /// with that of its server's largest.
    pub known: Option<u64>,
    /// It was within the fleet's whole budget when it was ready, and has since grown past it.
    pub has_outgrown_budget: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct RestartBudget {
    /// This counts failed starts and deaths since it last stayed up for `stable_after`.
    pub failures: u32,
    pub last_start_failed: bool,
    /// Another server was last evicted to make room for this one at this time.
    pub last_evicted_another: Option<Moment>,
}

/// What has happened to an instance across its lives.
#[derive(Debug, Default)]
pub struct History {
    pub restarts: u64,
    pub reconnects: u64,
    /// The next start replaces a process or link that failed, as opposed to one that was evicted.
    pub replacing: bool,
    /// Its latest start ended in a handshake at this time. A reconnect does not move it.
    pub linked: Option<Moment>,
    pub transport: Option<Text>,
    pub protocol: Option<Text>,
    pub cause: Option<StopCause>,
    pub last_error: Option<Cause>,
}

/// The work that an instance has open. None of it crosses an upgrade.
#[derive(Debug, Default)]
pub struct OpenWork {
    pub running: CallTable,
    pub waiting: WaitQueue,
    /// These calls wait for a place under their agent's `max_in_flight`, and not yet for this instance.
    pub agent_limited: CallTable,
    /// These calls were answered with a task or a question that is not finished yet.
    pub leases: CallTable,
    /// Operators wait for these. Each is under the number of its `CallId`.
    pub operator_requests: Vec<(u64, OperatorRequest)>,
    /// This goes up when a lost link is counted as a failure, so that the other calls that it ends are not.
    pub losses: u64,
    /// A call last came at this time while its remote server was out of reach.
    pub last_wanted: Option<Moment>,
    /// These held when all the waiting calls were last looked at.
    pub conditions_seen: Option<WaitConditions>,
    /// This is the number of the latest canary, which may still be among `running`.
    pub last_canary: Option<u64>,
    pub serving: ServingTime,
}

impl Instance {
    pub fn new(id: InstanceId, key: InstanceKey, settings: Arc<config::Server>, now: Moment) -> Self {
        Self {
            id,
            key,
            change: Change::new(settings.clone()),
            settings,
            phase: Phase::Stopped,
            since: now,
            generation: 0,
            pending_stop: None,
            making_room: false,
            retired: None,
            connected: false,
            tree: None,
            size: MemorySize::default(),
            budget: RestartBudget::default(),
            breakers: Breakers::default(),
            keepalive: Keepalive::default(),
            rate_limited_until: None,
            last_used: None,
            history: History::default(),
            work: OpenWork::default(),
            room: RoomEntry::default(),
            scheduled_at: None,
        }
    }

    pub fn life(&self) -> Life {
        Life { instance: self.id, generation: self.generation }
    }

    pub fn call_id(&self, number: u64) -> CallId {
        CallId { instance: self.id, number }
    }

    /// Returns true if we run the server's process ourselves.
    pub fn owned(&self) -> bool {
        self.settings.launch.command.is_some()
    }

    pub fn over_network(&self) -> bool {
        self.settings.launch.url.is_some()
    }

    /// Returns true if it is kept running with no call to ask for it.
    pub fn eager(&self) -> bool {
        self.settings.enabled && self.settings.start == config::Start::Eager && self.settings.scope == Scope::Shared
    }

    pub fn in_flight(&self) -> usize {
        self.running_calls() + self.work.leases.len()
    }

    /// Returns true if it has a process or a link, or is making one.
    pub fn alive(&self) -> bool {
        matches!(self.phase, Phase::Starting | Phase::Ready | Phase::Dying | Phase::Reconnecting { .. })
    }

    /// Returns true if it has no process or link, and none is on the way.
    pub fn inactive(&self) -> bool {
        !self.alive() && !matches!(self.phase, Phase::Queued { .. } | Phase::Stopping(_))
    }

    pub fn enter(&mut self, cx: &mut Context, phase: Phase) {
        self.phase = phase;
        self.since = cx.now;
        self.making_room = false;
        cx.fleet_changed = true;
    }

    pub fn order(&self, cx: &mut Context, order: Order) {
        cx.actions.push_back(Action::Order(self.life(), self.key.clone(), order));
    }

    pub fn record(&self, cx: &mut Context, kind: EventKind, message: impl Into<Cause>) {
        cx.record(Event::about(&self.key, kind, message));
    }
}
