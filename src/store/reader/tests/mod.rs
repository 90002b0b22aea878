//! Runs a recorder, a database and a reader together, on a virtual clock.

mod calls;
mod frames;
mod incidents;
mod replay;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use tempfile::TempDir;

use super::{Live, Reader};
use crate::config;
use crate::history::Recorder;
use crate::model::{CallEnd, CallRecord, InstanceKey, Moment, Reason, Refusal};
use crate::snapshot::*;
use crate::store::batch::Batch;
use crate::store::database::Database;

const CONFIG: &str = "defaults.health.window = '60s'\nservers = { db.command = 'db', wiki.command = 'wiki' }";

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

struct Rig {
    folder: TempDir,
    database: Database,
    recorder: Recorder,
    snapshot: Snapshot,
    unsaved: Batch,
    last_call: u64,
    /// This counts the snapshots that gave something to write.
    writes: usize,
}

fn recorder(database: &Database, snapshot: &Snapshot, is_upgrade: bool) -> Recorder {
    let earlier = database.load(snapshot.wall).unwrap().earlier;
    let mut recorder = Recorder::new(snapshot.now, snapshot.wall, earlier, is_upgrade);
    recorder.configure(&config::parse(CONFIG, "/config.toml".as_ref()).unwrap());
    recorder
}

macro_rules! ask {
    ($reader:expr, $reply:ident, $query:expr) => {
        match $reader.history($query).unwrap() {
            HistoryReply::$reply(reply) => reply,
            other => panic!("{other:?}"),
        }
    };
}
use ask;

impl Rig {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let database = Database::open(&folder.path().join("history.db")).unwrap();
        database.connection.execute_batch("PRAGMA synchronous = OFF").unwrap();
        let row = |name: &str| Arc::new(Row { key: InstanceKey::shared(name), state: State::Ready, ..Row::default() });
        let snapshot = Snapshot {
            now: Moment::ZERO + seconds(1000),
            wall: "2026-03-01T12:00:00Z".parse().unwrap(),
            servers: vec![row("db"), row("wiki")],
            ..Snapshot::default()
        };
        let recorder = recorder(&database, &snapshot, false);
        let mut rig = Self { folder, database, recorder, snapshot, unsaved: Batch::default(), last_call: 0, writes: 0 };
        rig.publish();
        rig
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join("history.db")
    }

    fn wall(&self) -> DateTime<Utc> {
        self.snapshot.wall
    }

    fn publish(&mut self) {
        let records = self.recorder.observe(&self.snapshot, &|row, after, _| {
            row.log_tail.iter().filter(|line| line.seq > after).cloned().collect()
        });
        self.writes += usize::from(!records.is_empty());
        self.unsaved.records.absorb(records);
    }

    fn save(&mut self) {
        self.publish();
        self.database.write(&std::mem::take(&mut self.unsaved), self.snapshot.wall).unwrap();
    }

    /// Moves both clocks on, with no snapshot.
    fn skip(&mut self, span: Duration) {
        self.snapshot.now = self.snapshot.now + span;
        self.snapshot.wall += span;
    }

    fn pass(&mut self, length: u64) {
        for _ in 0..length {
            self.skip(seconds(1));
            self.publish();
        }
    }

    fn set_clock_back(&mut self, span: Duration) {
        self.snapshot.wall -= span;
        self.publish();
    }

    /// Ends the supervisor as a kill does, and starts another after a gap.
    fn restart(&mut self, gap: Duration, is_upgrade: bool) {
        self.save();
        self.skip(gap);
        self.database = Database::open(&self.path()).unwrap();
        self.recorder = recorder(&self.database, &self.snapshot, is_upgrade);
        self.publish();
    }

    fn change(&mut self, server: &str, change: impl FnOnce(&mut Row)) {
        let row = self.snapshot.servers.iter_mut().find(|row| row.key.server.as_str() == server).unwrap();
        change(Arc::make_mut(row));
        self.publish();
    }

    fn set_breaker(&mut self, server: &str, state: BreakerState) {
        let (since, at) = (self.snapshot.now, self.wall());
        let reason = Some("migration".into());
        let hold =
            Hold { server: server.into(), tool: None, by: "ops".into(), reason, at, until: None, drained: false };
        self.change(server, |row| {
            row.breaker = BreakerView { state, since, ..BreakerView::default() };
            row.breaker.hold = (state == BreakerState::Held).then_some(hold);
            row.breaker.cause = (state == BreakerState::Open).then(|| "it timed out".into());
        });
    }

    fn event(&mut self, event: Event) {
        let event = Arc::new(Event { seq: self.snapshot.events.len() as u64 + 1, at: self.wall(), ..event });
        self.snapshot.events.push(event.clone());
        self.unsaved.add_event(event);
        self.publish();
    }

    fn call(&mut self, server: &str, agent: &str, end: CallEnd) -> u64 {
        self.last_call += 1;
        let call = CallRecord::example(&InstanceKey::shared(server), "query", agent, self.snapshot.now);
        self.recorder.called(&CallRecord { id: self.last_call, took: Duration::from_millis(20), end, ..call });
        self.last_call
    }

    fn reader(&mut self) -> Reader {
        self.save();
        let live = Live { run: self.recorder.run(), recent_usage: Vec::new() };
        Reader::open(&self.path(), Some(live)).unwrap()
    }

    fn uptime(&mut self, server: &str, span: Duration) -> Uptime {
        let query = HistoryQuery::Uptime { since: self.wall() - span, until: self.wall() };
        ask!(self.reader(), Uptime, query).into_iter().find(|uptime| uptime.name.as_str() == server).unwrap()
    }

    fn incidents(&mut self) -> Vec<Incident> {
        incidents(&self.reader())
    }
}

fn incidents(reader: &Reader) -> Vec<Incident> {
    ask!(reader, Incidents, HistoryQuery::Incidents { period: Period::default(), server: None, limit: 100 })
}

fn seek(reader: &Reader, seek: Seek) -> Option<Snapshot> {
    ask!(reader, Frame, HistoryQuery::Frame(seek)).map(|frame| frame.snapshot)
}

fn newest_calls(reader: &Reader, filter: CallFilter) -> CallPage {
    ask!(reader, Calls, HistoryQuery::Calls(CallQuery { filter, limit: 2000, ..CallQuery::default() }))
}

fn refused() -> CallEnd {
    CallEnd::incomplete(&Refusal::new(Reason::CircuitOpen, "db".into(), "Try later."), false)
}

fn error() -> CallEnd {
    CallEnd::server_error(None, None)
}

#[test]
fn an_idle_supervisor_writes_once_a_minute_however_its_figures_move() {
    let mut rig = Rig::new();
    rig.writes = 0;
    for second in 0..600 {
        rig.skip(seconds(1));
        rig.change("db", |row| {
            row.memory_bytes = Some(second << 20);
            row.keepalive.last_rtt = Some(Duration::from_micros(second));
        });
    }
    assert_eq!(rig.writes, 10);
}

#[test]
fn a_chart_has_calls_usage_marks_and_gaps_at_every_span() {
    let mut rig = Rig::new();
    rig.change("db", |row| (row.memory_bytes, row.cpu_percent) = (Some(80 << 20), Some(25)));
    for _ in 0..30 {
        [CallEnd::OK, CallEnd::OK, error()].into_iter().for_each(|end| _ = rig.call("db", "coder", end));
        rig.call("wiki", "coder", CallEnd::OK);
        rig.pass(60);
    }
    rig.event(Event::about(&InstanceKey::shared("wiki"), EventKind::Exited, "it exited"));
    rig.event(Event::new(EventKind::Reloaded, "a change"));
    rig.restart(seconds(1200), false);
    rig.pass(120);
    let (until, reader) = (rig.wall(), rig.reader());
    let chart = |server: Option<&str>, span| {
        ask!(
            reader,
            Chart,
            HistoryQuery::Chart { server: server.map(Into::into), until, span: seconds(span), steps: 60 }
        )
    };
    let sums = |steps: &[ChartStep]| {
        let figures = steps.iter().map(|step| [step.calls, step.errors, step.restarts.into(), step.reloads.into()]);
        figures.reduce(|sum, step| std::array::from_fn(|index| sum[index] + step[index])).unwrap()
    };
    for span in [3600, 86_400, 7 * 86_400] {
        assert_eq!(sums(&chart(Some("db"), span)), [90, 30, 0, 1], "{span}");
        assert_eq!(sums(&chart(None, span)), [120, 30, 1, 1], "{span}");
    }
    let hour = chart(Some("db"), 3600);
    let at = |minutes_ago| hour.iter().find(|step| step.start == until - TimeDelta::minutes(minutes_ago)).unwrap();
    assert_eq!((at(30).is_known, at(30).memory_bytes, at(30).cpu_percent), (true, Some(80 << 20), Some(25.0)));
    assert!((20..=22).contains(&at(30).p95.unwrap().as_millis()), "{:?}", at(30));
    assert_eq!(*at(10), ChartStep { start: at(10).start, ..ChartStep::default() });
    assert_eq!(chart(None, 300).len(), 60);
}

#[test]
fn old_history_goes_from_every_table_and_what_is_left_still_replays() {
    let mut rig = Rig::new();
    rig.set_breaker("db", BreakerState::Open);
    rig.call("db", "an agent of the past", refused());
    rig.pass(700);
    rig.set_breaker("db", BreakerState::Closed);
    rig.set_breaker("wiki", BreakerState::Held);
    rig.pass(1300);
    let kept = rig.call("db", "coder", CallEnd::OK);
    rig.pass(700);
    rig.call("db", "coder", CallEnd::OK);
    rig.save();
    rig.database.expire(rig.wall(), config::History { keep: seconds(1000), ..Default::default() }).unwrap();

    let (now, reader) = (rig.wall(), rig.reader());
    assert_eq!(newest_calls(&reader, CallFilter::default()).calls[0].id, kept);
    assert_eq!(reader.number_of("an agent of the past").unwrap(), super::NO_NAME);
    assert_eq!(seek(&reader, Seek::At(now - seconds(1001))), None);
    assert_eq!(seek(&reader, Seek::At(now - seconds(1000))).unwrap().servers, rig.snapshot.servers);
    assert_eq!(Vec::from_iter(incidents(&reader).iter().map(|incident| incident.planned)), [true]);
    let wiki = rig.uptime("wiki", seconds(3000));
    assert_eq!((wiki.held, wiki.unknown), (seconds(1000), seconds(2000)));
}

#[test]
fn a_short_keep_takes_the_old_calls_of_a_zone_and_leaves_the_names_of_the_rest() {
    let mut rig = Rig::new();
    for _ in 0..4 {
        rig.call("db", "coder", CallEnd::OK);
        rig.pass(10);
        rig.save();
        rig.database.expire(rig.wall(), config::History { keep: seconds(25), ..Default::default() }).unwrap();
    }
    let calls = newest_calls(&rig.reader(), CallFilter::default()).calls;
    assert_eq!(Vec::from_iter(calls.iter().map(|call| (call.id, call.agent.as_str()))), [(3, "coder"), (4, "coder")]);
}

#[test]
fn the_file_stays_within_its_size_and_keeps_the_newest_calls() {
    let mut rig = Rig::new();
    let limits = config::History { max_size: 512 << 10, ..Default::default() };
    for round in 0..80 {
        (0..400).for_each(|_| _ = rig.call("db", &format!("agent {round}"), CallEnd::OK));
        rig.pass(1);
        rig.save();
        rig.database.trim(limits).unwrap();
    }
    assert!(rig.path().metadata().unwrap().len() < limits.max_size * 5 / 4);
    let totals = ask!(rig.reader(), Totals, HistoryQuery::Totals(CallFilter::default()));
    let has = |name: &str| totals.iter().any(|agent| agent.name.as_str() == name && agent.calls == 400);
    assert!(has("agent 79") && has("agent 65") && !has("agent 0"), "{totals:?}");
}
