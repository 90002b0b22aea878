//! Messages that wait for an agent to read them. An agent that does not read loses only its own messages.

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::wire::{BUDGET, Payload, json};

const MAX_MESSAGES: usize = 1024;
const MAX_BYTES: usize = 4 << 20;
/// An agent cannot do without the notifications whose methods end like this.
const NEEDED_METHODS: [&str; 5] = ["/list_changed", "/updated", "/complete", "/cancelled", "/acknowledged"];

#[derive(Default)]
pub struct Mailbox(Mutex<State>);

#[derive(Default)]
struct State {
    queue: VecDeque<Waiting>,
    bytes: usize,
    reader: Option<Waker>,
    closed: bool,
}

struct Waiting {
    message: Payload,
    is_expendable: bool,
}

impl State {
    fn closed() -> Self {
        Self { closed: true, ..Self::default() }
    }

    fn holds_less_than(&self, times_the_bound: usize) -> bool {
        self.queue.len() < times_the_bound * MAX_MESSAGES && self.bytes < times_the_bound * MAX_BYTES
    }

    fn push(&mut self, message: Payload, is_expendable: bool) {
        if !self.closed {
            self.bytes += message.len();
            self.queue.push_back(Waiting { message, is_expendable });
            self.wake();
        }
    }

    fn wake(&self) {
        self.reader.iter().for_each(Waker::wake_by_ref);
    }
}

impl Mailbox {
    /// Queues a message that the agent can do without, such as progress or a log. These are the first to be dropped.
    pub fn send_if_room(&self, message: Payload) {
        let mut state = self.0.lock();
        if state.holds_less_than(1) && BUDGET.can_spare(message.len()) {
            state.push(message, true);
        }
    }

    /// Queues news of a change, unless the same news is already waiting.
    pub fn send_once(&self, message: Payload) {
        let mut state = self.0.lock();
        if state.holds_less_than(2)
            && !state.queue.iter().rev().any(|waiting| waiting.message.pieces() == message.pieces())
        {
            state.push(message, false);
        }
    }

    /// Queues a message that logs and progress must not crowd out, such as a question.
    pub fn send(&self, message: Payload) {
        let mut state = self.0.lock();
        if state.holds_less_than(3) {
            state.push(message, false);
        }
    }

    /// Queues a message that has come through an upgrade.
    pub fn restore(&self, message: Bytes) {
        let method = json::member(&message, "method").and_then(|raw| raw.strip_suffix(b"\"")).unwrap_or_default();
        let is_needed = json::member(&message, "id").is_some()
            || NEEDED_METHODS.iter().any(|ending| method.ends_with(ending.as_bytes()));
        self.0.lock().push(message.into(), !is_needed);
    }

    /// Gives what waits. Of the messages that the agent can do without, it gives only as many as `allowance` has
    /// bytes for, and takes those from it.
    pub fn waiting(&self, allowance: &mut usize) -> Vec<Payload> {
        let mut fits = |message: &Payload| {
            *allowance = allowance.saturating_sub(message.len());
            *allowance > 0
        };
        let state = self.0.lock();
        let kept = state.queue.iter().filter(|waiting| !waiting.is_expendable || fits(&waiting.message));
        kept.map(|waiting| waiting.message.clone()).collect()
    }

    pub fn wake(&self) {
        self.0.lock().wake();
    }

    /// Drops the waiting messages and all later ones, and wakes the reader.
    pub fn close(&self) {
        self.take_over();
    }

    /// Closes this mailbox, and gives a new one that holds its unread messages.
    pub fn take_over(&self) -> Self {
        let old = std::mem::replace(&mut *self.0.lock(), State::closed());
        old.wake();
        Self(Mutex::new(State { reader: None, ..old }))
    }

    /// Closes the mailbox from the reader's side, so nobody needs to be woken.
    pub fn close_quietly(&self) {
        *self.0.lock() = State::closed();
    }

    pub fn is_closed(&self) -> bool {
        self.0.lock().closed
    }

    /// Gives `None` once the mailbox is closed.
    pub fn poll_next(&self, context: &mut Context) -> Poll<Option<Payload>> {
        let mut state = self.0.lock();
        if let Some(Waiting { message, .. }) = state.queue.pop_front() {
            state.bytes -= message.len();
            return Poll::Ready(Some(message));
        }
        if state.closed {
            return Poll::Ready(None);
        }
        if !state.reader.as_ref().is_some_and(|reader| reader.will_wake(context.waker())) {
            state.reader = Some(context.waker().clone());
        }
        Poll::Pending
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain(mailbox: &Mailbox) -> Vec<bytes::Bytes> {
        let mut context = Context::from_waker(Waker::noop());
        let next = || match mailbox.poll_next(&mut context) {
            Poll::Ready(message) => message.map(Payload::into_bytes),
            Poll::Pending => None,
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn a_full_mailbox_drops_logs_but_keeps_one_copy_of_each_change() {
        let mailbox = Mailbox::default();
        (0..3 * MAX_MESSAGES).for_each(|_| mailbox.send_if_room(b"log".to_vec().into()));
        (0..3).for_each(|_| mailbox.send_once(b"changed".to_vec().into()));
        let read = drain(&mailbox);
        assert_eq!((read.len(), read.last().unwrap().as_ref()), (MAX_MESSAGES + 1, b"changed".as_ref()));
    }

    #[test]
    fn past_its_allowance_an_upgrade_keeps_only_changes_and_questions() {
        let log = r#"{"method":"notifications/message"}"#;
        let needed = [r#"{"method":"notifications/tools/list_changed"}"#, r#"{"id":1,"method":"roots/list"}"#];
        let mailbox = Mailbox::default();
        [log, log, needed[0], log, needed[1]].into_iter().for_each(|message| mailbox.restore(message.into()));
        let mut allowance = log.len() + 1;
        let mut saved = || mailbox.waiting(&mut allowance).into_iter().map(Payload::into_bytes).collect::<Vec<_>>();
        assert_eq!(saved(), [log, needed[0], needed[1]]);
        assert_eq!(saved(), needed);
    }

    #[test]
    fn large_messages_fill_it_sooner() {
        let mailbox = Mailbox::default();
        (0..10).for_each(|_| mailbox.send_if_room(vec![b'x'; MAX_BYTES / 2].into()));
        assert_eq!(drain(&mailbox).len(), 2);
    }
}
