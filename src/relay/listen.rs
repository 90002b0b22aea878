//! An agent's requests to hear of changes and logs. They are kept here, and so outlast the server's restarts.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;
use http::StatusCode;
use tokio::sync::oneshot;

use super::agent::Agent;
use super::instance::Instance;
use super::intake::Request;
use super::mailbox::Outlet;
use super::outcome::{Answer, Failure, Outcome};
use super::peer::PeerKind;
use super::route::{self, Route};
use super::scope::Target;
use super::watchers::{Interest, MAX_RESOURCES, Watcher};
use super::{Hub, Job, greeting, lists, tasks, upkeep};
use crate::model::InstanceKey;
use crate::supervisor::Room;
use crate::upstream::Replies;
use crate::wire::era::{Level, ListKind, capabilities, translate};
use crate::wire::object::{Object, array, at, is_object};
use crate::wire::{Era, Field, Handshake, Message, json};

pub const ACKNOWLEDGED: &str = "notifications/subscriptions/acknowledged";
pub const FILTER: &str = "notifications";
pub const RESOURCES: &str = "resourceSubscriptions";
const TASKS: &str = "taskIds";

/// The part of a filter beyond the core that a server agreed to.
type Grant = (InstanceKey, Vec<u8>);

pub async fn set_level(request: Arc<Request>) -> Outcome {
    let level = Level::of(&request.message).ok_or_else(|| Failure::invalid("The log level is unknown."))?;
    request.agent.state.lock().facts.level = Some(level);
    let instances = request.agent.targets().into_iter().map(|target| request.hub().instances.get(&target.key));
    join_all(instances.filter(|instance| upkeep::want_level(instance, level)).map(upkeep::catch_up)).await;
    Ok(Answer::of(&request, Object::new()))
}

pub async fn subscribe(request: Arc<Request>) -> Outcome {
    let (agent, shown) = (&request.agent, request.text(Field::Uri)?);
    let route = route::resource(&request, &shown).await?;
    if !greeting::handshake(agent, &route.target).await.is_none_or(|handshake| watches_resources(&handshake)) {
        return Err(Failure::no_method(&request));
    }
    let interest = interest(agent, &route, &shown);
    let (instance, uri) = (interest.instance.clone(), interest.uri.clone());
    agent.hub.watchers.add_interest(agent, interest)?;
    take_effect(&agent.hub, &route.target).await;
    let Some(refusal) = instance.granted.borrow().refused.get(&uri).cloned() else {
        return Ok(Answer::of(&request, Object::new()));
    };
    agent.hub.watchers.take_interest(agent, &shown);
    Ok(Answer::Reply(refusal.edit().set(Field::Id, request.id()).finish(), StatusCode::OK))
}

pub async fn unsubscribe(request: Arc<Request>) -> Outcome {
    let interest = request.hub().watchers.take_interest(&request.agent, &request.text(Field::Uri)?);
    if let Some(instance) = interest.map(|interest| interest.instance.clone()) {
        upkeep::settle(&instance).await;
    }
    Ok(Answer::of(&request, Object::new()))
}

pub async fn listen(request: Arc<Request>) -> Outcome {
    let (agent, hub, number) = (&request.agent, request.hub(), request.hub().number());
    let filter = at(request.params(), &[FILTER]).filter(|filter| is_object(filter));
    let filter = filter.ok_or_else(|| Failure::invalid("The request needs \"notifications\", as an object."))?;
    // On `connect` it joins the agent's other notifications, where an upgrade does not disturb it.
    let is_stream = agent.info.kind != PeerKind::Connect;
    let outlet = if is_stream { Outlet::Request(request.clone()) } else { Outlet::Agent(agent.clone()) };
    let id = String::from_utf8_lossy(request.id()).into_owned();
    let mut watcher = Watcher::new(outlet.clone(), Some(id), wanted_lists(agent, filter).await?);
    watcher.interests = wanted_resources(agent, filter).await?;
    let (granted, openings) = follow_extensions(&request, filter, &mut watcher).await?;

    let meta = Object::new().with(Field::SubscriptionId.key(), request.id()).finish();
    let params = Object::new().with("_meta", &meta).with(FILTER, acknowledged(&watcher, &granted));
    let (stream, ended) = oneshot::channel();
    watcher.stream = is_stream.then_some(stream);
    hub.watchers.open_subscription(number, watcher)?;
    outlet.with(|mailbox| mailbox.put(translate::notification(ACKNOWLEDGED, params)));
    drop(openings);
    if !is_stream {
        return Ok(Answer::Deferred);
    }
    let _closing = Closing(hub, number);
    let _ = ended.await;
    Ok(Answer::of(&request, Object::new().with("_meta", meta)))
}

struct Closing<'a>(&'a Hub, u64);

impl Drop for Closing<'_> {
    fn drop(&mut self) {
        self.0.watchers.close(self.1);
    }
}

/// A legacy server is left to answer for itself, since some watch resources without saying so.
fn watches_resources(handshake: &Handshake) -> bool {
    let path: &[&str] = if handshake.era == Era::Legacy { &["resources"] } else { &["resources", "subscribe"] };
    capabilities::declared(handshake, path).is_some()
}

fn interest(agent: &Agent, route: &Route, shown: &str) -> Interest {
    let uri = route.subject.clone().unwrap_or_else(|| shown.into());
    Interest::new(agent.hub.instances.get(&route.target.key), uri, shown.into())
}

/// A subscription is not use: it starts its server only into free room, and otherwise waits for the next start.
async fn take_effect(hub: &Hub, target: &Target) {
    let (supervisor, starting) = (hub.supervisor.clone(), target.clone());
    let start =
        tokio::spawn(async move { supervisor.ensure_running(&starting.key, &starting.place, Room::Free).await });
    let _ = tokio::time::timeout(upkeep::PATIENCE, start).await;
    upkeep::settle(&hub.instances.get(&target.key)).await;
}

async fn wanted_lists(agent: &Arc<Agent>, filter: &[u8]) -> Result<Vec<ListKind>, Failure> {
    let handshake = match agent.sole_target().transpose()? {
        Some(target) => greeting::handshake(agent, &target).await,
        None => None,
    };
    let exists =
        |kind: &ListKind| handshake.iter().all(|it| capabilities::declared(it, &[kind.capability()]).is_some());
    let is_wanted = |kind: &ListKind| at(filter, &[kind.filter()]) == Some(b"true");
    Ok(ListKind::ANNOUNCED.into_iter().filter(is_wanted).filter(exists).collect())
}

async fn wanted_resources(agent: &Arc<Agent>, filter: &[u8]) -> Result<Vec<Interest>, Failure> {
    let uris: Vec<_> = json::elements(at(filter, &[RESOURCES]).unwrap_or_default()).filter_map(json::string).collect();
    if uris.len() > MAX_RESOURCES {
        return Err(Failure::invalid(format!("A subscription may watch {MAX_RESOURCES} resources at most.")));
    }
    if agent.sees_fleet() && !uris.is_empty() {
        join_all([ListKind::Resources, ListKind::Templates].map(|kind| lists::of_fleet(agent, kind))).await;
    }
    let (mut interests, mut targets) = (Vec::new(), BTreeMap::new());
    for uri in &uris {
        let Some(Ok(route)) = route::guessed_resource(agent, uri) else { continue };
        if agent.hub.supervisor.catalogs().handshake(&route.target.key).is_none_or(|it| watches_resources(&it)) {
            interests.push(interest(agent, &route, uri));
            targets.insert(route.target.key.clone(), route.target);
        }
    }
    join_all(targets.values().map(|target| take_effect(&agent.hub, target))).await;
    interests.retain(|interest| !interest.instance.granted.borrow().refused.contains_key(&interest.uri));
    Ok(interests)
}

/// The filter that is in force.
fn acknowledged(watcher: &Watcher, granted: &[Grant]) -> Vec<u8> {
    let mut filter = Object::new();
    let mut task_ids = Vec::new();
    for (key, own) in granted {
        if watcher.outlet.agent().sees_fleet() {
            let ids = json::elements(at(own, &[TASKS]).unwrap_or_default()).filter_map(json::string);
            task_ids.extend(ids.map(|id| tasks::qualified_id(key.server.as_str(), &id)));
        } else {
            filter = Object::of(own);
        }
    }
    let uris: Vec<_> = watcher.interests.iter().map(|interest| json::quote(&interest.shown)).collect();
    let filter = watcher.lists.iter().fold(filter, |filter, kind| filter.with(kind.filter(), "true"));
    let listed = |items: Vec<String>| (!items.is_empty()).then(|| array(items));
    filter.with_some(RESOURCES, listed(uris)).with_some(TASKS, listed(task_ids)).finish()
}

/// Gives what each server granted, and holds their notifications back until the second value is dropped.
async fn follow_extensions(
    request: &Request,
    filter: &[u8],
    watcher: &mut Watcher,
) -> Result<(Vec<Grant>, Vec<oneshot::Sender<()>>), Failure> {
    if at(filter, &[TASKS]).is_some() && !capabilities::has_tasks_extension(request.client().capabilities) {
        let needed = String::from_utf8_lossy(&capabilities::with_tasks_extension(b"{}")).into_owned();
        return Err(Failure::lacking(
            request.agent.info.server.as_ref().map_or("mcpwarden", |server| server.as_str()),
            &needed,
        ));
    }
    let (mut grants, mut openings) = (Vec::new(), Vec::new());
    for (target, filter) in extension_filters(&request.agent, filter) {
        let ((grant, granted), (opening, opened)) = (oneshot::channel(), oneshot::channel());
        let filter = String::from_utf8_lossy(&filter).into();
        watcher.extensions.push(Extension::follow(watcher, target.key.clone(), filter, Some(Start { grant, opened })));
        openings.push(opening);
        grants.push(async move {
            take_effect(request.hub(), &target).await;
            Some((target.key, tokio::time::timeout(upkeep::PATIENCE, granted).await.ok()?.ok()?))
        });
    }
    Ok((join_all(grants).await.into_iter().flatten().collect(), openings))
}

/// What each server is asked beyond the core: for tasks, and on its own endpoint for whatever we do not know.
fn extension_filters(agent: &Arc<Agent>, filter: &[u8]) -> Vec<(Target, Vec<u8>)> {
    let own_filter = |target: &Target| {
        if !agent.sees_fleet() {
            return Object::of(filter).without(&ListKind::ANNOUNCED.map(ListKind::filter)).without(&[RESOURCES]);
        }
        let ids = json::elements(at(filter, &[TASKS]).unwrap_or_default()).filter_map(json::string);
        let own = |id: &str| Some(json::quote(id.strip_prefix(target.key.server.as_str())?.strip_prefix(':')?));
        let ids: Vec<_> = ids.filter_map(|id| own(&id)).collect();
        Object::new().with_some(TASKS, (!ids.is_empty()).then(|| array(ids)))
    };
    let with_filter =
        |target: Target| Some(own_filter(&target)).filter(|it| !it.is_empty()).map(|it| (target, it.finish()));
    agent.targets().into_iter().filter_map(with_filter).collect()
}

/// A subscription of one agent's that goes to a modern server as it is, and again after each restart.
pub struct Extension {
    pub key: InstanceKey,
    pub filter: String,
    _job: Job,
}

/// Keeps our own acknowledgement first.
pub struct Start {
    grant: oneshot::Sender<Vec<u8>>,
    opened: oneshot::Receiver<()>,
}

impl Extension {
    pub fn follow(watcher: &Watcher, key: InstanceKey, filter: String, mut start: Option<Start>) -> Self {
        let (outlet, id) = (watcher.outlet.clone(), watcher.subscription.clone().unwrap_or_default());
        let (instance, asked) = (outlet.agent().hub.instances.get(&key), filter.clone());
        let job = Job::spawn(async move {
            let mut links = instance.link.subscribe();
            loop {
                let link = links.borrow_and_update().clone();
                match link {
                    Some(link) if link.era() == Era::Modern => {
                        let (_, replies) = upkeep::listen(&link, asked.as_bytes());
                        pump(&instance, replies, &outlet, &id, start.take()).await;
                    }
                    Some(_) => start = None,
                    None => {}
                }
                let _ = links.changed().await;
            }
        });
        Self { key, filter, _job: job }
    }
}

async fn pump(instance: &Instance, mut replies: Replies, outlet: &Outlet, id: &str, mut start: Option<Start>) {
    let (hub, key) = (&outlet.agent().hub, &instance.key);
    while let Some(notice) = replies.next().await.ok().filter(|message: &Message| !message.is_reply()) {
        if let Some(Start { grant, opened }) = start.take() {
            let granted = notice.get(Field::Params).and_then(|params| at(params, &[FILTER]));
            let _ = grant.send(granted.unwrap_or_default().into());
            let _ = opened.await;
        }
        if let Some(task) = notice.text(Field::TaskId).filter(|_| tasks::is_final(&notice)) {
            hub.tasks.end(key, &task);
        }
        let mut edit = notice.edit();
        if outlet.agent().sees_fleet() {
            tasks::qualify(&notice, &mut edit, key.server.as_str());
        }
        if notice.method() != ACKNOWLEDGED {
            outlet.with(|mailbox| mailbox.offer(edit.set(Field::SubscriptionId, id).finish()));
        }
    }
}
