//! Reads a request's target and its body.

use std::future::{pending, poll_fn};
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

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
use crate::gateway::submission::Submission;
use crate::model::{AgentName, ServerName};
use crate::relay::{PeerInfo, PeerKind};
use crate::wire::{FrameCollector, UNCOUNTED_BYTES};

/// A refused body is read on for this long, to learn which question it answers.
const REFUSED_BODY_TIMEOUT: Duration = Duration::from_secs(10);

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
    server: Option<&str>,
    head: &Parts,
    body: Incoming,
    limit: usize,
) -> Result<Submission, GatewayError> {
    let body = read_body(context, head, body, limit).await?;
    context.status.enter(Phase::Answering);
    let submission = Submission::scan(body.clone()).await?;
    if submission.must_wait(server, &context.shared.connections) && context.may_park_from(Stage::Holding) {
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
    let mut upload = FrameCollector::new(limit).for_agent();
    upload.expect_length(body.size_hint().lower().try_into().unwrap_or(usize::MAX));
    // Only hyper knows its place in a chunked body, so an upgrade waits until such a body has arrived.
    let can_park = body.size_hint().exact().is_some();
    while upload.excess().is_none() {
        let next = poll_fn(|cx| match Pin::new(&mut body).poll_frame(cx) {
            Poll::Pending if can_park && context.may_park_from(Stage::HandingOver) => Poll::Ready(None),
            polled => polled.map(Some),
        });
        let Some(next) = next.await else {
            return ParkedRequest::new(head, upload.held(), Some(body)).park(context).await;
        };
        let broken = |error| GatewayError::new(StatusCode::BAD_REQUEST, format!("the body could not be read: {error}"));
        let Some(frame) = next.transpose().map_err(broken)? else { break };
        let Ok(piece) = frame.into_data() else { continue };
        if upload.is_empty() && body.is_end_stream() && piece.len() <= UNCOUNTED_BYTES {
            return Ok(piece);
        }
        upload.push(&piece);
        context.status.enter(Phase::Receiving);
    }
    if upload.excess().is_some() && context.shared.relay.awaits_answers() {
        Box::pin(tokio::time::timeout(REFUSED_BODY_TIMEOUT, read_rest(body, &mut upload))).await.ok();
    }
    upload.take().bytes().cloned().map_err(|dropped| GatewayError::dropped(dropped.clone(), limit))
}

async fn read_rest(mut body: Incoming, upload: &mut FrameCollector) {
    while let Some(Ok(frame)) = body.frame().await {
        upload.push(&frame.into_data().unwrap_or_default());
    }
}
