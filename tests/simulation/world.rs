//! Made-up servers that obey the policy's orders, after a delay and subject to their faults.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use mcpwarden::config::{Caps, Config, Server};
use mcpwarden::model::{AgentName, CallEnd, InstanceKey, Moment, ServerName, Text};
use mcpwarden::policy::*;

use crate::agents::{self, AgentAuditor};
use crate::auditor::{Auditor, Stage};
use crate::changes::SecondLives;
use crate::fleet::{self, NORMAL_SIZE, millis};
use crate::symptoms::SymptomAuditor;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Misbehaviour {
    Missing,
    DiesAtStart,
    DiesWhenReady,
    Hangs,
    CallsHang,
    CallsFail(InstanceErrorKind),
    Refuses(InstanceErrorKind),
    Leaks,
}

#[derive(Debug)]
enum Input {
    Report(Life, InstanceKey, Report),
    Settle(CallId, Completion),
    Measure,
}

pub struct World {
    pub rng: Rng,
    pub now: Moment,
    pub policy: Policy,
    pub config: Config,
    pub caps: Caps,
    pub auditor: Auditor,
    pub agents: AgentAuditor,
    pub symptoms: SymptomAuditor,
    pub faults: BTreeMap<ServerName, Misbehaviour>,
    /// These lives have been started and not stopped. The flag says whether each is over a network.
    pub lives: BTreeMap<InstanceKey, (Life, bool)>,
    pub second_lives: SecondLives,
    /// This counts the calls that a healthy server has answered.
    pub successes: u64,
    pub trace: bool,
    future: BTreeMap<(Moment, u64), Input>,
    scheduled: u64,
}

fn error(kind: InstanceErrorKind) -> InstanceError {
    InstanceError { kind, delivered: kind != InstanceErrorKind::Unreachable, detail: "trouble".into() }
}

impl World {
    pub fn new(seed: u64, trace: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let caps = fleet::caps(&mut rng);
        let config = fleet::config(&mut rng, caps);
        let now = Moment::ZERO + Duration::from_secs(1000);
        let policy = Policy::new(seed);
        let (auditor, symptoms, faults, lives, future) = Default::default();
        let mut world = Self {
            rng,
            now,
            policy,
            config,
            caps,
            auditor,
            agents: AgentAuditor::default(),
            symptoms,
            faults,
            lives,
            second_lives: SecondLives::new(),
            successes: 0,
            trace,
            future,
            scheduled: 0,
        };
        world.symptoms.monitor.configure(now, &world.config);
        world.policy.configure(now, &world.config, caps);
        world.obey();
        world
    }

    pub fn note(&self, what: &dyn std::fmt::Debug) {
        if self.trace {
            println!("{:>10.3} {what:?}", (self.now - Moment::ZERO).as_secs_f64());
        }
    }

    pub fn settings(&self, server: &ServerName) -> Arc<Server> {
        self.config.servers.get(server.as_str()).cloned().unwrap_or_default()
    }

    fn schedule(&mut self, delay: std::ops::Range<u64>, input: Input) {
        self.scheduled += 1;
        self.future.insert((self.now + millis(&mut self.rng, delay), self.scheduled), input);
    }

    pub fn report(&mut self, delay: std::ops::Range<u64>, life: Life, key: &InstanceKey, report: Report) {
        self.schedule(delay, Input::Report(life, key.clone(), report));
    }

    pub fn kill(&mut self, life: Life, key: &InstanceKey, after: u64) {
        self.report(after..after + 1, life, key, Report::Dying);
        self.report(after + 1..after + 250, life, key, Report::Died("it died".into()));
    }

    pub fn measure_soon(&mut self) {
        self.schedule(0..1000, Input::Measure);
    }

    pub fn pass(&mut self, span: Duration) {
        let end = self.now + span;
        while self.step(end) {}
        self.now = end;
    }

    /// Does the next thing that is due by `end`, if there is one.
    pub fn step(&mut self, end: Moment) -> bool {
        let input = self.future.keys().next().map(|key| key.0);
        let deadline = self.policy.next_deadline();
        let Some(at) = input.into_iter().chain(deadline).min().filter(|&at| at <= end) else { return false };
        self.now = self.now.max(at);
        if input == Some(at) {
            let (_, input) = self.future.pop_first().unwrap();
            self.run_scheduled(input);
        } else {
            self.policy.tick(self.now, |_| None);
            assert!(self.policy.next_deadline().is_none_or(|next| next > self.now), "a deadline did not move on");
        }
        self.obey();
        true
    }

    fn run_scheduled(&mut self, input: Input) {
        self.note(&input);
        match input {
            Input::Report(life, key, report) => self.deliver(life, &key, report),
            Input::Settle(call_id, outcome) => self.settle(call_id, outcome),
            Input::Measure => self.measure(),
        }
    }

    fn deliver(&mut self, life: Life, key: &InstanceKey, report: Report) {
        if report == Report::Gone {
            self.auditor.gone(key);
        } else if matches!(report, Report::Linked { .. })
            && (self.policy.is_current(life) || self.policy.is_second(life))
        {
            self.auditor.trees.entry(key.clone()).and_modify(|tree| tree.starting_since = None);
            self.measure_soon();
        }
        let is_stale = self.lives.contains_key(key) && self.lives.values().all(|(running, _)| *running != life);
        self.policy.report(self.now, life, report);
        assert!(!is_stale || self.policy.next_action().is_none(), "a report from an earlier life of {key} was obeyed");
    }

    fn measure(&mut self) {
        let mut sizes = Vec::new();
        for (key, (life, _)) in &self.lives {
            let Some(tree) = self.auditor.trees.get_mut(key) else { continue };
            let leaks = self.faults.get(&key.server) == Some(&Misbehaviour::Leaks);
            tree.measured = if leaks { tree.measured + 2 * NORMAL_SIZE } else { NORMAL_SIZE };
            sizes.push((*life, tree.measured));
        }
        self.policy.measured(self.now, sizes);
    }

    /// A call that the policy has ended already is reported all the same, as a slow caller would report it.
    pub fn settle(&mut self, call_id: CallId, outcome: Completion) {
        let was_open = self.auditor.open.contains_key(&call_id);
        self.successes += u64::from(was_open && outcome == Completion::Answered);
        let answer = match outcome {
            Completion::Answered => Some(CallEnd::OK),
            Completion::AnsweredWithError => Some(CallEnd::server_error(None, None)),
            _ => None,
        };
        let settlement = self.policy.settle(self.now, call_id, outcome);
        assert!(was_open || settlement == Settlement::Done, "{call_id:?} was answered twice");
        if was_open && settlement != Settlement::Deferred {
            let key = self.auditor.ended(call_id).key;
            let end = match settlement {
                Settlement::Refused(refusal) => CallEnd::incomplete(&refusal, true),
                _ => answer.unwrap_or(CallEnd::cancelled(true)),
            };
            self.symptoms.called(self.now, &self.policy, &key, end);
        }
    }

    pub fn request(purpose: Purpose, tool: &str) -> AdmissionRequest {
        AdmissionRequest {
            purpose,
            agent: AgentName::default(),
            method: Text::default(),
            tool: Some(tool.into()),
            connected: true,
        }
    }

    pub fn call(&mut self, key: &InstanceKey, purpose: Purpose, tool: &str) {
        let agent = fleet::pick(&mut self.rng, &agents::NAMES);
        self.call_as(agent, key, purpose, tool);
    }

    pub fn call_as(&mut self, agent: &str, key: &InstanceKey, purpose: Purpose, tool: &str) {
        if purpose != Purpose::Call(CallKind::Canary) {
            self.auditor.may_start(Some(key));
        }
        let request = AdmissionRequest { agent: agent.into(), ..Self::request(purpose, tool) };
        let admission = self.policy.admit(self.now, key, request);
        self.note(&(agent, key, purpose, &admission));
        self.audit_arrival(agent.into(), purpose, &admission);
        match admission {
            Admission::Admitted(call_id) | Admission::Waiting(call_id) => {
                self.auditor.opened(call_id, key, Stage::Waiting(purpose));
                if matches!(admission, Admission::Admitted(_)) {
                    self.serve(call_id);
                }
            }
            Admission::Refused(refusal) => assert!(!refusal.delivered && !refusal.sentence.is_empty()),
        }
        self.obey();
    }

    fn serve(&mut self, call_id: CallId) {
        let entry = self.auditor.open.get(&call_id).expect("a call was admitted after it had ended");
        let (key, Stage::Waiting(purpose)) = (entry.key.clone(), entry.stage) else { panic!("admitted twice") };
        if !matches!(purpose, Purpose::Call(_)) {
            self.auditor.ended(call_id);
            return;
        }
        assert!(self.lives.contains_key(&key), "a call was admitted to {key}, which is not running");
        self.auditor.admitted(self.now, call_id, purpose, &self.settings(&key.server));
        self.audit_admission(call_id, &key);
        let outcome = match self.faults.get(&key.server) {
            Some(Misbehaviour::Hangs | Misbehaviour::CallsHang) => return,
            Some(&(Misbehaviour::CallsFail(kind) | Misbehaviour::Refuses(kind))) => Completion::Failed(error(kind)),
            Some(_) if self.rng.u8(..4) == 0 => Completion::AnsweredWithError,
            _ => Completion::Answered,
        };
        self.schedule(0..900, Input::Settle(call_id, outcome));
    }

    /// Carries out every action that the policy asks for.
    pub fn obey(&mut self) {
        while let Some(action) = self.policy.next_action() {
            self.note(&action);
            match action {
                Action::Order(life, key, order) => self.carry_out(life, &key, order),
                Action::Decide(call_id, Decision::Admit) => self.serve(call_id),
                Action::Decide(call_id, decision) => {
                    let entry = self.auditor.ended(call_id);
                    let was_running = entry.stage == Stage::Running;
                    if let Decision::Refuse(refusal) = decision {
                        assert_eq!(refusal.delivered, was_running, "{refusal:?}");
                        self.audit_refusal(call_id, &refusal);
                        let end = CallEnd::incomplete(&refusal, was_running);
                        self.symptoms.called(self.now, &self.policy, &entry.key, end);
                    }
                }
                Action::Record(event) if event.server.is_none() => {}
                Action::Record(event) => {
                    let pinned = self.settings(event.server.as_ref().unwrap()).pinned;
                    self.auditor.logged(self.now, &event, pinned);
                    self.symptoms.logged(self.now, &event, &self.config);
                }
                Action::Forget(_, key) => self.auditor.forgotten(&key),
                Action::Switch(life, key) => self.switch(life, &key),
                Action::HoldsChanged | Action::Diagnose(..) => {}
            }
        }
    }

    fn carry_out(&mut self, life: Life, key: &InstanceKey, order: Order) {
        let settings = self.policy.settings_of_life(life).unwrap_or_else(|| self.settings(&key.server));
        let fault = self.faults.get(&key.server).copied().or_else(|| self.breakage(life));
        let key = &self.key_of_life(life, key, order);
        let owned = settings.launch.command.is_some();
        self.auditor.ordered(self.now, key, order, owned, self.caps);
        let refusal = match fault {
            Some(Misbehaviour::Refuses(kind)) => Some(error(kind)),
            _ => None,
        };
        match (order, fault) {
            (Order::Resolve | Order::ResolveSecond, Some(Misbehaviour::Missing)) => {
                self.report(0..5, life, key, Report::StartFailed(error(InstanceErrorKind::Unreachable)));
            }
            (Order::Resolve | Order::ResolveSecond, _) => self.report(0..5, life, key, Report::Resolved),
            (Order::Start | Order::Reconnect, _) => {
                if order == Order::Start {
                    self.lives.insert(key.clone(), (life, settings.launch.url.is_some()));
                }
                self.link(life, key, fault, refusal);
            }
            (Order::Probe(_), Some(Misbehaviour::Hangs)) | (Order::ReplaceIdleConnections, _) => {}
            (Order::Probe(probe), _) => self.report(0..200, life, key, Report::Probed { probe, error: refusal }),
            (Order::Stop, _) => {
                self.lives.remove(key);
                self.auditor.open.retain(|_, entry| entry.key != *key || !matches!(entry.stage, Stage::Leased { .. }));
                self.report(0..1500, life, key, Report::Gone);
            }
        }
    }

    fn link(&mut self, life: Life, key: &InstanceKey, fault: Option<Misbehaviour>, refusal: Option<InstanceError>) {
        let linked = Report::Linked { transport: "any".into(), protocol: "any".into() };
        match fault {
            Some(Misbehaviour::Hangs) => {}
            Some(Misbehaviour::DiesAtStart) => self.kill(life, key, 10),
            _ => self.report(1..600, life, key, refusal.map_or(linked, Report::StartFailed)),
        }
        if fault == Some(Misbehaviour::DiesWhenReady) {
            self.kill(life, key, 700);
        }
    }

    /// Passes the state through JSON and drops all that was under way, as an upgrade does.
    pub fn hand_over(&mut self) {
        self.future.retain(|_, input| matches!(input, Input::Report(_, _, Report::Died(_))));
        self.auditor.open.clear();
        self.symptoms.hand_over(self.now, &self.policy, &self.config);
        let saved = serde_json::from_str(&serde_json::to_string(&self.policy.save()).unwrap()).unwrap();
        let is_kept = |&(life, networked): &(Life, bool)| !networked && self.policy.is_current(life);
        let kept: Vec<_> = self.lives.values().filter(|life| is_kept(life)).map(|(life, _)| life.instance).collect();
        let kept = |id| kept.contains(&id);
        self.policy = Policy::restore(saved, self.now, &self.config, self.caps, kept);
        self.policy.resume(self.now);
        self.measure_soon();
    }
}
