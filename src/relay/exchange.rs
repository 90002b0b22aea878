//! One request's traffic back to its agent: whatever comes first, and then the reply.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::StatusCode;

use super::intake::Request;
use super::outcome::{Answer, Outcome};
use crate::wire::Payload;
use crate::wire::era::Method;

pub type Work = Pin<Box<dyn Future<Output = Outcome> + Send>>;

#[derive(Debug)]
pub enum Outgoing {
    Interim(Payload),
    Reply(Payload, StatusCode),
}

/// Nothing happens until it is polled, and dropping it cancels the request.
pub struct Exchange {
    /// `None` for a message that was refused before it became a request.
    request: Option<Arc<Request>>,
    work: Option<Work>,
    reply: Option<(Payload, StatusCode)>,
}

impl Exchange {
    pub(super) fn new(request: Arc<Request>, work: Work) -> Self {
        Self { request: Some(request), work: Some(work), reply: None }
    }

    pub(super) fn refusing(reply: (Payload, StatusCode)) -> Self {
        Self { request: None, work: None, reply: Some(reply) }
    }

    /// A subscription never ends by itself, and is not work in progress.
    pub fn is_subscription(&self) -> bool {
        self.request.as_ref().is_some_and(|request| request.method == Method::Listen)
    }

    /// Ends with no reply if the agent cancelled the request.
    pub fn poll_next(&mut self, context: &mut Context) -> Poll<Option<Outgoing>> {
        if let Some(request) = &self.request {
            if request.mailbox.is_closed() {
                self.work = None;
            }
            if let Some(Poll::Ready(outcome)) = self.work.as_mut().map(|work| work.as_mut().poll(context)) {
                self.work = None;
                self.reply = match outcome {
                    Ok(Answer::Reply(reply, status)) => Some((reply, status)),
                    Ok(Answer::Deferred) => None,
                    Err(failure) => Some(failure.reply(request.id(), request.era, request.method)),
                };
            }
            match request.mailbox.poll_next(context) {
                Poll::Ready(message) => return Poll::Ready(message.map(Outgoing::Interim)),
                Poll::Pending if self.work.is_some() => return Poll::Pending,
                Poll::Pending => self.release(),
            }
        }
        Poll::Ready(self.reply.take().map(|(reply, status)| Outgoing::Reply(reply, status)))
    }

    fn release(&mut self) {
        if let Some(request) = self.request.take() {
            request.mailbox.abandon();
            request.agent.forget(&request);
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.release();
    }
}
