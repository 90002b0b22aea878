//! One JSON-RPC message: its exact bytes, and where its known fields stand in them.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::era::code;
use super::field::Parent;
use super::scan::{Scanner, SyntaxError};
use super::{Edit, Field, PartialEnvelope, error_words, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Request,
    Notification,
    Result,
    Error,
}

#[derive(Clone)]
pub struct Message(Arc<Parsed>);

struct Parsed {
    bytes: Bytes,
    kind: Kind,
    spans: Spans,
    /// This is set only if the method is written with escapes.
    decoded_method: Option<Box<str>>,
    /// In a result with `isError`, its first texts begin at these offsets.
    error_texts: Box<[usize]>,
}

/// Says why some bytes are not a message, and holds what could still be read of them.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{kind}")]
pub struct WireError {
    pub kind: WireErrorKind,
    pub remains: PartialEnvelope,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum WireErrorKind {
    #[error("it is not UTF-8")]
    Encoding,
    #[error("it is not valid JSON (at byte {0})")]
    Syntax(usize),
    #[error("its key \"{}\" is repeated or written in another case, so that parsers would disagree on it", .0.key())]
    Ambiguous(Field),
    #[error("it is not a JSON-RPC 2.0 message: {0}")]
    Envelope(&'static str),
}

impl WireError {
    /// Gives the JSON-RPC code, which is that of a parse error or of an invalid request.
    pub fn code(&self) -> i64 {
        match self.kind {
            WireErrorKind::Encoding | WireErrorKind::Syntax(_) => code::PARSE_ERROR,
            WireErrorKind::Ambiguous(_) | WireErrorKind::Envelope(_) => code::INVALID_REQUEST,
        }
    }
}

impl From<SyntaxError> for WireErrorKind {
    fn from(error: SyntaxError) -> Self {
        Self::Syntax(error.0)
    }
}

impl Message {
    pub fn parse(bytes: Bytes) -> Result<Self, WireError> {
        match Spans::of(&bytes).and_then(|spans| Ok((spans.kind(&bytes)?, spans))) {
            Ok((kind, spans)) => {
                let escaped = spans.get(Field::Method, &bytes).filter(|raw| raw.contains(&b'\\'));
                let decoded_method = escaped.and_then(json::string).map(Box::from);
                let error_texts = match spans.span(Field::Result) {
                    Some(result) if spans.is_tool_error(&bytes) => error_words::locate(&bytes, result.start),
                    _ => Box::default(),
                };
                Ok(Self(Arc::new(Parsed { bytes, kind, spans, decoded_method, error_texts })))
            }
            Err(kind) => Err(WireError { kind, remains: PartialEnvelope::of(&bytes) }),
        }
    }

    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    pub fn is_reply(&self) -> bool {
        matches!(self.kind(), Kind::Result | Kind::Error)
    }

    pub fn bytes(&self) -> &Bytes {
        &self.0.bytes
    }

    /// Gives the raw id, which is a string or a number, or may be `null` in an error.
    pub fn id(&self) -> Option<&[u8]> {
        self.get(Field::Id)
    }

    /// The method of a reply is empty.
    pub fn method(&self) -> &str {
        let plain = || str::from_utf8(self.get(Field::Method)?.strip_prefix(b"\"")?.strip_suffix(b"\"")?).ok();
        self.0.decoded_method.as_deref().or_else(plain).unwrap_or_default()
    }

    /// Gives a field's raw JSON.
    pub fn get(&self, field: Field) -> Option<&[u8]> {
        self.0.spans.get(field, self.bytes())
    }

    /// Gives a field's raw JSON as bytes that share the message's memory.
    pub fn share(&self, field: Field) -> Option<Bytes> {
        self.span(field).map(|span| self.bytes().slice(span))
    }

    pub fn text(&self, field: Field) -> Option<Cow<'_, str>> {
        json::string(self.get(field)?)
    }

    pub fn integer<T: std::str::FromStr>(&self, field: Field) -> Option<T> {
        json::integer(self.get(field)?)
    }

    /// Tells whether this is a result with `isError`.
    pub fn is_tool_error(&self) -> bool {
        self.kind() == Kind::Result && self.0.spans.is_tool_error(self.bytes())
    }

    /// Gives an error's message, or the text of a result with `isError`. If it is cut, `wanted` bytes or more are left.
    pub fn error_words(&self, wanted: usize) -> Option<String> {
        if self.kind() == Kind::Error {
            return error_words::string_prefix(self.get(Field::Message)?, wanted);
        }
        let text_at = |&start: &usize| error_words::string_prefix(self.bytes().get(start..)?, wanted);
        self.0.error_texts.iter().filter_map(text_at).reduce(|words, next| words + " " + &next)
    }

    pub fn edit(&self) -> Edit<'_> {
        Edit::new(self)
    }

    /// Drops the members of the envelope that some libraries write as `null`, since strict clients refuse them. A result
    /// that is `null` becomes an empty object.
    pub fn without_nulls(self) -> Self {
        let members = [Field::Method, Field::Params, Field::Result, Field::Error];
        let mut nulls = members.into_iter().filter(|&field| self.get(field) == Some(b"null")).peekable();
        if nulls.peek().is_none() {
            return self;
        }
        let mut edit = self.edit();
        for field in nulls {
            if field == Field::Result && self.kind() == Kind::Result {
                edit.set(field, "{}")
            } else {
                edit.remove(field)
            };
        }
        Self::parse(edit.finish().into_bytes()).unwrap_or_else(|_| self.clone())
    }

    pub(super) fn span(&self, field: Field) -> Option<Range<usize>> {
        self.0.spans.span(field)
    }

    /// Names the field that holds, or would hold, the message's content.
    pub(super) fn body(&self) -> Field {
        match self.kind() {
            Kind::Request | Kind::Notification => Field::Params,
            Kind::Result => Field::Result,
            Kind::Error => Field::Error,
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        String::from_utf8_lossy(self.bytes()).fmt(formatter)
    }
}

/// Gives the elements of a batch, or `None` if the bytes are not one JSON array.
pub fn batch(bytes: &Bytes) -> Option<impl Iterator<Item = Bytes>> {
    let mut scanner = Scanner::new(bytes);
    let is_array = scanner.peek() == Some(b'[') && scanner.value().is_ok() && scanner.end().is_ok();
    is_array.then(|| json::elements(bytes).map(|element| bytes.slice_ref(element)))
}

/// Holds the start and end of each field's value. No value can end at zero, so that marks an absent field.
struct Spans([(u32, u32); Field::ALL.len()]);

impl Spans {
    fn of(text: &[u8]) -> Result<Self, WireErrorKind> {
        u32::try_from(text.len()).map_err(|_| WireErrorKind::Envelope("it is 4 GiB or more"))?;
        simdutf8::basic::from_utf8(text).map_err(|_| WireErrorKind::Encoding)?;
        let mut spans = Self([(0, 0); _]);
        let mut scanner = Scanner::new(text);
        if scanner.peek() != Some(b'{') {
            scanner.value()?;
            scanner.end()?;
            return Err(WireErrorKind::Envelope("it is not an object"));
        }
        spans.record_object(&mut scanner, Parent::Envelope, Lookalikes::Refused)?;
        scanner.end()?;
        Ok(spans)
    }

    /// The recursion is only as deep as the table of fields, however deeply the text is nested.
    fn record_object(
        &mut self,
        scanner: &mut Scanner,
        parent: Parent,
        lookalikes: Lookalikes,
    ) -> Result<(), WireErrorKind> {
        scanner.expect(b'{')?;
        if scanner.accept(b'}') {
            return Ok(());
        }
        loop {
            match identify(scanner.key()?, parent, lookalikes)? {
                Some(field) => self.record_value(scanner, field, lookalikes)?,
                None => _ = scanner.value()?,
            }
            if !scanner.accept(b',') {
                return Ok(scanner.expect(b'}')?);
            }
        }
    }

    fn record_value(
        &mut self,
        scanner: &mut Scanner,
        field: Field,
        lookalikes: Lookalikes,
    ) -> Result<(), WireErrorKind> {
        if self.span(field).is_some() {
            return Err(WireErrorKind::Ambiguous(field));
        }
        let is_object = scanner.peek() == Some(b'{');
        let start = scanner.position();
        let lookalikes = if matches!(field, Field::Result | Field::Error) { Lookalikes::Ignored } else { lookalikes };
        match field.children() {
            Some(parent) if is_object => self.record_object(scanner, parent, lookalikes)?,
            _ => _ = scanner.value()?,
        }
        self.0[field as usize] = (start as u32, scanner.position() as u32);
        Ok(())
    }

    fn span(&self, field: Field) -> Option<Range<usize>> {
        let (start, end) = self.0[field as usize];
        (end > 0).then_some(start as usize..end as usize)
    }

    fn get<'a>(&self, field: Field, text: &'a [u8]) -> Option<&'a [u8]> {
        text.get(self.span(field)?)
    }

    fn is_tool_error(&self, text: &[u8]) -> bool {
        self.get(Field::IsError, text) == Some(b"true")
    }

    fn kind(&self, text: &[u8]) -> Result<Kind, WireErrorKind> {
        let get = |field| self.get(field, text);
        // Some libraries write the members that do not apply as `null`.
        let given = |field| get(field).filter(|&raw| raw != b"null");
        let require = |holds: bool, otherwise| holds.then_some(()).ok_or(WireErrorKind::Envelope(otherwise));

        require(get(Field::Jsonrpc).and_then(json::string).is_some_and(|v| v == "2.0"), "\"jsonrpc\" is not \"2.0\"")?;
        let id = given(Field::Id);
        require(matches!(id, None | Some([b'"' | b'-' | b'0'..=b'9', ..])), "\"id\" is no string or number")?;
        match (given(Field::Method), given(Field::Params), given(Field::Result), given(Field::Error)) {
            (Some(method), params, None, None) => {
                require(json::string(method).is_some(), "\"method\" is not a string")?;
                require(matches!(params, None | Some([b'{', ..])), "\"params\" is not an object")?;
                require(id == get(Field::Id), "\"id\" is null")?;
                Ok(if id.is_some() { Kind::Request } else { Kind::Notification })
            }
            (None, None, None, Some(error)) => {
                require(error.starts_with(b"{"), "\"error\" is not an object").map(|()| Kind::Error)
            }
            (None, None, _, None) if get(Field::Result).is_some() => {
                require(id.is_some(), "a result has no \"id\"").map(|()| Kind::Result)
            }
            _ => Err(WireErrorKind::Envelope("it needs exactly one of \"method\", \"result\" and \"error\"")),
        }
    }
}

/// Says what to do with a key that a lenient parser would take for one of our fields. Go's parser ignores case, and
/// those in C stop at a NUL, so `{"name": "allowed", "Name": "denied"}` would slip past a tool filter.
#[derive(Clone, Copy, PartialEq)]
enum Lookalikes {
    Refused,
    /// A result may have members of any name, and no access decision depends on them.
    Ignored,
}

fn identify(quoted: &[u8], parent: Parent, lookalikes: Lookalikes) -> Result<Option<Field>, WireErrorKind> {
    let raw = quoted.get(1..quoted.len() - 1).unwrap_or_default();
    if let Some(field) = parent.find(|key| key.as_bytes() == raw) {
        return Ok(Some(field));
    }
    let is_plain = raw.iter().all(|&byte| byte.is_ascii() && byte != b'\\');
    if is_plain && parent.find(|key| key.as_bytes().eq_ignore_ascii_case(raw)).is_none() {
        return Ok(None);
    }
    let Some(decoded) = json::string(quoted) else { return Ok(None) };
    let folded = decoded.chars().take_while(|&c| c != '\0').map(fold_case);
    match parent.find(|key| key.len() <= decoded.len() && key.chars().map(fold_case).eq(folded.clone())) {
        Some(field) if field.key() == decoded => Ok(Some(field)),
        Some(field) if lookalikes == Lookalikes::Refused => Err(WireErrorKind::Ambiguous(field)),
        _ => Ok(None),
    }
}

/// Lowers a letter, and covers every character that Unicode's simple case mappings take to an ASCII letter.
fn fold_case(character: char) -> char {
    match character {
        '\u{17f}' => 's',
        '\u{212a}' => 'k',
        '\u{130}' | '\u{131}' => 'i',
        other => other.to_ascii_lowercase(),
    }
}
