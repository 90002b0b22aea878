//! Finds what ends a plain run in a JSON string: a quote, a backslash, a control character, or the end of the text.

use wide::u8x16;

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

#[inline(always)]
fn mark(block: &[u8; BLOCK]) -> u64 {
    block.as_chunks().0.iter().rev().fold(0, |marks, &lane| {
        let (lane, all) = (u8x16::from(lane), u8x16::splat);
        let special = lane.simd_eq(all(b'"')) | lane.simd_eq(all(b'\\')) | lane.min(all(b' ' - 1)).simd_eq(lane);
        marks << 16 | u64::from(special.to_bitmask())
    })
}
