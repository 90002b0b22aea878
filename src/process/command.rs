//! Runs short commands of our own, such as an alert's, a container runtime's or the check of a new binary.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use futures_util::future::join3;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;

use super::record::{Role, SignalTimes, TreeRecord};
use super::{DEFAULT_GRACE, Exit, Processes, Spec, launch, locate};
use crate::model::units;
use crate::sys::shortage;

/// This much of the end of each stream is kept.
const TAIL_BYTES: usize = 4096;
/// A pipe holds no more than this, unless its size was raised.
const PIPE_BYTES: usize = 64 << 10;

pub struct Output {
    pub exit: Exit,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl Processes {
    /// Runs a command in our own environment, with no shell, and gives its exit and the end of its stderr.
    /// Whatever is left of it after `timeout` is ended.
    pub async fn run(&self, argv: &[String], stdin: Vec<u8>, timeout: Duration) -> io::Result<(Exit, Vec<u8>)> {
        let (command, args) = argv.split_first().ok_or_else(|| io::Error::other("the command is empty"))?;
        let program = locate(command, std::env::var_os("PATH").as_deref(), None).map_err(io::Error::other)?;
        let spec = Spec { program, args: args.to_vec(), env: std::env::vars_os().collect(), cwd: None };
        self.run_command(&spec, stdin, timeout).await.map(|output| (output.exit, output.stderr))
    }

    pub(super) async fn run_command(&self, spec: &Spec, input: Vec<u8>, timeout: Duration) -> io::Result<Output> {
        let launched = shortage::retry("run a command", || {
            let expiry = tokio::time::Instant::now() + timeout;
            let schedule = Some(SignalTimes::after(timeout, DEFAULT_GRACE));
            Ok((expiry, self.launch(spec, TreeRecord { schedule, ..TreeRecord::new(Role::Command)? })?))
        });
        let (expiry, (tree, pipes)) = launched.await.map_err(|error| launch::explain(error, spec))?;
        let mut stdin = pipe::Sender::from_owned_fd(pipes.stdin)?;
        let mut stdout = Tail::new(pipes.stdout)?;
        let mut stderr = Tail::new(pipes.stderr)?;
        let streams = async {
            // A command need not read its input.
            let _ = join3(async move { stdin.write_all(&input).await }, stdout.follow(), stderr.follow()).await;
            std::future::pending().await
        };
        let exit = tokio::select! {
            biased;
            () = tokio::time::sleep_until(expiry) => None,
            exit = tree.exited() => Some(exit),
            never = streams => never,
        };
        let late = || format!("{} did not finish in {}", spec.program.display(), units::duration(timeout));
        let exit = exit.ok_or_else(|| io::Error::new(io::ErrorKind::TimedOut, late()))?;
        Ok(Output { exit, stdout: stdout.finish(), stderr: stderr.finish() })
    }
}

/// Reads a pipe and keeps only the end of what came through it.
struct Tail {
    pipe: pipe::Receiver,
    kept: Vec<u8>,
}

impl Tail {
    fn new(pipe: OwnedFd) -> io::Result<Self> {
        Ok(Self { pipe: pipe::Receiver::from_owned_fd(pipe)?, kept: Vec::new() })
    }

    async fn follow(&mut self) {
        while let Ok(1..) = self.pipe.read_buf(&mut self.kept).await {
            self.trim();
        }
    }

    /// Takes what the pipe still holds. Waiting for its end would be waiting for whatever the command left behind.
    fn finish(mut self) -> Vec<u8> {
        self.kept.reserve(PIPE_BYTES);
        let _ = rustix::io::read(&self.pipe, rustix::buffer::spare_capacity(&mut self.kept));
        self.trim();
        self.kept
    }

    fn trim(&mut self) {
        self.kept.drain(..self.kept.len().saturating_sub(TAIL_BYTES));
        self.kept.reserve(TAIL_BYTES);
    }
}
