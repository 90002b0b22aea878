//! Measures how long the policy takes to admit and settle one call, and how that grows with instances, agents and
//! queues.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::unreachable)]

use std::hint::black_box;
use std::path::Path;
use std::time::{Duration, Instant};

use mcpwarden::config;
use mcpwarden::model::{InstanceKey, Moment};
use mcpwarden::policy::{Action, Admission, AdmissionRequest, CallKind, Completion, Order, Policy, Purpose, Report};

const CALLS_IN_A_ROUND: u32 = 200_000;
const ROUNDS: usize = 9;
/// Every agent has both limits, and never reaches them.
const LIMITS: &str = "[agents.'*']\nmax_in_flight = 100\nrate = '1000000/s'\n";

fn servers(prefix: &str, count: usize, settings: &str) -> (String, Vec<InstanceKey>) {
    let names = || (0..count).map(|number| format!("{prefix}-{number}"));
    let tables = names().map(|name| format!("[servers.{name}]\ncommand = 'x'\n{settings}\n")).collect();
    (tables, names().map(InstanceKey::shared).collect())
}

fn requests(agents: usize) -> Vec<AdmissionRequest> {
    let request = |number| AdmissionRequest {
        purpose: Purpose::Call(CallKind::Fresh),
        agent: format!("agent-{number}").into(),
        method: "tools/call".into(),
        tool: Some("echo".into()),
        connected: false,
    };
    (0..agents).map(request).collect()
}

fn running_fleet(toml: &str, max_servers: usize) -> Policy {
    let config = config::parse(toml, Path::new("/config.toml")).expect("the config is valid");
    let mut policy = Policy::new(0);
    policy.configure(Moment::ZERO, &config, config::Caps { servers: max_servers, memory: None });
    obey(&mut policy);
    policy
}

fn obey(policy: &mut Policy) {
    while let Some(action) = policy.next_action() {
        let Action::Order(life, _, order) = action else { continue };
        let linked = Report::Linked { transport: "stdio".into(), protocol: "any".into() };
        policy.report(Moment::ZERO, life, if order == Order::Resolve { Report::Resolved } else { linked });
    }
}

fn median(mut round: impl FnMut() -> Duration) -> Duration {
    let mut rounds = [(); ROUNDS].map(|()| round());
    rounds.sort();
    rounds[ROUNDS / 2]
}

fn cost_of_a_call(policy: &mut Policy, keys: &[InstanceKey], agents: usize) -> Duration {
    let requests = requests(agents);
    let (mut random, mut now) = (fastrand::Rng::with_seed(1), Moment::ZERO);
    median(|| {
        let began = Instant::now();
        for _ in 0..CALLS_IN_A_ROUND {
            now = now + Duration::from_micros(2);
            let request = requests[random.usize(..agents)].clone();
            let admission = policy.admit(now, &keys[random.usize(..keys.len())], request);
            let Admission::Admitted(call_id) = admission else { panic!("not admitted: {admission:?}") };
            black_box(policy.settle(now, call_id, Completion::Answered));
        }
        began.elapsed() / CALLS_IN_A_ROUND
    })
}

fn cost_among(size: usize) -> Duration {
    let (tables, keys) = servers("server", size, "");
    cost_of_a_call(&mut running_fleet(&(tables + LIMITS), size), &keys, size)
}

/// Fills a fleet with two busy servers, and then makes one call to each of `queued` others, or makes them all to one.
/// Gives the policy, the running servers, and what it cost to queue one call.
fn full_fleet(queued: usize, is_spread: bool) -> (Policy, Vec<InstanceKey>, Duration) {
    let (running_tables, running) = servers("running", 2, "");
    let (lazy_tables, lazy) = servers("lazy", 1000, "start = 'lazy'");
    let mut policy = running_fleet(&(running_tables + &lazy_tables), 2);
    let requests = requests(10);
    for key in &running {
        black_box(policy.admit(Moment::ZERO, key, requests[0].clone()));
    }
    let began = Instant::now();
    for (number, request) in requests.iter().cycle().take(queued).enumerate() {
        let admission = policy.admit(Moment::ZERO, &lazy[if is_spread { number } else { 0 }], request.clone());
        assert!(matches!(admission, Admission::Waiting(_)));
        obey(&mut policy);
    }
    (policy, running, began.elapsed() / queued.max(1) as u32)
}

fn cost_beside_queue(queued: usize) -> Duration {
    let (mut policy, running, _) = full_fleet(queued, true);
    assert_eq!(policy.fleet().queue.len(), queued);
    cost_of_a_call(&mut policy, &running, 1)
}

fn compare(what: &str, few: Duration, many: Duration) {
    println!("{what}: {few:?} and {many:?} ({:.2}x)", many.div_duration_f64(few));
}

fn main() {
    compare("a call, among 10 and 1,000 instances and as many agents", cost_among(10), cost_among(1000));
    compare("a call, beside 0 and 400 servers queued for room", cost_beside_queue(0), cost_beside_queue(400));
    for (target, is_spread) in [("a server each", true), ("one server", false)] {
        let [few, many] = [50, 1000].map(|queued| median(|| full_fleet(queued, is_spread).2));
        compare(&format!("queueing one of 50 and of 1,000 calls to {target}"), few, many);
    }
}
