//! Tells which of our fields a key names, however it is written.

use super::field::Parent;
use super::{Field, WireErrorKind, json};

/// Says what to do with a key that a lenient parser would take for one of our fields. Go's parser ignores case, and
/// those in C stop at a NUL, so `{"name": "allowed", "Name": "denied"}` would slip past a tool filter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lookalikes {
    Refused,
    /// A result may have members of any name, and no access decision depends on them.
    Ignored,
}

pub fn identify(quoted: &[u8], parent: Parent, lookalikes: Lookalikes) -> Result<Option<Field>, WireErrorKind> {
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
