//! Finds the words of a reply that tells of an error, at a cost that does not grow with their length.

use std::fmt;

use serde::de::{Deserializer, Visitor};

use super::scan::Scanner;

/// Once this many bytes of text have been found, no more blocks are looked for.
const ENOUGH_BYTES: usize = 1 << 10;
const MAX_BLOCKS: usize = 8;

/// Gives the offsets in a result at which its first texts begin.
///
/// It must pass whatever comes before them, such as an image, so it runs where the message is scanned.
pub(super) fn locate(message: &[u8], result_start: usize) -> Box<[usize]> {
    let mut search = Search { message, scanner: Scanner::new(message), starts: Vec::new(), found_bytes: 0 };
    search.scanner.seek(result_start);
    search.result();
    search.starts.into()
}

/// Each step gives `None` when the search is over.
struct Search<'a> {
    message: &'a [u8],
    scanner: Scanner<'a>,
    starts: Vec<usize>,
    found_bytes: usize,
}

impl Search<'_> {
    fn result(&mut self) -> Option<()> {
        self.scanner.expect(b'{').ok()?;
        while self.scanner.key().ok()? != b"\"content\"" {
            self.scanner.value().ok()?;
            self.scanner.expect(b',').ok()?;
        }
        if !self.scanner.accept(b'[') {
            return self.block();
        }
        loop {
            self.block()?;
            self.scanner.expect(b',').ok()?;
        }
    }

    /// A bare string is not a valid block, but servers that are written by hand send them.
    fn block(&mut self) -> Option<()> {
        if !self.scanner.accept(b'{') {
            return self.text();
        }
        while !self.scanner.accept(b'}') {
            if self.scanner.key().ok()? == b"\"text\"" {
                self.text()?;
            } else {
                self.scanner.value().ok()?;
            }
            self.scanner.accept(b',');
        }
        Some(())
    }

    fn text(&mut self) -> Option<()> {
        if self.scanner.peek() != Some(b'"') {
            return self.scanner.value().ok().map(drop);
        }
        let start = self.scanner.position();
        let length = body_length(self.message.get(start + 1..)?, ENOUGH_BYTES);
        if length > 0 {
            self.starts.push(start);
        }
        self.found_bytes += length;
        self.scanner.seek(start + length + 2);
        (self.found_bytes < ENOUGH_BYTES && self.starts.len() < MAX_BLOCKS).then_some(())
    }
}

/// Decodes the JSON string that `raw` begins with, or at least `wanted` bytes of it. A lone surrogate is replaced.
pub fn string_prefix(raw: &[u8], wanted: usize) -> Option<String> {
    let body = raw.strip_prefix(b"\"")?;
    let quoted = [b"\"", body.get(..body_length(body, wanted))?, b"\""].concat();
    serde_json::Deserializer::from_slice(&quoted).deserialize_bytes(Lossy).ok()
}

/// Measures a string's body up to its closing quote, or else up to `wanted` bytes and escapes.
fn body_length(body: &[u8], wanted: usize) -> usize {
    let mut length = 0;
    for _ in 0..wanted {
        length += match body.get(length..) {
            Some([b'\\', b'u', ..]) => 6,
            Some([b'\\', ..]) => 2,
            Some([b'"', ..] | []) | None => break,
            Some(_) => 1,
        };
    }
    length
}

/// Takes a string as bytes, since only then does the parser let a lone surrogate pass.
struct Lossy;

impl Visitor<'_> for Lossy {
    type Value = String;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<String, E> {
        Ok(String::from_utf8_lossy(bytes).into_owned())
    }
}

#[cfg(test)]
mod tests {
    use crate::wire::Message;

    fn words(member: &str, body: &str) -> Option<String> {
        let reply = format!(r#"{{"jsonrpc":"2.0","id":1,"{member}":{body}}}"#);
        Message::parse(reply.into()).unwrap().error_words(4000)
    }

    fn of_content(content: &str) -> Option<String> {
        words("result", &format!(r#"{{"structuredContent":{{"text":"no"}}, "content" : {content},"isError":true}}"#))
    }

    #[test]
    fn the_texts_are_joined_whatever_comes_before_and_between_them() {
        let content = r#"[ {"type":"image","data":"AAAA","_meta":{"text":"no"}}, {}, 7, {"text":""},
            {"text":"Error:","type":"text"}, {"text":null}, {"type":"text","text":"caf\u00e9 \"shut\""} ]"#;
        assert_eq!(of_content(content).unwrap(), "Error: café \"shut\"");
    }

    #[test]
    fn content_of_another_shape_gives_its_words_or_none() {
        assert_eq!(of_content(r#""bare""#).unwrap(), "bare");
        assert_eq!(of_content(r#"{"text":"one block"}"#).unwrap(), "one block");
        for content in ["[]", "null", "3", "[[\"deep\"]]", "{}"] {
            assert_eq!(of_content(content), None, "{content}");
        }
        assert_eq!(words("result", r#"{"isError":true}"#), None);
    }

    #[test]
    fn a_long_text_is_cut_at_any_offset_without_breaking_an_escape() {
        for padding in 0..14 {
            let text = "x".repeat(padding) + &r"é\ud83d\ude00\n\\".repeat(100_000);
            let words = of_content(&format!(r#"[{{"text":"{text}"}},{{"text":"never reached"}}]"#)).unwrap();
            assert!(words[padding..].starts_with("é😀\n\\é"), "{padding}");
            assert!((4000..16_000).contains(&words.len()) && !words.contains("never"));
        }
    }

    #[test]
    fn a_lone_surrogate_does_not_lose_the_rest() {
        let words = words("error", r#"{"code":1,"message":"bad \ud800 name"}"#).unwrap();
        assert!(words.starts_with("bad \u{fffd}") && words.ends_with(" name"), "{words}");
    }

    #[test]
    fn a_good_result_has_no_words() {
        assert_eq!(words("result", r#"{"content":[{"text":"fine"}],"isError":false}"#), None);
        assert_eq!(words("error", r#"{"code":1,"message":{"text":"no"}}"#), None);
    }
}
