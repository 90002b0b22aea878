//! All that lives behind the supervisor's one lock.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use foldhash::HashMap;
use tokio::sync::Notify;

use super::diagnoses::Diagnoses;
use super::finished::CallIds;
use super::journal::Journal;
use super::known_good::KnownGood;
use super::log::Log;
use super::look::PendingLook;
use super::runner::Resources;
use crate::config::Files;
use crate::health::Monitor;
use crate::history::Recorder;
use crate::model::{CallRecord, Moment, ServerName};
use crate::policy::{Action, CallId, Decision, InstanceId, Policy};
use crate::snapshot::{Event, EventKind, Upgrade};
use crate::stats::Stats;
use crate::sys::clock;
use crate::upstream::Link;

pub struct State {
    pub policy: Policy,
    pub stats: Stats,
    pub health: Monitor,
    pub call_ids: CallIds,
    /// This hears of each finished call under the lock, so it must not block.
    pub call_observer: Box<dyn Fn(&CallRecord) + Send>,
    pub journal: Journal,
    pub recorder: Recorder,
    pub diagnoses: Diagnoses,
    /// Looks at hung servers that the driver is to start.
    pub pending_looks: Vec<PendingLook>,
    pub resources: HashMap<InstanceId, Resources>,
    /// These belong to a process that is being proved beside its instance's own, or has been replaced by it.
    pub second_lives: HashMap<InstanceId, Resources>,
    /// For each server that has settings to fall back on, the files that those were resolved from.
    pub old_files: HashMap<ServerName, Files>,
    pub known_good: KnownGood,
    /// For each scoped server, the log of the last instance that was forgotten.
    pub last_logs: HashMap<ServerName, Arc<Log>>,
    /// Actions that need I/O, for the driver.
    pub pending_actions: VecDeque<Action>,
    /// Wakes the sender of canaries, so that one is the trial before any agent's call is.
    pub half_opened: Arc<Notify>,
    /// When the driver will wake by itself.
    pub next_wake: Option<Moment>,
    pub upgrade: Option<Upgrade>,
    /// The state has changed since the last snapshot.
    pub unpublished: bool,
    /// The policy's decisions wait here for their calls, by number. An entry lasts until its `CallGuard` is dropped.
    mailboxes: HashMap<u64, Mailbox>,
}

enum Mailbox {
    Awaited(Waker),
    /// The link is taken at the moment of the decision, since an eviction may end it before the waiter runs.
    Decided(Decision, Option<Link>),
}

impl State {
    pub fn new(journal: Journal, recorder: Recorder) -> Self {
        Self {
            policy: Policy::new(fastrand::u64(..)),
            stats: Stats::default(),
            health: Monitor::default(),
            call_ids: CallIds::new(),
            call_observer: Box::new(|_| {}),
            journal,
            recorder,
            diagnoses: Diagnoses::default(),
            pending_looks: Vec::new(),
            resources: HashMap::default(),
            second_lives: HashMap::default(),
            old_files: HashMap::default(),
            known_good: KnownGood::default(),
            last_logs: HashMap::default(),
            pending_actions: VecDeque::new(),
            half_opened: Arc::default(),
            next_wake: None,
            upgrade: None,
            unpublished: false,
            mailboxes: HashMap::default(),
        }
    }

    /// Carries out the policy's actions that need no I/O, and says whether the driver must wake.
    pub fn apply_actions(&mut self) -> bool {
        while let Some(action) = self.policy.next_action() {
            match action {
                Action::Decide(id, decision) => self.deliver(id, decision),
                Action::Record(event) => self.record(event),
                Action::Diagnose(id, key, report) => self.begin_look(clock::now(), id, key, &report),
                Action::HoldsChanged => self.journal.store_holds(&self.policy),
                Action::Forget(_, ref key) => {
                    self.stats.forget(key);
                    self.diagnoses.forget(key).into_iter().for_each(|event| self.journal.record(event));
                    self.pending_actions.push_back(action);
                }
                Action::Switch(life, _) => {
                    self.switch_lives(life.instance);
                    self.pending_actions.push_back(action);
                }
                Action::Order(..) => self.pending_actions.push_back(action),
            }
        }
        let sooner =
            self.policy.next_deadline().is_some_and(|next| self.next_wake.is_none_or(|next_wake| next < next_wake));
        sooner || !self.pending_actions.is_empty() || !self.pending_looks.is_empty()
    }

    pub fn record(&mut self, event: Event) {
        self.stats.note(&event);
        if event.kind == EventKind::BreakerHalfOpen {
            self.half_opened.notify_one();
        }
        let now = clock::now();
        self.health.note(now, &event);
        if let Some(event) = self.diagnoses.pass(now, event) {
            self.journal.record(event);
        }
    }

    fn deliver(&mut self, id: CallId, decision: Decision) {
        log::debug!("call {}: the policy decides {decision:?}", id.number);
        let decided = Mailbox::Decided(decision, self.link(id.instance));
        if let Some(Mailbox::Awaited(waker)) = self.mailboxes.insert(id.number, decided) {
            waker.wake();
        }
    }

    pub fn poll_decision(&mut self, id: CallId, cx: &Context) -> Poll<(Decision, Option<Link>)> {
        match self.mailboxes.insert(id.number, Mailbox::Awaited(cx.waker().clone())) {
            Some(Mailbox::Decided(decision, link)) => Poll::Ready((decision, link)),
            _ => Poll::Pending,
        }
    }

    pub fn close_mailbox(&mut self, id: CallId) {
        self.mailboxes.remove(&id.number);
    }

    pub fn link(&self, id: InstanceId) -> Option<Link> {
        self.resources.get(&id)?.link.clone()
    }
}
