//! A link to one server, over any transport and in either era.
#![allow(unused)]

mod error;

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::HeaderMap;
use serde::{Deserialize, Serialize};
use url::Url;

pub use error::{Fault, LinkError};

use crate::config::{ProbeMethod, Protocol, Transport};
use crate::handover::Descriptors;
use crate::snapshot::Moment;
use crate::wire::{Handshake, Message, Payload};

pub enum Target {
    Stdio { stdin: OwnedFd, stdout: OwnedFd },
    Remote { url: Url, credentials: Credentials },
}

#[derive(Clone, Debug)]
pub struct Options {
    pub transport: Transport,
    pub protocol: Protocol,
    pub max_message: usize,
    /// What we declare to a legacy server.
    pub capabilities: serde_json::Value,
}

/// Called in order of arrival, from the link's own tasks, and never from inside a method of `Link` or `Replies`.
pub type Sink = Arc<dyn Fn(LinkEvent) + Send + Sync>;

#[derive(Debug)]
pub enum LinkEvent {
    /// A notification, or a request of the server's, that belongs to no call.
    Message(Message),
    /// Output that is not JSON-RPC.
    Noise(Bytes),
    Violation(String),
    /// The server had forgotten our session, and a new one is open.
    Renewed,
    CredentialChanged,
    /// The link ended by itself, and its calls have failed. Not sent after `Link::close`.
    Closed(LinkError),
}

pub struct Request<'a> {
    /// From `Link::next_id`. The payload already has it as its id, and as its progress token if it has one.
    pub id: u64,
    pub payload: Payload,
    pub method: &'a str,
    /// `Mcp-Name` and `Mcp-Param-*`. The link adds the version, session, method and credentials.
    pub headers: HeaderMap,
}

#[derive(Clone)]
pub struct Credentials;

impl Credentials {
    pub fn new(
        headers: Vec<(String, String)>,
        reread: impl Fn() -> Option<Vec<(String, String)>> + Send + Sync + 'static,
        oauth_file: PathBuf,
        on_secret: fn(&str),
    ) -> Self {
        todo!()
    }
}

/// Where a server's OAuth tokens are kept, in the state folder's credentials folder.
pub fn oauth_file(credentials_folder: &std::path::Path, server: &str) -> PathBuf {
    credentials_folder.join(format!("{server}.json"))
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedLink {}

#[derive(Clone, Debug)]
pub struct Link;

impl Link {
    pub async fn open(target: Target, options: Options, sink: Sink) -> Result<Self, LinkError> {
        todo!()
    }
    pub fn id(&self) -> u64 {
        todo!()
    }
    pub fn handshake(&self) -> Arc<Handshake> {
        todo!()
    }
    pub fn era(&self) -> crate::wire::Era {
        todo!()
    }
    /// "stdio", "http", "sse" or "websocket".
    pub fn transport(&self) -> &'static str {
        todo!()
    }
    /// Whether requests travel with `Request::headers`.
    pub fn carries_headers(&self) -> bool {
        todo!()
    }
    pub fn next_id(&self) -> u64 {
        todo!()
    }
    pub fn last_heard(&self) -> Option<Moment> {
        todo!()
    }
    pub fn last_reply(&self) -> Option<Moment> {
        todo!()
    }
    pub fn call(&self, request: Request) -> Replies {
        todo!()
    }
    pub fn send(&self, payload: Payload) {
        todo!()
    }
    pub async fn probe(&self, method: ProbeMethod, timeout: std::time::Duration) -> Result<(), LinkError> {
        todo!()
    }
    pub fn replace_idle_connections(&self) {
        todo!()
    }
    pub fn close(&self) {
        todo!()
    }
    pub async fn closed(&self) {
        todo!()
    }
    pub fn save(&self, descriptors: &mut Descriptors) -> io::Result<Option<SavedLink>> {
        todo!()
    }
    pub fn restore(saved: SavedLink, descriptors: &mut Descriptors, options: Options, sink: Sink) -> io::Result<Self> {
        todo!()
    }
}

/// All that a server sends for one call, ending with its reply. Dropping it sooner cancels the call.
pub struct Replies;

impl Replies {
    pub fn poll_next(&mut self, context: &mut Context) -> Poll<Result<Message, LinkError>> {
        todo!()
    }
    pub async fn next(&mut self) -> Result<Message, LinkError> {
        todo!()
    }
    /// Skips all but the reply.
    pub async fn reply(self) -> Result<Message, LinkError> {
        todo!()
    }
    pub fn delivered(&self) -> bool {
        todo!()
    }
}
