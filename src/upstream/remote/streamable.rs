//! Streamable HTTP: a POST for each message, answered by one JSON body or by a stream of events.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use parking_lot::Mutex;
use reqwest::Response;
use tokio::task::AbortHandle;

use super::endpoint::{Endpoint, Query, outlasting_rests};
use super::events::{Bookmark, Events, is_event_stream};
use super::refusal::{self, Refusal};
use super::session::{Session, SessionId};
use crate::upstream::calls::Purpose;
use crate::upstream::channel::Channel;
use crate::upstream::{Fault, LinkError, Request};
use crate::wire::era::headers::{METHOD, VERSION};
use crate::wire::{Collector, Era, Frame, Handshake, Payload};

const LAST_EVENT_ID: HeaderName = HeaderName::from_static("last-event-id");

/// The pause before resuming a call's stream, unless the server asks for more. It doubles while nothing comes.
const RESUME_PAUSE: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(2));
/// The same for the stream of what belongs to no call.
const LISTEN_PAUSE: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(30));
/// How long the end of a stream is awaited after its reply, for the sake of reusing its connection.
const STREAM_END_PATIENCE: Duration = Duration::from_secs(1);

pub struct Streamable {
    pub endpoint: Arc<Endpoint>,
    pub session: Session,
    listener: Mutex<Option<AbortHandle>>,
}

impl Streamable {
    pub fn new(endpoint: Arc<Endpoint>) -> Arc<Self> {
        Arc::new(Self { endpoint, session: Session::default(), listener: Mutex::default() })
    }

    pub fn start_call(self: &Arc<Self>, channel: &Arc<Channel>, request: Request, purpose: Purpose) -> AbortHandle {
        let (http, owner, id) = (self.clone(), channel.clone(), request.id);
        let method = HeaderValue::from_str(request.method).ok();
        let query = Query { call: Some(id), ..Query::post(&self.endpoint.url, request.payload, request.headers) };
        channel.spawn(Box::pin(async move {
            let outcome = match purpose {
                Purpose::Handshake if method.as_ref().is_some_and(|method| method == "initialize") => {
                    http.initialize(&owner, query, id).await
                }
                _ => http.exchange(&owner, query, id, method).await,
            };
            if let Err(error) = outcome {
                owner.fail(id, error);
            }
        }))
    }

    async fn initialize(&self, channel: &Arc<Channel>, query: Query, id: u64) -> Result<(), LinkError> {
        let response = self.endpoint.fetch(channel, &query).await?;
        if !response.status().is_success() {
            return conclude_refused(channel, id, Refusal::read(response).await);
        }
        let session = SessionId::of(&response);
        self.session.begin(session.clone());
        self.read_reply(channel, id, response, session).await
    }

    async fn exchange(
        self: &Arc<Self>,
        channel: &Arc<Channel>,
        mut query: Query,
        id: u64,
        method: Option<HeaderValue>,
    ) -> Result<(), LinkError> {
        query.headers.extend(method.filter(|_| channel.era() == Era::Modern).map(|method| (METHOD, method)));
        let mut may_renew = true;
        loop {
            let epoch = self.session.settled().await;
            self.address(&mut query, &channel.handshake());
            let response = self.endpoint.fetch(channel, &query).await?;
            if response.status().is_success() {
                let session = query.session.take();
                drop(query);
                return self.read_reply(channel, id, response, session).await;
            }
            let refusal = Refusal::read(response).await;
            if query.session.is_none() || !refusal.disowns_session(id) {
                return conclude_refused(channel, id, refusal);
            }
            query.mark_delivered(channel, false);
            if !std::mem::take(&mut may_renew) {
                return Err(refusal.into_error());
            }
            self.renew_session(channel, epoch).await;
        }
    }

    pub async fn notify(&self, channel: &Channel, payload: Payload) -> Result<(), LinkError> {
        let mut query = Query::post(&self.endpoint.url, payload, HeaderMap::new());
        self.address(&mut query, &channel.handshake());
        let response = self.endpoint.fetch(channel, &query).await?;
        if response.status().is_success() { Ok(()) } else { Err(Refusal::read(response).await.into_error()) }
    }

    pub(super) fn address(&self, query: &mut Query, handshake: &Handshake) {
        query.session = self.session.id();
        if let Ok(version) = HeaderValue::from_str(&handshake.version) {
            query.headers.insert(VERSION, version);
        }
    }

    /// Reads a call's response up to its reply, resuming a stream where the era allows. The call is never sent again.
    async fn read_reply(
        &self,
        channel: &Arc<Channel>,
        id: u64,
        mut response: Response,
        session: Option<SessionId>,
    ) -> Result<(), LinkError> {
        if !is_event_stream(&response) {
            return read_whole_reply(channel, id, response).await;
        }
        let (mut bookmark, mut pause) = (Bookmark::default(), RESUME_PAUSE.0);
        loop {
            let mut events = Events::new(response, &channel.max_message);
            let Err(cause) = read_until_reply(channel, id, &mut events).await else { return Ok(()) };
            pause = if events.update(&mut bookmark) { RESUME_PAUSE.0 } else { RESUME_PAUSE.1.min(pause * 2) };
            drop(events);
            if bookmark.id.is_none() || cause.fault != Fault::Lost || channel.era() == Era::Modern {
                return Err(cause);
            }
            tokio::time::sleep(pause.max(bookmark.retry.unwrap_or_default())).await;
            let query = Query { session: session.clone(), ..self.stream_query(channel, &bookmark) };
            response = outlasting_rests(|| self.open_stream(channel, &query)).await.map_err(|refusal| {
                Fault::Lost.after_delivery(format!("{cause}, and it could not be resumed: {refusal}"))
            })?;
        }
    }

    fn stream_query(&self, channel: &Channel, bookmark: &Bookmark) -> Query {
        let mut query = Query::event_stream(&self.endpoint.url);
        self.address(&mut query, &channel.handshake());
        query.headers.extend(bookmark.id.clone().map(|id| (LAST_EVENT_ID, id)));
        query
    }

    async fn open_stream(&self, channel: &Channel, query: &Query) -> Result<Response, LinkError> {
        let response = self.endpoint.fetch(channel, query).await?;
        if is_event_stream(&response) {
            return Ok(response);
        }
        // The server has not yet noticed that our last stream is gone.
        let is_conflict = response.status() == http::StatusCode::CONFLICT;
        let error = Refusal::read(response).await.into_error();
        Err(if is_conflict { LinkError { fault: Fault::Busy, ..error } } else { error })
    }

    /// Opens, or opens afresh, the stream on which a legacy server speaks unasked.
    pub fn listen(self: &Arc<Self>, channel: &Arc<Channel>) {
        if channel.era() == Era::Legacy {
            let listener = channel.spawn(Box::pin(self.clone().keep_listening(channel.clone())));
            if let Some(task) = self.listener.lock().replace(listener) {
                task.abort();
            }
        }
    }

    async fn keep_listening(self: Arc<Self>, channel: Arc<Channel>) {
        let (mut bookmark, mut pause, mut is_offered) = (Bookmark::default(), LISTEN_PAUSE.0, false);
        loop {
            let began = tokio::time::Instant::now();
            let mut moved_on = false;
            match self.open_stream(&channel, &self.stream_query(&channel, &bookmark)).await {
                Ok(response) => {
                    is_offered = true;
                    let mut events = Events::new(response, &channel.max_message);
                    while let Ok(event) = events.next().await {
                        if event.name.is_none() {
                            moved_on = true;
                            channel.receive(event.data, None).await;
                        }
                    }
                    moved_on |= events.update(&mut bookmark) || began.elapsed() > pause;
                }
                Err(error) if error.fault == Fault::Rejected && !is_offered => return,
                // The bookmark may be to blame.
                Err(error) if error.fault == Fault::Rejected => bookmark.id = None,
                Err(_) => {}
            }
            pause = if moved_on { LISTEN_PAUSE.0 } else { LISTEN_PAUSE.1.min(pause * 2) };
            tokio::time::sleep(pause.max(bookmark.retry.unwrap_or_default())).await;
        }
    }

    /// Streams that only wait for news are as likely to be dead as the pool is, and nothing else would show it.
    pub fn replace_idle_connections(self: &Arc<Self>, channel: &Arc<Channel>) {
        self.endpoint.replace_connections();
        self.listen(channel);
        let cause = Fault::Lost.after_delivery("the connection went silent");
        channel.state.lock().calls.fail_all(&cause, |purpose| purpose == Purpose::Listen);
    }
}

fn conclude_refused(channel: &Channel, id: u64, refusal: Refusal) -> Result<(), LinkError> {
    if let Some(answer) = refusal.answer() {
        channel.settle(answer, Some(id));
    }
    Err(refusal.into_error())
}

async fn read_whole_reply(channel: &Arc<Channel>, id: u64, mut response: Response) -> Result<(), LinkError> {
    let mut body = Collector::new(channel.max_message.get());
    let origin = response.url().origin();
    while let Some(chunk) = response.chunk().await.map_err(|error| refusal::transport(&origin, &error))? {
        body.push(&chunk);
        if body.is_oversized() {
            return Err(channel.too_large());
        }
    }
    let status = response.status();
    if body.is_empty() {
        return Err(Fault::Lost.after_delivery(format!("the server sent HTTP {status} and no reply")));
    }
    channel.receive(body.take(), Some(id)).await;
    if !channel.is_waiting(id) {
        return Ok(());
    }
    Err(Fault::Unparsable.after_delivery(format!("the server's response (HTTP {status}) is not a JSON-RPC reply")))
}

async fn read_until_reply(channel: &Arc<Channel>, id: u64, events: &mut Events) -> Result<(), LinkError> {
    while channel.is_waiting(id) {
        let event = events.next().await?;
        match (event.name.as_deref(), event.data) {
            (None, Frame::Oversized(remains)) if !remains.has_method => return Err(channel.too_large()),
            (None, data) => channel.receive(data, Some(id)).await,
            (Some("endpoint"), _) => return Err(Fault::Rejected.before_delivery("the server speaks HTTP+SSE")),
            (Some(_), _) => {}
        }
    }
    let rest = async {
        while let Ok(event) = events.next().await {
            if event.name.is_none() {
                channel.receive(event.data, None).await;
            }
        }
    };
    let _ = tokio::time::timeout(STREAM_END_PATIENCE, rest).await;
    Ok(())
}
