//! Moves an instance through its life, as it starts, reconnects and stops.

use std::time::Duration;

use super::breaker::OpenReason;
use super::instance::{Instance, OwnedTree, Phase, QueueStage};
use super::{Context, Order, Purpose, Report};
use crate::model::{Cause, Reason, StopCause, Text, units};
use crate::snapshot::{Event, EventKind, EvictionReason};

/// A reconnect spends no restart budget, so this gap keeps a link that drops at once from being remade in a tight loop.
const RECONNECT_GAP: Duration = Duration::from_millis(250);

/// Why an instance is to give up its process or its link, once its calls in flight have ended.
#[derive(Clone, Debug)]
pub enum PendingStop {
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
    /// The supervisor is stopping, or the config has removed or disabled the server.
    Unwanted(Text),
}

impl PendingStop {
    pub fn eviction(reason: EvictionReason, detail: impl Into<Text>) -> Self {
        Self::Eviction { reason, detail: detail.into(), by: None }
    }

    /// Returns true if the stop concerns only the link, and so is dropped when the link recovers or is replaced.
    pub fn can_be_called_off(&self) -> bool {
        matches!(self, Self::Unresponsive | Self::Unreachable(_))
    }

    pub fn is_failure(&self) -> bool {
        self.priority() <= Self::Hung.priority()
    }

    /// Of two reasons to stop, the one with the higher priority stands.
    fn priority(&self) -> u8 {
        match self {
            Self::Unresponsive | Self::Unreachable(_) => 0,
            Self::Hung => 1,
            Self::Eviction { reason: EvictionReason::OverLimit, .. } => 2,
            Self::Restart { .. } => 3,
            Self::Eviction { .. } => 4,
            Self::Unwanted(_) => 5,
        }
    }

    pub fn describe(&self) -> StopCause {
        StopCause::Other(match self {
            Self::Unresponsive => "it has stopped answering probes".into(),
            Self::Hung => "two trial calls in a row timed out".into(),
            Self::Eviction { detail, .. } => return StopCause::Evicted(detail.clone()),
            Self::Unreachable(detail) | Self::Restart { detail, .. } | Self::Unwanted(detail) => detail.clone(),
        })
    }
}

/// What follows once an instance's tree is gone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AfterStop {
    StayStopped,
    Start,
    /// It is restarted at the cost of one attempt. If that was the last, its breaker opens for this reason.
    Retry(OpenReason),
    AwaitAuth,
    AwaitRateLimit,
}

impl Instance {
    /// Acts on whatever has just changed. It may admit waiting calls, carry out a pending stop, or queue a start.
    pub fn advance(&mut self, cx: &mut Context) {
        self.advance_change(cx);
        if self.pending_stop.is_some() || self.making_room {
            self.cancel_canary(cx);
        }
        self.dispatch(cx);
        if !cx.awaiting_leases && self.can_stop_now() {
            self.carry_out_stop(cx);
        }
        if !self.work.waiting.is_empty() && self.inactive() {
            self.enqueue(cx);
        }
        self.end_trial_at_rest(cx);
        self.work.serving.note(cx.now, self.in_flight() > 0 || self.running_canary().is_some());
    }

    fn can_stop_now(&self) -> bool {
        let Some(pending_stop) = &self.pending_stop else { return false };
        // A server that is not answering will not finish its tasks either.
        if !self.work.running.is_empty() || !self.work.leases.is_empty() && !pending_stop.is_failure() {
            return false;
        }
        // A server that was started for a call serves it first.
        let awaited = || self.work.waiting.iter().any(|call| matches!(call.request.purpose, Purpose::Call(_)));
        let evicting = matches!(pending_stop, PendingStop::Eviction { .. });
        match self.phase {
            Phase::Starting | Phase::Queued { .. } => !(evicting && awaited()),
            Phase::Dying => false,
            _ => true,
        }
    }

    /// Has the instance stop once its calls in flight have ended, unless it is already to stop for a weightier reason.
    pub fn request_stop(&mut self, pending_stop: PendingStop) {
        if self.pending_stop.as_ref().is_none_or(|current| current.priority() < pending_stop.priority()) {
            self.pending_stop = Some(pending_stop);
        }
    }

    fn carry_out_stop(&mut self, cx: &mut Context) {
        let Some(pending_stop) = self.pending_stop.take() else { return };
        let description = pending_stop.describe();
        match pending_stop {
            PendingStop::Unresponsive | PendingStop::Unreachable(_) | PendingStop::Hung
                if self.phase != Phase::Ready =>
            {
                return;
            }
            PendingStop::Unreachable(detail) => return self.reconnect(cx, &detail.into()),
            PendingStop::Unresponsive if !self.owned() => return self.reconnect(cx, &description.to_string().into()),
            PendingStop::Unresponsive | PendingStop::Hung => {
                self.record(cx, EventKind::Restarting, description.to_string());
                self.stop(cx, AfterStop::Retry(OpenReason::Crashing));
            }
            PendingStop::Restart { detail, by } => {
                cx.record(Event::about(&self.key, EventKind::Restarting, detail).by(by));
                self.budget.failures = 0;
                self.stop(cx, AfterStop::Start);
            }
            PendingStop::Eviction { reason, detail, by } => self.evict(cx, reason, &detail, by),
            PendingStop::Unwanted(_) => self.stop(cx, AfterStop::StayStopped),
        }
        self.history.cause = Some(description);
    }

    fn evict(&mut self, cx: &mut Context, reason: EvictionReason, detail: &str, by: Option<Text>) {
        if !matches!(self.phase, Phase::Stopped | Phase::Stopping(AfterStop::StayStopped)) {
            let freed = self.size.measured.map(|bytes| format!("; freed {}", units::size(bytes))).unwrap_or_default();
            let event = Event::about(&self.key, EventKind::Evicted, format!("{detail}{freed}"));
            cx.record(event.because(Some(reason.as_str().into())).by(by));
        }
        let has_served = self.tree.is_some_and(|tree| self.last_used >= Some(tree.spawned));
        let after = match reason {
            EvictionReason::OverLimit if has_served => AfterStop::Start,
            // This spends restart budget, or else a server that is over its limit from the start would be restarted
            // without pause.
            EvictionReason::OverLimit => AfterStop::Retry(OpenReason::Crashing),
            _ => AfterStop::StayStopped,
        };
        self.stop(cx, after);
    }

    /// Ends this life, whatever its phase. The caller must have ended the calls in flight.
    pub fn stop(&mut self, cx: &mut Context, after: AfterStop) {
        self.work.leases.take_all();
        self.keepalive.probe = None;
        let why = if after == AfterStop::StayStopped { None } else { self.history.last_error.clone() };
        self.finish_probes(cx, &Err(why.unwrap_or_else(|| "it was stopped".into())));
        let had_begun = self.alive() || matches!(self.phase, Phase::Stopping(_));
        self.history.replacing = after != AfterStop::StayStopped && (had_begun || self.history.replacing);
        match self.phase {
            Phase::Stopping(_) => self.phase = Phase::Stopping(after),
            _ if had_begun => {
                self.enter(cx, Phase::Stopping(after));
                self.order(cx, Order::Stop);
            }
            _ => self.gone(cx, after),
        }
    }

    /// Begins a new life, unless the instance is no longer wanted.
    pub fn enqueue(&mut self, cx: &mut Context) {
        if self.retired.is_some() || !self.settings.enabled || cx.shutting_down {
            return self.enter(cx, Phase::Stopped);
        }
        self.choose_settings(cx);
        let arrival = cx.next_number();
        self.generation = arrival;
        self.history.cause = None;
        self.enter(cx, Phase::Queued { arrival, stage: QueueStage::Resolving });
        self.order(cx, Order::Resolve);
    }

    pub fn start(&mut self, cx: &mut Context) {
        self.tree = self.owned().then_some(OwnedTree { pid: None, spawned: cx.now });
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
            (Report::StartFailed(error), _) if resolving || linking => self.start_failed(cx, error),
            (Report::RateLimited(rest), Phase::Ready) => self.note_rate_limit(cx, rest),
            (Report::LinkLost(detail), Phase::Ready) => self.reconnect(cx, &detail.into()),
            (Report::Dying, Phase::Ready) => self.enter(cx, Phase::Dying),
            (Report::Died(detail), _) if self.alive() => self.died(cx, detail),
            (Report::Probed { probe, error }, Phase::Ready) => self.probed(cx, probe, error),
            (Report::Gone, Phase::Stopping(after)) => self.gone(cx, after),
            _ => {}
        }
    }

    fn spawned(&mut self, cx: &mut Context, pid: u32) {
        let Some(tree) = &mut self.tree else { return };
        tree.pid = Some(pid);
        self.record(cx, EventKind::Started, format!("pid {pid}"));
    }

    pub(super) fn linked(&mut self, cx: &mut Context, transport: Text, protocol: Text) {
        let message = format!("{transport}, protocol {protocol}, after {}", units::duration(cx.now - self.since));
        let had_been_linked = std::mem::take(&mut self.history.replacing) && self.history.linked.is_some();
        if self.phase != Phase::Starting || had_been_linked {
            self.history.reconnects += 1;
            self.record(cx, EventKind::Reconnected, message);
        } else {
            self.record(cx, EventKind::Ready, message);
        }
        if self.phase == Phase::Starting {
            self.history.linked = Some(cx.now);
        }
        self.history.transport = Some(transport);
        self.history.protocol = Some(protocol);
        self.note_return(cx);
        self.budget.last_start_failed = false;
        self.keepalive.denied = None;
        self.history.cause = None;
        self.enter(cx, Phase::Ready);
        self.note_alive(cx.now);
        self.note_reached(cx);
        self.pass_trial(cx);
        // The calls that it was started for go first, even if it has been told to stop meanwhile.
        let pending_stop = self.pending_stop.take();
        self.dispatch(cx);
        self.pending_stop = pending_stop;
    }

    /// A dropped link keeps the process, and costs nothing from the restart budget.
    fn reconnect(&mut self, cx: &mut Context, detail: &Cause) {
        self.record(cx, EventKind::LinkLost, detail.clone());
        self.lose_calls(cx, detail);
        self.finish_probes(cx, &Err(detail.clone()));
        self.relink(cx);
    }

    /// Schedules a new link, and records no event.
    pub fn relink(&mut self, cx: &mut Context) {
        self.keepalive.probe = None;
        self.pending_stop.take_if(|pending_stop| pending_stop.can_be_called_off());
        let attempt_at = Some(cx.now.max(self.since + RECONNECT_GAP));
        self.enter(cx, Phase::Reconnecting { attempt_at });
    }

    pub fn stop_unwanted(&mut self, cx: &mut Context, why: &str) {
        if cx.shutting_down {
            self.abort_calls(cx, Reason::ConnectionLost, "was stopped with its supervisor during the call");
        }
        self.request_stop(PendingStop::Unwanted(why.into()));
    }
}
