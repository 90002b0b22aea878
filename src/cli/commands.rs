//! Declares every command, and dispatches it.

use std::time::Duration;

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};

use super::actions::{self, Drain, Reset, StopOptions, Trip};
use super::name::Name;
use super::output::{self, Format};
use super::{Context, activity, attach, changes, check, connect, detach, events};
use super::{history, hosts, import, lifecycle, login, logs, manual, report, status, tools};
use crate::daemon;
use crate::model::{time, units};
use crate::snapshot::{self, CommandError};
use crate::sys::runtime::block_on;
use crate::{console, demo};

const ABOUT_THE_BARE_COMMAND: &str = "\
With no command, starts a supervisor in the background if none runs, and opens the console.
Exit status: 0 done, 1 failed, 2 wrong usage or config.";

#[derive(Debug, Parser)]
#[command(name = "mcpwarden", version, about, after_help = ABOUT_THE_BARE_COMMAND)]
pub struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    context: Context,
    /// Show and read times in this machine's zone, and not in UTC
    #[arg(long, global = true, help_heading = "Global options")]
    local: bool,
}

#[derive(Debug, Subcommand)]
enum Command {
    #[command(flatten)]
    Local(Local),
    #[command(flatten)]
    Operator(Operator),
}

// These commands work on this host alone.
#[derive(Debug, Subcommand)]
enum Local {
    /// Watch a built-in fleet with live traffic and faults; needs nothing and leaves nothing
    Demo(console::Options),
    /// Add the servers of clients' configs to ours, and point the clients at us
    Import(import::Args),
    /// Validate the config and try each server
    Check(check::Args),
    /// Log in to a hosted server with OAuth
    Login(login::Args),
    /// Offer a server, or the whole fleet, to an agent on stdio
    Connect(connect::Args),
    /// Open a replay file in the console; needs no config and no supervisor
    Replay(attach::Replay),
    /// Run the supervisor without a console
    Serve(lifecycle::Serve),
    /// Print a shell's completion script
    #[command(display_order = 90)]
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    #[command(display_order = 91)]
    Man,

    #[command(hide = true)]
    Bridge,
    #[command(hide = true)]
    Resume { descriptor: i32 },
    #[command(hide = true)]
    VerifyHandover,
    #[command(hide = true)]
    DemoServer {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

// These commands talk to a supervisor, here or through ssh. Under `--hosts`, each runs once for every host.
#[derive(Debug, Subcommand)]
enum Operator {
    /// Stop the supervisor and its servers
    Stop,
    /// Apply the config file, and roll back any server whose new settings do not start
    Reload(changes::Reload),
    /// Replace the supervisor with the binary now at its path, losing no call
    Upgrade {
        /// How long the calls in flight get to finish
        #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = units::parse_duration)]
        wait: Duration,
    },
    /// Open the console on a running supervisor; leaving it stops nothing
    Attach(attach::Args),
    /// Show the fleet, or say why one server is as it is
    Status(status::Args),
    /// Show what has happened
    Events(events::Args),
    /// Show a server's stderr
    Logs(logs::Args),
    /// List the calls in flight or the finished ones, or explain one
    Calls(history::calls::Args),
    /// List the times when servers were blocked or at risk, or print one's timeline
    Incidents(history::incidents::Args),
    /// Show how well each server has served, by default over the last 7 days
    Uptime(history::uptime::Args),
    /// List the agents and how their calls went
    Agents(Format),
    /// List a server's tools and how their calls went
    Tools(tools::Tools),
    /// Print a redacted summary of state, events and logs, to paste into a ticket
    Report(report::Args),
    /// Probe a server now, starting it if need be
    Probe {
        /// SERVER, or SERVER@INSTANCE
        name: Name,
    },
    /// Call a tool as the operator, and print its result
    Call(tools::Call),
    /// Hold a server's breaker open, so that its calls are refused
    Trip(Trip),
    /// Close a server's breaker, and end its hold
    Reset(Reset),
    /// Stop a server until its next call
    Evict(StopOptions),
    /// Stop a server and start it again
    Restart(changes::Restart),
    /// Start an npx or uvx server with the packages of an earlier time
    Rollback(changes::Rollback),
    /// Trip a server, let its calls finish, and stop it
    Drain(Drain),
    /// End one call in flight
    Cancel {
        /// The call's ID, as `calls` lists it
        id: u64,
    },
    /// Try where alerts go
    #[command(subcommand)]
    Alerts(Alerts),
}

#[derive(Debug, Subcommand)]
enum Alerts {
    /// Send a test alert to each destination, and print what each answered
    Test,
}

impl Cli {
    pub fn parse_and_run() -> anyhow::Result<()> {
        let matches = Self::command().get_matches();
        let cli = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        if cli.local {
            time::use_local_zone();
        }
        if cli.context.hosts.is_some() { cli.run_on_hosts(&matches) } else { cli.run() }
    }

    fn run_on_hosts(self, matches: &ArgMatches) -> anyhow::Result<()> {
        let context = &self.context;
        match self.command {
            None => block_on(attach::attach_to_hosts(matches, context)),
            Some(Command::Operator(Operator::Attach(args))) => block_on(attach::run(args, context)),
            Some(Command::Operator(_)) => {
                let on_one_host = async |host: &Context| Operator::from_arg_matches(matches)?.run(host).await;
                block_on(hosts::run(matches, context, on_one_host))
            }
            Some(Command::Local(_)) => {
                Err(CommandError::misuse("this command does not take --hosts; log in to each host and run it there")
                    .into())
            }
        }
    }

    fn run(self) -> anyhow::Result<()> {
        let context = &self.context;
        match self.command {
            None => block_on(attach::start_and_attach(context)),
            Some(Command::Operator(command)) => block_on(command.run(context)),
            Some(Command::Local(_)) if context.ssh.is_some() => {
                Err(CommandError::misuse("this command does not take --ssh; log in to that host and run it there")
                    .into())
            }
            Some(Command::Local(command)) => command.run(context),
        }
    }
}

impl Local {
    fn run(self, context: &Context) -> anyhow::Result<()> {
        match self {
            Self::Demo(options) => demo::run(options, |event| output::line(events::describe(event))),
            Self::Import(args) => import::run(args, context),
            Self::Check(args) => check::run(args, context),
            Self::Login(args) => login::run(args, context),
            Self::Connect(args) => connect::run(args, context),
            Self::Replay(args) => attach::replay(args),
            Self::Serve(args) => lifecycle::serve(args, context),
            Self::Completions { shell } => manual::completions(shell),
            Self::Man => manual::man_page(),
            Self::Bridge => block_on(attach::bridge(context)),
            Self::Resume { descriptor } => detach::keep_log_bounded().and_then(|()| daemon::resume(descriptor)),
            Self::VerifyHandover => daemon::verify_handover(),
            Self::DemoServer { arguments } => demo::server_main(arguments),
        }
    }
}

impl Operator {
    async fn run(self, context: &Context) -> anyhow::Result<()> {
        match self {
            Self::Stop => lifecycle::stop(context).await,
            Self::Reload(args) => changes::reload(args, context).await,
            Self::Upgrade { wait } => lifecycle::upgrade(wait, context).await,
            Self::Attach(args) => attach::run(args, context).await,
            Self::Status(args) => status::run(args, context).await,
            Self::Events(args) => events::run(args, context).await,
            Self::Logs(args) => logs::run(args, context).await,
            Self::Calls(args) => history::calls::run(args, context).await,
            Self::Incidents(args) => history::incidents::run(args, context).await,
            Self::Uptime(args) => history::uptime::run(args, context).await,
            Self::Agents(format) => activity::agents(format, context).await,
            Self::Report(args) => report::run(args, context).await,
            Self::Probe { name } => actions::run(context, |fleet| actions::probe(&name, fleet)).await,
            Self::Tools(args) => tools::list(args, context).await,
            Self::Call(args) => tools::call(args, context).await,
            Self::Trip(args) => actions::run(context, |fleet| args.command(fleet)).await,
            Self::Reset(args) => actions::run(context, |fleet| args.command(fleet)).await,
            Self::Evict(args) => actions::run(context, |fleet| args.evict(fleet)).await,
            Self::Restart(args) => changes::restart(args, context).await,
            Self::Rollback(args) => actions::run(context, |fleet| args.command(fleet)).await,
            Self::Drain(args) => actions::run(context, |fleet| args.command(fleet)).await,
            Self::Alerts(Alerts::Test) => {
                actions::run(context, |_| Ok(snapshot::AlertsCommand::TestAlerts.into())).await
            }
            Self::Cancel { id } => {
                actions::run(context, |_| Ok(snapshot::ServerCommand::Cancel { call: id }.into())).await
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn no_two_options_or_commands_clash() {
        super::Cli::command().debug_assert();
    }
}
