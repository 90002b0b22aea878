//! Pointing a client's entries at `mcpwarden connect`.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::entry::{KIND, is_launch_key};
use super::ledger::{Change, Ledger};
use super::source::{self, Source};
use super::syntax::Members;
use crate::sys::disk;

pub const SAME_MODE: u32 = 0o7777;

/// How a client runs us.
pub struct Bridge {
    pub program: String,
    /// Whatever `connect` needs to find the supervisor, since a client may give it no environment.
    pub options: Vec<String>,
}

/// An entry to point at one of our servers.
pub struct Redirect<'a> {
    pub keys: &'a [String],
    pub server: &'a str,
    pub added: Option<Members>,
}

#[derive(Default)]
pub struct Applied {
    pub backup: Option<PathBuf>,
    /// The names of the entries that were rewritten.
    pub done: Vec<String>,
    pub refused: Vec<(String, &'static str)>,
}

impl Bridge {
    /// `entry` with its launch keys replaced, in the form that it had. Approvals, timeouts and the like stay.
    fn in_place_of(&self, entry: &Members, source: &Source, server: &str) -> Members {
        let mut bridged: Members = entry.clone().into_iter().filter(|(key, _)| !is_launch_key(key)).collect();
        let args: Vec<&str> = ["connect", server].into_iter().chain(self.options.iter().map(String::as_str)).collect();
        let kinds = KIND.iter().filter(|key| entry.get(**key).is_some_and(Value::is_string));
        bridged.extend(kinds.map(|key| ((*key).to_owned(), json!("stdio"))));
        let launch = match entry.get("command") {
            _ if source.client.id == "opencode" => {
                json!({"type": "local", "command": ([vec![&*self.program], args].concat())})
            }
            Some(Value::Object(_)) => json!({"command": {"path": self.program, "args": args}}),
            _ => json!({"command": self.program, "args": args}),
        };
        bridged.extend(launch.as_object().cloned().unwrap_or_default());
        bridged
    }
}

pub fn apply(
    source: &Source,
    redirects: Vec<Redirect>,
    bridge: &Bridge,
    ledger: &mut Ledger,
) -> anyhow::Result<Applied> {
    // Trying the servers took a while, in which the client may have written its file.
    let original = source::read(&source.path, source.document.syntax)?;
    let (mut document, mut applied, mut edits) = (original.clone(), Applied::default(), Vec::new());
    let mut redirects = redirects;
    // From the last to the first, since a YAML entry may lend its keys to later ones.
    redirects.sort_by_cached_key(|redirect| std::cmp::Reverse(original.line_of(redirect.keys)));
    for redirect in redirects {
        let name = redirect.keys.last().cloned().unwrap_or_default();
        let Some(before) =
            original.table(redirect.keys).filter(|now| Some(*now) == source.document.table(redirect.keys))
        else {
            applied.refused.push((name, "it was changed during the import"));
            continue;
        };
        let after = bridge.in_place_of(before, source, redirect.server);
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

    // The way back is on disk before anything is changed.
    let backup = ledger.back_up(source.client.id, &source.path, &original.text)?;
    for (Redirect { keys, server, added }, before, after) in edits {
        ledger.changes.retain(|earlier| !earlier.is_in(&source.path) || earlier.keys != keys);
        ledger.changes.push(Change {
            file: source.path.clone(),
            syntax: original.syntax,
            keys: keys.to_vec(),
            text_before: original.text_of(keys).map(str::to_owned),
            backup: backup.clone(),
            server: server.to_owned(),
            before,
            after,
            added,
        });
    }
    ledger.save()?;
    disk::replace(&source.path, &document.text, SAME_MODE)?;
    Ok(Applied { backup: Some(backup), ..applied })
}
