//! Writes log lines to stderr from a thread of its own, since a pipe that nobody reads must not stop calls.

use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use chrono::{DateTime, SecondsFormat, Utc};

use crate::model::Text;

/// Further lines are dropped while this many wait to be written.
const MAX_QUEUED_LINES: usize = 1024;
const FLUSH_TIMEOUT: Duration = Duration::from_millis(200);

enum Entry {
    Line(String),
    Flush(SyncSender<()>),
}

static QUEUE: OnceLock<SyncSender<Entry>> = OnceLock::new();

pub fn write_line(at: DateTime<Utc>, line: impl std::fmt::Display) {
    let line = format!("{} {line}\n", at.to_rfc3339_opts(SecondsFormat::Millis, true));
    // If the thread cannot be started, this line is dropped as it is when the queue is full, and the next tries again.
    if QUEUE.get().is_none()
        && let Ok(queue) = start_writer()
    {
        let _ = QUEUE.set(queue);
    }
    if let Some(queue) = QUEUE.get() {
        let _ = queue.try_send(Entry::Line(line));
    }
}

/// Blocks until the queued lines are written, or for a moment if stderr is not being read.
pub fn flush() {
    let (done, flushed) = sync_channel(1);
    if QUEUE.get().is_some_and(|queue| queue.try_send(Entry::Flush(done)).is_ok()) {
        let _ = flushed.recv_timeout(FLUSH_TIMEOUT);
    }
}

fn start_writer() -> io::Result<SyncSender<Entry>> {
    let (queue, entries) = sync_channel(MAX_QUEUED_LINES);
    std::thread::Builder::new().name("stderr".into()).spawn(move || {
        for entry in entries {
            match entry {
                Entry::Line(line) => drop(io::stderr().write_all(line.as_bytes())),
                Entry::Flush(done) => drop(done.send(())),
            }
        }
    })?;
    Ok(queue)
}

/// Turns `debug!` on if `MCPWARDEN_LOG` asks for it. While it is off, a `debug!` only loads one atomic.
pub fn start_debug_log() -> Result<(), String> {
    let setting = std::env::var("MCPWARDEN_LOG").unwrap_or_default();
    match setting.trim().to_lowercase().as_str() {
        "" | "off" => Ok(()),
        "debug" => {
            log::set_max_level(log::LevelFilter::Debug);
            log::set_logger(&DebugLog).map_err(|error| error.to_string())
        }
        _ => Err(format!("MCPWARDEN_LOG is {:?}, which is ignored; set it to debug or off", Text::new(setting))),
    }
}

/// Keeps the debug log off a terminal that the console is about to draw on.
pub fn stop_debug_log_on_terminal() {
    if io::stderr().is_terminal() {
        log::set_max_level(log::LevelFilter::Off);
        flush();
    }
}

struct DebugLog;

impl log::Log for DebugLog {
    /// Libraries' lines are left out, since they may quote a message or a header.
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with(env!("CARGO_PKG_NAME"))
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            let module = record.target().split("::").nth(1).unwrap_or_default();
            write_line(Utc::now(), format_args!("debug {module}: {}", Text::new(record.args().to_string())));
        }
    }

    fn flush(&self) {
        flush();
    }
}
