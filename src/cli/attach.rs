//! Runs `attach`, `replay`, `mcpwarden` with no command, and the remote end of `--ssh`.

use std::io::{IsTerminal, stdin, stdout};
use std::path::PathBuf;

use chrono::Utc;
use tokio::io::copy;

use super::history::{Source, in_the_future};
use super::{Context, hosts, lifecycle, output, status};
use crate::console::{self, Start};
use crate::control::{self, Client, Purpose};
use crate::model::time::TypedTime;
use crate::snapshot::CommandError;
use crate::store::{self, Reader};
use crate::sys::runtime::block_on;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Look only; the supervisor refuses this console's actions
    #[arg(long)]
    read_only: bool,
    /// Open on a past time: 90m (ago), 14:02, 2026-03-01, "2026-03-01 14:02" or RFC 3339
    #[arg(long, value_name = "TIME")]
    at: Option<TypedTime>,
    #[command(flatten)]
    console: console::Options,
}

#[derive(Debug, clap::Args)]
pub struct Replay {
    /// A file that `report --replay` wrote
    file: PathBuf,
    #[command(flatten)]
    console: console::Options,
}

pub async fn run(args: Args, context: &Context) -> anyhow::Result<()> {
    let purpose = if args.read_only { Purpose::Watch } else { Purpose::Operate };
    let options = args.console;
    match (&context.hosts, args.at) {
        (None, None) => open_console(context.client(purpose).await?, options).await,
        (None, Some(time)) => open_console_at(time, Source::open_for(context, purpose).await?, options).await,
        (Some(_), None) => open_console_on_hosts(context, purpose, options).await,
        (Some(_), Some(time)) => {
            let now = Utc::now();
            let at = time.resolve(now).map_err(CommandError::misuse)?;
            anyhow::ensure!(at <= now, in_the_future(at));
            open_console_on_hosts(context, purpose, console::Options { start: Start::At(at), ..options }).await
        }
    }
}

async fn open_console_at(time: TypedTime, mut source: Source, options: console::Options) -> anyhow::Result<()> {
    let at = source.snapshot_at(time).await?.wall;
    match source {
        Source::Supervisor(client) => open_console(*client, console::Options { start: Start::At(at), ..options }).await,
        Source::Stored(reader) => {
            open_recording(*reader, console::Options { start: Start::Recording(Some(at)), ..options }).await
        }
    }
}

pub fn replay(args: Replay) -> anyhow::Result<()> {
    let reader = store::replay::open(&args.file)?;
    block_on(open_recording(reader, console::Options { start: Start::Recording(None), ..args.console }))
}

async fn open_recording(reader: Reader, options: console::Options) -> anyhow::Result<()> {
    let (snapshots, commander) = reader.serve()?;
    Ok(console::run(snapshots, commander, options).await?)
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
