//! Tests the policy on a virtual clock, among servers that do as they are told at once.

mod agents;
mod breaker;
mod changes;
mod fleet;
mod keepalive;
mod loops;
mod private;
mod remote;
mod restart;
mod saved;
mod turns;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::time::Duration;

use super::*;
use crate::model::Refusal;
use crate::snapshot::{BreakerState, EventKind, Hold, Row, State};

const INSTANT: Duration = Duration::from_nanos(1);
const MIB: u64 = 1 << 20;

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn key(name: &str) -> InstanceKey {
    let (server, scope) = name.split_once('@').map_or((name, None), |(server, scope)| (server, Some(scope.into())));
    InstanceKey { server: server.into(), scope }
}

fn error(kind: InstanceErrorKind) -> InstanceError {
    InstanceError { kind, delivered: true, detail: "trouble".into() }
}

/// How one made-up server departs from doing as it is told.
#[derive(Clone, Copy, PartialEq)]
enum Behaviour {
    /// It answers no probe.
    IgnoresProbes,
    SlowToStart,
    SlowToStop,
    Missing,
    DiesAtStart,
}

#[derive(Default)]
struct Harness {
    policy: Policy,
    now: Moment,
    behaviours: HashMap<String, Behaviour>,
    lives: BTreeMap<String, Life>,
    orders: Vec<(String, Order)>,
    events: Vec<Event>,
    decisions: HashMap<CallId, Decision>,
}

impl Harness {
    fn new(toml: &str) -> Self {
        Self::with_behaviours(toml, &[])
    }

    fn with_behaviours(toml: &str, behaviours: &[(&str, Behaviour)]) -> Self {
        let behaviours = behaviours.iter().map(|(name, behaviour)| (name.to_string(), *behaviour)).collect();
        let mut harness = Self { behaviours, now: Moment::ZERO + secs(1000), ..Self::default() };
        harness.configure(toml);
        harness
    }

    /// Makes a fleet of one stdio server, `db`, with these settings.
    fn one(settings: &str) -> Self {
        Self::new(&format!("[servers.db]\ncommand = 'db'\n{settings}"))
    }

    fn configure(&mut self, toml: &str) {
        let config = config::parse(toml, Path::new("/config.toml")).unwrap();
        self.act(|policy, now| policy.configure(now, &config, config.fleet.caps(Some(64 << 30))));
    }

    fn upgrade(&mut self, toml: &str) {
        let config = config::parse(toml, Path::new("/config.toml")).unwrap();
        let saved = serde_json::from_str(&serde_json::to_string(&self.policy.save()).unwrap()).unwrap();
        self.policy = Policy::restore(saved, self.now, &config, config.fleet.caps(Some(64 << 30)), |_| true);
        self.act(Policy::resume);
    }

    fn act<T>(&mut self, act: impl FnOnce(&mut Policy, Moment) -> T) -> T {
        let result = act(&mut self.policy, self.now);
        while let Some(action) = self.policy.next_action() {
            match action {
                Action::Order(life, key, order) => self.obey(life, key.to_string(), order),
                Action::Decide(call_id, decision) => drop(self.decisions.insert(call_id, decision)),
                Action::Record(event) => self.events.push(event),
                Action::Switch(life, key) => drop(self.lives.insert(key.to_string(), life)),
                Action::HoldsChanged | Action::Diagnose(..) | Action::Forget(..) => {}
            }
        }
        result
    }

    fn obey(&mut self, life: Life, name: String, order: Order) {
        let report = match (order, self.behaviours.get(&name)) {
            (Order::Resolve | Order::ResolveSecond, Some(Behaviour::Missing)) => {
                Some(Report::StartFailed(InstanceError::unreachable("not found")))
            }
            (Order::Resolve | Order::ResolveSecond, _) => Some(Report::Resolved),
            (Order::Start, Some(Behaviour::DiesAtStart)) => Some(Report::Died("exited with status 1".into())),
            (Order::Start | Order::Reconnect, Some(Behaviour::SlowToStart)) => None,
            (Order::Start | Order::Reconnect, _) => Some(linked()),
            (Order::Probe(_), Some(Behaviour::IgnoresProbes)) | (Order::Stop, Some(Behaviour::SlowToStop)) => None,
            (Order::Probe(probe), _) => Some(Report::Probed { probe, error: None }),
            (Order::Stop, _) => Some(Report::Gone),
            (Order::ReplaceIdleConnections, _) => None,
        };
        self.lives.insert(name.clone(), life);
        self.orders.push((name, order));
        report.into_iter().for_each(|report| self.policy.report(self.now, life, report));
    }

    fn pass(&mut self, span: Duration) {
        let end = self.now + span;
        while let Some(at) = self.policy.next_deadline().filter(|&at| at <= end) {
            self.now = self.now.max(at);
            self.act(|policy, now| policy.tick(now, |_| None));
        }
        self.now = end;
    }

    /// Asserts that something is false just before `span` has passed, and true when it has.
    #[track_caller]
    fn happens_after(&mut self, span: Duration, holds: impl Fn(&Self) -> bool) {
        self.pass(span - INSTANT);
        assert!(!holds(self), "too early");
        self.pass(INSTANT);
        assert!(holds(self), "too late");
    }

    fn ask(&mut self, name: &str, purpose: Purpose, tool: &str) -> Result<CallId, Refusal> {
        let (agent, method) = ("agent".into(), "tools/call".into());
        let request = AdmissionRequest { purpose, agent, method, tool: Some(tool.into()), connected: true };
        match self.act(|policy, now| policy.admit(now, &key(name), request)) {
            Admission::Admitted(call_id) => {
                self.decisions.insert(call_id, Decision::Admit);
                Ok(call_id)
            }
            Admission::Waiting(call_id) => self.refusal(call_id).cloned().map_or(Ok(call_id), Err),
            Admission::Refused(refusal) => Err(refusal),
        }
    }

    fn try_call(&mut self, name: &str) -> Result<CallId, Reason> {
        self.ask(name, Purpose::Call(CallKind::Fresh), "query").map_err(|refusal| refusal.reason)
    }

    #[track_caller]
    fn call(&mut self, name: &str) -> CallId {
        self.try_call(name).unwrap()
    }

    fn settle(&mut self, call_id: CallId, outcome: Completion) {
        self.act(|policy, now| policy.settle(now, call_id, outcome));
    }

    #[track_caller]
    fn complete(&mut self, name: &str, outcome: Completion) {
        let call_id = self.call(name);
        assert!(self.admitted(call_id));
        self.settle(call_id, outcome);
    }

    #[track_caller]
    fn succeed(&mut self, name: &str) {
        self.complete(name, Completion::Answered);
    }

    #[track_caller]
    fn fail(&mut self, name: &str) {
        self.complete(name, Completion::Failed(error(InstanceErrorKind::BadReply)));
    }

    fn report(&mut self, name: &str, report: Report) {
        let life = self.lives[name];
        self.act(|policy, now| policy.report(now, life, report));
    }

    fn crash(&mut self, name: &str) {
        self.report(name, Report::Died("was killed".into()));
    }

    fn measure(&mut self, name: &str, mebibytes: u64) {
        let life = self.lives[name];
        self.act(|policy, now| policy.measured(now, [(life, mebibytes * MIB)]));
    }

    fn evict(&mut self, name: &str) -> CallId {
        let id = self.lives[name].instance;
        self.act(|policy, now| policy.remove(now, id, Removal::Evict, false, &"ann".into())).unwrap()
    }

    fn trip(&mut self, name: &str, length: Option<Duration>) {
        let (server, by, at) = (name.into(), "ann".into(), Default::default());
        let hold = Hold { server, tool: None, by, reason: Some("migration".into()), at, until: None, drained: false };
        self.act(|policy, now| policy.trip(now, hold, now, length.map(|length| now + length)));
    }

    fn admitted(&self, call_id: CallId) -> bool {
        self.decisions.get(&call_id) == Some(&Decision::Admit)
    }

    fn refusal(&self, call_id: CallId) -> Option<&Refusal> {
        match self.decisions.get(&call_id)? {
            Decision::Refuse(refusal) => Some(refusal),
            _ => None,
        }
    }

    fn reason(&self, call_id: CallId) -> Option<Reason> {
        self.refusal(call_id).map(|refusal| refusal.reason)
    }

    fn row(&self, name: &str) -> Row {
        self.policy.rows().into_iter().map(|(_, row)| row).find(|row| row.key == key(name)).unwrap()
    }

    fn state(&self, name: &str) -> State {
        self.row(name).state
    }

    fn breaker(&self, name: &str) -> BreakerState {
        self.row(name).breaker.state
    }

    fn count(&self, name: &str, matches: impl Fn(Order) -> bool) -> usize {
        self.orders.iter().filter(|(of, order)| of == name && matches(*order)).count()
    }

    fn starts(&self, name: &str) -> usize {
        self.count(name, |order| order == Order::Start)
    }

    fn probes(&self, name: &str) -> usize {
        self.count(name, |order| matches!(order, Order::Probe(_)))
    }

    /// Lists the evictions so far, each as "server reason".
    fn evictions(&self) -> Vec<String> {
        let evictions = self.events.iter().filter(|event| event.kind == EventKind::Evicted);
        evictions
            .map(|event| format!("{} {}", event.server.as_ref().unwrap(), event.reason.as_ref().unwrap()))
            .collect()
    }
}

fn linked() -> Report {
    Report::Linked { transport: "stdio".into(), protocol: "2025-11-25".into() }
}
