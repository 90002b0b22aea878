//! The tasks that servers have made for agents of their own era: who may reach each, and its lease on its instance.

use foldhash::HashMap;
use parking_lot::Mutex;

use super::agent::Agent;
use crate::model::{InstanceKey, Moment};
use crate::relay::saved::{SavedTask, SavedTaskDetails};
use crate::supervisor::{Handle, Lease};

/// Past this many, the oldest ended task is forgotten, or else the oldest of all.
const MAX_TASKS: usize = 4096;

/// A task is known by its instance and the id that the server gave it.
type TaskKey = (InstanceKey, String);

pub struct Tasks(Mutex<HashMap<TaskKey, Task>>);

pub struct Task {
    /// A later task has a higher number.
    pub number: u64,
    /// This is the number of the legacy agent that made the task. A modern task is open to whoever has its id.
    pub owner: Option<u64>,
    /// A legacy task goes on reporting progress. This is the token that its server knows, and the agent's raw one.
    pub progress: Option<(u64, String)>,
    /// The lease keeps the instance from being idle. It is dropped when the task is seen to have ended.
    pub lease: Option<Lease>,
    pub leased_until: Moment,
}

impl Tasks {
    pub fn insert(&self, key: &InstanceKey, id: &str, task: Task) {
        let mut all = self.0.lock();
        all.insert((key.clone(), id.into()), task);
        if all.len() > MAX_TASKS
            && let Some((oldest, _)) = all.iter().min_by_key(|(_, task)| (task.lease.is_some(), task.number))
        {
            let oldest = oldest.clone();
            log::debug!("a task of {} is forgotten, since {MAX_TASKS} are remembered", oldest.0);
            all.remove(&oldest);
        }
    }

    /// Releases the task's instance. The task stays known, since its owner may still fetch the result.
    pub fn end(&self, key: &InstanceKey, id: &str) {
        if self.with_task(key, id, |task| task.lease.take()).is_some() {
            log::debug!("a task has ended, and no longer keeps {key} busy");
        }
    }

    pub fn owner(&self, key: &InstanceKey, id: &str) -> Option<u64> {
        self.with_task(key, id, |task| task.owner)
    }

    fn with_task<T>(&self, key: &InstanceKey, id: &str, access: impl FnOnce(&mut Task) -> Option<T>) -> Option<T> {
        access(self.0.lock().get_mut(&(key.clone(), id.into()))?)
    }

    /// Gives the agent's tasks that come after the numbered one, oldest first.
    pub fn owned_by(&self, agent: &Agent, after: Option<u64>) -> Vec<(u64, TaskKey)> {
        let all = self.0.lock();
        let own = all.iter().filter(|(_, task)| task.owner == Some(agent.number) && Some(task.number) > after);
        let mut own: Vec<_> = own.map(|(key, task)| (task.number, key.clone())).collect();
        own.sort();
        own
    }

    /// Finds the running task that a server's progress token belongs to. Gives its owner and the owner's raw token.
    pub fn with_progress_token(&self, key: &InstanceKey, token: u64) -> Option<(u64, String)> {
        self.0.lock().iter().find_map(|((instance, _), task)| match &task.progress {
            Some((servers, agents)) if *servers == token && instance == key && task.lease.is_some() => {
                Some((task.owner?, agents.clone()))
            }
            _ => None,
        })
    }

    pub fn agent_left(&self, agent: &Agent) {
        self.0.lock().retain(|_, task| task.owner != Some(agent.number));
    }

    pub fn save(&self) -> Vec<SavedTask> {
        let save = |((key, id), task): (&TaskKey, &Task)| SavedTask {
            key: (key.into(), id.clone()),
            facts: SavedTaskDetails {
                number: task.number,
                owner: task.owner,
                held_until: task.leased_until,
                progress: task.progress.clone(),
            },
            has_ended: task.lease.is_none(),
        };
        self.0.lock().iter().map(save).collect()
    }

    pub fn restore(saved: Vec<SavedTask>, supervisor: &Handle, now: Moment) -> Self {
        let restore = |SavedTask { key: (key, id), facts, has_ended }| {
            let key = InstanceKey::from(key);
            let leased_until = facts.held_until;
            let lease = (!has_ended).then(|| supervisor.lease(&key, leased_until - now));
            let task = Task { number: facts.number, owner: facts.owner, progress: facts.progress, lease, leased_until };
            ((key, id), task)
        };
        Self(Mutex::new(saved.into_iter().map(restore).collect()))
    }
}
