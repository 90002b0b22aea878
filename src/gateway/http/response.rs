//! Responses: whole ones, event streams, and refusals.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, StatusCode};
use hyper::body::{Frame, SizeHint};

use super::events::EventStream;
use crate::gateway::connections::{Phase, Status};
use crate::gateway::error::GatewayError;
use crate::wire::Payload;

pub const JSON: &str = "application/json";

pub type Response = http::Response<Content>;

pub enum Content {
    Whole(Payload),
    EventStream(EventStream),
}

/// `headers` is the request's map, which is cleared and reused to save an allocation.
pub fn whole(status: StatusCode, content_type: &'static str, payload: Payload, mut headers: HeaderMap) -> Response {
    headers.clear();
    if !payload.is_empty() {
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    }
    let mut response = Response::new(Content::Whole(payload));
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    response
}

pub fn empty(status: StatusCode) -> Response {
    whole(status, JSON, Payload::default(), HeaderMap::new())
}

pub fn events(events: EventStream) -> Response {
    let mut response = Response::new(Content::EventStream(events));
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
    response
}

pub fn refusal(error: GatewayError) -> Response {
    let advice = match error.status {
        StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, "Bearer")),
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Some((RETRY_AFTER, "1")),
        _ => None,
    };
    let mut response = whole(error.status, JSON, error.into(), HeaderMap::new());
    response.headers_mut().extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

pub fn wrong_method(allowed: &'static str, why: &str) -> Response {
    let mut response = refusal(GatewayError::new(StatusCode::METHOD_NOT_ALLOWED, why));
    response.headers_mut().insert(ALLOW, HeaderValue::from_static(allowed));
    response
}

/// Writes a whole 503 response, for a connection that is refused before hyper gets it.
pub fn unavailable(why: String) -> String {
    let body = GatewayError::new(StatusCode::SERVICE_UNAVAILABLE, why).to_json();
    let head = "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1";
    format!("{head}\r\ncontent-type: {JSON}\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

/// Carries a response's content to the client. hyper drops it once it has taken the last byte.
pub struct Body {
    pub content: Content,
    pub status: Arc<Status>,
}

impl Drop for Body {
    fn drop(&mut self) {
        let phase = &mut self.status.activity.lock().phase;
        // A connection whose request is partly unread must close, so it never becomes idle.
        if *phase != Phase::Receiving {
            *phase = Phase::Flushing;
        }
    }
}

impl hyper::body::Body for Body {
    type Data = Payload;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Frame<Payload>, Infallible>>> {
        let next = match &mut self.content {
            Content::Whole(payload) => Poll::Ready(Some(std::mem::take(payload)).filter(|payload| !payload.is_empty())),
            Content::EventStream(events) => events.poll_next(cx),
        };
        next.map(|payload| payload.map(|payload| Ok(Frame::data(payload))))
    }

    fn is_end_stream(&self) -> bool {
        matches!(&self.content, Content::Whole(payload) if payload.is_empty())
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Whole(payload) => SizeHint::with_exact(payload.len() as u64),
            Content::EventStream(_) => SizeHint::default(),
        }
    }
}
