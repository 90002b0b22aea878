//! Finds the messages on a line that also holds other text, such as a progress bar that never ended its line.

use std::ops::Range;

use memchr::memmem;

use super::scan::{Scanner, SyntaxError};
use super::{PartialEnvelope, json};

const VERSION_KEY: &[u8] = b"\"jsonrpc\"";
/// Each false start is scanned again from its next bracket. The search ends after this many passes over the text.
const MAX_PASSES: usize = 16;

#[derive(Debug, Default, PartialEq)]
pub struct Embedded {
    /// Each is whole JSON that has the look of a message or of a batch.
    pub messages: Vec<Range<usize>>,
    /// This is what could be read of the last thing that began like a message, and broke off.
    pub broken: Option<PartialEnvelope>,
}

impl Embedded {
    pub fn in_line(line: &[u8]) -> Self {
        Self::search(line, true)
    }

    /// More of the line may follow, so whatever is inside a value that is still open is left alone.
    pub fn in_unfinished_line(text: &[u8]) -> Self {
        Self::search(text, false)
    }

    fn search(text: &[u8], is_whole_line: bool) -> Self {
        let mut found = Self::default();
        let Some(last_key) = memmem::rfind(text, VERSION_KEY) else { return found };
        let mut budget = MAX_PASSES * text.len();
        let mut from = 0;
        while let Some(offset) = text.get(from..last_key).and_then(|rest| memchr::memchr2(b'{', b'[', rest)) {
            let start = from + offset;
            let rest = &text[start..];
            match Scanner::new(rest).value() {
                Ok(value) => {
                    from = start + value.end;
                    if looks_like_messages(&rest[value]) && !is_nested(&text[from..]) {
                        found.messages.push(start..from);
                    }
                }
                Err(SyntaxError(scanned)) => {
                    let is_open = scanned >= rest.len() && !is_whole_line;
                    let Some(left) = budget.checked_sub(scanned) else { break };
                    if is_open {
                        break;
                    }
                    budget = left;
                    from = start + 1;
                    if memmem::find(&rest[..scanned.min(rest.len())], VERSION_KEY).is_some() && found.broken.is_none() {
                        found.broken = Some(PartialEnvelope::of(rest)).filter(|envelope| envelope.has_version);
                    }
                }
            }
        }
        found
    }
}

/// A message that a line of JSON logging merely holds as a member has no `jsonrpc` at its top.
fn looks_like_messages(value: &[u8]) -> bool {
    let first = json::elements(value).next().unwrap_or(value);
    json::member(first, "jsonrpc").is_some()
}

/// Tells by what follows a value whether it is part of a larger one, which is broken elsewhere.
fn is_nested(following: &[u8]) -> bool {
    matches!(following.trim_ascii_start(), [b',' | b'}' | b']', ..])
}

#[cfg(test)]
mod tests {
    use super::*;

    const REPLY: &str = r#"{"id":1,"result":{"text":"{ ["},"jsonrpc":"2.0"}"#;

    fn found(line: &[u8]) -> Vec<&[u8]> {
        Embedded::in_line(line).messages.into_iter().map(|span| &line[span]).collect()
    }

    #[test]
    fn a_message_is_found_whatever_precedes_it() {
        let prefixes: [&[u8]; 8] = [
            b"working... ",
            b"\x1b[2K\r[==>  ] 50% {a}",
            b"\xef\xbb\xbf",
            b"\xff\"",
            br#"{"level":"info"}"#,
            br#"{"a":"#,
            b"[[",
            br#"{"jsonrpc":"2.0","id":7,"res"#,
        ];
        for prefix in prefixes {
            assert_eq!(found(&[prefix, REPLY.as_bytes()].concat()), [REPLY.as_bytes()], "{}", prefix.escape_ascii());
        }
        let batch = format!("[{REPLY},{REPLY}]");
        assert_eq!(found(format!("{REPLY}{REPLY} and {batch}.").as_bytes()), [REPLY, REPLY, &batch].map(str::as_bytes));
    }

    #[test]
    fn a_message_inside_another_value_is_not_taken() {
        for line in [format!(r#"log {{"sent":{REPLY}}}"#), format!(r#"{{"jsonrpc":"2.0","a":NaN,"result":{REPLY}}}"#)] {
            assert!(found(line.as_bytes()).is_empty(), "{line}");
        }
        let unfinished = format!(r#"{{"jsonrpc":"2.0","id":2,"result":{REPLY}"#);
        assert!(Embedded::in_unfinished_line(unfinished.as_bytes()).messages.is_empty());
    }

    #[test]
    fn a_line_of_false_starts_is_not_scanned_without_end() {
        let line = "[".repeat(1 << 17) + r#""jsonrpc""#;
        assert_eq!(Embedded::in_line(line.as_bytes()), Embedded::default());
    }
}
