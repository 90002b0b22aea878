//! Streamable HTTP: a POST for each message, answered by one JSON body or by a stream of events.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use parking_lot::Mutex;
use reqwest::Response;
use tokio::task::AbortHandle;

use super::endpoint::{Endpoint, Fetched, retry_after_rate_limits};
use super::errors::ErrorResponse;
use super::event_reader::{EventReader, ResumePoint, is_event_stream};
use super::request::HttpRequest;
use super::session::{Session, SessionId};
use super::slices::Slices;
use crate::upstream::calls::Purpose;
use crate::upstream::channel::Channel;
use crate::upstream::{LinkError, LinkErrorKind, Request};
use crate::wire::era::headers::{METHOD, VERSION};
use crate::wire::{Era, Frame, FrameCollector, Handshake, Payload};

const LAST_EVENT_ID: HeaderName = HeaderName::from_static("last-event-id");

/// We pause before resuming a call's stream, for longer if the server asks. The pause doubles while nothing comes.
const MIN_RESUME_PAUSE: Duration = Duration::from_millis(50);
const MAX_RESUME_PAUSE: Duration = Duration::from_secs(2);
/// We pause in the same way before reopening the stream of notifications.
const MIN_LISTEN_PAUSE: Duration = Duration::from_millis(500);
const MAX_LISTEN_PAUSE: Duration = Duration::from_secs(30);
/// We wait this long for a stream to end after its reply, so that its connection can be reused.
const STREAM_END_TIMEOUT: Duration = Duration::from_secs(1);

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
        let http = self.clone();
        let task_channel = channel.clone();
        let id = request.id;
        let method = HeaderValue::from_str(request.method).ok();
        let http_request =
            HttpRequest { call: Some(id), ..HttpRequest::post(&self.endpoint.url, request.payload, request.headers) };
        channel.spawn(Box::pin(async move {
            let result = match purpose {
                Purpose::Handshake if method.as_ref().is_some_and(|method| method == "initialize") => {
                    http.initialize(&task_channel, http_request, id).await
                }
                _ => http.exchange(&task_channel, http_request, id, method, purpose).await,
            };
            if let Err(error) = result {
                task_channel.fail(id, error);
            }
        }))
    }

    async fn initialize(&self, channel: &Arc<Channel>, http_request: HttpRequest, id: u64) -> Result<(), LinkError> {
        let response = self.endpoint.fetch(channel, &http_request).await?;
        if !response.status().is_success() {
            return conclude_refused(channel, id, ErrorResponse::read(response).await);
        }
        let session = SessionId::of(&response);
        self.session.begin(session.clone());
        self.read_reply(channel, id, response, session).await
    }

    async fn exchange(
        self: &Arc<Self>,
        channel: &Arc<Channel>,
        mut http_request: HttpRequest,
        id: u64,
        method: Option<HeaderValue>,
        purpose: Purpose,
    ) -> Result<(), LinkError> {
        let is_listing = method.as_ref().is_some_and(|method| method.as_bytes().ends_with(b"/list"));
        let is_legacy = channel.era() == Era::Legacy;
        if !is_legacy && let Some(method) = method {
            http_request.headers.insert(METHOD, method);
        }
        let mut is_repeat = false;
        loop {
            let epoch = self.session.wait_for_renewal().await;
            self.add_session_headers(&mut http_request, &channel.handshake());
            let refusal = match self.endpoint.try_fetch(channel, &http_request).await? {
                Fetched::Response(response) if response.status().is_success() => {
                    self.session.note_accepted(purpose, is_listing);
                    let session = http_request.session.take();
                    drop(http_request);
                    return self.read_reply(channel, id, response, session).await;
                }
                Fetched::Response(response) => {
                    let rejection = ErrorResponse::read(response).await;
                    // Without a session, such a status is no proof that a call was not run.
                    let may_repeat = http_request.session.is_some() || is_legacy && purpose == Purpose::Probe;
                    if !may_repeat || !rejection.means_session_is_lost(id) {
                        doubt_link(channel, purpose, &rejection);
                        return conclude_refused(channel, id, rejection);
                    }
                    rejection.into_error()
                }
                Fetched::Unauthorized(error) if is_legacy => error,
                Fetched::Unauthorized(error) => return Err(error),
            };
            http_request.mark_delivered(channel, false);
            Box::pin(self.renew_after(channel, epoch, purpose, refusal, is_repeat)).await?;
            is_repeat = true;
        }
    }

    pub async fn notify(&self, channel: &Channel, payload: Payload) -> Result<(), LinkError> {
        let mut http_request = HttpRequest::post(&self.endpoint.url, payload, HeaderMap::new());
        self.add_session_headers(&mut http_request, &channel.handshake());
        let response = self.endpoint.fetch(channel, &http_request).await?;
        if response.status().is_success() { Ok(()) } else { Err(ErrorResponse::read(response).await.into_error()) }
    }

    pub(super) fn add_session_headers(&self, http_request: &mut HttpRequest, handshake: &Handshake) {
        http_request.session = self.session.id();
        if let Ok(version) = HeaderValue::from_str(&handshake.version) {
            http_request.headers.insert(VERSION, version);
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
        let mut resume_point = ResumePoint::default();
        let mut pause = MIN_RESUME_PAUSE;
        loop {
            let mut events = EventReader::new(response, &channel.max_message);
            let Err(cause) = read_until_reply(channel, id, &mut events).await else { return Ok(()) };
            pause = if events.update(&mut resume_point) { MIN_RESUME_PAUSE } else { MAX_RESUME_PAUSE.min(pause * 2) };
            drop(events);
            if resume_point.id.is_none() || cause.fault != LinkErrorKind::Lost || channel.era() == Era::Modern {
                return Err(cause);
            }
            log::debug!("link {}: the stream of request {id} ended early, and is resumed", channel.id);
            tokio::time::sleep(pause.max(resume_point.retry.unwrap_or_default())).await;
            let http_request = HttpRequest { session: session.clone(), ..self.stream_request(channel, &resume_point) };
            response =
                retry_after_rate_limits(|| self.open_stream(channel, &http_request)).await.map_err(|rejection| {
                    LinkErrorKind::Lost.after_delivery(format!("{cause}, and it could not be resumed: {rejection}"))
                })?;
        }
    }

    fn stream_request(&self, channel: &Channel, resume_point: &ResumePoint) -> HttpRequest {
        let mut http_request = HttpRequest::event_stream(&self.endpoint.url);
        self.add_session_headers(&mut http_request, &channel.handshake());
        http_request.headers.extend(resume_point.id.clone().map(|id| (LAST_EVENT_ID, id)));
        http_request
    }

    async fn open_stream(&self, channel: &Channel, http_request: &HttpRequest) -> Result<Response, LinkError> {
        let response = self.endpoint.fetch(channel, http_request).await?;
        if is_event_stream(&response) {
            return Ok(response);
        }
        // The server has not yet noticed that our last stream is gone.
        let is_conflict = response.status() == http::StatusCode::CONFLICT;
        let error = ErrorResponse::read(response).await.into_error();
        Err(if is_conflict { LinkError { fault: LinkErrorKind::Busy, ..error } } else { error })
    }

    /// Opens the stream on which a legacy server sends what belongs to no call, replacing any earlier one.
    pub fn listen(self: &Arc<Self>, channel: &Arc<Channel>) {
        if channel.era() == Era::Legacy {
            let listener = channel.spawn(Box::pin(self.clone().keep_listening(channel.clone())));
            if let Some(task) = self.listener.lock().replace(listener) {
                task.abort();
            }
        }
    }

    async fn keep_listening(self: Arc<Self>, channel: Arc<Channel>) {
        let mut resume_point = ResumePoint::default();
        let mut pause = MIN_LISTEN_PAUSE;
        let mut is_offered = false;
        loop {
            let began = tokio::time::Instant::now();
            let mut moved_on = false;
            match self.open_stream(&channel, &self.stream_request(&channel, &resume_point)).await {
                Ok(response) => {
                    is_offered = true;
                    let mut events = EventReader::new(response, &channel.max_message);
                    while let Ok(event) = events.next().await {
                        if event.name.is_none() {
                            moved_on = true;
                            channel.receive(event.data, None).await;
                        }
                    }
                    moved_on |= events.update(&mut resume_point) || began.elapsed() > pause;
                }
                Err(error) if error.fault == LinkErrorKind::Rejected && !is_offered => {
                    log::debug!("link {}: the server offers no stream of notifications", channel.id);
                    return;
                }
                // The server may have rejected the event id, so the next attempt has none.
                Err(error) if error.fault == LinkErrorKind::Rejected => resume_point.id = None,
                Err(_) => {}
            }
            pause = if moved_on { MIN_LISTEN_PAUSE } else { MAX_LISTEN_PAUSE.min(pause * 2) };
            tokio::time::sleep(pause.max(resume_point.retry.unwrap_or_default())).await;
        }
    }

    /// Streams that only wait for notifications are replaced too. They are as likely to be dead as the pool is, and
    /// nothing else would show it.
    pub fn replace_idle_connections(self: &Arc<Self>, channel: &Arc<Channel>) {
        self.endpoint.replace_connections();
        self.listen(channel);
        let cause = LinkErrorKind::Lost.after_delivery("the connection went silent");
        channel.state.lock().calls.fail_all(&cause, |purpose| purpose == Purpose::Listen);
    }
}

/// A server that gave us no session may have been replaced by one that wants a session, or that is of the other era.
fn doubt_link(channel: &Arc<Channel>, purpose: Purpose, rejection: &ErrorResponse) {
    if !matches!(rejection.status.as_u16(), 400 | 404) || rejection.answer().is_some() {
        return;
    }
    match purpose {
        Purpose::Work => channel.note_refused_call(),
        Purpose::Probe => {
            channel.drop_if_idle(LinkErrorKind::Lost.before_delivery(format!("a probe got HTTP {}", rejection.status)));
        }
        Purpose::Listen | Purpose::Handshake | Purpose::Guess => {}
    }
}

fn conclude_refused(channel: &Arc<Channel>, id: u64, rejection: ErrorResponse) -> Result<(), LinkError> {
    if let Some(answer) = rejection.answer() {
        channel.settle(answer, Some(id));
    }
    Err(rejection.into_error())
}

async fn read_whole_reply(channel: &Arc<Channel>, id: u64, response: Response) -> Result<(), LinkError> {
    let status = response.status();
    let mut slices = Slices::new(response);
    let mut body = FrameCollector::new(channel.max_message.get());
    while let Some(slice) = slices.next(&mut body).await? {
        body.push(&slice);
        if let Some(why) = body.excess() {
            return Err(channel.too_large(why));
        }
    }
    if body.is_empty() {
        return Err(LinkErrorKind::Lost.after_delivery(format!("the server sent HTTP {status} and no reply")));
    }
    channel.receive(body.take(), Some(id)).await;
    if !channel.is_waiting(id) {
        return Ok(());
    }
    Err(LinkErrorKind::Unparsable
        .after_delivery(format!("the server's response (HTTP {status}) is not a JSON-RPC reply")))
}

async fn read_until_reply(channel: &Arc<Channel>, id: u64, events: &mut EventReader) -> Result<(), LinkError> {
    while channel.is_waiting(id) {
        let event = events.next().await?;
        match (event.name.as_deref(), event.data) {
            (None, Frame::Dropped(dropped)) if !dropped.envelope.has_method => {
                return Err(channel.too_large(dropped.why));
            }
            (None, data) => channel.receive(data, Some(id)).await,
            (Some("endpoint"), _) => return Err(LinkErrorKind::Rejected.before_delivery("the server speaks HTTP+SSE")),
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
    let _ = tokio::time::timeout(STREAM_END_TIMEOUT, rest).await;
    Ok(())
}
