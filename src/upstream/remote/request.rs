//! One HTTP request, in a form that can be sent again.

use std::convert::Infallible;

use http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method};
use reqwest::Body;
use url::Url;

use super::session::SessionId;
use crate::upstream::channel::Channel;
use crate::wire::Payload;

pub struct HttpRequest {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Payload,
    pub session: Option<SessionId>,
    /// This names the call that the request delivers, if any.
    pub call: Option<u64>,
}

impl HttpRequest {
    pub fn new(method: Method, url: &Url) -> Self {
        Self {
            method,
            url: url.clone(),
            headers: HeaderMap::new(),
            body: Payload::default(),
            session: None,
            call: None,
        }
    }

    pub fn post(url: &Url, body: Payload, mut headers: HeaderMap) -> Self {
        headers.insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(CONTENT_LENGTH, body.len().into());
        Self { body, headers, ..Self::new(Method::POST, url) }
    }

    pub fn event_stream(url: &Url) -> Self {
        let headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static("text/event-stream"))]);
        Self { headers, ..Self::new(Method::GET, url) }
    }

    pub fn body(&self) -> Option<Body> {
        match self.body.pieces() {
            [] => None,
            [piece] => Some(piece.clone().into()),
            _ => Some(Body::wrap_stream(futures_util::stream::iter(
                self.body.clone().into_pieces().map(Ok::<_, Infallible>),
            ))),
        }
    }

    /// A call counts as delivered from the moment when it may be written until the server is known to have refused it.
    pub fn mark_delivered(&self, channel: &Channel, delivered: bool) {
        if let Some(id) = self.call {
            channel.state.lock().calls.mark_delivered(id, delivered);
        }
    }
}
