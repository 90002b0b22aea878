//! One HTTP connection, which hyper drives until it closes or is parked.

mod access;
mod events;
mod mcp;
mod replay;
mod request;
mod response;
mod routes;
mod sessions;
mod stream;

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
use tokio::net::TcpStream;

use self::request::ParkedRequest;
pub use self::response::unavailable;
pub use self::sessions::Sessions;
use self::stream::Stream;
use super::connections::{Phase, Stage, Status};
use super::revocation::Caller;
use super::saved::SavedHttpConnection;
use super::{Shared, limits};
use crate::relay::Peer;
use crate::sys::descriptors::Descriptors;
use crate::wire::{BUDGET, Charge};

/// Before closing, we discard what a client still sends for this long. Closing at once would reset the connection and
/// lose our reply.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Connection {
    socket: TcpStream,
    /// These bytes begin its next request.
    unparsed: Bytes,
    /// This counts those bytes while it is parked. It is separate from them, since they count anew as they are read.
    charge: Charge,
    /// It came in on an address that other hosts can reach.
    exposed: bool,
    /// It has been answered before, and so may stay idle for longer.
    was_answered: bool,
}

/// The requests of one connection share this.
struct ConnectionContext {
    shared: Arc<Shared>,
    status: Arc<Status>,
    exposed: bool,
    /// This caches the peer of the last request outside a session, which the next one is likely to need again.
    stateless: Mutex<Option<(Uri, Peer)>>,
    parked_request: Mutex<Option<ParkedRequest>>,
}

impl ConnectionContext {
    /// A connection cannot be parked while hyper still holds part of an earlier reply.
    fn may_park_from(&self, stage: Stage) -> bool {
        self.shared.connections.stage() >= stage && self.status.activity.lock().unread_since.is_none()
    }

    fn can_be_parked(&self) -> bool {
        let is_between_requests = || matches!(self.status.phase(), Phase::New | Phase::Idle);
        self.parked_request.lock().is_some() || self.may_park_from(Stage::HandingOver) && is_between_requests()
    }
}

impl Connection {
    pub fn new(socket: TcpStream, exposed: bool) -> Self {
        Self { socket, unparsed: Bytes::new(), charge: BUDGET.charge(0), exposed, was_answered: false }
    }

    pub(super) fn caller(&self) -> Caller {
        Caller::Http { exposed: self.exposed }
    }

    /// Serves the connection until it closes, or returns it if it was parked.
    pub(super) async fn run(self, shared: &Arc<Shared>, status: Arc<Status>) -> Option<Self> {
        drop(self.charge);
        status.enter(if self.was_answered { Phase::Idle } else { Phase::New });

        let context = Arc::new(ConnectionContext {
            shared: shared.clone(),
            status,
            exposed: self.exposed,
            stateless: Mutex::default(),
            parked_request: Mutex::default(),
        });
        let stream = Stream::new(self.socket, self.unparsed, context.status.clone());
        let service = service_fn(|request| routes::respond(context.clone(), request).map(Ok::<_, Infallible>));
        let mut connection = http1::Builder::new()
            .max_header_size(limits::HEADER_BYTES)
            .header_read_timeout(None)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(stream), service);

        let parked = poll_fn(|cx| {
            context.status.register_waker(cx);
            if !context.can_be_parked() && connection.poll_unpin(cx).is_ready() {
                return Poll::Ready(false);
            }
            if context.can_be_parked() { Poll::Ready(true) } else { Poll::Pending }
        })
        .await;

        let http1::Parts { io, read_buf, .. } = connection.into_parts();
        let (mut socket, unread) = io.into_inner().into_parts();
        if parked {
            let begun = context.parked_request.lock().take().map(ParkedRequest::into_text).unwrap_or_default();
            let unparsed = Bytes::from([begun.into(), read_buf, unread].concat());
            return Some(Self {
                socket,
                charge: BUDGET.charge(unparsed.len()),
                unparsed,
                exposed: self.exposed,
                was_answered: context.status.phase() == Phase::Idle,
            });
        }
        context.status.enter(Phase::Closing);
        tokio::time::timeout(DISCARD_TIMEOUT, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await.ok();
        None
    }

    pub fn save(&self, descriptors: &mut Descriptors) -> io::Result<SavedHttpConnection> {
        let socket = descriptors.keep(&self.socket)?;
        Ok(SavedHttpConnection {
            socket,
            unparsed: self.unparsed.clone().into(),
            exposed: self.exposed,
            was_answered: self.was_answered,
        })
    }

    pub fn restore(saved: SavedHttpConnection, descriptors: &mut Descriptors) -> io::Result<Self> {
        let SavedHttpConnection { socket, unparsed, exposed, was_answered } = saved;
        let socket = TcpStream::from_std(descriptors.take(socket)?.into())?;
        Ok(Self { socket, unparsed: unparsed.into(), charge: BUDGET.charge(0), exposed, was_answered })
    }
}
