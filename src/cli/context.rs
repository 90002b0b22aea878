//! The options that every command takes, and the files and supervisor that they point at.

use std::path::{Path, PathBuf};

use clap::ValueHint;

use crate::control::Client;
use crate::paths::{self, StateDir};

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Context {
    /// The config file [default: $MCPWARDEN_CONFIG, else ~/.config/mcpwarden/config.toml]
    #[arg(long, global = true, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// The folder of sockets and history [default: $MCPWARDEN_STATE_DIR, else ~/.local/state/mcpwarden]
    #[arg(long, global = true, value_name = "FOLDER", value_hint = ValueHint::DirPath)]
    pub state_dir: Option<PathBuf>,

    /// Another account's supervisor: its [control] socket, or for `connect` its [gateway] socket
    #[arg(long, global = true, value_name = "PATH")]
    pub socket: Option<PathBuf>,
}

/// Where a supervisor is expected to listen.
#[derive(Clone, Debug)]
pub struct Socket {
    pub path: PathBuf,
    /// It is in this account's state folder, so that we may start its supervisor.
    pub ours: bool,
}

impl Context {
    pub fn config_path(&self) -> anyhow::Result<PathBuf> {
        paths::config_file(self.config.clone())
    }

    pub fn state(&self) -> anyhow::Result<StateDir> {
        StateDir::locate(self.state_dir.clone())
    }

    pub fn agent_socket(&self) -> anyhow::Result<Socket> {
        self.socket(StateDir::agent_socket)
    }

    /// `--socket`, else our own, unless we have no supervisor, name no folder, and the host has one.
    fn socket(&self, in_folder: fn(&StateDir) -> PathBuf) -> anyhow::Result<Socket> {
        if let Some(path) = self.socket.clone() {
            return Ok(Socket { path, ours: false });
        }
        let (own, hosts) = (in_folder(&self.state()?), in_folder(&StateDir::at(paths::HOST_SOCKETS.into())));
        let vacant = |path: &Path| paths::connect(path).is_err_and(|error| paths::nobody_listens(&error));
        let use_hosts = paths::named_state_dir(self.state_dir.clone()).is_none() && hosts.exists() && vacant(&own);
        Ok(Socket { path: if use_hosts { hosts } else { own }, ours: !use_hosts })
    }

    /// A connection to the supervisor, or `None` if none runs.
    pub async fn running(&self) -> anyhow::Result<Option<Client>> {
        todo!()
    }

    /// Starts a detached supervisor unless one runs, and blocks until it serves. Many may call this at once.
    pub fn ensure_supervisor(&self) -> anyhow::Result<()> {
        todo!()
    }
}
