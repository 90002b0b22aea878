//! Measures how long the policy takes to admit and settle one call, with 10 and with 1,000 instances.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::unreachable)]

use std::hint::black_box;
use std::path::Path;
use std::time::{Duration, Instant};

use mcpwarden::config;
use mcpwarden::model::{InstanceKey, Moment};
use mcpwarden::policy::{Action, Admission, AdmissionRequest, CallKind, Completion, Order, Policy, Purpose, Report};

const CALLS_IN_A_ROUND: u32 = 200_000;
const ROUNDS: usize = 9;

fn running_fleet(size: usize) -> (Policy, Vec<InstanceKey>) {
    let servers: String = (0..size).map(|number| format!("[servers.server-{number}]\ncommand = 'x'\n")).collect();
    let config = config::parse(&servers, Path::new("/config.toml")).expect("the config is valid");
    let mut policy = Policy::new(0);
    policy.configure(Moment::ZERO, &config, config::Caps { servers: size, memory: None });
    while let Some(action) = policy.next_action() {
        let Action::Order(life, _, order) = action else { continue };
        let linked = Report::Linked { transport: "stdio".into(), protocol: "any".into() };
        policy.report(Moment::ZERO, life, if order == Order::Resolve { Report::Resolved } else { linked });
    }
    (policy, config.servers.keys().map(|name| InstanceKey::shared(&**name)).collect())
}

fn median_cost(size: usize) -> Duration {
    let (mut policy, keys) = running_fleet(size);
    let (agent, method, tool) = ("agent".into(), "tools/call".into(), Some("echo".into()));
    let request = AdmissionRequest { purpose: Purpose::Call(CallKind::Fresh), agent, method, tool, connected: false };
    let (mut random, mut now) = (fastrand::Rng::with_seed(1), Moment::ZERO);
    let mut rounds = [(); ROUNDS].map(|()| {
        let began = Instant::now();
        for _ in 0..CALLS_IN_A_ROUND {
            now = now + Duration::from_micros(10);
            let admission = policy.admit(now, &keys[random.usize(..size)], request.clone());
            let Admission::Admitted(call_id) = admission else { panic!("not admitted: {admission:?}") };
            black_box(policy.settle(now, call_id, Completion::Answered));
        }
        began.elapsed() / CALLS_IN_A_ROUND
    });
    rounds.sort();
    rounds[ROUNDS / 2]
}

fn main() {
    let (few, many) = (median_cost(10), median_cost(1000));
    println!("admit and settle: {few:?} with 10 instances, {many:?} with 1,000 ({:.2}x)", many.div_duration_f64(few));
}
