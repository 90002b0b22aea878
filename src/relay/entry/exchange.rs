//! Carries one request's messages back to its agent: first any progress, logs and questions, and then the reply.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::StatusCode;

use crate::relay::state::{Answer, Request, Result};
use crate::wire::Payload;
use crate::wire::era::Method;

pub type Work = Pin<Box<dyn Future<Output = Result<Answer>> + Send>>;

#[derive(Debug)]
pub enum Outgoing {
    Interim(Payload),
    Reply(Payload, StatusCode),
}

/// A request makes progress only while its exchange is polled. Dropping the exchange cancels the request.
pub struct Exchange {
    /// This is `None` for a message that failed its checks, and once the request has ended.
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

    /// The exchange ends with no reply if the agent has cancelled the request.
    pub fn poll_next(&mut self, context: &mut Context) -> Poll<Option<Outgoing>> {
        if let Some(request) = &self.request {
            if request.mailbox.is_closed() {
                self.work = None;
            }
            if let Some(Poll::Ready(result)) = self.work.as_mut().map(|work| work.as_mut().poll(context)) {
                self.work = None;
                self.reply = reply_to(request, result);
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
            request.mailbox.close_quietly();
            request.agent.remove_request(&request);
        }
    }
}

/// Every request that passed its checks and was not cancelled ends here, exactly once.
fn reply_to(request: &Request, result: Result<Answer>) -> Option<(Payload, StatusCode)> {
    match result {
        Ok(Answer::Reply(reply, status)) => Some((reply, status)),
        Ok(Answer::Deferred) => None,
        Err(error) => {
            log::debug!("{} from {} has failed: {}", request.method_label(), request.agent, error.summary());
            Some(error.reply(request.id(), request.era, request.method))
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.release();
    }
}
