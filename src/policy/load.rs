//! Says how busy an instance has been and what its calls wait for, so that its health can be judged.

use std::time::Duration;

use super::instance::{Phase, QueueStage};
use super::{InstanceId, Policy, Purpose, Room};
use crate::model::Moment;

/// Adds up the time in which an instance has had any call in flight.
#[derive(Clone, Copy, Debug, Default)]
pub struct ServingTime {
    earlier: Duration,
    since: Option<Moment>,
}

impl ServingTime {
    pub fn note(&mut self, now: Moment, is_serving: bool) {
        match (self.since, is_serving) {
            (None, true) => self.since = Some(now),
            (Some(_), false) => *self = Self { earlier: self.total(now), since: None },
            _ => {}
        }
    }

    fn total(&self, now: Moment) -> Duration {
        self.earlier + self.since.map(|since| now - since).unwrap_or_default()
    }
}

/// What the policy knows of a process tree that is ready.
#[derive(Clone, Copy, Debug)]
pub struct Activity {
    pub spawned: Moment,
    /// Its handshake ended at this time.
    pub linked: Moment,
    /// This is the total time for which the instance has had any call or task in flight.
    pub serving: Duration,
}

/// The longest wait among an instance's calls. Time spent waiting for a start or a stop is left out.
#[derive(Clone, Copy, Debug)]
pub struct QueueWait {
    pub since: Moment,
    pub awaited: Awaited,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Awaited {
    /// A place under `max_in_flight`.
    Place,
    /// Room in the fleet.
    Room,
}

impl Policy {
    pub fn activity(&self, now: Moment, id: InstanceId) -> Option<Activity> {
        let instance = self.instances.get(&id).filter(|instance| instance.phase == Phase::Ready)?;
        let serving = instance.work.serving.total(now);
        Some(Activity { spawned: instance.tree?.spawned, linked: instance.history.linked?, serving })
    }

    pub fn queue_wait(&self, id: InstanceId) -> Option<QueueWait> {
        let instance = self.instances.get(&id)?;
        let awaited = match instance.phase {
            Phase::Queued { stage: QueueStage::NeedsRoom, .. } => Awaited::Room,
            Phase::Ready if instance.making_room => Awaited::Room,
            Phase::Ready if instance.pending_stop.is_none() => Awaited::Place,
            _ => return None,
        };
        let is_agents = |purpose| matches!(purpose, Purpose::Call(_) | Purpose::Link(Room::Any));
        let calls = instance.work.waiting.iter().filter(|call| is_agents(call.request.purpose));
        Some(QueueWait { since: calls.map(|call| call.began).min()?.max(instance.since), awaited })
    }

    pub fn is_shutting_down(&self) -> bool {
        self.cx.shutting_down
    }
}
