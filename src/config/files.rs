//! Remembers the files that a start was resolved from, so that it can be repeated after they have changed.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use super::{Launch, Place};

/// The text of each `env_file` and `${file:}`, by its path. It holds secrets, and so never touches a disk.
#[derive(Clone, Default, PartialEq)]
pub struct Files(pub BTreeMap<PathBuf, String>);

impl Files {
    /// Gives the text that is remembered, or else reads the file and remembers that.
    pub(super) fn read(&mut self, path: &Path, read: fn(&Path) -> io::Result<String>) -> io::Result<String> {
        if let Some(text) = self.0.get(path) {
            return Ok(text.clone());
        }
        let text = read(path)?;
        self.0.insert(path.to_owned(), text.clone());
        Ok(text)
    }
}

impl std::fmt::Debug for Files {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_set().entries(self.0.keys()).finish()
    }
}

impl Launch {
    /// Tells whether a start would now get other values than it did from `files`, or would fail to read them. A new
    /// comment in an `env_file` is no change. This blocks.
    pub fn has_changed_since(&self, place: &Place, files: &Files) -> bool {
        let values = |files| self.resolve_from(place, files).map(|resolved| (resolved.program, resolved.remote));
        !files.0.is_empty() && values(files.clone()) != values(Files::default())
    }
}
