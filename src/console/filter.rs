//! Reads what is typed after `/`.
//!
//! Every term must match, in any letter case. A term is one or more words with `|` between them, of which any may be
//! found. A `!` before the term turns it round, and a `=` before a word makes it match a whole field.

/// Among calls, a term such as `agent:NAME` is a name for the history to search by.
const NAMED_FIELDS: [&str; 3] = ["agent", "server", "tool"];

#[derive(Default)]
pub struct Filter(pub String);

/// A filter that has been read, and can be tried on many items.
pub struct Matcher(Vec<Term>);

struct Term {
    is_negated: bool,
    words: Vec<String>,
}

impl Filter {
    /// Gives the name that follows `field:`, as it was typed.
    pub fn named(&self, field: &str) -> Option<&str> {
        self.0.split_whitespace().find_map(|term| name_in(term, field).filter(|name| !name.is_empty()))
    }

    pub fn without_names(&self) -> Self {
        let is_word = |term: &&str| NAMED_FIELDS.iter().all(|field| name_in(term, field).is_none());
        Self(self.0.split_whitespace().filter(is_word).collect::<Vec<_>>().join(" "))
    }

    /// A term that has no word yet is left out, so that a list does not go blank while one is typed.
    pub fn matcher(&self) -> Matcher {
        let spaced = self.0.to_lowercase().split_whitespace().collect::<Vec<_>>().join(" ");
        let joined = format!(" {spaced}").replace(" |", "|").replace("| ", "|").replace(" ! ", " !");
        let term = |text: &str| {
            let words = text.strip_prefix('!').unwrap_or(text).split('|').filter(|word| !matches!(*word, "" | "="));
            Term { is_negated: text.starts_with('!'), words: words.map(str::to_owned).collect() }
        };
        Matcher(joined.split(' ').map(term).filter(|term| !term.words.is_empty()).collect())
    }
}

fn name_in<'a>(term: &'a str, field: &str) -> Option<&'a str> {
    term.split_once(':').filter(|(typed, _)| typed.eq_ignore_ascii_case(field)).map(|(_, name)| name)
}

impl Matcher {
    pub fn matches_all(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, fields: &[&str]) -> bool {
        if self.matches_all() {
            return true;
        }
        let fields: Vec<_> = fields.iter().map(|field| field.to_lowercase()).collect();
        let is_found = |word: &String| match word.strip_prefix('=') {
            Some(whole) => fields.iter().any(|field| field == whole),
            None => fields.iter().any(|field| field.contains(word)),
        };
        self.0.iter().all(|term| term.words.iter().any(is_found) != term.is_negated)
    }

    /// Gives the words that are looked for, and not those that are ruled out.
    pub fn wanted_words(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|term| !term.is_negated).flat_map(|term| &term.words).map(String::as_str)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terms_say_and_or_and_not() {
        let rows = [["db", "ready"], ["db-2", "stopped"], ["Web", "failed"]];
        for (typed, expected) in [
            ("DB ready", "db"),
            ("!stopped", "db Web"),
            ("! stopped", "db Web"),
            ("ready|failed", "db Web"),
            ("ready | failed", "db Web"),
            ("db stopped|failed", "db-2"),
            ("!ready|failed", "db-2"),
            ("!ready !failed", "db-2"),
            ("=db", "db"),
            ("web|", "Web"),
            ("!", "db db-2 Web"),
            ("|", "db db-2 Web"),
        ] {
            let matcher = Filter(typed.into()).matcher();
            let listed: Vec<_> = rows.iter().filter(|row| matcher.matches(*row)).map(|row| row[0]).collect();
            assert_eq!(listed.join(" "), expected, "/{typed}");
        }
    }
}
