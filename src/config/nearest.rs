//! Guesses what a mistyped key, word or server name was meant to be.

/// A word is suggested only above this Jaro-Winkler similarity, which runs from 0 to 1.
const MIN_SIMILARITY: f64 = 0.8;

/// Returns the known word that is most like `typed`, ignoring letter case.
pub fn nearest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    let scored = known.into_iter().map(|word| (strsim::jaro_winkler(&typed, &word.to_lowercase()), word));
    scored
        .filter(|(similarity, _)| *similarity > MIN_SIMILARITY)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, word)| word)
}

pub fn no_such_server<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    match nearest(typed, known) {
        Some(name) => format!("no server is named {typed}; did you mean {name}?"),
        None => format!("no server is named {typed}; `mcpwarden status` lists them"),
    }
}
