//! Who wants to hear of which changes. Each legacy session is a watcher, and so is each modern subscription.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::agent::Agent;
use super::error::{RelayError, Result};
use super::ids::is_same_id;
use super::instance::Instance;
use super::job::Job;
use super::request::Recipient;
use crate::model::InstanceKey;
use crate::relay::saved::SavedWatcher;
use crate::wire::era::ListKind;

const MAX_SUBSCRIPTIONS: usize = 4096;
/// One session or subscription may watch this many resources.
pub const MAX_RESOURCES: usize = 1024;

/// A session's watcher is kept under its agent's number. A subscription has its own number, from the same counter.
#[derive(Default)]
pub struct Watchers(Mutex<HashMap<u64, Watcher>>);

pub struct Watcher {
    pub recipient: Recipient,
    /// A modern subscription has the raw id of the request that opened it. A session has none.
    pub subscription: Option<String>,
    pub lists: Vec<ListKind>,
    pub resources: Vec<ResourceWatch>,
    pub forwarded: Vec<ForwardedFilter>,
    /// Dropping this ends the HTTP response that carries the subscription.
    pub stream: Option<oneshot::Sender<()>>,
}

/// Keeps a server watching a resource for as long as it lives.
pub struct ResourceWatch {
    pub instance: Arc<Instance>,
    pub server_uri: Arc<str>,
    pub agent_uri: String,
}

/// The part of a subscription that we cannot serve ourselves, such as news of tasks.
/// Its job sends it to a modern server as it is, and again after each restart.
pub struct ForwardedFilter {
    pub key: InstanceKey,
    pub filter: String,
    pub _job: Job,
}

impl ResourceWatch {
    pub fn new(instance: Arc<Instance>, server_uri: Arc<str>, agent_uri: String) -> Self {
        instance.wanted.send_modify(|wanted| {
            *wanted.resources.entry(server_uri.clone()).or_default() += 1;
            wanted.revision += 1;
        });
        Self { instance, server_uri, agent_uri }
    }

    /// Gives the agent's form of a server's URI, if that names this resource or a part of it.
    pub fn agent_uri_for(&self, key: &InstanceKey, uri: &str) -> Option<String> {
        let rest = uri.strip_prefix(self.server_uri.as_ref())?;
        let is_within = rest.is_empty() || self.server_uri.ends_with('/') || rest.starts_with(['/', '?', '#']);
        (is_within && self.instance.key == *key).then(|| format!("{}{rest}", self.agent_uri))
    }
}

impl Drop for ResourceWatch {
    fn drop(&mut self) {
        self.instance.wanted.send_modify(|wanted| {
            match wanted.resources.get_mut(&self.server_uri) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(wanted.resources.remove(&self.server_uri)),
            }
            wanted.revision += 1;
        });
    }
}

impl Watcher {
    pub fn new(recipient: Recipient, subscription: Option<String>, lists: Vec<ListKind>) -> Self {
        Self { recipient, subscription, lists, resources: Vec::new(), forwarded: Vec::new(), stream: None }
    }

    pub fn agent(&self) -> &Arc<Agent> {
        self.recipient.agent()
    }

    fn belongs_to(&self, agent: &Agent) -> bool {
        self.agent().number == agent.number
    }

    fn save(&self, number: u64) -> SavedWatcher {
        let save_watch = |watch: &ResourceWatch| {
            ((&watch.instance.key).into(), watch.server_uri.to_string(), watch.agent_uri.clone())
        };
        SavedWatcher {
            number,
            subscription: self.subscription.clone(),
            lists: self.lists.iter().map(|&kind| kind.into()).collect(),
            interests: self.resources.iter().map(save_watch).collect(),
            extensions: self.forwarded.iter().map(|part| ((&part.key).into(), part.filter.clone())).collect(),
        }
    }
}

impl Watchers {
    pub fn open_session(&self, agent: &Arc<Agent>) {
        // The agent may have left while its server started.
        if !agent.notifications().is_closed() {
            self.insert(agent.number, Watcher::new(Recipient::Agent(agent.clone()), None, ListKind::ANNOUNCED.into()));
        }
    }

    pub fn open_subscription(&self, number: u64, watcher: Watcher) -> Result<()> {
        let mut all = self.0.lock();
        if all.values().filter(|watcher| watcher.subscription.is_some()).count() >= MAX_SUBSCRIPTIONS {
            let message = format!("mcpwarden holds {MAX_SUBSCRIPTIONS} subscriptions. Close one first.");
            return Err(RelayError::invalid(message));
        }
        all.insert(number, watcher);
        Ok(())
    }

    pub fn insert(&self, number: u64, watcher: Watcher) {
        self.0.lock().insert(number, watcher);
    }

    pub fn close(&self, number: u64) {
        self.0.lock().remove(&number);
    }

    /// Adds a watch to an agent's session, in place of any that it had on the same URI.
    pub fn add_watch(&self, agent: &Agent, watch: ResourceWatch) -> Result<()> {
        let mut all = self.0.lock();
        let Some(Watcher { resources, .. }) = all.get_mut(&agent.number) else { return Ok(()) };
        resources.retain(|old| old.agent_uri != watch.agent_uri);
        if resources.len() >= MAX_RESOURCES {
            let message = format!("A session may watch {MAX_RESOURCES} resources. Unsubscribe from one.");
            return Err(RelayError::invalid(message));
        }
        resources.push(watch);
        Ok(())
    }

    pub fn take_watch(&self, agent: &Agent, uri: &str) -> Option<ResourceWatch> {
        self.0.lock().get_mut(&agent.number)?.resources.extract_if(.., |watch| watch.agent_uri == uri).next()
    }

    /// Gives the legacy agent with this number, if it is still here.
    pub fn session(&self, number: u64) -> Option<Arc<Agent>> {
        self.0.lock().get(&number).map(|watcher| watcher.agent().clone())
    }

    /// `visit` runs under this table's lock, so it must not use any of the hub's tables.
    pub fn for_each(&self, visit: impl FnMut(&Watcher)) {
        self.0.lock().values().for_each(visit);
    }

    pub fn cancel(&self, agent: &Agent, id: &[u8]) {
        let has_id =
            |watcher: &Watcher| watcher.subscription.as_ref().is_some_and(|own| is_same_id(own.as_bytes(), id));
        if agent.is_connected() {
            self.close_if(|watcher| watcher.belongs_to(agent) && has_id(watcher));
        }
    }

    pub fn agent_left(&self, agent: &Agent) {
        self.close_if(|watcher| watcher.belongs_to(agent));
    }

    pub fn end_streams(&self) {
        self.close_if(|watcher| watcher.stream.is_some());
    }

    fn close_if(&self, matches: impl Fn(&Watcher) -> bool) {
        self.0.lock().retain(|_, watcher| !matches(watcher));
    }

    /// A subscription that holds an HTTP response open is left out, since an upgrade ends it.
    pub fn save(&self) -> HashMap<u64, Vec<SavedWatcher>> {
        let mut by_agent = HashMap::<_, Vec<_>>::default();
        for (&number, watcher) in self.0.lock().iter().filter(|(_, watcher)| watcher.stream.is_none()) {
            by_agent.entry(watcher.agent().number).or_default().push(watcher.save(number));
        }
        by_agent
    }
}
