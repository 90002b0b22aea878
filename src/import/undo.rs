//! Gives clients their own entries back, and keeps whatever else has been edited since.

use std::path::Path;

use super::apply::SAME_MODE;
use super::entry::{ENV, is_launch_key};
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
    let (changes, others): (Vec<_>, Vec<_>) = undo_log.changes.iter().cloned().partition(|change| change.is_in(file));
    let mut undone = Undone::default();
    let Some(first) = changes.first() else { return Ok(undone) };
    let mut document = source::read(file, first.syntax)?;
    for change in &changes {
        match current_keys(change, &document, &changes) {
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
fn current_keys(change: &Change, document: &Document, all: &[Change]) -> Option<Vec<String>> {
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
    let present = document.table(keys).cloned().unwrap_or_default();
    let mut wanted: Members = present.clone().into_iter().filter(|(key, _)| !is_launch_key(key)).collect();
    wanted.extend(change.before.clone().into_iter().filter(|(key, _)| is_launch_key(key)));
    keep_added_variables(&present, &change.after, &mut wanted);
    let from_original_text = change.text_before.as_ref().and_then(|text| document.with_text(keys, text, &wanted));
    from_original_text.or_else(|| document.with_table(keys, &wanted)).ok_or_else(|| {
        let (file, backup) = (change.file.display(), change.backup.display());
        anyhow::anyhow!("{file}: {} cannot be restored as the file now stands; copy it from {backup}", keys.join("."))
    })
}

fn keep_added_variables(present: &Members, written: &Members, wanted: &mut Members) {
    for &key in ENV {
        let variables = present.get(key).and_then(|env| env.as_object()).into_iter().flatten();
        let is_ours = |name: &str| written.get(key).is_some_and(|env| env.get(name).is_some());
        for (name, value) in variables.filter(|(name, _)| !is_ours(name)) {
            if let Some(env) = wanted.entry(key).or_insert_with(|| Members::new().into()).as_object_mut() {
                env.insert(name.clone(), value.clone());
            }
        }
    }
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
