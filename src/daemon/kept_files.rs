//! Holds the small files of the state folder open, so that they can be written again if they are deleted.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

use crate::sys::disk;
use crate::sys::paths::{FileId, StateDir};

/// Each file costs a descriptor. Any beyond these are not made again.
const MAX_FILES: usize = 128;

#[derive(Default)]
pub struct KeptFiles(BTreeMap<PathBuf, Kept>);

struct Kept {
    file: File,
    /// It was missing at the last look too. One look is not enough to forget it, since `rm -r` may have been halfway.
    was_missing: bool,
    /// It went with the folder, and has yet to be written again.
    is_owed: bool,
}

impl KeptFiles {
    /// Writes the missing files again, and gives their paths. A login or a backup that is deleted by itself stays so,
    /// since `logout` and `import --undo` do that. This blocks.
    pub fn restore(&mut self, state: &StateDir, has_lost_folder: bool) -> Vec<PathBuf> {
        let own_files = state.own_files();
        let mut restored = Vec::new();
        self.0.retain(|path, kept| {
            if !matches!(path.try_exists(), Ok(false)) {
                (kept.was_missing, kept.is_owed) = (false, false);
                return true;
            }
            kept.is_owed |= has_lost_folder || own_files.contains(path);
            if !kept.is_owed {
                return !std::mem::replace(&mut kept.was_missing, true);
            }
            match copy(&mut kept.file, path) {
                Ok(()) => restored.push(path.clone()),
                Err(error) => log::debug!("cannot write {} again: {error}", path.display()),
            }
            true
        });
        let mut paths = own_files;
        [state.credentials(), state.imports()].iter().for_each(|folder| list_files(folder, &mut paths));
        paths.into_iter().for_each(|path| self.keep(path));
        restored
    }

    fn keep(&mut self, path: PathBuf) {
        let must_open = match self.0.get(&path) {
            Some(kept) => !FileId::is_at(&kept.file, &path),
            None => self.0.len() < MAX_FILES,
        };
        if must_open && let Ok(file) = File::open(&path) {
            self.0.insert(path, Kept { file, was_missing: false, is_owed: false });
        }
    }
}

fn list_files(folder: &Path, paths: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        match entry.file_type() {
            _ if paths.len() >= MAX_FILES => return,
            Ok(kind) if kind.is_dir() => list_files(&entry.path(), paths),
            Ok(kind) if kind.is_file() => paths.push(entry.path()),
            _ => {}
        }
    }
}

/// A file that somebody has written meanwhile is newer, and stays.
fn copy(file: &mut File, path: &Path) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    disk::create_private_folder(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    file.rewind()?;
    io::copy(file, &mut draft)?;
    draft.as_file().sync_all()?;
    draft.persist_noclobber(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_a_login() -> (tempfile::TempDir, StateDir, PathBuf, KeptFiles) {
        let folder = tempfile::tempdir().unwrap();
        let state = StateDir::at(folder.path().join("state"));
        let login = state.credentials().join("db.json");
        let mut kept = KeptFiles::default();
        for text in ["old", "new"] {
            [&login, &state.usual_times()].iter().for_each(|path| disk::replace(path, text, disk::PRIVATE).unwrap());
            assert_eq!(kept.restore(&state, false), [] as [PathBuf; 0]);
        }
        (folder, state, login, kept)
    }

    #[test]
    fn the_newest_contents_come_back_even_if_a_look_fell_amid_the_deletion() {
        let (_folder, state, login, mut kept) = with_a_login();
        fs::remove_file(&login).unwrap();
        kept.restore(&state, false);
        fs::remove_dir_all(state.path()).unwrap();
        assert_eq!(kept.restore(&state, true), [login.clone(), state.usual_times()]);
        assert_eq!([login, state.usual_times()].map(|path| fs::read_to_string(path).unwrap()), ["new"; 2]);
    }

    #[test]
    fn a_logout_is_not_undone() {
        let (_folder, state, login, mut kept) = with_a_login();
        [&login, &state.usual_times()].iter().for_each(|path| fs::remove_file(path).unwrap());
        assert_eq!(kept.restore(&state, false), [state.usual_times()]);
        kept.restore(&state, false);
        kept.restore(&state, true);
        assert!(!login.exists());
    }
}
