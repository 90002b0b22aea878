//! JSON's grammar, checked in one pass with no recursion, so that no depth of nesting is too deep.

use std::ops::Range;

use smallvec::SmallVec;

use super::specials::Specials;

/// Holds the offset of the first byte that breaks the grammar.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SyntaxError(pub usize);

type Scanned<T> = Result<T, SyntaxError>;

#[derive(Clone)]
pub struct Scanner<'a> {
    text: &'a [u8],
    at: usize,
    specials: Specials,
}

pub fn is_space(byte: u8) -> bool {
    byte <= b' ' && matches!(byte, b' ' | b'\t' | b'\n' | b'\r')
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { text, at: 0, specials: Specials::default() }
    }

    pub fn position(&self) -> usize {
        self.at
    }

    /// Goes on from an offset that is not before the present one.
    pub fn seek(&mut self, offset: usize) {
        *self = Self { at: offset, ..Self::new(self.text) };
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
        // Working on a local copy, with every step inlined, lets the compiler keep the position in a register.
        let mut local = self.clone();
        let mut open = Nesting::default();
        while local.descend(&mut open)? || local.advance_to_sibling(&mut open)? {}
        let start = std::mem::replace(self, local).at;
        Ok(start..self.at)
    }

    /// Passes the start of a value. Returns true if that opened a container, whose first value comes next.
    #[inline(always)]
    fn descend(&mut self, open: &mut Nesting) -> Scanned<bool> {
        // Strings are the commonest values, so they skip the jump table below.
        if self.take(|byte| byte == b'"') {
            return self.string_body().map(|()| false);
        }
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

    /// Closes containers until another value must follow. Returns false when the outermost one has closed.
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
        let start = self.at;
        while self.take(|byte| byte.is_ascii_digit()) {}
        (self.at > start).then_some(()).ok_or(SyntaxError(self.at))
    }

    #[inline(always)]
    fn string_body(&mut self) -> Scanned<()> {
        loop {
            self.at = self.specials.next(self.text, self.at);
            if self.take(|byte| byte == b'"') {
                return Ok(());
            }
            self.at += match self.rest() {
                [b'\\', b'"' | b'\\' | b'n', ..] => 2,
                rest => rare_escape(rest).ok_or(SyntaxError(self.at))?,
            };
        }
    }

    #[inline(always)]
    fn take(&mut self, wanted: impl Fn(u8) -> bool) -> bool {
        let found = self.current().is_some_and(wanted);
        if found {
            self.at += 1;
        }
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

/// Gives the length of an escape. It is not inlined, so that the common escapes need no jump table.
#[inline(never)]
fn rare_escape(text: &[u8]) -> Option<usize> {
    match text.strip_prefix(b"\\")? {
        [b'/' | b'b' | b'f' | b'r' | b't', ..] => Some(2),
        [b'u', digits @ ..] => digits.get(..4)?.iter().all(u8::is_ascii_hexdigit).then_some(6),
        _ => None,
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Container {
    Array,
    Object,
}

/// Keeps the stack of open containers at one bit each.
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
