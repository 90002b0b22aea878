//! HTTP+SSE (revision 2024-11-05): one event stream from the server, which names a URL for our POSTs.

use std::sync::{Arc, OnceLock};

use http::{HeaderMap, StatusCode};
use tokio::task::AbortHandle;
use url::Url;

use super::endpoint::{Endpoint, HttpRequest};
use super::errors::ErrorResponse;
use super::event_reader::{EventReader, is_event_stream};
use crate::upstream::channel::Channel;
use crate::upstream::{LinkError, LinkErrorKind, Request};
use crate::wire::{Frame, Payload};

pub struct EventSource {
    pub endpoint: Arc<Endpoint>,
    post_url: OnceLock<Url>,
}

impl EventSource {
    pub fn new(endpoint: Arc<Endpoint>) -> Arc<Self> {
        Arc::new(Self { endpoint, post_url: OnceLock::new() })
    }

    pub async fn connect(&self, channel: &Arc<Channel>) -> Result<(), LinkError> {
        let response = self.endpoint.fetch(channel, &HttpRequest::event_stream(&self.endpoint.url)).await?;
        if !is_event_stream(&response) {
            return Err(ErrorResponse::read(response).await.into_error());
        }
        let base = response.url().clone();
        let mut events = EventReader::new(response, &channel.max_message);
        let post_url = read_post_url(&base, &mut events).await?;
        self.post_url.get_or_init(|| post_url);
        let task_channel = channel.clone();
        channel.spawn(async move {
            loop {
                match events.next().await {
                    Ok(event) if event.name.is_none() => task_channel.receive(event.data, None).await,
                    Ok(_) => {}
                    Err(cause) => return task_channel.end_with_error(cause),
                }
            }
        });
        Ok(())
    }

    pub fn start_call(self: &Arc<Self>, channel: &Arc<Channel>, request: Request) -> AbortHandle {
        let source = self.clone();
        let task_channel = channel.clone();
        let Request { id, payload, .. } = request;
        channel.spawn(Box::pin(async move {
            if let Err(error) = source.post(&task_channel, payload, Some(id)).await {
                task_channel.fail(id, error);
            }
        }))
    }

    pub async fn post(&self, channel: &Channel, payload: Payload, call: Option<u64>) -> Result<(), LinkError> {
        let url = self.post_url.get().unwrap_or(&self.endpoint.url);
        let http_request = HttpRequest { call, ..HttpRequest::post(url, payload, HeaderMap::new()) };
        // The body is read even on success, which frees the connection for the next message.
        let response = ErrorResponse::read(self.endpoint.fetch(channel, &http_request).await?).await;
        match response.status {
            status if status.is_success() => Ok(()),
            // The session is the stream, so only a new link can renew it.
            StatusCode::NOT_FOUND => {
                http_request.mark_delivered(channel, false);
                let cause = LinkErrorKind::Lost.before_delivery("the server forgot our session (HTTP 404)");
                channel.end_with_error(cause.clone());
                Err(cause)
            }
            _ => Err(response.into_error()),
        }
    }
}

async fn read_post_url(base: &Url, events: &mut EventReader) -> Result<Url, LinkError> {
    let named = loop {
        let event = events.next().await?;
        if let (Some("endpoint"), Frame::Whole(data)) = (event.name.as_deref(), event.data) {
            break base.join(&String::from_utf8_lossy(&data)).ok();
        }
    };
    let foreign =
        || LinkErrorKind::Rejected.before_delivery("the server's endpoint event names no URL of its own origin");
    named.filter(|url| url.origin() == base.origin()).ok_or_else(foreign)
}
