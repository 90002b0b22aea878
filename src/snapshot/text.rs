//! The one door through which a server's or a user's words enter what we show and store.

use std::borrow::Borrow;
use std::collections::VecDeque;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use aho_corasick::{AhoCorasick, MatchKind};
use parking_lot::RwLock;
use serde::{Deserialize, Deserializer, Serialize};

const MAX_TEXT_BYTES: usize = 4096;
/// Shorter values, such as `1` or `true`, would blank out ordinary words.
const MIN_SECRET_BYTES: usize = 6;
const MAX_SECRETS: usize = 4096;

/// One bounded line with no escape sequence, control character or known secret in it.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Text(Arc<str>);

impl Text {
    pub fn new(raw: impl AsRef<str>) -> Self {
        let raw = raw.as_ref();
        let secrets = SECRETS.read();
        if raw.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            return Self::bounded(&secrets.redact(raw));
        }
        // Stripping can split a secret that holds a line break, or join one that colour codes had split.
        Self::bounded(&secrets.redact(&printable(&secrets.redact(raw))))
    }

    pub fn from_bytes(raw: &[u8]) -> Self {
        Self::new(String::from_utf8_lossy(raw))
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

fn printable(raw: &str) -> String {
    let reorders_text = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let characters = anstream::adapter::strip_str(raw).flat_map(str::chars);
    let spaced = characters.map(|c| if c.is_whitespace() { ' ' } else { c });
    spaced.filter(|&c| !c.is_control() && !reorders_text(c)).collect()
}

/// Process-wide, so that no path to a screen or a file can forget to redact.
static SECRETS: RwLock<Secrets> = RwLock::new(Secrets { values: VecDeque::new(), finder: None });

struct Secrets {
    values: VecDeque<String>,
    finder: Option<AhoCorasick>,
}

impl Secrets {
    fn redact<'a>(&self, text: &'a str) -> std::borrow::Cow<'a, str> {
        let Some(finder) = self.finder.as_ref().filter(|finder| finder.is_match(text)) else { return text.into() };
        let mut redacted = String::new();
        finder.replace_all_with(text, &mut redacted, |_, _, out| {
            out.push_str("[redacted]");
            true
        });
        redacted.into()
    }
}

/// From now on no `Text` holds this value, nor any line of it.
pub fn register_secret(secret: &str) {
    let mut secrets = SECRETS.write();
    let mut changed = false;
    for line in secret.lines().map(str::trim).filter(|line| line.len() >= MIN_SECRET_BYTES) {
        // Moved to the back if known, so that the bound drops rotated tokens before values still in use.
        let known = secrets.values.iter().position(|value| value == line);
        changed |= known.and_then(|index| secrets.values.remove(index)).is_none();
        secrets.values.push_back(line.to_owned());
    }
    if changed {
        let excess = secrets.values.len().saturating_sub(MAX_SECRETS);
        secrets.values.drain(..excess);
        secrets.finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&secrets.values).ok();
    }
}

pub fn holds_secret(text: &str) -> bool {
    SECRETS.read().finder.as_ref().is_some_and(|finder| finder.is_match(text))
}

/// For the next binary, whose inherited servers still hold them.
pub fn known_secrets() -> Vec<String> {
    SECRETS.read().values.iter().cloned().collect()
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

    #[test]
    fn whole_escape_sequences_and_controls_are_dropped() {
        let raw = b"\x1b]0;title\x07\x1b[2J\x1b[31mred\x1b[0m\talert\xc2\x9b\xe2\x80\xae caf\xe9";
        assert_eq!(Text::from_bytes(raw).as_str(), "red alert caf\u{fffd}");
    }

    #[test]
    fn a_secret_is_redacted_even_when_colour_codes_split_it() {
        register_secret("tangerine-otter");
        assert_eq!(Text::new("key tangerine-\x1b[1motter!").as_str(), "key [redacted]!");
    }

    #[test]
    fn each_line_of_a_long_secret_is_redacted_alone() {
        register_secret("first-line-of-pem\nsecond-line-of-pem\n");
        assert_eq!(Text::new("second-line-of-pem").as_str(), "[redacted]");
    }

    #[test]
    fn long_text_is_cut_between_characters_and_stays_as_cut() {
        let text = Text::new("é".repeat(MAX_TEXT_BYTES));
        assert!(text.len() <= MAX_TEXT_BYTES && text.ends_with("é..."));
        assert_eq!(Text::new(text.as_str()), text);
    }
}
