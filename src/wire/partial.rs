//! Finds the id of a message that is too large to hold or too broken to parse, so that only its own call fails.

use super::scan::Scanner;
use super::{Field, json};

/// A longer key or id of the envelope is not recognised.
const MAX_TOKEN_BYTES: usize = 256;
/// Tokens are kept in the envelope and in the objects directly within it.
const MAX_TOKEN_DEPTH: usize = 2;

/// Holds what could be read of the envelope of a message that cannot be used.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PartialEnvelope {
    /// The id is raw JSON, and is a string or a number.
    pub id: Option<String>,
    pub has_method: bool,
    pub has_version: bool,
    /// This is the `requestState` with which a modern agent sends its answers.
    pub request_state: Option<String>,
}

impl PartialEnvelope {
    pub fn of(text: &[u8]) -> Self {
        let mut scanner = EnvelopeScanner::default();
        scanner.feed(text);
        scanner.finish()
    }

    /// Tells whether the message was meant as a reply, rather than as a request or a line of some log.
    pub fn is_reply(&self) -> bool {
        self.has_version && !self.has_method
    }

    /// Gives the id only if the message was a request. The id of an answer was chosen by us, so an error that
    /// carried it could be mistaken for the reply to one of the sender's own requests.
    pub fn request_id(&self) -> Option<&str> {
        if self.has_method { self.id.as_deref() } else { None }
    }
}

/// Scans a message in pieces with bounded memory. It follows only strings and brackets, and keeps only the current
/// token.
#[derive(Clone, Debug, Default)]
pub struct EnvelopeScanner {
    pub(super) envelope: PartialEnvelope,
    pub(super) place: Place,
    pub(super) depth: usize,
    pub(super) token: Vec<u8>,
    pub(super) token_is_id: bool,
    pub(super) token_is_state: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Place {
    #[default]
    Start,
    Structure,
    String,
    Escape,
    Done,
}

impl EnvelopeScanner {
    pub fn feed(&mut self, mut text: &[u8]) {
        while self.place != Place::Done {
            if self.place == Place::String {
                let (plain, rest) = text.split_at(memchr::memchr2(b'"', b'\\', text).unwrap_or(text.len()));
                self.keep(plain);
                text = rest;
            }
            let Some(&byte) = text.split_off_first() else { return };
            self.place = self.step(byte);
        }
    }

    pub fn finish(self) -> PartialEnvelope {
        self.envelope
    }

    fn step(&mut self, byte: u8) -> Place {
        match (self.place, byte) {
            (Place::Start, b'{') => self.depth = 1,
            (Place::Start, _) => return if byte.is_ascii_whitespace() { Place::Start } else { Place::Done },
            (Place::Structure, b':') if self.depth <= MAX_TOKEN_DEPTH => self.end_key(),
            (Place::Structure, b',') => self.end_value(),
            (Place::Structure, b'}' | b']') => {
                self.end_value();
                self.depth = self.depth.saturating_sub(1);
                if self.depth == 0 {
                    return Place::Done;
                }
            }
            (Place::Structure, b'{' | b'[') => {
                self.end_value();
                self.depth += 1;
            }
            _ => self.keep(&[byte]),
        }
        match (self.place, byte) {
            (Place::Structure, b'"') | (Place::Escape, _) => Place::String,
            (Place::String, b'\\') => Place::Escape,
            _ => Place::Structure,
        }
    }

    fn keep(&mut self, text: &[u8]) {
        if self.depth <= MAX_TOKEN_DEPTH {
            self.token.extend(text.iter().take(MAX_TOKEN_BYTES + 1 - self.token.len()));
        }
    }

    fn end_key(&mut self) {
        let key = json::string(self.token.trim_ascii()).unwrap_or_default();
        if self.depth == 1 {
            self.token_is_id = key == "id";
            self.envelope.has_method |= key == "method";
            self.envelope.has_version |= key == "jsonrpc";
        } else {
            self.token_is_state = key == Field::RequestState.key();
        }
        self.token.clear();
    }

    fn end_value(&mut self) {
        let value = self.token.trim_ascii();
        if std::mem::take(&mut self.token_is_id) && self.token.len() <= MAX_TOKEN_BYTES && is_id(value) {
            self.envelope.id = String::from_utf8(value.to_vec()).ok();
        }
        if std::mem::take(&mut self.token_is_state) {
            self.envelope.request_state = json::string(value).map(Into::into);
        }
        self.token.clear();
    }
}

fn is_id(raw: &[u8]) -> bool {
    matches!(raw, [b'"' | b'-' | b'0'..=b'9', ..]) && Scanner::new(raw).value() == Ok(0..raw.len())
}
