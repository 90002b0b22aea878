//! Writes to stdout and stderr, either of which may have been closed.
//!
//! Under `--hosts`, lines, JSON and notes are caught on their way, to be labelled with their host.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use serde::Serialize;

use super::hosts::capture::{Printed, intercept};
use crate::snapshot::Snapshot;

/// Whoever read our stdout has left, as `head` does. That ends a command, and is no failure.
#[derive(Debug, thiserror::Error)]
#[error("stdout was closed")]
pub struct Closed;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Format {
    /// Print JSON, for scripts
    #[arg(long)]
    pub json: bool,
}

pub fn line(text: impl Display) -> anyhow::Result<()> {
    print(&text.to_string(), Printed::Line)
}

pub fn lines(lines: impl IntoIterator<Item = impl Display>) -> anyhow::Result<()> {
    lines.into_iter().try_for_each(line)
}

pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    print(&serde_json::to_string(value)?, Printed::Json)
}

fn print(text: &str, kind: fn(String) -> Printed) -> anyhow::Result<()> {
    intercept(text, kind).unwrap_or_else(|| bytes(format!("{text}\n").as_bytes()))
}

pub fn bytes(bytes: &[u8]) -> anyhow::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes).and_then(|()| stdout.flush()).map_err(|error| match error.kind() {
        ErrorKind::BrokenPipe => Closed.into(),
        _ => anyhow::Error::new(error).context("cannot write to stdout"),
    })
}

/// Writes a line to stderr, where a person sees it and a pipe does not.
pub fn note(text: impl Display) {
    if intercept(&text.to_string(), Printed::Note).is_none() {
        write_stderr(text);
    }
}

pub fn write_stderr(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Tells whoever follows a stream when the link to the supervisor drops and returns.
#[derive(Default)]
pub struct LinkReporter {
    lost: bool,
}

impl LinkReporter {
    /// Reports any change in the link, and returns whether this snapshot is the first since the link returned.
    pub fn report_change(&mut self, snapshot: &Snapshot) -> bool {
        let was_lost = std::mem::replace(&mut self.lost, snapshot.attachment.lost.is_some());
        match (was_lost, &snapshot.attachment.lost) {
            (false, Some(why)) => note(format_args!("mcpwarden: disconnected ({why}); reconnecting")),
            (true, None) => note("mcpwarden: reconnected"),
            _ => {}
        }
        was_lost && !self.lost
    }
}
