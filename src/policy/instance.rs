//! All that the policy knows of one instance. Its deadlines are read from this state, so they end with it.

use std::collections::VecDeque;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::breakers::Breakers;
use super::calls::Call;
use super::keepalive::Keepalive;
use super::lifecycle::{Departure, Then};
use super::operator::Errand;
use super::timed::Timed;
use super::{Action, CallId, Context, InstanceId, Life, Order};
use crate::config::{self, Scope};
use crate::model::{Cause, InstanceKey, Moment, StopCause, Text};
use crate::snapshot::{Event, EventKind};

#[derive(Debug, Serialize, Deserialize)]
pub struct Instance {
    pub id: InstanceId,
    pub key: InstanceKey,
    #[serde(skip)]
    pub settings: Arc<config::Server>,
    pub phase: Phase,
    pub since: Moment,
    pub generation: u64,
    /// Set once it is to stop. It takes no new call, and stops when those in flight have ended.
    pub departure: Option<Departure>,
    /// Takes no new call, so that it will be idle and can make room. Unlike a departure, this may be called off.
    pub yielding: bool,
    /// It is forgotten once it has stopped.
    pub retired: Option<Retirement>,
    pub connected: bool,
    pub tree: Option<Tree>,
    pub size: Size,
    pub budget: Budget,
    pub breakers: Breakers,
    pub keepalive: Keepalive,
    pub rate_limited_until: Option<Moment>,
    pub last_used: Option<Moment>,
    pub history: History,
    #[serde(skip)]
    pub work: Work,
    /// Where it stands in the policy's agenda: at or before its earliest deadline.
    #[serde(skip)]
    pub filed: Option<Moment>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    Stopped,
    /// Wants to start. Those who wait for room are served by `arrival`.
    Queued {
        arrival: u64,
        stage: QueueStage,
    },
    Starting,
    Ready,
    /// Its process or stdout has ended, and the cause is about to be reported.
    Dying,
    /// `attempt_at` is `None` once the attempt is under way.
    Reconnecting {
        attempt_at: Option<Moment>,
    },
    Stopping(Then),
    Backoff {
        until: Moment,
    },
    /// Its restart found no free room. Unlike in backoff, a call may start it.
    CrowdedOut {
        retry_at: Moment,
    },
    /// The restart budget is spent.
    Failed {
        retry_at: Option<Moment>,
    },
    NeedsAuth {
        retry_at: Option<Moment>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum QueueStage {
    Resolving,
    NeedsRoom,
    /// Room is on its way: only a teardown or other starts stand before it.
    Promised,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Retirement {
    /// Until another call asks for it.
    Unneeded,
    Unconfigured,
}

/// A process tree that we own, from the order to spawn it until it is gone.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Tree {
    pub pid: Option<u32>,
    pub spawned: Moment,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Size {
    pub measured: Option<u64>,
    /// `measured` was taken after this life's handshake, so the tree has done its first growing.
    pub settled: bool,
    /// Its last settled size, in this life or an earlier one; at first, a sibling's.
    pub known: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Budget {
    /// Failed starts and deaths since it last stayed up.
    pub failures: u32,
    pub last_start_failed: bool,
    /// When another server was last evicted for it.
    pub evicted_for_it: Option<Moment>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct History {
    pub restarts: u64,
    pub reconnects: u64,
    /// The next start replaces a process or link that failed, as opposed to one that was evicted.
    pub replacing: bool,
    pub linked: Option<Moment>,
    pub transport: Option<Text>,
    pub protocol: Option<Text>,
    pub cause: Option<StopCause>,
    pub last_error: Option<Cause>,
}

/// What never crosses an upgrade.
#[derive(Debug, Default)]
pub struct Work {
    pub running: Timed,
    pub waiting: VecDeque<Call>,
    /// Calls that were answered with a task or a question that is not finished yet.
    pub leases: Timed,
    pub errands: Vec<(u64, Errand)>,
    /// Goes up when a lost link is counted as a failure, so that the other calls that it ends are not.
    pub losses: u64,
    /// `Context::events` when the waiting calls were last looked at.
    pub events_seen: u64,
}

impl Instance {
    pub fn new(id: InstanceId, key: InstanceKey, settings: Arc<config::Server>, now: Moment) -> Self {
        Self {
            id,
            key,
            settings,
            phase: Phase::Stopped,
            since: now,
            generation: 0,
            departure: None,
            yielding: false,
            retired: None,
            connected: false,
            tree: None,
            size: Size::default(),
            budget: Budget::default(),
            breakers: Breakers::default(),
            keepalive: Keepalive::default(),
            rate_limited_until: None,
            last_used: None,
            history: History::default(),
            work: Work::default(),
            filed: None,
        }
    }

    pub fn life(&self) -> Life {
        Life { instance: self.id, generation: self.generation }
    }

    pub fn ticket(&self, number: u64) -> CallId {
        CallId { instance: self.id, number }
    }

    pub fn owned(&self) -> bool {
        self.settings.launch.command.is_some()
    }

    pub fn over_network(&self) -> bool {
        self.settings.launch.url.is_some()
    }

    /// Kept running with no call to ask for it.
    pub fn eager(&self) -> bool {
        self.settings.enabled && self.settings.start == config::Start::Eager && self.settings.scope == Scope::Shared
    }

    pub fn in_flight(&self) -> usize {
        self.work.running.len() + self.work.leases.len()
    }

    /// It has a process or a link, or is making one.
    pub fn alive(&self) -> bool {
        matches!(self.phase, Phase::Starting | Phase::Ready | Phase::Dying | Phase::Reconnecting { .. })
    }

    /// It has no process or link, and none is on the way.
    pub fn dormant(&self) -> bool {
        !self.alive() && !matches!(self.phase, Phase::Queued { .. } | Phase::Stopping(_))
    }

    pub fn enter(&mut self, cx: &mut Context, phase: Phase) {
        (self.phase, self.since) = (phase, cx.now);
        self.yielding = false;
        cx.fleet_changed = true;
    }

    pub fn order(&self, cx: &mut Context, order: Order) {
        cx.actions.push_back(Action::Order(self.life(), self.key.clone(), order));
    }

    pub fn log(&self, cx: &mut Context, kind: EventKind, message: impl Into<Cause>) {
        cx.record(Event::about(&self.key, kind, message));
    }
}
