//! Runs `attach`, `mcpwarden` with no command, and the remote end of `--ssh`.

use std::io::{IsTerminal, stdin, stdout};

use tokio::io::copy;

use super::{Context, hosts, lifecycle, output, status};
use crate::console;
use crate::control::{self, Client, Purpose};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Look only; the supervisor refuses this console's actions
    #[arg(long)]
    read_only: bool,
    #[command(flatten)]
    console: console::Options,
}

pub async fn run(args: Args, context: &Context) -> anyhow::Result<()> {
    let purpose = if args.read_only { Purpose::Watch } else { Purpose::Operate };
    if context.hosts.is_some() {
        return open_console_on_hosts(context, purpose, args.console).await;
    }
    open_console(context.client(purpose).await?, args.console).await
}

/// Opens at once. Each host's rows appear when it answers.
async fn open_console_on_hosts(context: &Context, purpose: Purpose, options: console::Options) -> anyhow::Result<()> {
    let mut links = Vec::new();
    for (name, host) in context.selected_hosts()? {
        let (snapshots, commander) = control::attach_when_reached(host.target()?, purpose);
        links.push(console::Link { name: Some(name.into()), snapshots, commander });
    }
    Ok(console::run_on_hosts(links, options).await?)
}

/// Runs `mcpwarden --hosts` with no command, which starts no supervisor.
pub async fn attach_to_hosts(matches: &clap::ArgMatches, context: &Context) -> anyhow::Result<()> {
    if has_terminal() {
        return open_console_on_hosts(context, Purpose::Operate, console::Options::default()).await;
    }
    let print = async |host: &Context| output::lines(status::overview(host.client(Purpose::Watch).await?.snapshot()));
    hosts::run(matches, context, print).await
}

fn has_terminal() -> bool {
    stdin().is_terminal() && stdout().is_terminal()
}

/// Starts a supervisor if none runs, and opens the console. With no terminal to draw on, it prints the status.
pub async fn start_and_attach(context: &Context) -> anyhow::Result<()> {
    let client = match context.running().await? {
        Some(client) => client,
        None => {
            if context.control_socket()?.ours {
                lifecycle::load_config(&context.config_path()?)?;
                context.ensure_supervisor()?;
                output::note("Started a supervisor in the background; `mcpwarden stop` ends it.");
            }
            context.client(Purpose::Operate).await?
        }
    };
    if has_terminal() {
        open_console(client, console::Options::default()).await
    } else {
        output::lines(status::overview(client.snapshot()))
    }
}

async fn open_console(client: Client, options: console::Options) -> anyhow::Result<()> {
    let (snapshots, commander) = control::attach(client);
    Ok(console::run(snapshots, commander, options).await?)
}

/// Joins stdio to the control socket, until either ends. It reads nothing of what passes.
pub async fn bridge(context: &Context) -> anyhow::Result<()> {
    let stream = control::connect(&context.control_socket()?.path)?;
    stream.set_nonblocking(true)?;
    let (mut from_supervisor, mut to_supervisor) = tokio::net::UnixStream::from_std(stream)?.into_split();
    let (mut stdin, mut stdout) = (tokio::io::stdin(), tokio::io::stdout());
    tokio::select! {
        Ok(_) = copy(&mut stdin, &mut to_supervisor) => {}
        _ = copy(&mut from_supervisor, &mut stdout) => {}
    }
    Ok(())
}
