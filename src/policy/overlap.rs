//! Runs a second life of an instance beside its first. That is a candidate until it has been proved and the two change
//! places. It is then the old life, which finishes its calls and is stopped.

use std::sync::Arc;

use url::Url;

use super::instance::{Instance, MemorySize, OwnedTree, Phase};
use super::trial::{TrialKind, TrialStage};
use super::{Action, Context, Life, Order, Policy, Report};
use crate::config::{self, Rollout};
use crate::model::{Cause, Moment, Text, units};
use crate::snapshot::{Event, EventKind};

#[derive(Debug)]
pub struct SecondLife {
    pub generation: u64,
    pub settings: Arc<config::Server>,
    pub stage: SecondStage,
    /// It was resolved or started at this time.
    pub since: Moment,
    pub tree: Option<OwnedTree>,
    pub measured: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SecondStage {
    Resolving,
    NeedsRoom,
    Starting,
    /// It waits until the first life has no lease, since no other process could go on with a task of that one.
    Proved {
        transport: Text,
        protocol: Text,
    },
    /// It was the first life, and these calls were in flight on it.
    Finishing {
        calls: Vec<u64>,
    },
    Stopping,
}

impl SecondLife {
    pub fn is_candidate(&self) -> bool {
        !matches!(self.stage, SecondStage::Finishing { .. } | SecondStage::Stopping)
    }
}

impl Policy {
    pub fn is_second(&self, life: Life) -> bool {
        self.instances.get(&life.instance).is_some_and(|instance| instance.second_life() == Some(life))
    }

    /// Returns true for a second life that has not served.
    pub fn is_candidate(&self, life: Life) -> bool {
        let second = self.instances.get(&life.instance).and_then(|instance| instance.change.second.as_ref());
        second.is_some_and(|second| second.generation == life.generation && second.is_candidate())
    }

    pub(super) fn report_second(&mut self, now: Moment, life: Life, report: Report) {
        if self.is_second(life) {
            self.update(now, life.instance, |instance, cx| instance.report_second(cx, report));
            self.note_installed(life.instance);
        }
    }

    pub(super) fn measured_second(&mut self, life: Life, bytes: u64) {
        if self.is_second(life) {
            self.update_without_plan(life.instance, |instance, cx| instance.measured_second(cx, bytes));
        }
    }

    pub(super) fn second_lives(&self) -> impl Iterator<Item = (&Instance, &SecondLife)> {
        let instances = self.cx.with_second_life.iter().filter_map(|id| self.instances.get(id));
        instances.filter_map(|instance| Some((instance, instance.change.second.as_deref()?)))
    }
}

/// Two processes cannot listen on one port, and the old one would answer the new one's handshake.
fn share_a_port(old: &config::Launch, new: &config::Launch) -> bool {
    let (Some(old_url), Some(new_url)) = (&old.url, &new.url) else { return false };
    // A port that comes from a variable cannot be read here, and is taken to be the same.
    let port = |url: &str| Url::parse(url).ok()?.port_or_known_default();
    let differ = port(old_url).zip(port(new_url)).is_some_and(|(old, new)| old != new);
    old.command.is_some() && !differ
}

impl Instance {
    fn second_life(&self) -> Option<Life> {
        self.change.second.as_ref().map(|second| Life { instance: self.id, generation: second.generation })
    }

    pub(super) fn has_proved_candidate(&self) -> bool {
        self.change.second.as_ref().is_some_and(|second| matches!(second.stage, SecondStage::Proved { .. }))
    }

    fn move_second(&mut self, cx: &mut Context, stage: SecondStage, order: Option<Order>) {
        let Some(second) = &mut self.change.second else { return };
        second.stage = stage;
        cx.fleet_changed = true;
        let life = Life { instance: self.id, generation: second.generation };
        cx.actions.extend(order.map(|order| Action::Order(life, self.key.clone(), order)));
    }

    pub(super) fn begin_second_life(&mut self, cx: &mut Context) {
        self.change.second = Some(Box::new(SecondLife {
            generation: cx.next_number(),
            settings: self.next_settings(cx),
            stage: SecondStage::Resolving,
            since: cx.now,
            tree: None,
            measured: None,
        }));
        cx.with_second_life.insert(self.id);
        self.set_trial_stage(TrialStage::Beside);
        self.move_second(cx, SecondStage::Resolving, Some(Order::ResolveSecond));
    }

    pub(super) fn start_second_life(&mut self, cx: &mut Context) {
        let Some(second) = &mut self.change.second else { return };
        second.since = cx.now;
        second.tree = second.settings.launch.command.is_some().then_some(OwnedTree { pid: None, spawned: cx.now });
        self.move_second(cx, SecondStage::Starting, Some(Order::Start));
    }

    fn stop_second_life(&mut self, cx: &mut Context) {
        self.move_second(cx, SecondStage::Stopping, Some(Order::Stop));
    }

    pub(super) fn drop_candidate(&mut self, cx: &mut Context) {
        if self.change.second.as_ref().is_some_and(|second| second.is_candidate()) {
            self.stop_second_life(cx);
        }
    }

    pub(super) fn stop_finished_life(&mut self, cx: &mut Context) {
        let Some(SecondLife { stage: SecondStage::Finishing { calls }, .. }) = self.change.second.as_deref_mut() else {
            return;
        };
        while calls.pop_if(|number| !self.work.running.contains_key(number)).is_some() {}
        if calls.is_empty() {
            self.stop_second_life(cx);
        }
    }

    /// What a second life was doing ended with the old binary's tasks, so a trial begins again.
    pub(super) fn redo_interrupted_change(&mut self, cx: &mut Context) {
        if self.change.second.is_some() {
            cx.with_second_life.insert(self.id);
            self.stop_second_life(cx);
        }
    }

    fn report_second(&mut self, cx: &mut Context, report: Report) {
        let Some(second) = &mut self.change.second else { return };
        let is_candidate = second.is_candidate();
        match (report, &second.stage) {
            (Report::Resolved, SecondStage::Resolving) => self.second_resolved(cx),
            (Report::Spawned { pid }, SecondStage::Starting) => {
                second.tree.iter_mut().for_each(|tree| tree.pid = Some(pid));
                self.record(cx, EventKind::Started, format!("pid {pid}, beside the one that serves"));
            }
            (Report::Linked { transport, protocol }, SecondStage::Starting) => {
                self.move_second(cx, SecondStage::Proved { transport, protocol }, None);
            }
            (Report::StartFailed(error), _) if is_candidate => self.fail_beside(cx, error.detail),
            (Report::Died(cause), _) if is_candidate => self.fail_beside(cx, cause),
            (Report::LinkLost(detail), SecondStage::Proved { .. }) => self.fail_beside(cx, detail.into()),
            // Its cause follows. Until then it must not take over.
            (Report::Dying, SecondStage::Proved { .. }) => self.move_second(cx, SecondStage::Starting, None),
            (Report::Gone, SecondStage::Stopping) => {
                self.change.second = None;
                cx.with_second_life.remove(&self.id);
                cx.fleet_changed = true;
            }
            // The calls of an old life that dies are ended by its link.
            _ => {}
        }
    }

    fn second_resolved(&mut self, cx: &mut Context) {
        let Some(second) = &self.change.second else { return };
        let launch = &second.settings.launch;
        if self.settings.rollout == Rollout::Replace || share_a_port(&self.settings.launch, launch) {
            self.replace_instead(cx);
        } else if launch.command.is_some() {
            self.move_second(cx, SecondStage::NeedsRoom, None);
        } else {
            self.start_second_life(cx);
        }
    }

    fn measured_second(&mut self, cx: &mut Context, bytes: u64) {
        let Some(second) = self.change.second.as_mut().filter(|second| second.tree.is_some()) else { return };
        second.measured = Some(bytes);
        cx.fleet_changed = true;
        if let Some(limit) = self.settings.memory_limit.filter(|&limit| bytes > limit)
            && second.is_candidate()
        {
            let detail = format!("it uses {}, over its memory_limit of {}", units::size(bytes), units::size(limit));
            self.fail_beside(cx, detail.into());
        }
    }

    pub fn second_start_deadline(&self) -> Option<Moment> {
        let second = self.change.second.as_ref()?;
        let is_starting = matches!(second.stage, SecondStage::Resolving | SecondStage::Starting);
        is_starting.then(|| second.since + second.settings.start_timeout)
    }

    pub fn second_start_timed_out(&mut self, cx: &mut Context) {
        let Some(second) = &self.change.second else { return };
        let cause = Cause::from(format!("no handshake within {}", units::duration(second.settings.start_timeout)));
        self.fail_beside(cx, cause);
    }

    /// Makes a proved candidate the first life, so that it gets every call from now on.
    pub(super) fn switch_if_proved(&mut self, cx: &mut Context) {
        let Some(SecondLife { stage: SecondStage::Proved { transport, protocol }, .. }) = self.change.second.as_deref()
        else {
            return;
        };
        if self.phase != Phase::Ready || !self.work.leases.is_empty() || cx.awaiting_leases {
            return;
        }
        let (transport, protocol) = (transport.clone(), protocol.clone());
        self.cancel_canary(cx);
        self.keepalive.probe = None;
        self.finish_probes(cx, &Err("a new process took over".into()));
        self.pending_stop = None;
        self.record_takeover(cx);
        self.swap_lives();
        cx.actions.push_back(Action::Switch(self.life(), self.key.clone()));
        self.history.restarts += u64::from(self.owned());
        // A new process counts as a restart, and only a new link to a remote server as a reconnect.
        self.history.replacing = !self.owned();
        self.budget.failures = 0;
        self.phase = Phase::Starting;
        self.set_trial_stage(TrialStage::Starting);
        self.linked(cx, transport, protocol);
    }

    fn record_takeover(&mut self, cx: &mut Context) {
        let Some(trial) = self.change.trial.clone() else { return };
        let why = match (trial.kind, &trial.by) {
            (TrialKind::Restart, Some(by)) => format!("at the request of {by}"),
            _ => "its launch settings changed".into(),
        };
        let message = format!("{why}; a new process takes over, and the old one finishes its calls");
        cx.record(Event::about(&self.key, EventKind::Restarting, message).by(trial.by));
        if trial.kind != TrialKind::Restart {
            self.clear_record(cx, &why);
        }
    }

    fn swap_lives(&mut self) {
        let Some(second) = self.change.second.as_deref_mut() else { return };
        let settings = self.change.wanted.with_start_of(&second.settings);
        second.settings = std::mem::replace(&mut self.settings, settings);
        std::mem::swap(&mut self.generation, &mut second.generation);
        std::mem::swap(&mut self.tree, &mut second.tree);
        std::mem::swap(&mut self.since, &mut second.since);
        let measured = std::mem::replace(&mut second.measured, self.size.measured);
        // Until the new tree has been measured, the old one is the best guess at its size.
        self.size = MemorySize { measured, known: second.measured, ..MemorySize::default() };
        second.stage = SecondStage::Finishing { calls: self.work.running.keys().copied().collect() };
    }
}
