//! Reads a request's target and its body.

use std::future::{pending, poll_fn};
use std::mem;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;

use bytes::Bytes;
use futures_util::FutureExt;
use http::request::Parts;
use http::{StatusCode, Uri};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};

use super::Client;
use crate::gateway::connections::Phase;
use crate::gateway::limits;
use crate::gateway::problem::Problem;
use crate::relay::{PeerInfo, PeerKind};
use crate::snapshot::Text;

/// A body up to this size is never refused for the sake of others.
const SMALL_BODY_BYTES: usize = 64 << 10;

/// `server` is the part of the path after `/mcp/`.
pub fn peer_info(server: Option<&str>, uri: &Uri, kind: PeerKind) -> PeerInfo {
    let parameter = |wanted| {
        let mut pairs = url::form_urlencoded::parse(uri.query()?.as_bytes());
        pairs.find(|(name, value)| name == wanted && !value.is_empty()).map(|(_, value)| value.into_owned())
    };
    let (name, workspace) = (parameter("agent").map(Text::new), parameter("workspace").map(Into::into));
    PeerInfo { server: server.map(Text::new), name, workspace, folder: None, kind }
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

/// A request whose body was still arriving when its connection was parked.
pub struct Unfinished {
    text: Vec<u8>,
    body: Incoming,
}

impl Unfinished {
    fn new(head: &Parts, received: &[u8], body: Incoming) -> Self {
        let mut text = format!("{} {} {:?}\r\n", head.method, head.uri, head.version).into_bytes();
        for (name, value) in &head.headers {
            text.extend([name.as_str().as_bytes(), b":", value.as_bytes(), b"\r\n"].concat());
        }
        text.extend([b"\r\n", received].concat());
        Self { text, body }
    }

    /// All that hyper has parsed of it, to be parsed again. hyper must have stopped.
    pub fn into_text(mut self) -> Vec<u8> {
        while let Some(Some(Ok(frame))) = self.body.frame().now_or_never() {
            self.text.extend(frame.into_data().unwrap_or_default());
        }
        self.text
    }
}

/// Never returns if the connection is parked meanwhile.
pub async fn read_body(client: &Client, head: &Parts, mut body: Incoming, limit: usize) -> Result<Bytes, Problem> {
    if body.size_hint().lower() > limit as u64 {
        return Err(Problem::too_large(limit));
    }
    // Where a chunked body stands is known only to hyper, so a park waits for that one.
    let can_park = body.size_hint().exact().is_some();
    let must_park = || can_park && client.is_parked() && client.status.activity.lock().unread_since.is_none();
    let mut upload = Upload { all: &client.shared.uploads, bytes: Vec::new(), counted: 0 };
    loop {
        let next = poll_fn(|cx| match Pin::new(&mut body).poll_frame(cx) {
            Poll::Pending if must_park() => Poll::Ready(None),
            polled => polled.map(Some),
        });
        let Some(next) = next.await else {
            *client.unfinished.lock() = Some(Unfinished::new(head, &upload.bytes, body));
            return pending().await;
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
