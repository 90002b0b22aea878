//! Every decision: breakers, keepalives, restarts and the fleet's bounds.
//!
//! There is no I/O here and no clock. Each entry point takes `now` and changes one value; what must then happen in
//! the world is taken from `next_action`, and `tick` must be called at `next_deadline`.

mod breaker;
mod breakers;
mod calls;
mod configure;
mod deadlines;
mod fleet;
mod holds;
mod instance;
mod keepalive;
mod ledger;
mod lifecycle;
mod operator;
mod outcomes;
mod protocol;
mod refusals;
mod restart;
#[cfg(test)]
mod tests;
mod timed;
mod view;
mod window;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::calls::Call;
use self::holds::Holds;
use self::instance::{Instance, Phase, Retirement};
pub use self::operator::Removal;
pub use self::protocol::*;
use self::view::Epitaph;
use crate::config::{self, Caps};
use crate::model::{InstanceKey, Moment, Reason, ServerName};
use crate::snapshot::Event;
use crate::sys::throttle::Throttle;

/// A deadline that fires later than this shows that we were not running: suspended, stopped or paused.
const STALL: Duration = Duration::from_millis(250);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Policy {
    instances: BTreeMap<InstanceId, Instance>,
    cx: Context,
    #[serde(skip)]
    ids: BTreeMap<InstanceKey, InstanceId>,
    #[serde(skip)]
    servers: BTreeMap<ServerName, Arc<config::Server>>,
    /// For each scoped server, how its last instance ended. Its row tells that while it has no other.
    #[serde(skip)]
    epitaphs: BTreeMap<ServerName, Epitaph>,
    #[serde(skip)]
    caps: Caps,
    #[serde(skip)]
    server_memory: u64,
    /// When to look at each instance. An entry may be early, since a call that ends leaves it where it is.
    #[serde(skip)]
    agenda: BTreeSet<(Moment, InstanceId)>,
    #[serde(skip)]
    plan_at: Option<Moment>,
    /// Somebody waits for room, or the fleet is over its bounds, so any call's end may matter to the plan.
    #[serde(skip)]
    contended: bool,
    #[serde(skip)]
    over_budget_since: Option<Moment>,
    /// After a stall, deadlines wait until this so that the replies that arrived meanwhile are read first.
    #[serde(skip)]
    catching_up_until: Option<Moment>,
}

/// What an instance may read and write beyond itself.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Context {
    holds: Holds,
    /// The source of every ticket, id and generation, so that none is ever used twice.
    counter: u64,
    seed: u64,
    #[serde(skip)]
    now: Moment,
    #[serde(skip)]
    actions: VecDeque<Action>,
    /// How many have been recorded.
    #[serde(skip)]
    events: u64,
    #[serde(skip)]
    queue_timeout: Duration,
    #[serde(skip)]
    fleet_changed: bool,
    #[serde(skip)]
    fleet_full_events: Throttle,
    #[serde(skip)]
    shutting_down: bool,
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

    fn decide(&mut self, ticket: CallId, decision: Decision) {
        self.actions.push_back(Action::Decide(ticket, decision));
    }
}

impl Policy {
    /// An empty fleet. The seed is for the jitter in backoff.
    pub fn new(seed: u64) -> Self {
        Self { cx: Context { seed, ..Context::default() }, ..Self::default() }
    }

    pub fn admit(&mut self, now: Moment, key: &InstanceKey, demand: Demand) -> Admission {
        self.cx.now = now;
        let admission = self.find_or_create(key).and_then(|id| {
            let admission = self.visit(now, id, |instance, cx| instance.admit(cx, demand));
            admission.ok_or_else(|| refusals::unknown(key, Reason::Unavailable, "has been removed"))
        });
        admission.unwrap_or_else(Admission::Refused)
    }

    /// Ends whatever a ticket stands for. One that the policy has ended already changes nothing.
    pub fn settle(&mut self, now: Moment, ticket: CallId, outcome: Completion) -> Settlement {
        let settlement = self.visit(now, ticket.instance, |instance, cx| instance.settle(cx, ticket.number, outcome));
        settlement.unwrap_or(Settlement::Done)
    }

    pub fn progress(&mut self, now: Moment, ticket: CallId) {
        self.visit(now, ticket.instance, |instance, cx| instance.stir(cx, ticket.number, None));
    }

    pub fn asking(&mut self, now: Moment, ticket: CallId, asking: bool) {
        self.visit(now, ticket.instance, |instance, cx| instance.stir(cx, ticket.number, Some(asking)));
    }

    /// Counts an unfinished task or question as a call in flight, until it is settled or `length` has passed.
    pub fn lease(&mut self, now: Moment, id: InstanceId, demand: Demand, length: Duration) -> Option<CallId> {
        self.visit(now, id, |instance, cx| {
            let lease = Call::new(cx, demand, length.min(instance.settings.max_call_time));
            let ticket = instance.ticket(lease.number);
            if matches!(instance.phase, Phase::Ready | Phase::Reconnecting { .. }) {
                instance.work.leases.insert(lease);
            }
            ticket
        })
    }

    pub fn report(&mut self, now: Moment, life: Life, report: Report) {
        if self.is_current(life) {
            self.visit(now, life.instance, |instance, cx| instance.report(cx, report));
        }
    }

    pub fn measured(&mut self, now: Moment, sizes: impl IntoIterator<Item = (Life, u64)>) {
        self.cx.now = now;
        for (life, bytes) in sizes {
            if self.is_current(life) {
                self.touch(life.instance, |instance, cx| instance.measured(cx, bytes));
            }
        }
        self.replan();
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.cx.actions.pop_front()
    }

    pub fn next_deadline(&self) -> Option<Moment> {
        let deadlines = [self.agenda.first().map(|(at, _)| *at), self.plan_at, self.cx.holds.next_expiry()];
        self.catching_up_until.or(deadlines.into_iter().flatten().min())
    }

    /// Does all that is due. `last_reply` says when an instance's link last carried a reply, even a late one.
    pub fn tick(&mut self, now: Moment, last_reply: impl Fn(InstanceId) -> Option<Moment>) {
        self.cx.now = now;
        let Some(due) = self.next_deadline().filter(|&due| due <= now) else { return };
        let stalled = now - due > STALL;
        if stalled {
            self.instances.values_mut().for_each(|instance| instance.restart_probe_clock(now));
        }
        if self.catching_up_until.take().is_none() && stalled {
            self.catching_up_until = Some(now + STALL);
            return;
        }
        self.lift_holds(now, "its time is up", None, |held| held.ends.is_some_and(|ends| ends <= now));
        self.cx.fleet_changed |= self.plan_at.is_some_and(|at| at <= now);
        while let Some(&(_, id)) = self.agenda.first().filter(|(at, _)| *at <= now) {
            self.agenda.pop_first();
            self.visit(now, id, |instance, cx| {
                instance.filed = None;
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

    /// The instances that a command's target means.
    pub fn targets(&self, target: &InstanceKey) -> Vec<(InstanceId, InstanceKey)> {
        self.matching(target).map(|instance| (instance.id, instance.key.clone())).collect()
    }

    pub fn is_ready(&self, id: InstanceId) -> bool {
        self.instances.get(&id).is_some_and(|instance| instance.phase == Phase::Ready)
    }

    pub fn is_stopped(&self, id: InstanceId) -> bool {
        self.instances.get(&id).is_none_or(|instance| instance.phase == Phase::Stopped)
    }

    pub fn is_starting_any(&self) -> bool {
        self.instances.values().any(|instance| instance.phase == Phase::Starting && instance.tree.is_some())
    }

    /// Calls that wait or are in flight, without the tasks and questions that outlive their calls.
    pub fn open_calls(&self) -> usize {
        self.instances.values().map(|instance| instance.work.running.len() + instance.work.waiting.len()).sum()
    }

    /// No instance has a process or a link.
    pub fn is_at_rest(&self) -> bool {
        self.instances.values().all(Instance::dormant)
    }

    fn matching(&self, target: &InstanceKey) -> impl Iterator<Item = &Instance> {
        let ids = self.ids.range(target..).take_while(|(key, _)| target.covers(key));
        ids.filter_map(|(_, id)| self.instances.get(id))
    }

    fn visit<T>(
        &mut self,
        now: Moment,
        id: InstanceId,
        change: impl FnOnce(&mut Instance, &mut Context) -> T,
    ) -> Option<T> {
        self.cx.now = now;
        let result = self.touch(id, change);
        self.cx.fleet_changed |= self.contended;
        self.replan();
        result
    }

    fn visit_all(&mut self, now: Moment, target: &InstanceKey, mut change: impl FnMut(&mut Instance, &mut Context)) {
        for (id, _) in self.targets(target) {
            self.visit(now, id, &mut change);
        }
    }

    /// Changes one instance, lets it draw the consequences, and files its earliest deadline.
    fn touch<T>(&mut self, id: InstanceId, change: impl FnOnce(&mut Instance, &mut Context) -> T) -> Option<T> {
        let instance = self.instances.get_mut(&id)?;
        let result = change(instance, &mut self.cx);
        instance.advance(&mut self.cx);
        if instance.retired.is_some() && instance.dormant() {
            self.forget(id);
        } else if let Some((at, _)) =
            instance.earliest().filter(|(at, _)| instance.filed.is_none_or(|filed| *at < filed))
        {
            if let Some(filed) = instance.filed.replace(at) {
                self.agenda.remove(&(filed, id));
            }
            self.agenda.insert((at, id));
        }
        Some(result)
    }

    fn forget(&mut self, id: InstanceId) {
        let Some(instance) = self.instances.remove(&id) else { return };
        if let Some(filed) = instance.filed {
            self.agenda.remove(&(filed, id));
        }
        self.ids.remove(&instance.key);
        if instance.retired == Some(Retirement::Unneeded) {
            self.epitaphs.insert(instance.key.server.clone(), instance.epitaph());
        }
        self.cx.actions.push_back(Action::Forget(id, instance.key));
    }

    fn replan(&mut self) {
        while self.cx.fleet_changed {
            self.plan();
        }
    }
}
