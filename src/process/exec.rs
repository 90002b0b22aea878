//! What this process needs to replace its own program.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{MemfdFlags, memfd_create};

/// Gives the path that we were run by. Its symbolic links are left unresolved, since an install may repoint one.
pub fn own_path() -> io::Result<PathBuf> {
    let path = Path::new(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()));
    let is_us = fs::canonicalize(path).is_ok_and(|real| std::env::current_exe().is_ok_and(|exe| exe == real));
    if is_us && !path.starts_with("/proc") { std::path::absolute(path) } else { std::env::current_exe() }
}

/// Makes a file that is only in memory, and stays open across an `exec`.
pub fn inheritable_file(name: &str) -> io::Result<File> {
    Ok(memfd_create(name, MemfdFlags::empty())?.into())
}
