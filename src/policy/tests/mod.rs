//! The policy on a virtual clock, among servers that do as they are told at once.

mod breaker;
mod fleet;
mod keepalive;
mod restart;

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

fn trouble(kind: TroubleKind) -> Trouble {
    Trouble { kind, delivered: true, detail: "trouble".into() }
}

#[derive(Clone, Copy, PartialEq)]
enum Habit {
    /// It answers no probe.
    Deaf,
    SlowToStart,
    SlowToStop,
    Missing,
    DiesAtStart,
}

#[derive(Default)]
struct Bench {
    policy: Policy,
    now: Moment,
    habits: HashMap<String, Habit>,
    lives: BTreeMap<String, Life>,
    orders: Vec<(String, Order)>,
    events: Vec<Event>,
    decisions: HashMap<CallId, Decision>,
}

impl Bench {
    fn new(toml: &str) -> Self {
        Self::with_habits(toml, &[])
    }

    fn with_habits(toml: &str, habits: &[(&str, Habit)]) -> Self {
        let habits = habits.iter().map(|(name, habit)| (name.to_string(), *habit)).collect();
        let mut bench = Self { habits, now: Moment::ZERO + secs(1000), ..Self::default() };
        bench.configure(toml);
        bench
    }

    /// One stdio server, `db`, with these settings.
    fn one(settings: &str) -> Self {
        Self::new(&format!("[servers.db]\ncommand = 'db'\n{settings}"))
    }

    fn configure(&mut self, toml: &str) {
        let config = config::parse(toml, Path::new("/config.toml")).unwrap();
        self.act(|policy, now| policy.configure(now, &config, config.fleet.caps(Some(64 << 30))));
    }

    fn act<T>(&mut self, act: impl FnOnce(&mut Policy, Moment) -> T) -> T {
        let result = act(&mut self.policy, self.now);
        while let Some(action) = self.policy.next_action() {
            match action {
                Action::Order(life, key, order) => self.obey(life, key.to_string(), order),
                Action::Decide(ticket, decision) => drop(self.decisions.insert(ticket, decision)),
                Action::Record(event) => self.events.push(event),
                Action::HoldsChanged | Action::Forget(..) => {}
            }
        }
        result
    }

    fn obey(&mut self, life: Life, name: String, order: Order) {
        let report = match (order, self.habits.get(&name)) {
            (Order::Resolve, Some(Habit::Missing)) => Some(Report::StartFailed(Trouble::unreachable("not found"))),
            (Order::Resolve, _) => Some(Report::Resolved),
            (Order::Start, Some(Habit::DiesAtStart)) => Some(Report::Died("exited with status 1".into())),
            (Order::Start | Order::Reconnect, Some(Habit::SlowToStart)) => None,
            (Order::Start | Order::Reconnect, _) => Some(linked()),
            (Order::Probe(_), Some(Habit::Deaf)) | (Order::Stop, Some(Habit::SlowToStop)) => None,
            (Order::Probe(probe), _) => Some(Report::Probed { probe, trouble: None }),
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
        let demand = Demand { purpose, agent, method, tool: Some(tool.into()), connected: true };
        match self.act(|policy, now| policy.admit(now, &key(name), demand)) {
            Admission::Admitted(ticket) => {
                self.decisions.insert(ticket, Decision::Admit);
                Ok(ticket)
            }
            Admission::Waiting(ticket) => self.refusal(ticket).cloned().map_or(Ok(ticket), Err),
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

    fn settle(&mut self, ticket: CallId, outcome: Completion) {
        self.act(|policy, now| policy.settle(now, ticket, outcome));
    }

    #[track_caller]
    fn complete(&mut self, name: &str, outcome: Completion) {
        let ticket = self.call(name);
        assert!(self.admitted(ticket));
        self.settle(ticket, outcome);
    }

    #[track_caller]
    fn succeed(&mut self, name: &str) {
        self.complete(name, Completion::Answered);
    }

    #[track_caller]
    fn fail(&mut self, name: &str) {
        self.complete(name, Completion::Failed(trouble(TroubleKind::Broken)));
    }

    fn report(&mut self, name: &str, report: Report) {
        let life = self.lives[name];
        self.act(|policy, now| policy.report(now, life, report));
    }

    fn crash(&mut self, name: &str) {
        self.report(name, Report::Died("was killed".into()));
    }

    fn weigh(&mut self, name: &str, mebibytes: u64) {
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

    fn admitted(&self, ticket: CallId) -> bool {
        self.decisions.get(&ticket) == Some(&Decision::Admit)
    }

    fn refusal(&self, ticket: CallId) -> Option<&Refusal> {
        match self.decisions.get(&ticket)? {
            Decision::Refuse(refusal) => Some(refusal),
            _ => None,
        }
    }

    fn reason(&self, ticket: CallId) -> Option<Reason> {
        self.refusal(ticket).map(|refusal| refusal.reason)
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

    /// As "server reason".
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
