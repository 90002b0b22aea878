//! A message on its way out, in a few pieces, so that a large one is never copied.

use std::io::IoSlice;

use bytes::{Buf, Bytes, BytesMut};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::saved::SavedBytes;
use super::{BUDGET, Message};

/// From this size on, sharing a piece costs less than copying it.
pub(super) const SHARED_PIECE_BYTES: usize = 8 << 10;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "SavedBytes", into = "SavedBytes")]
pub struct Payload {
    /// No piece is empty.
    pieces: SmallVec<[Bytes; 2]>,
}

impl Payload {
    pub fn len(&self) -> usize {
        self.pieces.iter().map(Bytes::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    pub fn push(&mut self, piece: Bytes) {
        if !piece.is_empty() {
            self.pieces.push(piece);
        }
    }

    pub fn append(&mut self, other: Payload) {
        self.pieces.extend(other.pieces);
    }

    pub fn pieces(&self) -> &[Bytes] {
        &self.pieces
    }

    pub fn into_pieces(self) -> impl Iterator<Item = Bytes> + Send + Sync + 'static {
        self.pieces.into_iter()
    }

    /// This copies the message unless it has only one piece.
    pub fn into_bytes(mut self) -> Bytes {
        if self.pieces.len() > 1 { BUDGET.count(self.pieces.concat()) } else { self.pieces.pop().unwrap_or_default() }
    }

    /// Replaces line breaks with spaces. That is safe because valid JSON has them only between tokens.
    pub fn one_line(mut self) -> Self {
        for piece in self.pieces.iter_mut().filter(|piece| memchr::memchr2(b'\n', b'\r', piece).is_some()) {
            let mut text = BytesMut::from(std::mem::take(piece));
            text.iter_mut().for_each(|byte| *byte = if matches!(byte, b'\n' | b'\r') { b' ' } else { *byte });
            *piece = BUDGET.count(text);
        }
        self
    }

    /// Frames the message for the stdio transport.
    pub fn into_line(self) -> Self {
        let mut line = self.one_line();
        line.push(Bytes::from_static(b"\n"));
        line
    }

    /// Frames the message as a server-sent event.
    pub fn into_event(self) -> Self {
        let mut event = Self::from(Bytes::from_static(b"event: message\ndata: "));
        event.append(self.one_line());
        event.push(Bytes::from_static(b"\n\n"));
        event
    }
}

impl From<Bytes> for Payload {
    fn from(bytes: Bytes) -> Self {
        let mut payload = Self::default();
        payload.push(bytes);
        payload
    }
}

impl From<Vec<u8>> for Payload {
    fn from(bytes: Vec<u8>) -> Self {
        BUDGET.count(bytes).into()
    }
}

impl From<String> for Payload {
    fn from(text: String) -> Self {
        BUDGET.count(text).into()
    }
}

impl From<Message> for Payload {
    fn from(message: Message) -> Self {
        message.bytes().clone().into()
    }
}

impl Buf for Payload {
    fn remaining(&self) -> usize {
        self.len()
    }

    fn chunk(&self) -> &[u8] {
        self.pieces.first().map_or(&[], |piece| piece)
    }

    fn chunks_vectored<'a>(&'a self, slots: &mut [IoSlice<'a>]) -> usize {
        slots.iter_mut().zip(&self.pieces).map(|(slot, piece)| *slot = IoSlice::new(piece)).count()
    }

    fn advance(&mut self, mut count: usize) {
        self.pieces.retain(|piece| {
            let passed = count.min(piece.len());
            piece.advance(passed);
            count -= passed;
            !piece.is_empty()
        });
    }
}
