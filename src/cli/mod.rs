//! Parses the command line, and runs each command.

mod actions;
mod activity;
mod attach;
mod changes;
mod check;
mod commands;
mod connect;
mod context;
mod detach;
mod events;
mod history;
mod hosts;
mod import;
mod lifecycle;
mod login;
mod logs;
mod manual;
mod name;
mod output;
mod report;
mod schema;
mod status;
mod table;
mod tools;

use std::process::ExitCode;

pub use context::Context;

use crate::config::ConfigError;
use crate::snapshot::CommandError;
use crate::sys::stderr;

/// This starts no runtime and no thread, since each command makes what it needs.
pub fn main() -> ExitCode {
    if let Err(problem) = stderr::start_debug_log() {
        output::note(format_args!("mcpwarden: {problem}"));
    }
    let outcome = match std::env::args_os().nth(1) {
        // The watchdog skips the parser, whose memory it would otherwise hold for as long as the supervisor runs.
        Some(command) if command == "watchdog" => crate::process::watchdog_main(),
        _ => commands::Cli::parse_and_run(),
    };
    stderr::flush();
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<output::Closed>() => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!("mcpwarden: {error:#}"));
            let misuse = error.is::<ConfigError>() || error.downcast_ref().is_some_and(|it: &CommandError| it.misuse);
            ExitCode::from(if misuse { 2 } else { 1 })
        }
    }
}

fn wrong_reply() -> anyhow::Error {
    anyhow::anyhow!("the supervisor's reply does not fit the command; is it another version?")
}
