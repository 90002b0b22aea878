//! An instance's bounded log, and the pipes that are drained into it.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use chrono::Utc;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::net::unix::pipe;

use crate::clock;
use crate::snapshot::{LogLine, Text, units};
use crate::throttle::Tally;

const MAX_LINES: usize = 1000;
const MAX_BYTES: usize = 256 << 10;
/// More than a `Text` keeps, so that a secret is redacted before it could be cut in two.
const MAX_LINE_BYTES: usize = 16 << 10;
const READ_BYTES: usize = 64 << 10;
/// Cleaning a line costs time that calls need. Past this many in a second, only the end of each read is kept.
const LINES_A_SECOND: usize = 2000;
const LINES_KEPT_IN_A_FLOOD: usize = 8;
const FLOOD_PAUSE: Duration = Duration::from_millis(1);
/// A line with no end, such as a prompt, is shown after this.
const UNFINISHED_LINE_WAIT: Duration = Duration::from_secs(1);
const LAST_WORDS_LINES: usize = 5;
/// What came longer than this before the last line is ordinary chatter.
const LAST_WORDS_SPAN: chrono::TimeDelta = chrono::TimeDelta::seconds(1);

static NEWEST_SEQ: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
pub struct Log(Mutex<Lines>);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Lines {
    lines: VecDeque<LogLine>,
    bytes: usize,
    offered: Tally,
}

impl Lines {
    fn push(&mut self, text: Text) {
        if text.trim().is_empty() {
            return;
        }
        self.bytes += text.len();
        self.lines.push_back(LogLine { seq: NEWEST_SEQ.fetch_add(1, Ordering::Relaxed) + 1, at: Utc::now(), text });
        while self.lines.len() > MAX_LINES || self.bytes > MAX_BYTES {
            self.bytes -= self.lines.pop_front().map_or(self.bytes, |line| line.text.len());
        }
    }

    /// How many of these lines there is time for.
    fn allowance(&mut self, lines: usize) -> usize {
        LINES_A_SECOND.saturating_sub(self.offered.add(clock::now(), lines)).min(lines)
    }
}

impl Log {
    pub fn restore(lines: Lines) -> Self {
        NEWEST_SEQ.fetch_max(lines.lines.back().map_or(0, |line| line.seq), Ordering::Relaxed);
        Self(Mutex::new(lines))
    }

    pub fn save(&self) -> Lines {
        self.0.lock().clone()
    }

    pub fn add_line(&self, line: &[u8]) {
        let mut log = self.0.lock();
        if log.allowance(1) > 0 {
            log.push(Text::from_bytes(&line[..line.len().min(MAX_LINE_BYTES)]));
        }
    }

    fn add_lines(&self, block: &[u8]) {
        let mut log = self.0.lock();
        let count = memchr::memchr_iter(b'\n', block).count() + 1;
        let kept = log.allowance(count).max(LINES_KEPT_IN_A_FLOOD).min(count);
        if kept < count {
            log.push(format!("[{} skipped]", units::count(count - kept, "line")).into());
        }
        let start = memchr::memrchr_iter(b'\n', block).nth(kept - 1).map_or(0, |end| end + 1);
        for line in block[start..].split(|&byte| byte == b'\n') {
            log.push(Text::from_bytes(line[..line.len().min(MAX_LINE_BYTES)].trim_ascii_end()));
        }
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

    /// The last lines that say something. Node and Java end a crash with stack frames, which do not.
    pub fn last_words(&self, after: u64) -> Option<String> {
        let mut lines = self.tail(after, 10 * LAST_WORDS_LINES);
        let end = lines.last()?.at;
        lines.retain(|line| end - line.at <= LAST_WORDS_SPAN);
        let telling = |line: &&str| !line.starts_with("at ") && line.chars().any(char::is_alphanumeric);
        let lines: Vec<_> = lines.iter().map(|line| line.text.trim()).filter(telling).collect();
        let last = &lines[lines.len().saturating_sub(LAST_WORDS_LINES)..];
        let shortened: Vec<_> = last.iter().map(|line| &line[..line.floor_char_boundary(300)]).collect();
        (!last.is_empty()).then(|| shortened.join(" | "))
    }
}

/// One pipe from a child.
pub struct Output {
    pipe: pipe::Receiver,
    unfinished: Mutex<Vec<u8>>,
    log: Arc<Log>,
}

impl Output {
    pub fn new(pipe: OwnedFd, log: Arc<Log>) -> io::Result<Self> {
        Ok(Self { pipe: pipe::Receiver::from_owned_fd(pipe)?, unfinished: Mutex::default(), log })
    }

    pub async fn drain(self: Arc<Self>) {
        loop {
            let patience = if self.unfinished.lock().is_empty() { Duration::MAX } else { UNFINISHED_LINE_WAIT };
            if tokio::time::timeout(patience, self.pipe.ready(Interest::READABLE)).await.is_err() {
                self.finish_line();
                continue;
            }
            match self.pipe.try_io(|| self.read()) {
                Ok(1..) => tokio::time::sleep(FLOOD_PAUSE).await,
                Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
                Ok(0) | Err(_) => return self.finish_line(),
            }
        }
    }

    /// Takes in at once what the pipe holds.
    pub fn catch_up(&self) {
        let _ = self.read();
        self.finish_line();
    }

    fn read(&self) -> io::Result<usize> {
        let mut buffer = Vec::with_capacity(READ_BYTES);
        let length = rustix::io::read(&self.pipe, rustix::buffer::spare_capacity(&mut buffer))?;
        let mut unfinished = self.unfinished.lock();
        let rest = memchr::memrchr(b'\n', &buffer).map_or(&buffer[..], |end| {
            unfinished.extend_from_slice(&buffer[..end]);
            self.log.add_lines(&std::mem::take(&mut *unfinished));
            &buffer[end + 1..]
        });
        let room = MAX_LINE_BYTES.saturating_sub(unfinished.len());
        unfinished.extend_from_slice(&rest[..rest.len().min(room)]);
        Ok(length)
    }

    fn finish_line(&self) {
        let line = std::mem::take(&mut *self.unfinished.lock());
        if !line.is_empty() {
            self.log.add_lines(&line);
        }
    }
}

impl AsFd for Output {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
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
    fn last_words_pass_over_stack_frames_and_earlier_lives() {
        let log = Log::default();
        log.add_lines(b"an earlier life");
        let start = log.newest();
        log.add_lines(format!("Error: no key\r\n{}}}", "    at frame (a.js:1)\n".repeat(12)).as_bytes());
        assert_eq!(log.last_words(start).as_deref(), Some("Error: no key"));
        assert_eq!(log.last_words(log.newest()), None);
    }
}
