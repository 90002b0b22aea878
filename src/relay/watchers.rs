//! Who wants to hear of which changes: each legacy session, and each modern subscription.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::agent::{Agent, is_same_id};
use super::instance::Instance;
use super::listen::Extension;
use super::mailbox::Outlet;
use super::outcome::Failure;
use crate::catalog::Change;
use crate::config::{Config, Server};
use crate::model::InstanceKey;
use crate::wire::era::{ListKind, translate};
use crate::wire::object::Object;
use crate::wire::{Field, Message, json};

const MAX_SUBSCRIPTIONS: usize = 4096;
/// For one session or subscription.
pub const MAX_RESOURCES: usize = 1024;

/// A session's is under its agent's number.
#[derive(Default)]
pub struct Watchers(Mutex<HashMap<u64, Watcher>>);

pub struct Watcher {
    pub outlet: Outlet,
    /// A modern subscription's raw id.
    pub subscription: Option<String>,
    pub lists: Vec<ListKind>,
    pub interests: Vec<Interest>,
    pub extensions: Vec<Extension>,
    /// Dropping it ends the HTTP response that carries the subscription.
    pub stream: Option<oneshot::Sender<()>>,
}

/// Keeps a server watching a resource.
pub struct Interest {
    pub instance: Arc<Instance>,
    pub uri: Arc<str>,
    /// The agent's URI for it.
    pub shown: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedWatcher {
    number: u64,
    subscription: Option<String>,
    lists: Vec<ListKind>,
    interests: Vec<(InstanceKey, Arc<str>, String)>,
    extensions: Vec<(InstanceKey, String)>,
}

impl Interest {
    pub fn new(instance: Arc<Instance>, uri: Arc<str>, shown: String) -> Self {
        instance.wanted.send_modify(|wanted| {
            *wanted.resources.entry(uri.clone()).or_default() += 1;
            wanted.revision += 1;
        });
        Self { instance, uri, shown }
    }

    /// The agent's URI for one that is this resource, or a part of it.
    fn show(&self, key: &InstanceKey, uri: &str) -> Option<String> {
        let rest = uri.strip_prefix(self.uri.as_ref()).filter(|_| self.instance.key == *key)?;
        let is_within = rest.is_empty() || self.uri.ends_with('/') || rest.starts_with(['/', '?', '#']);
        is_within.then(|| format!("{}{rest}", self.shown))
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        self.instance.wanted.send_modify(|wanted| {
            match wanted.resources.get_mut(&self.uri) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(wanted.resources.remove(&self.uri)),
            }
            wanted.revision += 1;
        });
    }
}

impl Watcher {
    pub fn new(outlet: Outlet, subscription: Option<String>, lists: Vec<ListKind>) -> Self {
        Self { outlet, subscription, lists, interests: Vec::new(), extensions: Vec::new(), stream: None }
    }

    fn agent(&self) -> &Arc<Agent> {
        self.outlet.agent()
    }

    fn announce(&self, kind: ListKind) {
        if self.lists.iter().any(|own| own.notification() == kind.notification()) {
            let meta =
                self.subscription.as_ref().map(|id| Object::new().with(Field::SubscriptionId.key(), id).finish());
            let notice = translate::notification(kind.notification(), Object::new().with_some("_meta", meta));
            self.outlet.with(|mailbox| mailbox.remind(notice));
        }
    }

    fn instance_of(&self, server: &str) -> Option<InstanceKey> {
        self.agent().sees(server).then(|| self.agent().target(server).ok()).flatten().map(|target| target.key)
    }
}

impl Watchers {
    pub fn open_session(&self, agent: &Arc<Agent>) {
        let watcher = Watcher::new(Outlet::Agent(agent.clone()), None, ListKind::ANNOUNCED.into());
        // It may have left while its server started.
        if !agent.notifications().is_closed() {
            self.0.lock().insert(agent.number, watcher);
        }
    }

    pub fn open_subscription(&self, number: u64, watcher: Watcher) -> Result<(), Failure> {
        let mut all = self.0.lock();
        if all.values().filter(|watcher| watcher.subscription.is_some()).count() >= MAX_SUBSCRIPTIONS {
            return Err(Failure::invalid(format!(
                "mcpwarden holds {MAX_SUBSCRIPTIONS} subscriptions. Close one first."
            )));
        }
        all.insert(number, watcher);
        Ok(())
    }

    pub fn close(&self, number: u64) {
        self.0.lock().remove(&number);
    }

    pub fn add_interest(&self, agent: &Agent, interest: Interest) -> Result<(), Failure> {
        let mut all = self.0.lock();
        let Some(Watcher { interests, .. }) = all.get_mut(&agent.number) else { return Ok(()) };
        interests.retain(|old| old.shown != interest.shown);
        if interests.len() >= MAX_RESOURCES {
            return Err(Failure::invalid(format!(
                "A session may watch {MAX_RESOURCES} resources. Unsubscribe from one."
            )));
        }
        interests.push(interest);
        Ok(())
    }

    pub fn take_interest(&self, agent: &Agent, shown: &str) -> Option<Interest> {
        self.0.lock().get_mut(&agent.number)?.interests.extract_if(.., |interest| interest.shown == shown).next()
    }

    pub fn session(&self, number: u64) -> Option<Arc<Agent>> {
        self.0.lock().get(&number).map(|watcher| watcher.agent().clone())
    }

    pub fn sessions_of(&self, key: &InstanceKey) -> Vec<Arc<Agent>> {
        let reaches =
            |it: &&Watcher| it.subscription.is_none() && it.instance_of(key.server.as_str()).as_ref() == Some(key);
        self.0.lock().values().filter(reaches).map(|watcher| watcher.agent().clone()).collect()
    }

    pub fn list_changed(&self, key: &InstanceKey, kind: ListKind, change: Change) {
        // A session that has not asked for any list has not missed this one.
        let cares = |it: &&Watcher| {
            change == Change::Altered || it.subscription.is_some() || it.agent().state.lock().facts.has_listed
        };
        for watcher in self.0.lock().values().filter(cares) {
            let catalogs = watcher.agent().hub.supervisor.catalogs();
            let sees = |own: InstanceKey| own == *key || key.scope.is_none() && !catalogs.has_own_list(&own, kind);
            if watcher.instance_of(key.server.as_str()).is_some_and(sees) {
                watcher.announce(kind);
            }
        }
    }

    pub fn reconfigured(&self, old: &Config, new: &Config) {
        let standing = |server: &Server| (server.enabled, server.scope);
        let names: std::collections::BTreeSet<_> = old.servers.keys().chain(new.servers.keys()).collect();
        for name in names {
            let kinds: &[ListKind] = match old.servers.get(name).zip(new.servers.get(name)) {
                Some((old, new)) if standing(old) != standing(new) || old.launch != new.launch => &ListKind::ANNOUNCED,
                Some((old, new)) if (&old.allow_tools, &old.deny_tools) == (&new.allow_tools, &new.deny_tools) => &[],
                Some(_) => &[ListKind::Tools],
                None => &ListKind::ANNOUNCED,
            };
            for watcher in self.0.lock().values().filter(|watcher| watcher.agent().sees(name)) {
                let kinds = kinds.iter().filter(|&&kind| kind == ListKind::Tools || watcher.agent().sees_fleet());
                kinds.for_each(|&kind| watcher.announce(kind));
            }
        }
    }

    pub fn resource_updated(&self, key: &InstanceKey, notice: &Message) {
        let Some(uri) = notice.text(Field::Uri) else { return };
        for watcher in self.0.lock().values() {
            let Some(shown) = watcher.interests.iter().find_map(|interest| interest.show(key, &uri)) else { continue };
            let mut edit = notice.edit();
            match &watcher.subscription {
                Some(id) => edit.set(Field::SubscriptionId, id),
                None => edit.remove(Field::SubscriptionId),
            };
            watcher.outlet.with(|mailbox| mailbox.remind(edit.set(Field::Uri, json::quote(&shown)).finish()));
        }
    }

    pub fn cancel(&self, agent: &Agent, id: &[u8]) {
        let has_id =
            |watcher: &Watcher| watcher.subscription.as_ref().is_some_and(|own| is_same_id(own.as_bytes(), id));
        if agent.is_connected() {
            self.0.lock().retain(|_, watcher| watcher.agent().number != agent.number || !has_id(watcher));
        }
    }

    pub fn agent_left(&self, agent: &Agent) {
        self.0.lock().retain(|_, watcher| watcher.agent().number != agent.number);
    }

    pub fn end_streams(&self) {
        self.0.lock().retain(|_, watcher| watcher.stream.is_none());
    }

    pub fn save(&self, agent: &Agent) -> Vec<SavedWatcher> {
        let interest = |it: &Interest| (it.instance.key.clone(), it.uri.clone(), it.shown.clone());
        let save = |(&number, watcher): (&u64, &Watcher)| SavedWatcher {
            number,
            subscription: watcher.subscription.clone(),
            lists: watcher.lists.clone(),
            interests: watcher.interests.iter().map(interest).collect(),
            extensions: watcher.extensions.iter().map(|it| (it.key.clone(), it.filter.clone())).collect(),
        };
        let is_kept = |watcher: &Watcher| watcher.agent().number == agent.number && watcher.stream.is_none();
        self.0.lock().iter().filter(|(_, watcher)| is_kept(watcher)).map(save).collect()
    }

    pub fn restore(&self, agent: &Arc<Agent>, saved: SavedWatcher) {
        let mut watcher = Watcher::new(Outlet::Agent(agent.clone()), saved.subscription, saved.lists);
        let interest = |(key, uri, shown)| Interest::new(agent.hub.instances.get(&key), uri, shown);
        watcher.interests = saved.interests.into_iter().map(interest).collect();
        let extension = |(key, filter)| Extension::follow(&watcher, key, filter, None);
        watcher.extensions = saved.extensions.into_iter().map(extension).collect();
        self.0.lock().insert(saved.number, watcher);
    }
}
