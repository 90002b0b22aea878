//! Runs the commands that act on servers. Each returns when it is done, and prints what was done.

use std::time::Duration;

use super::name::Name;
use super::{Context, output};
use crate::control::Purpose;
use crate::model::units::parse_duration;
use crate::model::{AgentName, ServerName, Text, ToolName};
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

fn agent_name(text: &str) -> Result<AgentName, &'static str> {
    match text {
        "" => Err("expected an agent's name, as `mcpwarden agents` lists it"),
        "*" => Err("a hold is on one agent; leave --agent out to hold a server for all of them"),
        name => Ok(name.into()),
    }
}

fn required(server: Option<ServerName>) -> Result<ServerName, CommandError> {
    server.ok_or_else(|| CommandError::misuse("name a server, or give --agent"))
}

#[derive(Debug, clap::Args)]
pub struct Trip {
    /// The server, with all its instances
    #[arg(required_unless_present = "agent")]
    name: Option<Name>,
    #[command(flatten)]
    hold: HoldOptions,
    /// Hold this tool alone
    #[arg(long)]
    tool: Option<ToolName>,
    /// Hold this agent alone, on the server if one is named and otherwise on all
    #[arg(long, conflicts_with = "tool", value_parser = agent_name)]
    agent: Option<AgentName>,
}

#[derive(Debug, clap::Args)]
pub struct Reset {
    /// The server, with all its instances
    #[arg(required_unless_present = "agent")]
    name: Option<Name>,
    /// Reset this tool alone
    #[arg(long)]
    tool: Option<ToolName>,
    /// End this agent's holds and forget its loops, on the server if one is named and otherwise on all
    #[arg(long, conflicts_with = "tool", value_parser = agent_name)]
    agent: Option<AgentName>,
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
        let Self { name, hold: HoldOptions { reason, duration }, tool, agent } = self;
        let server = name.map(|name| name.whole_server(snapshot)).transpose()?;
        Ok(Command::Server(match agent {
            Some(agent) => ServerCommand::TripAgent { agent, server, reason, duration },
            None => ServerCommand::Trip { server: required(server)?, tool, reason, duration },
        }))
    }
}

impl Reset {
    pub fn command(self, snapshot: &Snapshot) -> BuiltCommand {
        let server = match (&self.name, &self.agent) {
            // A hold on an agent may be on a server that has left the config.
            (Some(name), Some(_)) if !name.is_of_instance() => Some(name.server().clone()),
            (name, _) => name.as_ref().map(|name| name.whole_server(snapshot)).transpose()?,
        };
        Ok(Command::Server(match self.agent {
            Some(agent) => ServerCommand::ResetAgent { agent, server },
            None => ServerCommand::Reset { server: required(server)?, tool: self.tool },
        }))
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
