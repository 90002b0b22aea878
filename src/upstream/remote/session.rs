//! A legacy HTTP session: begun by `initialize`, renewed when the server forgets it, and ended by `DELETE`.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use http::{HeaderName, HeaderValue, Method, StatusCode};
use parking_lot::Mutex;
use reqwest::Response;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use url::Origin;

use super::Streamable;
use super::endpoint::HttpRequest;
use super::errors::ErrorResponse;
use crate::upstream::channel::Channel;
use crate::upstream::inbound::call_number;
use crate::upstream::saved::SavedSession;
use crate::upstream::{LinkErrorKind, LinkEvent, handshake};
use crate::wire::{Era, Field, Handshake};

pub const SESSION_ID: HeaderName = HeaderName::from_static("mcp-session-id");
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(30);
const DELETE_TIMEOUT: Duration = Duration::from_secs(1);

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
    /// The epoch counts renewals. It is locked during one, which holds back new calls.
    epoch: Arc<tokio::sync::Mutex<u64>>,
    deletion: Mutex<Option<JoinHandle<()>>>,
}

impl Session {
    pub fn id(&self) -> Option<SessionId> {
        self.id.lock().clone()
    }

    pub fn begin(&self, id: Option<SessionId>) {
        *self.id.lock() = id;
    }

    pub fn save(&self, channel: &Channel) -> Option<SavedSession> {
        if channel.ended.is_cancelled() {
            return None;
        }
        let SessionId { value, origin } = self.id()?;
        Some(SavedSession {
            id: value.to_str().ok()?.to_owned(),
            origin: origin.ascii_serialization().parse().ok()?,
            next_id: channel.next_id.load(Ordering::Relaxed),
            handshake: channel.handshake().as_ref().into(),
        })
    }

    /// If the server has forgotten it meanwhile, the first request renews it.
    pub fn restore(&self, channel: &Channel, saved: SavedSession) {
        self.begin(saved.id.parse().ok().map(|value| SessionId { value, origin: saved.origin.origin() }));
        channel.next_id.store(saved.next_id, Ordering::Relaxed);
        channel.state.lock().handshake = Arc::new(saved.handshake.into());
    }

    /// Waits out any renewal, and gives the epoch.
    pub async fn wait_for_renewal(&self) -> u64 {
        *self.epoch.lock().await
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
    /// Shakes hands again, unless another call that was refused in this epoch has. It runs in a task of its own, so
    /// that a cancelled call cannot leave it half done. If it fails, so does the link.
    pub(super) async fn renew_session(self: &Arc<Self>, channel: &Arc<Channel>, refused_in: u64) {
        let mut epoch = self.session.epoch.clone().lock_owned().await;
        if *epoch != refused_in {
            return;
        }
        *epoch += 1;
        log::debug!("link {}: the server has forgotten our session, so a new one is opened", channel.id);
        let http = self.clone();
        let task_channel = channel.clone();
        channel.spawn(Box::pin(async move {
            let forgotten = http.delete_request(&task_channel.handshake());
            let silence = || LinkErrorKind::Lost.before_delivery("the server forgot our session, and opened no other");
            let renewal = tokio::time::timeout(RENEWAL_TIMEOUT, handshake::shake_hands(&task_channel, Era::Legacy));
            if let Err(error) = renewal.await.unwrap_or_else(|_| Err(silence())) {
                return task_channel.end_with_error(error);
            }
            drop(epoch);
            http.listen(&task_channel);
            task_channel.emit(LinkEvent::Renewed);
            // A 400 may have had another cause, and then the old session lives on.
            let current = http.session.id().map(|id| id.value);
            if let Some(http_request) = forgotten
                && http_request.session.as_ref().map(|id| &id.value) != current.as_ref()
            {
                http.delete(http_request).await;
            }
        }));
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
