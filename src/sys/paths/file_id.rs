//! Tells a file from another that has taken its name.

use std::fs::{self, Metadata};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// No other file gets the same id for as long as this one is open or bound.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FileId {
    device: u64,
    inode: u64,
}

impl FileId {
    /// Gives `None` if nothing can be found at the path.
    pub fn at(path: &Path) -> Option<Self> {
        fs::metadata(path).ok().map(Self::from)
    }

    /// Tells whether an open file is still the one at a path.
    pub fn is_at(file: impl AsFd, path: &Path) -> bool {
        match (rustix::fs::fstat(file), rustix::fs::stat(path)) {
            (Ok(open), Ok(named)) => (open.st_dev, open.st_ino) == (named.st_dev, named.st_ino),
            _ => false,
        }
    }
}

impl From<Metadata> for FileId {
    fn from(file: Metadata) -> Self {
        Self { device: file.dev(), inode: file.ino() }
    }
}
