//! One supervisor for each state folder. The lock's file holds its pid while it runs, and nothing after a clean end.

use std::fs::{File, TryLockError};
use std::io::{self, read_to_string};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use anyhow::{Context as _, bail};

use crate::sys::paths::StateDir;

pub struct Lock(File);

impl Lock {
    /// Takes the lock, and gives the pid of an earlier supervisor that did not end cleanly.
    pub fn take(state: &StateDir) -> anyhow::Result<(Self, Option<u32>)> {
        let path = state.lock_file();
        let cannot = || format!("cannot lock {}", path.display());
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(&path).with_context(cannot)?;
        let locked = file.try_lock();
        let pid = read_to_string(&file).ok().and_then(|text| text.trim().parse().ok());
        match locked {
            Ok(()) => Ok((Self(file), pid)),
            Err(TryLockError::Error(error)) => Err(error).with_context(cannot),
            Err(TryLockError::WouldBlock) => bail!(
                "a supervisor ({}) already holds {}; `mcpwarden stop` ends it, or --state-dir names another folder",
                pid.map_or_else(|| "still starting".into(), |pid| format!("pid {pid}")),
                state.path().display()
            ),
        }
    }

    pub fn inherit(descriptor: OwnedFd) -> Self {
        Self(descriptor.into())
    }

    /// A full disk must not keep the supervisor from serving, so this may do nothing.
    pub fn mark_running(&self) {
        let _: io::Result<()> = self.0.write_all_at(format!("{:<10}\n", std::process::id()).as_bytes(), 0);
    }

    pub fn mark_clean_end(&self) {
        let _ = self.0.set_len(0);
    }
}

impl AsFd for Lock {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
