//! Opens a connection to the supervisor, and restores the session that the previous connection had.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use bytes::Bytes;

use crate::gateway::hello::{Hello, Welcome};
use crate::snapshot::CommandError;
use crate::sys::paths;
use crate::wire::{Field, Kind, Message, Payload};

/// Each answer may take this long while a connection is being opened. An upgrade makes new connections wait, and a
/// handshake may wait for a server to start.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(150);
/// A supervisor of the first release refuses a longer hello.
const FIRST_RELEASE_HELLO_BYTES: usize = 64 << 10;
const READ_BYTES: usize = 64 << 10;
const REPLAY_ID: &[u8] = br#""mcpwarden-replay""#;

pub struct Dialer {
    socket: PathBuf,
    hello: String,
    hello_without_environment: String,
    /// The command line has a flag that the first release would ignore.
    has_new_flags: bool,
}

pub struct Connection {
    pub reader: BufReader<UnixStream>,
    /// These lines for the agent arrived while the session was being restored.
    pub early_lines: Vec<Bytes>,
}

impl Dialer {
    pub fn new(socket: PathBuf, hello: Hello, has_new_flags: bool) -> serde_json::Result<Self> {
        let line = |hello: &Hello| serde_json::to_string(hello).map(|json| json + "\n");
        let full = line(&hello)?;
        let hello_without_environment = line(&Hello { environment: None, ..hello })?;
        Ok(Self { socket, hello: full, hello_without_environment, has_new_flags })
    }

    pub fn greet(&self, stream: UnixStream) -> anyhow::Result<Connection> {
        let is_ours = paths::is_own_account(&stream);
        let hello = if is_ours { &self.hello } else { &self.hello_without_environment };
        let (mut reader, mut welcome) = self.exchange(stream, hello)?;
        if is_ours && hello.len() >= FIRST_RELEASE_HELLO_BYTES && !welcome.knows_environment {
            log::debug!("an older supervisor cannot take so long a hello, so a shorter one is sent");
            (reader, welcome) = self.exchange(paths::connect(&self.socket)?, &self.hello_without_environment)?;
        }
        if self.has_new_flags && !welcome.knows_environment {
            bail!(
                "the running supervisor is too old for --pass and --workspace; \
                 `mcpwarden upgrade` moves it to the installed binary"
            );
        }
        match welcome.refused {
            Some(why) => Err(CommandError { lines: vec![why], misuse: welcome.misuse }.into()),
            None => Ok(Connection { reader, early_lines: Vec::new() }),
        }
    }

    fn exchange(&self, stream: UnixStream, hello: &str) -> anyhow::Result<(BufReader<UnixStream>, Welcome)> {
        stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
        // A refusal may have come, and the socket closed, before this is written.
        (&stream).write_all(hello.as_bytes()).ok();
        let mut reader = BufReader::with_capacity(READ_BYTES, stream);
        let welcome = read_line(&mut reader).and_then(|line| serde_json::from_slice(&line).ok());
        let no_welcome = || format!("{} did not answer as a supervisor's socket for agents", self.socket.display());
        Ok((reader, welcome.with_context(no_welcome)?))
    }

    /// Connects again, and repeats the agent's messages that have a lasting effect. The agent never sees the replies to
    /// them.
    pub fn redial(&self, session_messages: &[Message]) -> anyhow::Result<Connection> {
        let mut connection = self.greet(paths::connect(&self.socket).context("the supervisor is not running")?)?;
        for message in session_messages {
            if message.kind() == Kind::Notification {
                connection.send(message.clone().into())?;
                continue;
            }
            connection.send(message.edit().set(Field::Id, REPLAY_ID).finish())?;
            let reply = connection.await_reply().context("the supervisor stopped answering")?;
            if message.method() == "initialize" && reply.kind() == Kind::Error {
                bail!("{}", reply.text(Field::Message).unwrap_or("the handshake failed".into()));
            }
        }
        Ok(connection)
    }
}

impl Connection {
    pub fn send(&mut self, message: Payload) -> std::io::Result<()> {
        self.reader.get_mut().write_all(&message.into_line().into_bytes())
    }

    fn await_reply(&mut self) -> Option<Message> {
        loop {
            let line = read_line(&mut self.reader)?;
            match Message::parse(line.clone()) {
                Ok(reply) if reply.id() == Some(REPLAY_ID) => return Some(reply),
                _ => self.early_lines.push(line),
            }
        }
    }
}

/// Reads a line with its line break. One that was cut short is dropped, so that the agent never sees half a message.
pub fn read_line(reader: &mut impl BufRead) -> Option<Bytes> {
    let mut line = Vec::new();
    reader.read_until(b'\n', &mut line).ok()?;
    line.ends_with(b"\n").then(|| line.into())
}
