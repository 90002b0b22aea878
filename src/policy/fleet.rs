//! The fleet's bounds: who may start, and who makes room.

use std::time::Duration;

use super::instance::{Instance, Phase, QueueStage};
use super::ledger::{Ledger, Occupant};
use super::lifecycle::Departure;
use super::{Context, InstanceId, Policy};
use crate::model::{Moment, Refusal, StopCause, units};
use crate::snapshot::EvictionReason;

pub const MAX_STARTING: usize = 8;
/// A start stops counting against `MAX_STARTING` after this, so that hung ones hold nobody up.
pub const START_SLOT: Duration = Duration::from_secs(10);

/// One round of planning. It is thrown away afterwards, so no reservation can outlive its reason.
struct Plan {
    /// Every tree that exists now.
    present: Ledger,
    /// The fleet once the teardowns under way are over and the promised starts have happened.
    future: Ledger,
    /// Those who could make room, the first to go last.
    victims: Vec<Occupant>,
    starting: usize,
    /// Somebody earlier in the queue has not started, so nobody later may.
    start_barred: bool,
    /// Somebody earlier in the queue has been promised no room, so nobody later may be.
    blocked: bool,
    /// A size or a command is not known yet, so there may be more room than it seems.
    uncertain: bool,
    yielding: Vec<InstanceId>,
    look_again: Option<Moment>,
}

impl Plan {
    fn look_again_at(&mut self, at: Moment) {
        self.look_again = Some(self.look_again.map_or(at, |earlier| earlier.min(at)));
    }

    /// The victims, in order, whose going would let `fits` hold, or `None` if not even all of them would.
    fn choose_victims(&mut self, fits: impl Fn(&Ledger) -> bool) -> Option<Vec<(Occupant, EvictionReason)>> {
        let (mut ledger, mut chosen) = (self.future, Vec::new());
        let mut candidates = self.victims.iter().rev();
        while !fits(&ledger) {
            let victim = *candidates.next()?;
            chosen.push((victim, bound_at_fault(&ledger, &fits)));
            ledger.remove(victim.weight);
        }
        self.victims.truncate(self.victims.len() - chosen.len());
        self.future = ledger;
        Some(chosen)
    }
}

/// For a ledger that does not fit: memory, unless its count alone would be too high.
fn bound_at_fault(ledger: &Ledger, fits: impl Fn(&Ledger) -> bool) -> EvictionReason {
    if fits(&ledger.weightless()) { EvictionReason::OverMemory } else { EvictionReason::OverCap }
}

impl Policy {
    pub(super) fn plan(&mut self) {
        self.cx.fleet_changed = false;
        let mut plan = self.survey();
        self.shed(&mut plan);
        let queue = self.queue();
        for &id in &queue {
            self.consider(&mut plan, id);
        }
        let changed =
            self.instances.values().filter(|instance| instance.yielding != plan.yielding.contains(&instance.id));
        for id in changed.map(|instance| instance.id).collect::<Vec<_>>() {
            let yields = plan.yielding.contains(&id);
            self.touch(id, |instance, _| instance.yielding = yields && instance.phase == Phase::Ready);
        }
        self.plan_at = plan.look_again;
        self.contended = !queue.is_empty() || self.over_budget_since.is_some();
    }

    fn survey(&self) -> Plan {
        let (now, assumed) = (self.cx.now, self.server_memory);
        let empty = Ledger::new(self.caps);
        let mut plan = Plan {
            present: empty,
            future: empty,
            victims: self.victims(),
            starting: 0,
            start_barred: false,
            blocked: false,
            uncertain: false,
            yielding: Vec::new(),
            look_again: None,
        };
        for instance in self.instances.values() {
            plan.uncertain |=
                instance.owned() && matches!(instance.phase, Phase::Queued { stage: QueueStage::Resolving, .. });
            let Some(tree) = instance.tree else { continue };
            plan.present.add(instance.weight(assumed));
            if instance.alive() {
                plan.future.add(instance.weight(assumed));
                plan.uncertain |= !instance.size.settled && now < tree.spawned + START_SLOT;
            }
            if now < tree.spawned + START_SLOT && (instance.phase == Phase::Starting || !instance.size.settled) {
                plan.starting += usize::from(instance.phase == Phase::Starting);
                plan.look_again_at(tree.spawned + START_SLOT);
            }
        }
        plan
    }

    /// Least recently used last, the idle after the busy.
    pub(super) fn victims(&self) -> Vec<Occupant> {
        let mut victims: Vec<_> = self.instances.values().filter_map(|one| one.as_victim(self.server_memory)).collect();
        victims.sort_unstable_by_key(|victim| std::cmp::Reverse(victim.rank));
        victims
    }

    /// Those who want a slot: first those that a call waits for, by arrival, and then background starts, pins first.
    pub(super) fn queue(&self) -> Vec<InstanceId> {
        let place = |instance: &Instance| match instance.phase {
            Phase::Queued { arrival, .. } if instance.owned() => {
                let first_call = instance.work.waiting.iter().find(|call| call.may_evict()).map(|call| call.number);
                let order = first_call
                    .map_or((true, !instance.settings.pinned, arrival), |call| (false, false, call.max(arrival)));
                Some((order, instance.id))
            }
            _ => None,
        };
        let mut queue: Vec<_> = self.instances.values().filter_map(place).collect();
        queue.sort_unstable();
        queue.into_iter().map(|(_, id)| id).collect()
    }

    /// A fleet past its bounds sheds its idle servers at once, and drains busy ones if that lasts.
    fn shed(&mut self, plan: &mut Plan) {
        let staying = self.instances.values().filter(|instance| instance.alive() && instance.tree.is_some());
        // Guesses at sizes keep newcomers out, but they evict nobody.
        let guessed: u64 =
            staying.map(|one| one.weight(self.server_memory).saturating_sub(one.weight_measured())).sum();
        let fits = |ledger: &Ledger| ledger.within_bounds(guessed);
        while !fits(&plan.future)
            && let Some(victim) = plan.victims.pop()
        {
            let reason = bound_at_fault(&plan.future, fits);
            plan.future.remove(victim.weight);
            if victim.idle {
                self.evict(victim.id, reason, None);
                continue;
            }
            let drain_at = *self.over_budget_since.get_or_insert(self.cx.now) + self.cx.queue_timeout / 3;
            if drain_at <= self.cx.now {
                plan.yielding.push(victim.id)
            } else {
                plan.look_again_at(drain_at)
            }
            plan.blocked = true;
        }
        if !plan.blocked {
            self.over_budget_since = None;
        }
    }

    fn consider(&mut self, plan: &mut Plan, id: InstanceId) {
        let Some(instance) = self.instances.get(&id) else { return };
        let weight = instance.weight(self.server_memory);
        let resolved = !matches!(instance.phase, Phase::Queued { stage: QueueStage::Resolving, .. });
        let promised =
            !plan.blocked && plan.future.has_room_for(weight) || resolved && self.make_room(plan, id, weight);
        if promised {
            plan.future.add(weight);
        }
        if !resolved {
            return;
        }
        plan.start_barred |= promised && (plan.starting >= MAX_STARTING || !plan.present.has_room_for(weight));
        if promised && !plan.start_barred {
            plan.present.add(weight);
            plan.starting += 1;
            self.touch(id, Instance::start);
        } else if let Some(Instance { phase: Phase::Queued { stage, .. }, .. }) = self.instances.get_mut(&id) {
            *stage = if promised { QueueStage::Promised } else { QueueStage::NeedsRoom };
        }
    }

    /// True if the newcomer's room is now certain.
    fn make_room(&mut self, plan: &mut Plan, id: InstanceId, weight: u64) -> bool {
        let Some(instance) = self.instances.get(&id) else { return false };
        let Some(first_call) = instance.work.waiting.iter().find(|call| call.may_evict()) else {
            if !plan.uncertain || !plan.future.weightless().has_room_for(0) {
                self.touch(id, |instance, cx| instance.leave_queue(cx, "the fleet has no free room"));
            }
            return false;
        };
        let drain_at = first_call.began + self.cx.queue_timeout / 3;
        if let Some(refusal) = self.refuse_room(instance, weight) {
            self.touch(id, |instance, cx| {
                instance.note_fleet_full(cx, &refusal);
                instance.refuse_waiters(cx, &refusal);
                instance.rest(cx);
                instance.doubt_known_size(cx.now);
            });
            return false;
        }
        let victims = plan.choose_victims(|ledger| ledger.has_room_for(weight));
        plan.blocked |= victims.as_ref().is_none_or(|victims| victims.iter().any(|(victim, _)| !victim.idle));
        let Some(victims) = victims else { return false };
        if !plan.blocked {
            victims.into_iter().for_each(|(victim, reason)| self.evict(victim.id, reason, Some(id)));
            return true;
        }
        plan.future.add(weight);
        if drain_at <= self.cx.now {
            plan.yielding.extend(
                victims.iter().filter(|(victim, _)| victim.draining || !victim.idle).map(|(victim, _)| victim.id),
            );
        } else {
            plan.look_again_at(drain_at);
        }
        false
    }

    fn refuse_room(&self, newcomer: &Instance, weight: u64) -> Option<Refusal> {
        let mut pins = Ledger::new(self.caps);
        let pinned = self.instances.values().filter(|one| one.settings.pinned && one.tree.is_some() && one.alive());
        pinned.for_each(|instance| pins.add(instance.weight_measured()));
        if !pins.has_room_for(weight) {
            return Some(newcomer.refuse_no_room("pinned servers fill this host's fleet"));
        }
        let suspect = newcomer.budget.last_start_failed || newcomer.budget.failures > 1;
        let may_evict_at = newcomer.budget.evicted_for_it.filter(|_| suspect)? + newcomer.settings.breaker.cooldown;
        let what = "failed to start, and may not evict another server yet";
        (self.cx.now < may_evict_at).then(|| newcomer.refuse_unavailable(what, Some(may_evict_at - self.cx.now)))
    }

    fn evict(&mut self, victim: InstanceId, reason: EvictionReason, heir: Option<InstanceId>) {
        let now = self.cx.now;
        let mut bequest = String::new();
        if let Some(heir) = heir.and_then(|id| self.instances.get_mut(&id)) {
            heir.budget.evicted_for_it = Some(now);
            bequest = format!("; its room goes to {}", heir.key);
        }
        let bound = match reason {
            EvictionReason::OverCap => format!("the fleet's cap is {}", units::count(self.caps.servers, "server")),
            _ => format!("the fleet's memory is capped at {}", units::size(self.caps.memory.unwrap_or_default())),
        };
        self.touch(victim, |instance, _| {
            let idle = units::duration(now - instance.unused_since());
            let detail = format!("{bound}; least recently used (idle {idle}){bequest}");
            instance.depart(Departure::eviction(reason, detail));
        });
    }
}

impl Instance {
    fn leave_queue(&mut self, cx: &mut Context, why: &str) {
        self.refuse_waiters(cx, &self.refuse_no_room(why));
        self.rest(cx);
        self.history.cause = Some(StopCause::Other(format!("not started, as {why}").into()));
    }
}
