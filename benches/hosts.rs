//! What the console costs on 100 hosts of 50 servers: `cargo bench --bench hosts`.
//!
//! A frame is timed in this process. Then the real binary runs on a pty, against 100 sockets that play supervisors.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::unreachable)]

use std::fmt::Write as _;
use std::hint::black_box;
use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use mcpwarden::console::{App, HostId, draw};
use mcpwarden::model::{InstanceKey, Moment};
use mcpwarden::snapshot::{Event, EventKind, Identity, RECENT_EVENTS, Row, Snapshot, State, Step};
use parking_lot::Mutex;
use portable_pty::{CommandBuilder, PtySize, native_pty_system};
use ratatui::backend::{Backend, CrosstermBackend};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use serde_json::json;

const HOSTS: usize = 100;
const SERVERS: u64 = 50;
const FRAMES: u64 = 300;
const SCREEN: Rect = Rect::new(0, 0, 160, 50);
/// Each second, so many rows of an idle host change, as a probe is answered or its memory moves.
const ROWS_CHANGED: u64 = 5;
const WARM_UP: Duration = Duration::from_secs(5);
const IDLE: Duration = Duration::from_secs(20);

const FRAME_BUDGET: Duration = Duration::from_millis(5);
const CPU_BUDGET_PERCENT: f64 = 5.0;
const MEMORY_BUDGET_MIB: u64 = 100;

fn moment(second: u64) -> Moment {
    Moment::ZERO + Duration::from_secs(second + 1)
}

fn row(number: u64, second: u64) -> Arc<Row> {
    let state = if number == 7 { State::Failed } else { State::Ready };
    let mut row = Row { key: InstanceKey::shared(format!("server-{number:02}")), state, ..Row::default() };
    row.memory_bytes = Some((40 + number + second % 3) << 20);
    row.next = vec![(moment(second + 30), Step::Probe)];
    row.keepalive.last_ok = Some(moment(second));
    row.keepalive.trend = (0..16).map(|probe| Some(Duration::from_millis(probe + number % 7))).collect();
    row.traffic.calls = number * 3;
    Arc::new(row)
}

fn snapshot() -> Snapshot {
    let wall = chrono::Utc::now();
    let event = |seq: u64| {
        let key = InstanceKey::shared(format!("server-{:02}", seq % SERVERS));
        Arc::new(Event { seq, at: wall, ..Event::about(&key, EventKind::Ready, format!("ready after {seq}ms")) })
    };
    Snapshot {
        wall,
        supervisor: Identity { pid: 1, ..Identity::default() },
        servers: (0..SERVERS).map(|number| row(number, 0)).collect(),
        events: (0..RECENT_EVENTS as u64).map(event).collect(),
        ..Snapshot::default()
    }
}

/// Each frame takes a new snapshot from every host, lists them, draws them, and encodes what changed.
fn frame_times() -> Vec<Duration> {
    let mut snapshots: Vec<_> = (0..HOSTS).map(|_| snapshot()).collect();
    let mut app = App::on_hosts((0..HOSTS).map(|host| Some(format!("host-{host:02}").into())));
    let mut shown = Buffer::empty(SCREEN);
    let mut times = Vec::new();
    for second in 0..FRAMES {
        snapshots.iter_mut().for_each(|snapshot| snapshot.now = moment(second));
        let began = Instant::now();
        app.tick(Duration::from_secs(second), snapshots[0].wall);
        app.update(snapshots.iter().enumerate().map(|(host, snapshot)| HostId(host).with(snapshot.clone())).collect());
        let mut next = Buffer::empty(SCREEN);
        draw(&app, &mut next);
        CrosstermBackend::new(black_box(Vec::new())).draw(shown.diff_iter(&next)).unwrap();
        shown = next;
        times.push(began.elapsed());
    }
    times.sort();
    times
}

/// Sends a whole snapshot, and then a few changed rows each second.
fn play_supervisor(listener: &UnixListener, delay: Duration) -> std::io::Result<()> {
    let (mut stream, _) = listener.accept()?;
    let Snapshot { supervisor, servers, events, .. } = snapshot();
    let mut send = |frame: serde_json::Value| stream.write_all(format!("{frame}\n").as_bytes());
    send(json!({"mcpwarden": 1}))?;
    let wall = chrono::Utc::now;
    send(
        json!({"update": {"now": moment(0), "wall": wall(), "supervisor": supervisor, "rows": servers, "events": events}}),
    )?;
    sleep(delay);
    (1..).try_for_each(|second| {
        sleep(Duration::from_secs(1));
        let rows: Vec<_> = (0..ROWS_CHANGED).map(|n| row((second * ROWS_CHANGED + n) % SERVERS, second)).collect();
        send(json!({"update": {"now": moment(second), "wall": wall(), "rows": rows}}))
    })
}

fn start_hosts(folder: &Path) -> String {
    let mut config = String::new();
    for host in 0..HOSTS {
        let listener = UnixListener::bind(folder.join(host.to_string())).unwrap();
        // Real hosts do not speak in step.
        spawn(move || play_supervisor(&listener, Duration::from_secs(1) * host as u32 / HOSTS as u32));
        writeln!(config, "hosts.host-{host:02}.socket = '{host}'").unwrap();
    }
    config
}

/// Returns the idle console's share of a core in percent, and its peak memory in MiB.
fn idle_cost() -> (f64, u64) {
    let folder = tempfile::tempdir().unwrap();
    let mut config = tempfile::NamedTempFile::new_in(&folder).unwrap();
    config.write_all(start_hosts(folder.path()).as_bytes()).unwrap();
    let size = PtySize { rows: SCREEN.height, cols: SCREEN.width, ..PtySize::default() };
    let pty = native_pty_system().openpty(size).unwrap();
    let mut command = CommandBuilder::new(env!("CARGO_BIN_EXE_mcpwarden"));
    command.args(["attach", "--hosts", "all", "--config", config.path().to_str().unwrap()]);
    let mut console = pty.slave.spawn_command(command).unwrap();
    let [rows, columns] = [SCREEN.height, SCREEN.width].map(|length| length.try_into().unwrap());
    let terminal = Arc::new(Mutex::new(vt100::Parser::new(rows, columns, 0)));
    let (mut output, written) = (pty.master.try_clone_reader().unwrap(), terminal.clone());
    spawn(move || {
        let mut chunk = [0; 8192];
        while let Ok(length @ 1..) = output.read(&mut chunk) {
            written.lock().process(&chunk[..length]);
        }
    });

    let process = procfs::process::Process::new(console.process_id().unwrap() as i32).unwrap();
    let ticks = || process.stat().map(|stat| stat.utime + stat.stime).unwrap();
    sleep(WARM_UP);
    let before = ticks();
    sleep(IDLE);
    let seconds = (ticks() - before) as f64 / procfs::ticks_per_second() as f64;
    let peak_kib = process.status().unwrap().vmhwm.unwrap();
    let screen = terminal.lock().screen().contents();
    console.kill().unwrap();
    assert!(screen.contains("Servers 5000") && screen.contains("live"), "not every host is shown:\n{screen}");
    (100.0 * seconds / IDLE.as_secs_f64(), peak_kib >> 10)
}

fn main() -> ExitCode {
    let times = frame_times();
    let (median, slow) = (times[times.len() / 2], times[times.len() * 99 / 100]);
    println!(
        "a frame of {HOSTS} hosts of {SERVERS} servers: median {median:.2?}, p99 {slow:.2?} (budget {FRAME_BUDGET:?})"
    );
    let (percent, mebibytes) = idle_cost();
    println!(
        "idle: {percent:.1}% of a core (budget {CPU_BUDGET_PERCENT}%), {mebibytes} MiB (budget {MEMORY_BUDGET_MIB})"
    );
    let is_within = median < FRAME_BUDGET && percent < CPU_BUDGET_PERCENT && mebibytes < MEMORY_BUDGET_MIB;
    if is_within { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
