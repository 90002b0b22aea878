//! What an agent has yet to read.

use std::collections::VecDeque;
use std::io;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::net::UnixStream;

use crate::gateway::limits;
use crate::sys::pace::Pace;
use crate::wire::Payload;

/// Capacity beyond this many pieces is freed once all are written.
const IDLE_PIECES: usize = 64;

#[derive(Default)]
pub struct Outbox {
    pieces: VecDeque<Bytes>,
    bytes: usize,
    pace: Pace,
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

    fn advance(&mut self, mut written: usize) {
        self.bytes -= written;
        while let Some(piece) = self.pieces.pop_front_if(|piece| piece.len() <= written) {
            written -= piece.len();
        }
        if let Some(piece) = self.pieces.front_mut() {
            piece.advance(written);
        }
    }
}
