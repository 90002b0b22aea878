//! Walks raw JSON without building it. A value of another type, or a broken one, just has nothing more to give.

use std::borrow::Cow;

use super::scan::Scanner;

/// An object's keys, decoded, with their raw values, in order and with any duplicates.
pub fn members(raw: &[u8]) -> impl Iterator<Item = (Cow<'_, str>, &[u8])> {
    items(raw, b'{', |scanner| {
        let key = scanner.key().ok()?;
        let value = scanner.value().ok()?;
        Some((string(key).unwrap_or_else(|| String::from_utf8_lossy(key)), scanner.slice(value)))
    })
}

/// An array's raw elements.
pub fn elements(raw: &[u8]) -> impl Iterator<Item = &[u8]> {
    items(raw, b'[', |scanner| scanner.value().ok().map(|value| scanner.slice(value)))
}

/// The raw value under a key: the last, if it is repeated, as most parsers have it.
pub fn member<'a>(raw: &'a [u8], key: &str) -> Option<&'a [u8]> {
    members(raw).filter(|(name, _)| name == key).last().map(|(_, value)| value)
}

/// A string's text. One that holds a lone surrogate has none.
pub fn string(raw: &[u8]) -> Option<Cow<'_, str>> {
    let body = raw.strip_prefix(b"\"")?.strip_suffix(b"\"")?;
    if body.contains(&b'\\') {
        serde_json::from_slice(raw).ok().map(Cow::Owned)
    } else {
        str::from_utf8(body).ok().map(Cow::Borrowed)
    }
}

/// A number that is written as a whole number and fits in `T`.
pub fn integer<T: std::str::FromStr>(raw: &[u8]) -> Option<T> {
    str::from_utf8(raw).ok()?.parse().ok()
}

/// Text as a JSON string.
pub fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn items<'a, T>(raw: &'a [u8], opener: u8, item: impl Fn(&mut Scanner<'a>) -> Option<T>) -> impl Iterator<Item = T> {
    let mut scanner = Scanner::new(raw);
    let mut delimiter = opener;
    std::iter::from_fn(move || scanner.accept(std::mem::replace(&mut delimiter, b',')).then(|| item(&mut scanner))?)
        .fuse()
}
