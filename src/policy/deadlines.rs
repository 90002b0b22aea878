//! Every deadline of an instance, and what happens at it.

use std::time::Duration;

use super::instance::{Instance, Phase, QueueStage, Retirement};
use super::lifecycle::Departure;
use super::{Context, Order, Trouble};
use crate::config::{IdleTimeout, Scope};
use crate::model::{Moment, units};
use crate::snapshot::{EvictionReason, Step};

const SCOPED_IDLE_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// How long a stopped instance of a scoped server keeps its row, its counts and its size.
const FORGET_AFTER: Duration = Duration::from_secs(60 * 60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Timer {
    /// One that an operator is told of.
    Shown(Step),
    CallTimeout(u64),
    LeaseExpiry(u64),
    Forget,
}

impl Instance {
    pub fn timers(&self) -> impl Iterator<Item = (Moment, Timer)> {
        let shown = [
            self.phase_deadline(),
            self.keepalive_deadline(),
            self.idle_deadline().map(|at| (at, Step::EvictIdle)),
            self.stable_deadline().map(|at| (at, Step::Stable)),
            self.breakers.cooldown_ends().map(|at| (at, Step::HalfOpen)),
            self.rate_limited_until.map(|at| (at, Step::EndRateLimit)),
            self.work.waiting.front().map(|call| (call.deadline, Step::QueueTimeout)),
        ];
        let shown = shown.into_iter().flatten().map(|(at, step)| (at, Timer::Shown(step)));
        let calls = self.work.running.soonest().map(|(at, number)| (at, Timer::CallTimeout(number)));
        let leases = self.work.leases.soonest().map(|(at, number)| (at, Timer::LeaseExpiry(number)));
        let forget =
            (self.dormant() && self.key.scope.is_some() && self.retired.is_none()).then(|| self.since + FORGET_AFTER);
        shown.chain(calls).chain(leases).chain(forget.map(|at| (at, Timer::Forget)))
    }

    pub fn earliest(&self) -> Option<(Moment, Timer)> {
        self.timers().min_by_key(|(at, _)| *at)
    }

    fn phase_deadline(&self) -> Option<(Moment, Step)> {
        match self.phase {
            Phase::Reconnecting { attempt_at: Some(at) } => Some((at, Step::Reconnect)),
            Phase::Queued { stage: QueueStage::Resolving, .. } | Phase::Starting | Phase::Reconnecting { .. } => {
                Some((self.since + self.settings.start_timeout, Step::StartTimeout))
            }
            Phase::Backoff { until } | Phase::CrowdedOut { retry_at: until } => Some((until, Step::Start)),
            Phase::Failed { retry_at } | Phase::NeedsAuth { retry_at } => Some((retry_at?, Step::Start)),
            _ => None,
        }
    }

    fn idle_timeout(&self) -> Option<Duration> {
        match (self.settings.idle_timeout, self.settings.scope) {
            (IdleTimeout::After(timeout), _) => Some(timeout),
            (IdleTimeout::ByScope, Scope::Workspace) => Some(SCOPED_IDLE_TIMEOUT),
            (IdleTimeout::ByScope, Scope::Client) if !self.connected => Some(SCOPED_IDLE_TIMEOUT),
            _ => None,
        }
    }

    fn idle_deadline(&self) -> Option<Moment> {
        let reapable = self.is_idle() && !self.settings.pinned;
        Some(self.unused_since() + self.idle_timeout().filter(|_| reapable)?)
    }

    fn stable_deadline(&self) -> Option<Moment> {
        let proving_itself = self.phase == Phase::Ready && self.budget.failures > 0 && self.departure.is_none();
        // A process is up from its start, however often its link drops; a remote server only while it is linked.
        let up_since = self.history.linked.filter(|_| self.owned()).unwrap_or(self.since);
        proving_itself.then(|| up_since + self.settings.restart.stable_after)
    }

    pub fn fire(&mut self, cx: &mut Context, timer: Timer) {
        match timer {
            Timer::CallTimeout(number) => self.time_out(cx, number),
            Timer::LeaseExpiry(number) => self.end_lease(cx, number),
            Timer::Forget => self.retired = Some(Retirement::Unneeded),
            Timer::Shown(step) => self.take_step(cx, step),
        }
    }

    fn take_step(&mut self, cx: &mut Context, step: Step) {
        match step {
            Step::Probe => self.send_probe(cx),
            Step::Miss => self.probe_timed_out(cx),
            Step::StartTimeout => {
                let detail = format!("no handshake within {}", units::duration(self.settings.start_timeout));
                self.start_failed(cx, Trouble::unreachable(detail));
            }
            Step::Start => self.enqueue(cx),
            Step::Reconnect => {
                self.phase = Phase::Reconnecting { attempt_at: None };
                self.order(cx, Order::Reconnect);
            }
            Step::HalfOpen => self.end_cooldowns(cx),
            Step::EndRateLimit => self.rate_limited_until = None,
            Step::EvictIdle => {
                let detail = format!("idle for {}", units::duration(cx.now - self.unused_since()));
                self.depart(Departure::eviction(EvictionReason::Idle, detail));
            }
            Step::QueueTimeout => self.expire_waiters(cx),
            Step::Stable => self.budget.failures = 0,
            Step::EndHold | Step::Unknown => {} // holds belong to the server, and so do their deadlines
        }
    }
}
