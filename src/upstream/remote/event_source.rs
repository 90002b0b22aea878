//! HTTP+SSE (revision 2024-11-05): one event stream from the server, which names a URL for our POSTs.

use std::sync::{Arc, OnceLock};

use http::{HeaderMap, StatusCode};
use tokio::task::AbortHandle;
use url::Url;

use super::endpoint::{Endpoint, Query};
use super::events::{Events, is_event_stream};
use super::refusal::Refusal;
use crate::upstream::channel::Channel;
use crate::upstream::{Fault, LinkError, Request};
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
        let response = self.endpoint.fetch(channel, &Query::event_stream(&self.endpoint.url)).await?;
        if !is_event_stream(&response) {
            return Err(Refusal::read(response).await.into_error());
        }
        let base = response.url().clone();
        let mut events = Events::new(response, &channel.max_message);
        let post_url = read_post_url(&base, &mut events).await?;
        self.post_url.get_or_init(|| post_url);
        let owner = channel.clone();
        channel.spawn(async move {
            loop {
                match events.next().await {
                    Ok(event) if event.name.is_none() => owner.receive(event.data, None).await,
                    Ok(_) => {}
                    Err(cause) => return owner.broke(cause),
                }
            }
        });
        Ok(())
    }

    pub fn start_call(self: &Arc<Self>, channel: &Arc<Channel>, request: Request) -> AbortHandle {
        let (source, owner, id, payload) = (self.clone(), channel.clone(), request.id, request.payload);
        channel.spawn(Box::pin(async move {
            if let Err(error) = source.post(&owner, payload, Some(id)).await {
                owner.fail(id, error);
            }
        }))
    }

    pub async fn post(&self, channel: &Channel, payload: Payload, call: Option<u64>) -> Result<(), LinkError> {
        let url = self.post_url.get().unwrap_or(&self.endpoint.url);
        let query = Query { call, ..Query::post(url, payload, HeaderMap::new()) };
        // Reading the body of an acceptance too frees the connection for the next message.
        let response = Refusal::read(self.endpoint.fetch(channel, &query).await?).await;
        match response.status {
            status if status.is_success() => Ok(()),
            // The session is the stream, so only a new link can renew it.
            StatusCode::NOT_FOUND => {
                query.mark_delivered(channel, false);
                let cause = Fault::Lost.before_delivery("the server forgot our session (HTTP 404)");
                channel.broke(cause.clone());
                Err(cause)
            }
            _ => Err(response.into_error()),
        }
    }
}

async fn read_post_url(base: &Url, events: &mut Events) -> Result<Url, LinkError> {
    let named = loop {
        let event = events.next().await?;
        if let (Some("endpoint"), Frame::Whole(data)) = (event.name.as_deref(), event.data) {
            break base.join(&String::from_utf8_lossy(&data)).ok();
        }
    };
    let foreign = || Fault::Rejected.before_delivery("the server's endpoint event names no URL of its own origin");
    named.filter(|url| url.origin() == base.origin()).ok_or_else(foreign)
}
