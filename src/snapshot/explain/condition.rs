//! The one fact about an instance that matters most.

use crate::model::named_enum;
use crate::snapshot::{BreakerState, Row, State, Step, Traffic};

named_enum! {
    /// The variants are ordered from best to worst.
    Health {
        Healthy = "healthy",
        AtRisk = "at risk",
        // Its calls are refused.
        Blocked = "blocked",
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Condition {
    Disabled,
    Held,
    NeedsAuth,
    Failed,
    Backoff,
    Open,
    RateLimited,
    Unresponsive,
    Reconnecting,
    Queued,
    Restarting,
    HalfOpen,
    ToolsBlocked,
    Erroring,
    Failing,
    Recovering,
    Starting,
    Stopping,
    Stopped,
    Draining,
    Serving,
    /// A later release reports a state that this one does not know.
    Unknown,
}

impl Row {
    pub fn condition(&self) -> Condition {
        match (self.state, self.breaker.state) {
            (State::Disabled, _) => Condition::Disabled,
            (_, BreakerState::Held) => Condition::Held,
            (State::NeedsAuth, _) => Condition::NeedsAuth,
            (State::Failed, _) => Condition::Failed,
            (State::Backoff, _) => Condition::Backoff,
            (_, BreakerState::Open) => Condition::Open,
            _ if self.when(Step::EndRateLimit).is_some() => Condition::RateLimited,
            (State::Unresponsive, _) => Condition::Unresponsive,
            (State::Ready, _) if self.keepalive.misses > 0 => Condition::Unresponsive,
            (State::Reconnecting, _) => Condition::Reconnecting,
            (State::Queued, _) => Condition::Queued,
            (State::Starting, _) if self.failed_starts.0 > 0 => Condition::Restarting,
            (_, BreakerState::HalfOpen) => Condition::HalfOpen,
            (State::Unknown, _) | (_, BreakerState::Unknown) => Condition::Unknown,
            _ if !self.tool_breakers.is_empty() => Condition::ToolsBlocked,
            _ if self.traffic.errors_in_a_row >= Traffic::AT_RISK_ERRORS => Condition::Erroring,
            // One old failure on a server that nobody has called since is no problem.
            _ if self.breaker.failures_in_a_row > 0 && self.traffic.errors > 0 => Condition::Failing,
            (State::Starting, _) => Condition::Starting,
            (State::Stopping, _) => Condition::Stopping,
            (State::Stopped, _) => Condition::Stopped,
            (State::Ready, _) if self.cause.is_some() => Condition::Draining,
            (State::Ready, _) if self.failed_starts.0 > 0 => Condition::Recovering,
            (State::Ready, _) => Condition::Serving,
        }
    }

    pub fn health(&self) -> Health {
        use Condition::*;
        match self.condition() {
            Held | NeedsAuth | Failed | Backoff | Open | RateLimited => Health::Blocked,
            Unresponsive | Reconnecting | Queued | Restarting | HalfOpen => Health::AtRisk,
            ToolsBlocked | Erroring | Failing | Recovering | Unknown => Health::AtRisk,
            Disabled | Starting | Stopping | Stopped | Draining | Serving => Health::Healthy,
        }
    }
}

impl Condition {
    pub fn headline(self) -> &'static str {
        match self {
            Self::Disabled => "disabled",
            Self::Held => "held by an operator",
            Self::NeedsAuth => "needs a credential",
            Self::Failed => "cannot stay up",
            Self::Backoff => "down, about to retry",
            Self::Open => "refusing calls",
            Self::RateLimited => "rate limited",
            Self::Unresponsive => "not answering probes",
            Self::Reconnecting => "reconnecting",
            Self::Queued => "waiting for room",
            Self::Restarting => "restarting",
            Self::HalfOpen => "on trial",
            Self::ToolsBlocked => "some tools are blocked",
            Self::Erroring => "answering only with errors",
            Self::Failing => "calls are failing",
            Self::Recovering => "just recovered",
            Self::Starting => "starting",
            Self::Stopping => "stopping",
            Self::Stopped => "stopped",
            Self::Draining => "draining",
            Self::Serving => "healthy",
            Self::Unknown => "in an unknown state",
        }
    }
}
