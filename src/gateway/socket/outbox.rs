//! What an agent has yet to read.

use std::collections::VecDeque;
use std::io;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use tokio::net::UnixStream;
use tokio::time::{Instant, Interval, MissedTickBehavior};

use crate::gateway::limits;
use crate::sys::pace::Pace;
use crate::wire::Payload;

/// Capacity beyond this many pieces is freed once all are written.
const IDLE_PIECES: usize = 64;
const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Outbox {
    pieces: VecDeque<Bytes>,
    bytes: usize,
    pace: Pace,
    /// The agent has read nothing since this instant.
    stall: Option<(Instant, Interval)>,
}

impl Outbox {
    pub fn len(&self) -> usize {
        self.bytes
    }

    pub fn is_congested(&self) -> bool {
        self.bytes > limits::BACKLOG_BYTES
    }

    pub fn push_line(&mut self, message: impl Into<Payload>) {
        self.push(message.into().into_line());
    }

    pub fn push(&mut self, framed: Payload) {
        self.bytes += framed.len();
        self.pieces.extend(framed.into_pieces());
    }

    pub fn to_vec(&self) -> Vec<u8> {
        self.pieces.iter().map(|piece| &piece[..]).collect::<Vec<_>>().concat()
    }

    pub fn poll_flush(&mut self, stream: &mut UnixStream, cx: &mut Context) -> Poll<io::Result<()>> {
        while self.bytes > 0 {
            let written = ready!(self.pace.poll_write(cx, stream, self.pieces.iter().map(|piece| &piece[..])))?;
            self.advance(written);
        }
        self.pieces.shrink_to(IDLE_PIECES);
        Poll::Ready(Ok(()))
    }

    /// Gives how long the agent has been seen to read nothing, and has the task woken to ask again.
    pub fn poll_stall(&mut self, cx: &mut Context) -> Duration {
        let (since, checks) = self.stall.get_or_insert_with(|| {
            let mut checks = tokio::time::interval_at(Instant::now() + STALL_CHECK_INTERVAL, STALL_CHECK_INTERVAL);
            checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            (Instant::now(), checks)
        });
        while checks.poll_tick(cx).is_ready() {}
        since.elapsed()
    }

    fn advance(&mut self, mut written: usize) {
        self.stall = None;
        self.bytes -= written;
        while let Some(piece) = self.pieces.pop_front_if(|piece| piece.len() <= written) {
            written -= piece.len();
        }
        if let Some(piece) = self.pieces.front_mut() {
            piece.advance(written);
        }
    }
}
