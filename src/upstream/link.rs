//! The handle through which the rest of the program uses a link.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{fmt, io};

use serde::{Deserialize, Serialize};
use url::Url;

use super::calls::Purpose;
use super::channel::{Carrier, Channel};
use super::probe::{self, PingSupport};
use super::remote::{Endpoint, EventSource, SavedSession, Streamable, WebSocket};
use super::stdio::{SavedStdio, Stdio};
use super::{Credentials, Fault, LinkError, Options, Replies, Request, Sink, Target, handshake};
use crate::config::{ProbeMethod, Transport};
use crate::model::Moment;
use crate::sys::descriptors::Descriptors;
use crate::wire::{Era, Handshake, LineFramer, Payload, saved_bytes};

/// How long a server that refused Streamable HTTP is given to name an HTTP+SSE endpoint.
const ENDPOINT_PATIENCE: Duration = Duration::from_secs(5);

/// Dropping the last clone closes the link.
#[derive(Clone)]
pub struct Link(Arc<Owner>);

struct Owner(Arc<Channel>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.close();
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedLink {
    stdio: SavedStdio,
    #[serde(with = "saved_bytes")]
    unwritten: Vec<u8>,
    /// Requests, such as subscriptions, that nobody will wait for after the upgrade.
    abandoned: Vec<u64>,
    next_id: u64,
    handshake: Arc<Handshake>,
    ping: PingSupport,
}

impl Link {
    /// Connects and shakes hands. It waits for as long as the server takes, so the caller bounds it.
    pub async fn open(target: Target, options: Options, sink: Sink) -> Result<Self, LinkError> {
        let link = match target {
            Target::Stdio { stdin, stdout } => {
                let stdio = Stdio::new(stdin, stdout, LineFramer::new(options.max_message))
                    .map_err(|error| Fault::Unreachable.before_delivery(format!("cannot use its pipes: {error}")))?;
                Self::over_stdio(stdio, options, sink).negotiated().await?
            }
            Target::Remote { url, credentials } => Box::pin(Self::open_remote(url, credentials, options, sink)).await?,
        };
        link.channel().finish_opening()?;
        Ok(link)
    }

    async fn open_remote(url: Url, credentials: Credentials, options: Options, sink: Sink) -> Result<Self, LinkError> {
        let is_websocket = matches!(url.scheme(), "ws" | "wss");
        let endpoint = Endpoint::new(url, credentials).await?;
        let over = |carrier| Self::over(carrier, options.clone(), sink.clone());
        if is_websocket {
            let socket = Arc::new(WebSocket::default());
            let link = over(Carrier::WebSocket(socket.clone()));
            socket.connect(link.channel(), &endpoint).await?;
            return link.negotiated().await;
        }
        let event_source = async || {
            let source = EventSource::new(endpoint.clone());
            let link = over(Carrier::EventSource(source.clone()));
            source.connect(link.channel()).await.map(|()| link)
        };
        if options.transport == Transport::Sse {
            return event_source().await?.negotiated().await;
        }
        let http = Streamable::new(endpoint.clone());
        let link = over(Carrier::Streamable(http.clone()));
        let opened = match options.session.clone() {
            Some(saved) => {
                http.session.restore(link.channel(), saved);
                Ok(link)
            }
            None => link.negotiated().await,
        };
        match opened {
            Ok(link) => {
                http.listen(link.channel());
                Ok(link)
            }
            Err(refusal) if refusal.fault == Fault::Rejected && options.transport == Transport::Auto => {
                match tokio::time::timeout(ENDPOINT_PATIENCE, event_source()).await {
                    Ok(Ok(link)) => link.negotiated().await,
                    Ok(Err(error)) if matches!(error.fault, Fault::NeedsAuth | Fault::RateLimited(_)) => Err(error),
                    _ => Err(refusal),
                }
            }
            Err(error) => Err(error),
        }
    }

    fn over(carrier: Carrier, options: Options, sink: Sink) -> Self {
        Self(Arc::new(Owner(Channel::new(carrier, options, sink))))
    }

    fn over_stdio(stdio: Arc<Stdio>, options: Options, sink: Sink) -> Self {
        let link = Self::over(Carrier::Stdio(stdio.clone()), options, sink);
        stdio.start(link.channel());
        link
    }

    async fn negotiated(self) -> Result<Self, LinkError> {
        handshake::negotiate(self.channel()).await.map(|()| self)
    }

    fn channel(&self) -> &Arc<Channel> {
        &self.0.0
    }

    /// Unique among the links of this process.
    pub fn id(&self) -> u64 {
        self.channel().id
    }

    pub fn handshake(&self) -> Arc<Handshake> {
        self.channel().handshake()
    }

    pub fn era(&self) -> Era {
        self.channel().era()
    }

    pub fn transport(&self) -> &'static str {
        match self.channel().carrier {
            Carrier::Stdio(_) => "stdio",
            Carrier::Streamable(_) => "http",
            Carrier::EventSource(_) => "sse",
            Carrier::WebSocket(_) => "websocket",
        }
    }

    /// Whether requests travel with `Request::headers`.
    pub fn carries_headers(&self) -> bool {
        matches!(self.channel().carrier, Carrier::Streamable(_))
    }

    /// Probes and calls share one counter, since a legacy session never reuses an id.
    pub fn next_id(&self) -> u64 {
        self.channel().next_id()
    }

    /// When a reply last came, even to a call that had been given up.
    pub fn last_reply(&self) -> Option<Moment> {
        self.channel().state.lock().last_reply
    }

    /// Whether the server is known to have finished a call that was given up.
    pub fn answered_late(&self, id: u64) -> bool {
        self.channel().state.lock().late_replies.contains(&id)
    }

    pub fn call(&self, request: Request) -> Replies {
        let purpose = if request.method == "subscriptions/listen" { Purpose::Listen } else { Purpose::Work };
        self.channel().call(request, purpose)
    }

    /// Sends a notification, or an answer to the server's own request.
    pub fn send(&self, payload: Payload) {
        self.channel().send(payload);
    }

    /// Silence for `timeout` is `Fault::Lost`.
    pub async fn probe(&self, method: ProbeMethod, timeout: Duration) -> Result<(), LinkError> {
        match &self.channel().carrier {
            Carrier::Stdio(_) => {}
            Carrier::Streamable(http) => http.endpoint.shed_spare_connections(),
            Carrier::EventSource(source) => source.endpoint.shed_spare_connections(),
            Carrier::WebSocket(socket) => socket.ping(),
        }
        Box::pin(probe::probe(self.channel(), method, timeout)).await
    }

    /// After a missed probe. A link that has only one connection ends instead, with `LinkEvent::Closed`, unless
    /// calls are in flight on it.
    pub fn replace_idle_connections(&self) {
        let channel = self.channel();
        match &channel.carrier {
            Carrier::Streamable(http) => http.replace_idle_connections(channel),
            Carrier::EventSource(source) => {
                source.endpoint.replace_connections();
                channel.drop_if_idle();
            }
            Carrier::WebSocket(socket) if socket.awaits_pong() => channel.drop_if_idle(),
            Carrier::WebSocket(_) | Carrier::Stdio(_) => {}
        }
    }

    pub fn set_max_message(&self, bytes: usize) {
        self.channel().max_message.set(bytes);
    }

    /// Forgets a 429, which holds back probes and lists as well as calls.
    pub fn end_rest(&self) {
        match &self.channel().carrier {
            Carrier::Streamable(http) => http.endpoint.end_rest(),
            Carrier::EventSource(source) => source.endpoint.end_rest(),
            Carrier::Stdio(_) | Carrier::WebSocket(_) => {}
        }
    }

    /// Closes stdin or the connections, fails the calls in flight, and starts to end the session.
    pub fn close(&self) {
        self.channel().close();
    }

    /// After `close`, waits briefly for the server to be told.
    pub async fn closed(&self) {
        if let Carrier::Streamable(http) = &self.channel().carrier {
            http.left().await;
        }
    }

    /// For `Options::session`, if this is a legacy HTTP link that has one.
    pub fn save_session(&self) -> Option<SavedSession> {
        let Carrier::Streamable(http) = &self.channel().carrier else { return None };
        http.session.save(self.channel())
    }

    /// Only a live stdio link can be handed over. The others are opened again.
    pub fn save(&self, descriptors: &mut Descriptors) -> io::Result<Option<SavedLink>> {
        let Carrier::Stdio(stdio) = &self.channel().carrier else { return Ok(None) };
        let Some(stdio) = stdio.save(descriptors)? else { return Ok(None) };
        let mut state = self.channel().state.lock();
        let cancellable = state.calls.all_open().filter(|(_, call)| call.purpose.is_cancellable());
        let abandoned = cancellable.map(|(id, _)| id).collect();
        Ok(Some(SavedLink {
            stdio,
            unwritten: state.outbox.slices().flat_map(|slice| slice.to_vec()).collect(),
            abandoned,
            next_id: self.channel().next_id.load(Ordering::Relaxed),
            handshake: state.handshake.clone(),
            ping: state.ping,
        }))
    }

    pub fn restore(saved: SavedLink, descriptors: &mut Descriptors, options: Options, sink: Sink) -> io::Result<Self> {
        let stdio = Stdio::restore(saved.stdio, descriptors)?;
        let link = Self::over(Carrier::Stdio(stdio.clone()), options, sink);
        let channel = link.channel();
        channel.next_id.store(saved.next_id, Ordering::Relaxed);
        {
            let mut state = channel.state.lock();
            (state.handshake, state.ping) = (saved.handshake, saved.ping);
            state.outbox.push(None, saved.unwritten.into());
        }
        saved.abandoned.into_iter().for_each(|id| channel.send_cancellation(id));
        channel.finish_opening().map_err(io::Error::other)?;
        stdio.start(channel);
        Ok(link)
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} link {}", self.transport(), self.id())
    }
}
