//! The load generator's agent: as little work as it can do while still checking every reply.

use std::io::Write;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use memchr::memmem;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::echo;
use crate::rig::{Gateway, Rig, Setup};

const IDENTITY: &str = r#"{"name":"bench","version":"1"}"#;
const MODERN: &str = "2026-07-28";
const READ_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub enum Work {
    Small,
    /// A small call to a server picked at random.
    Spread,
    /// A structured result of about this many bytes.
    Rows(usize),
    /// A list that must have this many tools.
    List(usize),
}

pub struct Client {
    wire: Wire,
    setup: Setup,
    /// Only a client of the merged endpoint can change it.
    pub server: usize,
    id: u64,
    reply: Vec<u8>,
}

enum Wire {
    /// `head` is the request line and the headers that never change.
    Http {
        stream: BufReader<TcpStream>,
        head: String,
    },
    Stdio {
        stdin: ChildStdin,
        stdout: BufReader<ChildStdout>,
        _child: Child,
    },
}

impl Client {
    pub async fn open(rig: &Rig, server: usize) -> Result<Self> {
        let wire = match rig.setup.gateway {
            Gateway::Pipe => Wire::stdio(rig.command(&[echo::COMMAND, "1"]).into())?,
            Gateway::Connect => {
                // Until the supervisor listens, `connect` would start another.
                TcpStream::connect(("127.0.0.1", rig.port)).await?;
                Wire::stdio(rig.command(&["connect", &format!("s{server}")]).into())?
            }
            Gateway::McpProxy => Wire::http(rig, "/").await?,
            _ if rig.setup.merged => Wire::http(rig, "/mcp").await?,
            _ => Wire::http(rig, &format!("/mcp/s{server}")).await?,
        };
        let mut client = Self { wire, setup: rig.setup, server, id: 0, reply: Vec::new() };
        if !rig.setup.modern_agent {
            let hello = format!(r#""protocolVersion":"{}","capabilities":{{}},"clientInfo":{IDENTITY}"#, echo::VERSION);
            client.request("initialize", "", &hello).await?;
            client.wire.send("", r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#).await?;
            if matches!(client.wire, Wire::Http { .. }) {
                client.wire.receive(&mut client.reply).await?;
            }
        }
        Ok(client)
    }

    /// How long the reply took. Checking it is not timed.
    pub async fn call(&mut self, work: Work) -> Result<Duration> {
        let server = if let Work::Spread = work { fastrand::usize(..self.setup.servers) } else { self.server };
        let tool = if self.setup.merged { format!("s{server}__echo") } else { "echo".into() };
        let text = format!(r#""text":"call {:016x}""#, fastrand::u64(..));
        let call = |argument: &str| format!(r#""name":"{tool}","arguments":{{{argument}}}"#);
        let took = match work {
            Work::Small | Work::Spread => self.request("tools/call", &tool, &call(&text)).await?,
            Work::Rows(bytes) => self.request("tools/call", &tool, &call(&format!(r#""bytes":{bytes}"#))).await?,
            Work::List(_) => self.request("tools/list", "", "").await?,
        };
        let is_right = match work {
            Work::Small | Work::Spread => memmem::find(&self.reply, text.as_bytes()).is_some(),
            Work::Rows(bytes) => memmem::find(&self.reply, br#"{"rows":"#)
                .is_some_and(|start| self.reply[start..].starts_with(&echo::rows(bytes))),
            Work::List(tools) => memmem::find_iter(&self.reply, b"inputSchema").count() == tools,
        };
        ensure!(is_right, "a wrong reply: {:.400}", String::from_utf8_lossy(&self.reply));
        Ok(took)
    }

    async fn request(&mut self, method: &str, name: &str, params: &str) -> Result<Duration> {
        self.id += 1;
        let (id, mut headers, mut meta) = (self.id, String::new(), String::new());
        if self.setup.modern_agent {
            headers = format!("mcp-protocol-version: {MODERN}\r\nmcp-method: {method}\r\nmcp-name: {name}\r\n");
            let prefix = "io.modelcontextprotocol";
            meta = format!(
                r#","_meta":{{"{prefix}/protocolVersion":"{MODERN}","{prefix}/clientInfo":{IDENTITY},"{prefix}/clientCapabilities":{{}}}}"#
            );
        } else if method != "initialize" {
            headers = format!("mcp-protocol-version: {}\r\n", echo::VERSION);
        }
        let body = format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"{method}","params":{{{params}{meta}}}}}"#);
        let began = Instant::now();
        self.wire.send(&headers, &body).await?;
        self.wire.receive(&mut self.reply).await?;
        let took = began.elapsed();
        let answers = echo::value(&self.reply, r#""id":"#).and_then(|id| id.parse().ok()) == Some(id);
        ensure!(answers, "no reply to {method}: {:.400}", String::from_utf8_lossy(&self.reply));
        Ok(took)
    }
}

impl Wire {
    async fn http(rig: &Rig, path: &str) -> Result<Self> {
        let stream = TcpStream::connect(("127.0.0.1", rig.port)).await?;
        stream.set_nodelay(true)?;
        let kinds = "content-type: application/json\r\naccept: application/json, text/event-stream";
        let head = format!("POST {path} HTTP/1.1\r\nhost: 127.0.0.1:{}\r\n{kinds}\r\n", rig.port);
        Ok(Self::Http { stream: BufReader::with_capacity(READ_BYTES, stream), head })
    }

    fn stdio(mut command: Command) -> Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let (stdin, stdout) = child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
        Ok(Self::Stdio { stdin, stdout: BufReader::with_capacity(READ_BYTES, stdout), _child: child })
    }

    async fn send(&mut self, headers: &str, body: &str) -> Result<()> {
        let mut text = Vec::with_capacity(1024);
        match self {
            Self::Http { stream, head } => {
                write!(text, "{head}{headers}content-length: {}\r\n\r\n{body}", body.len())?;
                Ok(stream.write_all(&text).await?)
            }
            Self::Stdio { stdin, .. } => {
                writeln!(text, "{body}")?;
                Ok(stdin.write_all(&text).await?)
            }
        }
    }

    async fn receive(&mut self, reply: &mut Vec<u8>) -> Result<()> {
        let (stream, head) = match self {
            Self::Http { stream, head } => (stream, head),
            Self::Stdio { stdout, .. } => loop {
                reply.clear();
                stdout.read_until(b'\n', reply).await?;
                if !reply.starts_with(br#"{"jsonrpc":"2.0","method""#) {
                    return Ok(());
                }
            },
        };
        let (mut line, mut length) = (String::new(), None);
        while read_line(stream, &mut line).await? {
            match line.split_once(": ") {
                Some(("content-length", value)) => length = Some(value.trim().parse()?),
                Some(("mcp-session-id", _)) if !head.contains("mcp-session-id") => *head += &line,
                _ => {}
            }
        }
        reply.clear();
        if let Some(length) = length {
            return read_more(stream, length, reply).await;
        }
        loop {
            read_line(stream, &mut line).await?;
            let chunk = usize::from_str_radix(line.trim(), 16)?;
            read_more(stream, chunk, reply).await?;
            read_line(stream, &mut line).await?;
            if chunk == 0 {
                return Ok(());
            }
        }
    }
}

/// False for a blank line.
async fn read_line(stream: &mut BufReader<TcpStream>, line: &mut String) -> Result<bool> {
    line.clear();
    ensure!(stream.read_line(line).await? > 0, "the connection was closed");
    Ok(line != "\r\n")
}

async fn read_more(stream: &mut BufReader<TcpStream>, count: usize, into: &mut Vec<u8>) -> Result<()> {
    into.reserve(count);
    let mut rest = stream.take(count as u64);
    while rest.limit() > 0 {
        ensure!(rest.read_buf(into).await? > 0, "the connection was closed");
    }
    Ok(())
}
