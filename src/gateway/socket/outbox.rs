//! What an agent has yet to read.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::AsyncWrite;
use tokio::net::UnixStream;

use crate::gateway::limits;
use crate::wire::Payload;

const PIECES_A_WRITE: usize = 64;

#[derive(Default)]
pub struct Outbox {
    pieces: VecDeque<Bytes>,
    bytes: usize,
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
            let mut slices = [IoSlice::new(&[]); PIECES_A_WRITE];
            for (slice, piece) in slices.iter_mut().zip(&self.pieces) {
                *slice = IoSlice::new(piece);
            }
            let used = self.pieces.len().min(PIECES_A_WRITE);
            let written = ready!(Pin::new(&mut *stream).poll_write_vectored(cx, &slices[..used]))?;
            self.advance(written);
        }
        self.pieces.shrink_to(PIECES_A_WRITE);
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
