//! Keeps a large message from holding the one thread: it moves in slices, and other calls run between them.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use smallvec::SmallVec;
use tokio::io::AsyncWrite;

/// The kernel takes about as long to move this much as a small call takes.
const SLICE_BYTES: usize = 128 << 10;
const PIECES_A_WRITE: usize = 64;

/// The bytes that one reader or writer has moved since it last had to wait.
#[derive(Default)]
pub struct Pace(usize);

impl Pace {
    /// `transfer` reads or writes, and says how many bytes.
    pub fn poll(
        &mut self,
        context: &mut Context,
        transfer: impl FnOnce(&mut Context) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let moved = std::mem::take(&mut self.0);
        if moved >= SLICE_BYTES {
            // Unlike a plain wake, this has the runtime look at all other sockets first.
            ready!(pin!(tokio::task::yield_now()).poll(context));
        }
        let count = ready!(transfer(context))?;
        self.0 = moved + count;
        Poll::Ready(Ok(count))
    }

    /// Writes at most one slice, since a socket would otherwise take megabytes in one system call.
    pub fn poll_write<'a>(
        &mut self,
        context: &mut Context,
        socket: &mut (impl AsyncWrite + Unpin),
        pieces: impl Iterator<Item = &'a [u8]>,
    ) -> Poll<io::Result<usize>> {
        let fitting = pieces.scan(SLICE_BYTES, |room, piece| {
            let part = (*room > 0).then(|| &piece[..piece.len().min(*room)])?;
            *room -= part.len();
            Some(IoSlice::new(part))
        });
        let slices: SmallVec<[IoSlice; PIECES_A_WRITE]> = fitting.take(PIECES_A_WRITE).collect();
        self.poll(context, |context| Pin::new(socket).poll_write_vectored(context, &slices))
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use super::*;

    #[tokio::test]
    async fn another_task_runs_between_the_slices_of_a_large_write() {
        let message = [vec![b'a'; 10], vec![b'b'; 3 * SLICE_BYTES]];
        let (mut pace, mut socket, mut sizes) = (Pace::default(), Vec::new(), Vec::new());
        let neighbour = tokio::spawn(async {});
        for _ in 0..2 {
            let pieces = || message.iter().map(Vec::as_slice);
            let written = poll_fn(|context| pace.poll_write(context, &mut socket, pieces())).await.unwrap();
            sizes.push((written, neighbour.is_finished()));
        }
        assert_eq!(sizes, [(SLICE_BYTES, false), (SLICE_BYTES, true)]);
        assert!(socket[..SLICE_BYTES] == message.concat()[..SLICE_BYTES]);
    }
}
