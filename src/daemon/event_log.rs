//! Writes events to stderr from a thread of its own, since a pipe that nobody reads must not stop calls.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use tokio::sync::oneshot;

use crate::snapshot::Event;

/// Past this, events are left out of stderr. The history still has them.
const MAX_QUEUED: usize = 1024;
const FLUSH_WAIT: Duration = Duration::from_millis(200);

enum Entry {
    Event(Arc<Event>),
    Flush(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct EventLog(Option<SyncSender<Entry>>);

impl EventLog {
    pub fn silent() -> Self {
        Self(None)
    }

    pub fn to_stderr() -> io::Result<Self> {
        let (sender, entries) = sync_channel(MAX_QUEUED);
        std::thread::Builder::new().name("event log".into()).spawn(move || {
            for entry in entries {
                match entry {
                    Entry::Event(event) => drop(io::stderr().write_all(line(&event).as_bytes())),
                    Entry::Flush(done) => drop(done.send(())),
                }
            }
        })?;
        Ok(Self(Some(sender)))
    }

    pub fn write(&self, event: &Arc<Event>) {
        self.send(Entry::Event(event.clone()));
    }

    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        self.send(Entry::Flush(done));
        let _ = tokio::time::timeout(FLUSH_WAIT, flushed).await;
    }

    fn send(&self, entry: Entry) {
        if let Some(sender) = &self.0 {
            let _ = sender.try_send(entry);
        }
    }
}

fn line(event: &Event) -> String {
    let at = event.at.to_rfc3339_opts(chrono::SecondsFormat::Millis, true);
    let subject = event.subject().map_or_else(|| "-".into(), |key| key.to_string());
    format!("{at} {subject} {}: {}\n", event.kind, event.message)
}
