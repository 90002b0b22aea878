//! Finds what ends a plain run in a JSON string: a quote, a backslash, a control character, or the end of the text.

const BLOCK: usize = 64;

/// One block is examined at once, and serves all the short strings in it.
#[derive(Clone, Copy, Default)]
pub struct Specials {
    start: usize,
    /// A bit for each special byte of the block.
    marks: u64,
}

impl Specials {
    /// The offset of the first special byte from `at` on. `text` must be the same each time.
    #[inline(always)]
    pub fn next(&mut self, text: &[u8], at: usize) -> usize {
        let offset = at.wrapping_sub(self.start);
        let ahead = if offset < BLOCK { self.marks >> offset } else { 0 };
        if ahead != 0 {
            return at + ahead.trailing_zeros() as usize;
        }
        *self = Self::first_marked(text, at);
        self.start + self.marks.trailing_zeros() as usize
    }

    #[inline(never)]
    fn first_marked(text: &[u8], mut start: usize) -> Self {
        let (blocks, tail) = text.get(start..).unwrap_or_default().as_chunks();
        for block in blocks {
            match mark(block) {
                0 => start += BLOCK,
                marks => return Self { start, marks },
            }
        }
        // Zeros are special, and at least one is left.
        let mut padded = [0; BLOCK];
        padded[..tail.len()].copy_from_slice(tail);
        Self { start, marks: mark(&padded) }
    }
}

/// The loop has no branch, so that the compiler turns it into vector instructions.
#[inline(always)]
fn mark(block: &[u8; BLOCK]) -> u64 {
    /// Multiplying by this gathers the lowest bit of each of a word's bytes into its top byte.
    const GATHER: u64 = 0x0102_0408_1020_4080;
    let mut flags = [0; BLOCK];
    for (flag, &byte) in flags.iter_mut().zip(block) {
        *flag = u8::from((byte == b'"') | (byte == b'\\') | (byte < b' '));
    }
    let words = flags.as_chunks().0.iter().rev();
    words.fold(0, |marks, &word| marks << 8 | u64::from_le_bytes(word).wrapping_mul(GATHER) >> 56)
}
