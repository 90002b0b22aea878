//! A legacy HTTP session: begun by `initialize`, renewed when the server forgets it, and ended by `DELETE`.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use http::{HeaderName, HeaderValue, Method, StatusCode};
use parking_lot::Mutex;
use reqwest::Response;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use url::{Origin, Url};

use super::Streamable;
use super::endpoint::Query;
use super::refusal::Refusal;
use crate::upstream::channel::Channel;
use crate::upstream::inbound::call_number;
use crate::upstream::{Fault, LinkEvent, handshake};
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
        // Copied, or it would keep the connection's whole read buffer alive.
        let value = HeaderValue::from_bytes(response.headers().get(SESSION_ID)?.as_bytes()).ok()?;
        Some(Self { value, origin: response.url().origin() })
    }
}

/// A session outlives its connections, so after an upgrade the server still has our state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedSession {
    id: String,
    origin: Url,
    next_id: u64,
    handshake: Arc<Handshake>,
}

#[derive(Default)]
pub struct Session {
    id: Mutex<Option<SessionId>>,
    /// Counts renewals. It is locked during one, which holds back new calls.
    epoch: Arc<tokio::sync::Mutex<u64>>,
    leaving: Mutex<Option<JoinHandle<()>>>,
}

impl Session {
    pub fn id(&self) -> Option<SessionId> {
        self.id.lock().clone()
    }

    pub fn begin(&self, id: Option<SessionId>) {
        *self.id.lock() = id;
    }

    pub fn save(&self, channel: &Channel) -> Option<SavedSession> {
        let SessionId { value, origin } = self.id().filter(|_| !channel.ended.is_cancelled())?;
        Some(SavedSession {
            id: value.to_str().ok()?.to_owned(),
            origin: origin.ascii_serialization().parse().ok()?,
            next_id: channel.next_id.load(Ordering::Relaxed),
            handshake: channel.handshake(),
        })
    }

    /// If the server has forgotten it meanwhile, the first request renews it.
    pub fn restore(&self, channel: &Channel, saved: SavedSession) {
        self.begin(saved.id.parse().ok().map(|value| SessionId { value, origin: saved.origin.origin() }));
        channel.next_id.store(saved.next_id, Ordering::Relaxed);
        channel.state.lock().handshake = saved.handshake;
    }

    /// Waits out any renewal, and gives the epoch.
    pub async fn settled(&self) -> u64 {
        *self.epoch.lock().await
    }
}

impl Refusal {
    /// The specification says 404, and many servers say 400. But they use both for errors about the request too.
    pub fn disowns_session(&self, id: u64) -> bool {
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
        let (http, owner) = (self.clone(), channel.clone());
        channel.spawn(Box::pin(async move {
            let forgotten = http.farewell(&owner.handshake());
            let silence = || Fault::Lost.before_delivery("the server forgot our session, and opened no other");
            let renewal = tokio::time::timeout(RENEWAL_TIMEOUT, handshake::shake(&owner, Era::Legacy));
            if let Err(error) = renewal.await.unwrap_or_else(|_| Err(silence())) {
                return owner.broke(error);
            }
            drop(epoch);
            http.listen(&owner);
            owner.emit(LinkEvent::Renewed);
            // A 400 may have had another cause, and then the old session lives on.
            if let Some(query) = forgotten.filter(|old| {
                old.session.as_ref().map(|id| &id.value) != http.session.id().as_ref().map(|id| &id.value)
            }) {
                http.delete(query).await;
            }
        }));
    }

    fn farewell(&self, handshake: &Handshake) -> Option<Query> {
        let mut query = Query::new(Method::DELETE, &self.endpoint.url);
        self.address(&mut query, handshake);
        query.session.is_some().then_some(query)
    }

    async fn delete(&self, query: Query) {
        let _ = tokio::time::timeout(DELETE_TIMEOUT, self.endpoint.fetch_once(&query)).await;
    }

    pub fn leave(self: &Arc<Self>, runtime: &Handle, handshake: &Handshake) {
        let http = self.clone();
        let delete = |query| runtime.spawn(async move { http.delete(query).await });
        *self.session.leaving.lock() = self.farewell(handshake).map(delete);
    }

    pub async fn left(&self) {
        let leaving = self.session.leaving.lock().take();
        if let Some(leaving) = leaving {
            let _ = leaving.await;
        }
    }
}
