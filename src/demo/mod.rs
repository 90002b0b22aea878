//! A supervisor and a console in one process, over a built-in fleet with real traffic and scripted faults.

mod agents;
mod personas;
mod script;
mod server;
mod stage;

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::bail;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use crate::cli::{describe_event, output};
use crate::console::{self, Endings};
use crate::snapshot::{Commander, DaemonCommand, Snapshot};
use crate::{config, daemon};
use stage::Stage;

use crate::sys::runtime::block_on;

/// With no terminal. The script's first act is over by then.
const HEADLESS_RUN: Duration = Duration::from_secs(23);

pub fn run(options: console::Options) -> anyhow::Result<()> {
    block_on(async {
        let deadline = Instant::now() + HEADLESS_RUN;
        let endings = Endings::listen()?;
        let stage = Stage::build()?;
        let (config_path, state) = (stage.config_file(), stage.state());
        let config = config::load(&config_path)?;
        let daemon::Embedded { snapshots, commander, done } =
            daemon::embed(daemon::Options { config_path, config, state }).await?;

        let mut cast = JoinSet::new();
        cast.spawn(script::perform(stage.faults(), commander.on_behalf_of(script::OPERATOR.into())));
        for habit in agents::HABITS {
            cast.spawn(habit.keep(stage.state().agent_socket(), stage.workspaces()));
        }
        let shown = if io::stdin().is_terminal() && io::stdout().is_terminal() {
            show(snapshots, commander.clone(), options, endings).await
        } else {
            timeout_at(deadline, narrate(snapshots, endings)).await.unwrap_or(Ok(()))
        };

        cast.shutdown().await;
        commander.ask(DaemonCommand::Stop).await?;
        done.await?;
        shown
    })
}

/// The hidden subcommand `demo-server`.
pub fn server_main(arguments: Vec<String>) -> anyhow::Result<()> {
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [stage::SWEEPER, folder] => stage::sweep(folder.as_ref()),
        [name] if let Some(persona) = personas::named(name) => block_on(server::serve(persona)),
        _ => bail!("this is a part of `mcpwarden demo`; run that instead"),
    }
}

/// On a thread of its own, so that a terminal that stalls delays no call.
async fn show(
    snapshots: watch::Receiver<Snapshot>,
    commander: Commander,
    options: console::Options,
    mut endings: Endings,
) -> anyhow::Result<()> {
    let console = async move {
        tokio::select! {
            biased;
            () = endings.arrived() => Ok(()),
            left = console::run(snapshots, commander, options) => Ok(left?),
        }
    };
    tokio::task::spawn_blocking(|| block_on(console)).await?
}

async fn narrate(mut snapshots: watch::Receiver<Snapshot>, mut endings: Endings) -> anyhow::Result<()> {
    let mut told = None;
    loop {
        let events = snapshots.borrow_and_update().events.clone();
        output::lines(events.iter().filter(|event| Some(event.seq) > told).map(|event| describe_event(event)))?;
        told = events.last().map(|event| event.seq);
        tokio::select! {
            change = snapshots.changed() => change?,
            () = endings.arrived() => return Ok(()),
        }
    }
}
