//! Serves a modern agent's `subscriptions/listen`.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::sync::oneshot;

use super::forwarded::{self, Grant, TASKS};
use super::watch::{can_watch_resources, watch_resource};
use crate::relay::features::sync::{self, ACKNOWLEDGED, FILTER, RESOURCES};
use crate::relay::features::{handshake, resources, tasks};
use crate::relay::state::{Agent, Answer, Hub, MAX_RESOURCES, PeerKind, Recipient};
use crate::relay::state::{RelayError, Request, ResourceWatch, Result, Watcher};
use crate::wire::era::{ListKind, capabilities, translate};
use crate::wire::object::{Object, array, at, is_object};
use crate::wire::{Field, json};

pub async fn listen(hub: &Arc<Hub>, request: &Arc<Request>) -> Result<Answer> {
    let agent = &request.agent;
    let filter = at(request.params(), &[FILTER]).filter(|filter| is_object(filter));
    let filter = filter.ok_or_else(|| RelayError::invalid("The request needs \"notifications\", as an object."))?;
    // On `connect` a subscription joins the agent's other notifications, where an upgrade does not disturb it.
    let is_stream = agent.info.kind != PeerKind::Connect;
    let recipient = if is_stream { Recipient::Request(request.clone()) } else { Recipient::Agent(agent.clone()) };
    let id = String::from_utf8_lossy(request.id()).into_owned();
    let mut watcher = Watcher::new(recipient.clone(), Some(id), wanted_lists(hub, request, filter).await?);
    watcher.resources = wanted_resources(hub, agent, filter).await?;
    let (grants, gates) = forwarded::forward_rest(hub, request, filter, &mut watcher).await?;

    let meta = Object::new().with(Field::SubscriptionId.key(), request.id()).finish();
    let params = Object::new().with("_meta", &meta).with(FILTER, filter_in_force(&watcher, &grants));
    let (stream, ended) = oneshot::channel();
    watcher.stream = is_stream.then_some(stream);
    let number = hub.next_number();
    hub.watchers.open_subscription(number, watcher)?;
    log::debug!("{agent} has opened subscription {number}");
    recipient.with_mailbox(|mailbox| mailbox.send(translate::notification(ACKNOWLEDGED, params)));
    drop(gates);
    if !is_stream {
        return Ok(Answer::Deferred);
    }
    let _close = CloseOnDrop { hub, number };
    let _ = ended.await;
    Ok(request.answer(Object::new().with("_meta", meta)))
}

struct CloseOnDrop<'a> {
    hub: &'a Hub,
    number: u64,
}

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        self.hub.watchers.close(self.number);
    }
}

/// Gives the lists that the filter asks for, without those that the agent's one server is known not to have.
async fn wanted_lists(hub: &Hub, request: &Request, filter: &[u8]) -> Result<Vec<ListKind>> {
    let handshake = match hub.targets.sole(&request.agent)? {
        Some(target) => handshake::of_server(hub, &request.agent_name, &target).await,
        None => None,
    };
    let may_exist = |kind: &ListKind| {
        handshake.as_ref().is_none_or(|handshake| capabilities::declared(handshake, &[kind.capability()]).is_some())
    };
    let is_wanted = |kind: &ListKind| at(filter, &[kind.filter()]) == Some(b"true");
    Ok(ListKind::ANNOUNCED.into_iter().filter(is_wanted).filter(may_exist).collect())
}

/// Watches the resources that the filter asks for. Those that no server will watch are left out.
async fn wanted_resources(hub: &Hub, agent: &Arc<Agent>, filter: &[u8]) -> Result<Vec<ResourceWatch>> {
    let uris: Vec<_> = json::elements(at(filter, &[RESOURCES]).unwrap_or_default()).filter_map(json::string).collect();
    if uris.len() > MAX_RESOURCES {
        return Err(RelayError::invalid(format!("A subscription may watch {MAX_RESOURCES} resources at most.")));
    }
    if agent.sees_fleet() && !uris.is_empty() {
        resources::refresh_lists(hub, agent).await;
    }
    let mut watches = Vec::new();
    let mut targets = BTreeMap::new();
    for uri in &uris {
        let Ok(Some(route)) = resources::guess_route(hub, agent, uri) else { continue };
        if hub.catalogs().handshake(&route.target.key).is_none_or(|handshake| can_watch_resources(&handshake)) {
            watches.push(watch_resource(hub, &route, uri));
            targets.insert(route.target.key.clone(), route.target);
        }
    }
    join_all(targets.values().map(|target| sync::start_and_wait(hub, target))).await;
    watches.retain(|watch| !watch.instance.granted.borrow().refused.contains_key(&watch.server_uri));
    Ok(watches)
}

/// Builds the filter for our acknowledgement, from what we watch and what the servers granted.
fn filter_in_force(watcher: &Watcher, grants: &[Grant]) -> Vec<u8> {
    let mut filter = Object::new();
    let mut task_ids = Vec::new();
    for grant in grants {
        if watcher.agent().sees_fleet() {
            let ids = json::elements(at(&grant.filter, &[TASKS]).unwrap_or_default()).filter_map(json::string);
            task_ids.extend(ids.map(|id| tasks::qualified_id(&grant.server, &id)));
        } else {
            filter = Object::of(&grant.filter);
        }
    }
    let uris: Vec<_> = watcher.resources.iter().map(|watch| json::quote(&watch.agent_uri)).collect();
    let filter = watcher.lists.iter().fold(filter, |filter, kind| filter.with(kind.filter(), "true"));
    let unless_empty = |items: Vec<String>| (!items.is_empty()).then(|| array(items));
    filter.with_some(RESOURCES, unless_empty(uris)).with_some(TASKS, unless_empty(task_ids)).finish()
}
