//! The import record as it is stored in the state folder. Its JSON is frozen: a field may be added, with
//! `#[serde(default)]`, but none may be renamed or removed.

use std::path::PathBuf;

use anyhow::bail;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::syntax::Syntax;
use super::undo_log::Change;

const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
struct SavedRecord {
    version: u64,
    changes: Vec<SavedChange>,
}

#[derive(Serialize, Deserialize)]
struct SavedChange {
    file: PathBuf,
    syntax: SavedSyntax,
    keys: Vec<String>,
    before: Map<String, Value>,
    text_before: Option<String>,
    after: Map<String, Value>,
    backup: PathBuf,
    server: String,
    added: Option<Map<String, Value>>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    keeps_environment: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SavedSyntax {
    Json,
    Toml,
    Yaml,
}

pub fn encode(changes: &[Change]) -> serde_json::Result<String> {
    let changes = changes.iter().cloned().map(SavedChange::from).collect();
    serde_json::to_string_pretty(&SavedRecord { version: VERSION, changes })
}

pub fn decode(text: &str) -> anyhow::Result<Vec<Change>> {
    // The version is read first, since the rest of a newer record may not parse.
    let record: Value = serde_json::from_str(text)?;
    if record.get("version").and_then(Value::as_u64) > Some(VERSION) {
        bail!("a newer mcpwarden wrote it; use that one");
    }
    Ok(SavedRecord::deserialize(record)?.changes.into_iter().map(Change::from).collect())
}

impl From<Change> for SavedChange {
    fn from(change: Change) -> Self {
        let Change { file, syntax, keys, before, text_before, after, backup, server, added, keeps_environment } =
            change;
        let syntax = match syntax {
            Syntax::Json => SavedSyntax::Json,
            Syntax::Toml => SavedSyntax::Toml,
            Syntax::Yaml => SavedSyntax::Yaml,
        };
        Self { file, syntax, keys, before, text_before, after, backup, server, added, keeps_environment }
    }
}

impl From<SavedChange> for Change {
    fn from(saved: SavedChange) -> Self {
        let SavedChange { file, syntax, keys, before, text_before, after, backup, server, added, keeps_environment } =
            saved;
        let syntax = match syntax {
            SavedSyntax::Json => Syntax::Json,
            SavedSyntax::Toml => Syntax::Toml,
            SavedSyntax::Yaml => Syntax::Yaml,
        };
        Self { file, syntax, keys, before, text_before, after, backup, server, added, keeps_environment }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first release wrote this record, for a client's file in each of the three syntaxes.
    const FIRST_RELEASE: &str = include_str!("../../tests/fixtures/v1/import/after/state/imports/changes.json");

    #[test]
    fn the_first_releases_record_is_read_whole_and_written_back_unchanged() {
        let changes = decode(FIRST_RELEASE).unwrap();
        let syntaxes: Vec<_> = changes.iter().map(|change| change.syntax).collect();
        assert_eq!(syntaxes, [Syntax::Json, Syntax::Toml, Syntax::Yaml]);
        assert_eq!(encode(&changes).unwrap(), FIRST_RELEASE);
    }

    #[test]
    fn a_newer_record_is_refused_by_its_version() {
        assert!(decode(r#"{"version": 2, "changes": {}}"#).unwrap_err().to_string().contains("a newer mcpwarden"));
    }
}
