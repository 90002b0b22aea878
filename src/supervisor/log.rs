//! An instance's bounded log.

use std::collections::VecDeque;

use std::sync::atomic::{AtomicU64, Ordering};

use chrono::Utc;
use parking_lot::Mutex;

use crate::model::{Text, secrets, units};
use crate::snapshot::LogLine;
use crate::sys::clock;
use crate::sys::throttle::Tally;

const MAX_LINES: usize = 1000;
const MAX_BYTES: usize = 256 << 10;
/// This is more than a `Text` keeps, so that a secret is redacted before it could be cut in two.
pub const MAX_LINE_BYTES: usize = 16 << 10;

/// Cleaning a line costs time that calls need. Past this many in a second, only the end of each read is kept.
const LINES_A_SECOND: usize = 2000;
const LINES_KEPT_IN_A_FLOOD: usize = 8;

const CAUSE_LINES: usize = 5;
/// What came longer than this before the last line is ordinary chatter.
const CAUSE_SPAN: chrono::TimeDelta = chrono::TimeDelta::seconds(1);

static NEWEST_SEQ: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
pub struct Log(Mutex<Lines>);

#[derive(Default)]
struct Lines {
    lines: VecDeque<LogLine>,
    bytes: usize,
    offered: Tally,
}

impl Lines {
    fn push(&mut self, text: Text) {
        if text.trim().is_empty() {
            return;
        }
        self.append(LogLine { seq: NEWEST_SEQ.fetch_add(1, Ordering::Relaxed) + 1, at: Utc::now(), text });
    }

    fn append(&mut self, line: LogLine) {
        self.bytes += line.text.len();
        self.lines.push_back(line);
        while self.lines.len() > MAX_LINES || self.bytes > MAX_BYTES {
            self.bytes -= self.lines.pop_front().map_or(self.bytes, |line| line.text.len());
        }
    }

    /// Says how many of these lines there is time for.
    fn allowance(&mut self, lines: usize) -> usize {
        LINES_A_SECOND.saturating_sub(self.offered.add(clock::now(), lines)).min(lines)
    }
}

fn cleaned(line: &[u8]) -> Text {
    match line.get(..MAX_LINE_BYTES) {
        // The cut may fall inside a secret.
        Some(cut) => secrets::redact_piece(b"", cut, false).into(),
        None => Text::from_bytes(line.trim_ascii_end()),
    }
}

impl Log {
    pub fn restore(lines: VecDeque<LogLine>) -> Self {
        NEWEST_SEQ.fetch_max(lines.back().map_or(0, |line| line.seq), Ordering::Relaxed);
        let bytes = lines.iter().map(|line| line.text.len()).sum();
        Self(Mutex::new(Lines { lines, bytes, offered: Tally::default() }))
    }

    pub fn add_line(&self, line: &[u8]) {
        let mut log = self.0.lock();
        if log.allowance(1) > 0 {
            log.push(cleaned(line));
        }
    }

    pub fn add_lines(&self, block: &[u8]) {
        let mut log = self.0.lock();
        let count = memchr::memchr_iter(b'\n', block).count() + 1;
        let kept = log.allowance(count).max(LINES_KEPT_IN_A_FLOOD).min(count);
        if kept < count {
            log.push(format!("[{} skipped]", units::count(count - kept, "line")).into());
        }
        let start = memchr::memrchr_iter(b'\n', block).nth(kept - 1).map_or(0, |end| end + 1);
        for line in block[start..].split(|&byte| byte == b'\n') {
            log.push(cleaned(line));
        }
    }

    /// Takes in the lines of another log that this one lacks, each in its place.
    pub fn absorb(&self, other: &Self) {
        let mut lines = other.tail(0, usize::MAX);
        let mut log = self.0.lock();
        lines.extend(log.lines.drain(..));
        lines.sort_by_key(|line| line.seq);
        lines.dedup_by_key(|line| line.seq);
        log.bytes = 0;
        lines.into_iter().for_each(|line| log.append(line));
    }

    pub fn newest(&self) -> u64 {
        self.0.lock().lines.back().map_or(0, |line| line.seq)
    }

    /// The newest `limit` lines that follow `after`, oldest first.
    pub fn tail(&self, after: u64, limit: usize) -> Vec<LogLine> {
        let log = self.0.lock();
        let first = log.lines.partition_point(|line| line.seq <= after).max(log.lines.len().saturating_sub(limit));
        log.lines.range(first..).cloned().collect()
    }

    /// Gives the last lines that say something. Node and Java end a crash with stack frames, which do not.
    pub fn last_lines(&self, after: u64) -> Option<String> {
        let mut lines = self.tail(after, 10 * CAUSE_LINES);
        let end = lines.last()?.at;
        lines.retain(|line| end - line.at <= CAUSE_SPAN);
        let telling = |line: &&str| !line.starts_with("at ") && line.chars().any(char::is_alphanumeric);
        let lines: Vec<_> = lines.iter().map(|line| line.text.trim()).filter(telling).collect();
        let last = &lines[lines.len().saturating_sub(CAUSE_LINES)..];
        let shortened: Vec<_> = last.iter().map(|line| &line[..line.floor_char_boundary(300)]).collect();
        (!last.is_empty()).then(|| shortened.join(" | "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts(log: &Log) -> Vec<String> {
        log.tail(0, usize::MAX).iter().map(|line| line.text.to_string()).collect()
    }

    #[test]
    fn a_flood_is_bounded_and_its_end_is_kept() {
        let log = Log::default();
        for _ in 0..200 {
            log.add_lines(format!("{}the end", "some noise\n".repeat(5000)).as_bytes());
        }
        let texts = texts(&log);
        assert!(texts.len() <= MAX_LINES && texts.iter().any(|text| text.ends_with("lines skipped]")));
        assert_eq!(texts.last().map(String::as_str), Some("the end"));
    }

    #[test]
    fn the_last_lines_pass_over_stack_frames_and_earlier_lives() {
        let log = Log::default();
        log.add_lines(b"an earlier life");
        let start = log.newest();
        log.add_lines(format!("Error: no key\r\n{}}}", "    at frame (a.js:1)\n".repeat(12)).as_bytes());
        assert_eq!(log.last_lines(start).as_deref(), Some("Error: no key"));
        assert_eq!(log.last_lines(log.newest()), None);
    }
}
