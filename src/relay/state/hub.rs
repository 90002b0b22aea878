//! The tables that all agents share, with the supervisor and the clock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::agent::Agent;
use super::instance::{Complaint, Instance, Instances};
use super::questions::Questions;
use super::targets::Targets;
use super::tasks::Tasks;
use super::watchers::Watchers;
use crate::catalog::Catalogs;
use crate::model::{InstanceKey, Moment};
use crate::relay::saved::Saved;
use crate::snapshot::{Event, EventKind};
use crate::supervisor::Handle;
use crate::wire::era::ListKind;

/// This many notifications in one second are a burst, and leave an event.
const BURST: usize = 200;
/// A `list_changed` counts as this many notifications, since it makes us fetch the list again.
pub const LIST_CHANGE_WEIGHT: usize = 20;

/// Tells the time. It must agree with the supervisor's clock, since leases and catalogs are timed by both.
pub type Clock = fn() -> Moment;

pub struct Hub {
    pub supervisor: Handle,
    pub targets: Targets,
    pub instances: Instances,
    pub watchers: Watchers,
    pub questions: Questions,
    pub tasks: Tasks,
    pub clock: Clock,
    counter: AtomicU64,
}

impl Hub {
    pub fn new(supervisor: Handle, clock: Clock, saved: Saved) -> Self {
        Self {
            targets: Targets::new(supervisor.clone()),
            instances: Instances::restore(saved.instances, &supervisor, clock()),
            watchers: Watchers::default(),
            questions: Questions::default(),
            tasks: Tasks::restore(saved.tasks, &supervisor, clock()),
            counter: AtomicU64::new(saved.counter),
            supervisor,
            clock,
        }
    }

    pub fn save(&self) -> Saved {
        let counter = self.counter.load(Ordering::Relaxed);
        Saved { counter, instances: self.instances.save(), tasks: self.tasks.save() }
    }

    pub fn now(&self) -> Moment {
        (self.clock)()
    }

    /// Gives a number for an agent, a subscription, a task or an anonymous request. None is ever given twice.
    pub fn next_number(&self) -> u64 {
        self.counter.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub fn catalogs(&self) -> &Catalogs {
        self.supervisor.catalogs()
    }

    pub fn instance(&self, key: &InstanceKey) -> Arc<Instance> {
        self.instances.get(key, self.clock)
    }

    /// Has a list fetched again soon. `announced` says that the server itself told of the change.
    pub fn outdate_list(&self, instance: &Instance, kind: ListKind, announced: bool) {
        self.catalogs().outdate(&instance.key, kind, announced, self.now());
        instance.lists_changed.notify_one();
    }

    pub fn count_notifications(&self, instance: &Instance, weight: usize) {
        let before = instance.count_notifications(weight, self.now());
        if before < BURST && before + weight >= BURST {
            self.complain(instance, Complaint::Burst, "sent a burst of notifications; repeats are merged or dropped");
        }
    }

    /// Leaves an event, unless the instance has lately had one for the same kind of complaint.
    pub fn complain(&self, instance: &Instance, complaint: Complaint, message: &str) {
        if instance.is_complaint_due(complaint, self.now()) {
            self.supervisor.record(Event::about(&instance.key, EventKind::ProtocolError, message));
        }
    }

    /// Ends all that a connected agent had open, and stops its private instances.
    pub fn agent_left(&self, agent: &Agent) {
        log::debug!("{agent} has left");
        let private_name = agent.disconnect();
        self.watchers.agent_left(agent);
        self.questions.agent_left(agent);
        self.tasks.agent_left(agent);
        if let Some(name) = private_name {
            self.targets.remove_owner(&name);
            self.supervisor.agent_left(&name);
        }
    }
}
