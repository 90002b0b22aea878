//! Server-sent events: a call's messages, or a session's notifications.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use http::StatusCode;
use tokio::time::{Interval, MissedTickBehavior};

use super::sessions::Use;
use super::tape::{Rewound, Tape};
use crate::gateway::Shared;
use crate::gateway::call::{Call, deliverable};
use crate::gateway::connections::Stage;
use crate::gateway::problem::Problem;
use crate::relay::{Notifications, Outgoing};
use crate::wire::Payload;

/// Under the idle timeouts of common proxies and HTTP clients.
pub const HEARTBEAT: Duration = Duration::from_secs(15);

pub struct Events {
    source: Source,
    /// The event that gives a client an id to resume from, before there is any message.
    priming: Option<Payload>,
    heartbeat: Interval,
}

enum Source {
    Call { tape: Arc<Tape>, reader: u64, _cancelling: Option<Cancelling> },
    Session { notifications: Notifications, shared: Arc<Shared>, _using: Use },
    Ended,
}

struct Cancelling(tokio::task::AbortHandle);

impl Drop for Cancelling {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Events {
    /// The call runs in a task of its own, however slowly the agent reads. `session` keeps it running if the agent
    /// hangs up, which in the legacy era is no cancellation.
    pub fn of_call(call: Call, first: Option<Outgoing>, session: Option<Use>) -> Self {
        let tape = session.as_ref().map_or_else(|| Arc::new(Tape::new(None)), Use::new_tape);
        let (is_stateless, name) = (session.is_none(), tape.name);
        let recording = tokio::spawn(record(call, first, tape.clone(), session)).abort_handle();
        let _cancelling = is_stateless.then(|| Cancelling(recording));
        let priming = name.map(|name| format!("id: {name:x}-0\nretry: 1000\ndata:\n\n").into());
        Self { priming, ..Self::new(Source::Call { tape, reader: Tape::FIRST_READER, _cancelling }) }
    }

    /// The rest of the call's stream that this event was in. `None` if there is no more.
    pub fn after(event_id: &[u8], session: &Use) -> Result<Option<Self>, Problem> {
        let rewind = || {
            let (name, position) = str::from_utf8(event_id).ok()?.split_once('-')?;
            let tape = session.tape(u64::from_str_radix(name, 16).ok()?)?;
            Some((tape.rewind(position.parse().ok()?), tape))
        };
        match rewind() {
            Some((Rewound::Reader(reader), tape)) => {
                Ok(Some(Self::new(Source::Call { tape, reader, _cancelling: None })))
            }
            Some((Rewound::Exhausted, _)) => Ok(None),
            _ => Err(Problem::new(StatusCode::BAD_REQUEST, "what came after this Last-Event-ID is no longer kept")),
        }
    }

    pub fn of_session(notifications: Notifications, shared: Arc<Shared>, using: Use) -> Self {
        Self::new(Source::Session { notifications, shared, _using: using })
    }

    fn new(source: Source) -> Self {
        let mut heartbeat = tokio::time::interval_at(tokio::time::Instant::now() + HEARTBEAT, HEARTBEAT);
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { source, priming: None, heartbeat }
    }

    pub fn poll_next(&mut self, cx: &mut Context) -> Poll<Option<Payload>> {
        let text = |text: &'static str| Some(Bytes::from(text).into());
        let event = match &mut self.source {
            _ if self.priming.is_some() => Poll::Ready(self.priming.take()),
            Source::Call { tape, reader, .. } => tape
                .poll_next(*reader, cx)
                .map(|next| next.map(|(position, message)| numbered(tape, position, message))),
            Source::Session { notifications, shared, .. } => match notifications.poll_next(cx) {
                Poll::Pending if shared.connections.stage() >= Stage::Leaving => {
                    self.source = Source::Ended;
                    return Poll::Ready(text("retry: 250\n\n"));
                }
                polled => polled.map(|message| message.map(Payload::into_event)),
            },
            Source::Ended => Poll::Ready(None),
        };
        match event {
            Poll::Ready(event) => Poll::Ready(event),
            Poll::Pending => self.heartbeat.poll_tick(cx).map(|_| text(":\n\n")),
        }
    }
}

fn numbered(tape: &Tape, position: u64, message: Payload) -> Payload {
    let mut event = Payload::from(tape.name.map(|name| format!("id: {name:x}-{position}\n")).unwrap_or_default());
    event.append(message.into_event());
    event
}

async fn record(mut call: Call, first: Option<Outgoing>, tape: Arc<Tape>, session: Option<Use>) {
    let mut messages = futures_util::stream::iter(first).chain(&mut call);
    while let Some(outgoing) = messages.next().await {
        deliverable(outgoing, tape.unread_bytes()).into_iter().for_each(|message| tape.record(message));
    }
    tape.end();
    drop((call, session));
    tape.linger().await;
}
