//! The handle through which the rest of the program uses a link.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{fmt, io};

use tokio_util::sync::CancellationToken;
use url::Url;

use super::calls::Purpose;
use super::channel::{Channel, LinkTransport};
use super::handshake::HandshakeError;
use super::probe;
use super::remote::{Endpoint, EventSource, Streamable, WebSocket};
use super::saved::{SavedLink, SavedSession};
use super::stdio::Stdio;
use super::{Credentials, LinkError, LinkErrorKind, Options, Replies, Request, Sink, Target, handshake};
use crate::config::{ProbeMethod, Transport};
use crate::model::Moment;
use crate::sys::clock;
use crate::sys::descriptors::Descriptors;
use crate::wire::{Era, Handshake, LineFramer, Payload};

/// A server that refused Streamable HTTP gets this long to name an HTTP+SSE endpoint.
const ENDPOINT_TIMEOUT: Duration = Duration::from_secs(5);

/// Dropping the last clone closes the link.
#[derive(Clone)]
pub struct Link(Arc<CloseOnDrop>);

struct CloseOnDrop(Arc<Channel>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Link {
    /// Connects and shakes hands. It waits for as long as the server takes, so the caller bounds it.
    pub async fn open(target: Target, options: Options, sink: Sink) -> Result<Self, LinkError> {
        let link = match target {
            Target::Stdio { stdin, stdout } => {
                let stdio = Stdio::new(stdin, stdout, LineFramer::new(options.max_message)).map_err(|error| {
                    LinkErrorKind::Unreachable.before_delivery(format!("cannot use its pipes: {error}"))
                })?;
                Self::over_stdio(stdio, options, sink).negotiated().await?
            }
            Target::Remote { url, credentials } => Box::pin(Self::open_remote(url, credentials, options, sink)).await?,
        };
        link.channel().finish_opening()?;
        log::debug!("{link:?} is open, with revision {}", link.handshake().version);
        Ok(link)
    }

    async fn open_remote(url: Url, credentials: Credentials, options: Options, sink: Sink) -> Result<Self, LinkError> {
        let is_websocket = matches!(url.scheme(), "ws" | "wss");
        let endpoint = Endpoint::new(url, credentials).await?;
        let over = |transport| Self::over(transport, options.clone(), sink.clone());
        if is_websocket {
            let socket = Arc::new(WebSocket::default());
            let link = over(LinkTransport::WebSocket(socket.clone()));
            socket.connect(link.channel(), &endpoint).await?;
            return link.negotiated().await;
        }
        let event_source = async || {
            let source = EventSource::new(endpoint.clone());
            let link = over(LinkTransport::EventSource(source.clone()));
            source.connect(link.channel()).await.map(|()| link)
        };
        if options.transport == Transport::Sse {
            return event_source().await?.negotiated().await;
        }
        let http = Streamable::new(endpoint.clone());
        let link = over(LinkTransport::Streamable(http.clone()));
        let opened = match options.session.clone() {
            Some(saved) => {
                log::debug!("{link:?} goes on with its session from before the upgrade, without a handshake");
                http.restore_session(link.channel(), saved);
                Ok(link)
            }
            None => handshake::negotiate(link.channel()).await.map(|()| link),
        };
        match opened {
            Ok(link) => {
                http.listen(link.channel());
                Ok(link)
            }
            Err(HandshakeError { error: rejection, answer })
                if rejection.fault == LinkErrorKind::Rejected && options.transport == Transport::Auto =>
            {
                log::debug!("a server rejected Streamable HTTP, so HTTP+SSE is tried on a new link");
                match tokio::time::timeout(ENDPOINT_TIMEOUT, event_source()).await {
                    Ok(Ok(link)) => link.negotiated().await,
                    Ok(Err(error)) => match error.fault {
                        LinkErrorKind::RateLimited(_) | LinkErrorKind::IssuerDown => Err(error),
                        // A server that has answered `initialize` took our credential for that.
                        LinkErrorKind::NeedsAuth if answer.is_none() => Err(error),
                        _ => Err(rejection),
                    },
                    _ => Err(rejection),
                }
            }
            Err(failure) => Err(failure.error),
        }
    }

    /// Ends a session from before an upgrade that no link has gone on with.
    pub async fn end_saved_session(url: Url, credentials: Credentials, saved: SavedSession) {
        if let Ok(endpoint) = Endpoint::new(url, credentials).await {
            Streamable::new(endpoint).end_saved_session(saved).await;
        }
    }

    fn over(transport: LinkTransport, options: Options, sink: Sink) -> Self {
        Self(Arc::new(CloseOnDrop(Channel::new(transport, options, sink))))
    }

    fn over_stdio(stdio: Arc<Stdio>, options: Options, sink: Sink) -> Self {
        let link = Self::over(LinkTransport::Stdio(stdio.clone()), options, sink);
        stdio.start(link.channel());
        link
    }

    async fn negotiated(self) -> Result<Self, LinkError> {
        handshake::negotiate(self.channel()).await?;
        Ok(self)
    }

    fn channel(&self) -> &Arc<Channel> {
        &self.0.0
    }

    /// The id is unique among the links of this process.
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
        match self.channel().transport {
            LinkTransport::Stdio(_) => "stdio",
            LinkTransport::Streamable(_) => "http",
            LinkTransport::EventSource(_) => "sse",
            LinkTransport::WebSocket(_) => "websocket",
        }
    }

    /// Tells whether `Request::headers` reach the server.
    pub fn carries_headers(&self) -> bool {
        matches!(self.channel().transport, LinkTransport::Streamable(_))
    }

    /// Probes and calls share one counter, since a legacy session never reuses an id.
    pub fn next_id(&self) -> u64 {
        self.channel().next_id()
    }

    /// Gives the time of the last reply, even if that was to a call that had been given up.
    pub fn last_reply(&self) -> Option<Moment> {
        self.channel().state.lock().last_reply
    }

    /// Tells whether the server is known to have finished a call that was given up.
    pub fn answered_late(&self, id: u64) -> bool {
        self.channel().state.lock().late_replies.contains(&id)
    }

    pub fn call(&self, request: Request) -> Replies {
        let purpose = if request.method == "subscriptions/listen" { Purpose::Listen } else { Purpose::Work };
        self.channel().call(request, purpose)
    }

    /// Sends a call that no agent has made, such as a canary's.
    pub fn own_call(&self, request: Request) -> Replies {
        let id = request.id;
        let replies = self.call(request);
        if let Some(call) = self.channel().state.lock().calls.open(id) {
            call.is_our_own = true;
        }
        replies
    }

    /// Tells whether the server may be working on a call that no agent made, even one given up less than `linger` ago.
    pub fn may_work_for_us(&self, linger: Duration) -> bool {
        let mut state = self.channel().state.lock();
        let is_open = state.calls.all_open().any(|(_, call)| call.is_our_own && call.delivered);
        is_open
            || state
                .abandoned_own_call
                .is_some_and(|(id, at)| clock::now() - at < linger && !state.late_replies.contains(&id))
    }

    /// Sends a request that the server may not know.
    pub fn guess(&self, request: Request) -> Replies {
        self.channel().call(request, Purpose::Guess)
    }

    /// Sends a notification, or an answer to the server's own request.
    pub fn send(&self, payload: Payload) {
        self.channel().send(payload);
    }

    /// Asks the server for a sign of life. No answer within `timeout` is `LinkErrorKind::Lost`.
    pub async fn probe(&self, method: ProbeMethod, timeout: Duration) -> Result<(), LinkError> {
        match &self.channel().transport {
            LinkTransport::Stdio(_) => {}
            LinkTransport::Streamable(http) => http.endpoint.drop_spare_connections(),
            LinkTransport::EventSource(source) => source.endpoint.drop_spare_connections(),
            LinkTransport::WebSocket(socket) => socket.ping(),
        }
        Box::pin(probe::probe(self.channel(), method, timeout)).await
    }

    /// Replaces the connections that a missed probe has put in doubt. A link that has only one connection ends instead,
    /// with `LinkEvent::Closed`, unless calls are in flight on it.
    pub fn replace_idle_connections(&self) {
        let channel = self.channel();
        let silence = LinkErrorKind::Lost.before_delivery("the connection went silent");
        match &channel.transport {
            LinkTransport::Streamable(http) => http.replace_idle_connections(channel),
            LinkTransport::EventSource(source) => {
                source.endpoint.replace_connections();
                channel.drop_if_idle(silence);
            }
            LinkTransport::WebSocket(socket) if socket.awaits_pong() => channel.drop_if_idle(silence),
            LinkTransport::WebSocket(_) | LinkTransport::Stdio(_) => {}
        }
    }

    /// Keeps the server from learning that any call was given up, until `until` is cancelled.
    pub fn delay_cancellations(&self, until: CancellationToken) {
        self.channel().state.lock().cancellation_delay = Some(until);
    }

    pub fn set_max_message(&self, bytes: usize) {
        self.channel().max_message.set(bytes);
    }

    /// Forgets a 429, which holds back probes and lists as well as calls.
    pub fn end_rest(&self) {
        self.http_endpoint().into_iter().for_each(Endpoint::clear_rate_limit);
    }

    /// Gives what is left of the rest that the server asked for, in answer to any request.
    pub fn rest_left(&self) -> Option<Duration> {
        self.http_endpoint()?.rate_limit_left()
    }

    fn http_endpoint(&self) -> Option<&Endpoint> {
        match &self.channel().transport {
            LinkTransport::Streamable(http) => Some(&http.endpoint),
            LinkTransport::EventSource(source) => Some(&source.endpoint),
            LinkTransport::Stdio(_) | LinkTransport::WebSocket(_) => None,
        }
    }

    /// Has an HTTP link shake hands again, since its trouble may lie in its session. Calls in flight go on.
    pub fn shake_hands_again(&self) {
        let channel = self.channel().clone();
        if channel.is_http() {
            self.channel().spawn(Box::pin(async move { drop(channel.shake_hands_again().await) }));
        }
    }

    /// Closes stdin or the connections, fails the calls in flight, and starts to end the session.
    pub fn close(&self) {
        self.channel().close();
    }

    /// After `close`, waits briefly for the server to be told.
    pub async fn closed(&self) {
        if let LinkTransport::Streamable(http) = &self.channel().transport {
            http.session_ended().await;
        }
    }

    /// Saves the session of a legacy HTTP link, to be passed in `Options::session` after an upgrade.
    pub fn save_session(&self) -> Option<SavedSession> {
        let LinkTransport::Streamable(http) = &self.channel().transport else { return None };
        http.save_session(self.channel())
    }

    /// Only a live stdio link can be handed over. The others are opened again.
    pub fn save(&self, descriptors: &mut Descriptors) -> io::Result<Option<SavedLink>> {
        let LinkTransport::Stdio(stdio) = &self.channel().transport else { return Ok(None) };
        let Some(stdio) = stdio.save(descriptors)? else { return Ok(None) };
        let mut state = self.channel().state.lock();
        let cancellable = state.calls.all_open().filter(|(_, call)| call.purpose.is_cancellable());
        let abandoned = cancellable.map(|(id, _)| id).collect();
        Ok(Some(SavedLink {
            stdio,
            unwritten: state.outbox.slices().flat_map(|slice| slice.to_vec()).collect::<Vec<_>>().into(),
            abandoned,
            next_id: self.channel().next_id.load(Ordering::Relaxed),
            handshake: state.handshake.as_ref().into(),
            ping: state.ping.into(),
        }))
    }

    pub fn restore(saved: SavedLink, descriptors: &mut Descriptors, options: Options, sink: Sink) -> io::Result<Self> {
        let stdio = Stdio::restore(saved.stdio, descriptors)?;
        let link = Self::over(LinkTransport::Stdio(stdio.clone()), options, sink);
        let channel = link.channel();
        channel.next_id.store(saved.next_id, Ordering::Relaxed);
        {
            let mut state = channel.state.lock();
            state.handshake = Arc::new(saved.handshake.into());
            state.ping = saved.ping.into();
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
