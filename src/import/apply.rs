//! Rewrites a client's entries so that they run `mcpwarden connect`.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::entry::flattened;
use super::handoff::Handoff;
use super::keys::{KIND, is_launch_key};
use super::source::{self, Source};
use super::syntax::Members;
use super::undo::original_entry;
use super::undo_log::{Change, UndoLog};
use crate::sys::disk;

/// With this mask, a file that is replaced keeps all its permissions.
pub const SAME_MODE: u32 = 0o7777;

/// This is the command with which a client runs `mcpwarden connect`.
pub struct ConnectCommand {
    pub program: String,
    /// These options tell `connect` where the supervisor is, since a client may give it no environment.
    pub options: Vec<String>,
}

/// Asks for the client's entry at `keys` to be pointed at one of our servers.
pub struct Redirect<'a> {
    pub keys: &'a [String],
    pub server: &'a str,
    pub handoff: Handoff,
    pub added: Option<Members>,
    /// This is the record of the entry, if the first release has already applied it.
    pub outdated: Option<&'a Change>,
}

#[derive(Default)]
pub struct Applied {
    pub backup: Option<PathBuf>,
    /// These are the names of the entries that were rewritten.
    pub done: Vec<String>,
    /// These entries were left alone, each for the reason that is given with it.
    pub refused: Vec<(String, &'static str)>,
}

impl ConnectCommand {
    /// Returns `entry` with its launch keys replaced, in the form that it had. Its approvals, timeouts and variables stay.
    fn in_place_of(&self, entry: &Members, source: &Source, redirect: &Redirect) -> Members {
        let mut rewritten: Members = entry.clone().into_iter().filter(|(key, _)| !is_launch_key(key)).collect();
        let kinds = KIND.iter().filter(|key| entry.get(**key).is_some_and(Value::is_string));
        rewritten.extend(kinds.map(|key| ((*key).to_owned(), json!("stdio"))));
        rewritten.extend(redirect.handoff.entry_keys.clone());

        // An entry that is brought up to date keeps the options that the user may have added to it.
        let options = redirect.outdated.map_or_else(|| self.options.clone(), |_| connect_options(entry));
        let args = [vec!["connect".into(), redirect.server.into()], redirect.handoff.options(), options].concat();
        let launch = match entry.get("command") {
            _ if source.client.id == "opencode" => {
                json!({"type": "local", "command": ([vec![self.program.clone()], args].concat())})
            }
            Some(Value::Object(_)) => {
                let mut command = json!({"path": self.program, "args": args});
                if let Some(env) = rewritten.remove("env") {
                    command["env"] = env;
                }
                json!({"command": command})
            }
            _ => json!({"command": self.program, "args": args}),
        };
        rewritten.extend(launch.as_object().cloned().unwrap_or_default());
        rewritten
    }
}

/// Returns the words after `connect NAME` in an applied entry.
fn connect_options(entry: &Members) -> Vec<String> {
    let entry = flattened(entry);
    let words = entry.get("args").or(entry.get("command")).and_then(Value::as_array).into_iter().flatten();
    words.filter_map(Value::as_str).skip_while(|word| *word != "connect").skip(2).map(String::from).collect()
}

pub fn apply(
    source: &Source,
    mut redirects: Vec<Redirect>,
    connect_command: &ConnectCommand,
    undo_log: &mut UndoLog,
) -> anyhow::Result<Applied> {
    // The file is read again, since the client may have written it while the servers were being tried.
    let original = source::read(&source.path, source.document.syntax)?;
    let mut document = original.clone();
    let mut applied = Applied::default();
    let mut edits = Vec::new();
    // Entries are edited from the last to the first, since a later YAML entry may be an alias of an earlier one.
    redirects.sort_by_cached_key(|redirect| std::cmp::Reverse(original.line_of(redirect.keys)));
    for redirect in redirects {
        let name = redirect.keys.last().cloned().unwrap_or_default();
        let Some(before) =
            original.table(redirect.keys).filter(|now| Some(*now) == source.document.table(redirect.keys))
        else {
            applied.refused.push((name, "it was changed during the import"));
            continue;
        };
        let after = connect_command.in_place_of(before, source, &redirect);
        match document.with_table(redirect.keys, &after) {
            Some(edited) => {
                document = edited;
                applied.done.insert(0, name);
                edits.insert(0, (redirect, before.clone(), after));
            }
            None => applied.refused.push((name, "it cannot be rewritten without changing something else in the file")),
        }
    }
    if edits.is_empty() {
        return Ok(applied);
    }

    // The backup and the undo log are on disk before the client's file is changed.
    let backup = undo_log.back_up(source.client.id, &source.path, &original.text)?;
    for (Redirect { keys, server, added, outdated, .. }, before, after) in edits {
        let is_replaced = |change: &Change| change.keys == keys || outdated.is_some_and(|old| old.keys == change.keys);
        let (replaced, others) = undo_log
            .changes
            .drain(..)
            .partition::<Vec<_>, _>(|change| change.is_in(&source.path) && is_replaced(change));
        undo_log.changes = others;
        let mut change = Change {
            file: source.path.clone(),
            syntax: original.syntax,
            keys: keys.to_vec(),
            text_before: original.text_of(keys).map(str::to_owned),
            backup: backup.clone(),
            server: server.to_owned(),
            before,
            after,
            added: added.or_else(|| replaced.into_iter().find(|old| old.server == server)?.added),
            keeps_environment: true,
        };
        // An undo must lead back to the client's own entry, and not to the first release's.
        if let Some(outdated) = outdated {
            change.before = original_entry(outdated, &change.before);
            change.text_before.clone_from(&outdated.text_before);
            change.backup.clone_from(&outdated.backup);
        }
        undo_log.changes.push(change);
    }
    undo_log.save()?;
    log::debug!(
        "rewriting {} in {}, whose backup is {}",
        applied.done.join(", "),
        source.path.display(),
        backup.display()
    );
    disk::replace(&source.path, &document.text, SAME_MODE)?;
    Ok(Applied { backup: Some(backup), ..applied })
}
