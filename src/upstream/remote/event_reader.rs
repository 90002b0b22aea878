//! Reads a response as server-sent events, and remembers where to resume it.

use std::time::Duration;

use http::HeaderValue;
use http::header::CONTENT_TYPE;
use reqwest::Response;

use super::slices::Slices;
use crate::upstream::channel::Limit;
use crate::upstream::{LinkError, LinkErrorKind};
use crate::wire::{SseEvent, SseFramer};

const MAX_RETRY: Duration = Duration::from_secs(300);

pub struct EventReader {
    body: Slices,
    framer: SseFramer,
    limit: Limit,
}

/// Records how far a stream has come, across its connections.
#[derive(Default)]
pub struct ResumePoint {
    pub id: Option<HeaderValue>,
    pub retry: Option<Duration>,
}

pub fn is_event_stream(response: &Response) -> bool {
    let media_type = response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    response.status().is_success()
        && media_type.is_some_and(|name| name.trim().eq_ignore_ascii_case("text/event-stream"))
}

impl EventReader {
    pub fn new(response: Response, limit: &Limit) -> Self {
        Self { body: Slices::new(response), framer: SseFramer::new(limit.get()), limit: limit.clone() }
    }

    /// The end of the stream is an error too, since every reader stops by itself when it has what it came for.
    pub async fn next(&mut self) -> Result<SseEvent, LinkError> {
        loop {
            if let Some(event) = self.framer.pop() {
                return Ok(event);
            }
            let Some(slice) = self.body.next(self.framer.unfinished_data()).await? else {
                return Err(LinkErrorKind::Lost.after_delivery("the server ended its event stream early"));
            };
            self.framer.set_limit(self.limit.get());
            self.framer.push(&slice);
        }
    }

    /// Updates the resume point, and returns true if this connection has moved it on.
    pub fn update(&self, resume_point: &mut ResumePoint) -> bool {
        resume_point.retry = self.framer.retry().map(|retry| retry.min(MAX_RETRY)).or(resume_point.retry);
        let Some(id) = self.framer.last_event_id() else { return false };
        let id = HeaderValue::from_bytes(id).ok().filter(|id| !id.is_empty());
        std::mem::replace(&mut resume_point.id, id) != resume_point.id
    }
}
