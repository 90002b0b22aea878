//! The containers that are open at some place in a JSON text.

use smallvec::SmallVec;

#[derive(Clone, Copy, PartialEq)]
pub enum Container {
    Array,
    Object,
}

/// Keeps the stack of open containers at one bit each.
#[derive(Debug, Default)]
pub struct Nesting {
    depth: usize,
    inner: u64,
    outer: SmallVec<[u64; 1]>,
}

impl Nesting {
    #[inline(always)]
    pub fn push(&mut self, container: Container) {
        if self.depth.is_multiple_of(64) {
            self.outer.push(self.inner);
        }
        self.inner = self.inner << 1 | u64::from(container == Container::Object);
        self.depth += 1;
    }

    #[inline(always)]
    pub fn pop(&mut self) {
        self.depth -= 1;
        self.inner >>= 1;
        if self.depth.is_multiple_of(64) {
            self.inner = self.outer.pop().unwrap_or_default();
        }
    }

    #[inline(always)]
    pub fn innermost(&self) -> Option<Container> {
        (self.depth > 0).then_some(if self.inner & 1 == 1 { Container::Object } else { Container::Array })
    }
}
