//! Tries a server's settings on a throwaway copy, outside the fleet.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Handle;
use super::canary::unlisted_warning;
use super::launch::{Child, prepare};
use super::listing::fetch_tools;
use super::state::State;
use crate::config::{self, Config, Files, Place};
use crate::model::{InstanceKey, ServerName, Text, units};
use crate::policy::Life;
use crate::process::{Exit, Processes};
use crate::snapshot::{Check, CommandError};
use crate::sys::blocking;
use crate::sys::paths::StateDir;
use crate::upstream::{Link, LinkError, LinkErrorKind, Options};

const START_POLL: Duration = Duration::from_millis(50);
const NO_START: &str = "This check did not try a start; `check --fresh` does.";

/// A scoped server needs the folder of an agent, so one is made up when no agent asked for it.
pub fn stand_in_place(config: &Config, folder: Option<&Path>) -> Place {
    let folder = folder.or(config.gateway.workspace_roots.first().map(|root| root.as_path()));
    let folder = folder.map(Path::to_owned).or_else(std::env::home_dir);
    Place { folder: folder.map(Arc::<Path>::from), ..Place::default() }
}

/// Starts a server, shakes hands and stops it. Says what it found, or why it failed and then what to try.
pub async fn check_copy(
    asked: Check,
    config: &Config,
    state_dir: &StateDir,
    processes: &Processes,
) -> Result<String, CommandError> {
    let name = asked.server.as_str();
    let unknown = || CommandError::failed(format!("the config has no server named {name}"));
    let settings = config.servers.get(name).ok_or_else(unknown)?;
    let stand_in = stand_in_place(config, asked.folder.as_deref());
    let place = match settings.scope {
        config::Scope::Shared => Place::default(),
        config::Scope::Workspace => stand_in,
        config::Scope::Client => Place { environment: asked.environment.map(Arc::new), ..stand_in },
    };
    let began = Instant::now();
    // A missing program or variable states its own remedy.
    let prepared = prepare(name, settings.clone(), place, Files::default(), state_dir).await;
    let _secrets = prepared.as_ref().map(|prepared| prepared.secrets.clone()).ok();
    let launched = async { prepared?.launch(processes, Arc::default()).await }.await;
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
            Ok(link) => Ok(link),
            Err(error) => Err(CheckError::of(error, child.as_ref()).await),
        },
        exit = exit => Err(CheckError::Exited(exit)),
        () = tokio::time::sleep(settings.start_timeout) => Err(CheckError::Silent(settings.start_timeout)),
    };
    let outcome = match outcome {
        Ok(link) => Ok(describe_and_close(name, settings, &link, began).await),
        Err(error) => Err(error),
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

/// Gives a clause to add to the description if the server does not list the tool of its canary, and else nothing.
async fn canary_warning(name: &str, settings: &config::Server, link: &Link) -> String {
    let Some(canary) = &settings.canary else { return String::new() };
    let warning = fetch_tools(name, link).await.and_then(|tools| unlisted_warning(canary, &tools));
    warning.map(|warning| format!("; warning: {warning}")).unwrap_or_default()
}

/// Gives a clause to add to the description if a start would no longer get the values that the running server has.
async fn files_warning(supervisor: &Handle, name: &ServerName) -> &'static str {
    let supervisor = supervisor.clone();
    if blocking::run(move || supervisor.changed_files()).await.has(name) {
        "; warning: its env_file or a ${file:} has changed or gone since it started"
    } else {
        ""
    }
}

async fn describe_and_close(name: &str, settings: &config::Server, link: &Link, began: Instant) -> String {
    let found = format!("{}, ready in {}", describe(link), units::duration(began.elapsed()));
    let warning = canary_warning(name, settings, link).await;
    link.close();
    link.closed().await;
    found + &warning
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
            Some(child) if error.fault == LinkErrorKind::Lost => {
                child.exit_within_a_moment().await.map_or(Self::Link(error), Self::Exited)
            }
            _ => Self::Link(error),
        }
    }

    fn cause(&self, name: &str) -> String {
        match self {
            Self::Silent(timeout) => format!("no handshake within {}", units::duration(*timeout)),
            Self::Exited(exit) => exit.to_string(),
            Self::Link(error) if error.fault == LinkErrorKind::NeedsAuth => {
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
            Self::Link(error) if error.fault == LinkErrorKind::Unreachable && error.detail.contains("certificate") => {
                "If the host has a private CA, add that to this system's store or name it in `ca_file`."
            }
            Self::Link(error) => match error.fault {
                LinkErrorKind::Unreachable => "Check the host and port of the `url`, and that the server is running.",
                LinkErrorKind::Rejected if !is_process => {
                    "Check the path of the `url` (often /mcp or /sse), its `headers`, and what the credential may do."
                }
                _ => return None,
            },
        })
    }
}

/// A server that runs with these very settings is not started a second time unless that is asked for, since the copy
/// may fight it for a port or a lock.
pub async fn check(supervisor: &Handle, asked: Check, config: &Config) -> Result<String, CommandError> {
    if !asked.fresh
        && let Some(settings) = config.servers.get(asked.server.as_str())
        && let Some(link) = running_link(supervisor, &asked.server, settings).await?
    {
        let probed = link.probe(settings.keepalive.method, settings.keepalive.timeout).await;
        probed.map_err(|error| failure(&error.detail, Some(NO_START)))?;
        let mut warning = canary_warning(asked.server.as_str(), settings, &link).await;
        warning.push_str(files_warning(supervisor, &asked.server).await);
        return Ok(format!("{}, already running{warning}. {NO_START}", describe(&link)));
    }
    // The copy is to find what a restart would.
    let mut config = config.clone();
    if let Some(settings) = config.servers.get_mut(asked.server.as_str()) {
        *settings = supervisor.with_pin(&asked.server, settings.clone()).0;
    }
    check_copy(asked, &config, &supervisor.0.state_dir, &supervisor.0.processes).await
}

/// Gives the link of an instance, in any scope, that was started with these launch settings. One that is still starting
/// is waited for.
async fn running_link(
    supervisor: &Handle,
    name: &ServerName,
    settings: &config::Server,
) -> Result<Option<Link>, CommandError> {
    let has_launch = |(_, key): &&(Life, InstanceKey), own: &config::Server| {
        // A process may have been renamed in the file, but a hosted server's login goes by its name.
        own.launch == settings.launch && (key.server == *name || own.launch.command.is_some())
    };
    let lives = |state: &State| -> Vec<Life> {
        let lives =
            state.resources.values().filter_map(|one| one.life.as_ref().filter(|it| has_launch(it, &one.settings)));
        lives.map(|(life, _)| *life).collect()
    };
    let deadline = Instant::now() + settings.start_timeout;
    // Only the lives that are under way now are awaited, or a server that crashes at each start would keep us here.
    let mut awaited = lives(&supervisor.0.state.lock());
    while Instant::now() < deadline {
        {
            let state = supervisor.0.state.lock();
            awaited.retain(|life| state.policy.is_current(*life) && state.policy.is_running_or_starting(life.instance));
            let ready = lives(&state).into_iter().find(|life| state.policy.is_ready(life.instance));
            let link = ready.and_then(|life| state.link(life.instance));
            if link.is_some() || awaited.is_empty() {
                return Ok(link);
            }
        }
        tokio::time::sleep(START_POLL).await;
    }
    let cause = format!("it is already starting, with no handshake in {}", units::duration(settings.start_timeout));
    Err(failure(&cause, Some(NO_START)))
}
