//! Where our files and sockets are, and whose they are.

use std::ffi::CString;
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt, chown};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::{Path, PathBuf, absolute};

use anyhow::Context;
use etcetera::BaseStrategy;
use etcetera::base_strategy::Xdg;
use nix::unistd::{Gid, Group, Uid, User, getgrouplist};
use rustix::fs::{Mode, OFlags};

use crate::snapshot::Text;

/// Where a supervisor that serves the whole host has its sockets.
pub const HOST_SOCKETS: &str = "/run/mcpwarden";

const NO_HOME: &str = "this account has no home folder; set HOME, or pass --config and --state-dir";

/// The flag, else `MCPWARDEN_CONFIG`, else the XDG place. Always absolute.
pub fn config_file(flag: Option<PathBuf>) -> anyhow::Result<PathBuf> {
    match flag.or_else(|| variable("MCPWARDEN_CONFIG")) {
        Some(path) => Ok(absolute(path)?),
        None => Ok(Xdg::new().context(NO_HOME)?.config_dir().join("mcpwarden/config.toml")),
    }
}

/// The state folder that the user named, by the flag or by `MCPWARDEN_STATE_DIR`.
pub fn named_state_dir(flag: Option<PathBuf>) -> Option<PathBuf> {
    flag.or_else(|| variable("MCPWARDEN_STATE_DIR"))
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The folder of one supervisor's sockets, history and credentials.
#[derive(Clone, Debug, PartialEq)]
pub struct StateDir(PathBuf);

impl StateDir {
    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    /// The named folder, else the XDG place. Always absolute.
    pub fn locate(flag: Option<PathBuf>) -> anyhow::Result<Self> {
        match named_state_dir(flag) {
            Some(path) => Ok(Self(absolute(path)?)),
            None => Ok(Self(Xdg::new().ok().and_then(|xdg| xdg.state_dir()).context(NO_HOME)?.join("mcpwarden"))),
        }
    }

    /// Makes the folder if need be, and makes sure that it is ours alone.
    pub fn create(&self) -> io::Result<()> {
        let create = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
            let found = fs::metadata(&self.0)?;
            if found.uid() != Uid::effective().as_raw() {
                return Err(io::Error::other(format!("it belongs to {}", account(found.uid()))));
            }
            if found.mode() & 0o1000 != 0 {
                return Err(io::Error::other("it is shared with other accounts"));
            }
            fs::set_permissions(&self.0, Permissions::from_mode(0o700))
        };
        create().map_err(|error| {
            let folder = self.0.display();
            io::Error::new(error.kind(), format!("cannot keep state in {folder}: {error}; choose another --state-dir"))
        })
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn control_socket(&self) -> PathBuf {
        self.0.join("control")
    }

    pub fn agent_socket(&self) -> PathBuf {
        self.0.join("agents")
    }

    /// Locked by the supervisor for as long as it runs.
    pub fn lock_file(&self) -> PathBuf {
        self.0.join("supervisor.lock")
    }

    /// Locked by whoever is starting a detached supervisor.
    pub fn start_lock_file(&self) -> PathBuf {
        self.0.join("start.lock")
    }

    /// Locked for as long as a supervisor's servers may run, which is a little longer if it is killed.
    pub fn trees_lock_file(&self) -> PathBuf {
        self.0.join("trees.lock")
    }

    pub fn database(&self) -> PathBuf {
        self.0.join("history.db")
    }

    /// The stderr of a detached supervisor.
    pub fn log_file(&self) -> PathBuf {
        self.0.join("supervisor.log")
    }

    /// The folder of stored logins.
    pub fn credentials(&self) -> PathBuf {
        self.0.join("credentials")
    }
}

/// Listens at `path`, replacing a socket that nobody listens on. The listener is blocking, and errors name the path.
pub fn bind(path: &Path, mode: u32, group: Option<&str>) -> io::Result<UnixListener> {
    let bind = || {
        let gid = group.map(group_id).transpose()?;
        if let Some(folder) = path.parent() {
            DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        }
        remove_stale_socket(path)?;
        let listener = by_short_path(path, |short| UnixListener::bind(short))?;
        chown(path, None, gid.map(Gid::as_raw))?;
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

/// An account's name, or `uid N`. This may ask a directory service, and so may block.
pub fn account(uid: u32) -> Text {
    user(uid).map_or_else(|| format!("uid {uid}"), |user| user.name).into()
}

/// Whether a peer is in a group, given by name or by number. This may block, as [`account`] may.
pub fn in_group(uid: u32, gid: u32, group: &str) -> bool {
    let Ok(wanted) = group_id(group) else { return false };
    let memberships = || user(uid).and_then(|user| getgrouplist(&CString::new(user.name).ok()?, user.gid).ok());
    wanted.as_raw() == gid || memberships().is_some_and(|groups| groups.contains(&wanted))
}

fn user(uid: u32) -> Option<User> {
    User::from_uid(Uid::from_raw(uid)).ok().flatten()
}

fn group_id(group: &str) -> io::Result<Gid> {
    let by_name = Group::from_name(group).ok().flatten().map(|found| found.gid);
    let gid = by_name.or_else(|| group.parse().ok().map(Gid::from_raw));
    gid.ok_or_else(|| io::Error::other(format!("this host has no group named {group:?}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_works_at_a_path_longer_than_its_address() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("deep".repeat(40)).join("control");
        let _listener = bind(&path, 0o600, None).unwrap();
        connect(&path).unwrap();
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
    }

    #[test]
    fn binding_spares_a_live_socket_and_a_plain_file() {
        let folder = tempfile::tempdir().unwrap();
        let (socket, file) = (folder.path().join("socket"), folder.path().join("notes"));
        let _listener = bind(&socket, 0o600, None).unwrap();
        assert_eq!(bind(&socket, 0o600, None).unwrap_err().kind(), ErrorKind::AddrInUse);

        fs::write(&file, "keep me").unwrap();
        assert_eq!(bind(&file, 0o600, None).unwrap_err().kind(), ErrorKind::AlreadyExists);
        assert_eq!(fs::read_to_string(&file).unwrap(), "keep me");
    }

    #[test]
    fn a_state_folder_that_others_could_enter_is_closed_to_them() {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(folder.path(), Permissions::from_mode(0o755)).unwrap();
        StateDir::at(folder.path().into()).create().unwrap();
        assert_eq!(fs::metadata(folder.path()).unwrap().mode() & 0o777, 0o700);
    }
}
