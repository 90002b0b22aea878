//! Generates a fleet's history through the real recorder and store, and measures its size and its searches.
//!
//! With no options it generates a month of 100 servers and ten million calls, and then one day at ten times that rate.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::unreachable)]

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use clap::Parser;
use mcpwarden::config;
use mcpwarden::history::Recorder;
use mcpwarden::model::{AgentName, CallEnd, CallRecord, InstanceKey, Moment, Reason, Refusal, Text, ToolName};
use mcpwarden::snapshot::*;
use mcpwarden::store::{Reader, Store};

const DAY: Duration = Duration::from_secs(86_400);
/// Half of the servers are probed in each step.
const STEP: Duration = Duration::from_secs(15);
const STEPS_A_WRITE: u64 = 8;
/// Every half hour a server's breaker opens for two minutes.
const STEPS_BETWEEN_INCIDENTS: u64 = 120;
const STEPS_OF_AN_INCIDENT: u64 = 8;
const ERROR_SHARE: f64 = 0.03;
const AGENTS: usize = 20;
const TOOLS: usize = 200;
const SEEKS: u32 = 21;

#[derive(Clone, Copy, Parser)]
struct Size {
    #[arg(long, default_value_t = 30.0)]
    days: f64,
    #[arg(long, default_value_t = 100)]
    servers: usize,
    #[arg(long, default_value_t = 10_000_000)]
    calls: u64,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

struct Fleet {
    recorder: Recorder,
    store: Store,
    snapshot: Snapshot,
    random: fastrand::Rng,
    agents: Vec<AgentName>,
    tools: Vec<ToolName>,
    method: Text,
    last_id: u64,
    last_event: u64,
}

impl Fleet {
    fn new(path: &Path, size: Size, began: DateTime<Utc>) -> Self {
        let names: Vec<_> = (0..size.servers).map(|number| format!("server-{number:04}")).collect();
        let config: String = names.iter().map(|name| format!("[servers.{name}]\ncommand = 'x'\n")).collect();
        let now = Moment::ZERO + 100 * DAY;
        let row = |(pid, name): (u32, &String)| {
            let (key, transport, protocol) = (InstanceKey::shared(name.as_str()), "stdio".into(), "2025-11-25".into());
            let line = |seq| LogLine {
                seq,
                at: began,
                text: format!("{name} is listening, and has loaded {seq} tools").into(),
            };
            Arc::new(Row {
                key,
                state: State::Ready,
                transport: Some(transport),
                protocol: Some(protocol),
                pid: Some(pid),
                started: Some(now),
                log_tail: (1..=3).map(line).collect(),
                ..Row::default()
            })
        };
        let (store, loaded) = Store::open(path);
        let mut recorder = Recorder::new(now, began, loaded.earlier, false);
        recorder.configure(&config::parse(&config, Path::new("/config.toml")).unwrap());
        Self {
            recorder,
            store,
            snapshot: Snapshot {
                now,
                wall: began,
                servers: (4000..).zip(&names).map(row).collect(),
                ..Snapshot::default()
            },
            random: fastrand::Rng::with_seed(1),
            agents: (0..AGENTS).map(|number| format!("agent-{number}").into()).collect(),
            tools: (0..TOOLS).map(|number| format!("look_up_item_{number}").into()).collect(),
            method: "tools/call".into(),
            last_id: began.timestamp_micros() as u64,
            last_event: 0,
        }
    }

    fn noise(&mut self, micros: u64) -> Duration {
        Duration::from_nanos(self.random.u64(micros * 500..micros * 1500))
    }

    /// Every figure that moves in a real quiet server moves here, with as many random digits.
    fn probe(&mut self, index: usize) {
        let (rtt, answered) = (self.noise(400), self.snapshot.now - self.noise(5_000_000));
        let row = Arc::make_mut(&mut self.snapshot.servers[index]);
        row.keepalive.trend.push(Some(rtt));
        row.keepalive.trend.drain(..row.keepalive.trend.len().saturating_sub(16));
        (row.keepalive.last_ok, row.keepalive.last_rtt) = (Some(answered), Some(rtt));
        row.next = vec![(answered + 2 * STEP + Duration::from_nanos(self.random.u64(..1_000_000_000)), Step::Probe)];
        row.memory_bytes = Some((60 << 20) + 1024 * self.random.u64(..4096));
        row.cpu_percent = Some(self.random.u32(..2));
    }

    fn call(&mut self, ended: Moment) {
        let (index, took) = (self.random.usize(..self.snapshot.servers.len()), self.noise(80_000));
        let row = Arc::make_mut(&mut self.snapshot.servers[index]);
        let end = if row.breaker.state == BreakerState::Open {
            let sentence = format!("The MCP server {} is failing. Try again in {}s.", row.key, self.random.u8(..60));
            CallEnd::incomplete(&Refusal::new(Reason::CircuitOpen, row.key.server.clone(), sentence), false)
        } else if self.random.f64() < ERROR_SHARE {
            CallEnd::server_error(None, None)
        } else {
            CallEnd::OK
        };
        (row.last_used, row.traffic.calls, row.traffic.p95) = (Some(ended), self.random.u64(1..9), Some(took));
        self.last_id += 1;
        self.recorder.called(&CallRecord {
            id: self.last_id,
            ended,
            instance: Some(row.key.clone()),
            agent: self.agents[self.random.usize(..AGENTS)].clone(),
            method: self.method.clone(),
            tool: Some(self.tools[(index * 7 + self.random.usize(..10)) % TOOLS].clone()),
            traceparent: None,
            waited: Duration::from_micros(self.random.u64(..20)),
            took,
            has_paused: false,
            end,
        });
    }

    fn set_breaker(&mut self, index: usize, state: BreakerState, kind: EventKind) {
        let (cause, now) = ("3 failures in a row, the last: query timed out after 50s", self.snapshot.now);
        let row = Arc::make_mut(&mut self.snapshot.servers[index]);
        row.breaker = BreakerView { state, since: now, cause: Some(cause.into()), ..BreakerView::default() };
        self.last_event += 1;
        self.store.record(Arc::new(Event {
            seq: self.last_event,
            at: self.snapshot.wall,
            ..Event::about(&row.key, kind, cause)
        }));
    }

    fn step(&mut self, step: u64, calls: u32, has_incidents: bool) {
        let began = self.snapshot.now;
        (0..calls).for_each(|number| self.call(began + STEP * number / calls));
        self.snapshot.now = began + STEP;
        self.snapshot.wall += STEP;
        let servers = self.snapshot.servers.len();
        (step as usize % 2..servers).step_by(2).for_each(|index| self.probe(index));
        let troubled = (step / STEPS_BETWEEN_INCIDENTS) as usize % servers;
        match step % STEPS_BETWEEN_INCIDENTS {
            0 if has_incidents => self.set_breaker(troubled, BreakerState::Open, EventKind::BreakerOpened),
            STEPS_OF_AN_INCIDENT if has_incidents => {
                self.set_breaker(troubled, BreakerState::Closed, EventKind::BreakerClosed)
            }
            _ => {}
        }
        self.store.add_records(self.recorder.observe(&self.snapshot, &|row, after, _| {
            row.log_tail.iter().filter(|line| line.seq > after).cloned().collect()
        }));
    }
}

/// Gives how much the file has grown.
async fn generate(path: &Path, size: Size, until: DateTime<Utc>) -> f64 {
    let steps = (size.days * DAY.as_secs_f64() / STEP.as_secs_f64()) as u64;
    let mut fleet = Fleet::new(path, size, until - STEP * steps as u32);
    let empty = path.metadata().unwrap().len();
    for step in 0..steps {
        let calls = size.calls * (step + 1) / steps - size.calls * step / steps;
        fleet.step(step, calls as u32, size.calls > 0);
        if step % STEPS_A_WRITE == 0 {
            fleet.store.flush().await.unwrap();
        }
    }
    fleet.store.add_records(fleet.recorder.checkpoint());
    fleet.store.flush().await.unwrap();
    (path.metadata().unwrap().len() - empty) as f64
}

/// Opens the database afresh, as each question to a supervisor does.
fn ask(path: &Path, query: HistoryQuery) -> (HistoryReply, Duration) {
    let began = Instant::now();
    (Reader::open(path, None).unwrap().history(query).unwrap(), began.elapsed())
}

fn measure_seeks(path: &Path, span: Duration, until: DateTime<Utc>) {
    let seeks: [(_, fn(_) -> _); 3] =
        [("a seek", Seek::At), ("a step", Seek::ChangeBefore), ("the previous incident", Seek::IncidentBefore)];
    for (name, seek) in seeks {
        let time = |number: u32| {
            let at = until - span.mul_f64(0.9 * f64::from(number) / f64::from(SEEKS)) - STEP * number;
            let (reply, took) = ask(path, HistoryQuery::Frame(seek(at)));
            assert!(matches!(reply, HistoryReply::Frame(Some(_))), "{name} found nothing at {at}");
            took
        };
        let mut times: Vec<_> = (0..SEEKS).map(time).collect();
        times.sort();
        println!(
            "  {name}: median {:.1?}, longest {:.1?} (goal 100ms)",
            times[times.len() / 2],
            times[times.len() - 1]
        );
    }
}

fn measure_searches(path: &Path, size: Size, span: Duration, until: DateTime<Utc>) {
    let (HistoryReply::Uptime(servers), took) = ask(path, HistoryQuery::Uptime { since: until - span, until }) else {
        panic!()
    };
    assert_eq!(servers.iter().map(|server| server.calls).sum::<u64>(), size.calls, "calls were lost");
    println!("  uptime of the whole period: {took:.1?} (goal 1s)");

    let filter = CallFilter { failed: true, agent: Some("agent-7".into()), ..CallFilter::default() };
    let (mut query, mut found, mut took) =
        (CallQuery { filter, after: Some(0), before: None, limit: 1000 }, 0, Duration::ZERO);
    loop {
        let (HistoryReply::Calls(page), time) = ask(path, HistoryQuery::Calls(query.clone())) else { panic!() };
        (query.after, found, took) = (Some(page.last_seq), found + page.calls.len(), took + time);
        if page.calls.len() < query.limit {
            break;
        }
    }
    println!("  all {found} failures of one agent: {took:.1?} (goal 1s)");

    let incidents = HistoryQuery::Incidents { period: Period::default(), server: None, limit: usize::MAX };
    let (HistoryReply::Incidents(incidents), took) = ask(path, incidents) else { panic!() };
    println!("  all {} incidents: {took:.1?}", incidents.len());
    for (name, span) in [("an hour", DAY / 24), ("a day", DAY), ("a week", 7 * DAY)] {
        let (_, took) = ask(path, HistoryQuery::Chart { server: None, until, span, steps: 120 });
        println!("  the fleet's chart of {name}: {took:.1?}");
    }
}

async fn measure(size: Size) {
    println!("{} days, {} servers, {} calls:", size.days, size.servers, size.calls);
    let (folder, until) = (tempfile::tempdir().unwrap(), Utc::now());
    let quiet = Size { days: size.days.min(1.0), calls: 0, ..size };
    let a_quiet_day = generate(&folder.path().join("quiet.db"), quiet, until).await / quiet.days;
    println!("  a day with no calls: {:.1} MB (goal 10 for 100 servers)", a_quiet_day / 1e6);

    let path = folder.path().join("busy.db");
    let bytes = generate(&path, size, until).await;
    let a_call = (bytes - a_quiet_day * size.days) / size.calls as f64;
    println!("  the file: {:.1} MB, which is {a_call:.1} bytes a call more than with none (goal 64)", bytes / 1e6);
    let span = DAY.mul_f64(size.days);
    measure_seeks(&path, span, until);
    measure_searches(&path, size, span, until);
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let size = Size::parse();
    measure(size).await;
    if std::env::args().skip(1).all(|argument| argument == "--bench") {
        measure(Size { days: 1.0, calls: size.calls / 3, ..size }).await;
    }
}
