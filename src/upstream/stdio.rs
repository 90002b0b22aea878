//! The stdio transport, which has one message on each line of a child's pipes.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::BufMut;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::unix::pipe::{Receiver, Sender};

use super::channel::Channel;
use super::saved::SavedStdio;
use super::{LinkError, LinkErrorKind, room};
use crate::sys::descriptors::Descriptors;
use crate::sys::pace::Pace;
use crate::wire::LineFramer;

/// A pipe holds this much by default.
const READ_BYTES: usize = 64 << 10;
const SLICES_PER_WRITE: usize = 128;
/// We pause this long between reads from a server that floods its stdout with noise.
const FLOOD_PAUSE: Duration = Duration::from_millis(10);
/// When a server pauses this long within a line, we look for a message that it has left without a line break.
const LINE_BREAK_WAIT: Duration = Duration::from_millis(20);
/// When a server closes its stdin, we wait this long for its final output.
const FINAL_OUTPUT_WAIT: Duration = Duration::from_millis(200);
/// A closed link goes on emptying stdout for this long, so that the server can shut down without a broken pipe.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(60);

thread_local! {
    /// All links share this buffer, so that an idle link holds none.
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; READ_BYTES].into());
}

pub struct Stdio {
    stdin: Mutex<Option<Sender>>,
    stdout: Mutex<Option<Receiver>>,
    framer: Mutex<LineFramer>,
}

impl Stdio {
    pub fn new(stdin: OwnedFd, stdout: OwnedFd, framer: LineFramer) -> io::Result<Arc<Self>> {
        let stdin = Mutex::new(Some(Sender::from_owned_fd(stdin)?));
        let stdout = Mutex::new(Some(Receiver::from_owned_fd(stdout)?));
        Ok(Arc::new(Self { stdin, stdout, framer: Mutex::new(framer) }))
    }

    pub fn save(&self, descriptors: &mut Descriptors) -> io::Result<Option<SavedStdio>> {
        let (Some(stdin), Some(stdout)) = (&*self.stdin.lock(), &*self.stdout.lock()) else { return Ok(None) };
        let framer = (&*self.framer.lock()).into();
        Ok(Some(SavedStdio { stdin: descriptors.keep(stdin)?, stdout: descriptors.keep(stdout)?, framer }))
    }

    pub fn restore(saved: SavedStdio, descriptors: &mut Descriptors) -> io::Result<Arc<Self>> {
        Self::new(descriptors.take(saved.stdin)?, descriptors.take(saved.stdout)?, saved.framer.into())
    }

    pub fn start(self: Arc<Self>, channel: &Arc<Channel>) {
        let writer = self.clone();
        let writers_channel = channel.clone();
        channel.spawn(async move {
            let cause = writer.write_all(&writers_channel).await;
            tokio::time::sleep(FINAL_OUTPUT_WAIT).await;
            writers_channel.end_with_error(cause);
        });
        let channel = channel.clone();
        tokio::spawn(async move {
            match channel.ended.run_until_cancelled(self.read_all(&channel)).await {
                Some(cause) => channel.end_with_error(cause),
                None => drop(tokio::time::timeout(DISCARD_TIMEOUT, self.discard_all()).await),
            }
            self.stdout.lock().take();
        });
    }

    pub fn close_stdin(&self) {
        self.stdin.lock().take();
    }

    /// The writer runs after all the callers that were ready when it was woken. Concurrent calls thus share one system
    /// call, and a lone call waits for no timer.
    async fn write_all(&self, channel: &Channel) -> LinkError {
        loop {
            if let Err(error) = poll_fn(|context| self.poll_write(channel, context)).await {
                return LinkErrorKind::Lost.before_delivery(format!("the server closed its stdin: {error}"));
            }
        }
    }

    fn poll_write(&self, channel: &Channel, context: &mut Context) -> Poll<io::Result<()>> {
        let state = &mut *channel.state.lock();
        ready!(state.outbox.poll_filled(context.waker()));
        let mut stdin = self.stdin.lock();
        let stdin = Pin::new(stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?);
        let slices: SmallVec<[IoSlice; SLICES_PER_WRITE]> = state.outbox.slices().take(SLICES_PER_WRITE).collect();
        let written = ready!(stdin.poll_write_vectored(context, &slices))?;
        drop(slices);
        state.outbox.advance(written, |id| state.calls.mark_delivered(id, true));
        Poll::Ready(Ok(()))
    }

    async fn read_all(&self, channel: &Arc<Channel>) -> LinkError {
        let mut pace = Pace::default();
        let mut line_break_wait = LINE_BREAK_WAIT;
        loop {
            self.receive_lines(channel).await;
            if !room::wait_for(|| self.framer.lock().unfinished_line().has_room()).await {
                self.framer.lock().unfinished_line().give_up();
            }
            let mut read = poll_fn(|context| pace.poll(context, |context| self.poll_lines(context, channel)));
            let may_hold_message = self.framer.lock().may_hold_message();
            let early =
                if may_hold_message { tokio::time::timeout(line_break_wait, &mut read).await.ok() } else { None };
            let outcome = match early {
                Some(outcome) => outcome,
                None if may_hold_message && self.framer.lock().end_line_after_message() => {
                    // This server will do so again, and its calls need not wait each time.
                    line_break_wait = Duration::ZERO;
                    continue;
                }
                None => read.await,
            };
            match outcome {
                Ok(0) => break,
                Ok(_) if channel.state.lock().stray_output.is_flood() => tokio::time::sleep(FLOOD_PAUSE).await,
                Ok(_) => {}
                Err(error) => {
                    return LinkErrorKind::Lost.before_delivery(format!("cannot read the server's stdout: {error}"));
                }
            }
        }
        // A line that was cut short by the end of the stream counts as a lost reply, not as an unparsable one.
        self.framer.lock().end_line();
        let last = self.framer.lock().pop();
        if let Some(frame) = last.filter(|frame| !frame.is_cut_short()) {
            channel.receive(frame, None).await;
        }
        LinkErrorKind::Lost.before_delivery("the server closed its stdout")
    }

    async fn receive_lines(&self, channel: &Arc<Channel>) {
        let pop = || self.framer.lock().pop();
        while let Some(frame) = pop() {
            channel.receive(frame, None).await;
        }
    }

    async fn discard_all(&self) {
        *self.framer.lock() = LineFramer::new(0);
        while let Ok(1..) = poll_fn(|context| self.poll_read(context, |_| {})).await {
            tokio::time::sleep(FLOOD_PAUSE).await;
        }
    }

    fn poll_lines(&self, context: &mut Context, channel: &Channel) -> Poll<io::Result<usize>> {
        let mut framer = self.framer.lock();
        framer.set_limit(channel.max_message.get());
        if !framer.is_within_large_line() {
            return self.poll_read(context, |chunk| framer.push(chunk));
        }
        let mut stdout = self.stdout.lock();
        let Some(stdout) = stdout.as_mut() else { return Poll::Ready(Ok(0)) };
        framer.read_in_place(|line| {
            line.reserve(READ_BYTES);
            let mut space = line.limit(READ_BYTES);
            pin!(stdout.read_buf(&mut space)).poll(context)
        })
    }

    fn poll_read(&self, context: &mut Context, mut take: impl FnMut(&[u8])) -> Poll<io::Result<usize>> {
        let mut stdout = self.stdout.lock();
        let Some(stdout) = stdout.as_mut() else { return Poll::Ready(Ok(0)) };
        SCRATCH.with_borrow_mut(|scratch| {
            let mut chunk = ReadBuf::new(scratch);
            ready!(Pin::new(stdout).poll_read(context, &mut chunk))?;
            take(chunk.filled());
            Poll::Ready(Ok(chunk.filled().len()))
        })
    }
}
