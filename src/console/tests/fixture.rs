//! Builds a fleet with several problems, and a console for tests to drive.

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use ratatui::Terminal;
use ratatui::backend::TestBackend;

use crate::console::app::{Job, JobResult};
use crate::console::input::Key;
use crate::console::theme::Theme;
use crate::console::{App, HostId, On, draw};
use crate::model::Text;
use crate::model::{InstanceKey, Moment, StopCause};
use crate::snapshot::*;

const UPTIME: i64 = 273_600;

/// Returns the moment that is so many seconds from now.
pub fn at(seconds: i64) -> Moment {
    Moment::ZERO + Duration::from_secs((UPTIME + seconds).unsigned_abs())
}

pub fn wall(seconds: i64) -> DateTime<Utc> {
    DateTime::from_timestamp(1_790_000_000 + seconds, 0).unwrap()
}

fn millis(milliseconds: u64) -> Option<Duration> {
    Some(Duration::from_millis(milliseconds))
}

pub fn key(name: &str) -> InstanceKey {
    let (server, scope) = name.split_once('@').map_or((name, None), |(server, scope)| (server, Some(scope.into())));
    InstanceKey { server: server.into(), scope }
}

pub fn log(seq: u64, text: &str) -> LogLine {
    LogLine { seq, at: wall(seq as i64 - 60), text: text.into() }
}

pub fn event(seq: u64, name: &str, kind: EventKind, message: &str) -> Event {
    Event { seq, at: wall(seq as i64 - 1100), ..Event::about(&key(name), kind, message) }
}

pub fn ready(name: &str, mebibytes: u64, calls: u64) -> Row {
    let trend = [2, 3, 2, 9, 4, 2].map(millis).into();
    Row {
        key: key(name),
        state: State::Ready,
        transport: Some("stdio".into()),
        owned: true,
        pid: Some(48_000 + mebibytes as u32),
        started: Some(at(-7860)),
        memory_bytes: Some(mebibytes << 20),
        cpu_percent: Some((mebibytes % 13) as u32),
        keepalive: KeepaliveView { last_ok: Some(at(-9)), last_rtt: millis(2), max_misses: 3, trend, ..<_>::default() },
        next: vec![(at(21), Step::Probe)],
        traffic: Traffic { calls, p95: millis(calls * 9).filter(|_| calls > 0), ..Traffic::default() },
        ..Row::default()
    }
}

fn rows() -> Vec<Row> {
    let worst = vec![("nightly-report".into(), 30), ("support-bot".into(), 7)];
    let cause = Some("3 failures in a row, the last: run_query timed out after 10s".into());
    let postgres = Row {
        breaker: BreakerView {
            state: BreakerState::Open,
            since: at(-42),
            until: Some(at(18)),
            cause,
            ..<_>::default()
        },
        next: vec![(at(18), Step::HalfOpen), (at(21), Step::Probe)],
        traffic: Traffic { calls: 4, errors: 4, p95: millis(10_000), errors_in_a_row: 4, ..Traffic::default() },
        impact: Some(Impact { since: at(-112), calls: 37, agents: 2, worst }),
        log_tail: vec![log(17, "could not connect to the database: connection timed out")],
        ..ready("postgres", 96, 0)
    };
    let (server, by, reason) = ("sentry".into(), "root".into(), Some("rotating its key".into()));
    let hold = Some(Hold { server, tool: None, by, reason, at: wall(-2460), until: None, drained: true });
    let breaker = BreakerView { state: BreakerState::Held, hold, ..BreakerView::default() };
    let mut slack = Row { state: State::Unresponsive, restarts: 1, ..ready("slack", 87, 39) };
    slack.keepalive.misses = 2;
    slack.keepalive.trend.extend([None, None]);
    vec![
        Row { pinned: true, in_flight: 2, ..ready("browser", 612, 260) },
        ready("files@/repo/api", 36, 12),
        Row { reconnects: 3, ..ready("files@/repo/設計", 41, 0) },
        Row {
            key: key("memory"),
            cause: Some(StopCause::Evicted("idle for 10m".into())),
            since: at(-65),
            ..Row::default()
        },
        postgres,
        Row { key: key("sentry"), breaker, ..Row::default() },
        slack,
    ]
}

pub fn snapshot() -> Snapshot {
    let evicted = event(1001, "memory", EventKind::Evicted, "least recently used; freed 72 MiB for slack");
    let events = [
        event(1000, "postgres", EventKind::BreakerOpened, "3 failures in a row; cooldown 60s"),
        evicted.because(Some("over_cap".into())),
        event(1002, "slack", EventKind::KeepaliveMissed, "no answer in 10s (2 of 3)"),
    ];
    let fleet = Fleet {
        running: 5,
        max_servers: 5,
        memory_bytes: 872 << 20,
        max_memory_bytes: Some(2 << 30),
        in_flight: 2,
        next_out: Some(key("files@/repo/api")),
        ..Fleet::default()
    };
    Snapshot {
        now: at(0),
        wall: wall(0),
        supervisor: Identity { host: "prod-1".into(), ..Identity::default() },
        fleet,
        servers: rows().into_iter().map(Arc::new).collect(),
        events: events.map(Arc::new).into(),
        ..Snapshot::default()
    }
}

pub fn detail() -> Reply {
    let step = |index: u64| {
        let (errors, p95) = if index > 22 { (3, 10_000) } else { (0, 400 + index * 7919 % 1500) };
        LatencyStep { start: at(index as i64 * 10 - 300), calls: 3, errors, p50: None, p95: millis(p95) }
    };
    let tool = |name: &str, calls, errors, error: Option<&str>| ToolView {
        name: name.into(),
        calls,
        errors,
        p95: millis(calls),
        last_error: error.map(Text::new),
        ..ToolView::default()
    };
    let window = BreakerWindow {
        length: Duration::from_secs(60),
        calls: 4,
        failures: 4,
        opens_at_failures: 5,
        opens_at_rate: 0.5,
        opens_at_failures_in_a_row: 3,
    };
    Reply::Detail(Box::new(Detail {
        key: key("postgres"),
        window,
        timeline: vec![
            (at(-112), BreakerState::Open),
            (at(-52), BreakerState::HalfOpen),
            (at(-42), BreakerState::Open),
        ],
        latency: (0..30).map(step).collect(),
        tools: vec![tool("list_tables", 12, 0, None), tool("run_query", 840, 4, Some("timeout"))],
        settings: [("command", "postgres-mcp"), ("call_timeout", "10s")]
            .map(|(key, value)| (key.into(), value.into()))
            .into(),
    }))
}

pub fn calls(ids: &[u64]) -> Reply {
    let call = |&id: &u64| CallView {
        id,
        instance: key("browser"),
        agent: "web-tester".into(),
        method: "tools/call".into(),
        tool: Some("navigate".into()),
        began: at(id as i64 - 20),
        deadline: Some(at(id as i64 + 30)),
        stage: "running".into(),
    };
    Reply::Calls(ids.iter().map(call).collect())
}

pub struct Console(pub App);

impl Console {
    pub fn new() -> Self {
        Self(App::new(snapshot()))
    }

    /// Presses one key at a time, and draws a frame after each. `\n`, `\t` and `\x1b` are Enter, Tab and Escape.
    pub fn press(&mut self, keys: &str) -> &mut Self {
        for character in keys.chars() {
            let named = [('\n', Key::Enter), ('\t', Key::Tab), ('\x1b', Key::Escape)];
            let key = named.into_iter().find(|(name, _)| *name == character);
            self.0.press(key.map_or(Key::Char(character), |(_, key)| key));
            self.0.drawn();
        }
        self
    }

    pub fn change(&mut self, edit: impl FnOnce(&mut Snapshot)) -> &mut Self {
        self.change_host(0, edit)
    }

    pub fn change_host(&mut self, index: usize, edit: impl FnOnce(&mut Snapshot)) -> &mut Self {
        let mut snapshot = self.0.hosts[HostId(index)].present().clone();
        edit(&mut snapshot);
        self.0.update(vec![HostId(index).with(snapshot)]);
        self
    }

    /// Moves the clock to so many seconds after the console opened.
    pub fn at(&mut self, seconds: u32) -> &mut Self {
        self.0.tick(Duration::from_secs(seconds.into()), wall(seconds.into()));
        self
    }

    /// Answers the one query about the present that is due, and returns it. The history is left without an answer.
    pub fn answer(&mut self, reply: Reply) -> Command {
        let [(ticket, command)] = &self.queries_of_the_present()[..] else { panic!("no query is due") };
        self.0.finish_job(JobResult::Answered { ticket: *ticket, answer: command.host.with(Ok(reply)) });
        command.item.clone()
    }

    pub fn queries_of_the_present(&mut self) -> Vec<(u64, On<Command>)> {
        let query = |job| match job {
            Job::Query { command: On { item: Command::Query(Query::History(_)), .. }, .. } => None,
            Job::Query { ticket, command } => Some((ticket, command)),
            _ => None,
        };
        self.0.jobs().into_iter().filter_map(query).collect()
    }

    pub fn sent(&mut self) -> Vec<Command> {
        self.sent_to_hosts().into_iter().map(|command| command.item).collect()
    }

    pub fn sent_to_hosts(&mut self) -> Vec<On<Command>> {
        let commands = |job| if let Job::Act(commands) = job { commands } else { Vec::new() };
        self.0.jobs().into_iter().flat_map(commands).collect()
    }

    pub fn themed(&self, width: u16, height: u16, theme: Theme) -> TestBackend {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        let paint = |frame: &mut ratatui::Frame| {
            draw(&self.0, frame.buffer_mut());
            theme.adapt(frame.buffer_mut());
        };
        terminal.draw(paint).unwrap();
        terminal.backend().clone()
    }

    pub fn screen(&self, width: u16, height: u16) -> String {
        self.themed(width, height, Theme { colour: true, unicode: true }).to_string()
    }

    #[track_caller]
    pub fn shows(&self, text: &str) {
        let screen = self.screen(80, 24);
        assert!(screen.contains(text), "no `{text}` in\n{screen}");
    }
}
