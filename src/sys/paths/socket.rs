//! Unix sockets at paths of any length.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use super::FileId;

/// The file of a socket that we listen on.
#[derive(Clone, Debug)]
pub struct SocketFile {
    pub path: PathBuf,
    id: Option<FileId>,
}

impl SocketFile {
    /// Takes whatever is at the path now for ours.
    pub fn at(path: &Path) -> Self {
        Self { path: path.to_owned(), id: FileId::at(path) }
    }

    pub fn is_in_place(&self) -> bool {
        self.id.is_some() && FileId::at(&self.path) == self.id
    }

    /// Another socket that has taken its place is left alone.
    pub fn remove(&self) {
        if self.is_in_place() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Listens at `path`, replacing a socket that nobody listens on. The listener is blocking, and errors name the path.
pub fn bind(path: &Path, mode: u32) -> io::Result<UnixListener> {
    let bind = || {
        if let Some(folder) = path.parent() {
            DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        }
        remove_stale_socket(path)?;
        let listener = by_short_path(path, |short| UnixListener::bind(short))?;
        fs::set_permissions(path, Permissions::from_mode(mode))?;
        Ok(listener)
    };
    bind().map_err(|error: io::Error| {
        io::Error::new(error.kind(), format!("cannot listen on {}: {error}", path.display()))
    })
}

/// The stream is blocking.
pub fn connect(path: &Path) -> io::Result<UnixStream> {
    by_short_path(path, |short| UnixStream::connect(short))
}

/// Whether an error from [`connect`] means that no supervisor runs there.
pub fn nobody_listens(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused)
}

/// Tells whether the other end runs under our own account.
pub fn is_own_account(stream: &UnixStream) -> bool {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut length = size_of::<libc::ucred>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes to `peer`. rustix has this call, but its result cannot hold the
    // pid 0 that stands for a peer in another PID namespace.
    let result = unsafe {
        libc::getsockopt(
            stream.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &raw mut length,
        )
    };
    result == 0 && peer.uid == rustix::process::geteuid().as_raw()
}

fn remove_stale_socket(path: &Path) -> io::Result<()> {
    let Ok(found) = fs::symlink_metadata(path) else { return Ok(()) };
    if !found.file_type().is_socket() {
        return Err(io::Error::new(ErrorKind::AlreadyExists, "a file that is no socket is in the way"));
    }
    match connect(path) {
        Ok(_) => Err(io::Error::new(ErrorKind::AddrInUse, "another process listens there")),
        Err(error) if nobody_listens(&error) => fs::remove_file(path),
        Err(error) => Err(error),
    }
}

/// A socket's address holds about 100 bytes, so a longer path is reached through a descriptor of its folder.
fn by_short_path<T>(path: &Path, open: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let (Err(_), Some(folder), Some(name)) = (SocketAddr::from_pathname(path), path.parent(), path.file_name()) else {
        return open(path);
    };
    let folder = rustix::fs::open(folder, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    open(&Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name))
}
