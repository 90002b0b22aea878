//! Finds what ends a plain run in a JSON string: a quote, a backslash, a control character, or the end of the text.

const BLOCK: usize = 64;

/// One block is examined at once, and serves all the short strings in it.
#[derive(Clone, Copy, Default)]
pub struct Specials {
    start: usize,
    /// This has a bit set for each special byte of the block.
    marks: u64,
}

impl Specials {
    /// Gives the offset of the first special byte from `at` on. `text` must be the same each time.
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
        // The tail is padded with at least one zero, which is special and so marks the end of the text.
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
    let words = flags.as_chunks().0.iter().rev().map(|&word| u64::from_le_bytes(word));
    // Most blocks of a long string hold nothing special, and need no multiplications.
    if words.clone().fold(0, |any, word| any | word) == 0 {
        return 0;
    }
    words.fold(0, |marks, word| marks << 8 | word.wrapping_mul(GATHER) >> 56)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_is_marked_in_its_own_place_whatever_surrounds_it() {
        for filler in [b'x', b'"'] {
            for place in 0..BLOCK {
                for byte in 0..=u8::MAX {
                    let mut block = [filler; BLOCK];
                    block[place] = byte;
                    let special = (0..BLOCK).filter(|&at| matches!(block[at], b'"' | b'\\' | ..b' '));
                    assert_eq!(mark(&block), special.map(|at| 1 << at).sum::<u64>(), "{byte} at {place}");
                }
            }
        }
    }
}
