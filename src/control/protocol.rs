//! What crosses the control socket: JSON, a frame to a line.
//!
//! The supervisor opens with a [`Greeting`] and the client answers with a [`Hello`]. Then the client sends
//! [`Ask`]s and the supervisor [`Frame`]s. The greeting, the hello, `stop` and `upgrade` keep their form in every
//! version, so that any release can replace any other.

use std::io::{self, ErrorKind};
use std::time::Duration;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::update::Update;
use crate::model::Text;
use crate::snapshot::{Answer, CommandError};

pub const PROTOCOL: u32 = 1;
/// The supervisor sends a frame at least this often, so that a dead link can be told from a quiet one.
pub const HEARTBEAT: Duration = Duration::from_secs(2);
pub const MAX_ASK_BYTES: usize = 2 * crate::model::MAX_ENVIRONMENT_BYTES;
pub const MAX_FRAME_BYTES: usize = 64 << 20;
/// While a connection has this many unanswered commands, further ones are left unread.
pub const MAX_PENDING: usize = 64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Greeting {
    /// This field comes first, since [`Greeting::find`] looks for it.
    #[serde(rename = "mcpwarden")]
    pub protocol: u32,
    pub version: Text,
    pub pid: u32,
    pub generation: u64,
    /// This account may only look.
    pub read_only: bool,
    /// Why the connection ends here, if it does.
    pub refusal: Option<Text>,
    /// The commands and fields that the supervisor understands beyond those of the first release.
    pub understands: Vec<String>,
}

impl Greeting {
    /// Over ssh, the remote shell may have printed anything before it, even on the same line.
    pub fn find(line: &[u8]) -> Option<Self> {
        let start = memchr::memmem::rfind(line, br#"{"mcpwarden":"#)?;
        serde_json::from_slice(line.get(start..)?).ok()
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Hello {
    /// Asks for a snapshot and then its changes.
    pub follow: bool,
    /// Gives up the right to act, for the life of the connection.
    pub read_only: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Ask<C> {
    pub id: u64,
    pub command: C,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Frame {
    Update(Box<Update>),
    Answer {
        id: u64,
        answer: Answer,
    },
    /// The heartbeat of a connection that does not follow.
    Alive,
}

impl Frame {
    /// A frame of a later release is passed over, and a reply of an unknown kind fails only its own command.
    pub fn parse(line: &[u8]) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Outline {
            update: Option<IgnoredAny>,
            answer: Option<Numbered>,
        }
        #[derive(Deserialize)]
        struct Numbered {
            id: u64,
        }
        serde_json::from_slice(line).or_else(|error| match serde_json::from_slice(line) {
            Ok(Outline { answer: Some(Numbered { id }), .. }) => {
                let problem = "the supervisor's answer is of a later release; use the supervisor's own binary";
                Ok(Self::Answer { id, answer: Err(CommandError::failed(problem)) })
            }
            Ok(Outline { update: Some(_), .. }) => Err(error),
            _ => serde_json::from_slice::<IgnoredAny>(line).map(|_| Self::Alive),
        })
    }
}

pub fn encode(frame: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(frame)?;
    line.push(b'\n');
    Ok(line)
}

/// Fails if the other side takes no byte for `stall_timeout`, however slowly it takes them otherwise.
pub async fn send(
    writer: &mut (impl AsyncWrite + Unpin),
    frame: &impl Serialize,
    stall_timeout: Duration,
) -> io::Result<()> {
    let mut line = io::Cursor::new(encode(frame)?);
    while bytes::Buf::has_remaining(&line) {
        if tokio::time::timeout(stall_timeout, writer.write_buf(&mut line)).await?? == 0 {
            return Err(ErrorKind::WriteZero.into());
        }
    }
    Ok(())
}

/// Bounded lines of any bytes.
pub struct Lines<R> {
    reader: BufReader<R>,
    partial: Vec<u8>,
    limit: usize,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    pub fn new(reader: R, limit: usize) -> Self {
        Self { reader: BufReader::new(reader), partial: Vec::new(), limit }
    }

    /// This is cancel safe. The end of the stream is an error, as no connection has a last frame.
    pub async fn next(&mut self) -> io::Result<Vec<u8>> {
        let room = self.limit.saturating_sub(self.partial.len());
        (&mut self.reader).take(room as u64).read_until(b'\n', &mut self.partial).await?;
        if self.partial.ends_with(b"\n") {
            Ok(std::mem::take(&mut self.partial))
        } else if self.partial.len() >= self.limit {
            Err(io::Error::new(ErrorKind::InvalidData, format!("a line is longer than {} bytes", self.limit)))
        } else {
            Err(ErrorKind::UnexpectedEof.into())
        }
    }

    /// Gives as much of the next line as has arrived.
    pub fn unfinished(&self) -> &[u8] {
        &self.partial
    }

    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
    }
}
