//! Drains a child's stderr, or the stdout of a network server, into its log.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::net::unix::pipe;

use super::log::{Log, MAX_LINE_BYTES};
use crate::model::secrets::redact_piece;

const READ_BYTES: usize = 64 << 10;
const FLOOD_PAUSE: Duration = Duration::from_millis(1);
/// A line with no end, such as a prompt, is shown after this.
const UNFINISHED_LINE_WAIT: Duration = Duration::from_secs(1);

/// One pipe from a child.
pub struct Output {
    pipe: pipe::Receiver,
    pub line: Mutex<UnfinishedLine>,
    log: Arc<Log>,
}

/// What the child has written since its last line break.
#[derive(Default)]
pub struct UnfinishedLine {
    /// This part is in the log already. It is kept because a secret may begin in it and end in the rest.
    pub logged: Vec<u8>,
    pub pending: Vec<u8>,
}

impl UnfinishedLine {
    fn take_in(&mut self, mut bytes: &[u8], log: &Log) {
        if let Some(end) = memchr::memchr(b'\n', bytes) {
            self.extend(&bytes[..end]);
            self.log_pending(true, log);
            bytes = &bytes[end + 1..];
        }
        if let Some(end) = memchr::memrchr(b'\n', bytes) {
            log.add_lines(&bytes[..end]);
            bytes = &bytes[end + 1..];
        }
        self.extend(bytes);
    }

    fn extend(&mut self, bytes: &[u8]) {
        let room = MAX_LINE_BYTES.saturating_sub(self.pending.len());
        self.pending.extend_from_slice(&bytes[..bytes.len().min(room)]);
    }

    fn log_pending(&mut self, has_ended: bool, log: &Log) {
        let pending = std::mem::take(&mut self.pending);
        if has_ended && self.logged.is_empty() {
            return log.add_lines(&pending);
        }
        if !pending.is_empty() {
            log.add_lines(redact_piece(&self.logged, &pending, has_ended).as_bytes());
        }
        self.logged.extend(pending);
        let kept = if has_ended { 0 } else { MAX_LINE_BYTES };
        self.logged.drain(..self.logged.len().saturating_sub(kept));
    }
}

impl Output {
    pub fn new(pipe: OwnedFd, log: Arc<Log>) -> io::Result<Self> {
        Ok(Self { pipe: pipe::Receiver::from_owned_fd(pipe)?, line: Mutex::default(), log })
    }

    pub async fn drain(self: Arc<Self>) {
        loop {
            let wait = if self.line.lock().pending.is_empty() { Duration::MAX } else { UNFINISHED_LINE_WAIT };
            if tokio::time::timeout(wait, self.pipe.ready(Interest::READABLE)).await.is_err() {
                self.log_unfinished_line();
                continue;
            }
            match self.pipe.try_io(|| self.read()) {
                Ok(1..) => tokio::time::sleep(FLOOD_PAUSE).await,
                Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
                Ok(0) | Err(_) => return self.log_unfinished_line(),
            }
        }
    }

    /// Takes in at once what the pipe holds.
    pub fn catch_up(&self) {
        let _ = self.read();
        self.log_unfinished_line();
    }

    fn read(&self) -> io::Result<usize> {
        let mut buffer = Vec::with_capacity(READ_BYTES);
        let length = rustix::io::read(&self.pipe, rustix::buffer::spare_capacity(&mut buffer))?;
        self.line.lock().take_in(&buffer, &self.log);
        Ok(length)
    }

    fn log_unfinished_line(&self) {
        self.line.lock().log_pending(false, &self.log);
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
    use crate::model::Secrets;

    #[test]
    fn a_secret_is_masked_in_both_pieces_of_a_line_that_was_logged_before_its_end() {
        let _secrets = Secrets::new(["medlar-0123456789"]);
        let (log, mut line) = (Log::default(), UnfinishedLine::default());
        line.take_in(b"first\nkey medlar-01", &log);
        line.log_pending(false, &log);
        line.take_in(b"23456789 ok\nnext\nlast\n", &log);
        let texts: Vec<_> = log.tail(0, usize::MAX).iter().map(|line| line.text.to_string()).collect();
        assert_eq!(texts, ["first", "key [redacted]", "[redacted] ok", "next", "last"]);
    }
}
