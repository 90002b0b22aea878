//! Finds the id of a message that is too large to hold or too broken to parse, so that only its own call fails.

use serde::{Deserialize, Serialize};

use super::json;
use super::scan::Scanner;

/// A longer key or id of the envelope is not recognised.
const MAX_TOKEN_BYTES: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Remains {
    /// Raw JSON: a string or a number.
    pub id: Option<String>,
    pub has_method: bool,
    pub has_version: bool,
}

impl Remains {
    pub fn of(text: &[u8]) -> Self {
        let mut salvage = Salvage::default();
        salvage.feed(text);
        salvage.finish()
    }

    /// Whether it was meant as a reply, and is not a request or a line of some log.
    pub fn is_reply(&self) -> bool {
        self.has_version && !self.has_method
    }
}

/// Follows only strings and brackets, and keeps only the outermost object's current token.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Salvage {
    remains: Remains,
    place: Place,
    depth: usize,
    token: Vec<u8>,
    token_is_id: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
enum Place {
    #[default]
    Start,
    Structure,
    String,
    Escape,
    Done,
}

impl Salvage {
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

    pub fn finish(self) -> Remains {
        self.remains
    }

    fn step(&mut self, byte: u8) -> Place {
        match (self.place, byte) {
            (Place::Start, b'{') => self.depth = 1,
            (Place::Start, _) => return if byte.is_ascii_whitespace() { Place::Start } else { Place::Done },
            (Place::Structure, b':') if self.depth == 1 => self.end_key(),
            (Place::Structure, b',') if self.depth == 1 => self.end_value(),
            (Place::Structure, b'}' | b']') if self.depth == 1 => {
                self.end_value();
                return Place::Done;
            }
            (Place::Structure, b'{' | b'[') => self.depth += 1,
            (Place::Structure, b'}' | b']') => self.depth -= 1,
            _ => self.keep(&[byte]),
        }
        match (self.place, byte) {
            (Place::Structure, b'"') | (Place::Escape, _) => Place::String,
            (Place::String, b'\\') => Place::Escape,
            _ => Place::Structure,
        }
    }

    fn keep(&mut self, text: &[u8]) {
        if self.depth == 1 {
            self.token.extend(text.iter().take(MAX_TOKEN_BYTES + 1 - self.token.len()));
        }
    }

    fn end_key(&mut self) {
        let key = json::string(self.token.trim_ascii()).unwrap_or_default();
        self.token_is_id = key == "id";
        self.remains.has_method |= key == "method";
        self.remains.has_version |= key == "jsonrpc";
        self.token.clear();
    }

    fn end_value(&mut self) {
        let value = self.token.trim_ascii();
        if std::mem::take(&mut self.token_is_id) && self.token.len() <= MAX_TOKEN_BYTES && is_id(value) {
            self.remains.id = String::from_utf8(value.to_vec()).ok();
        }
        self.token.clear();
    }
}

fn is_id(raw: &[u8]) -> bool {
    matches!(raw, [b'"' | b'-' | b'0'..=b'9', ..]) && Scanner::new(raw).value() == Ok(0..raw.len())
}
