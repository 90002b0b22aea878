//! Reads a request's target and its body.

use std::future::{pending, poll_fn};
use std::mem;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::{CONTENT_LENGTH, EXPECT, TRANSFER_ENCODING};
use http::request::Parts;
use http::{StatusCode, Uri};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};

use super::ConnectionContext;
use crate::gateway::connections::{Phase, Stage};
use crate::gateway::error::GatewayError;
use crate::gateway::limits;
use crate::gateway::submission::Submission;
use crate::model::{AgentName, ServerName};
use crate::relay::{PeerInfo, PeerKind};

/// A body up to this size is never refused for the sake of others.
const SMALL_BODY_BYTES: usize = 64 << 10;

/// `server` is the part of the path after `/mcp/`.
pub fn peer_info(server: Option<&str>, uri: &Uri, kind: PeerKind) -> PeerInfo {
    let parameter = |wanted| {
        let mut pairs = url::form_urlencoded::parse(uri.query()?.as_bytes());
        pairs.find(|(name, value)| name == wanted && !value.is_empty()).map(|(_, value)| value.into_owned())
    };
    let name = parameter("agent").map(AgentName::new);
    let workspace = parameter("workspace").map(Into::into);
    PeerInfo {
        server: server.map(ServerName::new),
        name,
        workspace,
        folder: None,
        names_workspace: false,
        environment: None,
        kind,
    }
}

/// Counts the bytes held by all the request bodies that are still arriving.
#[derive(Default)]
pub struct Uploads(AtomicUsize);

struct Upload<'a> {
    all: &'a Uploads,
    bytes: Vec<u8>,
    counted: usize,
}

impl Drop for Upload<'_> {
    fn drop(&mut self) {
        self.all.0.fetch_sub(self.counted, Ordering::Relaxed);
    }
}

/// Holds a request that was parked before it began a call. It is turned back into text, to be parsed again later.
pub struct ParkedRequest {
    text: Vec<u8>,
    /// This is the rest of the body, if that was still arriving.
    rest: Option<Incoming>,
}

impl ParkedRequest {
    fn new(head: &Parts, received: &[u8], rest: Option<Incoming>) -> Self {
        let mut text = format!("{} {} {:?}\r\n", head.method, head.uri, head.version).into_bytes();
        // Only a client that has sent no body yet may still be waiting for a 100.
        let is_obsolete =
            |name| [CONTENT_LENGTH, TRANSFER_ENCODING].contains(name) || name == EXPECT && !received.is_empty();
        for (name, value) in head.headers.iter().filter(|(name, _)| !is_obsolete(*name)) {
            text.extend([name.as_str().as_bytes(), b":", value.as_bytes(), b"\r\n"].concat());
        }
        let length = received.len() as u64 + rest.as_ref().map_or(0, |rest| rest.size_hint().lower());
        text.extend(format!("content-length:{length}\r\n\r\n").bytes());
        text.extend_from_slice(received);
        Self { text, rest }
    }

    /// Call this only after hyper has stopped, so that no more of the body can arrive.
    pub fn into_text(mut self) -> Vec<u8> {
        while let Some(Ok(frame)) = self.rest.as_mut().and_then(|rest| rest.frame().now_or_never()?) {
            self.text.extend(frame.into_data().unwrap_or_default());
        }
        self.text
    }

    /// Never returns. The connection's task finds the parked request and drops this future.
    async fn park<T>(self, context: &ConnectionContext) -> T {
        *context.parked_request.lock() = Some(self);
        pending().await
    }
}

/// Reads and parses the body. It never returns if the request must wait for an upgrade.
pub async fn read(
    context: &ConnectionContext,
    head: &Parts,
    body: Incoming,
    limit: usize,
) -> Result<Submission, GatewayError> {
    let body = read_body(context, head, body, limit).await?;
    context.status.enter(Phase::Answering);
    let submission = Submission::parse(body.clone())?;
    if submission.waits_at(context.shared.connections.stage()) && context.may_park_from(Stage::Parked) {
        return ParkedRequest::new(head, &body, None).park(context).await;
    }
    Ok(submission)
}

async fn read_body(
    context: &ConnectionContext,
    head: &Parts,
    mut body: Incoming,
    limit: usize,
) -> Result<Bytes, GatewayError> {
    if body.size_hint().lower() > limit as u64 {
        return Err(GatewayError::too_large(limit));
    }
    // Only hyper knows its place in a chunked body, so an upgrade waits until such a body has arrived.
    let can_park = body.size_hint().exact().is_some();
    let mut upload = Upload { all: &context.shared.uploads, bytes: Vec::new(), counted: 0 };
    loop {
        let next = poll_fn(|cx| match Pin::new(&mut body).poll_frame(cx) {
            Poll::Pending if can_park && context.may_park_from(Stage::HandingOver) => Poll::Ready(None),
            polled => polled.map(Some),
        });
        let Some(next) = next.await else {
            return ParkedRequest::new(head, &upload.bytes, Some(body)).park(context).await;
        };
        let broken = |error| GatewayError::new(StatusCode::BAD_REQUEST, format!("the body could not be read: {error}"));
        let Some(frame) = next.transpose().map_err(broken)? else { return Ok(mem::take(&mut upload.bytes).into()) };
        let Ok(piece) = frame.into_data() else { continue };
        if upload.bytes.is_empty() && body.is_end_stream() {
            return Ok(piece);
        }
        upload.extend(&piece, limit)?;
        context.status.enter(Phase::Receiving);
    }
}

impl Upload<'_> {
    fn extend(&mut self, piece: &[u8], limit: usize) -> Result<(), GatewayError> {
        self.counted += piece.len();
        let of_all = self.all.0.fetch_add(piece.len(), Ordering::Relaxed) + piece.len();
        if self.counted > limit {
            return Err(GatewayError::too_large(limit));
        }
        if self.counted > SMALL_BODY_BYTES && of_all > limit.saturating_mul(limits::UPLOADS) {
            let why = "too many large requests are arriving at once; try again shortly";
            return Err(GatewayError::new(StatusCode::SERVICE_UNAVAILABLE, why));
        }
        self.bytes.extend_from_slice(piece);
        Ok(())
    }
}
