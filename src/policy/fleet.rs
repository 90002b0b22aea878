//! Keeps the fleet within its caps, by deciding which instances may start and which are evicted for them.

use std::collections::BTreeSet;
use std::time::Duration;

use super::instance::{Instance, Phase, QueueStage};
use super::lifecycle::PendingStop;
use super::usage::{EvictionCandidate, Usage};
use super::{Context, InstanceId, Policy};
use crate::config::{Package, Scope};
use crate::model::{Moment, Refusal, StopCause, units};
use crate::snapshot::EvictionReason;

/// This many servers may be starting at once.
pub const MAX_STARTING: usize = 8;
/// A start stops counting against `MAX_STARTING` after this, so that hung ones hold nobody up.
pub const START_SLOT: Duration = Duration::from_secs(10);

/// One round of planning. It is thrown away afterwards, so no reservation can outlive its reason.
pub(super) struct Plan {
    /// This counts every tree that exists now.
    pub present: Usage,
    /// This counts the fleet as it will be once the teardowns under way are over and the promised starts have happened.
    pub future: Usage,
    /// This counts the pinned trees, whose room no newcomer can have.
    pins: Usage,
    /// These instances could be evicted. The last is the first to go.
    candidates: Vec<EvictionCandidate>,
    pub starting: usize,
    /// A first start of each of these is under way.
    installing: Vec<Package>,
    /// An instance earlier in the queue has not started, so no later one may.
    pub start_barred: bool,
    /// An instance earlier in the queue has been promised no room, so no later one may be.
    pub blocked: bool,
    /// Not even every eviction would make room for an instance, so the queue behind it need not be looked at.
    is_exhausted: bool,
    /// A size or a command is not known yet, so there may be more room than it seems.
    uncertain: bool,
    /// These instances are to take no new calls, so that they can be evicted.
    making_room: BTreeSet<InstanceId>,
    look_again: Option<Moment>,
}

impl Plan {
    pub fn look_again_at(&mut self, at: Moment) {
        self.look_again = Some(self.look_again.map_or(at, |earlier| earlier.min(at)));
    }

    /// Takes the candidates whose eviction would make `fits` hold, in order. Returns `None` if not even all of them
    /// would.
    fn take_candidates(
        &mut self,
        may_take: impl Fn(&EvictionCandidate) -> bool,
        fits: impl Fn(&Usage) -> bool,
    ) -> Option<Vec<(EvictionCandidate, EvictionReason)>> {
        let mut usage = self.future;
        let mut chosen = Vec::new();
        let mut remaining = self.candidates.iter().rev().take_while(|candidate| may_take(candidate));
        while !fits(&usage) {
            let candidate = *remaining.next()?;
            chosen.push((candidate, exceeded_cap(&usage, &fits)));
            usage.remove(candidate.bytes);
        }
        self.candidates.truncate(self.candidates.len() - chosen.len());
        self.future = usage;
        Some(chosen)
    }
}

/// Says which cap a usage that does not fit is over. That is memory, unless its count alone is too high.
fn exceeded_cap(usage: &Usage, fits: impl Fn(&Usage) -> bool) -> EvictionReason {
    if fits(&usage.without_memory_cap()) { EvictionReason::OverMemory } else { EvictionReason::OverCap }
}

impl Policy {
    pub(super) fn plan(&mut self) {
        self.cx.fleet_changed = false;
        self.steer_trials();
        let mut plan = self.begin_plan();
        self.enforce_caps(&mut plan);
        self.count_second_lives(&mut plan);
        for id in std::mem::take(&mut self.promised) {
            self.set_stage(id, QueueStage::NeedsRoom);
        }
        self.plan_called_starts(&mut plan);
        for id in self.cx.room.background.values().copied().collect::<Vec<_>>() {
            self.plan_start(&mut plan, id);
        }
        self.start_second_lives(&mut plan);
        self.cx.room.changed.clear();
        let changed =
            self.with_tree().filter(|instance| instance.making_room != plan.making_room.contains(&instance.id));
        for id in changed.map(|instance| instance.id).collect::<Vec<_>>() {
            let makes_room = plan.making_room.contains(&id);
            self.update_without_plan(id, |instance, _| {
                instance.making_room = makes_room && instance.phase == Phase::Ready
            });
        }
        self.plan_at = plan.look_again;
        self.contended = plan.blocked;
    }

    /// Goes through the instances that calls wait for, in turn, for as long as there is any room to hand out.
    fn plan_called_starts(&mut self, plan: &mut Plan) {
        let mut reached = None;
        while !plan.is_exhausted
            && (!plan.blocked || !plan.candidates.is_empty())
            && let Some((turn, id)) = self.cx.room.called.after(reached)
        {
            reached = Some(turn);
            self.plan_start(plan, id);
        }
        // A call that no eviction could help is told so at once, however far back in the queue it is.
        for id in std::mem::take(&mut self.cx.room.changed) {
            let is_further_back = |instance: &Instance| {
                instance.room_turn() > reached
                    && matches!(instance.phase, Phase::Queued { stage: QueueStage::NeedsRoom, .. })
            };
            if self.instances.get(&id).is_some_and(is_further_back) {
                self.refuse_if_hopeless(plan, id);
            }
        }
    }

    pub(super) fn with_tree(&self) -> impl Iterator<Item = &Instance> {
        self.cx.room.with_tree.iter().filter_map(|id| self.instances.get(id))
    }

    /// Begins a plan with the fleet as it stands.
    fn begin_plan(&self) -> Plan {
        let now = self.cx.now;
        let assumed = self.server_memory;
        let empty = Usage::new(self.caps);
        let mut plan = Plan {
            present: empty,
            future: empty,
            pins: empty,
            candidates: self.candidates(),
            starting: 0,
            installing: self.installing(),
            start_barred: false,
            blocked: false,
            is_exhausted: false,
            uncertain: self.cx.room.resolving > 0,
            making_room: BTreeSet::new(),
            look_again: None,
        };
        for instance in self.with_tree() {
            let Some(tree) = instance.tree else { continue };
            plan.present.add(instance.expected_bytes(assumed));
            if instance.alive() {
                plan.future.add(instance.expected_bytes(assumed));
                if instance.settings.pinned {
                    plan.pins.add(instance.measured_bytes());
                }
                plan.uncertain |= !instance.size.measured_when_ready && now < tree.spawned + START_SLOT;
            }
            if now < tree.spawned + START_SLOT
                && (instance.phase == Phase::Starting || !instance.size.measured_when_ready)
            {
                plan.starting += usize::from(instance.phase == Phase::Starting);
                plan.look_again_at(tree.spawned + START_SLOT);
            }
        }
        plan
    }

    /// Lists the instances that could be evicted. The last is the first to go, so idle ones come after busy ones.
    pub(super) fn candidates(&self) -> Vec<EvictionCandidate> {
        let mut candidates: Vec<_> = self.with_tree().filter_map(|one| one.as_candidate(self.server_memory)).collect();
        candidates.sort_unstable_by_key(|candidate| std::cmp::Reverse(candidate.rank));
        candidates
    }

    /// Brings a fleet that is over its caps back within them. Idle servers are evicted at once, and busy ones are
    /// drained if it lasts.
    fn enforce_caps(&mut self, plan: &mut Plan) {
        let staying = self.with_tree().filter(|instance| instance.alive());
        // Guesses at sizes keep newcomers out, but they evict nobody.
        let guessed: u64 =
            staying.map(|one| one.expected_bytes(self.server_memory).saturating_sub(one.measured_bytes())).sum();
        let fits = |usage: &Usage| usage.within_bounds(guessed);
        while !fits(&plan.future)
            && let Some(candidate) = plan.candidates.pop()
        {
            let reason = exceeded_cap(&plan.future, fits);
            plan.future.remove(candidate.bytes);
            if candidate.idle {
                self.evict(candidate.id, reason, None);
                continue;
            }
            let drain_at = *self.over_budget_since.get_or_insert(self.cx.now) + self.cx.queue_timeout / 3;
            if drain_at <= self.cx.now {
                plan.making_room.insert(candidate.id);
            } else {
                plan.look_again_at(drain_at)
            }
            plan.blocked = true;
        }
        if !plan.blocked {
            self.over_budget_since = None;
        }
    }

    /// Starts a queued instance, promises it room, or leaves it waiting.
    fn plan_start(&mut self, plan: &mut Plan, id: InstanceId) {
        let Some(instance) = self.instances.get(&id) else { return };
        let bytes = instance.expected_bytes(self.server_memory);
        let resolved = !matches!(instance.phase, Phase::Queued { stage: QueueStage::Resolving, .. });
        let package = self.package_to_install(instance);
        let sibling_deadline = instance.sibling_deadline();
        let awaits_sibling =
            self.cx.now < sibling_deadline && package.as_ref().is_some_and(|own| plan.installing.contains(own));
        let promised = !plan.blocked && plan.future.has_room_for(bytes) || resolved && self.make_room(plan, id, bytes);
        if promised {
            plan.future.add(bytes);
        }
        if !resolved {
            return;
        }
        if promised && awaits_sibling {
            plan.look_again_at(sibling_deadline);
            return self.set_stage(id, QueueStage::AwaitsSibling);
        }
        plan.start_barred |= promised && (plan.starting >= MAX_STARTING || !plan.present.has_room_for(bytes));
        if promised && !plan.start_barred {
            plan.present.add(bytes);
            plan.starting += 1;
            plan.installing.extend(package);
            self.update_without_plan(id, Instance::start);
        } else {
            self.set_stage(id, if promised { QueueStage::Promised } else { QueueStage::NeedsRoom });
        }
    }

    fn set_stage(&mut self, id: InstanceId, new: QueueStage) {
        if let Some(Instance { phase: Phase::Queued { stage, .. }, .. }) = self.instances.get_mut(&id)
            && *stage != QueueStage::Resolving
        {
            *stage = new;
            if new != QueueStage::NeedsRoom {
                self.promised.push(id);
            }
        }
    }

    /// Finds room for a start that no call waits for. Only private instances that have served no call give way to it.
    /// A trial of settings had room until its old process ended, and owes a verdict, so any idle server gives way to that.
    fn make_background_room(&mut self, plan: &mut Plan, id: InstanceId, bytes: u64) -> bool {
        if plan.uncertain && plan.future.without_memory_cap().has_room_for(0) {
            return false;
        }
        let Some(instance) = self.instances.get(&id) else { return false };
        let is_on_trial = instance.change.trial.is_some();
        if is_on_trial && plan.blocked {
            return false;
        }
        let gives_way = |candidate: &EvictionCandidate| candidate.unused || is_on_trial && candidate.idle;
        if (is_on_trial || instance.settings.scope != Scope::Client)
            && !plan.blocked
            && let Some(candidates) = plan.take_candidates(gives_way, |usage| usage.has_room_for(bytes))
        {
            candidates.into_iter().for_each(|(candidate, reason)| self.evict(candidate.id, reason, Some(id)));
            return true;
        }
        self.update_without_plan(id, |instance, cx| instance.leave_queue(cx, "the fleet has no free room"));
        false
    }

    /// Evicts or drains other instances for a newcomer that a call waits for. Returns true if its room is now certain.
    fn make_room(&mut self, plan: &mut Plan, id: InstanceId, bytes: u64) -> bool {
        let Some(instance) = self.instances.get(&id) else { return false };
        let Some(first_call) = instance.work.waiting.iter().find(|call| call.may_evict()) else {
            return self.make_background_room(plan, id, bytes);
        };
        let drain_at = first_call.began + self.cx.queue_timeout / 3;
        let turn = instance.room_turn();
        if self.refuse_if_hopeless(plan, id) {
            return false;
        }
        let candidates = plan.take_candidates(|_| true, |usage| usage.has_room_for(bytes));
        plan.blocked |=
            candidates.as_ref().is_none_or(|candidates| candidates.iter().any(|(candidate, _)| !candidate.idle));
        plan.is_exhausted |= candidates.is_none();
        let Some(candidates) = candidates else { return false };
        if !plan.blocked {
            // Nobody who arrives later gets the room that is made for this one.
            turn.into_iter().for_each(|turn| self.cx.room.called.note_served(turn));
            candidates.into_iter().for_each(|(candidate, reason)| self.evict(candidate.id, reason, Some(id)));
            return true;
        }
        plan.future.add(bytes);
        if drain_at <= self.cx.now {
            let to_drain = candidates.iter().filter(|(candidate, _)| candidate.draining || !candidate.idle);
            plan.making_room.extend(to_drain.map(|(candidate, _)| candidate.id));
        } else {
            plan.look_again_at(drain_at);
        }
        false
    }

    /// Refuses a newcomer that no eviction could make room for, or that keeps failing and has evicted another server
    /// lately.
    fn refuse_if_hopeless(&mut self, plan: &Plan, id: InstanceId) -> bool {
        let Some(refusal) = self.instances.get(&id).and_then(|newcomer| self.refuse_room(plan, newcomer)) else {
            return false;
        };
        self.update_without_plan(id, |instance, cx| {
            instance.note_fleet_full(cx, &refusal);
            instance.refuse_waiters(cx, &refusal);
            instance.wait_for_call(cx);
            instance.expire_known_size(cx.now);
        });
        true
    }

    fn refuse_room(&self, plan: &Plan, newcomer: &Instance) -> Option<Refusal> {
        if !plan.pins.has_room_for(newcomer.expected_bytes(self.server_memory)) {
            return Some(newcomer.refuse_no_room("pinned servers fill this host's fleet"));
        }
        if !newcomer.budget.last_start_failed && newcomer.budget.failures <= 1 {
            return None;
        }
        let may_evict_at = newcomer.budget.last_evicted_another? + newcomer.settings.breaker.cooldown;
        let what = "failed to start, and may not evict another server yet";
        (self.cx.now < may_evict_at).then(|| newcomer.refuse_unavailable(what, Some(may_evict_at - self.cx.now)))
    }

    fn evict(&mut self, candidate: InstanceId, reason: EvictionReason, newcomer: Option<InstanceId>) {
        let now = self.cx.now;
        let mut for_whom = String::new();
        if let Some(newcomer) = newcomer.and_then(|id| self.instances.get_mut(&id)) {
            newcomer.budget.last_evicted_another = Some(now);
            for_whom = format!("; its room goes to {}", newcomer.key);
        }
        let bound = match reason {
            EvictionReason::OverCap => format!("the fleet's cap is {}", units::count(self.caps.servers, "server")),
            _ => format!("the fleet's memory is capped at {}", units::size(self.caps.memory.unwrap_or_default())),
        };
        self.update_without_plan(candidate, |instance, _| {
            let idle = units::duration(now - instance.unused_since());
            let chosen_as = if instance.is_unused_private() { "it has served no call" } else { "least recently used" };
            let detail = match instance.size.has_outgrown_budget {
                true => format!("{bound}, and it has outgrown that by itself{for_whom}"),
                false => format!("{bound}; {chosen_as} (idle {idle}){for_whom}"),
            };
            instance.request_stop(PendingStop::eviction(reason, detail));
        });
    }
}

impl Instance {
    fn leave_queue(&mut self, cx: &mut Context, why: &str) {
        self.refuse_waiters(cx, &self.refuse_no_room(why));
        self.wait_for_call(cx);
        self.history.cause = Some(StopCause::Other(format!("not started, as {why}").into()));
    }
}
