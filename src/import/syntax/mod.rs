//! Reads JSON with comments, TOML and YAML into one kind of value, and edits them in place.

mod json;
mod surrogates;
mod toml;
mod yaml;

use std::ops::Range;
use std::path::Path;

use serde_json::{Map, Value};

pub use self::json::repeated_keys;
pub use self::toml::inline;
use crate::config::line_at;

pub type Members = Map<String, Value>;

const BOM: char = '\u{feff}';

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Syntax {
    Json,
    Toml,
    Yaml,
}

#[derive(Debug, thiserror::Error)]
#[error("{line}: {problem}")]
pub struct SyntaxError {
    pub line: usize,
    pub problem: String,
}

/// Holds a file's text together with its parsed value.
#[derive(Clone, Debug)]
pub struct Document {
    pub syntax: Syntax,
    pub text: String,
    pub value: Value,
}

impl Syntax {
    pub fn of(path: &Path) -> Self {
        match path.extension().and_then(|extension| extension.to_str()).map(str::to_lowercase).as_deref() {
            Some("toml") => Self::Toml,
            Some("yaml" | "yml") => Self::Yaml,
            _ => Self::Json,
        }
    }
}

impl Document {
    pub fn parse(syntax: Syntax, text: String) -> Result<Self, SyntaxError> {
        let body = text.trim_start_matches(BOM);
        let value = match syntax {
            Syntax::Json => json::read(body),
            Syntax::Toml => toml::read(body),
            Syntax::Yaml => yaml::read(body),
        }?;
        Ok(Self { syntax, text, value })
    }

    pub fn table(&self, keys: &[String]) -> Option<&Members> {
        keys.iter().try_fold(&self.value, |parent, key| parent.get(key))?.as_object()
    }

    pub fn line_of(&self, keys: &[String]) -> Option<usize> {
        self.span(keys).map(|span| line_at(self.text.as_bytes(), span.start))
    }

    pub fn text_of(&self, keys: &[String]) -> Option<&str> {
        self.text.get(self.span(keys)?)
    }

    /// Returns the document with `wanted` in place of the table at `keys`. Only the members that differ are rewritten.
    pub fn with_table(&self, keys: &[String], wanted: &Members) -> Option<Self> {
        let (body, present) = (self.body(), self.table(keys)?);
        let edited = match self.syntax {
            Syntax::Json => json::edit(body, keys, present, wanted),
            Syntax::Toml => toml::edit(body, keys, present, wanted),
            Syntax::Yaml => yaml::edit(body, keys, present, wanted),
        }?;
        self.verified(format!("{}{}", self.bom(), self.with_own_line_ends(&edited)), keys, wanted)
    }

    /// Works like `with_table`, but puts back `text`, which is how `wanted` was once written.
    pub fn with_text(&self, keys: &[String], text: &str, wanted: &Members) -> Option<Self> {
        let span = self.span(keys)?;
        self.verified([self.text.get(..span.start)?, text, self.text.get(span.end..)?].concat(), keys, wanted)
    }

    pub fn with_own_line_ends(&self, text: &str) -> String {
        let uses_crlf = self.text.contains('\n') && !self.text.replace("\r\n", "").contains('\n');
        if uses_crlf { text.replace("\r\n", "\n").replace('\n', "\r\n") } else { text.to_owned() }
    }

    /// Parses an edited text again, and accepts it only if nothing but the table at `keys` has changed.
    fn verified(&self, text: String, keys: &[String], wanted: &Members) -> Option<Self> {
        let mut expected = self.value.clone();
        *keys.iter().try_fold(&mut expected, |parent, key| parent.get_mut(key))? = wanted.clone().into();
        Self::parse(self.syntax, text).ok().filter(|edited| edited.value == expected)
    }

    fn span(&self, keys: &[String]) -> Option<Range<usize>> {
        let span = match self.syntax {
            Syntax::Json => json::span(self.body(), keys),
            Syntax::Toml => toml::span(self.body(), keys),
            Syntax::Yaml => yaml::span(self.body(), keys),
        }?;
        Some(span.start + self.bom().len()..span.end + self.bom().len())
    }

    pub fn body(&self) -> &str {
        self.text.trim_start_matches(BOM)
    }

    fn bom(&self) -> &str {
        self.text.strip_suffix(self.body()).unwrap_or_default()
    }
}

/// Lists the members of `wanted` that are missing or different in `present`, with `command` first.
fn changed<'a>(present: &Members, wanted: &'a Members) -> Vec<(&'a String, &'a Value)> {
    let mut members: Vec<_> = wanted.iter().filter(|(key, value)| present.get(*key) != Some(value)).collect();
    members.sort_by_key(|(key, _)| *key != "command");
    members
}

fn dropped<'a>(present: &'a Members, wanted: &Members) -> impl Iterator<Item = &'a String> {
    present.keys().filter(|key| !wanted.contains_key(*key))
}
