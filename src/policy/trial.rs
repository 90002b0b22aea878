//! Tries a new start of an instance that serves, and goes back to the old settings if it fails.
//!
//! The new settings are first resolved in a second life, so that a missing program or variable stops nothing. Under
//! `rollout = "overlap"` that life goes on to start. Otherwise the instance is restarted, and its calls wait.

use std::sync::Arc;

use super::fallback::{FallbackStage, Reload};
use super::instance::{Instance, Phase};
use super::lifecycle::{AfterStop, PendingStop};
use super::overlap::SecondLife;
use super::{Context, InstanceId, Policy};
use crate::config::{self, Rollout, Scope};
use crate::model::{Cause, InstanceKey, Moment, ServerName, Text};
use crate::snapshot::{Event, EventKind, EvictionReason};

/// All that an instance holds about replacing its process.
#[derive(Debug)]
pub struct Change {
    /// These are the file's settings. The instance's own differ only in how it was started.
    pub wanted: Arc<config::Server>,
    pub trial: Option<Trial>,
    pub second: Option<Box<SecondLife>>,
    /// An operator's last restart by overlap ended so. It is `None` if that came to no verdict.
    pub restart_result: Option<Result<(), Cause>>,
}

#[derive(Clone, Debug)]
pub struct Trial {
    pub kind: TrialKind,
    pub stage: TrialStage,
    pub by: Option<Text>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TrialKind {
    /// A failure rolls the server back.
    Reload,
    /// The new settings stay whatever happens, so the overlap only spares calls a wait.
    Forced,
    /// The settings are the same. A failure leaves the old process serving.
    Restart,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TrialStage {
    /// Another instance of its server goes first.
    Waiting,
    /// It begins as soon as an earlier second life is gone.
    Due,
    /// The second life is being tried, and the first still serves.
    Beside,
    /// The old life is finishing its calls, or is being stopped.
    Draining,
    /// The instance's only life has the new settings.
    Starting,
    /// They failed, and the old ones are being started again.
    Restoring,
}

impl Change {
    pub fn new(wanted: Arc<config::Server>) -> Self {
        Self { wanted, trial: None, second: None, restart_result: None }
    }
}

impl Policy {
    /// Begins a restart by overlap, and returns false if the instance is to be restarted in the ordinary way.
    pub fn restart_beside(&mut self, now: Moment, id: InstanceId, by: &Text) -> bool {
        let begin = |instance: &mut Instance, cx: &mut Context| {
            let fallback = cx.fallbacks.get(&instance.key.server);
            let is_tried = fallback.is_some_and(|fallback| fallback.stage != FallbackStage::RolledBack);
            if is_tried || instance.change.trial.is_some() || !instance.may_overlap() {
                return false;
            }
            instance.change.restart_result = None;
            instance.begin_trial(TrialKind::Restart, TrialStage::Due, Some(by.clone()));
            true
        };
        self.update(now, id, begin).unwrap_or(false)
    }

    pub fn restart_result(&self, id: InstanceId) -> Option<Result<(), Cause>> {
        self.instances.get(&id)?.change.restart_result.clone()
    }

    /// Closes the breakers of a server's instances and refills their restart budgets. Holds stay.
    pub fn clear_records(&mut self, now: Moment, server: &ServerName, why: &str) {
        self.update_all(now, &InstanceKey::shared(server.clone()), |instance, cx| instance.clear_record(cx, why));
    }

    pub fn is_serving(&self, id: InstanceId) -> bool {
        self.instances.get(&id).is_some_and(Instance::is_serving)
    }

    pub fn has_failed_to_start(&self, id: InstanceId) -> bool {
        let has_failed = |one: &Instance| one.budget.last_start_failed || matches!(one.phase, Phase::Failed { .. });
        self.instances.get(&id).is_some_and(has_failed)
    }
}

impl Instance {
    /// Returns true if its present settings are known to work, and so are worth going back to.
    pub fn is_serving(&self) -> bool {
        matches!(self.phase, Phase::Ready | Phase::Reconnecting { .. }) && self.keepalive.denied.is_none()
    }

    /// Returns true while a trial keeps it from serving.
    pub fn is_between_settings(&self) -> bool {
        self.change.trial.is_some() && !self.is_serving()
    }

    fn has_left_old_life(&self) -> bool {
        matches!(self.trial_stage(), Some(TrialStage::Starting | TrialStage::Restoring))
    }

    fn may_overlap(&self) -> bool {
        self.settings.rollout == Rollout::Overlap && self.is_serving() && self.pending_stop.is_none()
    }

    fn trial_stage(&self) -> Option<TrialStage> {
        self.change.trial.as_ref().map(|trial| trial.stage)
    }

    fn trial_kind(&self) -> Option<TrialKind> {
        self.change.trial.as_ref().map(|trial| trial.kind)
    }

    pub(super) fn set_trial_stage(&mut self, stage: TrialStage) {
        if let Some(trial) = &mut self.change.trial {
            trial.stage = stage;
        }
    }

    fn begin_trial(&mut self, kind: TrialKind, stage: TrialStage, by: Option<Text>) {
        self.change.trial = Some(Trial { kind, stage, by });
    }

    /// Acts on the settings that a reload has just given it. `running` are those that it had, and `before` those
    /// that the file had.
    pub fn take_up_settings(
        &mut self,
        cx: &mut Context,
        running: &config::Server,
        before: &config::Server,
        reload: &Reload,
    ) {
        let has_fallback = cx.fallbacks.contains_key(&self.key.server);
        let has_changed_files = reload.changed_files.contains(&self.id);
        let is_restoring = has_fallback && self.trial_stage() == Some(TrialStage::Restoring);
        let differs = running.launch != self.settings.launch || has_changed_files || is_restoring;
        let goes_on = match self.trial_kind() {
            // Its next life takes whatever the file then says.
            Some(TrialKind::Reload) if matches!(self.phase, Phase::Stopping(_)) && !is_restoring => has_fallback,
            Some(TrialKind::Reload) => {
                has_fallback && before.launch == self.settings.launch && !has_changed_files && !is_restoring
            }
            Some(TrialKind::Restart) => !differs,
            Some(TrialKind::Forced) | None => false,
        };
        if !goes_on {
            self.call_off_trial(cx);
        }
        if !differs {
            return;
        }
        if goes_on || has_fallback && self.is_serving() || self.may_overlap() {
            self.settings = self.settings.with_start_of(running);
        }
        match (goes_on, has_fallback) {
            (true, _) => {}
            (_, true) => self.begin_reload_trial(cx, reload),
            _ if self.may_overlap() => self.begin_trial(TrialKind::Forced, TrialStage::Due, reload.by.clone()),
            _ => self.restart_for_settings(cx),
        }
    }

    fn begin_reload_trial(&mut self, cx: &mut Context, reload: &Reload) {
        if self.is_serving() {
            return self.begin_trial(TrialKind::Reload, TrialStage::Waiting, reload.by.clone());
        }
        self.begin_trial(TrialKind::Reload, TrialStage::Draining, reload.by.clone());
        self.restart_for_settings(cx);
        // A stale server that is stopped would otherwise leave its operator with no verdict.
        let is_held = cx.holds.covering(&self.key.server, None).is_some();
        if self.phase == Phase::Stopped && self.settings.scope == Scope::Shared && !is_held {
            self.enqueue(cx);
        }
    }

    fn restart_for_settings(&mut self, cx: &mut Context) {
        self.pending_stop.take_if(|pending_stop| matches!(pending_stop, PendingStop::Unwanted(_)));
        self.relaunch(cx);
    }

    pub(super) fn take_turn(&mut self, _: &mut Context) {
        if self.trial_stage() == Some(TrialStage::Waiting) {
            self.set_trial_stage(TrialStage::Due);
        }
    }

    pub(super) fn call_off_unstarted_trial(&mut self, cx: &mut Context) {
        if !self.has_left_old_life() {
            self.call_off_trial(cx);
        }
    }

    fn call_off_trial(&mut self, cx: &mut Context) {
        let is_own_restart = self.trial_stage() == Some(TrialStage::Draining) && self.work.operator_requests.is_empty();
        if is_own_restart && self.is_serving() {
            self.pending_stop.take_if(|pending_stop| matches!(pending_stop, PendingStop::Restart { .. }));
        }
        self.end_trial(cx);
    }

    fn end_trial(&mut self, cx: &mut Context) {
        self.drop_candidate(cx);
        cx.fleet_changed |= self.change.trial.take().is_some();
    }

    /// Moves the trial and the second life on. This comes before the instance acts on a pending stop.
    pub fn advance_change(&mut self, cx: &mut Context) {
        if let Some(stage) = self.trial_stage() {
            let is_leaving = !matches!(self.phase, Phase::Ready | Phase::Reconnecting { .. })
                || self.pending_stop.as_ref().is_some_and(|pending_stop| !pending_stop.can_be_called_off());
            match stage {
                TrialStage::Waiting | TrialStage::Due | TrialStage::Beside if is_leaving => self.replace_instead(cx),
                TrialStage::Due if self.change.second.is_none() => self.begin_second_life(cx),
                TrialStage::Beside => self.switch_if_proved(cx),
                TrialStage::Starting => self.fail_if_over_limit(cx),
                _ => {}
            }
        }
        self.stop_finished_life(cx);
    }

    /// An instance that has come to rest is tried at its next start, if its server still has a fallback then.
    pub fn end_trial_at_rest(&mut self, cx: &mut Context) {
        if self.change.trial.is_some() && self.inactive() {
            self.end_trial(cx);
        }
    }

    /// Gives up the overlap, so that the old process ends before the new one starts.
    pub(super) fn replace_instead(&mut self, cx: &mut Context) {
        self.drop_candidate(cx);
        match self.trial_kind() {
            Some(TrialKind::Reload) => self.set_trial_stage(TrialStage::Draining),
            Some(TrialKind::Forced) => self.end_trial(cx),
            // Its operator restarts it in the ordinary way.
            Some(TrialKind::Restart) | None => return self.end_trial(cx),
        }
        self.relaunch(cx);
    }

    pub(super) fn next_settings(&self, cx: &Context) -> Arc<config::Server> {
        match cx.fallbacks.get(&self.key.server) {
            Some(fallback) if fallback.stage == FallbackStage::RolledBack => {
                self.change.wanted.with_start_of(&fallback.old)
            }
            _ => self.change.wanted.clone(),
        }
    }

    /// Gives the life that is about to begin its settings, and makes it a trial if those are not proved yet.
    pub fn choose_settings(&mut self, cx: &mut Context) {
        self.drop_candidate(cx);
        self.settings = self.next_settings(cx);
        let trial = self.change.trial.take();
        match cx.fallbacks.get(&self.key.server) {
            Some(fallback) if fallback.stage != FallbackStage::RolledBack => {
                self.begin_trial(TrialKind::Reload, TrialStage::Starting, fallback.by.clone());
            }
            Some(_) => self.change.trial = trial.filter(|trial| trial.stage == TrialStage::Restoring),
            None => {}
        }
    }

    /// Ends the trial of a life that has shaken hands.
    pub fn pass_trial(&mut self, cx: &mut Context) {
        if !self.has_left_old_life() {
            return;
        }
        let fallback = cx.fallbacks.get_mut(&self.key.server).filter(|one| one.stage == FallbackStage::Trying);
        match (self.trial_kind(), fallback) {
            (Some(TrialKind::Restart), _) => self.change.restart_result = Some(Ok(())),
            (Some(TrialKind::Reload), Some(fallback)) => {
                fallback.stage = FallbackStage::Proved;
                fallback.error = None;
            }
            _ => {}
        }
        self.end_trial(cx);
    }

    /// Returns true if the failed start was a trial. The old settings are then started, and the calls wait on.
    pub fn fail_trial(&mut self, cx: &mut Context, cause: &Cause) -> bool {
        match (self.trial_stage(), cx.fallbacks.get_mut(&self.key.server)) {
            (Some(TrialStage::Starting), Some(_)) => {
                self.roll_back(cx, cause, "its old ones are started again");
                self.set_trial_stage(TrialStage::Restoring);
                self.stop(cx, AfterStop::Start);
                true
            }
            (Some(TrialStage::Restoring), Some(fallback)) => {
                fallback.old_error = Some(cause.clone());
                self.end_trial(cx);
                false
            }
            _ => false,
        }
    }

    /// A new process that is too large from its start would be restarted again and again, and never come to a verdict.
    fn fail_if_over_limit(&mut self, cx: &mut Context) {
        if let Some(PendingStop::Eviction { reason: EvictionReason::OverLimit, detail, .. }) = self.pending_stop.clone()
            && self.phase == Phase::Starting
            && self.fail_trial(cx, &detail.into())
        {
            self.pending_stop = None;
        }
    }

    /// Acts on the failure of a second life. The first has served all along.
    pub(super) fn fail_beside(&mut self, cx: &mut Context, cause: Cause) {
        match self.trial_kind() {
            Some(TrialKind::Reload) => self.roll_back(cx, &cause, "it goes on serving with its old ones"),
            Some(TrialKind::Restart) => {
                let message = cause.reworded(|cause| format!("a new process failed, so the old one stays: {cause}"));
                self.record(cx, EventKind::StartFailed, message);
                self.change.restart_result = Some(Err(cause));
            }
            Some(TrialKind::Forced) | None => return self.replace_instead(cx),
        }
        self.end_trial(cx);
    }

    fn roll_back(&mut self, cx: &mut Context, cause: &Cause, what_follows: &str) {
        let Some(fallback) = cx.fallbacks.get_mut(&self.key.server) else { return };
        fallback.stage = FallbackStage::RolledBack;
        fallback.error = Some(cause.clone());
        let by = fallback.by.clone();
        let message = cause.reworded(|cause| format!("its new settings failed, so {what_follows}: {cause}"));
        cx.record(Event::about(&self.key, EventKind::RolledBack, message).by(by));
        self.history.last_error = Some(cause.clone());
    }

    /// Says, as a sentence, how far its trial has come.
    pub fn describe_trial(&self) -> Option<Text> {
        let sentence = match self.trial_stage()? {
            TrialStage::Waiting => "It takes its new settings once another of its instances has proved them.",
            TrialStage::Due => "A new process starts once an earlier one has finished its calls.",
            TrialStage::Beside if self.has_proved_candidate() => {
                "A new process is ready, and takes over once the old one has no open task or question."
            }
            TrialStage::Beside => "A new process is being proved while the old one serves.",
            TrialStage::Draining | TrialStage::Starting => "If its new settings fail, its old ones are started again.",
            TrialStage::Restoring => "Its old settings are being started again.",
        };
        Some(sentence.into())
    }
}
