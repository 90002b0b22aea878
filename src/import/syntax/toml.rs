//! Reads and edits TOML.

use std::ops::Range;

use serde::Serialize;
use serde_json::Value;
use toml_edit::{Document, DocumentMut, Item};

use super::{Members, SyntaxError, changed, dropped};
use crate::config::line_at;

pub fn read(text: &str) -> Result<Value, SyntaxError> {
    toml::from_str(text).map_err(|error| SyntaxError {
        line: line_at(text.as_bytes(), error.span().map_or(0, |span| span.start)),
        problem: format!("not TOML: {}", error.message()),
    })
}

/// The span runs from a table's header to the last value in it or in its subtables, and includes that value's comment.
pub fn span(text: &str, keys: &[String]) -> Option<Range<usize>> {
    let document = Document::parse(text).ok()?;
    let span = extent(keys.iter().try_fold(document.as_item(), |parent, key| parent.get(key))?)?;
    let comment = text.get(span.end..)?.lines().next().filter(|rest| rest.trim_start().starts_with('#'));
    Some(span.start..span.end + comment.map_or(0, str::len))
}

fn extent(item: &Item) -> Option<Range<usize>> {
    let children =
        item.as_table_like().into_iter().flat_map(|table| table.iter()).filter_map(|(_, child)| extent(child));
    item.span().into_iter().chain(children).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
}

pub fn edit(text: &str, keys: &[String], present: &Members, wanted: &Members) -> Option<String> {
    let mut document: DocumentMut = text.parse().ok()?;
    let table = keys.iter().try_fold(document.as_item_mut(), |parent, key| parent.get_mut(key))?.as_table_like_mut()?;
    for (key, value) in changed(present, wanted) {
        // Assigning keeps the comments above the key, which inserting would drop.
        *table.entry(key).or_insert(Item::None) = Item::Value(inline(value)?);
    }
    for key in dropped(present, wanted) {
        table.remove(key);
    }
    // The printer ends every file with a line break, whether or not it had one.
    let edited = document.to_string();
    if text.ends_with('\n') {
        return Some(edited);
    }
    Some(edited.strip_suffix('\n').unwrap_or(&edited).to_owned())
}

/// Returns `value` as it is written after an equals sign.
pub fn inline(value: &Value) -> Option<toml_edit::Value> {
    value.serialize(toml_edit::ser::ValueSerializer::new()).ok()
}
