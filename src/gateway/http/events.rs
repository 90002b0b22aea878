//! Server-sent events: a call's messages, or a session's notifications.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use tokio::sync::mpsc;
use tokio::time::{Interval, MissedTickBehavior};

use super::sessions::Use;
use crate::gateway::Shared;
use crate::gateway::call::{Call, deliverable};
use crate::gateway::connections::Stage;
use crate::relay::{Notifications, Outgoing};
use crate::wire::Payload;

/// Under the idle timeouts of common proxies and HTTP clients.
pub const HEARTBEAT: Duration = Duration::from_secs(15);

pub struct Events {
    source: Source,
    heartbeat: Interval,
}

enum Source {
    Call { messages: mpsc::UnboundedReceiver<Payload>, backlog: Arc<AtomicUsize> },
    Session { notifications: Notifications, shared: Arc<Shared>, _using: Use },
    Ended,
}

impl Events {
    /// The call runs in a task of its own, however slowly the agent reads. `session` keeps it running if the agent
    /// hangs up, which in the legacy era is no cancellation.
    pub fn of_call(mut call: Call, mut first: Option<Outgoing>, session: Option<Use>) -> Self {
        let ((sender, messages), backlog) = (mpsc::unbounded_channel(), Arc::new(AtomicUsize::new(0)));
        let events = Self::new(Source::Call { messages, backlog: backlog.clone() });
        tokio::spawn(async move {
            loop {
                let outgoing = tokio::select! {
                    biased;
                    Some(first) = async { first.take() } => first,
                    () = sender.closed(), if session.is_none() => return,
                    next = call.next() => match next {
                        Some(outgoing) => outgoing,
                        None => return,
                    },
                };
                if let Some(message) = deliverable(outgoing, backlog.load(Ordering::Relaxed)) {
                    backlog.fetch_add(message.len(), Ordering::Relaxed);
                    sender.send(message).ok();
                }
            }
        });
        events
    }

    pub fn of_session(notifications: Notifications, shared: Arc<Shared>, using: Use) -> Self {
        Self::new(Source::Session { notifications, shared, _using: using })
    }

    fn new(source: Source) -> Self {
        let mut heartbeat = tokio::time::interval_at(tokio::time::Instant::now() + HEARTBEAT, HEARTBEAT);
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { source, heartbeat }
    }

    pub fn poll_next(&mut self, cx: &mut Context) -> Poll<Option<Payload>> {
        let text = |text: &'static str| Some(Bytes::from(text).into());
        let message = match &mut self.source {
            Source::Call { messages, backlog } => messages
                .poll_recv(cx)
                .map(|message| message.inspect(|message| _ = backlog.fetch_sub(message.len(), Ordering::Relaxed))),
            Source::Session { notifications, shared, .. } => match notifications.poll_next(cx) {
                Poll::Pending if shared.connections.stage() >= Stage::Leaving => {
                    self.source = Source::Ended;
                    return Poll::Ready(text("retry: 250\n\n"));
                }
                polled => polled,
            },
            Source::Ended => Poll::Ready(None),
        };
        match message {
            Poll::Ready(message) => Poll::Ready(message.map(Payload::into_event)),
            Poll::Pending => self.heartbeat.poll_tick(cx).map(|_| text(":\n\n")),
        }
    }
}
