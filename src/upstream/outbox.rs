//! Messages that wait for a server to read them, on the transports that have one stream for all.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::task::{Poll, Waker};

use bytes::Buf;

use crate::wire::Payload;

/// With this much unread, a server is sent no more. One message of any size always fits.
pub const MAX_OUTBOX_BYTES: usize = 64 << 20;
/// This bounds answers and notifications, which a server can provoke. Calls are bounded by their callers.
pub const MAX_ONE_WAY_MESSAGES: usize = 4096;
/// Capacity beyond this many messages is freed once all are written.
const IDLE_MESSAGES: usize = 32;

struct Entry {
    /// This names the call that the message begins, until its first byte is written.
    call: Option<u64>,
    payload: Payload,
}

#[derive(Default)]
pub struct Outbox {
    queue: VecDeque<Entry>,
    bytes: usize,
    writer: Option<Waker>,
}

impl Outbox {
    /// Queues a message, or returns false if there is no room.
    pub fn push(&mut self, call: Option<u64>, payload: Payload) -> bool {
        let fits = self.bytes < MAX_OUTBOX_BYTES && (call.is_some() || self.queue.len() < MAX_ONE_WAY_MESSAGES);
        if fits && !payload.is_empty() {
            self.bytes += payload.len();
            self.queue.push_back(Entry { call, payload });
            if let Some(writer) = self.writer.take() {
                writer.wake();
            }
        }
        fits
    }

    /// Takes back a call of which nothing has been written.
    pub fn withdraw(&mut self, call: u64) {
        let index = self.queue.iter().position(|entry| entry.call == Some(call));
        self.bytes -= index.and_then(|index| self.queue.remove(index)).map_or(0, |entry| entry.payload.len());
    }

    pub fn poll_filled(&mut self, writer: &Waker) -> Poll<()> {
        if !self.queue.is_empty() {
            return Poll::Ready(());
        }
        self.queue.shrink_to(IDLE_MESSAGES);
        self.writer = Some(writer.clone());
        Poll::Pending
    }

    pub fn pop(&mut self) -> Option<(Option<u64>, Payload)> {
        let Entry { call, payload } = self.queue.pop_front()?;
        self.bytes -= payload.len();
        Some((call, payload))
    }

    pub fn slices(&self) -> impl Iterator<Item = IoSlice<'_>> {
        self.queue.iter().flat_map(|entry| entry.payload.pieces()).map(|piece| IoSlice::new(piece))
    }

    /// Drops the bytes that were written, and reports each call whose first byte was among them.
    pub fn advance(&mut self, mut written: usize, mut begun: impl FnMut(u64)) {
        self.bytes -= written;
        while written > 0
            && let Some(entry) = self.queue.front_mut()
        {
            if let Some(call) = entry.call.take() {
                begun(call);
            }
            let length = entry.payload.len();
            if written < length {
                return entry.payload.advance(written);
            }
            written -= length;
            self.queue.pop_front();
        }
    }
}
