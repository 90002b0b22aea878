//! The saved forms of where an instance stands in its life, and of why it is to stop.

use serde::{Deserialize, Serialize};

use super::breaker::SavedOpenReason;
use crate::model::Moment;
use crate::policy::instance::{Phase, QueueStage, Retirement};
use crate::policy::lifecycle::{AfterStop, PendingStop};
use crate::snapshot::EvictionReason;

#[derive(Debug, Serialize, Deserialize)]
pub enum SavedPhase {
    Stopped,
    Queued { arrival: u64, stage: SavedQueueStage },
    Starting,
    Ready,
    Dying,
    Reconnecting { attempt_at: Option<Moment> },
    Stopping(SavedAfterStop),
    Backoff { until: Moment },
    CrowdedOut { retry_at: Moment },
    Failed { retry_at: Option<Moment> },
    NeedsAuth { retry_at: Option<Moment> },
}

impl From<Phase> for SavedPhase {
    fn from(live: Phase) -> Self {
        match live {
            Phase::Stopped => Self::Stopped,
            Phase::Queued { arrival, stage } => Self::Queued { arrival, stage: stage.into() },
            Phase::Starting => Self::Starting,
            Phase::Ready => Self::Ready,
            Phase::Dying => Self::Dying,
            Phase::Reconnecting { attempt_at } => Self::Reconnecting { attempt_at },
            Phase::Stopping(after) => Self::Stopping(after.into()),
            Phase::Backoff { until } => Self::Backoff { until },
            Phase::RestartNeedsRoom { retry_at } => Self::CrowdedOut { retry_at },
            Phase::Failed { retry_at } => Self::Failed { retry_at },
            Phase::NeedsAuth { retry_at } => Self::NeedsAuth { retry_at },
        }
    }
}

impl From<SavedPhase> for Phase {
    fn from(saved: SavedPhase) -> Self {
        match saved {
            SavedPhase::Stopped => Self::Stopped,
            SavedPhase::Queued { arrival, stage } => Self::Queued { arrival, stage: stage.into() },
            SavedPhase::Starting => Self::Starting,
            SavedPhase::Ready => Self::Ready,
            SavedPhase::Dying => Self::Dying,
            SavedPhase::Reconnecting { attempt_at } => Self::Reconnecting { attempt_at },
            SavedPhase::Stopping(after) => Self::Stopping(after.into()),
            SavedPhase::Backoff { until } => Self::Backoff { until },
            SavedPhase::CrowdedOut { retry_at } => Self::RestartNeedsRoom { retry_at },
            SavedPhase::Failed { retry_at } => Self::Failed { retry_at },
            SavedPhase::NeedsAuth { retry_at } => Self::NeedsAuth { retry_at },
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum SavedQueueStage {
    Resolving,
    NeedsRoom,
    Promised,
}

impl From<QueueStage> for SavedQueueStage {
    fn from(live: QueueStage) -> Self {
        match live {
            QueueStage::Resolving => Self::Resolving,
            QueueStage::NeedsRoom => Self::NeedsRoom,
            QueueStage::Promised | QueueStage::AwaitsSibling => Self::Promised,
        }
    }
}

impl From<SavedQueueStage> for QueueStage {
    fn from(saved: SavedQueueStage) -> Self {
        match saved {
            SavedQueueStage::Resolving => Self::Resolving,
            SavedQueueStage::NeedsRoom => Self::NeedsRoom,
            SavedQueueStage::Promised => Self::Promised,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum SavedAfterStop {
    Rest,
    Start,
    Retry(SavedOpenReason),
    AwaitAuth,
    AwaitRateLimit,
}

impl From<AfterStop> for SavedAfterStop {
    fn from(live: AfterStop) -> Self {
        match live {
            AfterStop::StayStopped => Self::Rest,
            AfterStop::Start => Self::Start,
            AfterStop::Retry(reason) => Self::Retry(reason.into()),
            AfterStop::AwaitAuth => Self::AwaitAuth,
            AfterStop::AwaitRateLimit => Self::AwaitRateLimit,
        }
    }
}

impl From<SavedAfterStop> for AfterStop {
    fn from(saved: SavedAfterStop) -> Self {
        match saved {
            SavedAfterStop::Rest => Self::StayStopped,
            SavedAfterStop::Start => Self::Start,
            SavedAfterStop::Retry(reason) => Self::Retry(reason.into()),
            SavedAfterStop::AwaitAuth => Self::AwaitAuth,
            SavedAfterStop::AwaitRateLimit => Self::AwaitRateLimit,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum SavedRetirement {
    Unneeded,
    Unconfigured,
}

impl From<Retirement> for SavedRetirement {
    fn from(live: Retirement) -> Self {
        match live {
            Retirement::Unneeded => Self::Unneeded,
            Retirement::Unconfigured => Self::Unconfigured,
        }
    }
}

impl From<SavedRetirement> for Retirement {
    fn from(saved: SavedRetirement) -> Self {
        match saved {
            SavedRetirement::Unneeded => Self::Unneeded,
            SavedRetirement::Unconfigured => Self::Unconfigured,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum SavedPendingStop {
    Unresponsive,
    Unreachable(String),
    Hung,
    Restart { detail: String, by: Option<String> },
    Eviction { reason: SavedEvictionReason, detail: String, by: Option<String> },
    Dismissed(String),
}

impl From<&PendingStop> for SavedPendingStop {
    fn from(live: &PendingStop) -> Self {
        match live {
            PendingStop::Unresponsive => Self::Unresponsive,
            PendingStop::Unreachable(detail) => Self::Unreachable(detail.to_string()),
            PendingStop::Hung => Self::Hung,
            PendingStop::Restart { detail, by } => {
                Self::Restart { detail: detail.to_string(), by: by.as_deref().map(Into::into) }
            }
            PendingStop::Eviction { reason, detail, by } => Self::Eviction {
                reason: (*reason).into(),
                detail: detail.to_string(),
                by: by.as_deref().map(Into::into),
            },
            PendingStop::Unwanted(detail) => Self::Dismissed(detail.to_string()),
        }
    }
}

impl From<SavedPendingStop> for PendingStop {
    fn from(saved: SavedPendingStop) -> Self {
        match saved {
            SavedPendingStop::Unresponsive => Self::Unresponsive,
            SavedPendingStop::Unreachable(detail) => Self::Unreachable(detail.into()),
            SavedPendingStop::Hung => Self::Hung,
            SavedPendingStop::Restart { detail, by } => Self::Restart { detail: detail.into(), by: by.map(Into::into) },
            SavedPendingStop::Eviction { reason, detail, by } => {
                Self::Eviction { reason: reason.into(), detail: detail.into(), by: by.map(Into::into) }
            }
            SavedPendingStop::Dismissed(detail) => Self::Unwanted(detail.into()),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SavedEvictionReason {
    OverCap,
    OverMemory,
    OverLimit,
    Idle,
    AgentLeft,
    Operator,
}

impl From<EvictionReason> for SavedEvictionReason {
    fn from(live: EvictionReason) -> Self {
        match live {
            EvictionReason::OverCap => Self::OverCap,
            EvictionReason::OverMemory => Self::OverMemory,
            EvictionReason::OverLimit => Self::OverLimit,
            EvictionReason::Idle => Self::Idle,
            EvictionReason::AgentLeft => Self::AgentLeft,
            EvictionReason::Operator => Self::Operator,
        }
    }
}

impl From<SavedEvictionReason> for EvictionReason {
    fn from(saved: SavedEvictionReason) -> Self {
        match saved {
            SavedEvictionReason::OverCap => Self::OverCap,
            SavedEvictionReason::OverMemory => Self::OverMemory,
            SavedEvictionReason::OverLimit => Self::OverLimit,
            SavedEvictionReason::Idle => Self::Idle,
            SavedEvictionReason::AgentLeft => Self::AgentLeft,
            SavedEvictionReason::Operator => Self::Operator,
        }
    }
}
