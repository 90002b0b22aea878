//! The nearly free server, on stdio or HTTP. It looks for a few keys in a request and does not parse it.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io::{BufRead, BufReader, BufWriter, Write};

use anyhow::Result;
use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use memchr::memmem;
use parking_lot::Mutex;
use serde_json::json;

/// The benchmark's first argument when it is to be the server. Then come the number of tools and, for HTTP, a port.
pub const COMMAND: &str = "echo-server";
pub const VERSION: &str = "2025-11-25";

pub fn serve(arguments: &[String]) -> Result<()> {
    let tools = arguments[0].parse()?;
    match arguments.get(1) {
        Some(port) => crate::rig::block_on(http(tools, port.parse()?)),
        None => stdio(tools),
    }
}

fn stdio(tools: usize) -> Result<()> {
    let stdout = std::fs::File::from(rustix::io::dup(std::io::stdout())?);
    let (mut stdin, mut stdout, mut line) = (BufReader::new(std::io::stdin()), BufWriter::new(stdout), Vec::new());
    while stdin.read_until(b'\n', &mut line)? > 0 {
        for piece in reply(&line, tools).into_iter().flatten() {
            stdout.write_all(&piece)?;
        }
        if stdin.buffer().is_empty() {
            stdout.flush()?;
        }
        line.clear();
    }
    Ok(())
}

async fn http(tools: usize, port: u16) -> Result<()> {
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
    let answer = move |request: Request<Incoming>| async move {
        let pieces = reply(&request.collect().await?.to_bytes(), tools);
        let length: usize = pieces.iter().flatten().map(Bytes::len).sum();
        let head = Response::builder().status(if pieces.is_some() { 200 } else { 202 });
        let frames = pieces.into_iter().flatten().map(|piece| Ok::<_, Infallible>(Frame::data(piece)));
        let head = head.header("content-type", "application/json").header("content-length", length);
        anyhow::Ok(head.body(StreamBody::new(stream::iter(frames)))?)
    };
    loop {
        let (socket, _) = listener.accept().await?;
        socket.set_nodelay(true)?;
        let mut http = http1::Builder::new();
        tokio::spawn(http.auto_date_header(false).serve_connection(TokioIo::new(socket), service_fn(answer)));
    }
}

/// The raw number or plain string that follows a key.
pub fn value<'a>(json: &'a [u8], quoted_key_and_colon: &str) -> Option<&'a str> {
    let rest = &json[memmem::find(json, quoted_key_and_colon.as_bytes())? + quoted_key_and_colon.len()..];
    str::from_utf8(&rest[..memchr::memchr2(b',', b'}', rest)?]).ok()
}

fn reply(request: &[u8], tools: usize) -> Option<[Bytes; 3]> {
    let mut head = format!(r#"{{"jsonrpc":"2.0","id":{},"result":"#, value(request, r#""id":"#)?);
    let result = match (value(request, r#""method":"#)?.trim_matches('"'), value(request, r#""bytes":"#)) {
        ("tools/call", None) => {
            format!(r#"{{"content":[{{"type":"text","text":{}}}]}}"#, value(request, r#""text":"#)?).into()
        }
        ("tools/call", Some(bytes)) => {
            head += r#"{"content":[],"structuredContent":"#;
            return Some([head.into(), rows(bytes.parse().ok()?), "}}\n".into()]);
        }
        ("initialize", _) => {
            let (capabilities, identity) = (json!({"tools": {}}), json!({"name": "echo", "version": "1"}));
            json!({"protocolVersion": VERSION, "capabilities": capabilities, "serverInfo": identity}).to_string().into()
        }
        ("tools/list", _) => json!({"tools": Vec::from_iter((0..tools).map(tool))}).to_string().into(),
        _ => "{}".into(),
    };
    Some([head.into(), result, "}\n".into()])
}

fn tool(number: usize) -> serde_json::Value {
    let name = if number == 0 { "echo".into() } else { format!("tool_{number}") };
    let properties = json!({"text": {"type": "string"}, "bytes": {"type": "integer"}});
    let description = "Returns the text that it is given, or else a table of about as many bytes as it is asked for.";
    json!({"name": name, "description": description, "inputSchema": {"type": "object", "properties": properties}})
}

/// A table as a query would return it. Its keys are sorted, so a gateway that rebuilds it gives the same bytes.
pub fn rows(bytes: usize) -> Bytes {
    static MADE: Mutex<BTreeMap<usize, Bytes>> = Mutex::new(BTreeMap::new());
    let make = || {
        let mut table = String::from(r#"{"rows":["#);
        for row in 0.. {
            if table.len() >= bytes {
                break;
            }
            table += &format!(
                r#"{{"active":true,"note":"a line of text,\nand \"another\"","path":"src/{row}.rs","size":{row},"tags":["a","b"]}},"#
            );
        }
        (table + "null]}").into()
    };
    MADE.lock().entry(bytes).or_insert_with(make).clone()
}
