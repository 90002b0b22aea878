//! The one fact about an instance that matters most.

use crate::model::named_enum;
use crate::snapshot::{BreakerState, Row, State, Step, SymptomKind, Traffic};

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
    /// It waits for room in the fleet.
    Queued,
    Restarting,
    HalfOpen,
    ToolsBlocked,
    /// Its worst symptom is of this kind.
    Symptom(SymptomKind),
    /// A supervisor of the first release, which knows no symptoms, reports many errors in a row.
    Erroring,
    Failing,
    Recovering,
    /// It has been promised room, and waits for other servers to finish starting or stopping.
    AwaitingTurn,
    Starting,
    Stopping,
    Stopped,
    Draining,
    Serving,
    /// A later release reports a state that this one does not know.
    Unknown,
}

impl Row {
    /// A symptom matters most, unless the server is blocked or is losing its link.
    pub fn condition(&self) -> Condition {
        use Condition::*;
        match (self.condition_without_symptoms(), self.symptoms.first()) {
            (condition, None) | (condition @ (Unresponsive | Reconnecting | Restarting | HalfOpen), _) => condition,
            (condition, _) if condition.health() == Health::Blocked => condition,
            (_, Some(symptom)) => Symptom(symptom.kind),
        }
    }

    pub(super) fn condition_without_symptoms(&self) -> Condition {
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
            (State::Queued, _) if !self.has_room => Condition::Queued,
            (State::Queued | State::Starting, _) if self.failed_starts.0 > 0 => Condition::Restarting,
            (_, BreakerState::HalfOpen) => Condition::HalfOpen,
            (State::Unknown, _) | (_, BreakerState::Unknown) => Condition::Unknown,
            _ if !self.tool_breakers.is_empty() => Condition::ToolsBlocked,
            _ if self.symptoms.is_empty() && self.traffic.errors_in_a_row >= Traffic::AT_RISK_ERRORS => {
                Condition::Erroring
            }
            // One old failure on a server that nobody has called since is no problem.
            _ if self.breaker.failures_in_a_row > 0 && self.traffic.errors > 0 => Condition::Failing,
            (State::Queued, _) => Condition::AwaitingTurn,
            (State::Starting, _) => Condition::Starting,
            (State::Stopping, _) => Condition::Stopping,
            (State::Stopped, _) => Condition::Stopped,
            (State::Ready, _) if self.cause.is_some() => Condition::Draining,
            (State::Ready, _) if self.failed_starts.0 > 0 => Condition::Recovering,
            (State::Ready, _) => Condition::Serving,
        }
    }

    pub fn health(&self) -> Health {
        self.condition().health()
    }

    pub fn has_symptom(&self, kind: SymptomKind) -> bool {
        self.symptoms.iter().any(|symptom| symptom.kind == kind)
    }

    /// Gives a few words to follow the name, such as `refusing calls`.
    pub fn headline(&self) -> &'static str {
        let bad_calls = self.traffic.errors + self.traffic.refused;
        let are_most_calls_bad = bad_calls > 0 && bad_calls * 2 >= self.traffic.calls + self.traffic.refused;
        match self.condition() {
            Condition::Failed if !self.owned => "cannot connect",
            Condition::Restarting if !self.owned => "connecting again",
            Condition::Starting if !self.owned => "connecting",
            Condition::Serving if are_most_calls_bad => "serving, with errors",
            condition => condition.headline(),
        }
    }
}

impl Condition {
    fn health(self) -> Health {
        use Condition::*;
        match self {
            Held | NeedsAuth | Failed | Backoff | Open | RateLimited => Health::Blocked,
            Unresponsive | Reconnecting | Queued | Restarting | HalfOpen => Health::AtRisk,
            ToolsBlocked | Symptom(_) | Erroring | Failing | Recovering | Unknown => Health::AtRisk,
            Disabled | AwaitingTurn | Starting | Stopping | Stopped | Draining | Serving => Health::Healthy,
        }
    }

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
            Self::Symptom(kind) => kind.headline(),
            Self::Erroring => "answering only with errors",
            Self::Failing => "a call has just failed",
            Self::Recovering => "just recovered",
            Self::AwaitingTurn => "waiting to start",
            Self::Starting => "starting",
            Self::Stopping => "stopping",
            Self::Stopped => "stopped",
            Self::Draining => "draining",
            Self::Serving => "healthy",
            Self::Unknown => "in an unknown state",
        }
    }
}
