//! The saved forms of fallbacks, trials and second lives.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::config::{self, SavedStart};
use crate::model::Moment;
use crate::model::saved::SavedCause;
use crate::policy::fallback::{Fallback, FallbackStage};
use crate::policy::instance::{Instance, OwnedTree};
use crate::policy::overlap::{SecondLife, SecondStage};
use crate::policy::trial::{Change, Trial, TrialKind, TrialStage};

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedFallback {
    old: SavedStart,
    stage: SavedFallbackStage,
    error: Option<SavedCause>,
    old_error: Option<SavedCause>,
    by: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
enum SavedFallbackStage {
    Trying,
    Proved,
    RolledBack,
}

impl From<&Fallback> for SavedFallback {
    fn from(fallback: &Fallback) -> Self {
        Self {
            old: fallback.old.as_ref().into(),
            stage: match fallback.stage {
                FallbackStage::Trying => SavedFallbackStage::Trying,
                FallbackStage::Proved => SavedFallbackStage::Proved,
                FallbackStage::RolledBack => SavedFallbackStage::RolledBack,
            },
            error: fallback.error.as_ref().map(Into::into),
            old_error: fallback.old_error.as_ref().map(Into::into),
            by: fallback.by.as_deref().map(Into::into),
        }
    }
}

impl From<SavedFallback> for Fallback {
    fn from(saved: SavedFallback) -> Self {
        Self {
            old: Arc::new(saved.old.into()),
            stage: match saved.stage {
                SavedFallbackStage::Trying => FallbackStage::Trying,
                SavedFallbackStage::Proved => FallbackStage::Proved,
                SavedFallbackStage::RolledBack => FallbackStage::RolledBack,
            },
            error: saved.error.map(Into::into),
            old_error: saved.old_error.map(Into::into),
            by: saved.by.map(Into::into),
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SavedChange {
    /// This is set if the instance was not started as the file now says.
    start: Option<SavedStart>,
    trial: Option<SavedTrial>,
    second: Option<SavedSecondLife>,
}

/// An operator's restart is not saved, since its command does not outlive an upgrade.
#[derive(Debug, Serialize, Deserialize)]
struct SavedTrial {
    is_forced: bool,
    stage: SavedTrialStage,
    by: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
enum SavedTrialStage {
    Waiting,
    Due,
    Draining,
    Starting,
    Restoring,
}

/// This is only enough to have it stopped.
#[derive(Debug, Serialize, Deserialize)]
struct SavedSecondLife {
    generation: u64,
    spawned: Option<Moment>,
    measured: Option<u64>,
}

impl From<&Trial> for SavedTrial {
    fn from(trial: &Trial) -> Self {
        Self {
            is_forced: trial.kind == TrialKind::Forced,
            stage: match trial.stage {
                TrialStage::Waiting => SavedTrialStage::Waiting,
                TrialStage::Due | TrialStage::Beside => SavedTrialStage::Due,
                TrialStage::Draining => SavedTrialStage::Draining,
                TrialStage::Starting => SavedTrialStage::Starting,
                TrialStage::Restoring => SavedTrialStage::Restoring,
            },
            by: trial.by.as_deref().map(Into::into),
        }
    }
}

impl From<SavedTrial> for Trial {
    fn from(saved: SavedTrial) -> Self {
        Self {
            kind: if saved.is_forced { TrialKind::Forced } else { TrialKind::Reload },
            stage: match saved.stage {
                SavedTrialStage::Waiting => TrialStage::Waiting,
                SavedTrialStage::Due => TrialStage::Due,
                SavedTrialStage::Draining => TrialStage::Draining,
                SavedTrialStage::Starting => TrialStage::Starting,
                SavedTrialStage::Restoring => TrialStage::Restoring,
            },
            by: saved.by.map(Into::into),
        }
    }
}

impl SavedChange {
    /// Gives `None` for an instance that runs as the file says, with no change under way.
    pub fn of(instance: &Instance) -> Option<Self> {
        let Change { wanted, trial, second, .. } = &instance.change;
        let saved = Self {
            start: (instance.settings != *wanted).then(|| instance.settings.as_ref().into()),
            trial: trial.as_ref().filter(|trial| trial.kind != TrialKind::Restart).map(Into::into),
            second: second.as_ref().map(|second| SavedSecondLife {
                generation: second.generation,
                spawned: second.tree.map(|tree| tree.spawned),
                measured: second.measured,
            }),
        };
        (saved.start.is_some() || saved.trial.is_some() || saved.second.is_some()).then_some(saved)
    }

    /// Gives the instance's own settings too.
    pub fn restore(self, wanted: Arc<config::Server>) -> (Arc<config::Server>, Change) {
        let settings = self.start.map_or_else(|| wanted.clone(), |start| wanted.with_start_of(&start.into()));
        let second = self.second.map(|SavedSecondLife { generation, spawned, measured }| SecondLife {
            generation,
            settings: settings.clone(),
            stage: SecondStage::Stopping,
            since: Moment::ZERO,
            tree: spawned.map(|spawned| OwnedTree { pid: None, spawned }),
            measured,
        });
        (settings, Change { trial: self.trial.map(Into::into), second: second.map(Box::new), ..Change::new(wanted) })
    }
}
