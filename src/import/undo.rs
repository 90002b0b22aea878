//! Giving clients their own entries back, around whatever has been edited since.

use std::path::Path;

use super::apply::SAME_MODE;
use super::entry::{ENV, is_launch_key};
use super::ledger::{Change, Ledger};
use super::ours::OurConfig;
use super::source;
use super::syntax::{Document, Members};
use crate::sys::disk;

#[derive(Default)]
pub struct Undone {
    pub restored: Vec<Change>,
    /// Entries that the user has since removed, or pointed elsewhere.
    pub superseded: Vec<Change>,
}

/// Changes nothing unless every entry that still runs us can be restored.
pub fn undo(file: &Path, ledger: &mut Ledger) -> anyhow::Result<Undone> {
    let (changes, others): (Vec<_>, Vec<_>) = ledger.changes.iter().cloned().partition(|change| change.is_in(file));
    let mut undone = Undone::default();
    let Some(first) = changes.first() else { return Ok(undone) };
    let mut document = source::read(file, first.syntax)?;
    for change in &changes {
        match whereabouts(change, &document, &changes) {
            Some(keys) => {
                document = restore(change, &keys, &document)?;
                undone.restored.push(change.clone());
            }
            None => undone.superseded.push(change.clone()),
        }
    }
    if !undone.restored.is_empty() {
        disk::replace(file, &document.text, SAME_MODE)?;
    }
    ledger.changes = others;
    ledger.save().map(|()| undone)
}

/// Where the entry that we wrote is now: under its name, or under a new one.
fn whereabouts(change: &Change, document: &Document, all: &[Change]) -> Option<Vec<String>> {
    let (_, section) = change.keys.split_last()?;
    let siblings = document.table(section)?.keys().map(|name| [section, std::slice::from_ref(name)].concat());
    let renamed = siblings.filter(|keys| all.iter().all(|other| other.keys != *keys));
    let is_bridge = |entry: &Members| bridge_words(entry) == bridge_words(&change.after);
    std::iter::once(change.keys.clone()).chain(renamed).find(|keys| document.table(keys).is_some_and(is_bridge))
}

/// `connect NAME`, however the entry spells its command. The binary may have moved, and options may have been added.
fn bridge_words(entry: &Members) -> Vec<&str> {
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
    let to_the_letter = change.text_before.as_ref().and_then(|text| document.with_text(keys, text, &wanted));
    to_the_letter.or_else(|| document.with_table(keys, &wanted)).ok_or_else(|| {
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
pub fn withdraw(restored: &[Change], ledger: &Ledger, ours: &mut OurConfig) -> anyhow::Result<Vec<String>> {
    let mut withdrawn = Vec::new();
    for change in restored.iter().filter(|change| ledger.changes.iter().all(|other| other.server != change.server)) {
        if change.added.is_some() && ours.table(&change.server) == change.added.as_ref() {
            ours.remove(&change.server)?;
            withdrawn.push(change.server.clone());
        }
    }
    if !withdrawn.is_empty() {
        ours.save()?;
    }
    Ok(withdrawn)
}
