//! Walks raw JSON without building a tree. A value that is broken, or of another type, yields nothing.

use std::borrow::Cow;

pub use super::error_words::string_prefix;
use super::scan::Scanner;

/// Gives an object's decoded keys with their raw values, in order and with any duplicates.
pub fn members(raw: &[u8]) -> impl Iterator<Item = (Cow<'_, str>, &[u8])> {
    items(raw, b'{', |scanner| {
        let key = scanner.key().ok()?;
        let value = scanner.value().ok()?;
        Some((string(key).unwrap_or_else(|| String::from_utf8_lossy(key)), scanner.slice(value)))
    })
}

/// Gives an array's raw elements.
pub fn elements(raw: &[u8]) -> impl Iterator<Item = &[u8]> {
    items(raw, b'[', |scanner| scanner.value().ok().map(|value| scanner.slice(value)))
}

/// Gives the raw value under a key. If the key is repeated the last one wins, as in most parsers.
pub fn member<'a>(raw: &'a [u8], key: &str) -> Option<&'a [u8]> {
    members(raw).filter(|(name, _)| name == key).last().map(|(_, value)| value)
}

/// Decodes a string. One that holds a lone surrogate cannot be decoded.
pub fn string(raw: &[u8]) -> Option<Cow<'_, str>> {
    let body = raw.strip_prefix(b"\"")?.strip_suffix(b"\"")?;
    if body.contains(&b'\\') {
        serde_json::from_slice(raw).ok().map(Cow::Owned)
    } else {
        str::from_utf8(body).ok().map(Cow::Borrowed)
    }
}

/// Reads a number that is written as a whole number and fits in `T`.
pub fn integer<T: std::str::FromStr>(raw: &[u8]) -> Option<T> {
    str::from_utf8(raw).ok()?.parse().ok()
}

/// Writes text as a JSON string.
pub fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn items<'a, T>(raw: &'a [u8], opener: u8, item: impl Fn(&mut Scanner<'a>) -> Option<T>) -> impl Iterator<Item = T> {
    let mut scanner = Scanner::new(raw);
    let mut delimiter = opener;
    std::iter::from_fn(move || scanner.accept(std::mem::replace(&mut delimiter, b',')).then(|| item(&mut scanner))?)
        .fuse()
}
