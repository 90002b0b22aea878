//! Writing to stdout and stderr, either of which may have been closed.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use serde::Serialize;

/// Whoever read our stdout has left, as `head` does. That ends a command, and is no failure.
#[derive(Debug, thiserror::Error)]
#[error("stdout was closed")]
pub struct Closed;

pub fn line(text: impl Display) -> anyhow::Result<()> {
    bytes(format!("{text}\n").as_bytes())
}

pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    line(serde_json::to_string(value)?)
}

pub fn bytes(bytes: &[u8]) -> anyhow::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes).and_then(|()| stdout.flush()).map_err(|error| match error.kind() {
        ErrorKind::BrokenPipe => Closed.into(),
        _ => anyhow::Error::new(error).context("cannot write to stdout"),
    })
}

/// A line for the person, not for the pipe.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}
