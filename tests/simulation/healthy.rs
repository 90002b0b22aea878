//! An hour of a healthy server's traffic, with the default settings, in which any symptom is a false alarm.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::path::Path;
use std::time::Duration;

use fastrand::Rng;
use mcpwarden::config;
use mcpwarden::health::{CallError, CallResult, FinishedCall, Measurement, Monitor, Observation};
use mcpwarden::model::{AgentName, InstanceKey, Moment, ToolName};
use mcpwarden::policy::Activity;
use mcpwarden::snapshot::{Event, EventKind, Fleet, Row, State};

use crate::fleet::pick;

const HOUR: f64 = 3600.0;
/// The tree is sampled and judged this often, in seconds.
const STEP: f64 = 3.0;
const ERROR_SHARE: f64 = 0.05;
const MIB: f64 = (1 << 20) as f64;

#[derive(Clone, Copy, PartialEq)]
pub enum Errors {
    /// Neither the server nor any tool has five errors among ten consecutive calls.
    Scattered,
    /// Each call fails by chance alone.
    Independent,
}

/// The outcomes of the last nine calls, with a bit set for each error.
#[derive(Default)]
struct Recent(u16);

impl Recent {
    fn allows_error(&self) -> bool {
        self.0.count_ones() < 4
    }

    fn add(&mut self, failed: bool) {
        self.0 = (self.0 << 1 | u16::from(failed)) & 0x1ff;
    }
}

struct Tool {
    name: ToolName,
    /// Its shortest time, in seconds.
    base: f64,
    /// Turns a random fraction into a multiple of `base`.
    spread: fn(f64) -> f64,
    recent: Recent,
}

fn between(rng: &mut Rng, low: f64, high: f64) -> f64 {
    low * (high / low).powf(rng.f64())
}

fn at(seconds: f64) -> Moment {
    Moment::ZERO + Duration::from_secs_f64(seconds)
}

fn tool(rng: &mut Rng, number: usize) -> Tool {
    let (base, spread): (_, fn(f64) -> f64) = match rng.u8(..4) {
        0 => (between(rng, 0.005, 0.2), |chance| 1.0 + chance / 2.0),
        1 => (between(rng, 2.0, 20.0), |chance| 1.0 + chance),
        2 => (between(rng, 0.05, 3.0), |chance| 1.0 + 9.0 * chance),
        _ => (between(rng, 0.05, 3.0), |chance| 10f64.powf(chance)),
    };
    Tool { name: format!("tool-{number}").into(), base, spread, recent: Recent::default() }
}

/// Gives the times at which calls begin: a steady random stream, and a burst every few minutes.
fn arrivals(rng: &mut Rng) -> Vec<f64> {
    let mut times = Vec::new();
    for (gap, sizes) in [(pick(rng, &[1.0, 3.0, 10.0, 30.0]), 1..2), (400.0, 10..60)] {
        let mut time = 0.0;
        while time < HOUR {
            time -= gap * (1.0 - rng.f64()).ln();
            times.extend((0..rng.usize(sizes.clone())).map(|_| time + rng.f64()));
        }
    }
    times.sort_by(f64::total_cmp);
    times
}

/// A server is slow, busy and growing while it warms up. After that its size holds a cache that steps up now and then,
/// and garbage that is collected.
struct Server {
    warm_up: f64,
    size: f64,
    stepped_at: f64,
    garbage: f64,
    runnable: f64,
    serving: f64,
}

impl Server {
    fn new(rng: &mut Rng) -> Self {
        let (warm_up, size) = (between(rng, 2.0, 50.0), between(rng, 30.0, 400.0));
        Self { warm_up, size, stepped_at: 0.0, garbage: 0.0, runnable: 0.0, serving: 0.0 }
    }

    /// The warm-up makes a call up to ten times as slow, but delays none beyond its own end.
    fn time_taken(&self, began: f64, when_warm: f64) -> f64 {
        let left = (self.warm_up - began).max(0.0);
        when_warm + left.min(9.0 * when_warm * left / self.warm_up)
    }

    fn measure(&mut self, rng: &mut Rng, time: f64, serving: f64) -> Measurement {
        self.serving += serving;
        self.runnable += if time < self.warm_up / 2.0 { STEP } else { serving.max(0.02 * STEP) };
        self.garbage = if self.garbage > 15.0 { 0.0 } else { self.garbage + 3.0 * serving / STEP };
        // Steps in quick succession, or one that hides a collection, would be growth by any measure.
        if rng.f64() < STEP / 1200.0 && time - self.stepped_at > 120.0 && self.garbage > 0.0 {
            self.stepped_at = time;
            self.size += between(rng, 5.0, 60.0);
        }
        let size = self.size * (time / self.warm_up).min(1.0) * (1.0 + rng.f64() / 200.0) + self.garbage;
        let activity = Activity { spawned: at(0.0), linked: at(0.0), serving: Duration::from_secs_f64(self.serving) };
        Measurement { memory_bytes: (size * MIB) as u64, runnable: Duration::from_secs_f64(self.runnable), activity }
    }
}

/// Gives the events of the symptoms that began.
pub fn false_alarms(seed: u64, errors: Errors) -> Vec<Event> {
    let rng = &mut Rng::with_seed(seed);
    let mut monitor = Monitor::default();
    monitor.configure(at(0.0), &config::parse("servers.it.command = 'x'", Path::new("/config.toml")).unwrap());
    let key = InstanceKey::shared("it");
    let row = Row { key: key.clone(), state: State::Ready, pid: Some(1), started: Some(at(0.0)), ..Row::default() };
    let mut tools: Vec<_> = (0..rng.usize(1..=4)).map(|number| tool(rng, number)).collect();
    let agents: Vec<AgentName> = (0..rng.usize(1..=4)).map(|number| format!("agent-{number}").into()).collect();
    let (mut server, mut recent) = (Server::new(rng), Recent::default());
    let mut arrivals = arrivals(rng).into_iter().peekable();
    let mut in_flight = BinaryHeap::new();
    let (mut busy_until, mut alarms) = (0.0, Vec::new());

    for time in (1..=(HOUR / STEP) as u32).map(|step| f64::from(step) * STEP) {
        let mut serving = f64::clamp(busy_until - (time - STEP), 0.0, STEP);
        while let Some(began) = arrivals.next_if(|began| *began <= time) {
            let index = rng.usize(..tools.len());
            let took = server.time_taken(began, tools[index].base * (tools[index].spread)(rng.f64()));
            serving += ((began + took).min(time) - began.max(busy_until)).max(0.0);
            busy_until = f64::max(busy_until, began + took);
            in_flight.push(Reverse((at(began + took), Duration::from_secs_f64(took), index)));
        }
        while let Some(&Reverse((ended, took, index))) = in_flight.peek().filter(|call| call.0.0 <= at(time)) {
            in_flight.pop();
            let tool = &mut tools[index];
            let may_fail = errors == Errors::Independent || recent.allows_error() && tool.recent.allows_error();
            let failed = rng.f64() < ERROR_SHARE && may_fail;
            [&mut recent, &mut tool.recent].into_iter().for_each(|recent| recent.add(failed));
            let result =
                if failed { CallResult::Error(CallError::Answered(None)) } else { CallResult::Ok { took: Some(took) } };
            let (tool, agent) = (Some(tool.name.clone()), agents[rng.usize(..agents.len())].clone());
            monitor.called(FinishedCall { at: ended, instance: key.clone(), tool, agent, result });
        }
        let measurement = server.measure(rng, time, serving);
        let (memory_bytes, max_memory_bytes) = (measurement.memory_bytes, Some(2 << 30));
        monitor.sampled(at(time), &key, measurement);
        let fleet = Fleet { memory_bytes, max_memory_bytes, ..Fleet::default() };
        alarms.extend(monitor.judge(at(time), &fleet, [Observation { row: &row, wait: None }]));
    }
    alarms.retain(|event| event.kind == EventKind::AtRisk);
    alarms
}
