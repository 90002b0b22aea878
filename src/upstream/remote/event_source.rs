//! HTTP+SSE (revision 2024-11-05): one event stream from the server, which names a URL for our POSTs.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use http::{HeaderMap, StatusCode};
use tokio::task::AbortHandle;
use url::Url;

use super::endpoint::{Endpoint, Fetched};
use super::errors::ErrorResponse;
use super::event_reader::{EventReader, is_event_stream};
use super::request::HttpRequest;
use crate::upstream::calls::Purpose;
use crate::upstream::channel::Channel;
use crate::upstream::{LinkError, LinkErrorKind, Request};
use crate::wire::{Frame, Payload};

pub struct EventSource {
    pub endpoint: Arc<Endpoint>,
    post_url: OnceLock<Url>,
    /// A call or a probe has been accepted, so a refusal of one is news.
    has_worked: AtomicBool,
}

impl EventSource {
    pub fn new(endpoint: Arc<Endpoint>) -> Arc<Self> {
        Arc::new(Self { endpoint, post_url: OnceLock::new(), has_worked: AtomicBool::new(false) })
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

    pub fn start_call(self: &Arc<Self>, channel: &Arc<Channel>, request: Request, purpose: Purpose) -> AbortHandle {
        let source = self.clone();
        let task_channel = channel.clone();
        let Request { id, payload, method, .. } = request;
        let shows_it_works = purpose == Purpose::Probe || purpose == Purpose::Work && !method.ends_with("/list");
        channel.spawn(Box::pin(async move {
            match source.post(&task_channel, payload, Some((id, purpose))).await {
                Ok(()) => drop(source.has_worked.fetch_or(shows_it_works, Ordering::Relaxed)),
                Err(error) => task_channel.fail(id, error),
            }
        }))
    }

    pub async fn notify(&self, channel: &Arc<Channel>, payload: Payload) -> Result<(), LinkError> {
        self.post(channel, payload, None).await
    }

    async fn post(
        &self,
        channel: &Arc<Channel>,
        payload: Payload,
        call: Option<(u64, Purpose)>,
    ) -> Result<(), LinkError> {
        let url = self.post_url.get().unwrap_or(&self.endpoint.url);
        let (call, purpose) = call.unzip();
        let http_request = HttpRequest { call, ..HttpRequest::post(url, payload, HeaderMap::new()) };
        let response = match self.endpoint.try_fetch(channel, &http_request).await? {
            // The body is read even on success, which frees the connection for the next message.
            Fetched::Response(response) => ErrorResponse::read(response).await,
            Fetched::Unauthorized(error) => return Err(self.doubt_session(channel, purpose, error)),
        };
        match response.status {
            status if status.is_success() => Ok(()),
            // The session is the stream, so only a new link can renew it.
            StatusCode::NOT_FOUND => {
                http_request.mark_delivered(channel, false);
                let cause = LinkErrorKind::Lost.before_delivery("the server forgot our session (HTTP 404)");
                channel.end_with_error(cause.clone());
                Err(cause)
            }
            StatusCode::BAD_REQUEST => Err(self.doubt_session(channel, purpose, response.into_error())),
            _ => Err(response.into_error()),
        }
    }

    /// A new link would cost the other calls in flight, so a probe decides whether a 400 or a 401 is about the session.
    fn doubt_session(&self, channel: &Arc<Channel>, purpose: Option<Purpose>, refusal: LinkError) -> LinkError {
        match purpose {
            Some(Purpose::Work) => channel.note_refused_call(),
            Some(Purpose::Probe) if self.has_worked.load(Ordering::Relaxed) => channel.drop_if_idle(refusal.clone()),
            _ => {}
        }
        refusal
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
