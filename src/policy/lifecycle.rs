//! An instance's life: starting, reconnecting, departing and stopping.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::breaker::Origin;
use super::instance::{Instance, Phase, QueueStage, Tree};
use super::{Context, Order, Purpose, Report};
use crate::model::{Cause, Reason, StopCause, Text, units};
use crate::snapshot::{Event, EventKind, EvictionReason};

/// Reconnects are free, but a link that drops at once is not made again at once.
const RECONNECT_GAP: Duration = Duration::from_millis(250);

/// Why an instance is to give up its process or its link.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Departure {
    /// Too many probes were missed.
    Unresponsive,
    /// A new connection to it failed.
    Unreachable(Text),
    /// It answers probes, but two trials in a row timed out.
    Hung,
    Restart {
        detail: Text,
        by: Option<Text>,
    },
    Eviction {
        reason: EvictionReason,
        detail: Text,
        by: Option<Text>,
    },
    /// The supervisor is stopping, or the config no longer has it.
    Dismissed(Text),
}

impl Departure {
    pub fn eviction(reason: EvictionReason, detail: impl Into<Text>) -> Self {
        Self::Eviction { reason, detail: detail.into(), by: None }
    }

    /// It concerns the link, and ends if the link recovers or is replaced.
    pub fn can_be_called_off(&self) -> bool {
        matches!(self, Self::Unresponsive | Self::Unreachable(_))
    }

    pub fn is_failure(&self) -> bool {
        self.weight() <= Self::Hung.weight()
    }

    /// Of two reasons to depart, the weightier stands.
    fn weight(&self) -> u8 {
        match self {
            Self::Unresponsive | Self::Unreachable(_) => 0,
            Self::Hung => 1,
            Self::Eviction { reason: EvictionReason::OverLimit, .. } => 2,
            Self::Restart { .. } => 3,
            Self::Eviction { .. } => 4,
            Self::Dismissed(_) => 5,
        }
    }

    pub fn describe(&self) -> StopCause {
        StopCause::Other(match self {
            Self::Unresponsive => "it has stopped answering probes".into(),
            Self::Hung => "two trial calls in a row timed out".into(),
            Self::Eviction { detail, .. } => return StopCause::Evicted(detail.clone()),
            Self::Unreachable(detail) | Self::Restart { detail, .. } | Self::Dismissed(detail) => detail.clone(),
        })
    }
}

/// What follows once an instance's tree is gone.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Then {
    Rest,
    Start,
    /// Spends from the restart budget.
    Retry(Origin),
    AwaitAuth,
    AwaitRateLimit,
}

impl Instance {
    /// Draws the consequences of whatever has just changed.
    pub fn advance(&mut self, cx: &mut Context) {
        self.dispatch(cx);
        if self.can_leave() {
            self.leave(cx);
        }
        if !self.work.waiting.is_empty() && self.dormant() {
            self.enqueue(cx);
        }
    }

    fn can_leave(&self) -> bool {
        let Some(departure) = &self.departure else { return false };
        // A server that is not answering will not finish its tasks either.
        if !self.work.running.is_empty() || !self.work.leases.is_empty() && !departure.is_failure() {
            return false;
        }
        // A server that was started for a call serves it first.
        let awaited = || self.work.waiting.iter().any(|call| matches!(call.demand.purpose, Purpose::Call(_)));
        let evicting = matches!(departure, Departure::Eviction { .. });
        match self.phase {
            Phase::Starting | Phase::Queued { .. } => !(evicting && awaited()),
            Phase::Dying => false,
            _ => true,
        }
    }

    pub fn depart(&mut self, departure: Departure) {
        if self.departure.as_ref().is_none_or(|current| current.weight() < departure.weight()) {
            self.departure = Some(departure);
        }
    }

    fn leave(&mut self, cx: &mut Context) {
        let Some(departure) = self.departure.take() else { return };
        let description = departure.describe();
        match departure {
            Departure::Unresponsive | Departure::Unreachable(_) | Departure::Hung if self.phase != Phase::Ready => {
                return;
            }
            Departure::Unreachable(detail) => return self.reconnect(cx, &detail.into()),
            Departure::Unresponsive if !self.owned() => return self.reconnect(cx, &description.to_string().into()),
            Departure::Unresponsive | Departure::Hung => {
                self.log(cx, EventKind::Restarting, description.to_string());
                self.stop(cx, Then::Retry(Origin::Crashing));
            }
            Departure::Restart { detail, by } => {
                cx.record(Event::about(&self.key, EventKind::Restarting, detail).by(by));
                self.budget.failures = 0;
                self.stop(cx, Then::Start);
            }
            Departure::Eviction { reason, detail, by } => self.evict(cx, reason, &detail, by),
            Departure::Dismissed(_) => self.stop(cx, Then::Rest),
        }
        self.history.cause = Some(description);
    }

    fn evict(&mut self, cx: &mut Context, reason: EvictionReason, detail: &str, by: Option<Text>) {
        if !matches!(self.phase, Phase::Stopped | Phase::Stopping(Then::Rest)) {
            let freed = self.size.measured.map(|bytes| format!("; freed {}", units::size(bytes))).unwrap_or_default();
            let event = Event::about(&self.key, EventKind::Evicted, format!("{detail}{freed}"));
            cx.record(event.because(Some(reason.as_str().into())).by(by));
        }
        let has_served = self.tree.is_some_and(|tree| self.last_used >= Some(tree.spawned));
        let then = match reason {
            EvictionReason::OverLimit if has_served => Then::Start,
            // Or a server that is over its limit from the start would be restarted without pause.
            EvictionReason::OverLimit => Then::Retry(Origin::Crashing),
            _ => Then::Rest,
        };
        self.stop(cx, then);
    }

    /// Ends this life, whatever its phase. No call is in flight.
    pub fn stop(&mut self, cx: &mut Context, then: Then) {
        self.work.leases.take_all();
        self.keepalive.probe = None;
        let why = self.history.last_error.clone().filter(|_| then != Then::Rest);
        self.finish_probes(cx, &Err(why.unwrap_or_else(|| "it was stopped".into())));
        let had_begun = self.alive() || matches!(self.phase, Phase::Stopping(_));
        self.history.replacing = then != Then::Rest && (had_begun || self.history.replacing);
        match self.phase {
            Phase::Stopping(_) => self.phase = Phase::Stopping(then),
            _ if had_begun => {
                self.enter(cx, Phase::Stopping(then));
                self.order(cx, Order::Stop);
            }
            _ => self.gone(cx, then),
        }
    }

    pub fn enqueue(&mut self, cx: &mut Context) {
        if self.retired.is_some() || !self.settings.enabled || cx.shutting_down {
            return self.enter(cx, Phase::Stopped);
        }
        let arrival = cx.next_number();
        self.generation = arrival;
        self.history.cause = None;
        self.enter(cx, Phase::Queued { arrival, stage: QueueStage::Resolving });
        self.order(cx, Order::Resolve);
    }

    pub fn start(&mut self, cx: &mut Context) {
        self.tree = self.owned().then_some(Tree { pid: None, spawned: cx.now });
        self.history.restarts += u64::from(self.owned() && std::mem::take(&mut self.history.replacing));
        self.history.cause = None;
        self.enter(cx, Phase::Starting);
        self.order(cx, Order::Start);
    }

    pub fn report(&mut self, cx: &mut Context, report: Report) {
        let resolving = matches!(self.phase, Phase::Queued { stage: QueueStage::Resolving, .. });
        let linking = matches!(self.phase, Phase::Starting | Phase::Reconnecting { attempt_at: None });
        match (report, self.phase) {
            (Report::Resolved, Phase::Queued { arrival, .. }) if resolving => {
                self.phase = Phase::Queued { arrival, stage: QueueStage::NeedsRoom };
                if self.owned() { cx.fleet_changed = true } else { self.start(cx) }
            }
            (Report::Spawned { pid }, _) => self.spawned(cx, pid),
            (Report::Linked { transport, protocol }, _) if linking => self.linked(cx, transport, protocol),
            (Report::StartFailed(trouble), _) if resolving || linking => self.start_failed(cx, trouble),
            (Report::LinkLost(detail), Phase::Ready) => self.reconnect(cx, &detail.into()),
            (Report::Dying, Phase::Ready) => self.enter(cx, Phase::Dying),
            (Report::Died(detail), _) if self.alive() => self.died(cx, detail),
            (Report::Probed { probe, trouble }, Phase::Ready) => self.probed(cx, probe, trouble),
            (Report::Gone, Phase::Stopping(then)) => self.gone(cx, then),
            _ => {}
        }
    }

    fn spawned(&mut self, cx: &mut Context, pid: u32) {
        let Some(tree) = &mut self.tree else { return };
        tree.pid = Some(pid);
        self.log(cx, EventKind::Started, format!("pid {pid}"));
    }

    fn linked(&mut self, cx: &mut Context, transport: Text, protocol: Text) {
        let message = format!("{transport}, protocol {protocol}, after {}", units::duration(cx.now - self.since));
        let had_been_linked = std::mem::take(&mut self.history.replacing) && self.history.linked.is_some();
        if self.phase != Phase::Starting || had_been_linked {
            self.history.reconnects += 1;
            self.log(cx, EventKind::Reconnected, message);
        } else {
            self.log(cx, EventKind::Ready, message);
        }
        if self.phase == Phase::Starting {
            self.history.linked = Some(cx.now);
        }
        (self.history.transport, self.history.protocol) = (Some(transport), Some(protocol));
        self.budget.last_start_failed = false;
        self.keepalive.denied = None;
        self.history.cause = None;
        self.enter(cx, Phase::Ready);
        self.heard(cx.now);
        self.note_reached(cx);
        // Those for whom it was started go first, even if it has been told to depart meanwhile.
        let departure = self.departure.take();
        self.dispatch(cx);
        self.departure = departure;
    }

    /// A dropped link keeps the process, and costs nothing from the restart budget.
    fn reconnect(&mut self, cx: &mut Context, detail: &Cause) {
        self.log(cx, EventKind::LinkLost, detail.clone());
        self.lose_calls(cx, detail);
        self.finish_probes(cx, &Err(detail.clone()));
        self.relink(cx);
    }

    pub fn relink(&mut self, cx: &mut Context) {
        self.keepalive.probe = None;
        self.departure.take_if(|departure| departure.can_be_called_off());
        let attempt_at = Some(cx.now.max(self.since + RECONNECT_GAP));
        self.enter(cx, Phase::Reconnecting { attempt_at });
    }

    pub fn dismiss(&mut self, cx: &mut Context, why: &str) {
        if cx.shutting_down {
            self.cut_calls(cx, Reason::ConnectionLost, "was stopped with its supervisor during the call");
        }
        self.depart(Departure::Dismissed(why.into()));
    }
}
