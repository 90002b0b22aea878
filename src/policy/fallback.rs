//! Keeps a server's old settings while a reload tries new ones, and goes on using them if the new ones fail.
//!
//! One instance is tried first, so that a bad change restarts as few as it can. The others follow once it has passed.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::instance::Instance;
use super::trial::{TrialKind, TrialStage};
use super::{InstanceId, Life, Policy};
use crate::config::{self, Canary, Config};
use crate::model::{Cause, InstanceKey, ServerName, Text, ToolName};

/// Says how a config is to be put in force. The default proves nothing.
#[derive(Clone, Debug, Default)]
pub struct Reload {
    /// A server that serves keeps its old settings, unless the new ones start.
    pub proves: bool,
    pub by: Option<Text>,
    /// The files that these instances were started from now hold other values.
    pub changed_files: BTreeSet<InstanceId>,
}

/// The settings that a server last served with. They are kept until it serves with those of the file.
#[derive(Clone, Debug)]
pub struct Fallback {
    pub old: Arc<config::Server>,
    pub stage: FallbackStage,
    /// The file's settings last failed with this. The server is stale while it is set, even during another trial.
    pub error: Option<Cause>,
    /// The old settings then failed too, with this.
    pub old_error: Option<Cause>,
    pub by: Option<Text>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FallbackStage {
    /// Every start tries the file's settings, and none has passed yet.
    Trying,
    /// One instance has passed, and others are still to be tried.
    Proved,
    /// Every start uses the old settings.
    RolledBack,
}

impl Policy {
    pub fn fallback(&self, server: &ServerName) -> Option<&Fallback> {
        self.cx.fallbacks.get(server)
    }

    pub fn servers_with_fallback(&self) -> Vec<ServerName> {
        self.cx.fallbacks.keys().cloned().collect()
    }

    /// Returns true while a trial of any instance that the target means has not ended.
    pub fn is_on_trial(&self, target: &InstanceKey) -> bool {
        self.matching(target).any(|instance| instance.change.trial.is_some())
    }

    /// Gives the settings that are in force for an instance, which a rollback makes differ from the file's.
    pub fn settings(&self, key: &InstanceKey) -> Option<Arc<config::Server>> {
        let instance = self.id(key).and_then(|id| self.instances.get(&id));
        instance.map(|instance| &instance.settings).or_else(|| self.servers.get(&key.server)).cloned()
    }

    pub fn settings_of_life(&self, life: Life) -> Option<Arc<config::Server>> {
        let instance = self.instances.get(&life.instance)?;
        let second = instance.change.second.as_ref().filter(|second| second.generation == life.generation);
        Some(second.map_or(&instance.settings, |second| &second.settings).clone())
    }

    /// Gives the canary that this life must pass before it counts as linked. A hold keeps it from being sent.
    pub fn canary_to_pass(&self, life: Life) -> Option<Canary> {
        let instance = self.instances.get(&life.instance)?;
        let is_tried = match instance.change.trial.as_ref()?.stage {
            TrialStage::Beside => self.is_second(life),
            TrialStage::Starting => self.is_current(life),
            _ => false,
        };
        if !is_tried {
            return None;
        }
        let canary = self.settings_of_life(life)?.canary.clone()?;
        self.cx.holds.covering(&instance.key.server, Some(&ToolName::new(&canary.tool))).is_none().then_some(canary)
    }

    /// Decides which servers have settings to fall back on. This must come before the config is put in force.
    pub(super) fn choose_fallbacks(&mut self, config: &Config, reload: &Reload) {
        let mut earlier = std::mem::take(&mut self.cx.fallbacks);
        if !reload.proves {
            return;
        }
        for (name, before) in &self.servers {
            let Some(new) = config.servers.get(name.as_str()) else { continue };
            // The instances of another scope are other instances, with nothing to go back to.
            if !new.enabled || !before.enabled || new.scope != before.scope {
                continue;
            }
            let target = InstanceKey::shared(name.clone());
            let change = ServerChange { before, new, reload, instances: self.matching(&target).collect() };
            let fallback = match earlier.remove(name) {
                Some(fallback) => change.renew(fallback),
                None => change.first_fallback(),
            };
            self.cx.fallbacks.extend(fallback.map(|fallback| (name.clone(), fallback)));
        }
    }

    /// Gives instances their turns, calls trials off after a failure, and drops each fallback that is no longer needed.
    pub(super) fn steer_trials(&mut self) {
        let stages: Vec<_> = self.cx.fallbacks.iter().map(|(server, one)| (server.clone(), one.stage)).collect();
        for (server, stage) in stages {
            let trials = self.reload_trials(&server);
            let are_all_waiting = trials.iter().all(|(_, stage)| *stage == TrialStage::Waiting);
            let (count, step): (usize, fn(&mut Instance, &mut super::Context)) = match stage {
                FallbackStage::RolledBack => (trials.len(), Instance::call_off_unstarted_trial),
                FallbackStage::Trying => (usize::from(are_all_waiting), Instance::take_turn),
                FallbackStage::Proved => (trials.len(), Instance::take_turn),
            };
            for (id, _) in trials.iter().take(count) {
                self.update_without_plan(*id, step);
            }
            if stage == FallbackStage::Proved && trials.is_empty() {
                self.cx.fallbacks.remove(&server);
            }
        }
    }

    /// Lists a server's trials of new settings. The instance that a restart would disturb least comes first.
    fn reload_trials(&self, server: &ServerName) -> Vec<(InstanceId, TrialStage)> {
        let target = InstanceKey::shared(server.clone());
        let rank = |instance: &Instance| {
            let trial = instance.change.trial.as_ref().filter(|trial| trial.kind == TrialKind::Reload)?;
            Some(((instance.in_flight(), instance.last_used), instance.id, trial.stage))
        };
        let mut trials: Vec<_> = self.matching(&target).filter_map(rank).collect();
        trials.sort_by_key(|(rank, ..)| *rank);
        trials.into_iter().map(|(_, id, stage)| (id, stage)).collect()
    }
}

/// What a reload does to one server.
struct ServerChange<'a> {
    before: &'a Arc<config::Server>,
    new: &'a config::Server,
    reload: &'a Reload,
    instances: Vec<&'a Instance>,
}

impl ServerChange<'_> {
    fn has_changed_files(&self, instance: &Instance) -> bool {
        self.reload.changed_files.contains(&instance.id)
    }

    fn differs(&self, instance: &Instance) -> bool {
        self.has_changed_files(instance) || !instance.inactive() && instance.settings.launch != self.new.launch
    }

    fn first_fallback(&self) -> Option<Fallback> {
        let serving = self.instances.iter().find(|instance| instance.is_serving() && self.differs(instance))?;
        let (old, by) = (serving.settings.clone(), self.reload.by.clone());
        Some(Fallback { old, stage: FallbackStage::Trying, error: None, old_error: None, by })
    }

    /// Has the file tried again, unless it now agrees with what runs.
    fn renew(&self, fallback: Fallback) -> Option<Fallback> {
        let is_unsettled = |instance: &&Instance| self.differs(instance) || instance.is_between_settings();
        let is_known_to_start =
            fallback.old.launch == self.new.launch || self.instances.iter().any(|instance| instance.is_serving());
        if is_known_to_start && !self.instances.iter().any(is_unsettled) {
            return None;
        }
        let is_same_file =
            self.before.launch == self.new.launch && !self.instances.iter().any(|one| self.has_changed_files(one));
        let old = match fallback.stage {
            FallbackStage::Trying | FallbackStage::Proved if is_same_file => return Some(fallback),
            FallbackStage::Proved => self.before.clone(),
            FallbackStage::Trying | FallbackStage::RolledBack => fallback.old,
        };
        let by = self.reload.by.clone();
        Some(Fallback { old, stage: FallbackStage::Trying, error: fallback.error, old_error: None, by })
    }
}
