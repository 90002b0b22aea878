//! Makes every decision about breakers, keepalives, restarts and the fleet's bounds.
//!
//! There is no I/O here and no clock. Each entry point takes `now` and changes only the `Policy`. The caller must then
//! carry out whatever `next_action` gives, and must call `tick` at `next_deadline`.

mod agent_holds;
mod agent_limits;
mod agent_table;
mod breaker;
mod breakers;
mod call_table;
mod calls;
mod canary;
mod configure;
mod deadlines;
mod fallback;
mod fleet;
mod holds;
mod instance;
mod keepalive;
mod lifecycle;
mod load;
mod loops;
mod operator;
mod outcomes;
mod overlap;
mod overlap_room;
mod protocol;
mod refusals;
mod remote;
mod restart;
mod room_queue;
mod saved;
mod siblings;
#[cfg(test)]
mod tests;
mod trial;
mod turns;
mod usage;
mod view;
mod wait_queue;
mod waiting;
mod window;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use self::agent_holds::AgentHolds;
use self::agent_table::AgentTable;
use self::calls::TrackedCall;
pub use self::canary::CanaryTarget;
pub use self::fallback::{Fallback, FallbackStage, Reload};
use self::holds::Holds;
use self::instance::{Instance, Phase, Retirement};
pub use self::load::{Activity, Awaited, QueueWait};
pub use self::loops::Fingerprint;
use self::loops::Loops;
pub use self::operator::Removal;
pub use self::protocol::*;
use self::room_queue::RoomQueue;
pub use self::saved::{SavedLife, SavedPolicy};
use self::view::LastStop;
pub use self::window::{Counts, Window};
use crate::config::{self, Caps};
use crate::model::{InstanceKey, Moment, Reason, ServerName};
use crate::snapshot::Event;
use crate::sys::throttle::Throttle;

/// A deadline that fires later than this shows that we were not running: suspended, stopped or paused.
const STALL_THRESHOLD: Duration = Duration::from_millis(250);

/// The state of the whole fleet. Only the instances and a part of the context cross an upgrade, and the rest is
/// rebuilt.
#[derive(Debug, Default)]
pub struct Policy {
    instances: BTreeMap<InstanceId, Instance>,
    cx: Context,
    ids: BTreeMap<InstanceKey, InstanceId>,
    servers: BTreeMap<ServerName, Arc<config::Server>>,
    /// Records how the last instance of each scoped server ended. The server's row shows that while it has no instance.
    last_stops: BTreeMap<ServerName, LastStop>,
    /// An instance of each of these has shaken hands, so the others need not start one by one.
    installed: BTreeSet<config::Package>,
    caps: Caps,
    /// A server whose size is not known yet is assumed to need this many bytes.
    server_memory: u64,
    /// Says when to look at each instance next. An entry may be early, since a call that ends leaves it where it is.
    deadlines: BTreeSet<(Moment, InstanceId)>,
    /// The fleet's plan must be made again at this time, even if nothing else has changed.
    plan_at: Option<Moment>,
    /// This is set while the plan waits for a busy instance. One that becomes idle, or busy, then changes the plan.
    contended: bool,
    /// The last plan promised room to these, and did not start them.
    promised: Vec<InstanceId>,
    loops: Loops,
    over_budget_since: Option<Moment>,
    /// After a stall, deadlines wait until this so that the replies that arrived meanwhile are read first.
    catching_up_until: Option<Moment>,
}

/// The part of the policy that every instance may read and change.
#[derive(Debug, Default)]
struct Context {
    holds: Holds,
    agent_holds: AgentHolds,
    agents: AgentTable,
    room: RoomQueue,
    fallbacks: BTreeMap<ServerName, Fallback>,
    with_second_life: BTreeSet<InstanceId>,
    /// Every call number, instance id and generation comes from this counter, so that none is ever used twice.
    counter: u64,
    /// This is the state of the random numbers that add jitter to backoff.
    seed: u64,
    /// Each entry point sets this to the time that it was given.
    now: Moment,
    actions: VecDeque<Action>,
    /// This counts the events that have been recorded.
    events: u64,
    queue_timeout: Duration,
    /// While this is set, the fleet's plan must be made again before the entry point returns.
    fleet_changed: bool,
    fleet_full_events: Throttle,
    shutting_down: bool,
    /// This is set from `Policy::restore` until `Policy::resume`. An instance that seems idle meanwhile may have a task
    /// whose lease has not been taken again yet, so nothing is stopped or evicted.
    awaiting_leases: bool,
}

impl Context {
    fn next_number(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    fn random_fraction(&mut self) -> f64 {
        let mut random = fastrand::Rng::with_seed(self.seed);
        self.seed = random.u64(..);
        random.f64()
    }

    fn record(&mut self, event: Event) {
        self.events += 1;
        self.actions.push_back(Action::Record(event));
    }

    fn decide(&mut self, call_id: CallId, decision: Decision) {
        self.actions.push_back(Action::Decide(call_id, decision));
    }
}

impl Policy {
    /// Makes an empty fleet. The same seed gives the same jitter in backoff.
    pub fn new(seed: u64) -> Self {
        Self { cx: Context { seed, ..Context::default() }, ..Self::default() }
    }

    /// Admits a request, queues it or refuses it. It creates and starts the instance if that is needed.
    pub fn admit(&mut self, now: Moment, key: &InstanceKey, request: AdmissionRequest) -> Admission {
        self.cx.now = now;
        let admission = self.find_or_create(key).and_then(|id| {
            let admission = self.update(now, id, |instance, cx| instance.admit(cx, request));
            admission.ok_or_else(|| refusals::unknown(key, Reason::Unavailable, "has been removed"))
        });
        admission.unwrap_or_else(Admission::Refused)
    }

    /// Ends the call, lease or operator's request that has this id. If the policy has ended it already, nothing
    /// changes.
    pub fn settle(&mut self, now: Moment, call_id: CallId, outcome: Completion) -> Settlement {
        let settlement =
            self.update(now, call_id.instance, |instance, cx| instance.settle(cx, call_id.number, outcome));
        settlement.unwrap_or(Settlement::Done)
    }

    /// Restarts the timeout of a call whose server has reported progress.
    pub fn progress(&mut self, now: Moment, call_id: CallId) {
        self.update(now, call_id.instance, |instance, cx| instance.note_activity(cx, call_id.number, None));
    }

    /// Pauses a call's timeout while its agent has a question to answer, and restarts it afterwards.
    pub fn asking(&mut self, now: Moment, call_id: CallId, asking: bool) {
        self.update(now, call_id.instance, |instance, cx| instance.note_activity(cx, call_id.number, Some(asking)));
    }

    /// Counts an unfinished task or question as a call in flight, until it is settled or `length` has passed.
    pub fn lease(
        &mut self,
        now: Moment,
        id: InstanceId,
        request: AdmissionRequest,
        length: Duration,
    ) -> Option<CallId> {
        self.update(now, id, |instance, cx| {
            let lease = TrackedCall::new(cx, request, length.min(instance.settings.max_call_time));
            let call_id = instance.call_id(lease.number);
            if matches!(instance.phase, Phase::Ready | Phase::Reconnecting { .. }) {
                instance.work.leases.insert(lease);
            }
            call_id
        })
    }

    /// Takes in what has happened to an instance's process or link. A report about an earlier life is ignored.
    pub fn report(&mut self, now: Moment, life: Life, report: Report) {
        if !self.is_current(life) {
            return self.report_second(now, life, report);
        }
        self.cx.now = now;
        let is_handshake = matches!(report, Report::Linked { .. });
        self.update_noting_room(life.instance, |instance, cx| instance.report(cx, report));
        if is_handshake {
            self.note_installed(life.instance);
        }
        self.replan();
    }

    /// Takes in the memory of process trees, in bytes. This may evict servers.
    pub fn measured(&mut self, now: Moment, sizes: impl IntoIterator<Item = (Life, u64)>) {
        self.cx.now = now;
        let budget = self.caps.memory.unwrap_or(u64::MAX);
        for (life, bytes) in sizes {
            if self.is_current(life) {
                self.update_without_plan(life.instance, |instance, cx| instance.measured(cx, bytes, budget));
            } else {
                self.measured_second(life, bytes);
            }
        }
        self.replan();
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.cx.actions.pop_front()
    }

    /// Says when `tick` must be called. Any other entry point may move this.
    pub fn next_deadline(&self) -> Option<Moment> {
        let deadlines = [
            self.deadlines.first().map(|(at, _)| *at),
            self.plan_at,
            self.cx.holds.next_expiry(),
            self.cx.agent_holds.next_expiry(),
        ];
        self.catching_up_until.or(deadlines.into_iter().flatten().min())
    }

    /// Does all that is due. `last_reply` says when an instance's link last carried a reply, even a late one.
    pub fn tick(&mut self, now: Moment, last_reply: impl Fn(InstanceId) -> Option<Moment>) {
        self.cx.now = now;
        let Some(due) = self.next_deadline().filter(|&due| due <= now) else { return };
        let stalled = now - due > STALL_THRESHOLD;
        if stalled {
            self.instances.values_mut().for_each(|instance| instance.restart_probe_clock(now));
        }
        if self.catching_up_until.take().is_none() && stalled {
            self.catching_up_until = Some(now + STALL_THRESHOLD);
            return;
        }
        self.lift_holds(now, "its time is up", None, |held| held.ends.is_some_and(|ends| ends <= now));
        self.end_agent_holds(now);
        self.cx.fleet_changed |= self.plan_at.is_some_and(|at| at <= now);
        while let Some(&(_, id)) = self.deadlines.first().filter(|(at, _)| *at <= now) {
            self.deadlines.pop_first();
            self.update(now, id, |instance, cx| {
                instance.scheduled_at = None;
                instance.note_reply(last_reply(id));
                if let Some((_, timer)) = instance.earliest().filter(|(at, _)| *at <= now) {
                    instance.fire(cx, timer);
                }
            });
        }
        self.replan();
    }

    pub fn is_current(&self, life: Life) -> bool {
        self.instances.get(&life.instance).is_some_and(|instance| instance.generation == life.generation)
    }

    pub fn id(&self, key: &InstanceKey) -> Option<InstanceId> {
        self.ids.get(key).copied()
    }

    /// Lists the instances that a command's target means.
    pub fn targets(&self, target: &InstanceKey) -> Vec<(InstanceId, InstanceKey)> {
        self.matching(target).map(|instance| (instance.id, instance.key.clone())).collect()
    }

    pub fn is_ready(&self, id: InstanceId) -> bool {
        self.instances.get(&id).is_some_and(|instance| instance.phase == Phase::Ready)
    }

    /// Returns true if it has a process or a link, or is about to have one.
    pub fn is_running_or_starting(&self, id: InstanceId) -> bool {
        self.instances.get(&id).is_some_and(|one| one.alive() || matches!(one.phase, Phase::Queued { .. }))
    }

    pub fn is_stopped(&self, id: InstanceId) -> bool {
        self.instances.get(&id).is_none_or(|instance| instance.phase == Phase::Stopped)
    }

    pub fn is_on_its_way(&self, id: InstanceId) -> bool {
        self.instances.get(&id).is_some_and(|instance| matches!(instance.phase, Phase::Queued { .. } | Phase::Starting))
    }

    pub fn is_starting_any(&self) -> bool {
        self.instances.values().any(|instance| instance.phase == Phase::Starting && instance.tree.is_some())
            || self.second_lives().any(|(instance, _)| instance.second_start_deadline().is_some())
    }

    /// Counts the calls that wait or are in flight, but not the tasks and questions that outlive their calls.
    pub fn open_calls(&self) -> usize {
        self.instances.values().map(|instance| instance.running_calls() + instance.waiting_calls()).sum()
    }

    /// Returns true when no instance has a process or a link.
    pub fn is_at_rest(&self) -> bool {
        self.instances.values().all(Instance::inactive) && self.cx.with_second_life.is_empty()
    }

    fn matching(&self, target: &InstanceKey) -> impl Iterator<Item = &Instance> {
        let ids = self.ids.range(target..).take_while(|(key, _)| target.covers(key));
        ids.filter_map(|(_, id)| self.instances.get(id))
    }

    /// Changes one instance, and then plans the fleet again if that may matter. Returns `None` if there is no such
    /// instance.
    fn update<T>(
        &mut self,
        now: Moment,
        id: InstanceId,
        change: impl FnOnce(&mut Instance, &mut Context) -> T,
    ) -> Option<T> {
        self.cx.now = now;
        let result = self.update_noting_room(id, change);
        self.replan();
        result
    }

    /// Changes one instance, and calls for a new plan only if it waits for room, or has room that another waits for.
    fn update_noting_room<T>(
        &mut self,
        id: InstanceId,
        change: impl FnOnce(&mut Instance, &mut Context) -> T,
    ) -> Option<T> {
        let standing = |policy: &Self| if policy.contended { policy.instances.get(&id)?.standing() } else { None };
        let before = standing(self);
        let result = self.update_without_plan(id, change);
        self.cx.fleet_changed |= standing(self) != before || !self.cx.room.changed.is_empty();
        result
    }

    fn update_all(&mut self, now: Moment, target: &InstanceKey, mut change: impl FnMut(&mut Instance, &mut Context)) {
        for (id, _) in self.targets(target) {
            self.update(now, id, &mut change);
        }
    }

    /// Changes one instance, lets it act on the change, and schedules its earliest deadline. The caller must call
    /// `replan` afterwards.
    fn update_without_plan<T>(
        &mut self,
        id: InstanceId,
        change: impl FnOnce(&mut Instance, &mut Context) -> T,
    ) -> Option<T> {
        let instance = self.instances.get_mut(&id)?;
        let result = change(instance, &mut self.cx);
        instance.advance(&mut self.cx);
        instance.update_room_entry(&mut self.cx.room);
        if instance.retired.is_some() && instance.inactive() && instance.change.second.is_none() {
            self.forget(id);
        } else if let Some((at, _)) = instance.earliest()
            && instance.scheduled_at.is_none_or(|scheduled| at < scheduled)
        {
            if let Some(later) = instance.scheduled_at.replace(at) {
                self.deadlines.remove(&(later, id));
            }
            self.deadlines.insert((at, id));
        }
        Some(result)
    }

    fn forget(&mut self, id: InstanceId) {
        let Some(instance) = self.instances.remove(&id) else { return };
        if let Some(scheduled_at) = instance.scheduled_at {
            self.deadlines.remove(&(scheduled_at, id));
        }
        self.ids.remove(&instance.key);
        if instance.retired == Some(Retirement::Unneeded) {
            self.last_stops.insert(instance.key.server.clone(), instance.last_stop());
        }
        self.cx.actions.push_back(Action::Forget(id, instance.key));
    }

    /// Plans until nothing changes, since a plan may start or stop instances and so call for another.
    fn replan(&mut self) {
        self.let_agents_proceed();
        while self.cx.fleet_changed && !self.cx.awaiting_leases {
            self.plan();
            self.let_agents_proceed();
        }
    }
}
