//! The calls in flight on one link, and what has arrived for each.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use foldhash::HashMap;
use tokio::task::AbortHandle;

use super::LinkError;
use crate::wire::Message;

/// A call may have this much waiting ahead of its reply. Further notifications are dropped until some of it is read.
pub const MAX_INTERIM_MESSAGES: usize = 1024;
const MAX_INTERIM_BYTES: usize = 4 << 20;
/// Capacity beyond this many calls is freed once the link is idle.
const IDLE_CALLS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    /// This is any request but the kinds below.
    Work,
    /// A `subscriptions/listen` request never ends, and does not count as use of the server.
    Listen,
    Handshake,
    Probe,
    /// The server has not said that it knows this request, so its refusal casts no doubt on the session.
    Guess,
}

impl Purpose {
    pub fn is_cancellable(self) -> bool {
        matches!(self, Self::Work | Self::Listen)
    }
}

/// Tracks one request on a link, from when it is queued until its caller has taken the result.
pub struct PendingCall {
    pub purpose: Purpose,
    /// This is set once the server may have acted on the request.
    pub delivered: bool,
    /// No agent has made this call.
    pub is_our_own: bool,
    /// The server has written what looks like a piece of its reply.
    pub has_broken_reply: bool,
    /// Over HTTP, this task carries the request.
    pub task: Option<AbortHandle>,
    interim: VecDeque<Message>,
    interim_bytes: usize,
    result: Option<Result<Message, LinkError>>,
    waker: Option<Waker>,
}

impl PendingCall {
    /// Queues a message that comes ahead of the reply, or gives it back if there is no room.
    pub fn offer(&mut self, message: Message) -> Result<(), Message> {
        if self.interim.len() >= MAX_INTERIM_MESSAGES || self.interim_bytes >= MAX_INTERIM_BYTES {
            return Err(message);
        }
        self.interim_bytes += message.bytes().len();
        self.interim.push_back(message);
        self.wake();
        Ok(())
    }

    pub fn settle(&mut self, result: Result<Message, LinkError>) {
        self.result = Some(result);
        self.wake();
    }

    pub fn is_open(&self) -> bool {
        self.result.is_none()
    }

    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

pub enum Next {
    Interim(Message),
    Last(Result<Message, LinkError>),
}

#[derive(Default)]
pub struct PendingCalls(HashMap<u64, PendingCall>);

impl PendingCalls {
    pub fn insert(&mut self, id: u64, purpose: Purpose) -> &mut PendingCall {
        let call = PendingCall {
            purpose,
            delivered: false,
            is_our_own: false,
            has_broken_reply: false,
            task: None,
            interim: VecDeque::new(),
            interim_bytes: 0,
            result: None,
            waker: None,
        };
        self.0.entry(id).insert_entry(call).into_mut()
    }

    #[cfg(test)]
    pub fn get(&self, id: u64) -> Option<&PendingCall> {
        self.0.get(&id)
    }

    /// Gives the call if it still waits for its reply.
    pub fn open(&mut self, id: u64) -> Option<&mut PendingCall> {
        self.0.get_mut(&id).filter(|call| call.is_open())
    }

    pub fn all_open(&mut self) -> impl Iterator<Item = (u64, &mut PendingCall)> {
        self.0.iter_mut().filter(|(_, call)| call.is_open()).map(|(&id, call)| (id, call))
    }

    pub fn mark_delivered(&mut self, id: u64, delivered: bool) {
        if let Some(call) = self.open(id) {
            call.delivered = delivered;
        }
    }

    /// Fails the chosen calls for a cause that they share. Each error says whether its own call had been delivered.
    pub fn fail_all(&mut self, cause: &LinkError, chosen: impl Fn(Purpose) -> bool) {
        for (_, call) in self.all_open().filter(|(_, call)| chosen(call.purpose)) {
            if let Some(task) = call.task.take() {
                task.abort();
            }
            let error = LinkError { delivered: call.delivered, ..cause.clone() };
            call.settle(Err(error.for_caller()));
        }
    }

    pub fn remove(&mut self, id: u64) -> Option<PendingCall> {
        let call = self.0.remove(&id);
        if self.0.is_empty() {
            self.0.shrink_to(IDLE_CALLS);
        }
        call
    }

    /// Gives `None` once the call's result has been taken.
    pub fn poll(&mut self, id: u64, waker: &Waker) -> Poll<Option<Next>> {
        let Some(call) = self.0.get_mut(&id) else { return Poll::Ready(None) };
        if let Some(message) = call.interim.pop_front() {
            call.interim_bytes -= message.bytes().len();
            return Poll::Ready(Some(Next::Interim(message)));
        }
        let Some(result) = call.result.take() else {
            if !call.waker.as_ref().is_some_and(|known| known.will_wake(waker)) {
                call.waker = Some(waker.clone());
            }
            return Poll::Pending;
        };
        self.remove(id);
        Poll::Ready(Some(Next::Last(result)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_holds_only_so_many_messages_or_bytes_ahead_of_its_reply() {
        for (bytes, room) in [(30, MAX_INTERIM_MESSAGES), (MAX_INTERIM_BYTES / 64, 64)] {
            let text = r#"{"jsonrpc":"2.0","method":"m"}"#;
            let message = Message::parse((" ".repeat(bytes - text.len()) + text).into()).unwrap();
            let mut calls = PendingCalls::default();
            let call = calls.insert(1, Purpose::Work);
            assert_eq!((0..=room).position(|_| call.offer(message.clone()).is_err()), Some(room));
        }
    }
}
