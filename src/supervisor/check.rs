//! Tries a server's settings on a throwaway copy, outside the fleet.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Handle;
use super::launch::{Child, prepare};
use crate::config::{self, Config, Place};
use crate::model::{InstanceKey, Text, units};
use crate::process::{Exit, Processes};
use crate::snapshot::CommandError;
use crate::sys::paths::StateDir;
use crate::upstream::{Fault, Link, LinkError, Options};

/// A scoped server needs the folder of an agent, so one is made up when no agent asked for it.
pub fn stand_in_place(config: &Config, folder: Option<&Path>) -> Place {
    let folder = folder.or(config.gateway.workspace_roots.first().map(|root| root.as_path()));
    let folder = folder.map(Path::to_owned).or_else(std::env::home_dir);
    Place { folder: folder.map(Arc::<Path>::from), ..Place::default() }
}

/// Starts a server, shakes hands and stops it. Says what it found, or why it failed and then what to try.
pub async fn check_copy(
    name: &str,
    config: &Config,
    folder: Option<&Path>,
    state_dir: &StateDir,
    processes: &Processes,
) -> Result<String, CommandError> {
    let unknown = || CommandError::failed(format!("the config has no server named {name}"));
    let settings = config.servers.get(name).ok_or_else(unknown)?;
    let place = if settings.scope == config::Scope::Shared { Place::default() } else { stand_in_place(config, folder) };
    let began = Instant::now();
    // A missing program or variable states its own remedy.
    let prepared = prepare(name, settings.clone(), place, state_dir).await;
    let _secrets = prepared.as_ref().map(|prepared| prepared.secrets.clone()).ok();
    let launched = prepared.and_then(|prepared| prepared.launch(processes, Arc::default()));
    let (child, endpoint) = launched.map_err(|cause| failure(&cause, None))?;
    let options = Options {
        transport: settings.launch.transport,
        protocol: settings.launch.protocol,
        max_message: config.gateway.max_message,
        capabilities: serde_json::json!({}),
        session: None,
    };
    let exit = async {
        match &child {
            Some(child) => child.tree.exited().await,
            None => std::future::pending().await,
        }
    };
    let outcome = tokio::select! {
        opened = endpoint.open(options, Arc::new(drop)) => match opened {
            Ok(link) => Ok(describe_and_close(&link, began).await),
            Err(error) => Err(CheckError::of(error, child.as_ref()).await),
        },
        exit = exit => Err(CheckError::Exited(exit)),
        () = tokio::time::sleep(settings.start_timeout) => Err(CheckError::Silent(settings.start_timeout)),
    };
    let outcome = outcome.map_err(|error| {
        let cause = error.cause(name);
        let cause = child.as_ref().map(|child| child.cause_with_stderr(&cause).in_full()).unwrap_or(cause.into());
        failure(&cause, error.remedy(child.is_some()))
    });
    if let Some(child) = child {
        child.end(settings.stop_grace).await;
    }
    outcome
}

fn failure(cause: &str, remedy: Option<&str>) -> CommandError {
    CommandError { lines: std::iter::once(cause).chain(remedy).map(Text::new).collect(), misuse: false }
}

fn describe(link: &Link) -> String {
    format!("{}, protocol {}", link.transport(), link.handshake().version)
}

async fn describe_and_close(link: &Link, began: Instant) -> String {
    let found = format!("{}, ready in {}", describe(link), units::duration(began.elapsed()));
    link.close();
    link.closed().await;
    found
}

enum CheckError {
    Silent(Duration),
    Exited(Exit),
    Link(LinkError),
}

impl CheckError {
    /// A process that has died explains its lost link.
    async fn of(error: LinkError, child: Option<&Child>) -> Self {
        match child {
            Some(child) if error.fault == Fault::Lost => {
                child.exit_within_a_moment().await.map_or(Self::Link(error), Self::Exited)
            }
            _ => Self::Link(error),
        }
    }

    fn cause(&self, name: &str) -> String {
        match self {
            Self::Silent(timeout) => format!("no handshake within {}", units::duration(*timeout)),
            Self::Exited(exit) => exit.to_string(),
            Self::Link(error) if error.fault == Fault::NeedsAuth => {
                format!("{error}; check its headers, or run `mcpwarden login {name}`")
            }
            Self::Link(error) => error.detail.clone(),
        }
    }

    fn remedy(&self, is_process: bool) -> Option<&'static str> {
        Some(match self {
            Self::Silent(_) if is_process => {
                "If its first start downloads something, raise start_timeout. \
                 If it serves HTTP rather than stdio, give it a `url`."
            }
            Self::Silent(_) => "Check the `url` and any proxy or firewall on the way, or raise start_timeout.",
            Self::Exited(Exit::Signal(_)) => {
                "Run its command by hand, and look in the system's log for a lack of memory."
            }
            Self::Exited(_) => {
                "Run its command by hand. \
                 If it works there it lacks a variable or a folder: set `env`, `inherit_env` or `cwd`."
            }
            // The TLS library's own word, which reaches us only as text.
            Self::Link(error) if error.fault == Fault::Unreachable && error.detail.contains("certificate") => {
                "If the host has a private CA, add that to this system's store or name it in SSL_CERT_FILE."
            }
            Self::Link(error) => match error.fault {
                Fault::Unreachable => "Check the host and port of the `url`, and that the server is running.",
                Fault::Rejected if !is_process => {
                    "Check the path of the `url` (often /mcp or /sse), its `headers`, and what the credential may do."
                }
                _ => return None,
            },
        })
    }
}

/// A server that runs with these very settings is not started a second time, since it may hold a port or a lock.
pub async fn check(
    supervisor: &Handle,
    name: &str,
    config: &Config,
    folder: Option<&Path>,
) -> Result<String, CommandError> {
    let launch = |config: &Config| config.servers.get(name).map(|server| server.launch.clone());
    if launch(config) == launch(&supervisor.config())
        && let Some(link) = supervisor.link(&InstanceKey::shared(name))
        && let Some(settings) = config.servers.get(name)
    {
        let probed = link.probe(settings.keepalive.method, settings.keepalive.timeout).await;
        probed.map_err(|error| failure(&error.detail, None))?;
        return Ok(format!("{}, already running", describe(&link)));
    }
    check_copy(name, config, folder, &supervisor.0.state_dir, &supervisor.0.processes).await
}
