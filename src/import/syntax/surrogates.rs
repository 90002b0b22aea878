//! JavaScript writes half of a surrogate pair, such as `\ud83d`, where it has cut a text inside an emoji. Clients read
//! that back, and the parser does not.

/// Replaces each lone half with U+FFFD, as Node does when it starts a process. The escape is equally long, so no
/// position moves.
pub fn mask(text: &str) -> String {
    let unit = |text: &str| u16::from_str_radix(text.strip_prefix(r"\u")?.get(..4)?, 16).ok();
    let mut masked = String::new();
    let mut rest = text;
    while let Some(start) = rest.find('\\') {
        let (plain, escape) = rest.split_at(start);
        let (written, length) = match (unit(escape), escape.get(6..).and_then(unit)) {
            (Some(0xD800..=0xDBFF), Some(0xDC00..=0xDFFF)) => (&escape[..12], 12),
            (Some(0xD800..=0xDFFF), _) => (r"\ufffd", 6),
            _ if escape.starts_with(r"\\") => (r"\\", 2),
            _ => (r"\", 1),
        };
        masked.extend([plain, written]);
        rest = &escape[length..];
    }
    masked + rest
}
