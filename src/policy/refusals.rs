//! Words what an agent is told of a call that we cannot complete.

use std::time::Duration;

use super::holds::ActiveHold;
use super::instance::Instance;
use super::remote::ATTEMPT_GAP;
use super::{Context, InstanceError, InstanceErrorKind};
use crate::model::{Cause, InstanceKey, Reason, Refusal, Text, ToolName, units};
use crate::snapshot::EventKind;

/// This wait is suggested while a half-open breaker's trials are under way, since their end cannot be known.
const TRIAL_RETRY: Duration = Duration::from_secs(1);
const FLEET_FULL_EVENT_GAP: Duration = Duration::from_secs(10);

/// Refuses a call whose key has no instance.
pub fn unknown(key: &InstanceKey, reason: Reason, what: &str) -> Refusal {
    Refusal::new(reason, key.server.clone(), format!("The MCP server {} {what}.", key.server))
}

impl Instance {
    /// `what` completes "The MCP server NAME ...".
    fn refusal(&self, reason: Reason, what: &str, delivered: bool, retry: Option<Duration>) -> Refusal {
        let server = &self.key.server;
        let fate = Refusal::fate(delivered);
        Refusal {
            delivered,
            last_error: self.history.last_error.as_ref().map(Cause::in_full),
            ..Refusal::new(reason, server.clone(), format!("The MCP server {server} {what}. {fate}")).with_retry(retry)
        }
    }

    fn with_last_error(&self, what: &str) -> String {
        self.history.last_error.as_ref().map_or_else(|| what.into(), |error| format!("{what} ({})", error.in_full()))
    }

    pub fn refuse_delivered(&self, reason: Reason, what: &str) -> Refusal {
        self.refusal(reason, what, true, None)
    }

    pub fn refuse_cancelled(&self, by: &Text, delivered: bool) -> Refusal {
        self.refusal(Reason::Cancelled, &format!("had this call cancelled by the operator {by}"), delivered, None)
    }

    pub fn refuse_absent(&self, cx: &Context) -> Option<Refusal> {
        let what = if cx.shutting_down {
            "is stopping with its supervisor"
        } else if self.retired.is_some() {
            "has been removed"
        } else if !self.settings.enabled {
            "is disabled in the config"
        } else {
            return None;
        };
        Some(self.refusal(Reason::Unavailable, what, false, None))
    }

    pub fn refuse_unavailable(&self, what: &str, retry: Option<Duration>) -> Refusal {
        self.refusal(Reason::Unavailable, &self.with_last_error(what), false, retry)
    }

    pub fn refuse_open(&self, cx: &Context, tool: Option<&ToolName>) -> Refusal {
        let breaker = tool.and_then(|tool| self.breakers.tools.get(tool)).unwrap_or(&self.breakers.server);
        let retry = breaker.cooldown_ends().map_or(TRIAL_RETRY, |until| until - cx.now);
        let (trouble, retry) = if self.is_out_of_reach() {
            ("cannot be reached", retry.min(ATTEMPT_GAP))
        } else {
            ("keeps failing", retry)
        };
        let subject = tool.map_or_else(|| "its calls".into(), |tool| format!("calls to its tool {tool}"));
        let what = format!("{}, so {subject} are paused", self.with_last_error(trouble));
        self.refusal(Reason::CircuitOpen, &what, false, Some(retry))
    }

    pub fn refuse_held(&self, cx: &Context, held: &ActiveHold) -> Refusal {
        let subject = held.hold.tool.as_ref().map_or_else(|| "is".into(), |tool| format!("has its tool {tool}"));
        let reason = held.hold.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let what = format!("{subject} held by the operator {}{reason}", held.hold.by);
        self.refusal(Reason::Held, &what, false, held.ends.map(|ends| ends - cx.now))
    }

    pub fn refuse_busy(&self) -> Refusal {
        let what = format!("is busy, with {} in flight", units::count(self.work.running.len(), "call"));
        self.refusal(Reason::Busy, &what, false, None)
    }

    pub fn refuse_fleet_full(&self, cx: &Context) -> Refusal {
        let what = format!("got no room within {}, as this host's fleet is full", units::duration(cx.queue_timeout));
        self.refusal(Reason::FleetFull, &what, false, None)
    }

    pub fn refuse_no_room(&self, why: &str) -> Refusal {
        self.refusal(Reason::FleetFull, &format!("cannot be started, as {why}"), false, None)
    }

    pub fn note_fleet_full(&self, cx: &mut Context, refusal: &Refusal) {
        if cx.fleet_full_events.admits(cx.now, FLEET_FULL_EVENT_GAP) {
            // The sentence of any other refusal quotes the last error, whose stderr must stay apart.
            let message = match &self.history.last_error {
                Some(error) if refusal.reason != Reason::FleetFull => {
                    error.reworded(|error| format!("it failed to start, and may not evict another server yet: {error}"))
                }
                _ => refusal.sentence.clone().into(),
            };
            self.record(cx, EventKind::FleetFull, message);
        }
    }

    pub fn refuse_rate_limited(&self, rest: Duration) -> Refusal {
        self.refusal(Reason::RateLimited, "has asked us to wait before we send more", false, Some(rest))
    }

    pub fn refuse_needs_auth(&self) -> Refusal {
        let name = &self.key.server;
        let what = format!("refused our credential: an operator must renew it, or run `mcpwarden login {name}`");
        self.refusal(Reason::NeedsAuth, &what, false, None)
    }

    pub fn refuse_error(&self, error: &InstanceError) -> Refusal {
        let (reason, what) = match error.kind {
            InstanceErrorKind::RateLimited(rest) => {
                return Refusal { delivered: error.delivered, ..self.refuse_rate_limited(rest) };
            }
            InstanceErrorKind::NeedsAuth => return self.refuse_needs_auth(),
            InstanceErrorKind::Unreachable => (Reason::Unavailable, "cannot be reached"),
            InstanceErrorKind::Lost => (Reason::ConnectionLost, "was lost during the call"),
            InstanceErrorKind::BadReply => (Reason::Unavailable, "gave no usable answer"),
            InstanceErrorKind::IssuerDown => (Reason::Unavailable, "cannot be used for the moment"),
            InstanceErrorKind::Rejected => (Reason::Unavailable, "rejected the request"),
            InstanceErrorKind::TooLarge => {
                (Reason::TooLarge, "met a message that is too large; ask for less at a time")
            }
            InstanceErrorKind::NotReading => (Reason::Busy, "is not reading its input"),
        };
        self.refusal(reason, &format!("{what} ({})", error.detail.in_full()), error.delivered, None)
    }
}
