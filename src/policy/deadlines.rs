//! Lists every deadline of an instance, and does what is due at each.

use std::time::Duration;

use super::instance::{Instance, Phase, QueueStage, Retirement};
use super::lifecycle::PendingStop;
use super::{Context, InstanceError, Order};
use crate::config::{IdleTimeout, Scope};
use crate::model::{Moment, units};
use crate::snapshot::{EvictionReason, Step};

const SCOPED_IDLE_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// A stopped instance of a scoped server keeps its row, its counts and its size for this long.
const FORGET_AFTER: Duration = Duration::from_secs(60 * 60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Timer {
    /// Operators see this deadline among the instance's next steps.
    Shown(Step),
    CallTimeout(u64),
    LeaseExpiry(u64),
    SecondStartTimeout,
    /// A call has waited its time for its agent's own limit.
    AgentWaitTimeout,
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
            self.work.waiting.earliest().map(|(at, _)| (at, Step::QueueTimeout)),
        ];
        let shown = shown.into_iter().flatten().map(|(at, step)| (at, Timer::Shown(step)));
        let calls = self.work.running.earliest().map(|(at, number)| (at, Timer::CallTimeout(number)));
        let leases = self.work.leases.earliest().map(|(at, number)| (at, Timer::LeaseExpiry(number)));
        let agent_wait = self.work.agent_limited.earliest().map(|(at, _)| (at, Timer::AgentWaitTimeout));
        let is_unused = self.inactive() && agent_wait.is_none();
        let forget =
            (is_unused && self.key.scope.is_some() && self.retired.is_none()).then(|| self.since + FORGET_AFTER);
        let second = self.second_start_deadline().map(|at| (at, Timer::SecondStartTimeout));
        shown.chain(second).chain(calls).chain(leases).chain(agent_wait).chain(forget.map(|at| (at, Timer::Forget)))
    }

    pub fn earliest(&self) -> Option<(Moment, Timer)> {
        self.timers().min_by_key(|(at, _)| *at)
    }

    fn phase_deadline(&self) -> Option<(Moment, Step)> {
        match self.phase {
            Phase::Reconnecting { attempt_at: Some(_) } if self.rate_limited_until.is_some() => None,
            Phase::Reconnecting { attempt_at: Some(at) } => Some((at, Step::Reconnect)),
            Phase::Queued { stage: QueueStage::Resolving, .. } | Phase::Starting | Phase::Reconnecting { .. } => {
                Some((self.since + self.settings.start_timeout, Step::StartTimeout))
            }
            Phase::Backoff { until } | Phase::RestartNeedsRoom { retry_at: until } => Some((until, Step::Start)),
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
        if !self.is_idle() || self.settings.pinned {
            return None;
        }
        Some(self.unused_since() + self.idle_timeout()?)
    }

    fn stable_deadline(&self) -> Option<Moment> {
        let recovering = self.phase == Phase::Ready && self.budget.failures > 0 && self.pending_stop.is_none();
        // A process is up from its start, however often its link drops; a remote server only while it is linked.
        let up_since = if self.owned() { self.history.linked.unwrap_or(self.since) } else { self.since };
        recovering.then(|| up_since + self.settings.restart.stable_after)
    }

    pub fn fire(&mut self, cx: &mut Context, timer: Timer) {
        match timer {
            Timer::CallTimeout(number) => self.time_out(cx, number),
            Timer::LeaseExpiry(number) => self.end_lease(cx, number),
            Timer::AgentWaitTimeout => self.expire_agent_limited(cx),
            Timer::SecondStartTimeout => self.second_start_timed_out(cx),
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
                self.start_failed(cx, InstanceError::unreachable(detail));
            }
            Step::Start => self.enqueue(cx),
            Step::Reconnect => {
                self.phase = Phase::Reconnecting { attempt_at: None };
                self.order(cx, Order::Reconnect);
            }
            Step::HalfOpen => self.end_cooldowns(cx),
            Step::EndRateLimit => self.end_rate_limit(cx),
            Step::EvictIdle => {
                let detail = format!("idle for {}", units::duration(cx.now - self.unused_since()));
                self.request_stop(PendingStop::eviction(EvictionReason::Idle, detail));
            }
            Step::QueueTimeout => self.expire_waiters(cx),
            Step::Stable => self.budget.failures = 0,
            // Holds belong to a server's name, so `Policy::tick` ends them.
            Step::EndHold | Step::Unknown => {}
        }
    }
}
