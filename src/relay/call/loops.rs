//! Condenses a call so that a repeat of it can be told, without keeping what it said.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use crate::relay::state::Request;
use crate::supervisor::Fingerprint;
use crate::wire::json;

/// The key is made for each run and never leaves memory, so a fingerprint cannot be checked against a guess.
static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
/// A value that is longer or deeper than this is compared byte for byte, since each level reads it again.
const MAX_WALKED_BYTES: usize = 64 << 10;
const MAX_WALKED_DEPTH: usize = 8;

/// Leaves out `_meta`, whose progress token and trace differ between repeats.
pub fn fingerprint(request: &Request) -> Fingerprint {
    let params = json::members(request.params()).filter(|(key, _)| key != "_meta");
    Fingerprint(KEY.hash_one((request.method.name(), of_members(params, 0))))
}

/// A model that repeats a call may not repeat the order of its keys.
fn of_members<'a>(members: impl Iterator<Item = (Cow<'a, str>, &'a [u8])>, depth: usize) -> u64 {
    members.map(|(key, value)| KEY.hash_one((key, of_value(value, depth + 1)))).fold(0, u64::wrapping_add)
}

fn of_value(raw: &[u8], depth: usize) -> u64 {
    match raw.first() {
        _ if raw.len() > MAX_WALKED_BYTES || depth > MAX_WALKED_DEPTH => KEY.hash_one(raw),
        Some(b'{') => of_members(json::members(raw), depth),
        Some(b'[') => json::elements(raw).fold(1, |hash, value| KEY.hash_one((hash, of_value(value, depth + 1)))),
        _ => KEY.hash_one(raw),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_of_keys_and_the_spacing_do_not_matter_and_all_else_does() {
        let of = |text: &str| of_value(text.as_bytes(), 0);
        assert_eq!(of(r#"{"a":1,"b":[{"c":2,"d":3}]}"#), of(r#"{ "b": [ {"d": 3, "c": 2} ], "a": 1 }"#));
        let texts = [r#"{"a":1,"b":2}"#, r#"{"a":2,"b":1}"#, r#"{"a":"1","b":2}"#, "[1,2]", "[2,1]", "[]", "{}"];
        let hashes: std::collections::BTreeSet<_> = texts.into_iter().map(of).collect();
        assert_eq!(hashes.len(), texts.len());
    }
}
