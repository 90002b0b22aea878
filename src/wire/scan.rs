//! JSON's grammar, checked in one pass with no recursion, so that no depth of nesting is too deep.

use std::ops::Range;

use super::nesting::{Container, Nesting};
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

/// Holds the state of a value whose text has ended early.
#[derive(Debug, Default)]
pub struct OpenValue {
    open: Nesting,
    next: Next,
}

/// The last place from which a value can be resumed.
struct Mark {
    at: usize,
    next: Next,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Next {
    #[default]
    Value,
    RestOfString,
    Sibling,
}

pub fn is_space(byte: u8) -> bool {
    byte <= b' ' && matches!(byte, b' ' | b'\t' | b'\n' | b'\r')
}

/// Cuts from an unfinished text the end that would be misread: digits that may go on, and a bracket that may be empty.
pub fn resumable(text: &[u8]) -> &[u8] {
    let is_ambiguous = |byte: u8| byte.is_ascii_digit() || byte == b'[' || is_space(byte);
    &text[..text.iter().rposition(|&byte| !is_ambiguous(byte)).map_or(0, |last| last + 1)]
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { text, at: 0, specials: Specials::default() }
    }

    pub fn position(&self) -> usize {
        self.at
    }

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

    /// Passes a whole string if one comes next, which costs less than `value` does.
    #[inline(always)]
    pub fn accept_string(&mut self) -> bool {
        let start = self.at;
        let is_string = self.take(|byte| byte == b'"') && self.string_body().is_ok();
        if !is_string {
            self.at = start;
        }
        is_string
    }

    /// Passes one whole value.
    pub fn value(&mut self) -> Scanned<Range<usize>> {
        self.peek();
        let start = self.at;
        self.resume_value(&mut OpenValue::default())?;
        Ok(start..self.at)
    }

    /// Passes the rest of a value. After an error, the scanner and `value` stand where a longer text can be resumed,
    /// provided that this one was cut by [`resumable`].
    pub fn resume_value(&mut self, value: &mut OpenValue) -> Scanned<()> {
        // Working on local copies, with every step inlined, lets the compiler keep the position in a register.
        let mut local = self.clone();
        let mut open = std::mem::take(&mut value.open);
        let mut mark = Mark { at: self.at, next: std::mem::take(&mut value.next) };
        let outcome = local.pass(&mut open, &mut mark);
        *self = local;
        if outcome.is_err() {
            self.seek(mark.at);
            *value = OpenValue { open, next: mark.next };
        }
        outcome
    }

    #[inline(always)]
    fn pass(&mut self, open: &mut Nesting, mark: &mut Mark) -> Scanned<()> {
        if mark.next == Next::RestOfString {
            self.string_value(mark)?;
        }
        if mark.next == Next::Value || self.advance_to_sibling(open, mark)? {
            while self.descend(open, mark)? || self.advance_to_sibling(open, mark)? {}
        }
        Ok(())
    }

    /// Passes the start of a value. Returns true if that opened a container, whose first value comes next.
    #[inline(always)]
    fn descend(&mut self, open: &mut Nesting, mark: &mut Mark) -> Scanned<bool> {
        // Strings are the commonest values, so they skip the jump table below.
        if self.take(|byte| byte == b'"') {
            return self.string_value(mark).map(|()| false);
        }
        *mark = Mark { at: self.at, next: Next::Value };
        let (container, closer) = match self.peek() {
            Some(b'{') => (Container::Object, b'}'),
            Some(b'[') => (Container::Array, b']'),
            _ => return self.scalar(mark).map(|()| false),
        };
        self.at += 1;
        if self.accept(closer) {
            return Ok(false);
        }
        if container == Container::Object {
            self.key()?;
        }
        open.push(container);
        Ok(true)
    }

    /// Closes containers until another value must follow. Returns false when the outermost one has closed.
    #[inline(always)]
    fn advance_to_sibling(&mut self, open: &mut Nesting, mark: &mut Mark) -> Scanned<bool> {
        while let Some(container) = open.innermost() {
            *mark = Mark { at: self.at, next: Next::Sibling };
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
    fn scalar(&mut self, mark: &mut Mark) -> Scanned<()> {
        match self.current() {
            Some(b'"') => {
                self.at += 1;
                self.string_value(mark)
            }
            Some(b't') => self.literal(b"true"),
            Some(b'f') => self.literal(b"false"),
            Some(b'n') => self.literal(b"null"),
            _ => self.number(),
        }
    }

    /// Unlike other tokens, a string that is a value can be resumed in its middle.
    #[inline(always)]
    fn string_value(&mut self, mark: &mut Mark) -> Scanned<()> {
        self.string_body().inspect_err(|&SyntaxError(at)| *mark = Mark { at, next: Next::RestOfString })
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
