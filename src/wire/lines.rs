//! Cuts a stream of bytes into lines.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{Collector, Frame};

/// Room for more frames than this is given back once they have been taken.
const IDLE_FRAMES: usize = 16;

/// All of its state is serialisable, so bytes that were read but not yet used survive an upgrade.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LineFramer {
    partial: Collector,
    ready: VecDeque<Frame>,
}

impl LineFramer {
    pub fn new(max_line: usize) -> Self {
        Self { partial: Collector::new(max_line), ready: VecDeque::new() }
    }

    pub fn set_limit(&mut self, max_line: usize) {
        self.partial.set_limit(max_line);
    }

    /// Whether it holds no line, nor part of one.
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

    /// The next line that is not blank, without its line break.
    pub fn pop(&mut self) -> Option<Frame> {
        if self.ready.is_empty() {
            self.ready.shrink_to(IDLE_FRAMES);
        }
        self.ready.pop_front()
    }
}
