//! Keeps the record of what `--apply` changed, from which `--undo` works.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::saved;
use super::syntax::{Members, Syntax};
use crate::config;
use crate::sys::disk;

/// Records one entry of a client's file that now runs `mcpwarden connect`.
#[derive(Clone, Debug)]
pub struct Change {
    /// This is the path that the client reads. Links are not resolved, since an editor may put a file in place of a
    /// link.
    pub file: PathBuf,
    pub syntax: Syntax,
    /// This path of keys leads to the entry.
    pub keys: Vec<String>,
    pub before: Members,
    /// With the entry's original text, an undo can restore its comments and layout too.
    pub text_before: Option<String>,
    pub after: Members,
    pub backup: PathBuf,
    pub server: String,
    /// This is the server's table in our config, if the same import put it there.
    pub added: Option<Members>,
    /// This is false for an entry of the first release, which took the variables and the folder out of it.
    pub keeps_environment: bool,
}

impl Change {
    pub fn is_in(&self, file: &Path) -> bool {
        let real = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
        real(&self.file) == real(file)
    }
}

pub struct UndoLog {
    folder: PathBuf,
    pub changes: Vec<Change>,
    /// While this lock is held, a second import waits.
    _lock: File,
}

impl UndoLog {
    pub fn open(state: &Path) -> anyhow::Result<Self> {
        let folder = state.join("imports");
        let lock = disk::create_private_folder(&folder).and_then(|()| File::open(&folder));
        let lock = lock.and_then(|lock| lock.lock().map(|()| lock));
        let mut undo_log = Self {
            _lock: lock.with_context(|| format!("cannot use {}", folder.display()))?,
            folder,
            changes: Vec::new(),
        };
        if undo_log.path().exists() {
            let unreadable = format!(
                "cannot read {}; the backups beside it are your clients' files as they were",
                undo_log.path().display()
            );
            undo_log.changes = read(&undo_log.path()).context(unreadable)?;
        }
        Ok(undo_log)
    }

    /// Notes that import itself has rewritten a server's table, so that an undo does not take that for the user's edit.
    pub fn follow(&mut self, server: &str, old: &Members, new: &Members) -> anyhow::Result<()> {
        let mut has_changed = false;
        for change in &mut self.changes {
            if change.server == server && change.added.as_ref() == Some(old) {
                change.added = Some(new.clone());
                has_changed = true;
            }
        }
        if has_changed { self.save() } else { Ok(()) }
    }

    pub fn save(&self) -> anyhow::Result<()> {
        disk::replace(&self.path(), &saved::encode(&self.changes)?, disk::PRIVATE)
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
    saved::decode(&config::read_text(path)?)
}
