//! An agent reaches the gateway over HTTP, or through `connect`.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc;

use serde_json::Value;

use super::{Connection, Process, Response, TIMEOUT};

pub trait Transport {
    /// Sends a request, whose messages `receive` then gives.
    fn begin(&mut self, raw: &str) -> io::Result<()>;
    /// Sends a notification or an answer.
    fn tell(&mut self, raw: &str) -> io::Result<()>;
    /// Waits for the next message, and gives it with its HTTP status (200 on stdio).
    fn receive(&mut self) -> io::Result<(String, u16)>;
}

/// This client of Streamable HTTP keeps its connection between requests, and never retries.
pub struct Http {
    port: u16,
    pub target: String,
    /// These have lowercase names, and replace the headers made from a message. The session's id is kept here.
    pub headers: BTreeMap<String, String>,
    /// Set it to `None` to hang up.
    pub connection: Option<Connection>,
    streaming: bool,
}

impl Http {
    pub fn new(port: u16, target: &str) -> Self {
        Self { port, target: target.into(), headers: BTreeMap::new(), connection: None, streaming: false }
    }

    pub fn with(mut self, header: &str, value: &str) -> Self {
        self.headers.insert(header.into(), value.into());
        self
    }

    /// Gives a client of the same session, which opens its own connection.
    pub fn fork(&self) -> Self {
        Self { headers: self.headers.clone(), ..Self::new(self.port, &self.target) }
    }

    /// Sends anything in this session, on a connection of its own. GET opens the notification stream.
    pub fn aside(&self, verb: &str, raw: &str) -> io::Result<(Response, Connection)> {
        let mut connection = Connection::open(self.port)?;
        connection.write(&self.format(&connection, verb, raw))?;
        Ok((connection.response()?, connection))
    }

    /// Builds the text of the HTTP request that carries a message.
    pub fn format(&self, connection: &Connection, verb: &str, raw: &str) -> String {
        let message: Value = serde_json::from_str(raw).unwrap_or_default();
        let params = &message["params"];
        let mut headers = Vec::new();
        if let Some(version) = params["_meta"]["io.modelcontextprotocol/protocolVersion"].as_str() {
            headers.push(("mcp-protocol-version", version));
            headers.extend(message["method"].as_str().map(|method| ("mcp-method", method)));
            headers.extend(["name", "uri", "taskId"].iter().find_map(|key| Some(("mcp-name", params[key].as_str()?))));
        }
        headers.extend(self.headers.iter().map(|(name, value)| (name.as_str(), value.as_str())));
        connection.format(verb, &self.target, &headers, raw)
    }
}

impl Transport for Http {
    fn begin(&mut self, raw: &str) -> io::Result<()> {
        let mut connection = self.connection.take().map_or_else(|| Connection::open(self.port), Ok)?;
        while self.streaming && connection.event().is_ok_and(|event| event.is_some()) {}
        self.streaming = false;
        connection.write(&self.format(&connection, "POST", raw))?;
        self.connection = Some(connection);
        Ok(())
    }

    fn tell(&mut self, raw: &str) -> io::Result<()> {
        let (response, _) = self.aside("POST", raw)?;
        assert_eq!(response.status, 202, "{response:?}");
        Ok(())
    }

    fn receive(&mut self) -> io::Result<(String, u16)> {
        let mut connection = self.connection.take().ok_or(io::ErrorKind::NotConnected)?;
        if !std::mem::take(&mut self.streaming) {
            let mut response = connection.response()?;
            self.headers.extend(response.headers.remove_entry("mcp-session-id"));
            if !response.is_stream() {
                self.connection =
                    response.headers.get("connection").is_none_or(|is| is != "close").then_some(connection);
                return Ok((response.body, response.status));
            }
        }
        let event = connection.event()?;
        self.connection = Some(connection);
        self.streaming = event.is_some();
        Ok((event.ok_or(io::ErrorKind::UnexpectedEof)?, 200))
    }
}

/// This `connect` process is read only on demand, so a test that does not receive is an agent that stops reading.
pub struct Bridge {
    pub process: Process,
    lines: mpsc::Receiver<String>,
}

impl Bridge {
    pub fn spawn(command: &mut Command) -> Self {
        let mut process = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let stdout = BufReader::new(process.0.stdout.take().unwrap());
        let (sender, lines) = mpsc::sync_channel(0);
        std::thread::spawn(move || stdout.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { process, lines }
    }

    pub fn write(&mut self, text: &str) -> io::Result<()> {
        self.process.0.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write_all(text.as_bytes())
    }

    pub fn close_stdin(&mut self) {
        self.process.0.stdin = None;
    }
}

impl Transport for Bridge {
    fn begin(&mut self, raw: &str) -> io::Result<()> {
        self.tell(raw)
    }

    fn tell(&mut self, raw: &str) -> io::Result<()> {
        self.write(&format!("{raw}\n"))
    }

    fn receive(&mut self) -> io::Result<(String, u16)> {
        self.lines.recv_timeout(TIMEOUT).map(|line| (line, 200)).map_err(io::Error::other)
    }
}
