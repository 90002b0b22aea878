//! One HTTP connection, which hyper drives until it closes or is parked.

mod events;
mod guard;
mod mcp;
mod request;
mod response;
mod routes;
mod sessions;
mod stream;
mod tape;

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::Uri;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;

use self::request::Unfinished;
pub use self::request::Uploads;
pub use self::response::unavailable;
pub use self::sessions::{SavedSession, Sessions};
use self::stream::Stream;
use super::connections::{Phase, Stage, Status};
use super::{Shared, limits};
use crate::relay::Peer;
use crate::sys::descriptors::{Descriptors, Slot};
use crate::wire::saved_bytes;

/// How long we discard what a client still sends, since closing on it would reset the connection and lose our reply.
const LINGER: Duration = Duration::from_secs(2);

pub struct Connection {
    socket: TcpStream,
    /// The beginning of its next request.
    unparsed: Bytes,
    /// It came in on an address that other hosts can reach.
    exposed: bool,
    /// It has been answered before, and so may stay idle for longer.
    known: bool,
}

#[derive(Serialize, Deserialize)]
pub struct SavedConnection {
    socket: Slot,
    #[serde(with = "saved_bytes")]
    unparsed: Bytes,
    exposed: bool,
    known: bool,
}

/// What the requests of one connection share.
struct Client {
    shared: Arc<Shared>,
    status: Arc<Status>,
    exposed: bool,
    /// The peer of its last request outside a session, which the next is likely to need again.
    stateless: Mutex<Option<(Uri, Peer)>>,
    unfinished: Mutex<Option<Unfinished>>,
}

impl Client {
    /// Never while hyper holds part of an earlier reply.
    fn may_park_from(&self, stage: Stage) -> bool {
        self.shared.connections.stage() >= stage && self.status.activity.lock().unread_since.is_none()
    }

    fn can_be_shelved(&self) -> bool {
        let is_between_requests = || matches!(self.status.phase(), Phase::New | Phase::Idle);
        self.unfinished.lock().is_some() || self.may_park_from(Stage::Leaving) && is_between_requests()
    }
}

impl Connection {
    pub fn new(socket: TcpStream, exposed: bool) -> Self {
        Self { socket, unparsed: Bytes::new(), exposed, known: false }
    }

    /// Gives itself back if it was parked.
    pub(super) async fn run(self, shared: &Arc<Shared>, status: Arc<Status>) -> Option<Self> {
        status.enter(if self.known { Phase::Idle } else { Phase::New });
        let (stateless, unfinished) = Default::default();
        let client = Arc::new(Client { shared: shared.clone(), status, exposed: self.exposed, stateless, unfinished });
        let stream = Stream::new(self.socket, self.unparsed, client.status.clone());
        let service = service_fn(|request| routes::respond(client.clone(), request).map(Ok::<_, Infallible>));
        let mut connection = http1::Builder::new()
            .max_header_size(limits::HEADER_BYTES)
            .header_read_timeout(None)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(stream), service);

        let parked = poll_fn(|cx| {
            client.status.wake_me(cx);
            if !client.can_be_shelved() && connection.poll_unpin(cx).is_ready() {
                return Poll::Ready(false);
            }
            if client.can_be_shelved() { Poll::Ready(true) } else { Poll::Pending }
        })
        .await;

        let http1::Parts { io, read_buf, .. } = connection.into_parts();
        let (mut socket, unread) = io.into_inner().into_parts();
        if parked {
            let begun = client.unfinished.lock().take().map(Unfinished::into_text).unwrap_or_default();
            let unparsed = [begun.into(), read_buf, unread].concat().into();
            return Some(Self { socket, unparsed, exposed: self.exposed, known: client.status.phase() == Phase::Idle });
        }
        client.status.enter(Phase::Closing);
        tokio::time::timeout(LINGER, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await.ok();
        None
    }

    pub fn save(&self, descriptors: &mut Descriptors) -> io::Result<SavedConnection> {
        let socket = descriptors.keep(&self.socket)?;
        Ok(SavedConnection { socket, unparsed: self.unparsed.clone(), exposed: self.exposed, known: self.known })
    }

    pub fn restore(saved: SavedConnection, descriptors: &mut Descriptors) -> io::Result<Self> {
        let SavedConnection { socket, unparsed, exposed, known } = saved;
        Ok(Self { socket: TcpStream::from_std(descriptors.take(socket)?.into())?, unparsed, exposed, known })
    }
}
