//! Runs a supervisor and a console in one process, over a built-in fleet with real traffic and scripted faults.

mod agents;
mod episodes;
mod folder;
mod past;
mod profiles;
mod script;
mod server;

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::bail;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use crate::console::{self, ExitSignals};
use crate::snapshot::{Commander, DaemonCommand, Event, Snapshot};
use crate::sys::blocking;
use crate::sys::runtime::block_on;
use crate::{config, daemon};
use folder::DemoFolder;

/// With no terminal the demo ends after this long, by when the script's first faults have come and gone.
const HEADLESS_RUN: Duration = Duration::from_secs(23);

/// Prints one event, for a demo that has no terminal to draw on.
type PrintEvent = fn(&Event) -> anyhow::Result<()>;

pub fn run(options: console::Options, print: PrintEvent) -> anyhow::Result<()> {
    block_on(async {
        let deadline = Instant::now() + HEADLESS_RUN;
        let exit_signals = ExitSignals::listen()?;
        let demo_folder = DemoFolder::build()?;
        let config_path = demo_folder.config_file();
        let state = demo_folder.state();
        let config = config::load(&config_path)?;
        let has_terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
        if has_terminal {
            past::write(&state.database(), &config).await.map_err(anyhow::Error::msg)?;
        }
        let daemon::Embedded { snapshots, commander, done } =
            daemon::embed(daemon::Options { config_path, config, state }).await?;

        let mut tasks = JoinSet::new();
        tasks.spawn(script::run(demo_folder.faults(), commander.on_behalf_of(script::OPERATOR.into())));
        for workload in agents::WORKLOADS {
            tasks.spawn(workload.run(demo_folder.state().agent_socket(), demo_folder.workspaces()));
        }
        let shown = if has_terminal {
            run_console(snapshots, commander.clone(), options, exit_signals).await
        } else {
            timeout_at(deadline, print_events(snapshots, exit_signals, print)).await.unwrap_or(Ok(()))
        };

        tasks.shutdown().await;
        commander.ask(DaemonCommand::Stop).await?;
        done.await?;
        shown
    })
}

/// Runs the hidden subcommand `demo-server`.
pub fn server_main(arguments: Vec<String>) -> anyhow::Result<()> {
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [folder::CLEANER, folder] => folder::remove_when_stdin_closes(folder.as_ref()),
        [name] if let Some(profile) = profiles::named(name) => block_on(server::serve(profile)),
        _ => bail!("this is a part of `mcpwarden demo`; run that instead"),
    }
}

/// Runs the console on a thread of its own, so that a terminal that stalls delays no call.
async fn run_console(
    snapshots: watch::Receiver<Snapshot>,
    commander: Commander,
    options: console::Options,
    mut exit_signals: ExitSignals,
) -> anyhow::Result<()> {
    let console = async move {
        tokio::select! {
            biased;
            () = exit_signals.arrived() => Ok(()),
            left = console::run(snapshots, commander, options) => Ok(left?),
        }
    };
    blocking::run(|| block_on(console)).await
}

async fn print_events(
    mut snapshots: watch::Receiver<Snapshot>,
    mut exit_signals: ExitSignals,
    print: PrintEvent,
) -> anyhow::Result<()> {
    let mut last_printed = None;
    loop {
        let events = snapshots.borrow_and_update().events.clone();
        events.iter().filter(|event| Some(event.seq) > last_printed).try_for_each(|event| print(event))?;
        last_printed = events.last().map(|event| event.seq);
        tokio::select! {
            change = snapshots.changed() => change?,
            () = exit_signals.arrived() => return Ok(()),
        }
    }
}
