//! Checks a large reply while it arrives, so that little is left to do when its last byte has come.

use bytes::Bytes;

use super::spans::SpanScanner;
use super::{Frame, Message};

/// The scan goes on once this much more has come, so that a writer who drips bytes costs little.
const STEP_BYTES: usize = 16 << 10;
/// A scan that falls this far behind has met an error, or a token too long to try again with every piece.
const MAX_LAG_BYTES: usize = 256 << 10;

/// It only saves time. A message that it cannot follow is left to be scanned whole, which also names its error.
#[derive(Debug, Default)]
pub struct ArrivalCheck {
    scanner: SpanScanner,
    /// The text had this length at the last scan.
    seen: usize,
}

impl ArrivalCheck {
    /// `text` is all that has come so far.
    pub fn advance(&mut self, text: &[u8]) {
        if text.len() >= self.seen + STEP_BYTES {
            self.is_open(text);
        }
    }

    /// Tells whether the text is known to be a sound beginning of a message, and no more.
    pub fn is_open(&mut self, text: &[u8]) -> bool {
        self.seen = text.len();
        self.keeps_up(text) && self.scanner.advance(text)
    }

    pub fn finish(self, bytes: Bytes) -> Frame {
        let message = if self.keeps_up(&bytes) { Message::from_scan(self.scanner, &bytes) } else { None };
        message.map_or(Frame::Whole(bytes), Frame::Checked)
    }

    fn keeps_up(&self, text: &[u8]) -> bool {
        text.len().saturating_sub(self.scanner.position()) <= MAX_LAG_BYTES
    }
}
