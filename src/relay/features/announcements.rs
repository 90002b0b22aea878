//! Tells watchers of changes to the lists and resources that they watch.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::catalog::Change;
use crate::config::{Config, Server};
use crate::model::InstanceKey;
use crate::relay::state::{Agent, Hub, Watcher};
use crate::wire::era::{ListKind, translate};
use crate::wire::object::Object;
use crate::wire::{Field, Message, json};

pub fn list_changed(hub: &Hub, key: &InstanceKey, kind: ListKind, change: Change) {
    // An instance that has no list of its own is shown the one that is kept for its server.
    let shows_this_list =
        |own: InstanceKey| own == *key || key.scope.is_none() && !hub.catalogs().has_own_list(&own, kind);
    hub.watchers.for_each(|watcher| {
        // A session that has not asked for any list cannot have missed a new one.
        let cares = change == Change::Altered
            || watcher.subscription.is_some()
            || watcher.agent().profile(|profile| profile.has_listed);
        if cares && instance_seen(hub, watcher, key).is_some_and(shows_this_list) {
            announce(watcher, kind);
        }
    });
}

/// Announces the lists that a reload has changed, by adding, removing or filtering servers.
pub fn reconfigured(hub: &Hub, old: &Config, new: &Config) {
    let reach = |server: &Server| (server.enabled, server.scope);
    let names: BTreeSet<_> = old.servers.keys().chain(new.servers.keys()).collect();
    for name in names {
        let kinds: &[ListKind] = match old.servers.get(name).zip(new.servers.get(name)) {
            Some((old, new)) if reach(old) != reach(new) || old.launch != new.launch => &ListKind::ANNOUNCED,
            Some((old, new)) if old.allow_tools == new.allow_tools && old.deny_tools == new.deny_tools => &[],
            Some(_) => &[ListKind::Tools],
            None => &ListKind::ANNOUNCED,
        };
        hub.watchers.for_each(|watcher| {
            for &kind in kinds {
                if watcher.agent().sees(name) && (kind == ListKind::Tools || watcher.agent().sees_fleet()) {
                    announce(watcher, kind);
                }
            }
        });
    }
}

pub fn resource_updated(hub: &Hub, key: &InstanceKey, notice: &Message) {
    let Some(uri) = notice.text(Field::Uri) else { return };
    hub.watchers.for_each(|watcher| {
        let Some(uri) = watcher.resources.iter().find_map(|watch| watch.agent_uri_for(key, &uri)) else { return };
        let mut edit = notice.edit();
        match &watcher.subscription {
            Some(id) => edit.set(Field::SubscriptionId, id),
            None => edit.remove(Field::SubscriptionId),
        };
        watcher.recipient.with_mailbox(|mailbox| mailbox.send_once(edit.set(Field::Uri, json::quote(&uri)).finish()));
    });
}

/// Gives the legacy agents whose calls to this server would go to this instance.
pub fn sessions_of(hub: &Hub, key: &InstanceKey) -> Vec<Arc<Agent>> {
    let mut agents = Vec::new();
    hub.watchers.for_each(|watcher| {
        if watcher.subscription.is_none() && instance_seen(hub, watcher, key).as_ref() == Some(key) {
            agents.push(watcher.agent().clone());
        }
    });
    agents
}

/// Gives the instance of `key`'s server that the watcher's agent reaches.
fn instance_seen(hub: &Hub, watcher: &Watcher, key: &InstanceKey) -> Option<InstanceKey> {
    if !watcher.agent().sees(key.server.as_str()) {
        return None;
    }
    Some(hub.targets.named(watcher.agent(), key.server.as_str()).ok()?.key)
}

fn announce(watcher: &Watcher, kind: ListKind) {
    if watcher.lists.iter().any(|own| own.notification() == kind.notification()) {
        let meta = watcher.subscription.as_ref().map(|id| Object::new().with(Field::SubscriptionId.key(), id).finish());
        let notice = translate::notification(kind.notification(), Object::new().with_some("_meta", meta));
        watcher.recipient.with_mailbox(|mailbox| mailbox.send_once(notice));
    }
}
