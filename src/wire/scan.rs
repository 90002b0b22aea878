//! JSON's grammar, checked in one pass with no recursion, so that no depth of nesting is too deep.

use std::ops::Range;

use smallvec::SmallVec;

/// The offset of the first byte that breaks the grammar.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SyntaxError(pub usize);

type Scanned<T> = Result<T, SyntaxError>;

#[derive(Clone)]
pub struct Scanner<'a> {
    text: &'a [u8],
    at: usize,
}

pub fn is_space(byte: u8) -> bool {
    byte <= b' ' && matches!(byte, b' ' | b'\t' | b'\n' | b'\r')
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { text, at: 0 }
    }

    pub fn position(&self) -> usize {
        self.at
    }

    pub fn slice(&self, span: Range<usize>) -> &'a [u8] {
        self.text.get(span).unwrap_or_default()
    }

    /// Skips white space and shows the byte that follows it.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<u8> {
        loop {
            match self.current() {
                Some(byte) if is_space(byte) => self.at += 1,
                other => return other,
            }
        }
    }

    #[inline(always)]
    pub fn accept(&mut self, token: u8) -> bool {
        // Most JSON has no white space, and a predicted branch does not make the next read wait for this one.
        if self.current() != Some(token) && self.peek() != Some(token) {
            return false;
        }
        self.at += 1;
        true
    }

    #[inline(always)]
    pub fn expect(&mut self, token: u8) -> Scanned<()> {
        self.accept(token).then_some(()).ok_or(SyntaxError(self.at))
    }

    pub fn end(&mut self) -> Scanned<()> {
        self.peek().is_none().then_some(()).ok_or(SyntaxError(self.at))
    }

    /// Passes a member's key and colon, and gives the key with its quotes.
    #[inline(always)]
    pub fn key(&mut self) -> Scanned<&'a [u8]> {
        self.expect(b'"')?;
        let start = self.at - 1;
        self.string_body()?;
        let key = self.slice(start..self.at);
        self.expect(b':')?;
        Ok(key)
    }

    /// Passes one whole value.
    pub fn value(&mut self) -> Scanned<Range<usize>> {
        self.peek();
        // On a copy that no call can see, with every step inlined, the position stays in a register.
        let mut local = self.clone();
        let mut open = Nesting::default();
        while local.descend(&mut open)? || local.advance_to_sibling(&mut open)? {}
        Ok(std::mem::replace(&mut self.at, local.at)..local.at)
    }

    /// Passes the start of a value. True if that opened a container, whose first value is now due.
    #[inline(always)]
    fn descend(&mut self, open: &mut Nesting) -> Scanned<bool> {
        let (container, closer) = match self.peek() {
            Some(b'{') => (Container::Object, b'}'),
            Some(b'[') => (Container::Array, b']'),
            _ => return self.scalar().map(|()| false),
        };
        self.at += 1;
        if self.accept(closer) {
            return Ok(false);
        }
        open.push(container);
        if container == Container::Object {
            self.key()?;
        }
        Ok(true)
    }

    /// Closes containers until another value is due. False when the outermost one has closed.
    #[inline(always)]
    fn advance_to_sibling(&mut self, open: &mut Nesting) -> Scanned<bool> {
        while let Some(container) = open.innermost() {
            match (container, self.accept(b',')) {
                (Container::Object, true) => return self.key().map(|_| true),
                (Container::Array, true) => return Ok(true),
                (Container::Object, false) => self.expect(b'}')?,
                (Container::Array, false) => self.expect(b']')?,
            }
            open.pop();
        }
        Ok(false)
    }

    #[inline(always)]
    fn scalar(&mut self) -> Scanned<()> {
        match self.current() {
            Some(b'"') => {
                self.at += 1;
                self.string_body()
            }
            Some(b't') => self.literal(b"true"),
            Some(b'f') => self.literal(b"false"),
            Some(b'n') => self.literal(b"null"),
            _ => self.number(),
        }
    }

    #[inline(always)]
    fn literal(&mut self, word: &[u8]) -> Scanned<()> {
        self.rest().starts_with(word).then(|| self.at += word.len()).ok_or(SyntaxError(self.at))
    }

    #[inline(always)]
    fn number(&mut self) -> Scanned<()> {
        self.take(|byte| byte == b'-');
        if !self.take(|byte| byte == b'0') {
            self.digits()?;
        }
        if self.take(|byte| byte == b'.') {
            self.digits()?;
        }
        if self.take(|byte| matches!(byte, b'e' | b'E')) {
            self.take(|byte| matches!(byte, b'+' | b'-'));
            self.digits()?;
        }
        Ok(())
    }

    #[inline(always)]
    fn digits(&mut self) -> Scanned<()> {
        let count = self.rest().iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then(|| self.at += count).ok_or(SyntaxError(self.at))
    }

    #[inline(always)]
    fn string_body(&mut self) -> Scanned<()> {
        loop {
            self.at += plain_run(self.rest());
            self.at += match self.rest() {
                [b'"', ..] => break,
                [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
                [b'\\', b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(|digit| digit.is_ascii_hexdigit()) => 6,
                _ => return Err(SyntaxError(self.at)),
            };
        }
        self.at += 1;
        Ok(())
    }

    #[inline(always)]
    fn take(&mut self, wanted: impl Fn(u8) -> bool) -> bool {
        let found = self.current().is_some_and(wanted);
        self.at += usize::from(found);
        found
    }

    #[inline(always)]
    fn current(&self) -> Option<u8> {
        self.text.get(self.at).copied()
    }

    #[inline(always)]
    fn rest(&self) -> &'a [u8] {
        self.text.get(self.at..).unwrap_or_default()
    }
}

const BLOCK: usize = 64;

/// How many bytes come before the first quote, backslash or control character.
#[inline(always)]
fn plain_run(text: &[u8]) -> usize {
    let mut rest = text;
    while let Some((word, after)) = rest.split_first_chunk() {
        let passed = text.len() - rest.len();
        match special_bytes(u64::from_le_bytes(*word)) {
            0 => rest = after,
            marks => return passed + marks.trailing_zeros() as usize / 8,
        }
        if passed == BLOCK {
            rest = after_plain_blocks(rest);
        }
    }
    text.len() - rest.len() + rest.iter().take_while(|&&byte| !is_special(byte)).count()
}

/// With no branch inside a block, the compiler checks it with vector instructions.
#[inline(never)]
fn after_plain_blocks(text: &[u8]) -> &[u8] {
    let is_plain = |block: &&[u8; BLOCK]| !block.iter().fold(false, |seen, &byte| seen | is_special(byte));
    text.get(text.as_chunks().0.iter().take_while(is_plain).count() * BLOCK..).unwrap_or_default()
}

#[inline(always)]
fn is_special(byte: u8) -> bool {
    (byte == b'"') | (byte == b'\\') | (byte < b' ')
}

/// `is_special` for eight bytes at once. Only the lowest mark is exact, since a borrow can set those above it.
#[inline(always)]
fn special_bytes(word: u64) -> u64 {
    const EACH: u64 = u64::MAX / 255;
    let below = |word: u64, bound: u8| word.wrapping_sub(EACH * u64::from(bound)) & !word;
    let equal = |byte: u8| below(word ^ (EACH * u64::from(byte)), 1);
    (equal(b'"') | equal(b'\\') | below(word, b' ')) & (EACH << 7)
}

#[derive(Clone, Copy, PartialEq)]
enum Container {
    Array,
    Object,
}

/// The open containers, at one bit each.
#[derive(Default)]
struct Nesting {
    depth: usize,
    inner: u64,
    outer: SmallVec<[u64; 1]>,
}

impl Nesting {
    #[inline(always)]
    fn push(&mut self, container: Container) {
        if self.depth.is_multiple_of(64) {
            self.outer.push(self.inner);
        }
        self.inner = self.inner << 1 | u64::from(container == Container::Object);
        self.depth += 1;
    }

    #[inline(always)]
    fn pop(&mut self) {
        self.depth -= 1;
        self.inner >>= 1;
        if self.depth.is_multiple_of(64) {
            self.inner = self.outer.pop().unwrap_or_default();
        }
    }

    #[inline(always)]
    fn innermost(&self) -> Option<Container> {
        (self.depth > 0).then_some(if self.inner & 1 == 1 { Container::Object } else { Container::Array })
    }
}
