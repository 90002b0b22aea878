//! Keeps a server told of what agents want to hear, over each new link or session, and keeps its lists current.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::FutureExt;
use futures_util::future::join_all;
use http::HeaderMap;
use tokio::time::{sleep, timeout};

use super::notifications;
use crate::model::Moment;
use crate::relay::state::{Callers, Granted, Hub, Instance, Job, Target, Wanted};
use crate::supervisor::ListFetcher;
use crate::upstream::{Link, Replies, Request};
use crate::wire::era::translate::{self, Client};
use crate::wire::era::{Level, ListKind, Method, capabilities};
use crate::wire::object::{Object, array};
use crate::wire::{Era, Kind, Message, json};

pub const ACKNOWLEDGED: &str = "notifications/subscriptions/acknowledged";
/// This member of `subscriptions/listen` holds its filter.
pub const FILTER: &str = "notifications";
/// This member of a filter holds the URIs to watch.
pub const RESOURCES: &str = "resourceSubscriptions";

/// An agent waits this long for a server to take up its subscription. A slower server still takes it up later.
pub const SUBSCRIBE_WAIT: Duration = Duration::from_secs(3);
/// A call waits this long for the same, so that it does not cause changes that nobody hears of yet.
const CALL_WAIT: Duration = Duration::from_secs(1);
/// A burst of `list_changed` within this pause causes one refresh. The pause doubles while they keep coming.
const MIN_REFRESH_PAUSE: Duration = Duration::from_millis(200);
const MAX_REFRESH_PAUSE: Duration = Duration::from_secs(5);
/// We listen again this long after a server has ended our subscription. The pause doubles while it keeps doing so.
const MIN_LISTEN_PAUSE: Duration = Duration::from_secs(1);
const MAX_LISTEN_PAUSE: Duration = Duration::from_secs(60);

struct LinkSync {
    hub: Arc<Hub>,
    instance: Arc<Instance>,
    link: Link,
}

/// Starts the work for a link that has become ready. It ends when the link does.
pub fn start(hub: Arc<Hub>, instance: Arc<Instance>, link: Link) {
    instance.granted.send_replace(Granted::default());
    instance.link.send_replace(Some(link.clone()));
    // After an upgrade or a renewed session the instance has been used, so its lists may not stand for its siblings.
    if instance.callers() != Callers::Nobody {
        hub.catalogs().meet(&instance.key, link.id(), link.handshake(), hub.now());
        ListKind::ALL.into_iter().for_each(|kind| hub.outdate_list(&instance, kind, false));
    }
    let sync = LinkSync { hub, instance: instance.clone(), link };
    instance.set_sync(Job::spawn(async move {
        match sync.link.era() {
            Era::Legacy => drop(tokio::join!(sync.keep_subscribed(), sync.keep_lists())),
            Era::Modern => drop(tokio::join!(sync.keep_listening(), sync.keep_lists())),
        }
    }));
}

/// A legacy server has one level for all its agents, so it is only ever lowered, and we apply each agent's own.
/// Gives true if the level was lowered.
pub fn want_level(instance: &Instance, level: Level) -> bool {
    // One agent's wish for quiet must not silence the logs of those that have set no level.
    let level = level.min(Level::Info);
    instance.wanted.send_if_modified(|wanted| {
        let is_lower = wanted.level.is_none_or(|old| level < old);
        if is_lower {
            wanted.level = Some(level);
            wanted.revision += 1;
        }
        is_lower
    })
}

/// Notes the log level that a call wants, and tells whether the call should wait for [`catch_up`].
pub fn is_behind(instance: &Instance, link: &Link, level: Option<Level>) -> bool {
    let is_lowered = level.is_some_and(|level| link.era() == Era::Legacy && want_level(instance, level));
    is_lowered || instance.wanted.borrow().revision > 0 && instance.granted.borrow().revision == 0
}

pub async fn catch_up(instance: Arc<Instance>) {
    let _ = timeout(CALL_WAIT, wait_until_told(&instance)).await;
}

/// Has a new subscription take effect. That is not use, so it starts its server only if the fleet has free room.
/// Otherwise the subscription takes effect at the server's next start.
pub async fn start_and_wait(hub: &Hub, target: &Target) {
    let supervisor = hub.supervisor.clone();
    let Target { key, place, .. } = target.clone();
    let start = tokio::spawn(async move { supervisor.ensure_running(&key, &place).await });
    let _ = timeout(SUBSCRIBE_WAIT, start).await;
    wait_until_told(&hub.instance(&target.key)).await;
}

/// Waits until a running server has been told all that is wanted now.
pub async fn wait_until_told(instance: &Instance) {
    let revision = instance.wanted.borrow().revision;
    if instance.link.borrow().is_some() {
        let mut grants = instance.granted.subscribe();
        let _ = timeout(SUBSCRIBE_WAIT, grants.wait_for(|granted| granted.revision >= revision)).await;
    }
}

/// Opens a subscription on a modern server, and gives its id with what the server sends on it.
pub fn listen(link: &Link, filter: &[u8]) -> (u64, Replies) {
    let capabilities = capabilities::with_tasks_extension(b"{}");
    let client = Client { capabilities: &capabilities, ..Client::OURSELVES };
    send(link, Method::Listen, Object::new().with(FILTER, filter), client)
}

fn send(link: &Link, method: Method, params: Object, client: Client) -> (u64, Replies) {
    let id = link.next_id();
    let method = method.name();
    let payload = translate::request(link.era(), id, method, params, client);
    (id, link.call(Request { id, payload, method, headers: HeaderMap::new() }))
}

impl LinkSync {
    /// Fetches the lists again whenever they are outdated.
    async fn keep_lists(&self) {
        let supervisor = &self.hub.supervisor;
        let key = &self.instance.key;
        let lists = ListFetcher::new(supervisor, key, &self.link);
        lists.refresh_all().await;
        let mut pause = MIN_REFRESH_PAUSE;
        loop {
            let idle_since = self.hub.now();
            self.instance.lists_changed.notified().await;
            let is_burst = self.hub.now() - idle_since < MIN_REFRESH_PAUSE;
            pause = if is_burst { (pause * 2).min(MAX_REFRESH_PAUSE) } else { MIN_REFRESH_PAUSE };
            log::debug!("the lists of {key} are outdated, and will be fetched in {pause:?}");
            sleep(pause).await;
            self.instance.lists_changed.notified().now_or_never();
            join_all(ListKind::ALL.map(|kind| lists.refresh(kind, Moment::ZERO))).await;
        }
    }

    /// Tells a legacy server of each change to the wanted log level and resources.
    async fn keep_subscribed(&self) {
        let mut changes = self.instance.wanted.subscribe();
        let mut watched = BTreeSet::<Arc<str>>::new();
        let mut level = None;
        let has_logs = capabilities::declared(&self.link.handshake(), &["logging"]).is_some();
        loop {
            let Wanted { revision, resources, level: wanted_level } = changes.borrow_and_update().clone();
            if has_logs
                && wanted_level != level
                && let Some(new) = wanted_level
            {
                level = wanted_level;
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
            let _ = changes.changed().await;
        }
    }

    /// Sends a request, and gives the server's error if it answers with one.
    async fn refusal_of(&self, method: Method, params: Object<'_>) -> Option<Message> {
        let config = self.hub.supervisor.config();
        let limit =
            config.servers.get(self.instance.key.server.as_str()).map_or(SUBSCRIBE_WAIT, |server| server.call_timeout);
        let (_, replies) = send(&self.link, method, params, Client::OURSELVES);
        timeout(limit, replies.reply()).await.ok()?.ok().filter(|reply| reply.kind() == Kind::Error)
    }

    /// Keeps one subscription open on a modern server, for all agents.
    /// A new one is opened before the old one is closed, so that nothing is missed.
    async fn keep_listening(&self) {
        let mut changes = self.instance.wanted.subscribe();
        let mut stream: Option<Replies> = None;
        let mut filter = None;
        let mut pause = MIN_LISTEN_PAUSE;
        loop {
            let wanted = changes.borrow_and_update().clone();
            let new = self.filter_for(&wanted);
            if new != filter {
                let opened = self.open(new.as_deref()).await;
                self.pass_on(&mut stream).now_or_never();
                stream = opened;
                filter = new;
            }
            self.instance.granted.send_replace(Granted { revision: wanted.revision, refused: HashMap::default() });
            let opened_at = self.hub.now();
            tokio::select! {
                _ = changes.changed() => continue,
                () = self.pass_on(&mut stream) => {}
                () = self.instance.listen_cancelled.notified() => {}
            }
            stream = None;
            filter = None;
            self.instance.set_listen_id(None);
            if self.hub.now() - opened_at > MAX_LISTEN_PAUSE {
                pause = MIN_LISTEN_PAUSE;
            }
            log::debug!("{} has ended our subscription, and we listen again in {pause:?}", self.instance.key);
            sleep(pause).await;
            pause = (pause * 2).min(MAX_LISTEN_PAUSE);
            // The lists may have changed while we were not listening.
            ListKind::ALL.into_iter().for_each(|kind| self.hub.outdate_list(&self.instance, kind, false));
        }
    }

    fn filter_for(&self, wanted: &Wanted) -> Option<Vec<u8>> {
        let handshake = self.link.handshake();
        let announces =
            |kind: &ListKind| capabilities::declared(&handshake, &[kind.capability(), "listChanged"]).is_some();
        let lists = ListKind::ANNOUNCED.into_iter().filter(announces);
        let filter = lists.fold(Object::new(), |filter, kind| filter.with(kind.filter(), "true"));
        let uris = (!wanted.resources.is_empty()).then(|| array(wanted.resources.keys().map(|uri| json::quote(uri))));
        let filter = filter.with_some(RESOURCES, uris);
        (!filter.is_empty()).then(|| filter.finish())
    }

    /// Gives `None` if there is nothing to ask for, or if the server refuses.
    async fn open(&self, filter: Option<&[u8]>) -> Option<Replies> {
        self.instance.set_listen_id(None);
        let (id, mut replies) = listen(&self.link, filter?);
        match timeout(SUBSCRIBE_WAIT, replies.next()).await {
            Ok(Ok(first)) if first.kind() == Kind::Error => return None,
            Ok(Ok(first)) if first.is_reply() || first.method() == ACKNOWLEDGED => {}
            Ok(Ok(first)) => notifications::from_server(&self.hub, &self.instance, &self.link, first, None),
            Ok(Err(_)) | Err(_) => {}
        }
        self.instance.set_listen_id(Some(id));
        Some(replies)
    }

    /// Passes on notifications until the stream ends. If there is no stream, this never returns.
    async fn pass_on(&self, stream: &mut Option<Replies>) {
        let Some(replies) = stream else { return std::future::pending().await };
        while let Some(notice) = replies.next().await.ok().filter(|message| !message.is_reply()) {
            notifications::from_server(&self.hub, &self.instance, &self.link, notice, None);
        }
    }
}
