//! Links against servers that the tests play by hand, over real pipes and loopback sockets.

mod http;
mod http_server;
mod limits;
mod odd_http;
mod odd_stdio;
mod stdio;
mod streams;

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{Link, LinkError, LinkErrorKind, LinkEvent, Options, Replies, Request, Sink};
use crate::config::{Protocol, Transport};
use crate::wire::{Field, Message};

/// Only a failing test waits this long.
const TEST_TIMEOUT: Duration = Duration::from_secs(40);
const MAX_MESSAGE: usize = 100_000;

type Events = mpsc::UnboundedReceiver<LinkEvent>;

fn options(protocol: Protocol) -> Options {
    Options {
        transport: Transport::Auto,
        protocol,
        max_message: MAX_MESSAGE,
        capabilities: json!({"sampling": {}}),
        session: None,
    }
}

fn sink() -> (Sink, Events) {
    let (sender, events) = mpsc::unbounded_channel();
    (Arc::new(move |event| drop(sender.send(event))), events)
}

async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(TEST_TIMEOUT, work).await.expect("waited in vain")
}

fn request(link: &Link, method: &str, params: Value) -> Replies {
    let id = link.next_id();
    let payload = json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params}).to_string().into();
    link.call(Request { id, payload, method, headers: Default::default() })
}

fn call(link: &Link) -> Replies {
    request(link, "tools/call", json!({}))
}

fn reply_to(request: &Value, result: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": request["id"], "result": result})
}

fn error_to(request: &Value, code: i64) -> Value {
    json!({"jsonrpc": "2.0", "id": request["id"], "error": {"code": code, "message": "no"}})
}

fn notification(method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "method": method, "params": params})
}

/// It lacks `serverInfo` and has an unknown field, neither of which may matter.
fn initialized() -> Value {
    json!({"protocolVersion": "2025-06-18", "capabilities": {}, "novel": 1})
}

fn discovered() -> Value {
    json!({"supportedVersions": ["2026-07-28"], "capabilities": {}})
}

async fn result(replies: Replies) -> Value {
    serde_json::from_slice(soon(replies.reply()).await.unwrap().get(Field::Result).unwrap()).unwrap()
}

async fn failure(replies: Replies) -> (LinkErrorKind, bool) {
    let LinkError { fault, delivered, .. } = soon(replies.reply()).await.unwrap_err();
    (fault, delivered)
}

async fn next_message(events: &mut Events) -> Message {
    match soon(events.recv()).await {
        Some(LinkEvent::Message(message)) => message,
        other => panic!("{other:?}"),
    }
}

/// Moves the clock on without leaving it paused, where it would skip ahead while a pipe or socket is being read.
async fn skip(seconds: u64) {
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(seconds)).await;
    tokio::time::resume();
}
