//! Turns the policy's state into what snapshots and queries show.

use super::calls::TrackedCall;
use super::deadlines::Timer;
use super::holds::ActiveHold;
use super::instance::{Instance, Phase, QueueStage};
use super::{Context, InstanceId, Policy, Purpose};
use crate::config::Scope;
use crate::model::{Cause, InstanceKey, Moment, ServerName, StopCause, ToolName};
use crate::snapshot::{
    BreakerState, BreakerView, BreakerWindow, CallView, Detail, Fleet, KeepaliveView, Row, State, Step,
};

/// How an instance that has been forgotten last stopped.
#[derive(Clone, Debug, Default)]
pub struct LastStop {
    since: Moment,
    cause: Option<StopCause>,
    last_error: Option<Cause>,
}

impl Policy {
    /// Gives a row for each instance, and for each scoped server that has none, sorted by key. Traffic and logs are
    /// left empty, since the policy does not know them.
    pub fn rows(&self) -> Vec<(InstanceId, Row)> {
        let mut rows: Vec<_> = self.instances.values().map(|instance| (instance.id, instance.row(&self.cx))).collect();
        for (name, settings) in self.servers.iter().filter(|(_, settings)| settings.scope != Scope::Shared) {
            let key = InstanceKey::shared(name.clone());
            if self.matching(&key).next().is_none() {
                let placeholder = Instance::new(InstanceId(0), key, settings.clone(), Moment::ZERO);
                let LastStop { since, cause, last_error } = self.last_stops.get(name).cloned().unwrap_or_default();
                rows.push((placeholder.id, Row { since, cause, last_error, ..placeholder.row(&self.cx) }));
            }
        }
        rows.sort_unstable_by(|(_, a), (_, b)| a.key.cmp(&b.key));
        rows
    }

    pub fn fleet(&self) -> Fleet {
        let key_of = |id| self.instances.get(&id).map(|instance| instance.key.clone());
        let waits_for_room = |id: &InstanceId| self.instances.get(id).is_some_and(|one| one.state() == State::Queued);
        let second_trees = || self.second_lives().map(|(_, second)| second).filter(|second| second.tree.is_some());
        Fleet {
            running: self.instances.values().filter(|instance| instance.tree.is_some()).count()
                + second_trees().count(),
            max_servers: self.caps.servers,
            memory_bytes: self
                .instances
                .values()
                .filter_map(|instance| instance.size.measured)
                .chain(second_trees().filter_map(|second| second.measured))
                .sum(),
            max_memory_bytes: self.caps.memory,
            queue: self.cx.room.iter().filter(waits_for_room).filter_map(key_of).collect(),
            in_flight: self.instances.values().map(Instance::in_flight).sum(),
            next_out: self.candidates().last().and_then(|candidate| key_of(candidate.id)),
            upgrade: None,
        }
    }

    /// Gives the server of each instance that has calls open, and when the oldest of them began.
    pub fn oldest_calls(&self) -> Vec<(ServerName, Moment)> {
        let oldest = |instance: &Instance| {
            let canary = instance.running_canary();
            let running = instance.work.running.values().filter(|call| Some(call.number) != canary);
            let waiting = instance.work.waiting.iter().chain(instance.work.agent_limited.values());
            let began = running.chain(waiting).map(|call| call.began).min()?;
            Some((instance.key.server.clone(), began))
        };
        self.instances.values().filter_map(oldest).collect()
    }

    pub fn calls(&self) -> Vec<CallView> {
        let mut calls: Vec<_> = self.instances.values().flat_map(Instance::calls).collect();
        calls.sort_unstable_by_key(|call| call.id);
        calls
    }

    /// Gives the breaker's part of a server's detail.
    pub fn detail(&self, now: Moment, key: &InstanceKey) -> Option<Detail> {
        let rules = self.servers.get(&key.server)?.breaker;
        let instance = self.matching(key).next();
        let counts = instance.map(|instance| instance.breakers.server.counts(now, &rules)).unwrap_or_default();
        let window = BreakerWindow {
            length: rules.window,
            calls: counts.calls,
            failures: counts.failures,
            opens_at_failures: rules.window_failures,
            opens_at_rate: rules.failure_rate,
            opens_at_failures_in_a_row: rules.failures,
        };
        let timeline = instance.map(|instance| instance.breakers.timeline.clone().into()).unwrap_or_default();
        let key = instance.map_or(key, |instance| &instance.key).clone();
        Some(Detail { key, window, timeline, ..Detail::default() })
    }
}

fn held_view(held: &ActiveHold, beneath: BreakerView) -> BreakerView {
    let hold = Some(held.hold.clone());
    BreakerView { state: BreakerState::Held, since: held.since, until: held.ends, hold, ..beneath }
}

impl Instance {
    pub(super) fn state(&self) -> State {
        match self.phase {
            Phase::Stopped if !self.settings.enabled => State::Disabled,
            Phase::Stopped => State::Stopped,
            Phase::Queued { stage: QueueStage::Resolving | QueueStage::AwaitsSibling, .. } | Phase::Starting => {
                State::Starting
            }
            Phase::Queued { .. } => State::Queued,
            Phase::Ready if self.keepalive.denied.is_some() => State::NeedsAuth,
            Phase::Ready if self.keepalive.misses > 0 => State::Unresponsive,
            Phase::Ready => State::Ready,
            Phase::Reconnecting { .. } => State::Reconnecting,
            Phase::Dying | Phase::Stopping(_) => State::Stopping,
            Phase::Backoff { .. } | Phase::RestartNeedsRoom { .. } => State::Backoff,
            Phase::Failed { .. } => State::Failed,
            Phase::NeedsAuth { .. } => State::NeedsAuth,
        }
    }

    fn row(&self, cx: &Context) -> Row {
        let holds = cx.holds.of(&self.key.server);
        let linked = if self.phase == Phase::Ready { self.history.linked } else { None };
        let breaker = self.breakers.server.view(&self.settings.breaker);
        Row {
            key: self.key.clone(),
            state: self.state(),
            since: self.since,
            cause: self.cause(),
            has_room: matches!(self.phase, Phase::Queued { stage: QueueStage::Promised, .. }),
            transport: self.history.transport.clone(),
            protocol: self.history.protocol.clone(),
            owned: self.owned(),
            private: self.settings.scope == Scope::Client,
            pinned: self.settings.pinned,
            pid: self.tree.and_then(|tree| tree.pid),
            started: self.tree.map(|tree| tree.spawned).or(linked),
            last_used: self.last_used,
            memory_bytes: self.size.measured,
            in_flight: self.in_flight(),
            waiting: self.work.waiting.len(),
            restarts: self.history.restarts,
            reconnects: self.history.reconnects,
            failed_starts: (self.budget.failures, self.settings.restart.attempts),
            last_error: self.history.last_error.clone(),
            breaker: match cx.holds.covering(&self.key.server, None) {
                Some(held) => held_view(held, breaker),
                None => breaker,
            },
            tool_breakers: self.tool_breakers(holds),
            keepalive: self.keepalive_view(),
            next: self.next_steps(holds),
            rollout: self.describe_trial(),
            stale: cx
                .fallbacks
                .get(&self.key.server)
                .and_then(|fallback| Some(fallback.error.as_ref()?.summary.clone())),
            ..Row::default()
        }
    }

    pub(super) fn last_stop(&self) -> LastStop {
        LastStop { since: self.since, cause: self.cause(), last_error: self.history.last_error.clone() }
    }

    fn cause(&self) -> Option<StopCause> {
        match &self.pending_stop {
            Some(pending_stop) => Some(pending_stop.describe()),
            None if self.making_room => Some(StopCause::Other("it is making room for a server that waits".into())),
            None if matches!(self.phase, Phase::Queued { stage: QueueStage::AwaitsSibling, .. }) => Some(
                StopCause::Other("another copy of its command is starting, and may be fetching its package".into()),
            ),
            None => self.history.cause.clone(),
        }
    }

    fn tool_breakers(&self, holds: &[ActiveHold]) -> Vec<(ToolName, BreakerView)> {
        let held =
            holds.iter().filter_map(|held| Some((held.hold.tool.clone()?, held_view(held, BreakerView::default()))));
        let mut views: Vec<_> = held.collect();
        for (tool, breaker) in self.breakers.tools.iter().filter(|(_, one)| one.state() != BreakerState::Closed) {
            if views.iter().all(|(held, _)| held != tool) {
                views.push((tool.clone(), breaker.view(&self.settings.breaker)));
            }
        }
        views
    }

    fn keepalive_view(&self) -> KeepaliveView {
        KeepaliveView {
            last_ok: self.keepalive.last_ok.map(|(at, _)| at),
            last_reply: (self.keepalive.last_heard > Moment::ZERO).then_some(self.keepalive.last_heard),
            last_rtt: self.keepalive.last_ok.map(|(_, round_trip)| round_trip),
            misses: self.keepalive.misses,
            max_misses: self.settings.keepalive.misses,
            trend: self.keepalive.trend.iter().copied().collect(),
        }
    }

    fn next_steps(&self, holds: &[ActiveHold]) -> Vec<(Moment, Step)> {
        let shown = self.timers().filter_map(|(at, timer)| match timer {
            Timer::Shown(step) => Some((at, step)),
            _ => None,
        });
        let hold_ends = holds.iter().filter_map(|held| held.ends).min().map(|at| (at, Step::EndHold));
        let mut steps: Vec<_> = shown.chain(hold_ends).collect();
        steps.sort_unstable();
        steps
    }

    fn calls(&self) -> impl Iterator<Item = CallView> {
        let view = |call: &TrackedCall, stage: &str| CallView {
            id: call.number,
            instance: self.key.clone(),
            agent: call.request.agent.clone(),
            method: call.request.method.clone(),
            tool: call.request.tool.clone(),
            began: call.began,
            deadline: Some(call.deadline),
            stage: stage.into(),
        };
        let running = self.work.running.values().map(move |call| match (call.asking, call.admissions.trial()) {
            (true, _) => view(call, "asking"),
            (_, true) => view(call, "trial"),
            _ => view(call, "running"),
        });
        let waiting = self.work.waiting.iter().filter(|call| matches!(call.request.purpose, Purpose::Call(_)));
        let waiting = waiting.chain(self.work.agent_limited.values());
        let tasks = self.work.leases.values().map(move |lease| view(lease, "task"));
        running.chain(waiting.map(move |call| view(call, "waiting"))).chain(tasks)
    }
}
