//! Keeps a server told of what agents want to hear, over each new link or session, and its lists current.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::FutureExt;
use futures_util::future::join_all;
use http::HeaderMap;
use tokio::time::{sleep, timeout};

use super::flight::Flight;
use super::instance::{Granted, Instance, Users, Wanted};
use super::listen::{ACKNOWLEDGED, FILTER, RESOURCES};
use super::{Hub, Job, notices};
use crate::model::Moment;
use crate::supervisor::ListFetcher;
use crate::sys::clock;
use crate::upstream::{Link, Replies, Request};
use crate::wire::era::translate::{self, Client};
use crate::wire::era::{Level, ListKind, Method, capabilities};
use crate::wire::object::{Object, array};
use crate::wire::{Era, Field, Kind, Message, json};

/// How long an agent waits for a server to take up a subscription. It is taken up in any case.
pub const PATIENCE: Duration = Duration::from_secs(3);
/// How long a call waits for the same, so that it does not cause what nobody hears yet.
const CALL_PATIENCE: Duration = Duration::from_secs(1);
/// A burst of `list_changed` within this causes one refresh. While they keep coming it doubles, up to the second.
const REFRESH_PAUSE: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(5)];
const LISTEN_PAUSE: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];

struct Upkeep {
    hub: Arc<Hub>,
    instance: Arc<Instance>,
    link: Link,
}

pub fn start(hub: &Arc<Hub>, instance: &Arc<Instance>, link: &Link) {
    instance.granted.send_replace(Granted::default());
    instance.link.send_replace(Some(link.clone()));
    // After an upgrade or a renewal it is no fresh instance, and what it lists may not stand for its siblings.
    if instance.state.lock().users != Users::Nobody {
        hub.supervisor.catalogs().meet(&instance.key, link.id(), link.handshake(), clock::now());
        ListKind::ALL.into_iter().for_each(|kind| outdate(hub, instance, kind, false));
    }
    let upkeep = Upkeep { hub: hub.clone(), instance: instance.clone(), link: link.clone() };
    instance.state.lock().upkeep = Some(Job::spawn(async move {
        match upkeep.link.era() {
            Era::Legacy => drop(tokio::join!(upkeep.keep_subscribed(), upkeep.keep_lists())),
            Era::Modern => drop(tokio::join!(upkeep.keep_listening(), upkeep.keep_lists())),
        }
    }));
}

pub fn outdate(hub: &Hub, instance: &Instance, kind: ListKind, announced: bool) {
    hub.supervisor.catalogs().outdate(&instance.key, kind, announced, clock::now());
    instance.lists_changed.notify_one();
}

pub fn cancelled(instance: &Instance, notice: &Message) {
    if notice.integer(Field::RequestId).is_some_and(|id| instance.state.lock().listening == Some(id)) {
        instance.cut_off.notify_waiters();
    }
}

/// A legacy server has one level for all its agents, so it is only ever lowered, and each agent's own is applied here.
/// Returns whether it was.
pub fn want_level(instance: &Instance, level: Level) -> bool {
    // One agent's wish for quiet must not silence those that have not said.
    let level = level.min(Level::Info);
    instance.wanted.send_if_modified(|wanted| {
        let is_lower = wanted.level.is_none_or(|old| level < old);
        if is_lower {
            (wanted.level, wanted.revision) = (Some(level), wanted.revision + 1);
        }
        is_lower
    })
}

/// Whether this call should wait for `catch_up`.
pub fn is_behind(flight: &Flight) -> bool {
    let (instance, level) = (flight.instance(), flight.request.client().level);
    let is_lowered = level.is_some_and(|level| flight.link().era() == Era::Legacy && want_level(instance, level));
    is_lowered || instance.wanted.borrow().revision > 0 && instance.granted.borrow().revision == 0
}

pub async fn catch_up(instance: Arc<Instance>) {
    let _ = timeout(CALL_PATIENCE, settle(&instance)).await;
}

/// Waits until a running server has been told all that is wanted now.
pub async fn settle(instance: &Instance) {
    let revision = instance.wanted.borrow().revision;
    if instance.link.borrow().is_some() {
        let mut grants = instance.granted.subscribe();
        let _ = timeout(PATIENCE, grants.wait_for(|granted| granted.revision >= revision)).await;
    }
}

pub fn listen(link: &Link, filter: &[u8]) -> (u64, Replies) {
    let capabilities = capabilities::with_tasks_extension(b"{}");
    let client = Client { capabilities: &capabilities, ..Client::OURSELVES };
    send(link, Method::Listen, Object::new().with(FILTER, filter), client)
}

fn send(link: &Link, method: Method, params: Object, client: Client) -> (u64, Replies) {
    let (id, method) = (link.next_id(), method.name());
    let payload = translate::request(link.era(), id, method, params, client);
    (id, link.call(Request { id, payload, method, headers: HeaderMap::new() }))
}

impl Upkeep {
    async fn keep_lists(&self) {
        let (supervisor, key) = (&self.hub.supervisor, &self.instance.key);
        let lists = ListFetcher::new(supervisor, key, &self.link);
        lists.refresh_all().await;
        let [least, most] = REFRESH_PAUSE;
        let mut pause = least;
        loop {
            let idle_since = clock::now();
            self.instance.lists_changed.notified().await;
            pause = if clock::now() - idle_since < least { (pause * 2).min(most) } else { least };
            sleep(pause).await;
            self.instance.lists_changed.notified().now_or_never();
            join_all(ListKind::ALL.map(|kind| lists.refresh(kind, Moment::ZERO))).await;
        }
    }

    async fn keep_subscribed(&self) {
        let mut wishes = self.instance.wanted.subscribe();
        let (mut watched, mut level) = (BTreeSet::<Arc<str>>::new(), None);
        let has_logs = capabilities::declared(&self.link.handshake(), &["logging"]).is_some();
        loop {
            let Wanted { revision, resources, level: wanted_level } = wishes.borrow_and_update().clone();
            if let Some(new) = wanted_level.filter(|&new| has_logs && level.replace(new) != Some(new)) {
                self.refusal_of(Method::SetLevel, Object::new().with("level", new.to_json())).await;
            }
            let about = |method, uri: &str| self.refusal_of(method, Object::new().with_text("uri", uri));
            let unwanted: Vec<_> = watched.extract_if(.., |uri| !resources.contains_key(uri)).collect();
            join_all(unwanted.iter().map(|uri| about(Method::Unsubscribe, uri))).await;
            let new: Vec<_> = resources.into_keys().filter(|uri| !watched.contains(uri)).collect();
            let refusals = join_all(new.iter().map(|uri| about(Method::Subscribe, uri))).await;
            let mut refused = HashMap::default();
            for (uri, refusal) in new.into_iter().zip(refusals) {
                match refusal {
                    Some(error) => drop(refused.insert(uri, error)),
                    None => drop(watched.insert(uri)),
                }
            }
            self.instance.granted.send_replace(Granted { revision, refused });
            let _ = wishes.changed().await;
        }
    }

    /// The server's error, if it gives one.
    async fn refusal_of(&self, method: Method, params: Object<'_>) -> Option<Message> {
        let config = self.hub.supervisor.config();
        let limit = config.servers.get(self.instance.key.server.as_str()).map_or(PATIENCE, |it| it.call_timeout);
        let (_, replies) = send(&self.link, method, params, Client::OURSELVES);
        timeout(limit, replies.reply()).await.ok()?.ok().filter(|reply| reply.kind() == Kind::Error)
    }

    /// One subscription serves all agents. A wider one is opened before the old one is closed, so that nothing is missed.
    async fn keep_listening(&self) {
        let mut wishes = self.instance.wanted.subscribe();
        let (mut stream, mut filter): (Option<Replies>, _) = (None, None);
        let [mut pause, most] = LISTEN_PAUSE;
        loop {
            let wanted = wishes.borrow_and_update().clone();
            let new = self.filter_for(&wanted);
            if new != filter {
                let opened = self.open(new.as_deref()).await;
                self.pump(&mut stream).now_or_never();
                (stream, filter) = (opened, new);
            }
            self.instance.granted.send_replace(Granted { revision: wanted.revision, refused: HashMap::default() });
            let opened_at = clock::now();
            tokio::select! {
                _ = wishes.changed() => continue,
                () = self.pump(&mut stream) => {}
                () = self.instance.cut_off.notified() => {}
            }
            (stream, filter) = (None, None);
            self.instance.state.lock().listening = None;
            pause = if clock::now() - opened_at > most { LISTEN_PAUSE[0] } else { pause };
            sleep(pause).await;
            pause = (pause * 2).min(most);
            ListKind::ALL.into_iter().for_each(|kind| outdate(&self.hub, &self.instance, kind, false));
        }
    }

    fn filter_for(&self, wanted: &Wanted) -> Option<Vec<u8>> {
        let handshake = self.link.handshake();
        let announces =
            |kind: &ListKind| capabilities::declared(&handshake, &[kind.capability(), "listChanged"]).is_some();
        let lists = ListKind::ANNOUNCED.into_iter().filter(announces);
        let filter = lists.fold(Object::new(), |filter, kind| filter.with(kind.filter(), "true"));
        let uris = (!wanted.resources.is_empty()).then(|| array(wanted.resources.keys().map(|uri| json::quote(uri))));
        Some(filter.with_some(RESOURCES, uris)).filter(|filter| !filter.is_empty()).map(|filter| filter.finish())
    }

    /// `None` if there is nothing to ask for, or the server refuses.
    async fn open(&self, filter: Option<&[u8]>) -> Option<Replies> {
        self.instance.state.lock().listening = None;
        let (id, mut replies) = listen(&self.link, filter?);
        match timeout(PATIENCE, replies.next()).await {
            Ok(Ok(first)) if first.kind() == Kind::Error => return None,
            Ok(Ok(first)) if first.is_reply() || first.method() == ACKNOWLEDGED => {}
            Ok(Ok(first)) => notices::hear(&self.hub, &self.instance, &self.link, first, None),
            Ok(Err(_)) | Err(_) => {}
        }
        self.instance.state.lock().listening = Some(id);
        Some(replies)
    }

    /// Returns when the stream ends, and never if there is none.
    async fn pump(&self, stream: &mut Option<Replies>) {
        let Some(replies) = stream else { return std::future::pending().await };
        while let Some(notice) = replies.next().await.ok().filter(|message| !message.is_reply()) {
            notices::hear(&self.hub, &self.instance, &self.link, notice, None);
        }
    }
}
