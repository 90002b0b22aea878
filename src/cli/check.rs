//! Runs `check`, which validates the config and tries each server.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::bail;
use futures_util::{StreamExt, stream};
use tokio::sync::Mutex;

use super::{Context, output};
use crate::config::{self, Config, Environment, Scope, Server};
use crate::control::Client;
use crate::model::units::count;
use crate::model::{AgentEnvironment, Text};
use crate::process::{self, Processes};
use crate::snapshot::{Check, CheckCommand, CommandError, Reply};
use crate::supervisor;
use crate::sys::runtime::block_on;

/// A trial starts a copy of a server outside the fleet's cap, so only a few run at once.
const TRIALS_AT_ONCE: usize = 4;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The servers to try [default: all that are enabled]
    #[arg(value_name = "NAME")]
    servers: Vec<String>,

    /// Only validate the file, and start nothing
    #[arg(long, conflicts_with = "servers")]
    config_only: bool,

    /// Start a copy even of a server that is running [default: probe the one that runs]
    #[arg(long, conflicts_with = "config_only")]
    fresh: bool,
}

/// Names a server to try. One that has an instance for each agent is tried in `folder`.
pub struct Trial<'a> {
    pub name: &'a str,
    pub folder: Option<PathBuf>,
    /// The server's client would add these to this shell's variables.
    pub variables: BTreeMap<String, String>,
}

impl Trial<'_> {
    /// A server with `environment = "agent"` is tried with this, in place of an agent's.
    fn environment(&self) -> AgentEnvironment {
        let added = self.variables.iter().map(|(name, value)| (name.into(), value.into()));
        AgentEnvironment::new(std::env::vars_os().chain(added), BTreeSet::new())
    }

    fn needs_environment(&self, config: &Config) -> bool {
        let server = config.servers.get(self.name);
        server.is_some_and(|server| server.scope == Scope::Client && server.launch.environment == Environment::Agent)
    }
}

pub fn run(args: Args, context: &Context) -> anyhow::Result<()> {
    let path = context.config_path()?;
    let config = config::inspect(&path)?;
    let trials = chosen(&args.servers, &config)?;
    block_on(async {
        // A supervisor has an environment and limits of its own, against which it judges the file.
        if own_supervisor(context).await?.is_none() {
            config::load(&path)?.pins_fit(process::host_memory()).map_err(CommandError::misuse)?;
        }
        output::line(Text::new(format!("{} is valid: {}", path.display(), count(config.servers.len(), "server"))))?;
        config.warnings().iter().try_for_each(|warning| output::line(format_args!("warning: {warning}")))?;
        if args.config_only || trials.is_empty() {
            return Ok(());
        }
        match try_each(context, &config, &trials, args.fresh).await?.len() {
            0 => Ok(()),
            failed => bail!("{failed} of {} failed", count(trials.len(), "server")),
        }
    })
}

fn chosen<'a>(names: &[String], config: &'a Config) -> Result<Vec<Trial<'a>>, CommandError> {
    if let Some(unknown) = names.iter().find(|name| !config.servers.contains_key(name.as_str())) {
        let known: Vec<&str> = config.servers.keys().map(|name| &**name).collect();
        return Err(CommandError::misuse(format!("the config has no server {unknown}; it has: {}", known.join(", "))));
    }
    let is_chosen = |name: &str, server: &Server| match names {
        [] => server.enabled,
        named => named.iter().any(|named| named == name),
    };
    let servers = config.servers.iter().filter(|(name, server)| is_chosen(name, server));
    let folder = |server: &Server| if server.scope == Scope::Client { std::env::current_dir().ok() } else { None };
    Ok(servers.map(|(name, server)| Trial { name, folder: folder(server), variables: BTreeMap::new() }).collect())
}

/// Connects to the running supervisor, unless it is another account's, which would start nothing for us.
pub async fn own_supervisor(context: &Context) -> anyhow::Result<Option<Client>> {
    let may_ask = context.control_socket()?.ours || rustix::process::geteuid().is_root();
    if may_ask { context.running().await } else { Ok(None) }
}

/// Reports on each server as its trial ends, and returns the names of those that failed.
pub async fn try_all<'a>(context: &Context, config: &Config, trials: &[Trial<'a>]) -> anyhow::Result<Vec<&'a str>> {
    try_each(context, config, trials, false).await
}

async fn try_each<'a>(
    context: &Context,
    config: &Config,
    trials: &[Trial<'a>],
    fresh: bool,
) -> anyhow::Result<Vec<&'a str>> {
    let own = if own_supervisor(context).await?.is_some() { None } else { Some(Processes::start()?) };
    let in_this_shell = trials.iter().filter(|trial| own.is_some() || trial.needs_environment(config)).count();
    let whose = match in_this_shell {
        0 => "the running supervisor's environment",
        all if all == trials.len() => "this shell's environment",
        _ => "the running supervisor's environment, or in this shell's where environment = \"agent\"",
    };
    output::line(format_args!("Trying {} in {whose}", count(trials.len(), "server")))?;

    let width = trials.iter().map(|trial| trial.name.len()).max().unwrap_or_default();
    // Two first starts of one package at once would spoil its cache.
    let package = |trial: &Trial| config.servers.get(trial.name)?.launch.package();
    let turns: BTreeMap<_, _> = trials.iter().filter_map(package).map(|package| (package, Mutex::new(()))).collect();
    let attempts = trials.iter().enumerate().map(async |(index, trial)| {
        let _turn = match package(trial).and_then(|package| turns.get(&package)) {
            Some(turn) => Some(turn.lock().await),
            None => None,
        };
        output::note(format_args!("  [{}/{}] {} ...", index + 1, trials.len(), trial.name));
        (trial, attempt(context, config, trial, fresh, own.as_ref()).await)
    });
    let mut outcomes = stream::iter(attempts).buffer_unordered(TRIALS_AT_ONCE);
    let mut failed = Vec::new();
    while let Some((trial, outcome)) = outcomes.next().await {
        match outcome? {
            Ok(found) => output::line(format_args!("  ok      {:width$}  {}", trial.name, Text::new(found)))?,
            Err(failure) => {
                let mut lines = failure.lines.iter();
                output::lines(lines.next().map(|cause| format!("  FAILED  {:width$}  {cause}", trial.name)))?;
                output::lines(lines.map(|remedy| format!("          {:width$}  {remedy}", "")))?;
                failed.push(trial.name);
            }
        }
    }
    if let Some(processes) = &own {
        processes.shutdown().await;
    }
    Ok(failed)
}

/// The inner result says whether the server works. The outer error means that it could not be tried at all.
async fn attempt(
    context: &Context,
    config: &Config,
    trial: &Trial<'_>,
    fresh: bool,
    own: Option<&Processes>,
) -> anyhow::Result<Result<String, CommandError>> {
    // Root may check another account's supervisor, which must not be given root's environment.
    let gives_environment = trial.needs_environment(config) && (own.is_some() || context.control_socket()?.ours);
    let check = Check {
        server: trial.name.into(),
        config: context.config_path()?,
        folder: trial.folder.clone(),
        fresh,
        environment: gives_environment.then(|| trial.environment()),
    };
    if let Some(processes) = own {
        return Ok(supervisor::check_copy(check, config, &context.state()?, processes).await);
    }
    let Some(mut client) = context.running().await? else { bail!("the supervisor stopped during the check") };
    match client.ask(CheckCommand::Check(check)).await {
        Ok(Reply::Done(lines)) => Ok(Ok(lines.join("; "))),
        Ok(_) => Err(super::wrong_reply()),
        Err(failure) if failure.misuse => Err(failure.into()),
        Err(failure) => Ok(Err(failure)),
    }
}
