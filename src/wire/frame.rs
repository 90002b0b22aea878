//! Gathers one message from pieces, up to a limit and within the budget for all messages.

use bytes::Bytes;

use super::arriving::ArrivalCheck;
use super::budget::{BUDGET, Charge, LARGE_BYTES};
use super::partial::EnvelopeScanner;
use super::scan::Scanner;
use super::spare::{SMALL_BYTES, SPARE_BUFFER};
use super::{Message, PartialEnvelope};

#[derive(Clone, Debug, PartialEq)]
pub enum Frame {
    Whole(Bytes),
    /// This large message from a server was checked as it arrived, and has no `null` in its envelope.
    Checked(Message),
    Dropped(Dropped),
}

/// What is left of a message whose bytes were not kept.
#[derive(Clone, Debug, PartialEq)]
pub struct Dropped {
    pub why: Excess,
    pub envelope: PartialEnvelope,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Excess {
    /// The message is larger than its limit.
    Size,
    /// The budget for all messages had no room for it.
    Budget,
}

impl Frame {
    pub fn bytes(&self) -> Result<&Bytes, &Dropped> {
        match self {
            Self::Whole(bytes) => Ok(bytes),
            Self::Checked(message) => Ok(message.bytes()),
            Self::Dropped(dropped) => Err(dropped),
        }
    }

    /// Tells whether the frame begins a JSON object and does not end it.
    pub fn is_cut_short(&self) -> bool {
        matches!(self, Self::Whole(text) if text.starts_with(b"{") && Scanner::new(text).value().is_err())
    }
}

/// Gives its buffer away with each frame, so that a message is held once and nothing is held between messages.
#[derive(Debug)]
pub struct FrameCollector {
    pub(super) limit: usize,
    /// An agent's message is dropped as soon as it does not fit the budget. A server's is checked as it arrives, and
    /// its reader waits for room.
    is_from_agent: bool,
    pub(super) held: Vec<u8>,
    charge: Charge,
    check: Option<Box<ArrivalCheck>>,
    /// Once a message is dropped, its bytes are only scanned for its id.
    pub(super) overflow: Option<(Excess, Box<EnvelopeScanner>)>,
}

impl FrameCollector {
    pub fn new(limit: usize) -> Self {
        Self { limit, is_from_agent: false, held: Vec::new(), charge: BUDGET.charge(0), check: None, overflow: None }
    }

    pub fn for_agent(self) -> Self {
        Self { is_from_agent: true, ..self }
    }

    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty() && self.overflow.is_none()
    }

    pub fn held(&self) -> &[u8] {
        &self.held
    }

    /// Says why the message is being dropped, if it is.
    pub fn excess(&self) -> Option<Excess> {
        self.overflow.as_ref().map(|(why, _)| *why)
    }

    /// Drops the message at once if it could not be kept at this length.
    pub fn expect_length(&mut self, length: usize) {
        if length > self.limit {
            self.drop_message(Excess::Size);
        } else if self.is_from_agent && !self.charge.fits_request(length) {
            self.give_up();
        }
    }

    /// Tells a server's reader whether to read on.
    pub fn has_room(&mut self) -> bool {
        self.charge.admits_more_reply()
    }

    /// Drops the message for want of room.
    pub fn give_up(&mut self) {
        self.drop_message(Excess::Budget);
    }

    pub fn push(&mut self, piece: &[u8]) {
        if piece.is_empty() {
            return;
        }
        let length = self.held.len() + piece.len();
        self.expect_length(length);
        if let Some((_, scanner)) = &mut self.overflow {
            return scanner.feed(piece);
        }
        if self.held.len() <= SMALL_BYTES && length > SMALL_BYTES {
            let beginning = std::mem::replace(&mut self.held, SPARE_BUFFER.take());
            self.held.extend_from_slice(&beginning);
        } else if self.held.is_empty() {
            // An exact fit becomes `Bytes` with no second allocation.
            self.held.reserve_exact(length);
        }
        self.held.extend_from_slice(piece);
        self.note_growth();
    }

    /// Takes account of bytes that were added to `held`.
    pub(super) fn note_growth(&mut self) {
        if self.held.len() > self.limit {
            return self.drop_message(Excess::Size);
        }
        self.charge.grow_to(self.held.len());
        if self.held.len() >= LARGE_BYTES && !self.is_from_agent {
            self.check.get_or_insert_default().advance(&self.held);
        }
    }

    /// Tells whether the bytes so far are known to be a sound beginning of one message.
    pub(super) fn is_within_message(&mut self) -> bool {
        self.check.as_mut().is_some_and(|check| check.is_open(&self.held))
    }

    /// Gives back the bytes from this offset on.
    pub(super) fn split_off(&mut self, offset: usize) -> Vec<u8> {
        self.check = None;
        self.held.split_off(offset)
    }

    pub fn take(&mut self) -> Frame {
        if let Some((why, scanner)) = self.overflow.take() {
            return Frame::Dropped(Dropped { why, envelope: scanner.finish() });
        }
        let held = std::mem::take(&mut self.held);
        let bytes = if held.len() > SMALL_BYTES { SPARE_BUFFER.lend(held) } else { held.into_boxed_slice().into() };
        let bytes = self.charge.take().attach(bytes);
        match self.check.take() {
            Some(check) => check.finish(bytes),
            None => Frame::Whole(bytes),
        }
    }

    fn drop_message(&mut self, why: Excess) {
        if self.overflow.is_some() {
            return;
        }
        if why == Excess::Budget {
            BUDGET.note_refusal();
        }
        let mut scanner = Box::<EnvelopeScanner>::default();
        scanner.feed(&std::mem::take(&mut self.held));
        self.overflow = Some((why, scanner));
        self.check = None;
        drop(self.charge.take());
    }
}
