//! Cuts a stream of bytes into lines.

use std::collections::VecDeque;

use super::{Embedded, Frame, FrameCollector, LARGE_BYTES};

/// Capacity beyond this many frames is freed once the queue is empty.
const IDLE_FRAMES: usize = 16;
/// A longer unfinished line is searched only if it ends as a message does, or a slow writer would have it scanned at
/// each of its pauses.
const ALWAYS_SEARCHED_BYTES: usize = 256 << 10;

/// Its whole state can be saved, so bytes that were read but not yet used survive an upgrade.
#[derive(Debug)]
pub struct LineFramer {
    pub(super) partial: FrameCollector,
    pub(super) ready: VecDeque<Frame>,
}

impl LineFramer {
    pub fn new(max_line: usize) -> Self {
        Self { partial: FrameCollector::new(max_line), ready: VecDeque::new() }
    }

    pub fn for_agent(self) -> Self {
        Self { partial: self.partial.for_agent(), ..self }
    }

    pub fn unfinished_line(&mut self) -> &mut FrameCollector {
        &mut self.partial
    }

    pub fn set_limit(&mut self, max_line: usize) {
        self.partial.set_limit(max_line);
    }

    /// It is empty when it holds neither a line nor part of one.
    pub fn is_empty(&self) -> bool {
        self.ready.is_empty() && self.partial.is_empty()
    }

    /// Takes what was read. Callers `pop` every line before they read again, which bounds the queue.
    pub fn push(&mut self, mut chunk: &[u8]) {
        while let Some(end) = memchr::memchr(b'\n', chunk) {
            self.partial.push(&chunk[..end]);
            self.end_line();
            chunk = &chunk[end + 1..];
        }
        self.partial.push(chunk);
    }

    /// Tells whether a large line is under way, which `read_in_place` can go on with.
    pub fn is_within_large_line(&self) -> bool {
        self.partial.held.len() >= LARGE_BYTES
    }

    /// Lets `read` append to a server's unfinished line, which saves a copy of it.
    pub fn read_in_place<T>(&mut self, read: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let held = &mut self.partial.held;
        let before = held.len();
        let outcome = read(held);
        let rest = memchr::memchr(b'\n', &held[before..]).map(|end| held.split_off(before + end));
        self.partial.note_growth();
        self.push(&rest.unwrap_or_default());
        outcome
    }

    /// Ends the current line, as the end of the stream does.
    pub fn end_line(&mut self) {
        self.partial.held.pop_if(|byte| *byte == b'\r');
        match self.partial.take() {
            Frame::Whole(line) if line.trim_ascii_start().is_empty() => {}
            frame => self.ready.push_back(frame),
        }
    }

    /// Tells whether `end_line_after_message` could find anything.
    pub fn may_hold_message(&self) -> bool {
        let held = &self.partial.held;
        !held.is_empty() && (held.len() <= ALWAYS_SEARCHED_BYTES || matches!(held.trim_ascii_end(), [.., b'}' | b']']))
    }

    /// Ends the current line after its last whole message, for a writer that sends no line break. Returns true if there
    /// was one.
    pub fn end_line_after_message(&mut self) -> bool {
        if self.partial.is_within_message() {
            return false;
        }
        let Some(last) = Embedded::in_unfinished_line(&self.partial.held).messages.pop() else { return false };
        let rest = self.partial.split_off(last.end);
        self.end_line();
        self.partial.push(&rest);
        true
    }

    /// Takes the next line that is not blank, without its line break.
    pub fn pop(&mut self) -> Option<Frame> {
        if self.ready.is_empty() {
            self.ready.shrink_to(IDLE_FRAMES);
        }
        self.ready.pop_front()
    }
}
