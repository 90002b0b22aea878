//! Reads the files that decide what we run, and refuses those that another account could have written.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::unistd::{Gid, Group, Uid, User};
use rustix::fs::{StatVfsMountFlags, statvfs};

/// This is far larger than any config, even that of a client which keeps its history in the same file.
const MAX_FILE_BYTES: u64 = 256 << 20;
const GROUP_WRITES: u32 = 0o020;
const ANYONE_WRITES: u32 = 0o002;
const STICKY: u32 = 0o1000;

pub fn read_text(path: &Path) -> io::Result<String> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(io::Error::other("this is not a regular file"));
    }
    if metadata.len() > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("this file is larger than {} MiB", MAX_FILE_BYTES >> 20)));
    }
    String::from_utf8(fs::read(path)?).map_err(|error| {
        let line = line_at(error.as_bytes(), error.utf8_error().valid_up_to());
        io::Error::other(format!("line {line} is not UTF-8; save the file as UTF-8"))
    })
}

/// Returns the number of the line that holds the byte at `offset`, counting from 1.
pub fn line_at(text: &[u8], offset: usize) -> usize {
    1 + memchr::memchr_iter(b'\n', text.get(..offset).unwrap_or(text)).count()
}

/// Reads a file, unless another account can write it or the folder that it is in.
pub fn read_guarded(path: &Path) -> io::Result<String> {
    let text = read_text(path)?;
    let (named, real) = (std::path::absolute(path)?, fs::canonicalize(path)?);
    let link_folder = named.parent().filter(|folder| !is_roots_read_only_mount(folder));
    // Whoever can write a folder can replace the file, or the link to it.
    for guarded in [Some(real.as_path()), real.parent(), link_folder].into_iter().flatten() {
        refuse_other_writers(guarded, &fs::metadata(guarded)?)?;
    }
    Ok(text)
}

/// Kubernetes mounts a ConfigMap read-only, as links in a folder whose mode lets anyone write.
fn is_roots_read_only_mount(folder: &Path) -> bool {
    fs::metadata(folder).is_ok_and(|metadata| metadata.uid() == 0)
        && statvfs(folder).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::RDONLY))
}

fn refuse_other_writers(path: &Path, metadata: &Metadata) -> io::Result<()> {
    let our_uid = Uid::effective();
    let owner = Uid::from_raw(metadata.uid());
    // In a sticky folder, such as /tmp, only a file's owner can replace it.
    let mode = if metadata.is_dir() && metadata.mode() & STICKY != 0 { 0 } else { metadata.mode() };
    let (who, remedy) = if owner != our_uid && !owner.is_root() {
        (format!("its owner, uid {owner},"), format!("chown {our_uid}"))
    } else if mode & ANYONE_WRITES != 0 {
        ("any account".to_owned(), "chmod go-w".to_owned())
    } else if mode & GROUP_WRITES != 0 && !is_own_group(Gid::from_raw(metadata.gid()), our_uid) {
        ("its group".to_owned(), "chmod g-w".to_owned())
    } else {
        return Ok(());
    };
    let path = path.to_string_lossy();
    let quoted = shlex::try_quote(&path).map_err(io::Error::other)?;
    let message = format!("{path} is writable by {who} and decides what mcpwarden runs; run `{remedy} {quoted}`");
    Err(io::Error::new(io::ErrorKind::PermissionDenied, message))
}

/// Many systems give each account a group to itself, and make every new file writable by it.
fn is_own_group(gid: Gid, our_uid: Uid) -> bool {
    let (Ok(Some(user)), Ok(Some(group))) = (User::from_uid(our_uid), Group::from_gid(gid)) else { return false };
    !our_uid.is_root()
        && user.gid == gid
        && user.name == group.name
        && group.mem.iter().all(|member| *member == user.name)
}
