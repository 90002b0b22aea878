//! The words of a server's error. They can quote an agent's data, so they have types that limit where they can go.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Text;
use super::secrets::redact_piece;

/// The values of the key `error_text`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ErrorTextMode {
    #[default]
    Shown,
    Kept,
    Off,
}

/// The beginning of an `isError` result's text or of a JSON-RPC error's message. Only operators may read it.
///
/// It has no `Display`, and its `Debug` hides it, so it cannot slip into a sentence or the log. It serialises only
/// for the control socket, so whatever holds one there must drop it in `withhold_error_text`. The disk, alerts and
/// exports take a [`KeptErrorText`].
#[derive(Clone, PartialEq)]
pub struct ErrorText {
    words: Text,
    is_kept: bool,
}

/// The words of a server that has `error_text = "kept"`. They may be stored and sent, but viewers may not read them.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct KeptErrorText(Text);

impl ErrorText {
    pub const MAX_CHARS: usize = 200;
    /// No more of a text than this is cleaned, so that a huge error costs no more than a long one.
    pub const MAX_RAW_BYTES: usize = 8 << 10;

    /// Calls `read` unless the mode is `Off`. An error with nothing but blanks in it has no text.
    pub fn read<Raw: AsRef<str>>(mode: ErrorTextMode, read: impl FnOnce() -> Option<Raw>) -> Option<Self> {
        if mode == ErrorTextMode::Off {
            return None;
        }
        let words = clean(read()?.as_ref());
        (!words.is_empty()).then_some(Self { words, is_kept: mode == ErrorTextMode::Kept })
    }

    /// Gives the words for an operator's screen or a command's output, and for nothing else.
    pub fn for_operator(&self) -> &Text {
        &self.words
    }

    pub fn kept(&self) -> Option<KeptErrorText> {
        self.is_kept.then(|| KeptErrorText(self.words.clone()))
    }
}

/// Redacts and strips before it cuts, so that no cut leaves a part of a secret to be read.
fn clean(raw: &str) -> Text {
    let text = if raw.len() < ErrorText::MAX_RAW_BYTES {
        Text::new(raw.trim())
    } else {
        let beginning = &raw[..raw.floor_char_boundary(ErrorText::MAX_RAW_BYTES)];
        Text::new(redact_piece(&[], beginning.trim_start().as_bytes(), false))
    };
    let trimmed = text.trim();
    let end = trimmed.char_indices().nth(ErrorText::MAX_CHARS).map_or(trimmed.len(), |(index, _)| index);
    if end == text.len() { text } else { Text::new(&trimmed[..end]) }
}

impl KeptErrorText {
    /// Takes back what was stored from `words`.
    pub fn from_stored(words: String) -> Self {
        Self(words.into())
    }

    pub fn words(&self) -> &Text {
        &self.0
    }
}

impl From<KeptErrorText> for ErrorText {
    fn from(kept: KeptErrorText) -> Self {
        Self { words: kept.0, is_kept: true }
    }
}

impl Serialize for ErrorText {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.words.serialize(serializer)
    }
}

/// A reader of the control socket is not told the server's mode, so it may keep nothing.
impl<'de> Deserialize<'de> for ErrorText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Text::deserialize(deserializer).map(|words| Self { words, is_kept: false })
    }
}

impl fmt::Debug for ErrorText {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("ErrorText(..)")
    }
}

impl fmt::Debug for KeptErrorText {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("KeptErrorText(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Secrets;

    fn shown(raw: &str) -> Option<String> {
        ErrorText::read(ErrorTextMode::Shown, || Some(raw)).map(|text| text.for_operator().to_string())
    }

    #[test]
    fn the_text_is_stripped_and_then_cut_to_200_characters() {
        assert_eq!(shown("\n\x1b[31mno\x1b[0m\nroute ").unwrap(), "no route");
        assert_eq!(shown(&"\x1b[1mé".repeat(1 << 20)).unwrap(), "é".repeat(200));
        assert_eq!(shown(" \x1b[2J\n"), None);
    }

    #[test]
    fn no_cut_leaves_a_part_of_a_secret() {
        let _secrets = Secrets::new(["quince-0123456789"]);
        let at_the_end = shown(&format!("{}quince-0123456789", "x".repeat(190))).unwrap();
        let behind_escapes =
            shown(&format!("{}quince-0123456789", "\x1b[0m".repeat(ErrorText::MAX_RAW_BYTES / 4 - 3))).unwrap();
        assert!(at_the_end.ends_with("x[redacted]"), "{at_the_end}");
        assert_eq!(behind_escapes, "[redacted]");
    }

    #[test]
    fn the_mode_decides_whether_it_is_read_and_whether_it_may_be_kept() {
        assert_eq!(ErrorText::read::<&str>(ErrorTextMode::Off, || panic!("it was read")), None);
        let [shown, kept] =
            [ErrorTextMode::Shown, ErrorTextMode::Kept].map(|mode| ErrorText::read(mode, || Some("pelican")).unwrap());
        assert_eq!(shown.kept(), None);
        assert_eq!(kept.kept().unwrap().words().as_str(), "pelican");
        assert!(!format!("{shown:?} {:?}", kept.kept()).contains("pelican"));
    }
}
