//! Gets a remote server back soon after it returns. An attempt to connect costs it nothing, unlike a restart, so
//! neither backoff nor cooldown keeps a wanted server waiting.

use std::time::Duration;

use super::instance::{Instance, Phase};
use super::lifecycle::PendingStop;
use super::{Context, InstanceId, Policy};
use crate::model::{Cause, Moment};
use crate::snapshot::BreakerState;

/// This is the longest pause between attempts to reach a server whose calls are being refused.
pub const ATTEMPT_GAP: Duration = Duration::from_secs(2);
/// The attempts go on for this long after a refusal, so that an agent which calls seldom finds the server back too.
pub const WANTED_FOR: Duration = Duration::from_secs(30);

impl Policy {
    /// Tells whether a linked instance is blocked by something that a new session might cure.
    pub fn may_need_new_session(&self, id: InstanceId) -> bool {
        self.instances.get(&id).is_some_and(|instance| {
            let is_blocked = instance.breakers.server.state() != BreakerState::Closed;
            instance.phase == Phase::Ready
                && instance.rate_limited_until.is_none()
                && (is_blocked || instance.keepalive.denied.is_some())
        })
    }
}

impl Instance {
    /// Returns true if our last attempt to reach a remote server failed, and it has not told us when to try again.
    pub fn is_out_of_reach(&self) -> bool {
        !self.owned() && self.budget.last_start_failed && self.rate_limited_until.is_none()
    }

    /// Notes that a call has come for a server that may be out of reach.
    pub fn note_wanted(&mut self, cx: &Context) {
        if self.is_out_of_reach() && cx.holds.covering(&self.key.server, None).is_none() {
            self.work.last_wanted = Some(cx.now);
            self.hasten_attempt(cx.now);
        }
    }

    pub fn hasten_attempt(&mut self, now: Moment) {
        if !self.is_out_of_reach() || self.work.last_wanted.is_none_or(|wanted| now - wanted > WANTED_FOR) {
            return;
        }
        let soon = now.max(self.since + ATTEMPT_GAP);
        match &mut self.phase {
            Phase::Backoff { until } => *until = soon.min(*until),
            Phase::Failed { retry_at } => *retry_at = Some(retry_at.map_or(soon, |at| at.min(soon))),
            _ => {}
        }
    }

    /// The calls that a server lost as it went away say nothing about it now that it is back.
    pub fn note_return(&mut self, cx: &mut Context) {
        if self.is_out_of_reach() && self.breakers.server.state() != BreakerState::Closed {
            let now = cx.now;
            self.change_breakers(cx, None, |tool, breaker| match tool {
                None => breaker.close(now, "it can be reached again".into()),
                Some(_) => None,
            });
        }
    }

    /// Once lost calls have opened its breaker, no call can find that a remote server is gone, so a probe has to.
    pub fn look_into_loss(&mut self, cx: &mut Context, by_probe: bool, detail: &Cause) {
        if self.owned() || self.phase != Phase::Ready || self.breakers.server.state() != BreakerState::Open {
            return;
        }
        if by_probe {
            self.request_stop(PendingStop::Unreachable(detail.summary.clone()));
        } else if self.keepalive.probe.is_none() && self.rate_limited_until.is_none() {
            self.send_probe(cx);
        }
    }

    /// A link that was lost during the rest is made again now, with its whole `start_timeout`.
    pub fn end_rate_limit(&mut self, cx: &mut Context) {
        if self.rate_limited_until.take().is_some() && matches!(self.phase, Phase::Reconnecting { attempt_at: Some(_) })
        {
            self.enter(cx, Phase::Reconnecting { attempt_at: Some(cx.now) });
        }
    }
}
