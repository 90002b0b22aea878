//! One connection to a supervisor, on this host or another.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, timeout, timeout_at};

use super::features;
use super::flood::FloodGuard;
use super::protocol::{Ask, Frame, Greeting, Hello, Lines, MAX_ASK_BYTES, MAX_FRAME_BYTES, PROTOCOL, send};
use super::tunnel::{Prompts, Remote, Tunnel};
use crate::model::{Text, units};
use crate::snapshot::{Answer, Command, CommandError, Snapshot};
use crate::sys::paths;

/// A supervisor that has missed five heartbeats is given up on.
pub const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);
/// A remote shell may print this much before the greeting.
const MAX_PREAMBLE_BYTES: usize = 1 << 20;
const MAX_PREAMBLE_LINES: usize = 20_000;
/// An upgrade closes the connections that it finds half open, and the next attempt reaches the new binary.
const LOCAL_ATTEMPTS: usize = 3;

#[derive(Clone, Debug)]
pub enum Target {
    Socket(PathBuf),
    Remote(Remote),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    /// The client follows snapshots and sends commands.
    Operate,
    /// The client follows snapshots and sends queries. The supervisor refuses all else.
    Watch,
    /// The client sends only `stop` or `upgrade`, which work across versions.
    Replace,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no supervisor is running (none listens on {}); start one with `mcpwarden` or `mcpwarden serve`", .0.display())]
    Absent(PathBuf),
    #[error("the supervisor closed the connection")]
    Closed,
    #[error("the supervisor has not answered for {}", units::duration(SILENCE_TIMEOUT))]
    Silent,
    #[error("{0}")]
    Other(Text),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Self::Closed,
            ErrorKind::TimedOut | ErrorKind::WouldBlock => Self::Silent,
            _ => Self::Other(format!("the control connection failed: {error}").into()),
        }
    }
}

pub(super) type Reader = Lines<Box<dyn AsyncRead + Send + Unpin>>;
pub(super) type Writer = Box<dyn AsyncWrite + Send + Unpin>;

pub struct Client {
    target: Target,
    purpose: Purpose,
    greeting: Greeting,
    lines: Reader,
    writer: Writer,
    /// Dropping it ends the program that reaches another host.
    _tunnel: Option<Tunnel>,
    snapshot: Snapshot,
    silent_at: Instant,
    flood_guard: FloodGuard,
    last_id: u64,
}

impl Client {
    pub async fn open(target: &Target, purpose: Purpose) -> Result<Self, Error> {
        if let Target::Socket(_) = target {
            for _ in 1..LOCAL_ATTEMPTS {
                match Self::attempt(target, purpose, Prompts::Allowed).await {
                    Err(Error::Closed) => continue,
                    outcome => return outcome,
                }
            }
        }
        Self::attempt(target, purpose, Prompts::Allowed).await
    }

    pub(super) fn destination(&self) -> (Target, Purpose) {
        (self.target.clone(), self.purpose)
    }

    pub(super) async fn attempt(target: &Target, purpose: Purpose, prompts: Prompts) -> Result<Self, Error> {
        let (lines, writer, greeting, tunnel): (_, Writer, _, _) = match target {
            Target::Socket(path) => {
                let stream = connect(path)?;
                stream.set_nonblocking(true)?;
                let (reader, writer) = tokio::net::UnixStream::from_std(stream)?.into_split();
                let mut lines = Reader::new(Box::new(reader), MAX_FRAME_BYTES);
                let greeting = timeout(SILENCE_TIMEOUT, await_greeting(&mut lines, &mut Vec::new()))
                    .await
                    .map_err(|_| Error::Silent)??;
                (lines, Box::new(writer), greeting, None)
            }
            Target::Remote(remote) => {
                let (tunnel, lines, writer, greeting) = Tunnel::open(remote, prompts).await?;
                (lines, writer, greeting, Some(tunnel))
            }
        };
        let client = Self {
            target: target.clone(),
            purpose,
            greeting,
            lines,
            writer,
            _tunnel: tunnel,
            snapshot: Snapshot::default(),
            silent_at: Instant::now() + SILENCE_TIMEOUT,
            flood_guard: FloodGuard::new(),
            last_id: 0,
        };
        client.say_hello().await
    }

    async fn say_hello(mut self) -> Result<Self, Error> {
        if let Some(refusal) = self.greeting.refusal.take() {
            return Err(Error::Other(refusal));
        }
        let hello = Hello { follow: self.purpose != Purpose::Replace, read_only: self.purpose == Purpose::Watch };
        if hello.follow && self.greeting.protocol != PROTOCOL {
            return Err(self.mismatch());
        }
        send(&mut self.writer, &hello, SILENCE_TIMEOUT).await?;
        self.snapshot.attachment.read_only = hello.read_only || self.greeting.read_only;
        if hello.follow {
            self.receive().await?;
            if self.snapshot.wall == Snapshot::default().wall {
                return Err(Error::Other("it greeted us like a supervisor, but sent no snapshot".into()));
            }
        }
        Ok(self)
    }

    fn mismatch(&self) -> Error {
        let Greeting { version, protocol, .. } = &self.greeting;
        let remedy = match &self.target {
            Target::Socket(_) => "run `mcpwarden upgrade`, or use the supervisor's own binary".to_owned(),
            Target::Remote(remote) => remote.remedy_for_version(),
        };
        let ours = format!("this is {} (protocol {PROTOCOL})", env!("CARGO_PKG_VERSION"));
        Error::Other(format!("the supervisor is version {version} (protocol {protocol}) and {ours}; {remedy}").into())
    }

    /// The newest that has arrived. It shows the effect of every command that has been answered.
    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    pub fn greeting(&self) -> &Greeting {
        &self.greeting
    }

    /// A query that is cut short, as by an upgrade, is asked once more. An action never is.
    pub async fn ask(&mut self, command: impl Into<Command>) -> Answer {
        let command = command.into();
        let outcome = match self.call(&command).await {
            Err(Error::Closed) if command.is_query() => self.call_afresh(&command).await,
            outcome => outcome,
        };
        let doubt = if command.is_query() { "" } else { "; the command may or may not have taken effect" };
        outcome.map_err(|error| CommandError::failed(format!("{error}{doubt}")))?
    }

    async fn call_afresh(&mut self, command: &Command) -> Result<Answer, Error> {
        *self = Self::open(&self.target, self.purpose).await?;
        self.call(command).await
    }

    /// The supervisor's answer, unless the connection ends first.
    pub async fn call(&mut self, command: &Command) -> Result<Answer, Error> {
        let asked = match self.submit(command).await? {
            Ok(id) => id,
            Err(refusal) => return Ok(Err(refusal)),
        };
        loop {
            if let Some((_, answer)) = self.receive().await?.filter(|(id, _)| *id == asked) {
                return Ok(answer);
            }
        }
    }

    /// Waits for the supervisor to close the connection.
    pub async fn closed(mut self) -> Result<(), Error> {
        loop {
            match self.receive().await {
                Ok(_) => continue,
                Err(Error::Closed) => return Ok(()),
                Err(error) => return Err(error),
            }
        }
    }

    /// Gives the id that the answer will have, unless the supervisor would misread the command.
    pub(super) async fn submit(&mut self, command: &Command) -> Result<Result<u64, CommandError>, Error> {
        if let Err(refusal) = features::check(command, &self.greeting.understands) {
            return Ok(Err(refusal));
        }
        self.last_id += 1;
        self.flood_guard = FloodGuard::new();
        send(&mut self.writer, &Ask { id: self.last_id, command }, SILENCE_TIMEOUT).await?;
        Ok(Ok(self.last_id))
    }

    /// Takes one frame, and returns it if it is an answer. This is cancel safe.
    pub(super) async fn receive(&mut self) -> Result<Option<(u64, Answer)>, Error> {
        // Buffered lines need no read, so a flood of them would otherwise never let another link run.
        tokio::task::coop::consume_budget().await;
        let line = self.next_line().await?;
        self.flood_guard.count_frame(&self.snapshot)?;
        match Frame::parse(&line).map_err(io::Error::other)? {
            Frame::Answer { id, answer } => return Ok(Some((id, answer))),
            Frame::Update(update) => update.apply(&mut self.snapshot),
            Frame::Alive => {}
        }
        Ok(None)
    }

    /// A large frame may take long on a poor link, so any byte counts as a sign of life.
    async fn next_line(&mut self) -> Result<Vec<u8>, Error> {
        // If we were the ones not to run, let the runtime see what has come meanwhile.
        if self.silent_at <= Instant::now() {
            tokio::task::yield_now().await;
        }
        loop {
            let before = self.lines.unfinished().len();
            let outcome = timeout_at(self.silent_at, self.lines.next()).await;
            self.silent_at = Instant::now() + SILENCE_TIMEOUT;
            match outcome {
                Ok(line) => return Ok(line?),
                Err(_) if self.lines.unfinished().len() == before => return Err(Error::Silent),
                Err(_) => continue,
            }
        }
    }
}

/// Skips whatever comes before the greeting, and leaves the last line of that in `last_skipped`.
pub(super) async fn await_greeting(lines: &mut Reader, last_skipped: &mut Vec<u8>) -> Result<Greeting, Error> {
    let mut room = MAX_PREAMBLE_BYTES;
    for _ in 0..MAX_PREAMBLE_LINES {
        tokio::task::coop::consume_budget().await;
        lines.set_limit(room);
        let line = match lines.next().await {
            Err(error) if error.kind() == ErrorKind::InvalidData => break,
            line => line?,
        };
        if let Some(greeting) = Greeting::find(&line) {
            lines.set_limit(MAX_FRAME_BYTES);
            return Ok(greeting);
        }
        room = room.saturating_sub(line.len());
        *last_skipped = line;
    }
    Err(Error::Other("whatever answered is not an mcpwarden supervisor: it sent a flood of other text".into()))
}

pub fn connect(path: &Path) -> Result<std::os::unix::net::UnixStream, Error> {
    paths::connect(path).map_err(|error| match paths::nobody_listens(&error) {
        true => Error::Absent(path.to_owned()),
        false => Error::Other(format!("cannot reach a supervisor at {}: {error}", path.display()).into()),
    })
}

/// Reads the greeting of whoever serves at a socket. This blocks, and needs no runtime.
pub fn greeting_at(path: &Path) -> Result<Greeting, Error> {
    let stream = connect(path)?;
    stream.set_read_timeout(Some(SILENCE_TIMEOUT))?;
    let mut line = Vec::new();
    BufReader::new(stream.take(MAX_ASK_BYTES as u64)).read_until(b'\n', &mut line)?;
    Greeting::find(&line).ok_or(Error::Closed)
}
