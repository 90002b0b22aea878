//! A legacy HTTP session: begun by `initialize`, renewed when the server forgets it, and ended by `DELETE`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::{HeaderName, HeaderValue, Method, StatusCode};
use parking_lot::Mutex;
use reqwest::Response;
use tokio::runtime::Handle;
use tokio::sync::OwnedMutexGuard;
use tokio::task::JoinHandle;
use url::Origin;

use super::Streamable;
use super::cookies::CookieJar;
use super::errors::ErrorResponse;
use super::request::HttpRequest;
use crate::upstream::calls::Purpose;
use crate::upstream::channel::Channel;
use crate::upstream::inbound::call_number;
use crate::upstream::saved::SavedSession;
use crate::upstream::{LinkError, LinkErrorKind, LinkEvent, handshake};
use crate::wire::{Field, Handshake};

pub const SESSION_ID: HeaderName = HeaderName::from_static("mcp-session-id");
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(30);
const DELETE_TIMEOUT: Duration = Duration::from_secs(1);
/// A session that has been replaced is deleted once its last call has ended, which is looked for this often.
const OLD_CALLS_POLL: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct SessionId {
    pub value: HeaderValue,
    pub origin: Origin,
}

impl SessionId {
    pub fn of(response: &Response) -> Option<Self> {
        // The value is copied, or it would keep the connection's whole read buffer alive.
        let value = HeaderValue::from_bytes(response.headers().get(SESSION_ID)?.as_bytes()).ok()?;
        Some(Self { value, origin: response.url().origin() })
    }
}

#[derive(Default)]
pub struct Session {
    id: Mutex<Option<SessionId>>,
    /// This is locked during a renewal, which holds back new calls.
    renewals: Arc<tokio::sync::Mutex<Renewals>>,
    /// A handshake did not cure a refusal of probes, or a 401 to calls. So it is believed until one is accepted again.
    refuses_probes: AtomicBool,
    denies_calls: AtomicBool,
    deletion: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
struct Renewals {
    /// The epoch counts renewals, whether they worked or not.
    epoch: u64,
    last_error: Option<LinkError>,
}

impl Session {
    pub fn id(&self) -> Option<SessionId> {
        self.id.lock().clone()
    }

    pub fn begin(&self, id: Option<SessionId>) {
        *self.id.lock() = id;
    }

    /// Waits out any renewal, and gives the epoch.
    pub async fn wait_for_renewal(&self) -> u64 {
        self.renewals.lock().await.epoch
    }

    /// Lists are fetched after each handshake, and show nothing about calls, which may need more rights.
    pub(super) fn note_accepted(&self, purpose: Purpose, is_listing: bool) {
        if purpose == Purpose::Probe {
            self.refuses_probes.store(false, Ordering::Relaxed);
        } else if !is_listing {
            self.denies_calls.store(false, Ordering::Relaxed);
        }
    }
}

impl ErrorResponse {
    /// The specification answers a lost session with 404, and many servers use 400. They use both for errors in the
    /// request too, which their JSON-RPC codes tell apart.
    pub fn means_session_is_lost(&self, id: u64) -> bool {
        let answer = self.answer().filter(|answer| answer.id().and_then(call_number) == Some(id));
        match (self.status, answer.and_then(|answer| answer.integer(Field::Code))) {
            (StatusCode::NOT_FOUND, Some(-32601)) | (StatusCode::BAD_REQUEST, Some(-32603..=-32601)) => false,
            (status, _) => matches!(status, StatusCode::NOT_FOUND | StatusCode::BAD_REQUEST),
        }
    }
}

impl Streamable {
    pub fn save_session(&self, channel: &Channel) -> Option<SavedSession> {
        if channel.ended.is_cancelled() {
            return None;
        }
        let SessionId { value, origin } = self.session.id()?;
        Some(SavedSession {
            id: value.to_str().ok()?.to_owned(),
            origin: origin.ascii_serialization().parse().ok()?,
            next_id: channel.next_id.load(Ordering::Relaxed),
            handshake: channel.handshake().as_ref().into(),
            cookies: self.endpoint.cookies.lock().save(),
        })
    }

    /// If the server has forgotten it meanwhile, the first request renews it.
    pub fn restore_session(&self, channel: &Channel, saved: SavedSession) {
        channel.next_id.store(saved.next_id, Ordering::Relaxed);
        channel.state.lock().handshake = Arc::new(self.adopt(saved));
    }

    pub async fn end_saved_session(&self, saved: SavedSession) {
        if let Some(http_request) = self.delete_request(&self.adopt(saved)) {
            self.delete(http_request).await;
        }
    }

    fn adopt(&self, saved: SavedSession) -> Handshake {
        self.session.begin(saved.id.parse().ok().map(|value| SessionId { value, origin: saved.origin.origin() }));
        *self.endpoint.cookies.lock() = CookieJar::restore(saved.cookies);
        saved.handshake.into()
    }

    /// Shakes hands again after a refusal that may be about the session, so that the request can be repeated. It gives
    /// the refusal back if that is to be believed.
    pub(super) async fn renew_after(
        self: &Arc<Self>,
        channel: &Arc<Channel>,
        epoch: u64,
        purpose: Purpose,
        refusal: LinkError,
        is_repeat: bool,
    ) -> Result<(), LinkError> {
        let belief = match (purpose, refusal.fault) {
            (Purpose::Guess, _) => return Err(refusal),
            (Purpose::Probe, _) => Some(&self.session.refuses_probes),
            (_, LinkErrorKind::NeedsAuth) => Some(&self.session.denies_calls),
            _ => None,
        };
        let is_believed = belief.is_some_and(|belief| belief.fetch_or(is_repeat, Ordering::Relaxed));
        if is_repeat || is_believed { Err(refusal) } else { self.renew_session(channel, epoch).await }
    }

    /// Shakes hands again, unless another call that was refused in this epoch has. It runs in a task of its own, so
    /// that a cancelled call cannot leave it half done.
    pub async fn renew_session(self: &Arc<Self>, channel: &Arc<Channel>, refused_in: u64) -> Result<(), LinkError> {
        let mut renewals = self.session.renewals.clone().lock_owned().await;
        if renewals.epoch == refused_in {
            renewals.epoch += 1;
            self.clone().start_renewal(channel, renewals);
            renewals = self.session.renewals.clone().lock_owned().await;
        }
        renewals.last_error.clone().map_or(Ok(()), Err)
    }

    fn start_renewal(self: Arc<Self>, channel: &Arc<Channel>, mut renewals: OwnedMutexGuard<Renewals>) {
        log::debug!("link {}: the server may have forgotten our session, so a new one is opened", channel.id);
        let task_channel = channel.clone();
        channel.spawn(Box::pin(async move {
            let old_session = self.delete_request(&task_channel.handshake());
            let old_calls = task_channel.delivered_calls();
            renewals.last_error = self.open_new_session(&task_channel).await.err();
            if renewals.last_error.is_some() {
                return;
            }
            drop(renewals);
            self.listen(&task_channel);
            task_channel.emit(LinkEvent::Renewed);
            // The refusal may have had another cause, and then the old session lives on.
            let current = self.session.id().map(|id| id.value);
            if let Some(http_request) = old_session
                && http_request.session.as_ref().map(|id| &id.value) != current.as_ref()
            {
                while old_calls.iter().any(|&id| task_channel.is_waiting(id)) {
                    tokio::time::sleep(OLD_CALLS_POLL).await;
                }
                self.delete(http_request).await;
            }
        }));
    }

    /// If this fails, so does the link, unless the server turned us away before anything had changed.
    async fn open_new_session(&self, channel: &Arc<Channel>) -> Result<(), LinkError> {
        use LinkErrorKind::{IssuerDown, Lost, NeedsAuth, RateLimited};
        let before = channel.handshake();
        let silence = || Lost.before_delivery("the server forgot our session, and opened no other");
        let renewal = tokio::time::timeout(RENEWAL_TIMEOUT, handshake::renew(channel));
        let result = renewal.await.unwrap_or_else(|_| Err(silence()));
        let fault = result.as_ref().err().map(|error| error.fault);
        self.session.denies_calls.store(fault == Some(NeedsAuth), Ordering::Relaxed);
        let is_unchanged = Arc::ptr_eq(&before, &channel.handshake());
        if let Err(error) = &result
            && !(is_unchanged && matches!(error.fault, NeedsAuth | IssuerDown | RateLimited(_)))
        {
            channel.end_with_error(error.clone());
        }
        result
    }

    fn delete_request(&self, handshake: &Handshake) -> Option<HttpRequest> {
        let mut http_request = HttpRequest::new(Method::DELETE, &self.endpoint.url);
        self.add_session_headers(&mut http_request, handshake);
        http_request.session.is_some().then_some(http_request)
    }

    async fn delete(&self, http_request: HttpRequest) {
        let _ = tokio::time::timeout(DELETE_TIMEOUT, self.endpoint.fetch_once(&http_request)).await;
    }

    pub fn end_session(self: &Arc<Self>, runtime: &Handle, handshake: &Handshake) {
        let http = self.clone();
        let delete = |http_request| runtime.spawn(async move { http.delete(http_request).await });
        *self.session.deletion.lock() = self.delete_request(handshake).map(delete);
    }

    pub async fn session_ended(&self) {
        let deletion = self.session.deletion.lock().take();
        if let Some(deletion) = deletion {
            let _ = deletion.await;
        }
    }
}
