//! Decides whether two errors are the same, numbers and ids aside.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::model::ErrorText;

/// Longer numbers move the place at which a long error is cut, so only this many of its words are compared.
const WORDS_OF_A_CUT_ERROR: usize = 20;

/// Stands for an error's words, and does not hold them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fingerprint {
    of_all_words: u64,
    /// Frameworks put the tool's name before an error, and servers their own, so this one leaves those out.
    without_own_names: u64,
}

impl Fingerprint {
    /// An error of nothing but numbers has no fingerprint.
    pub fn of(error: &str, own_names: &[&str]) -> Option<Self> {
        let mut words: Vec<_> = words_of(error).collect();
        if error.chars().count() == ErrorText::MAX_CHARS {
            words.pop();
            words.truncate(WORDS_OF_A_CUT_ERROR);
        }
        let own_words: Vec<_> = own_names.iter().flat_map(|name| words_of(name)).collect();
        let others: Vec<_> = words.iter().copied().filter(|word| !own_words.contains(word)).collect();
        let without_own_names = if others.is_empty() { hash(&words) } else { hash(&others) };
        (!words.is_empty()).then(|| Self { of_all_words: hash(&words), without_own_names })
    }

    pub fn matches(self, other: Self) -> bool {
        self.of_all_words == other.of_all_words || self.without_own_names == other.without_own_names
    }
}

/// Whatever holds a digit is a number or an id. Hyphens and underscores join, so that a UUID is one word.
fn words_of(text: &str) -> impl Iterator<Item = &str> {
    let pieces = text.split(|c: char| !c.is_alphanumeric() && c != '-' && c != '_');
    pieces.filter(|word| word.contains(char::is_alphabetic) && !word.contains(char::is_numeric))
}

fn hash(words: &[&str]) -> u64 {
    let mut hasher = DefaultHasher::new();
    words.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn same(one: &str, other: &str) -> bool {
        let one = Fingerprint::of(one, &["orders", "lookup"]);
        one.zip(Fingerprint::of(other, &["billing", "charge"])).is_some_and(|(one, other)| one.matches(other))
    }

    #[test]
    fn numbers_ids_and_the_names_of_the_server_and_tool_do_not_matter() {
        assert!(same("10.0.0.7:5432 refused after 2.5s", "10.1.20.9:6543 refused after 31ms"));
        assert!(same("request 7c9e6679-face-40de failed", "request 16fd2706-8baf-beef failed"));
        assert!(same("Error calling tool 'lookup': no route", "Error calling tool 'charge': no route"));
        assert!(same("the orders database is down", "the orders database is down"));
    }

    #[test]
    fn other_words_do() {
        assert!(!same("connection 1 refused", "connection 1 reset"));
        assert!(!same("500", "404"));
        assert!(!same("lookup", "charge"));
    }

    #[test]
    fn long_errors_match_wherever_they_were_cut() {
        let cut = |number: u64| {
            format!("try {number} {}", "could not connect ".repeat(20))[..ErrorText::MAX_CHARS].to_owned()
        };
        assert!(same(&cut(1), &cut(123_456_789_012)));
    }
}
