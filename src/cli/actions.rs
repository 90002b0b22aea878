//! Runs the commands that act on servers. Each returns when it is done, and prints what was done.

use std::time::Duration;

use super::name::Name;
use super::{Context, output};
use crate::control::Purpose;
use crate::model::units::parse_duration;
use crate::model::{Text, ToolName};
use crate::snapshot::{Command, CommandError, Reply, ServerCommand, Snapshot};

type BuiltCommand = Result<Command, CommandError>;

#[derive(Debug, clap::Args)]
struct HoldOptions {
    /// Why; agents and other operators are told
    #[arg(long, value_name = "TEXT")]
    reason: Option<Text>,
    /// End the hold by itself after this long, such as 30m
    #[arg(long = "for", value_name = "DURATION", value_parser = length_of_hold)]
    duration: Option<Duration>,
}

fn length_of_hold(text: &str) -> Result<Duration, String> {
    let length = Some(parse_duration(text)?).filter(|length| !length.is_zero());
    length.ok_or_else(|| "such a hold would end at once; leave --for out to hold until a reset".into())
}

#[derive(Debug, clap::Args)]
pub struct Trip {
    /// The server, with all its instances
    name: Name,
    #[command(flatten)]
    hold: HoldOptions,
    /// Hold this tool alone
    #[arg(long)]
    tool: Option<ToolName>,
}

#[derive(Debug, clap::Args)]
pub struct Reset {
    /// The server, with all its instances
    name: Name,
    /// Reset this tool alone
    #[arg(long)]
    tool: Option<ToolName>,
}

#[derive(Debug, clap::Args)]
pub struct Drain {
    /// The server, with all its instances
    name: Name,
    #[command(flatten)]
    hold: HoldOptions,
}

#[derive(Debug, clap::Args)]
pub struct StopOptions {
    /// SERVER, or SERVER@INSTANCE
    name: Name,
    /// Cut the calls in flight, rather than wait for them
    #[arg(long)]
    force: bool,
}

pub async fn run(context: &Context, build: impl FnOnce(&Snapshot) -> BuiltCommand) -> anyhow::Result<()> {
    let mut client = context.client(Purpose::Operate).await?;
    let command = build(client.snapshot())?;
    print_done(client.ask(command).await?)
}

pub fn print_done(reply: Reply) -> anyhow::Result<()> {
    let Reply::Done(sentences) = reply else { return Err(super::wrong_reply()) };
    output::lines(sentences)
}

pub fn probe(name: &Name, snapshot: &Snapshot) -> BuiltCommand {
    Ok(ServerCommand::Probe { target: name.resolve(snapshot)? }.into())
}

impl Trip {
    pub fn command(self, snapshot: &Snapshot) -> BuiltCommand {
        let Self { name, hold: HoldOptions { reason, duration }, tool } = self;
        Ok(ServerCommand::Trip { server: name.whole_server(snapshot)?, tool, reason, duration }.into())
    }
}

impl Reset {
    pub fn command(self, snapshot: &Snapshot) -> BuiltCommand {
        Ok(ServerCommand::Reset { server: self.name.whole_server(snapshot)?, tool: self.tool }.into())
    }
}

impl Drain {
    pub fn command(self, snapshot: &Snapshot) -> BuiltCommand {
        let Self { name, hold: HoldOptions { reason, duration } } = self;
        Ok(ServerCommand::Drain { server: name.whole_server(snapshot)?, reason, duration }.into())
    }
}

impl StopOptions {
    pub fn evict(self, snapshot: &Snapshot) -> BuiltCommand {
        Ok(ServerCommand::Evict { target: self.name.resolve(snapshot)?, force: self.force }.into())
    }
}
