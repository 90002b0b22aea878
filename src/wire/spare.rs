//! Passes one large message's memory on to the next, since fresh memory costs a page fault for every 4 KiB.

use bytes::Bytes;
use parking_lot::Mutex;

/// Up to this size the allocator reuses memory well enough by itself.
pub const SMALL_BYTES: usize = 32 << 10;
/// A message up to this size is copied out of a buffer that is too large for it. For a larger one the buffer shrinks.
const MAX_COPIED_BYTES: usize = 1 << 20;

pub static SPARE_BUFFER: SpareBuffer = SpareBuffer(Mutex::new(Vec::new()));

/// Keeps the largest buffer that has come back since the last `release`.
#[derive(Default)]
pub struct SpareBuffer(Mutex<Vec<u8>>);

struct Loan {
    buffer: Vec<u8>,
    lender: &'static SpareBuffer,
}

impl SpareBuffer {
    /// Gives an empty buffer, which has capacity if a spare one was at hand.
    pub(super) fn take(&self) -> Vec<u8> {
        std::mem::take(&mut self.0.lock())
    }

    /// The buffer comes back when its bytes are dropped.
    pub(super) fn lend(&'static self, buffer: Vec<u8>) -> Bytes {
        let mut loan = Loan { buffer, lender: self };
        // A message may be kept for long, and must not hold much more than its own size.
        if loan.buffer.len() < loan.buffer.capacity() / 2 {
            if loan.buffer.len() <= MAX_COPIED_BYTES {
                return Bytes::copy_from_slice(&loan.buffer);
            }
            loan.buffer.shrink_to_fit();
        }
        Bytes::from_owner(loan)
    }

    /// The gateway calls this every few seconds, so that an idle process holds nothing.
    pub fn release(&self) {
        drop(self.take());
    }
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut spare = self.lender.0.lock();
        if self.buffer.capacity() > spare.capacity() {
            self.buffer.clear();
            std::mem::swap(&mut self.buffer, &mut spare);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_lent_again_only_when_its_message_is_gone() {
        let spare: &'static SpareBuffer = Box::leak(Box::default());
        let message = spare.lend(vec![b'x'; 1000]);
        let (address, part) = (message.as_ptr(), message.slice(..10));
        drop(message);
        assert_eq!(spare.take().capacity(), 0);
        drop(part);
        drop(spare.lend(vec![b'y'; 100]));
        let buffer = spare.take();
        assert_eq!((buffer.as_ptr(), buffer.len()), (address, 0));
    }

    #[test]
    fn a_short_message_does_not_hold_a_long_buffer_and_a_release_frees_it() {
        let spare: &'static SpareBuffer = Box::leak(Box::default());
        let mut buffer = Vec::with_capacity(1000);
        buffer.extend(b"short");
        let message = spare.lend(buffer);
        assert_eq!((&message[..], spare.0.lock().capacity()), (&b"short"[..], 1000));
        spare.release();
        assert_eq!(spare.take().capacity(), 0);
    }
}
