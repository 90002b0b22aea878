//! Gathers one message from pieces, up to a limit.

use bytes::Bytes;

use super::PartialEnvelope;
use super::partial::EnvelopeScanner;
use super::scan::Scanner;
use super::spare::{SMALL_BYTES, SPARE_BUFFER};

#[derive(Clone, Debug, PartialEq)]
pub enum Frame {
    Whole(Bytes),
    Oversized(PartialEnvelope),
}

impl Frame {
    /// Tells whether the frame begins a JSON object and does not end it.
    pub fn is_cut_short(&self) -> bool {
        matches!(self, Self::Whole(text) if text.starts_with(b"{") && Scanner::new(text).value().is_err())
    }
}

/// Gives its buffer away with each frame, so that a message is held once and nothing is held between messages.
#[derive(Clone, Debug)]
pub struct FrameCollector {
    pub(super) limit: usize,
    pub(super) held: Vec<u8>,
    /// Once the limit is passed, bytes are only scanned for the message's id and are not kept.
    pub(super) overflow: Option<Box<EnvelopeScanner>>,
}

impl FrameCollector {
    pub fn new(limit: usize) -> Self {
        Self { limit, held: Vec::new(), overflow: None }
    }

    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty() && !self.is_oversized()
    }

    pub fn is_oversized(&self) -> bool {
        self.overflow.is_some()
    }

    pub fn push(&mut self, piece: &[u8]) {
        let length = self.held.len() + piece.len();
        if self.is_oversized() || length > self.limit {
            let scanner = self.overflow.get_or_insert_default();
            scanner.feed(&std::mem::take(&mut self.held));
            scanner.feed(piece);
        } else if self.held.len() <= SMALL_BYTES && length > SMALL_BYTES {
            let beginning = std::mem::replace(&mut self.held, SPARE_BUFFER.take());
            self.held.extend_from_slice(&beginning);
            self.held.extend_from_slice(piece);
        } else if self.held.is_empty() {
            // An exact fit becomes `Bytes` with no second allocation.
            self.held = piece.to_vec();
        } else {
            self.held.extend_from_slice(piece);
        }
    }

    pub fn take(&mut self) -> Frame {
        let held = std::mem::take(&mut self.held);
        match self.overflow.take() {
            Some(scanner) => Frame::Oversized(scanner.finish()),
            None if held.len() > SMALL_BYTES => Frame::Whole(SPARE_BUFFER.lend(held)),
            None => Frame::Whole(held.into_boxed_slice().into()),
        }
    }
}
