//! Holds the options that every command takes, and finds the files and the supervisor that they point at.

use std::path::{Path, PathBuf};

use anyhow::Context as _;
use clap::ValueHint;

use super::detach;
use crate::config::{self, Host, SshDestination};
use crate::control::{self, Client, Purpose, Remote, Ssh, Target};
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
    pub ssh: Option<SshDestination>,

    /// How to run mcpwarden on that host, such as a full path or 'sudo -u ACCOUNT mcpwarden'
    #[arg(long, global = true, value_name = "COMMAND")]
    pub remote_command: Option<String>,

    /// Operate these hosts of the config: `all`, or names and globs with commas between them
    #[arg(long, global = true, value_name = "NAMES")]
    pub hosts: Option<String>,

    /// This is set when the context leads to one of the config's hosts.
    #[arg(skip)]
    pub is_configured_host: bool,

    /// That host's `command`, if it has one.
    #[arg(skip)]
    pub host_command: Option<Vec<String>>,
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

    /// Whether the supervisor is on another machine, so that no file here is its own.
    pub fn is_remote(&self) -> bool {
        self.ssh.is_some() || self.host_command.is_some()
    }

    pub fn target(&self) -> anyhow::Result<Target> {
        if !self.is_remote() {
            // Carrying on would act on this host, where the operator meant another.
            anyhow::ensure!(self.remote_command.is_none(), CommandError::misuse("--remote-command needs --ssh HOST"));
            return Ok(Target::Socket(self.control_socket()?.path));
        }
        let paths = [("--state-dir", &self.state_dir), ("--socket", &self.socket)];
        let option = |(flag, path): (&str, &Option<PathBuf>)| {
            let text = path.as_ref()?.to_str().with_context(|| format!("with --ssh, {flag} must be UTF-8"));
            Some(text.map(|text| format!("{flag}={text}")))
        };
        let arguments: Vec<_> = paths.into_iter().filter_map(option).collect::<anyhow::Result<_>>()?;
        let program = self.remote_command.clone().unwrap_or_else(|| "mcpwarden".into());
        Ok(Target::Remote(match self.ssh.clone() {
            Some(host) => Remote::Ssh(Ssh { host, program, arguments, is_configured: self.is_configured_host }),
            None => Remote::Command(self.host_command.iter().flatten().cloned().chain(arguments).collect()),
        }))
    }

    /// Gives the name of each host that `--hosts` chooses, in order, with a context that leads to it.
    pub fn selected_hosts(&self) -> anyhow::Result<Vec<(String, Self)>> {
        if self.ssh.is_some() || self.remote_command.is_some() || self.state_dir.is_some() || self.socket.is_some() {
            anyhow::bail!(CommandError::misuse(
                "--hosts cannot be combined with --ssh, --remote-command, --state-dir or --socket; \
                 set those under each [hosts.NAME]"
            ));
        }
        let hosts = config::inspect(&self.config_path()?)?.hosts;
        let patterns = self.hosts.as_deref().unwrap_or_default();
        // Each host takes up to four descriptors.
        crate::process::raise_descriptor_limit();
        let mut selected = Vec::new();
        for (name, host) in config::select_hosts(&hosts, patterns).map_err(CommandError::misuse)? {
            let context = self.leading_to(host).map_err(|why| CommandError::misuse(format!("hosts.{name}: {why}")))?;
            selected.push((name.to_owned(), context));
        }
        Ok(selected)
    }

    fn leading_to(&self, host: &Host) -> Result<Self, String> {
        let path = |written: &Option<String>| written.as_deref().map(|written| host.path(written)).transpose();
        Ok(Self {
            state_dir: path(&host.state_dir)?,
            socket: path(&host.socket)?,
            ssh: host.ssh.clone(),
            remote_command: host.remote_command.clone(),
            hosts: None,
            is_configured_host: true,
            host_command: host.expanded_command()?,
            ..self.clone()
        })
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
