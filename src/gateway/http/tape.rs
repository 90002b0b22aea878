//! A call's messages on their way into an event stream, with enough of those already read to resume from.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use crate::gateway::limits;
use crate::model::Moment;
use crate::sys::clock;
use crate::wire::Payload;

/// What ended calls still hold, in case their agents come back for it.
static LINGERING: Semaphore = Semaphore::const_new(limits::LINGERING_BYTES);
/// What a lingering call costs beside its messages.
const LINGERING_OVERHEAD: usize = 16 << 10;

pub struct Tape {
    /// What its events' ids begin with. Only a tape that has one can be resumed.
    pub name: Option<u64>,
    state: Mutex<State>,
}

#[derive(Serialize, Deserialize)]
pub struct SavedTape {
    name: Option<u64>,
    state: State,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct State {
    unread: VecDeque<Payload>,
    /// The last of those that were read, which may not have arrived.
    read: VecDeque<Payload>,
    unread_bytes: usize,
    read_bytes: usize,
    /// How many have been read.
    position: u64,
    ended: Option<Moment>,
    /// Only the latest reader is served.
    reader: u64,
    #[serde(skip)]
    waker: Option<Waker>,
}

#[derive(Debug, PartialEq)]
pub enum Rewound {
    Reader(u64),
    /// The call has ended, and nothing came after that event.
    Exhausted,
    Lost,
}

impl Tape {
    pub const FIRST_READER: u64 = 0;

    pub fn new(name: Option<u64>) -> Self {
        Self { name, state: Mutex::default() }
    }

    pub fn record(&self, message: Payload) {
        let mut state = self.state.lock();
        state.unread_bytes += message.len();
        state.unread.push_back(message);
        state.waker.take().into_iter().for_each(Waker::wake);
    }

    pub fn end(&self) {
        let mut state = self.state.lock();
        state.ended = Some(clock::now());
        state.waker.take().into_iter().for_each(Waker::wake);
    }

    pub fn unread_bytes(&self) -> usize {
        self.state.lock().unread_bytes
    }

    /// Keeps an ended one for a while, if it can be resumed and there is room.
    pub async fn linger(self: Arc<Self>) {
        let cost = u32::try_from(self.bytes() + LINGERING_OVERHEAD).ok().filter(|_| self.name.is_some());
        let until = self.state.lock().ended.unwrap_or_default() + limits::LINGER;
        if let Some(_room) = cost.and_then(|cost| LINGERING.try_acquire_many(cost).ok()) {
            tokio::time::sleep(until - clock::now()).await;
        }
    }

    fn bytes(&self) -> usize {
        let state = self.state.lock();
        state.unread_bytes + state.read_bytes
    }

    pub fn save(&self) -> SavedTape {
        SavedTape { name: self.name, state: self.state.lock().clone() }
    }

    pub fn restore(SavedTape { name, state }: SavedTape) -> Weak<Self> {
        let tape = Arc::new(Self { name, state: Mutex::new(state) });
        tokio::spawn(tape.clone().linger());
        Arc::downgrade(&tape)
    }

    /// The next message, and the position after it.
    pub fn poll_next(&self, reader: u64, cx: &Context) -> Poll<Option<(u64, Payload)>> {
        let mut state = self.state.lock();
        if reader != state.reader || state.ended.is_some() && state.unread.is_empty() {
            return Poll::Ready(None);
        }
        let Some(message) = state.unread.pop_front() else {
            state.waker = Some(cx.waker().clone());
            return Poll::Pending;
        };
        state.unread_bytes -= message.len();
        state.position += 1;
        if self.name.is_some() {
            state.remember(message.clone());
        }
        Poll::Ready(Some((state.position, message)))
    }

    /// Takes the tape from its reader, for a new one that has had this many messages.
    pub fn rewind(&self, position: u64) -> Rewound {
        let mut state = self.state.lock();
        let missed = state.position.checked_sub(position).and_then(|missed| usize::try_from(missed).ok());
        let Some(kept) = missed.and_then(|missed| state.read.len().checked_sub(missed)) else { return Rewound::Lost };
        for message in state.read.split_off(kept).into_iter().rev() {
            state.read_bytes -= message.len();
            state.unread_bytes += message.len();
            state.unread.push_front(message);
        }
        (state.position, state.reader) = (position, state.reader + 1);
        state.waker.take().into_iter().for_each(Waker::wake);
        if state.ended.is_some() && state.unread.is_empty() {
            Rewound::Exhausted
        } else {
            Rewound::Reader(state.reader)
        }
    }
}

impl State {
    fn remember(&mut self, message: Payload) {
        self.read_bytes += message.len();
        self.read.push_back(message);
        while self.read_bytes > limits::REPLAY_BYTES {
            self.read_bytes -= self.read.pop_front().map_or(self.read_bytes, |oldest| oldest.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(tape: &Tape, reader: u64) -> Vec<u64> {
        let next = || match tape.poll_next(reader, &Context::from_waker(Waker::noop())) {
            Poll::Ready(Some((position, _))) => Some(position),
            _ => None,
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn a_new_reader_gets_what_came_after_its_event_as_far_back_as_the_bound() {
        let tape = Tape::new(Some(1));
        (0..4).for_each(|_| tape.record(vec![b'x'; limits::REPLAY_BYTES / 2].into()));
        tape.end();
        assert_eq!(read(&tape, Tape::FIRST_READER), [1, 2, 3, 4]);
        assert_eq!([tape.rewind(1), tape.rewind(5)], [Rewound::Lost, Rewound::Lost]);
        assert_eq!(tape.rewind(2), Rewound::Reader(1));
        assert_eq!([read(&tape, Tape::FIRST_READER), read(&tape, 1)], [vec![], vec![3, 4]]);
        assert_eq!(tape.rewind(4), Rewound::Exhausted);
    }
}
