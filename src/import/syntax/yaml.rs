//! YAML is read by its parser but edited by lines, so only block style can be edited.

use std::ops::Range;

use serde_json::Value;

use super::{Members, SyntaxError, changed};

pub fn read(text: &str) -> Result<Value, SyntaxError> {
    // An argument such as `y` or `no` must stay a word. Errors do not quote the file, since it might show a secret.
    let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| SyntaxError {
        line: error.location().map_or(1, |location| location.line() as usize),
        problem: format!("not YAML: {error}"),
    })
}

/// A block is a key's line together with the lines that are indented under it.
struct Block<'a> {
    key: &'a str,
    indent: usize,
    /// This runs from the key's line to the end of the block's last line, without the line break.
    span: Range<usize>,
}

fn blocks(text: &str, within: Range<usize>) -> Vec<Block<'_>> {
    let mut blocks: Vec<Block> = Vec::new();
    let mut next = within.start;
    for line in text.get(within).unwrap_or_default().split_inclusive('\n') {
        let (start, content) = (next, line.trim());
        let (indent, end) = (line.len() - line.trim_start().len(), start + line.trim_end_matches(['\r', '\n']).len());
        next += line.len();
        match blocks.last_mut() {
            _ if content.is_empty() || content.starts_with('#') => {}
            Some(last) if indent > last.indent || content.starts_with(['-', ']', '}']) => last.span.end = end,
            _ => blocks.push(Block { key: key_of(content), indent, span: start..end }),
        }
    }
    blocks
}

fn key_of(line: &str) -> &str {
    line.split_once(": ").map_or(line.trim_end_matches(':'), |(key, _)| key).trim().trim_matches(['"', '\''])
}

fn children<'a>(text: &'a str, parent: &Block) -> Vec<Block<'a>> {
    let first_break = text.get(parent.span.clone()).and_then(|lines| lines.find('\n'));
    first_break.map_or(Vec::new(), |offset| blocks(text, parent.span.start + offset + 1..parent.span.end))
}

fn find<'a>(text: &'a str, keys: &[String]) -> Option<Block<'a>> {
    let named = |blocks: Vec<Block<'a>>, key: &str| blocks.into_iter().find(|block| block.key == key);
    let (first, rest) = keys.split_first()?;
    rest.iter().try_fold(named(blocks(text, 0..text.len()), first)?, |parent, key| named(children(text, &parent), key))
}

pub fn span(text: &str, keys: &[String]) -> Option<Range<usize>> {
    find(text, keys).map(|block| block.span)
}

pub fn edit(text: &str, keys: &[String], present: &Members, wanted: &Members) -> Option<String> {
    let entry = find(text, keys)?;
    let first_line = text.get(entry.span.clone())?.lines().next()?;
    let value = first_line.split_once(": ").map(|(key, value)| (key, value.trim()));
    // A value on the key's own line is an alias or in flow style, and is written out afresh.
    let (mut lines, members) = match value.filter(|(_, value)| value.starts_with(['{', '*'])) {
        Some((key, _)) => (format!("{key}:"), Vec::new()),
        None => (first_line.to_owned(), children(text, &entry)),
    };
    let indent = " ".repeat(members.first().map_or(entry.indent + 2, |member| member.indent));
    let stays = |member: &Block| wanted.get(member.key).is_some_and(|value| present.get(member.key) == Some(value));
    let kept: Members =
        wanted.clone().into_iter().filter(|(key, _)| members.iter().any(|m| m.key == key && stays(m))).collect();
    for (key, value) in changed(&kept, wanted) {
        lines += &format!("\n{indent}{key}: {value}");
    }
    let mut after_previous = entry.span.start + first_line.len();
    for member in &members {
        if stays(member) {
            lines += text.get(after_previous..member.span.end)?;
        } else {
            lines += text.get(after_previous..member.span.start)?.trim_end();
        }
        after_previous = member.span.end;
    }
    Some([text.get(..entry.span.start)?, &lines, text.get(entry.span.end..)?].concat())
}
