//! The record of what `--apply` changed, from which `--undo` works.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};

use super::syntax::{Members, Syntax};
use crate::config;
use crate::sys::disk;

const VERSION: u64 = 1;

/// One entry of a client's file that now runs `mcpwarden connect`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    /// Where the client looks, since an editor may put a file in place of a link.
    pub file: PathBuf,
    pub syntax: Syntax,
    pub keys: Vec<String>,
    pub before: Members,
    pub text_before: Option<String>,
    pub after: Members,
    pub backup: PathBuf,
    pub server: String,
    /// The server's table in our config, if the same run put it there.
    pub added: Option<Members>,
}

impl Change {
    pub fn is_in(&self, file: &Path) -> bool {
        let real = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
        real(&self.file) == real(file)
    }
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u64,
    changes: Vec<Change>,
}

pub struct Ledger {
    folder: PathBuf,
    pub changes: Vec<Change>,
    /// Keeps a second import waiting.
    _lock: File,
}

impl Ledger {
    pub fn open(state: &Path) -> anyhow::Result<Self> {
        let folder = state.join("imports");
        let lock = disk::create_private_folder(&folder).and_then(|()| File::open(&folder));
        let lock = lock.and_then(|lock| lock.lock().map(|()| lock));
        let mut ledger = Self {
            _lock: lock.with_context(|| format!("cannot use {}", folder.display()))?,
            folder,
            changes: Vec::new(),
        };
        if ledger.path().exists() {
            let unreadable = format!(
                "cannot read {}; the backups beside it are your clients' files as they were",
                ledger.path().display()
            );
            ledger.changes = read(&ledger.path()).context(unreadable)?;
        }
        Ok(ledger)
    }

    pub fn save(&self) -> anyhow::Result<()> {
        let stored = Stored { version: VERSION, changes: self.changes.clone() };
        disk::replace(&self.path(), &serde_json::to_string_pretty(&stored)?, disk::PRIVATE)
    }

    /// Backups are kept here because one beside the file might be committed, with its secrets.
    pub fn back_up(&self, client: &str, file: &Path, text: &str) -> anyhow::Result<PathBuf> {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let mut paths = (1..).map(|number| self.folder.join(format!("{client}-{number}-{name}")));
        let path = paths.find(|path| !path.exists()).unwrap_or_default();
        disk::replace(&path, text, disk::PRIVATE).map(|()| path)
    }

    fn path(&self) -> PathBuf {
        self.folder.join("changes.json")
    }
}

fn read(path: &Path) -> anyhow::Result<Vec<Change>> {
    let stored: serde_json::Value = serde_json::from_str(&config::read_text(path)?)?;
    if stored.get("version").and_then(serde_json::Value::as_u64) > Some(VERSION) {
        bail!("a newer mcpwarden wrote it; use that one");
    }
    Ok(Stored::deserialize(stored)?.changes)
}
