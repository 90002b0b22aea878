//! Runs `reload`, `restart` and `rollback`.

use std::time::Duration;

use chrono::Utc;

use super::Context;
use super::actions::print_done;
use super::name::Name;
use crate::control::{Client, Purpose};
use crate::model::time::TypedTime;
use crate::model::units::parse_duration;
use crate::snapshot::{Answer, Command, CommandError, DaemonCommand, ReloadOptions, ServerCommand, Snapshot};

#[derive(Debug, clap::Args)]
pub struct Reload {
    /// Print what would change and which agents use those servers, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Return at once, and let the new settings be proved or rolled back meanwhile
    #[arg(long)]
    no_wait: bool,
    /// Keep the new settings even if they do not start
    #[arg(long)]
    force: bool,
}

#[derive(Debug, clap::Args)]
pub struct Restart {
    /// SERVER, or SERVER@INSTANCE; several are restarted in turn, until one does not come back
    #[arg(required = true, value_name = "NAME")]
    names: Vec<Name>,
    /// Cut the calls in flight, rather than wait for them
    #[arg(long)]
    force: bool,
}

#[derive(Debug, clap::Args)]
pub struct Rollback {
    /// The server, whose command is npx or uvx
    name: Name,
    /// Go back to this time, such as 2d or "2026-03-01 14:00", and not to its last good versions
    #[arg(long, value_name = "TIME")]
    to: Option<TypedTime>,
    /// End the pin by itself after this long [default: 7d]
    #[arg(long = "for", value_name = "DURATION", value_parser = length_of_pin)]
    duration: Option<Duration>,
    /// End the pin now, and leave the process running
    #[arg(long, conflicts_with_all = ["to", "duration"])]
    end: bool,
}

fn length_of_pin(text: &str) -> Result<Duration, String> {
    let length = Some(parse_duration(text)?).filter(|length| !length.is_zero());
    length.ok_or_else(|| "such a pin would end at once; --end ends one".into())
}

pub async fn reload(Reload { dry_run, no_wait, force }: Reload, context: &Context) -> anyhow::Result<()> {
    let mut client = context.client(Purpose::Operate).await?;
    print_done(ask_for_reload(&mut client, ReloadOptions { dry_run, no_wait, force }).await?)
}

/// The first release takes no option, but it never waits and never rolls back, which is all that two of them ask.
pub async fn ask_for_reload(client: &mut Client, options: ReloadOptions) -> Answer {
    let takes_options = client.greeting().understands.iter().any(|word| word == "reload_with");
    let needs_options = options.dry_run || takes_options && options != ReloadOptions::default();
    client.ask(if needs_options { DaemonCommand::ReloadWith(options) } else { DaemonCommand::Reload }).await
}

/// Every name is checked before any server is touched.
pub async fn restart(Restart { names, force }: Restart, context: &Context) -> anyhow::Result<()> {
    let mut client = context.client(Purpose::Operate).await?;
    let mut targets = Vec::new();
    for name in names {
        let target = name.resolve(client.snapshot())?;
        if !targets.contains(&target) {
            targets.push(target);
        }
    }
    let mut targets = targets.into_iter();
    while let Some(target) = targets.next() {
        match client.ask(ServerCommand::Restart { target, force }).await {
            Ok(reply) => print_done(reply)?,
            Err(mut failure) => {
                failure.lines.extend(targets.map(|target| format!("{target} was not restarted").into()));
                return Err(failure.into());
            }
        }
    }
    Ok(())
}

impl Rollback {
    pub fn command(self, snapshot: &Snapshot) -> Result<Command, CommandError> {
        let server = self.name.whole_server(snapshot)?;
        if self.end {
            return Ok(ServerCommand::EndRollback { server }.into());
        }
        // The supervisor's clock may be behind ours, and it refuses a time in its future.
        let now = Utc::now().min(snapshot.wall);
        let to = self.to.map(|typed| typed.resolve(now)).transpose().map_err(CommandError::misuse)?;
        Ok(ServerCommand::Rollback { server, to, duration: self.duration }.into())
    }
}
