//! Server-sent events: a call's messages, or a session's notifications.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use http::StatusCode;
use tokio::time::{Interval, MissedTickBehavior};

use super::replay::{ReplayBuffer, RewindResult};
use super::sessions::SessionGuard;
use crate::gateway::Shared;
use crate::gateway::connections::Stage;
use crate::gateway::error::GatewayError;
use crate::gateway::submission::{ReplyStream, deliverable};
use crate::relay::{Notifications, Outgoing};
use crate::wire::Payload;

/// This is shorter than the idle timeouts of common proxies and HTTP clients.
pub const HEARTBEAT: Duration = Duration::from_secs(15);

pub struct EventStream {
    source: Source,
    /// This first event gives a client an id to resume from before there is any message.
    priming: Option<Payload>,
    heartbeat: Interval,
}

enum Source {
    Call { buffer: Arc<ReplayBuffer>, reader: u64, _abort_on_drop: Option<AbortOnDrop> },
    Session { notifications: Notifications, shared: Arc<Shared>, _guard: SessionGuard },
    Ended,
}

struct AbortOnDrop(tokio::task::AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl EventStream {
    /// Runs the call in a task of its own, so that a slow reader cannot hold it up. A call in a session goes on if the
    /// agent hangs up, because in the legacy era that is not a cancellation.
    pub fn of_call(call: ReplyStream, first: Option<Outgoing>, session: Option<SessionGuard>) -> Self {
        let buffer =
            session.as_ref().map_or_else(|| Arc::new(ReplayBuffer::new(None)), SessionGuard::new_replay_buffer);
        let is_stateless = session.is_none();
        let recording = tokio::spawn(record(call, first, buffer.clone(), session)).abort_handle();
        let _abort_on_drop = is_stateless.then(|| AbortOnDrop(recording));
        let priming = buffer.stream_id.map(|stream_id| format!("id: {stream_id:x}-0\nretry: 1000\ndata:\n\n").into());
        Self { priming, ..Self::new(Source::Call { buffer, reader: ReplayBuffer::FIRST_READER, _abort_on_drop }) }
    }

    /// Resumes a call's stream after the given event. Returns `None` if the stream had nothing more.
    pub fn after(event_id: &[u8], session: &SessionGuard) -> Result<Option<Self>, GatewayError> {
        let rewind = || {
            let (stream_id, position) = str::from_utf8(event_id).ok()?.split_once('-')?;
            let buffer = session.replay_buffer(u64::from_str_radix(stream_id, 16).ok()?)?;
            Some((buffer.rewind(position.parse().ok()?), buffer))
        };
        match rewind() {
            Some((RewindResult::Reader(reader), buffer)) => {
                Ok(Some(Self::new(Source::Call { buffer, reader, _abort_on_drop: None })))
            }
            Some((RewindResult::Exhausted, _)) => Ok(None),
            _ => {
                Err(GatewayError::new(StatusCode::BAD_REQUEST, "what came after this Last-Event-ID is no longer kept"))
            }
        }
    }

    pub fn of_session(notifications: Notifications, shared: Arc<Shared>, guard: SessionGuard) -> Self {
        Self::new(Source::Session { notifications, shared, _guard: guard })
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
            Source::Call { buffer, reader, .. } => buffer
                .poll_next(*reader, cx)
                .map(|next| next.map(|(position, message)| numbered(buffer, position, message))),
            Source::Session { notifications, shared, .. } => match notifications.poll_next(cx) {
                Poll::Pending if shared.connections.stage() >= Stage::HandingOver => {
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

fn numbered(buffer: &ReplayBuffer, position: u64, message: Payload) -> Payload {
    let mut event =
        Payload::from(buffer.stream_id.map(|stream_id| format!("id: {stream_id:x}-{position}\n")).unwrap_or_default());
    event.append(message.into_event());
    event
}

async fn record(
    mut call: ReplyStream,
    first: Option<Outgoing>,
    buffer: Arc<ReplayBuffer>,
    session: Option<SessionGuard>,
) {
    let mut messages = futures_util::stream::iter(first).chain(&mut call);
    while let Some(outgoing) = messages.next().await {
        deliverable(outgoing, buffer.unread_bytes()).into_iter().for_each(|message| buffer.record(message));
    }
    buffer.end();
    drop((call, session));
    buffer.retain().await;
}
