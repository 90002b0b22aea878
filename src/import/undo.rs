//! Gives clients their own entries back, and keeps whatever else has been edited since.

use std::path::Path;

use serde_json::Value;

use super::apply::SAME_MODE;
use super::entry::flattened;
use super::keys::{ENV, NESTED_TABLES, SURROUNDINGS, is_launch_key};
use super::ours::OurConfig;
use super::source;
use super::syntax::{Document, Members};
use super::undo_log::{Change, UndoLog};
use crate::sys::disk;

#[derive(Default)]
pub struct Undone {
    pub restored: Vec<Change>,
    /// The user has since removed these entries, or pointed them elsewhere.
    pub superseded: Vec<Change>,
}

/// Changes nothing unless every entry that still runs us can be restored.
pub fn undo(file: &Path, undo_log: &mut UndoLog) -> anyhow::Result<Undone> {
    undo_some(file, undo_log, |_| true)
}

/// Works like `undo`, for the entries that `is_wanted` picks.
pub fn undo_some(file: &Path, undo_log: &mut UndoLog, is_wanted: impl Fn(&Change) -> bool) -> anyhow::Result<Undone> {
    let all: Vec<_> = undo_log.changes.iter().filter(|change| change.is_in(file)).cloned().collect();
    let (changes, others): (Vec<_>, Vec<_>) =
        undo_log.changes.iter().cloned().partition(|change| change.is_in(file) && is_wanted(change));
    let mut undone = Undone::default();
    let Some(first) = changes.first() else { return Ok(undone) };
    let mut document = source::read(file, first.syntax)?;
    for change in &changes {
        match current_keys(change, &document, &all) {
            Some(keys) => {
                document = restore(change, &keys, &document)?;
                undone.restored.push(change.clone());
            }
            None => {
                log::debug!(
                    "{} is not restored, since no entry connects to {} now",
                    change.keys.join("."),
                    change.server
                );
                undone.superseded.push(change.clone());
            }
        }
    }
    if !undone.restored.is_empty() {
        disk::replace(file, &document.text, SAME_MODE)?;
    }
    undo_log.changes = others;
    undo_log.save().map(|()| undone)
}

/// Finds the entry that we wrote, which the user may have renamed.
pub fn current_keys(change: &Change, document: &Document, all: &[Change]) -> Option<Vec<String>> {
    let (_, section) = change.keys.split_last()?;
    let siblings = document.table(section)?.keys().map(|name| [section, std::slice::from_ref(name)].concat());
    let renamed = siblings.filter(|keys| all.iter().all(|other| other.keys != *keys));
    let runs_connect = |entry: &Members| connect_words(entry) == connect_words(&change.after);
    std::iter::once(change.keys.clone()).chain(renamed).find(|keys| document.table(keys).is_some_and(runs_connect))
}

/// Returns the words `connect NAME` from an entry's command. The rest is ignored, since the binary may have moved and
/// options may have been added.
fn connect_words(entry: &Members) -> Vec<&str> {
    let command = entry.get("command");
    let words = entry.get("args").or(command.and_then(|command| command.get("args"))).or(command);
    let words = words.and_then(|words| words.as_array()).into_iter().flatten().filter_map(|word| word.as_str());
    words.skip_while(|word| *word != "connect").take(2).collect()
}

fn restore(change: &Change, keys: &[String], document: &Document) -> anyhow::Result<Document> {
    let wanted = original_entry(change, &document.table(keys).cloned().unwrap_or_default());
    let from_original_text = change.text_before.as_ref().and_then(|text| document.with_text(keys, text, &wanted));
    from_original_text.or_else(|| document.with_table(keys, &wanted)).ok_or_else(|| {
        let (file, backup) = (change.file.display(), change.backup.display());
        anyhow::anyhow!("{file}: {} cannot be restored as the file now stands; copy it from {backup}", keys.join("."))
    })
}

/// Returns the entry with its own launch keys back, and with the edits that the user has made since.
pub fn original_entry(change: &Change, present: &Members) -> Members {
    let mut entry: Members = present.clone().into_iter().filter(|(key, _)| !is_launch_key(key)).collect();
    entry.extend(change.before.clone().into_iter().filter(|(key, _)| is_launch_key(key)));
    // A client may refuse a hosted server's entry that has the keys of a process.
    let before = flattened(&change.before);
    if !before.contains_key("command") && !before.contains_key("path") {
        return entry;
    }
    let (written, present) = (flattened(&change.after), flattened(present));
    for &key in ENV.iter().chain(SURROUNDINGS).filter(|key| written.get(**key) != present.get(**key)) {
        let edited = with_edits(before.get(key), written.get(key), present.get(key));
        let nested =
            NESTED_TABLES.iter().find(|table| change.before.get(**table).is_some_and(|it| it.get(key).is_some()));
        let parent = match nested {
            Some(table) => entry.get_mut(*table).and_then(Value::as_object_mut),
            None => Some(&mut entry),
        };
        match (parent, edited) {
            (Some(parent), Some(value)) => drop(parent.insert(key.into(), value)),
            (Some(parent), None) => drop(parent.remove(key)),
            (None, _) => {}
        }
    }
    entry
}

/// Makes the changes that lead from `written` to `present` in `before`. A table of variables is edited name by name.
fn with_edits(before: Option<&Value>, written: Option<&Value>, present: Option<&Value>) -> Option<Value> {
    let Some(Value::Object(present)) = present else { return present.cloned() };
    let table = |value: Option<&Value>| value.and_then(Value::as_object).cloned().unwrap_or_default();
    let (mut edited, written) = (table(before), table(written));
    edited.retain(|name, _| present.contains_key(name) || !written.contains_key(name));
    edited.extend(present.clone().into_iter().filter(|(name, value)| written.get(name) != Some(value)));
    Some(edited.into())
}

/// Takes out of our config the servers that were added for `restored` alone, unless they have been edited since.
pub fn remove_added_servers(
    restored: &[Change],
    undo_log: &UndoLog,
    ours: &mut OurConfig,
) -> anyhow::Result<Vec<String>> {
    let mut removed = Vec::new();
    for change in restored.iter().filter(|change| undo_log.changes.iter().all(|other| other.server != change.server)) {
        if change.added.is_some() && ours.table(&change.server) == change.added.as_ref() {
            ours.remove(&change.server)?;
            removed.push(change.server.clone());
        } else {
            log::debug!("{} stays in the config: this import did not add it, or it has been edited", change.server);
        }
    }
    if !removed.is_empty() {
        ours.save()?;
    }
    Ok(removed)
}
