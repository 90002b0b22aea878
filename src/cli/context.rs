//! Holds the options that every command takes, and finds the files and the supervisor that they point at.

use std::path::{Path, PathBuf};

use anyhow::Context as _;
use clap::ValueHint;

use super::detach;
use crate::control::{self, Client, Host, Purpose, Ssh, Target};
use crate::snapshot::CommandError;
use crate::sys::paths::{self, StateDir};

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

    /// Operate that host's supervisor, through ssh; --state-dir and --socket are then paths there
    #[arg(long, global = true, value_name = "HOST", value_hint = ValueHint::Hostname)]
    pub ssh: Option<Host>,

    /// How to run mcpwarden on that host, such as a full path or 'sudo -u ACCOUNT mcpwarden'
    #[arg(long, global = true, value_name = "COMMAND")]
    pub remote_command: Option<String>,
}

/// A supervisor is expected to listen at this socket.
#[derive(Clone, Debug)]
pub struct Socket {
    pub path: PathBuf,
    /// This is true if the socket is in this account's state folder, so that we may start its supervisor.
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

    pub fn control_socket(&self) -> anyhow::Result<Socket> {
        self.socket(StateDir::control_socket)
    }

    /// Chooses `--socket` if it is given, and otherwise the socket in our state folder. The host's shared socket is
    /// chosen only if it exists, no state folder was named, and no supervisor of our own runs.
    fn socket(&self, in_folder: fn(&StateDir) -> PathBuf) -> anyhow::Result<Socket> {
        if let Some(path) = self.socket.clone() {
            return Ok(Socket { path, ours: false });
        }
        let own = in_folder(&self.state()?);
        let hosts = in_folder(&StateDir::at(paths::HOST_SOCKETS.into()));
        let is_unused = |path: &Path| paths::connect(path).is_err_and(|error| paths::nobody_listens(&error));
        let use_hosts = paths::named_state_dir(self.state_dir.clone()).is_none() && hosts.exists() && is_unused(&own);
        if use_hosts {
            log::debug!("using the host's {}, since nothing listens at {}", hosts.display(), own.display());
        }
        Ok(Socket { path: if use_hosts { hosts } else { own }, ours: !use_hosts })
    }

    pub fn target(&self) -> anyhow::Result<Target> {
        let Some(host) = self.ssh.clone() else {
            // Carrying on would act on this host, where the operator meant another.
            anyhow::ensure!(self.remote_command.is_none(), CommandError::misuse("--remote-command needs --ssh HOST"));
            return Ok(Target::Socket(self.control_socket()?.path));
        };
        let paths = [("--state-dir", &self.state_dir), ("--socket", &self.socket)];
        let option = |(flag, path): (&str, &Option<PathBuf>)| {
            let text = path.as_ref()?.to_str().with_context(|| format!("with --ssh, {flag} must be UTF-8"));
            Some(text.map(|text| format!("{flag}={text}")))
        };
        let arguments = paths.into_iter().filter_map(option).collect::<anyhow::Result<_>>()?;
        let program = self.remote_command.clone().unwrap_or_else(|| "mcpwarden".into());
        Ok(Target::Ssh(Ssh { host, program, arguments }))
    }

    pub async fn client(&self, purpose: Purpose) -> anyhow::Result<Client> {
        Ok(Client::open(&self.target()?, purpose).await?)
    }

    /// Connects to the supervisor, or returns `None` if none runs.
    pub async fn running(&self) -> anyhow::Result<Option<Client>> {
        match Client::open(&self.target()?, Purpose::Operate).await {
            Err(control::Error::Absent(_)) => Ok(None),
            outcome => Ok(Some(outcome?)),
        }
    }

    /// Starts a detached supervisor unless one runs, and blocks until it serves. Many may call this at once.
    pub fn ensure_supervisor(&self) -> anyhow::Result<()> {
        detach::start_unless_running(&self.config_path()?, &self.state()?)
    }
}
