//! Where our files and sockets are, and whose they are.

mod account;
mod file_id;
mod socket;

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf, absolute};

use anyhow::Context;
use etcetera::BaseStrategy;
use etcetera::base_strategy::Xdg;
use nix::unistd::Uid;

pub use self::account::{account, in_group};
pub use self::file_id::FileId;
pub use self::socket::{SocketFile, bind, connect, is_own_account, nobody_listens};
use crate::sys::disk;

/// Where a supervisor that serves the whole host has its sockets.
pub const HOST_SOCKETS: &str = "/run/mcpwarden";

const NO_HOME: &str = "this account has no home folder; set HOME, or pass --config and --state-dir";

/// Gives the absolute path of the config. The flag comes first, then `MCPWARDEN_CONFIG`, and then the XDG folder.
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

    /// Gives the folder that the user named, or else the XDG one, as an absolute path.
    pub fn locate(flag: Option<PathBuf>) -> anyhow::Result<Self> {
        match named_state_dir(flag) {
            Some(path) => Ok(Self(absolute(path)?)),
            None => Ok(Self(Xdg::new().ok().and_then(|xdg| xdg.state_dir()).context(NO_HOME)?.join("mcpwarden"))),
        }
    }

    /// Makes the folder if need be, and makes sure that it is ours alone.
    pub fn create(&self) -> io::Result<()> {
        let create = || {
            disk::create_private_folder(&self.0)?;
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

    /// The supervisor locks this for as long as it runs.
    pub fn lock_file(&self) -> PathBuf {
        self.0.join("supervisor.lock")
    }

    /// Whoever is starting a detached supervisor locks this.
    pub fn start_lock_file(&self) -> PathBuf {
        self.0.join("start.lock")
    }

    /// This is locked for as long as a supervisor's servers may run, which is a little longer if it is killed.
    pub fn trees_lock_file(&self) -> PathBuf {
        self.0.join("trees.lock")
    }

    pub fn database(&self) -> PathBuf {
        self.0.join("history.db")
    }

    pub fn usual_times(&self) -> PathBuf {
        self.path().join("usual-times.json")
    }

    /// The troubles that alerts have told of, and not yet of their ends.
    pub fn told_alerts(&self) -> PathBuf {
        self.path().join("alerts.json")
    }

    /// This holds a cache for each time that an `npx` server is pinned to.
    pub fn npm_caches(&self) -> PathBuf {
        self.path().join("npm-pins")
    }

    /// The stderr of a detached supervisor.
    pub fn log_file(&self) -> PathBuf {
        self.0.join("supervisor.log")
    }

    /// The files, other than the database, in which the supervisor keeps what it has learned. It never deletes them.
    pub fn own_files(&self) -> Vec<PathBuf> {
        vec![self.usual_times(), self.told_alerts()]
    }

    /// The folder of the backups that `import` makes.
    pub fn imports(&self) -> PathBuf {
        self.0.join("imports")
    }

    /// The folder of stored logins.
    pub fn credentials(&self) -> PathBuf {
        self.0.join("credentials")
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;

    use super::*;

    #[test]
    fn a_socket_works_at_a_path_longer_than_its_address() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("deep".repeat(40)).join("control");
        let _listener = bind(&path, 0o600).unwrap();
        connect(&path).unwrap();
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
    }

    #[test]
    fn binding_spares_a_live_socket_and_a_plain_file() {
        let folder = tempfile::tempdir().unwrap();
        let (socket, file) = (folder.path().join("socket"), folder.path().join("notes"));
        let _listener = bind(&socket, 0o600).unwrap();
        assert_eq!(bind(&socket, 0o600).unwrap_err().kind(), ErrorKind::AddrInUse);

        fs::write(&file, "keep me").unwrap();
        assert_eq!(bind(&file, 0o600).unwrap_err().kind(), ErrorKind::AlreadyExists);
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
