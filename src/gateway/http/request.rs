//! Reads a request's target and its body.

use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use http::{StatusCode, Uri};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};

use crate::gateway::connections::{Phase, Status};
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

impl Uploads {
    pub async fn read(&self, mut body: Incoming, limit: usize, status: &Status) -> Result<Bytes, Problem> {
        if body.size_hint().lower() > limit as u64 {
            return Err(Problem::too_large(limit));
        }
        let mut upload = Upload { all: self, bytes: Vec::new(), counted: 0 };
        while let Some(frame) = body.frame().await {
            let broken = |error| Problem::new(StatusCode::BAD_REQUEST, format!("the body could not be read: {error}"));
            let Ok(piece) = frame.map_err(broken)?.into_data() else { continue };
            if upload.bytes.is_empty() && body.is_end_stream() {
                return Ok(piece);
            }
            upload.extend(&piece, limit)?;
            status.enter(Phase::Receiving);
        }
        Ok(std::mem::take(&mut upload.bytes).into())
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
