//! Words from a server or a user can be shown or stored only as this type, which cleans them.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize};

use super::secrets::redact;

const MAX_TEXT_BYTES: usize = 4096;

/// One bounded line with no escape sequence, control character or known secret in it.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Text(Arc<str>);

impl Text {
    pub fn new(raw: impl AsRef<str>) -> Self {
        let raw = raw.as_ref();
        if raw.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            return Self::bounded(&redact(raw));
        }
        // Stripping can split a secret that holds a line break, or join one that colour codes had split.
        Self::bounded(&redact(&printable(&redact(raw))))
    }

    pub fn from_bytes(raw: &[u8]) -> Self {
        Self::new(String::from_utf8_lossy(raw))
    }

    /// Only names need this, since they decide for themselves what is masked.
    pub(super) fn unredacted(raw: &str) -> Self {
        Self::bounded(&printable(raw))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn bounded(clean: &str) -> Self {
        match clean.len() {
            ..=MAX_TEXT_BYTES => Self(clean.into()),
            _ => Self(format!("{}...", &clean[..clean.floor_char_boundary(MAX_TEXT_BYTES - 3)]).into()),
        }
    }
}

/// Cleans text of any length as `Text` does, but keeps its lines.
pub fn clean_lines(raw: &str) -> String {
    let lines: Vec<_> = redact(raw).split('\n').map(|line| printable(line.trim_end_matches('\r'))).collect();
    redact(&lines.join("\n")).into_owned()
}

fn printable(raw: &str) -> String {
    let reorders_text = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let characters = anstream::adapter::strip_str(raw).flat_map(str::chars);
    let spaced = characters.map(|c| if c.is_whitespace() { ' ' } else { c });
    spaced.filter(|&c| !c.is_control() && !reorders_text(c)).collect()
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(Self::new)
    }
}

impl From<&str> for Text {
    fn from(raw: &str) -> Self {
        Self::new(raw)
    }
}

impl From<String> for Text {
    fn from(raw: String) -> Self {
        Self::new(raw)
    }
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Text {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Text {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Secrets;

    #[test]
    fn whole_escape_sequences_and_controls_are_dropped() {
        let raw = b"\x1b]0;title\x07\x1b[2J\x1b[31mred\x1b[0m\talert\xc2\x9b\xe2\x80\xae caf\xe9";
        assert_eq!(Text::from_bytes(raw).as_str(), "red alert caf\u{fffd}");
    }

    #[test]
    fn a_secret_is_redacted_even_when_colour_codes_split_it() {
        let _secrets = Secrets::new(["tangerine-otter"]);
        assert_eq!(Text::new("key tangerine-\x1b[1motter!").as_str(), "key [redacted]!");
    }

    #[test]
    fn each_line_of_a_long_secret_is_redacted_alone() {
        let _secrets = Secrets::new(["first-line-of-pem\nsecond-line-of-pem\n"]);
        assert_eq!(Text::new("second-line-of-pem").as_str(), "[redacted]");
    }

    #[test]
    fn long_text_is_cut_between_characters_and_stays_as_cut() {
        let text = Text::new("é".repeat(MAX_TEXT_BYTES));
        assert!(text.len() <= MAX_TEXT_BYTES && text.ends_with("é..."));
        assert_eq!(Text::new(text.as_str()), text);
    }
}
