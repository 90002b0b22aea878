//! A blocking HTTP/1.1 client that sends exactly what a test says, well-formed or not.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use super::TIMEOUT;

pub struct Connection {
    stream: BufReader<TcpStream>,
    port: u16,
    /// These bytes of the current event stream have been read, and not yet handed out.
    events: Vec<u8>,
    pub last_event_id: String,
}

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    /// Their names are in lowercase.
    pub headers: BTreeMap<String, String>,
    /// This is empty for an event stream, which `Connection::event` reads.
    pub body: String,
}

impl Response {
    pub fn is_stream(&self) -> bool {
        self.headers.get("content-type").is_some_and(|kind| kind.starts_with("text/event-stream"))
    }
}

impl Connection {
    pub fn open(port: u16) -> io::Result<Self> {
        let stream = TcpStream::connect(("127.0.0.1", port))?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        stream.set_nodelay(true)?;
        Ok(Self { stream: BufReader::new(stream), port, events: Vec::new(), last_event_id: String::new() })
    }

    /// Makes one request on a connection of its own.
    #[track_caller]
    pub fn once(port: u16, verb: &str, target: &str, headers: &[(&str, &str)], body: &str) -> Response {
        Self::open(port).unwrap().request(verb, target, headers, body).unwrap()
    }

    pub fn request(&mut self, verb: &str, target: &str, headers: &[(&str, &str)], body: &str) -> io::Result<Response> {
        self.write(&self.format(verb, target, headers, body))?;
        self.response()
    }

    /// Builds a request's text. `headers` are lowercase, and replace the usual ones.
    pub fn format(&self, verb: &str, target: &str, headers: &[(&str, &str)], body: &str) -> String {
        let (host, length) = (format!("127.0.0.1:{}", self.port), body.len().to_string());
        let mut all = BTreeMap::from([("host", host.as_str()), ("content-length", length.as_str())]);
        all.extend([("content-type", "application/json"), ("accept", "application/json, text/event-stream")]);
        all.extend(headers.iter().copied());
        let head: String = all.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        format!("{verb} {target} HTTP/1.1\r\n{head}\r\n{body}")
    }

    pub fn write(&mut self, text: &str) -> io::Result<()> {
        self.stream.get_mut().write_all(text.as_bytes())
    }

    pub fn response(&mut self) -> io::Result<Response> {
        let status = self.line()?.split(' ').nth(1).and_then(|status| status.parse().ok()).expect("a status line");
        let mut headers = BTreeMap::new();
        while let Some((name, value)) = self.line()?.split_once(':') {
            headers.insert(name.to_lowercase(), value.trim().to_owned());
        }
        let length = headers.get("content-length").map_or(0, |length| length.parse().unwrap());
        Ok(Response { status, headers, body: String::from_utf8(self.bytes(length)?).unwrap() })
    }

    /// Gives the data of the stream's next event, or `None` at its clean end.
    pub fn event(&mut self) -> io::Result<Option<String>> {
        loop {
            while let Some(end) = memchr::memmem::find(&self.events, b"\n\n") {
                let rest = self.events.split_off(end + 2);
                let event = String::from_utf8(std::mem::replace(&mut self.events, rest)).unwrap();
                if let Some(id) = event.lines().find_map(|line| line.strip_prefix("id: ")) {
                    self.last_event_id = id.into();
                }
                let data: Vec<_> = event.lines().filter_map(|line| line.strip_prefix("data:")).map(str::trim).collect();
                if data.iter().any(|line| !line.is_empty()) {
                    return Ok(Some(data.join("\n")));
                }
            }
            let length = usize::from_str_radix(&self.line()?, 16).expect("a chunk's length");
            let chunk = self.bytes(length)?;
            self.events.extend(chunk);
            self.line()?;
            if length == 0 {
                return Ok(None);
            }
        }
    }

    pub fn is_silent_for(&mut self, span: Duration) -> bool {
        self.stream.get_ref().set_read_timeout(Some(span)).unwrap();
        let silent = self.stream.fill_buf().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        self.stream.get_ref().set_read_timeout(Some(TIMEOUT)).unwrap();
        silent
    }

    /// Waits for the other side to hang up, discarding what it sends.
    pub fn is_hung_up(&mut self) -> bool {
        io::copy(&mut self.stream, &mut io::sink()).err().is_none_or(|error| error.kind() != io::ErrorKind::WouldBlock)
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        match self.stream.read_line(&mut line)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(line.trim_end().to_owned()),
        }
    }

    fn bytes(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.stream.read_exact(&mut bytes).map(|()| bytes)
    }
}
