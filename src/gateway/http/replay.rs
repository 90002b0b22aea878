//! Buffers a call's messages on their way into an event stream, and keeps the latest so that the stream can be resumed.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::gateway::limits;
use crate::gateway::saved::{SavedReplayBuffer, SavedReplayState};
use crate::model::Moment;
use crate::sys::clock;
use crate::wire::{BUDGET, Payload, UNCOUNTED_BYTES};

/// Bounds the bytes that ended calls keep in case their agents come back for them.
static RETAINED_BYTES: Semaphore = Semaphore::const_new(limits::RETAINED_REPLAY_BYTES);
/// Each retained buffer is charged this much beside its messages.
const RETENTION_OVERHEAD_BYTES: usize = 16 << 10;
/// A retained buffer that holds some of the budget for messages checks this often whether that is needed.
const BUDGET_CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub struct ReplayBuffer {
    /// The ids of its events begin with this. A stream that has none cannot be resumed.
    pub stream_id: Option<u64>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    unread: VecDeque<Payload>,
    /// These are the latest messages that were read, which may not have reached the agent.
    read: VecDeque<Payload>,
    unread_bytes: usize,
    read_bytes: usize,
    /// This counts the messages that have been read.
    position: u64,
    ended: Option<Moment>,
    /// Readers are numbered, and only the latest one is served.
    reader: u64,
    waker: Option<Waker>,
}

#[derive(Debug, PartialEq)]
pub enum RewindResult {
    Reader(u64),
    /// The call has ended, and nothing came after that event.
    Exhausted,
    /// The messages after that event are no longer kept.
    Lost,
}

impl ReplayBuffer {
    pub const FIRST_READER: u64 = 0;

    pub fn new(stream_id: Option<u64>) -> Self {
        Self { stream_id, state: Mutex::default() }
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

    /// Keeps the buffer of an ended call alive for a while, if it can be resumed and there is room.
    pub async fn retain(self: Arc<Self>) {
        if self.stream_id.is_none() {
            return;
        }
        let cost = u32::try_from(self.bytes() + RETENTION_OVERHEAD_BYTES).ok();
        let until = self.state.lock().ended.unwrap_or_default() + limits::REPLAY_RETENTION;
        let Some(_room) = cost.and_then(|cost| RETAINED_BYTES.try_acquire_many(cost).ok()) else { return };
        while self.bytes() > UNCOUNTED_BYTES && clock::now() < until {
            tokio::time::sleep(BUDGET_CHECK_INTERVAL).await;
            if !BUDGET.can_spare(self.bytes()) {
                return;
            }
        }
        tokio::time::sleep(until - clock::now()).await;
    }

    fn bytes(&self) -> usize {
        let state = self.state.lock();
        state.unread_bytes + state.read_bytes
    }

    pub fn save(&self) -> SavedReplayBuffer {
        SavedReplayBuffer { stream_id: self.stream_id, state: self.state.lock().save() }
    }

    pub fn restore(SavedReplayBuffer { stream_id, state }: SavedReplayBuffer) -> Weak<Self> {
        let buffer = Arc::new(Self { stream_id, state: Mutex::new(State::restore(state)) });
        tokio::spawn(buffer.clone().retain());
        Arc::downgrade(&buffer)
    }

    /// Gives the next message and the position after it.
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
        if self.stream_id.is_some() {
            state.remember(message.clone());
        }
        Poll::Ready(Some((state.position, message)))
    }

    /// Replaces the reader with a new one that has already received `position` messages.
    pub fn rewind(&self, position: u64) -> RewindResult {
        let mut state = self.state.lock();
        let missed = state.position.checked_sub(position).and_then(|missed| usize::try_from(missed).ok());
        let Some(kept) = missed.and_then(|missed| state.read.len().checked_sub(missed)) else {
            return RewindResult::Lost;
        };
        for message in state.read.split_off(kept).into_iter().rev() {
            state.read_bytes -= message.len();
            state.unread_bytes += message.len();
            state.unread.push_front(message);
        }
        state.position = position;
        state.reader += 1;
        state.waker.take().into_iter().for_each(Waker::wake);
        if state.ended.is_some() && state.unread.is_empty() {
            RewindResult::Exhausted
        } else {
            RewindResult::Reader(state.reader)
        }
    }
}

impl State {
    fn save(&self) -> SavedReplayState {
        SavedReplayState {
            unread: self.unread.iter().cloned().map(Into::into).collect(),
            read: self.read.iter().cloned().map(Into::into).collect(),
            unread_bytes: self.unread_bytes,
            read_bytes: self.read_bytes,
            position: self.position,
            ended: self.ended,
            reader: self.reader,
        }
    }

    fn restore(saved: SavedReplayState) -> Self {
        Self {
            unread: saved.unread.into_iter().map(Into::into).collect(),
            read: saved.read.into_iter().map(Into::into).collect(),
            unread_bytes: saved.unread_bytes,
            read_bytes: saved.read_bytes,
            position: saved.position,
            ended: saved.ended,
            reader: saved.reader,
            waker: None,
        }
    }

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

    fn read(buffer: &ReplayBuffer, reader: u64) -> Vec<u64> {
        let next = || match buffer.poll_next(reader, &Context::from_waker(Waker::noop())) {
            Poll::Ready(Some((position, _))) => Some(position),
            _ => None,
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn a_new_reader_gets_what_came_after_its_event_as_far_back_as_the_bound() {
        let buffer = ReplayBuffer::new(Some(1));
        (0..4).for_each(|_| buffer.record(vec![b'x'; limits::REPLAY_BYTES / 2].into()));
        buffer.end();
        assert_eq!(read(&buffer, ReplayBuffer::FIRST_READER), [1, 2, 3, 4]);
        assert_eq!([buffer.rewind(1), buffer.rewind(5)], [RewindResult::Lost, RewindResult::Lost]);
        assert_eq!(buffer.rewind(2), RewindResult::Reader(1));
        assert_eq!([read(&buffer, ReplayBuffer::FIRST_READER), read(&buffer, 1)], [vec![], vec![3, 4]]);
        assert_eq!(buffer.rewind(4), RewindResult::Exhausted);
    }
}
