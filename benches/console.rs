//! How long the console takes over one frame of a large fleet: `cargo bench --bench console`.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::unreachable)]

use std::hint::black_box;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mcpwarden::console::{App, HostId, draw};
use mcpwarden::model::{InstanceKey, Moment};
use mcpwarden::snapshot::{Event, EventKind, RECENT_EVENTS, Row, Snapshot, State, Step};
use ratatui::backend::{Backend, CrosstermBackend};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;

const SERVERS: u64 = 1000;
const FRAMES: u64 = 1000;
const BUDGET: Duration = Duration::from_millis(2);

fn row(number: u64) -> Arc<Row> {
    let state = if number.is_multiple_of(50) { State::Failed } else { State::Ready };
    let mut row = Row { key: InstanceKey::shared(format!("server-{number:04}")), state, ..Row::default() };
    row.memory_bytes = Some((40 + number) << 20);
    row.next = vec![(Moment::ZERO + Duration::from_secs(FRAMES), Step::Probe)];
    row.keepalive.last_ok = Some(Moment::ZERO);
    row.keepalive.trend = (0..10).map(|probe| Some(Duration::from_millis(probe + number % 7))).collect();
    (row.traffic.calls, row.traffic.errors) = (number * 3, number % 5);
    Arc::new(row)
}

/// Each frame takes a new snapshot, lists it, draws it, and encodes what changed for the terminal.
fn main() -> std::io::Result<ExitCode> {
    let event = Arc::new(Event::about(&InstanceKey::shared("server-0001"), EventKind::Ready, "ready after 120ms"));
    let servers = (0..SERVERS).map(row).collect();
    let mut snapshot = Snapshot { servers, events: vec![event; RECENT_EVENTS], ..Snapshot::default() };
    let area = Rect::new(0, 0, 160, 50);
    let mut shown = Buffer::empty(area);
    let mut app = App::new(snapshot.clone());
    let mut times = Vec::new();
    for second in 0..FRAMES {
        snapshot.now = Moment::ZERO + Duration::from_secs(second);
        let began = Instant::now();
        app.tick(Duration::from_secs(second), snapshot.wall);
        app.update(vec![HostId(0).with(snapshot.clone())]);
        let mut next = Buffer::empty(area);
        draw(&app, &mut next);
        CrosstermBackend::new(black_box(Vec::new())).draw(shown.diff_iter(&next))?;
        shown = next;
        times.push(began.elapsed());
    }
    times.sort();
    let (median, slow) = (times[times.len() / 2], times[times.len() * 99 / 100]);
    println!("a 160x50 frame of {SERVERS} servers: median {median:.2?}, p99 {slow:.2?} (budget {BUDGET:?})");
    Ok(if median < BUDGET { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
