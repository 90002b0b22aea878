//! Gathers one message from pieces, up to a limit.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Remains;
use super::remains::Salvage;
use super::scan::Scanner;
use super::spare::{SMALL_BYTES, SPARE};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Frame {
    Whole(#[serde(with = "super::saved_bytes")] Bytes),
    Oversized(Remains),
}

impl Frame {
    /// Whether it begins a JSON object and does not end it.
    pub fn is_cut_short(&self) -> bool {
        matches!(self, Self::Whole(text) if text.starts_with(b"{") && Scanner::new(text).value().is_err())
    }
}

/// Hands its buffer over with each frame, so a message is held once and nothing is held between messages.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Collector {
    limit: usize,
    #[serde(with = "super::saved_bytes")]
    held: Vec<u8>,
    overflow: Option<Box<Salvage>>,
}

impl Collector {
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
            let salvage = self.overflow.get_or_insert_default();
            salvage.feed(&std::mem::take(&mut self.held));
            salvage.feed(piece);
        } else if self.held.len() <= SMALL_BYTES && length > SMALL_BYTES {
            let beginning = std::mem::replace(&mut self.held, SPARE.take());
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
            Some(salvage) => Frame::Oversized(salvage.finish()),
            None if held.len() > SMALL_BYTES => Frame::Whole(SPARE.lend(held)),
            None => Frame::Whole(held.into_boxed_slice().into()),
        }
    }
}
