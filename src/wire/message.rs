//! One JSON-RPC message: its exact bytes, and where its known fields stand in them.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::era::code;
use super::scan::{Scanner, SyntaxError};
use super::spans::{SpanScanner, Spans};
use super::{Edit, Field, PartialEnvelope, error_words, json};

/// Some libraries write these members of the envelope as `null` when they do not apply.
const NULLABLE: [Field; 4] = [Field::Method, Field::Params, Field::Result, Field::Error];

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
        match SpanScanner::default().finish(&bytes) {
            Ok((kind, spans)) => Ok(Self::new(bytes, kind, spans)),
            Err(kind) => Err(WireError { kind, remains: PartialEnvelope::of(&bytes) }),
        }
    }

    /// Finishes a scan that has kept up with the bytes. Gives `None` wherever they would need another pass.
    pub(super) fn from_scan(mut scanner: SpanScanner, bytes: &Bytes) -> Option<Self> {
        let (kind, spans) = scanner.finish(bytes).ok()?;
        let has_nulls = NULLABLE.into_iter().any(|field| spans.get(field, bytes) == Some(b"null"));
        (!has_nulls && !spans.is_tool_error(bytes)).then(|| Self::new(bytes.clone(), kind, spans))
    }

    fn new(bytes: Bytes, kind: Kind, spans: Spans) -> Self {
        let escaped = spans.get(Field::Method, &bytes).filter(|raw| raw.contains(&b'\\'));
        let decoded_method = escaped.and_then(json::string).map(Box::from);
        let error_texts = match spans.span(Field::Result) {
            Some(result) if spans.is_tool_error(&bytes) => error_words::locate(&bytes, result.start),
            _ => Box::default(),
        };
        Self(Arc::new(Parsed { bytes, kind, spans, decoded_method, error_texts }))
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
        let mut nulls = NULLABLE.into_iter().filter(|&field| self.get(field) == Some(b"null")).peekable();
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

impl PartialEq for Message {
    fn eq(&self, other: &Self) -> bool {
        self.bytes() == other.bytes()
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
