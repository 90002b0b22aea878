//! Responses: whole ones, event streams, and refusals.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, StatusCode};
use hyper::body::{Frame, SizeHint};

use super::events::Events;
use crate::gateway::connections::{Phase, Status};
use crate::gateway::problem::Problem;
use crate::wire::Payload;

pub const JSON: &str = "application/json";

pub type Response = http::Response<Content>;

pub enum Content {
    Whole(Payload),
    Events(Events),
}

/// `headers` is the request's map, whose room is used again.
pub fn whole(status: StatusCode, content_type: &'static str, payload: Payload, mut headers: HeaderMap) -> Response {
    headers.clear();
    if !payload.is_empty() {
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    }
    let mut response = Response::new(Content::Whole(payload));
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    response
}

pub fn empty(status: StatusCode) -> Response {
    whole(status, JSON, Payload::default(), HeaderMap::new())
}

pub fn events(events: Events) -> Response {
    let mut response = Response::new(Content::Events(events));
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
    response
}

pub fn refusal(problem: Problem) -> Response {
    let advice = match problem.status {
        StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, "Bearer")),
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Some((RETRY_AFTER, "1")),
        _ => None,
    };
    let mut response = whole(problem.status, JSON, problem.into(), HeaderMap::new());
    response.headers_mut().extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

pub fn wrong_method(allowed: &'static str, why: &str) -> Response {
    let mut response = refusal(Problem::new(StatusCode::METHOD_NOT_ALLOWED, why));
    response.headers_mut().insert(ALLOW, HeaderValue::from_static(allowed));
    response
}

/// The whole text of a refusal, for a connection that hyper never gets.
pub fn unavailable(why: String) -> String {
    let body = Problem::new(StatusCode::SERVICE_UNAVAILABLE, why).to_json();
    let head = "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1";
    format!("{head}\r\ncontent-type: {JSON}\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

/// A response's content on its way out. hyper drops it when it has taken the last byte.
pub struct Body {
    pub content: Content,
    pub status: Arc<Status>,
}

impl Drop for Body {
    fn drop(&mut self) {
        let phase = &mut self.status.activity.lock().phase;
        // With part of its request unread, a connection never becomes idle: it closes.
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
            Content::Events(events) => events.poll_next(cx),
        };
        next.map(|payload| payload.map(|payload| Ok(Frame::data(payload))))
    }

    fn is_end_stream(&self) -> bool {
        matches!(&self.content, Content::Whole(payload) if payload.is_empty())
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Whole(payload) => SizeHint::with_exact(payload.len() as u64),
            Content::Events(_) => SizeHint::default(),
        }
    }
}
