//! Opens a connection to the supervisor, and brings it to where the last one was.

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

/// For each answer while opening. An upgrade makes newcomers wait, and a handshake may wait for a server's start.
const PATIENCE: Duration = Duration::from_secs(150);
const READ_BYTES: usize = 64 << 10;
const REPLAY_ID: &[u8] = br#""mcpwarden-replay""#;

pub struct Dialer {
    socket: PathBuf,
    hello: String,
}

pub struct Link {
    pub reader: BufReader<UnixStream>,
    /// What the supervisor said meanwhile that is meant for the agent.
    pub heard: Vec<Bytes>,
}

impl Dialer {
    pub fn new(socket: PathBuf, hello: &Hello) -> serde_json::Result<Self> {
        Ok(Self { socket, hello: serde_json::to_string(hello)? + "\n" })
    }

    pub fn greet(&self, stream: UnixStream) -> anyhow::Result<Link> {
        stream.set_read_timeout(Some(PATIENCE))?;
        // A refusal may have come, and the socket closed, before this is written.
        (&stream).write_all(self.hello.as_bytes()).ok();
        let mut reader = BufReader::with_capacity(READ_BYTES, stream);
        let welcome = read_line(&mut reader).and_then(|line| serde_json::from_slice::<Welcome>(&line).ok());
        let no_welcome = || format!("{} did not answer as a supervisor's socket for agents", self.socket.display());
        let Welcome { refused, misuse, .. } = welcome.with_context(no_welcome)?;
        match refused {
            Some(why) => Err(CommandError { lines: vec![why], misuse }.into()),
            None => Ok(Link { reader, heard: Vec::new() }),
        }
    }

    /// Repeats what the agent said that has lasting effect. It never sees the replies.
    pub fn redial(&self, standing: &[Message]) -> anyhow::Result<Link> {
        let mut link = self.greet(paths::connect(&self.socket).context("the supervisor is not running")?)?;
        for message in standing {
            if message.kind() == Kind::Notification {
                link.send(message.clone().into())?;
                continue;
            }
            link.send(message.edit().set(Field::Id, REPLAY_ID).finish())?;
            let reply = link.await_reply().context("the supervisor stopped answering")?;
            if message.method() == "initialize" && reply.kind() == Kind::Error {
                bail!("{}", reply.text(Field::Message).unwrap_or("the handshake failed".into()));
            }
        }
        Ok(link)
    }
}

impl Link {
    pub fn send(&mut self, message: Payload) -> std::io::Result<()> {
        self.reader.get_mut().write_all(&message.into_line().into_bytes())
    }

    fn await_reply(&mut self) -> Option<Message> {
        loop {
            let line = read_line(&mut self.reader)?;
            match Message::parse(line.clone()) {
                Ok(reply) if reply.id() == Some(REPLAY_ID) => return Some(reply),
                _ => self.heard.push(line),
            }
        }
    }
}

/// With its line break. A line that was cut short is dropped, so that the agent never sees half a message.
pub fn read_line(reader: &mut impl BufRead) -> Option<Bytes> {
    let mut line = Vec::new();
    reader.read_until(b'\n', &mut line).ok()?;
    line.ends_with(b"\n").then(|| line.into())
}
