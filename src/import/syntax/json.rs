//! Reads and edits JSON, which may have comments and trailing commas.

use std::collections::HashSet;
use std::ops::Range;

use jsonc_parser::common::Ranged;
use jsonc_parser::cst::{CstInputValue, CstRootNode};
use jsonc_parser::{ParseOptions, ast};
use serde_json::Value;

use super::surrogates::mask;
use super::{Members, SyntaxError, changed, dropped};
use crate::config::line_at;

fn options() -> ParseOptions {
    // No client reads `["a" "b"]`, so its owner should hear of it.
    ParseOptions { allow_missing_commas: false, ..ParseOptions::default() }
}

fn tree(text: &str) -> Option<ast::Value<'_>> {
    jsonc_parser::parse_to_ast(text, &Default::default(), &options()).ok()?.value
}

pub fn read(text: &str) -> Result<Value, SyntaxError> {
    let value = jsonc_parser::parse_to_serde_value::<Option<Value>>(&mask(text), &options());
    value
        .map(Option::unwrap_or_default)
        .map_err(|error| SyntaxError { line: error.line_display(), problem: format!("not JSON: {}", error.kind()) })
}

pub fn span(text: &str, keys: &[String]) -> Option<Range<usize>> {
    let text = mask(text);
    let root = tree(&text)?;
    let value = keys.iter().try_fold(&root, |parent, key| Some(&parent.as_object()?.get(key)?.value))?;
    Some(value.start()..value.end())
}

/// Finds each key that is repeated within one object, and returns its path of keys and its line.
pub fn repeated_keys(text: &str) -> Vec<(Vec<String>, usize)> {
    let text = mask(text);
    let root = tree(&text);
    let mut repeated = Vec::new();
    let mut pending: Vec<_> = root.iter().map(|root| (Vec::new(), root)).collect();
    while let Some((keys, value)) = pending.pop() {
        let mut seen = HashSet::new();
        for member in value.as_object().iter().flat_map(|object| &object.properties) {
            let keys = [&keys[..], &[member.name.as_str().to_owned()]].concat();
            if !seen.insert(member.name.as_str()) {
                repeated.push((keys.clone(), line_at(text.as_bytes(), member.range.start)));
            }
            pending.push((keys, &member.value));
        }
    }
    repeated
}

pub fn edit(text: &str, keys: &[String], present: &Members, wanted: &Members) -> Option<String> {
    let root = CstRootNode::parse(&mask(text), &options()).ok()?;
    let object = keys.iter().try_fold(root.object_value()?, |parent, key| parent.object_value(key))?;
    for (key, value) in changed(present, wanted) {
        match object.get(key) {
            Some(member) => member.set_value(input(value)),
            None => drop(object.append(key, input(value))),
        }
    }
    dropped(present, wanted).filter_map(|key| object.get(key)).for_each(|member| member.remove());
    // The rest of the file comes from its own text, which was never masked.
    let place = span(text, keys)?;
    Some([text.get(..place.start)?, &object.to_string(), text.get(place.end..)?].concat())
}

fn input(value: &Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(flag) => CstInputValue::Bool(*flag),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => CstInputValue::String(text.clone()),
        Value::Array(items) => CstInputValue::Array(items.iter().map(input).collect()),
        Value::Object(members) => {
            CstInputValue::Object(members.iter().map(|(key, value)| (key.clone(), input(value))).collect())
        }
    }
}
