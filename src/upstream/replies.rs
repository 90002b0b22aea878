//! The stream of what a server sends for one call.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::calls::Next;
use super::channel::Channel;
use super::{LinkError, LinkErrorKind};
use crate::wire::Message;

/// Yields all that a server sends for one call, ending with its reply. Dropping it sooner cancels the call.
pub struct Replies {
    channel: Arc<Channel>,
    id: u64,
    has_ended: bool,
}

impl Replies {
    pub(super) fn new(channel: Arc<Channel>, id: u64) -> Self {
        Self { channel, id, has_ended: false }
    }

    pub fn poll_next(&mut self, context: &mut Context) -> Poll<Result<Message, LinkError>> {
        let next = ready!(self.channel.state.lock().calls.poll(self.id, context.waker()));
        Poll::Ready(match next {
            Some(Next::Interim(message)) => Ok(message),
            Some(Next::Last(result)) => {
                self.has_ended = true;
                result
            }
            None => Err(LinkErrorKind::Lost.after_delivery("the call has already ended")),
        })
    }

    pub async fn next(&mut self) -> Result<Message, LinkError> {
        poll_fn(|context| self.poll_next(context)).await
    }

    /// Skips all but the reply.
    pub async fn reply(mut self) -> Result<Message, LinkError> {
        loop {
            let message = self.next().await?;
            if message.is_reply() {
                return Ok(message);
            }
        }
    }

    /// Tells whether the server may have acted on the call. It is valid only until the result has been taken.
    #[cfg(test)]
    pub fn delivered(&self) -> bool {
        self.channel.state.lock().calls.get(self.id).is_some_and(|call| call.delivered)
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        if !self.has_ended {
            self.channel.cancel(self.id);
        }
    }
}
