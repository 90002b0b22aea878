//! What the relay keeps for each instance: who is calling it, and what agents want to hear from it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

use super::Job;
use super::intake::Caller;
use super::seat::Seat;
use crate::model::{InstanceKey, Moment};
use crate::snapshot::{Event, EventKind};
use crate::supervisor::{Handle, Lease};
use crate::sys::clock;
use crate::sys::throttle::{Tally, Throttle};
use crate::upstream::Link;
use crate::wire::Message;
use crate::wire::era::{Level, ListKind};

/// Unanswered `input_required` results that keep one instance from eviction. Past it the oldest stops counting.
const MAX_AWAITED_RETRIES: usize = 1024;
/// This many notifications in a second are a burst, and leave an event.
const BURST: usize = 200;
/// A `list_changed` counts as this many.
pub const LIST_CHANGE_WEIGHT: usize = 20;
/// How long a server is taken to work on at a call that was given up, unless it answers. One that obeys never does.
const GHOST_TIME: Duration = Duration::from_secs(30);
const MAX_GHOSTS: usize = 256;
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Instances(Mutex<HashMap<InstanceKey, Arc<Instance>>>);

pub struct Instance {
    pub key: InstanceKey,
    pub state: Mutex<State>,
    pub link: watch::Sender<Option<Link>>,
    pub wanted: watch::Sender<Wanted>,
    pub granted: watch::Sender<Granted>,
    /// The server has cancelled our `subscriptions/listen`.
    pub cut_off: Notify,
    pub lists_changed: Notify,
    /// Fetches of each list that have outlasted an agent's patience.
    late: [AtomicUsize; ListKind::ALL.len()],
}

#[derive(Default)]
pub struct State {
    /// Its calls in flight, oldest first.
    pub seats: Vec<Arc<Seat>>,
    pub users: Users,
    pub upkeep: Option<Job>,
    /// The id of our open `subscriptions/listen`.
    pub listening: Option<u64>,
    /// By the fingerprint of the retry that will end each, oldest first.
    retries: Vec<(u64, Moment, Lease)>,
    notifications: Tally,
    /// Calls that were given up, newest first.
    ghosts: VecDeque<(u64, Caller, Moment)>,
    complained: HashMap<Cause, Throttle>,
}

/// What a server has done that its operator should hear of.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Cause {
    Burst,
    UnclearQuestion,
    BrokenCall,
}

/// Who has called over the present link.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Users {
    #[default]
    Nobody,
    One(Caller),
    Several,
}

/// What agents have asked to hear, which outlasts the server's restarts.
#[derive(Clone, Default)]
pub struct Wanted {
    pub revision: u64,
    /// How many watch each resource.
    pub resources: BTreeMap<Arc<str>, usize>,
    pub level: Option<Level>,
}

/// How far the server has been told, over the present link.
#[derive(Default)]
pub struct Granted {
    pub revision: u64,
    /// Its error for each resource that it will not watch.
    pub refused: HashMap<Arc<str>, Message>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedInstance {
    key: InstanceKey,
    has_users: bool,
    retries: Vec<(u64, Moment)>,
}

impl Instances {
    pub fn get(&self, key: &InstanceKey) -> Arc<Instance> {
        let mut all = self.0.lock();
        if let Some(instance) = all.get(key) {
            return instance.clone();
        }
        all.retain(|_, instance| Arc::strong_count(instance) > 1 || instance.is_needed());
        all.entry(key.clone()).or_insert_with(|| Arc::new(Instance::new(key.clone()))).clone()
    }

    pub fn unlink(&self, key: &InstanceKey) {
        let Some(instance) = self.0.lock().get(key).cloned() else { return };
        instance.link.send_replace(None);
        let mut state = instance.state.lock();
        (state.users, state.listening, state.upkeep) = (Users::Nobody, None, None);
        state.ghosts.clear();
    }

    pub fn save(&self) -> Vec<SavedInstance> {
        let save = |instance: &Arc<Instance>| {
            let state = instance.state.lock();
            let retries = state.retries.iter().map(|&(retry, until, _)| (retry, until)).collect();
            let has_users = state.users != Users::Nobody;
            SavedInstance { key: instance.key.clone(), has_users, retries }
        };
        self.0.lock().values().map(save).collect()
    }

    pub fn restore(saved: Vec<SavedInstance>, supervisor: &Handle) -> Self {
        let restore = |SavedInstance { key, has_users, retries }| {
            let lease = |(retry, until)| (retry, until, supervisor.lease(&key, until - clock::now()));
            let users = if has_users { Users::Several } else { Users::Nobody };
            let retries = retries.into_iter().map(lease).collect();
            let state = Mutex::new(State { users, retries, ..State::default() });
            (key.clone(), Arc::new(Instance { state, ..Instance::new(key) }))
        };
        Self(Mutex::new(saved.into_iter().map(restore).collect()))
    }
}

impl Instance {
    fn new(key: InstanceKey) -> Self {
        let (state, link, wanted, granted, cut_off, lists_changed, late) = Default::default();
        Self { key, state, link, wanted, granted, cut_off, lists_changed, late }
    }

    fn is_needed(&self) -> bool {
        let state = self.state.lock();
        let awaits_retry = state.retries.iter().any(|&(_, until, _)| until > clock::now());
        self.link.borrow().is_some() || state.users != Users::Nobody || awaits_retry
    }

    pub fn is_late(&self, kind: ListKind) -> bool {
        self.late[kind as usize].load(Ordering::Relaxed) > 0
    }

    pub fn mark_late(&self, kind: ListKind) -> Late<'_> {
        self.late[kind as usize].fetch_add(1, Ordering::Relaxed);
        Late(&self.late[kind as usize])
    }

    pub fn await_retry(&self, retry: u64, lease: Lease, limit: Duration) {
        let (now, mut state) = (clock::now(), self.state.lock());
        state.retries.push((retry, now + limit, lease));
        let excess = state.retries.len().saturating_sub(MAX_AWAITED_RETRIES);
        let expired = state.retries.iter().take_while(|&&(_, until, _)| until <= now).count();
        let _released: Vec<_> = state.retries.drain(..excess.max(expired)).collect();
        drop(state);
    }

    pub fn take_retry(&self, retry: u64) -> Option<Lease> {
        let retries = &mut self.state.lock().retries;
        retries.iter().position(|&(awaited, ..)| awaited == retry).map(|index| retries.remove(index).2)
    }

    pub fn add_ghost(&self, id: u64, caller: Caller) {
        let ghosts = &mut self.state.lock().ghosts;
        ghosts.push_front((id, caller, clock::now() + GHOST_TIME));
        ghosts.truncate(MAX_GHOSTS);
    }

    /// Whether the server may still be at work on a call that another agent gave up.
    pub fn is_haunted(&self, link: &Link, caller: &Caller) -> bool {
        let (now, ghosts) = (clock::now(), &mut self.state.lock().ghosts);
        ghosts.retain(|&(id, _, until)| until > now && !link.answered_late(id));
        ghosts.iter().any(|(_, other, _)| other != caller)
    }

    pub fn count_notifications(&self, supervisor: &Handle, weight: usize) {
        let before = self.state.lock().notifications.add(clock::now(), weight);
        if before < BURST && before + weight >= BURST {
            self.complain(supervisor, Cause::Burst, "sent a burst of notifications; repeats are merged or dropped");
        }
    }

    /// Leaves an event, but not one for each of a flood of the same.
    pub fn complain(&self, supervisor: &Handle, cause: Cause, complaint: &str) {
        let is_due = self.state.lock().complained.entry(cause).or_default().admits(clock::now(), COMPLAINT_INTERVAL);
        if is_due {
            supervisor.record(Event::about(&self.key, EventKind::ProtocolError, complaint));
        }
    }
}

pub struct Late<'a>(&'a AtomicUsize);

impl Drop for Late<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
