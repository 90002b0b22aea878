//! What an agent sent, which is one message or a batch, and the stream of what it gets back.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::stream::SelectAll;
use futures_util::{Stream, StreamExt};
use http::{HeaderMap, StatusCode};

use super::error::GatewayError;
use super::limits;
use crate::relay::{Exchange, Outgoing, Peer};
use crate::sys::blocking;
use crate::wire::{self, Kind, Message, PartialEnvelope, Payload, WireError};

pub enum Submission {
    One(Message),
    Batch(Vec<Result<Message, WireError>>),
}

impl Submission {
    /// Parses a large one on another thread.
    pub async fn scan(bytes: Bytes) -> Result<Self, GatewayError> {
        blocking::run_if_large(bytes, Self::parse).await
    }

    pub fn parse(bytes: Bytes) -> Result<Self, GatewayError> {
        match wire::batch(&bytes) {
            Some(elements) => Ok(Self::Batch(elements.take(limits::CALLS + 1).map(Message::parse).collect())),
            None => Ok(Self::One(Message::parse(bytes.clone())?)),
        }
    }

    pub fn message(&self) -> Option<&Message> {
        match self {
            Self::One(message) => Some(message),
            Self::Batch(_) => None,
        }
    }

    /// Gives the largest number of calls that this can begin.
    pub fn calls(&self) -> usize {
        match self {
            Self::One(message) => usize::from(message.kind() == Kind::Request),
            Self::Batch(elements) => elements.len(),
        }
    }

    pub fn request_id(&self) -> Option<&[u8]> {
        self.message().filter(|message| !message.is_reply()).and_then(Message::id)
    }

    /// Counts the calls in this as refused, and gives the error that answers it.
    pub fn reject(&self, peer: &Peer, headers: Option<&HeaderMap>, error: GatewayError) -> GatewayError {
        let record = |message: &Message| peer.record_rejected(message, headers, error.code, &error.message);
        let call = self.message().and_then(record);
        if let Self::Batch(elements) = self {
            elements.iter().flatten().for_each(|message| _ = record(message));
        }
        error.answering(self.request_id()).with_call(call)
    }

    /// Hands this to an agent's peer, which already has `in_flight` calls. Returns `None` if no reply is due.
    pub fn submit(
        self,
        peer: &Peer,
        in_flight: usize,
        headers: Option<&HeaderMap>,
    ) -> Result<Option<ReplyStream>, GatewayError> {
        let invalid = |message| Err(GatewayError::new(StatusCode::BAD_REQUEST, message));
        if self.calls() > limits::CALLS.saturating_sub(in_flight) {
            return Err(self.reject(peer, headers, GatewayError::too_many_calls()));
        }
        match self {
            Self::One(message) => Ok(peer.receive(message, headers).map(ReplyStream::One)),
            Self::Batch(_) if !peer.takes_batches() => {
                invalid("only revision 2025-03-26 has batches; send one message")
            }
            Self::Batch(elements) if elements.is_empty() => invalid("the batch is empty"),
            Self::Batch(elements) => Ok(Batch::begin(elements, peer, headers).map(Box::new).map(ReplyStream::Batch)),
        }
    }
}

/// Yields interim messages, and then a reply unless the agent cancelled. Dropping it cancels its calls.
pub enum ReplyStream {
    One(Exchange),
    Batch(Box<Batch>),
}

impl ReplyStream {
    pub fn is_subscription(&self) -> bool {
        matches!(self, Self::One(exchange) if exchange.is_subscription())
    }
}

impl Stream for ReplyStream {
    type Item = Outgoing;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Outgoing>> {
        match self.get_mut() {
            Self::One(exchange) => Exchange::poll_next(exchange, cx),
            Self::Batch(batch) => batch.poll_next(cx),
        }
    }
}

/// Passes interim messages on as they come, and gathers the replies into one array.
#[derive(Default)]
pub struct Batch {
    streams: SelectAll<ReplyStream>,
    replies: Payload,
}

impl Batch {
    fn begin(elements: Vec<Result<Message, WireError>>, peer: &Peer, headers: Option<&HeaderMap>) -> Option<Self> {
        let mut batch = Self::default();
        for element in elements {
            match element.map_err(GatewayError::from) {
                Ok(message) if message.method() == "initialize" => {
                    let error = GatewayError::new(StatusCode::BAD_REQUEST, "initialize may not be part of a batch");
                    batch.gather(error.answering(message.id()).into());
                }
                Ok(message) => batch.streams.extend(peer.receive(message, headers).map(ReplyStream::One)),
                Err(error) => {
                    error.end_question(peer);
                    batch.gather(error.into());
                }
            }
        }
        (!batch.streams.is_empty() || !batch.replies.is_empty()).then_some(batch)
    }

    fn gather(&mut self, reply: Payload) {
        self.replies.push(Bytes::from_static(if self.replies.is_empty() { b"[" } else { b"," }));
        self.replies.append(reply);
    }

    fn poll_next(&mut self, cx: &mut Context) -> Poll<Option<Outgoing>> {
        loop {
            match ready!(self.streams.poll_next_unpin(cx)) {
                Some(Outgoing::Reply(reply, _)) => self.gather(reply),
                Some(interim) => return Poll::Ready(Some(interim)),
                None if self.replies.is_empty() => return Poll::Ready(None),
                None => {
                    self.replies.push(Bytes::from_static(b"]"));
                    return Poll::Ready(Some(Outgoing::Reply(std::mem::take(&mut self.replies), StatusCode::OK)));
                }
            }
        }
    }
}

/// Decides whether to send a message to an agent that has `backlog` bytes still to read. An agent that lags loses
/// notifications, but never a question or a reply. Its calls go on meanwhile, since otherwise they would time out and
/// count against the server.
pub fn deliverable(outgoing: Outgoing, backlog: usize) -> Option<Payload> {
    match outgoing {
        Outgoing::Interim(payload) if backlog > limits::BACKLOG_BYTES => {
            let bytes = payload.into_bytes();
            PartialEnvelope::of(&bytes).id.map(|_| bytes.into())
        }
        Outgoing::Interim(payload) | Outgoing::Reply(payload, _) => Some(payload),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_backlog_an_agent_loses_notifications_and_keeps_questions() {
        let is_sent = |text: &str, backlog| deliverable(Outgoing::Interim(text.to_owned().into()), backlog).is_some();
        let (notification, question) = (r#"{"method":"m","params":{"id":1}}"#, r#"{"method":"m","id":1}"#);
        assert!(is_sent(notification, limits::BACKLOG_BYTES) && !is_sent(notification, limits::BACKLOG_BYTES + 1));
        assert!(is_sent(question, limits::BACKLOG_BYTES + 1));
    }
}
