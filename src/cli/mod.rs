//! The command line.

mod check;
mod connect;
mod context;
mod import;
mod login;
pub mod output;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

pub use context::Context;

#[derive(Debug, Parser)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    context: Context,
}

#[derive(Debug, Subcommand)]
enum Command {
    Connect(connect::Args),
    Check(check::Args),
    Import(import::Args),
    Login(login::Args),
}

pub fn main() -> ExitCode {
    let Cli { command, context } = Cli::parse();
    let done = match command {
        Command::Connect(args) => connect::run(args, &context),
        Command::Check(args) => check::run(args, &context),
        Command::Import(args) => import::run(args, &context),
        Command::Login(args) => login::run(args, &context),
    };
    if done.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Runs a command's work on a runtime of its own.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A read of stdin cannot be cancelled, and must not keep the process alive.
    runtime.shutdown_background();
    outcome
}
