//! The socket as hyper sees it. It replays what was read before a park, and notes how writing goes.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::gateway::connections::{Phase, Status};
use crate::sys::clock;
use crate::sys::pace::Pace;

pub struct Stream {
    socket: TcpStream,
    replay: Bytes,
    status: Arc<Status>,
    writing: Pace,
}

impl Stream {
    pub fn new(socket: TcpStream, replay: Bytes, status: Arc<Status>) -> Self {
        Self { socket, replay, status, writing: Pace::default() }
    }

    pub fn into_parts(self) -> (TcpStream, Bytes) {
        (self.socket, self.replay)
    }
}

impl AsyncRead for Stream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        if self.replay.is_empty() {
            return Pin::new(&mut self.socket).poll_read(cx, buffer);
        }
        let count = self.replay.len().min(buffer.remaining());
        buffer.put_slice(&self.replay.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(mut self: Pin<&mut Self>, cx: &mut Context, slices: &[IoSlice]) -> Poll<io::Result<usize>> {
        let Self { socket, writing, .. } = &mut *self;
        let written = writing.poll_write(cx, socket, slices.iter().map(|slice| &slice[..]));
        let unread_since = &mut self.status.activity.lock().unread_since;
        *unread_since = written.is_pending().then(|| unread_since.unwrap_or_else(clock::now));
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper flushes only once it has written all that it holds.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        if self.status.phase() == Phase::Flushing {
            self.status.enter(Phase::Idle);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
