//! Keeps each key together with its position in the file, so that a mistake can be reported with its line.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use toml_edit::{Item, Value};

use super::error::{ConfigError, Mistake};
use super::{is_name_character, line_at};

/// Holds the file that is being read, and collects the mistakes that are found in it.
pub struct Source<'a> {
    text: &'a str,
    path: &'a Path,
    folder: PathBuf,
    mistakes: RefCell<Vec<Mistake>>,
}

impl<'a> Source<'a> {
    pub fn new(text: &'a str, path: &'a Path) -> Self {
        let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        Self { text, path, folder: absolute.parent().unwrap_or(&absolute).to_owned(), mistakes: RefCell::default() }
    }

    pub fn root(&'a self, item: &'a Item) -> Entry<'a> {
        Entry { source: self, item, name: "", key: String::new(), offset: 0 }
    }

    /// Fails with all the mistakes that were found since the last call, if there are any.
    pub fn fail_on_mistakes(&self) -> Result<(), ConfigError> {
        let mut mistakes = self.mistakes.take();
        mistakes.sort_by_key(|mistake| mistake.line);
        // A mistake in `[defaults]` is found again in each server that inherits it.
        mistakes.dedup();
        if mistakes.is_empty() { Ok(()) } else { Err(ConfigError::Wrong { path: self.path.to_owned(), mistakes }) }
    }
}

/// An entry is one key of the file and its value, which may be a table.
#[derive(Clone)]
pub struct Entry<'a> {
    source: &'a Source<'a>,
    item: &'a Item,
    name: &'a str,
    key: String,
    offset: usize,
}

impl<'a> Entry<'a> {
    pub fn name(&self) -> &'a str {
        self.name
    }

    pub fn item(&self) -> &'a Item {
        self.item
    }

    pub fn folder(&self) -> &'a Path {
        &self.source.folder
    }

    pub fn get(&self, name: &str) -> Option<Self> {
        let (key, item) = self.item.as_table_like()?.get_key_value(name)?;
        let offset = key.span().map_or(self.offset, |span| span.start);
        Some(Self { source: self.source, item, name: key.get(), key: dotted(&self.key, name), offset })
    }

    pub fn find(&self, names: &[&str]) -> Option<Self> {
        names.iter().try_fold(self.clone(), |entry, name| entry.get(name))
    }

    pub fn children(&self) -> Vec<Self> {
        match self.item.as_table_like() {
            Some(table) => return table.iter().filter_map(|(name, _)| self.get(name)).collect(),
            None if self.item.is_array_of_tables() => self.reject("write this table's header with single brackets"),
            None => self.reject(self.expected("a table of keys")),
        }
        Vec::new()
    }

    /// Records a mistake at this key. Reading goes on, so that all mistakes are reported together.
    pub fn reject(&self, problem: impl Into<String>) {
        let line = line_at(self.source.text.as_bytes(), self.offset);
        self.source.mistakes.borrow_mut().push(Mistake { line, key: self.key.clone(), problem: problem.into() });
    }

    /// Returns the value that was read, or records its error as a mistake at this key.
    pub fn accept<T>(&self, read: Result<T, String>) -> Option<T> {
        read.map_err(|problem| self.reject(problem)).ok()
    }

    pub fn expected(&self, wanted: &str) -> String {
        let found = self.item.type_name();
        format!("expected {wanted}, but found {} {found}", if found.starts_with(['a', 'i']) { "an" } else { "a" })
    }

    /// Returns the value as text. A number or a boolean is taken as it was typed.
    pub fn text(&self, wanted: &str) -> Result<&'a str, String> {
        self.item.as_value().and_then(|value| self.as_written(value)).ok_or_else(|| self.expected(wanted))
    }

    pub fn texts(&self) -> Result<Vec<&'a str>, String> {
        let list = self.item.as_array().ok_or_else(|| self.expected(r#"a list of strings, such as ["a", "b"]"#))?;
        let texts = list.iter().map(|value| self.as_written(value));
        texts.collect::<Option<_>>().ok_or_else(|| "each item of this list must be a string".to_owned())
    }

    fn as_written(&self, value: &'a Value) -> Option<&'a str> {
        match value {
            Value::String(text) => Some(text.value()),
            Value::Array(_) | Value::InlineTable(_) => None,
            _ => self.source.text.get(value.span()?),
        }
    }
}

/// Joins a key's name to its parent's, and quotes it if TOML would need that.
pub fn dotted(parent: &str, name: &str) -> String {
    let dot = if parent.is_empty() { "" } else { "." };
    match !name.is_empty() && name.chars().all(is_name_character) {
        true => format!("{parent}{dot}{name}"),
        false => format!("{parent}{dot}{name:?}"),
    }
}
