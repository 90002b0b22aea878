//! Runs `check`, which validates the config and tries each server.

use std::path::PathBuf;

use anyhow::bail;
use futures_util::{StreamExt, stream};

use super::{Context, output};
use crate::config::{self, Config, Scope, Server};
use crate::control::Client;
use crate::model::Text;
use crate::model::units::count;
use crate::process::{self, Processes};
use crate::snapshot::{CheckCommand, CommandError, Reply};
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
}

/// Names a server to try. One that has an instance for each agent is tried in `folder`.
pub struct Trial<'a> {
    pub name: &'a str,
    pub folder: Option<PathBuf>,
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
        match try_all(context, &config, &trials).await?.len() {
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
    Ok(servers.map(|(name, server)| Trial { name, folder: folder(server) }).collect())
}

/// Connects to the running supervisor, unless it is another account's, which would start nothing for us.
pub async fn own_supervisor(context: &Context) -> anyhow::Result<Option<Client>> {
    let may_ask = context.control_socket()?.ours || rustix::process::geteuid().is_root();
    if may_ask { context.running().await } else { Ok(None) }
}

/// Reports on each server as its trial ends, and returns the names of those that failed.
pub async fn try_all<'a>(context: &Context, config: &Config, trials: &[Trial<'a>]) -> anyhow::Result<Vec<&'a str>> {
    let own = if own_supervisor(context).await?.is_some() { None } else { Some(Processes::start()?) };
    let whose = if own.is_some() { "this shell's" } else { "the running supervisor's" };
    output::line(format_args!("Trying {} in {whose} environment", count(trials.len(), "server")))?;

    let width = trials.iter().map(|trial| trial.name.len()).max().unwrap_or_default();
    let attempts = trials.iter().enumerate().map(async |(index, trial)| {
        output::note(format_args!("  [{}/{}] {} ...", index + 1, trials.len(), trial.name));
        (trial, attempt(context, config, trial, own.as_ref()).await)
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
    own: Option<&Processes>,
) -> anyhow::Result<Result<String, CommandError>> {
    if let Some(processes) = own {
        return Ok(
            supervisor::check_copy(trial.name, config, trial.folder.as_deref(), &context.state()?, processes).await
        );
    }
    let Some(mut client) = context.running().await? else { bail!("the supervisor stopped during the check") };
    let (server, folder) = (trial.name.into(), trial.folder.clone());
    match client.ask(CheckCommand::Check { server, config: context.config_path()?, folder }).await {
        Ok(Reply::Done(lines)) => Ok(Ok(lines.join("; "))),
        Ok(_) => Err(super::wrong_reply()),
        Err(failure) if failure.misuse => Err(failure.into()),
        Err(failure) => Ok(Err(failure)),
    }
}
