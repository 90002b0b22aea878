//! The terminal dashboard. It knows only snapshots and commands, wherever the supervisor is.

use std::io;

use tokio::sync::watch;

use crate::snapshot::{Commander, Snapshot};

#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct Options {
    /// Draw with ASCII only (the default when the locale is not UTF-8)
    #[arg(long)]
    pub ascii: bool,
}

/// Runs until the operator leaves, a signal arrives or the terminal dies.
pub async fn run(_snapshots: watch::Receiver<Snapshot>, _commander: Commander, _options: Options) -> io::Result<()> {
    todo!()
}
