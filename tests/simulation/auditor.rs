//! Checks the policy's promises from outside, against what it orders, decides and logs.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use mcpwarden::config::{Caps, Scope, Server, Start};
use mcpwarden::model::{InstanceKey, Moment, ServerName};
use mcpwarden::policy::{CallId, CallKind, Order, Purpose};
use mcpwarden::snapshot::{BreakerState, Event, EventKind, Row, State, Step};

#[derive(Default)]
pub struct Auditor {
    /// This holds every id that has been given out and not yet ended.
    pub open: HashMap<CallId, Entry>,
    pub trees: BTreeMap<InstanceKey, Tree>,
    pub holds: BTreeMap<ServerName, Option<Moment>>,
    pub shutting_down: bool,
    breakers: BTreeMap<InstanceKey, (BreakerState, u64)>,
    /// These were evicted and have not been asked for since, so they may be given no order but to stop.
    evicted_unused: BTreeSet<InstanceKey>,
    breaker_changes: u64,
}

pub struct Entry {
    pub key: InstanceKey,
    pub stage: Stage,
    /// If it is a trial, this numbers the half-open period in which it was admitted.
    trial_of: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Waiting(Purpose),
    Running,
    Leased { until: Moment },
    OperatorRequest,
}

pub struct Tree {
    pub starting_since: Option<Moment>,
    pub measured: u64,
}

impl Auditor {
    pub fn opened(&mut self, call_id: CallId, key: &InstanceKey, stage: Stage) {
        let old = self.open.insert(call_id, Entry { key: key.clone(), stage, trial_of: None });
        assert!(old.is_none(), "{call_id:?} was given out twice");
    }

    pub fn ended(&mut self, call_id: CallId) -> Entry {
        self.open.remove(&call_id).unwrap_or_else(|| panic!("{call_id:?} was answered twice, or after its caller left"))
    }

    /// Notes that something other than a deadline may now start these instances.
    pub fn may_start(&mut self, target: Option<&InstanceKey>) {
        self.evicted_unused.retain(|key| target.is_some_and(|target| !target.covers(key)));
    }

    pub fn forgotten(&mut self, key: &InstanceKey) {
        assert!(!self.trees.contains_key(key), "{key} was forgotten while its tree lived");
        self.breakers.remove(key);
        self.evicted_unused.remove(key);
    }

    pub fn admitted(&mut self, now: Moment, call_id: CallId, purpose: Purpose, settings: &Server) {
        let key = self.open[&call_id].key.clone();
        let (state, period) = self.breakers.get(&key).copied().unwrap_or_default();
        let fresh = matches!(purpose, Purpose::Call(CallKind::Fresh | CallKind::Canary));
        let trial_of = (fresh && state == BreakerState::HalfOpen).then_some(period);
        self.open.insert(call_id, Entry { key: key.clone(), stage: Stage::Running, trial_of });
        let held = self.holds.get(&key.server).is_some_and(|ends| ends.is_none_or(|ends| now < ends));
        assert!(!(fresh && held), "a call passed the hold on {key}");
        assert!(!(fresh && state == BreakerState::Open), "a call passed the open breaker of {key}");
        let trials = self.open.values().filter(|entry| trial_of.is_some() && entry.trial_of == trial_of).count();
        assert!(trials <= settings.breaker.half_open_calls as usize, "{key} has {trials} trials");
    }

    pub fn ordered(&mut self, now: Moment, key: &InstanceKey, order: Order, owned: bool, caps: Caps) {
        if order == Order::Stop {
            let cut = self.open.values().any(|entry| entry.key == *key && entry.stage == Stage::Running);
            assert!(!cut, "{key} is stopped with a call in flight that has had no answer");
            self.trees.entry(key.clone()).and_modify(|tree| tree.starting_since = None);
            return;
        }
        assert!(!self.shutting_down, "{order:?} for {key} after the shutdown");
        assert!(!self.evicted_unused.contains(key), "{order:?} for {key} after its eviction");
        if order == Order::Start && owned {
            self.spawned(now, key, caps);
        }
    }

    fn spawned(&mut self, now: Moment, key: &InstanceKey, caps: Caps) {
        let memory: u64 = self.trees.values().map(|tree| tree.measured).sum();
        assert!(caps.memory.is_none_or(|cap| memory <= cap), "{key} is spawned into a fleet that is over its memory");
        let old = self.trees.insert(key.clone(), Tree { starting_since: Some(now), measured: 0 });
        assert!(old.is_none(), "{key} is spawned before its last tree is gone");
        assert!(self.trees.len() <= caps.servers, "{} trees under a cap of {}", self.trees.len(), caps.servers);
        let starts = self.trees.values().filter_map(|tree| tree.starting_since);
        assert!(starts.filter(|&since| now - since < Duration::from_secs(10)).count() <= 8, "too many start at once");
    }

    pub fn logged(&mut self, now: Moment, event: &Event, pinned: bool) {
        let key = InstanceKey { server: event.server.clone().unwrap(), scope: event.instance.clone() };
        let of_the_breaker =
            !event.message.summary.starts_with("tool ") && !event.message.summary.starts_with("the hold ");
        let state = match event.kind {
            EventKind::Evicted => return self.evicted(now, key, event.reason.as_deref().unwrap(), pinned),
            EventKind::BreakerOpened if of_the_breaker => BreakerState::Open,
            EventKind::BreakerHalfOpen if of_the_breaker => BreakerState::HalfOpen,
            EventKind::BreakerClosed if of_the_breaker => BreakerState::Closed,
            _ => return,
        };
        self.breaker_changes += 1;
        self.breakers.insert(key, (state, self.breaker_changes));
    }

    fn evicted(&mut self, now: Moment, key: InstanceKey, reason: &str, pinned: bool) {
        let stages = || self.open.values().filter(|entry| entry.key == key).map(|entry| entry.stage);
        if matches!(reason, "over_cap" | "over_memory" | "idle") {
            let busy = |stage| stage == Stage::Running || matches!(stage, Stage::Leased { until } if now < until);
            assert!(!stages().any(busy), "{key} was evicted ({reason}) while busy");
            assert!(!pinned, "{key} was evicted ({reason}) though pinned");
        }
        if reason != "over_limit" && !stages().any(|stage| matches!(stage, Stage::Waiting(_))) {
            self.evicted_unused.insert(key);
        }
    }

    pub fn gone(&mut self, key: &InstanceKey) {
        self.trees.remove(key);
    }

    pub fn check_row(&self, now: Moment, row: &Row, settings: &Server) {
        let key = &row.key;
        match self.holds.get(&key.server) {
            Some(ends) if ends.is_none_or(|ends| now < ends) => assert_eq!(row.breaker.state, BreakerState::Held),
            Some(_) => {}
            None => assert_ne!(row.breaker.state, BreakerState::Held),
        }
        if row.state == State::Failed && settings.start == Start::Eager && settings.scope == Scope::Shared {
            assert!(row.when(Step::Start).is_some(), "{key} has been given up for good");
        }
        let stale = [Step::Probe, Step::Miss, Step::Start, Step::Reconnect, Step::EvictIdle, Step::StartTimeout];
        if row.state == State::Stopped {
            assert!(stale.iter().all(|&step| row.when(step).is_none()), "{key} is stopped, yet plans {:?}", row.next);
            assert!(row.in_flight + row.waiting == 0 && !self.trees.contains_key(key), "{key} is not really stopped");
        }
    }
}
