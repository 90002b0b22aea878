//! Cuts a stream of bytes into lines.

use std::collections::VecDeque;

use super::{Embedded, Frame, FrameCollector};

/// Capacity beyond this many frames is freed once the queue is empty.
const IDLE_FRAMES: usize = 16;
/// A longer unfinished line is searched only if it ends as a message does, or a slow writer would have it scanned at
/// each of its pauses.
const ALWAYS_SEARCHED_BYTES: usize = 256 << 10;

/// Its whole state can be saved, so bytes that were read but not yet used survive an upgrade.
#[derive(Clone, Debug)]
pub struct LineFramer {
    pub(super) partial: FrameCollector,
    pub(super) ready: VecDeque<Frame>,
}

impl LineFramer {
    pub fn new(max_line: usize) -> Self {
        Self { partial: FrameCollector::new(max_line), ready: VecDeque::new() }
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

    /// Ends the current line, as the end of the stream does.
    pub fn end_line(&mut self) {
        match self.partial.take() {
            Frame::Whole(line) if line.trim_ascii_start().is_empty() => {}
            Frame::Whole(mut line) => {
                line.truncate(line.len() - usize::from(line.ends_with(b"\r")));
                self.ready.push_back(Frame::Whole(line));
            }
            oversized => self.ready.push_back(oversized),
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
        let Some(last) = Embedded::in_unfinished_line(&self.partial.held).messages.pop() else { return false };
        let rest = self.partial.held.split_off(last.end);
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
