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

use super::Client;
use crate::gateway::call::Submission;
use crate::gateway::connections::{Phase, Stage};
use crate::gateway::limits;
use crate::gateway::problem::Problem;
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
    let (name, workspace) = (parameter("agent").map(AgentName::new), parameter("workspace").map(Into::into));
    PeerInfo { server: server.map(ServerName::new), name, workspace, folder: None, kind }
}

/// The bytes held by the bodies that are still arriving.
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

/// A request that was parked before it began a call. It goes back to being text, to be parsed again.
pub struct Unfinished {
    text: Vec<u8>,
    /// If its body was still arriving.
    rest: Option<Incoming>,
}

impl Unfinished {
    fn new(head: &Parts, received: &[u8], rest: Option<Incoming>) -> Self {
        let mut text = format!("{} {} {:?}\r\n", head.method, head.uri, head.version).into_bytes();
        // Only a client that has sent no body yet may still be waiting for a 100.
        let is_spent =
            |name| [CONTENT_LENGTH, TRANSFER_ENCODING].contains(name) || name == EXPECT && !received.is_empty();
        for (name, value) in head.headers.iter().filter(|(name, _)| !is_spent(*name)) {
            text.extend([name.as_str().as_bytes(), b":", value.as_bytes(), b"\r\n"].concat());
        }
        let length = received.len() as u64 + rest.as_ref().map_or(0, |rest| rest.size_hint().lower());
        text.extend(format!("content-length:{length}\r\n\r\n").bytes());
        text.extend_from_slice(received);
        Self { text, rest }
    }

    /// hyper must have stopped.
    pub fn into_text(mut self) -> Vec<u8> {
        while let Some(Ok(frame)) = self.rest.as_mut().and_then(|rest| rest.frame().now_or_never()?) {
            self.text.extend(frame.into_data().unwrap_or_default());
        }
        self.text
    }

    /// The connection's task finds it, and drops this future.
    async fn park<T>(self, client: &Client) -> T {
        *client.unfinished.lock() = Some(self);
        pending().await
    }
}

/// Never returns if the request must wait for an upgrade.
pub async fn read(client: &Client, head: &Parts, body: Incoming, limit: usize) -> Result<Submission, Problem> {
    let body = read_body(client, head, body, limit).await?;
    client.status.enter(Phase::Answering);
    let submission = Submission::parse(body.clone())?;
    if submission.waits_at(client.shared.connections.stage()) && client.may_park_from(Stage::Parked) {
        return Unfinished::new(head, &body, None).park(client).await;
    }
    Ok(submission)
}

async fn read_body(client: &Client, head: &Parts, mut body: Incoming, limit: usize) -> Result<Bytes, Problem> {
    if body.size_hint().lower() > limit as u64 {
        return Err(Problem::too_large(limit));
    }
    // Where a chunked body stands is known only to hyper, so a park waits for that one.
    let can_park = body.size_hint().exact().is_some();
    let mut upload = Upload { all: &client.shared.uploads, bytes: Vec::new(), counted: 0 };
    loop {
        let next = poll_fn(|cx| match Pin::new(&mut body).poll_frame(cx) {
            Poll::Pending if can_park && client.may_park_from(Stage::Leaving) => Poll::Ready(None),
            polled => polled.map(Some),
        });
        let Some(next) = next.await else {
            return Unfinished::new(head, &upload.bytes, Some(body)).park(client).await;
        };
        let broken = |error| Problem::new(StatusCode::BAD_REQUEST, format!("the body could not be read: {error}"));
        let Some(frame) = next.transpose().map_err(broken)? else { return Ok(mem::take(&mut upload.bytes).into()) };
        let Ok(piece) = frame.into_data() else { continue };
        if upload.bytes.is_empty() && body.is_end_stream() {
            return Ok(piece);
        }
        upload.extend(&piece, limit)?;
        client.status.enter(Phase::Receiving);
    }
}

impl Upload<'_> {
    fn extend(&mut self, piece: &[u8], limit: usize) -> Result<(), Problem> {
        self.counted += piece.len();
        let of_all = self.all.0.fetch_add(piece.len(), Ordering::Relaxed) + piece.len();
        if self.counted > limit {
            return Err(Problem::too_large(limit));
        }
        if self.counted > SMALL_BODY_BYTES && of_all > limit.saturating_mul(limits::UPLOADS) {
            let why = "too many large requests are arriving at once; try again shortly";
            return Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, why));
        }
        self.bytes.extend_from_slice(piece);
        Ok(())
    }
}
