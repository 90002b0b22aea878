//! Runs `serve`, `stop` and `upgrade`.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, bail};

use super::actions::print_done;
use super::{Context, detach, output};
use crate::config::{self, Config};
use crate::control::{self, Purpose};
use crate::daemon;
use crate::snapshot::{CommandError, DaemonCommand};

#[derive(Debug, clap::Args)]
pub struct Serve {
    /// Run in the background, logging to supervisor.log in the state folder, and return once it serves
    #[arg(long)]
    detach: bool,
    /// Take a supervisor that already runs as success
    #[arg(long, hide = true, requires = "detach")]
    unless_running: bool,
}

pub fn serve(args: Serve, context: &Context) -> anyhow::Result<()> {
    if context.socket.is_some() {
        bail!(CommandError::misuse(
            "--socket is for reaching a supervisor; to listen there, set `socket` under [control]"
        ));
    }
    let (config_path, state) = (context.config_path()?, context.state()?);
    let config = load_config(&config_path)?;
    if !args.detach {
        detach::keep_log_bounded()?;
        return daemon::serve(daemon::Options { config_path, config, state });
    }
    let log = state.log_file();
    match detach::start(&config_path, &state)? {
        detach::Startup::Started(pid) => output::line(format!("Serving as pid {pid}; its log is {}", log.display())),
        detach::Startup::AlreadyRunning(_) if args.unless_running => Ok(()),
        detach::Startup::AlreadyRunning(pid) => {
            bail!("a supervisor (pid {pid}) already holds {}; `mcpwarden stop` ends it", state.path().display())
        }
    }
}

/// Loads the config. If there is none, the error says how to begin.
pub fn load_config(path: &Path) -> anyhow::Result<Config> {
    config::load(path).map_err(|error| match error.is_missing() {
        false => error.into(),
        true => CommandError::misuse(format_args!(
            "there is no config at {} yet. To begin:\n\
             \x20 mcpwarden import --apply   puts the servers of your MCP clients under guard\n\
             \x20 mcpwarden demo             shows a built-in fleet, and needs nothing\n\
             Or write that file yourself:\n\
             \x20 [servers.time]\n\
             \x20 command = \"uvx\"\n\
             \x20 args = [\"mcp-server-time\"]",
            path.display()
        ))
        .into(),
    })
}

pub async fn stop(context: &Context) -> anyhow::Result<()> {
    let mut client = context.client(Purpose::Replace).await?;
    let reply = client.ask(DaemonCommand::Stop).await?;
    client.closed().await.context("the servers are stopped, but the supervisor has not ended")?;
    print_done(reply)
}

/// An upgrade that succeeds gives no answer: the connection closes at the exec, and the new binary greets us.
pub async fn upgrade(wait: Duration, context: &Context) -> anyhow::Result<()> {
    let mut client = context.client(Purpose::Replace).await?;
    let old = client.greeting().clone();
    match client.call(&DaemonCommand::Upgrade { wait }.into()).await {
        Ok(answer) => return print_done(answer?),
        Err(control::Error::Closed) => {}
        Err(error) => return Err(error).context("the upgrade's outcome is unknown; see `mcpwarden events`"),
    }
    let client = context.client(Purpose::Replace).await.context("the supervisor did not come back from the upgrade")?;
    let new = client.greeting();
    if new.pid != old.pid || new.generation <= old.generation {
        bail!("the upgrade did not complete; `mcpwarden events` says what happened");
    }
    let (from, to) = (&old.version, &new.version);
    output::line(format!("Upgraded from {from} to {to}: generation {}, still pid {}.", new.generation, new.pid))
}
