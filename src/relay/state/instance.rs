//! What the relay keeps for each instance: who is calling it, and what agents want to hear from it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::ids::is_same_id;
use super::in_flight::{InFlight, Question};
use super::job::Job;
use super::request::Caller;
use crate::model::{InstanceKey, Moment};
use crate::relay::saved::SavedInstance;
use crate::supervisor::{Handle, Lease};
use crate::sys::throttle::{Tally, Throttle};
use crate::upstream::Link;
use crate::wire::Message;
use crate::wire::era::{Level, ListKind};

/// Past this many unanswered `input_required` results, the oldest no longer keeps its instance from eviction.
const MAX_AWAITED_RETRIES: usize = 1024;
/// A server may still be working on an abandoned call for this long. One that obeys a cancellation never says so.
pub const ABANDONED_CALL_TIME: Duration = Duration::from_secs(30);
const MAX_ABANDONED_CALLS: usize = 256;
const MAX_DEFERRED_QUESTIONS: usize = 16;
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(60);

pub struct Instances(Mutex<HashMap<InstanceKey, Arc<Instance>>>);

#[derive(Default)]
pub struct Instance {
    pub key: InstanceKey,
    pub link: watch::Sender<Option<Link>>,
    pub wanted: watch::Sender<Wanted>,
    pub granted: watch::Sender<Granted>,
    /// This is notified when the server cancels our `subscriptions/listen`.
    pub listen_cancelled: Notify,
    pub lists_changed: Notify,
    /// For each list, this counts the fetches that agents have stopped waiting for.
    late_fetches: [AtomicUsize; ListKind::ALL.len()],
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The oldest call comes first.
    calls: Vec<Arc<InFlight>>,
    callers: Callers,
    /// This job keeps the present link's subscriptions and lists current.
    sync: Option<Job>,
    /// This is the id of our open `subscriptions/listen`.
    listen_id: Option<u64>,
    /// The oldest retry comes first.
    retries: Vec<AwaitedRetry>,
    /// The newest call comes first.
    abandoned_calls: VecDeque<AbandonedCall>,
    /// A private server asked these while its agent could not be asked. The oldest comes first.
    deferred_questions: Vec<Question>,
    notifications: Tally,
    complaints: HashMap<Complaint, Throttle>,
}

/// Keeps an instance running while a modern agent gathers the input that its server asked for.
struct AwaitedRetry {
    fingerprint: u64,
    until: Moment,
    lease: Lease,
}

/// A call that ended before its server replied.
struct AbandonedCall {
    id: u64,
    caller: Caller,
    until: Moment,
}

/// The kinds of misbehaviour that a server's operator should hear of.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Complaint {
    Burst,
    UnclearQuestion,
    BrokenCall,
}

/// Who has called an instance over its present link.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Callers {
    #[default]
    Nobody,
    One(Caller),
    Several,
}

/// What agents have asked to hear. It outlasts the server's restarts, and each change raises the revision.
#[derive(Clone, Default)]
pub struct Wanted {
    pub revision: u64,
    /// This counts the watches on each resource.
    pub resources: BTreeMap<Arc<str>, usize>,
    pub level: Option<Level>,
}

/// The last revision of [`Wanted`] that the server has been told of over the present link.
#[derive(Default)]
pub struct Granted {
    pub revision: u64,
    /// This holds the server's error for each resource that it will not watch.
    pub refused: HashMap<Arc<str>, Message>,
}

impl Instances {
    /// Makes the entry if there is none, and then also drops the entries that nobody needs any more.
    pub fn get(&self, key: &InstanceKey, now: impl FnOnce() -> Moment) -> Arc<Instance> {
        let mut all = self.0.lock();
        if let Some(instance) = all.get(key) {
            return instance.clone();
        }
        let now = now();
        all.retain(|_, instance| Arc::strong_count(instance) > 1 || instance.is_needed(now));
        let instance = Arc::new(Instance { key: key.clone(), ..Instance::default() });
        all.insert(key.clone(), instance.clone());
        instance
    }

    /// Forgets all that held only for the link that has ended.
    pub fn unlink(&self, key: &InstanceKey) {
        let Some(instance) = self.0.lock().get(key).cloned() else { return };
        instance.link.send_replace(None);
        let mut state = instance.state.lock();
        state.callers = Callers::Nobody;
        state.listen_id = None;
        state.sync = None;
        state.abandoned_calls.clear();
        state.deferred_questions.clear();
    }

    pub fn save(&self) -> Vec<SavedInstance> {
        let save = |instance: &Arc<Instance>| {
            let state = instance.state.lock();
            let retries = state.retries.iter().map(|retry| (retry.fingerprint, retry.until)).collect();
            SavedInstance { key: (&instance.key).into(), has_users: state.callers != Callers::Nobody, retries }
        };
        self.0.lock().values().map(save).collect()
    }

    pub fn restore(saved: Vec<SavedInstance>, supervisor: &Handle, now: Moment) -> Self {
        let restore = |saved: SavedInstance| {
            let key = InstanceKey::from(saved.key);
            let restore_retry = |(fingerprint, until): (u64, Moment)| AwaitedRetry {
                fingerprint,
                until,
                lease: supervisor.lease(&key, until - now),
            };
            let retries = saved.retries.into_iter().map(restore_retry).collect();
            let callers = if saved.has_users { Callers::Several } else { Callers::Nobody };
            let state = Mutex::new(State { callers, retries, ..State::default() });
            (key.clone(), Arc::new(Instance { key, state, ..Instance::default() }))
        };
        Self(Mutex::new(saved.into_iter().map(restore).collect()))
    }
}

impl Instance {
    fn is_needed(&self, now: Moment) -> bool {
        let state = self.state.lock();
        let awaits_retry = state.retries.iter().any(|retry| retry.until > now);
        self.link.borrow().is_some()
            || state.callers != Callers::Nobody
            || awaits_retry
            || !state.deferred_questions.is_empty()
    }

    pub fn add_call(&self, call: Arc<InFlight>, caller: &Caller) {
        let mut state = self.state.lock();
        state.calls.push(call);
        match &state.callers {
            Callers::Nobody => state.callers = Callers::One(caller.clone()),
            Callers::One(first) if first != caller => state.callers = Callers::Several,
            _ => {}
        }
    }

    pub fn remove_call(&self, call: &Arc<InFlight>) {
        self.state.lock().calls.retain(|other| !Arc::ptr_eq(other, call));
    }

    /// Gives the calls in flight, oldest first.
    pub fn calls(&self) -> Vec<Arc<InFlight>> {
        self.state.lock().calls.clone()
    }

    pub fn callers(&self) -> Callers {
        self.state.lock().callers.clone()
    }

    pub fn add_abandoned_call(&self, id: u64, caller: Caller, now: Moment) {
        let abandoned = &mut self.state.lock().abandoned_calls;
        abandoned.push_front(AbandonedCall { id, caller, until: now + ABANDONED_CALL_TIME });
        abandoned.truncate(MAX_ABANDONED_CALLS);
    }

    /// Tells whether the server may still be working on a call that someone other than `caller` abandoned.
    pub fn may_work_for_another(&self, link: &Link, caller: &Caller, now: Moment) -> bool {
        let abandoned = &mut self.state.lock().abandoned_calls;
        abandoned.retain(|call| call.until > now && !link.answered_late(call.id));
        abandoned.iter().any(|call| call.caller != *caller)
    }

    pub fn await_retry(&self, fingerprint: u64, lease: Lease, limit: Duration, now: Moment) {
        let retries = &mut self.state.lock().retries;
        retries.push(AwaitedRetry { fingerprint, until: now + limit, lease });
        let excess = retries.len().saturating_sub(MAX_AWAITED_RETRIES);
        let expired = retries.iter().take_while(|retry| retry.until <= now).count();
        retries.drain(..excess.max(expired));
    }

    pub fn take_retry(&self, fingerprint: u64) -> Option<Lease> {
        let retries = &mut self.state.lock().retries;
        let index = retries.iter().position(|retry| retry.fingerprint == fingerprint)?;
        Some(retries.remove(index).lease)
    }

    /// A question beyond the limit is dropped, which tells the server that no answer will come.
    pub fn defer_question(&self, question: Question) {
        let deferred = &mut self.state.lock().deferred_questions;
        if deferred.len() < MAX_DEFERRED_QUESTIONS {
            deferred.push(question);
        }
    }

    pub fn take_deferred_questions(&self) -> Vec<Question> {
        std::mem::take(&mut self.state.lock().deferred_questions)
    }

    pub fn cancel_deferred_question(&self, id: &[u8]) {
        self.state.lock().deferred_questions.retain_mut(|question| {
            question.is_open = !is_same_id(question.id(), id);
            question.is_open
        });
    }

    /// Keeps the job that serves a new link, and ends the one before it.
    pub fn set_sync(&self, job: Job) {
        self.state.lock().sync = Some(job);
    }

    pub fn set_listen_id(&self, id: Option<u64>) {
        self.state.lock().listen_id = id;
    }

    pub fn is_listen_id(&self, id: u64) -> bool {
        self.state.lock().listen_id == Some(id)
    }

    /// Gives this second's count as it was before these notifications.
    pub(super) fn count_notifications(&self, weight: usize, now: Moment) -> usize {
        self.state.lock().notifications.add(now, weight)
    }

    pub(super) fn is_complaint_due(&self, complaint: Complaint, now: Moment) -> bool {
        self.state.lock().complaints.entry(complaint).or_default().admits(now, COMPLAINT_INTERVAL)
    }

    pub fn has_late_fetch(&self, kind: ListKind) -> bool {
        self.late_fetches[kind as usize].load(Ordering::Relaxed) > 0
    }

    /// The fetch counts as late until the guard is dropped.
    pub fn mark_fetch_late(&self, kind: ListKind) -> LateFetch<'_> {
        self.late_fetches[kind as usize].fetch_add(1, Ordering::Relaxed);
        LateFetch(&self.late_fetches[kind as usize])
    }
}

pub struct LateFetch<'a>(&'a AtomicUsize);

impl Drop for LateFetch<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
