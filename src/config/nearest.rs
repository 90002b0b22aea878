//! What a mistyped key, word or server's name was meant to be.

/// Of Jaro and Winkler's measure, which runs from 0 to 1.
const LEAST_LIKENESS: f64 = 0.8;

/// The known word that `typed` is most likely a slip for, in any letter case.
pub fn nearest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    let scored = known.into_iter().map(|word| (strsim::jaro_winkler(&typed, &word.to_lowercase()), word));
    scored.filter(|(likeness, _)| *likeness > LEAST_LIKENESS).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, word)| word)
}

pub fn no_such_server<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    match nearest(typed, known) {
        Some(name) => format!("no server is named {typed}; did you mean {name}?"),
        None => format!("no server is named {typed}; `mcpwarden status` lists them"),
    }
}
