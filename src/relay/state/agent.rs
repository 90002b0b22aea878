//! What we know of one agent for as long as it stays.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::ids::is_same_id;
use super::mailbox::Mailbox;
use super::profile::{Hello, PeerInfo, PeerKind, Profile};
use crate::model::{AgentName, InstanceName};
use crate::relay::saved::{SavedPeer, SavedWatcher};
use crate::supervisor::{AgentGuard, Handle};
use crate::wire::Payload;
use crate::wire::era::Method;
use crate::wire::object::text_at;

const MAX_NAME_CHARS: usize = 64;
const UNNAMED: &str = "unnamed";

pub struct Agent {
    pub number: u64,
    pub info: PeerInfo,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    profile: Profile,
    /// Messages that belong to no request wait here.
    notifications: Arc<Mailbox>,
    /// Only a connected agent's requests are listed, since only those can be cancelled by id.
    requests: Vec<Arc<dyn OpenRequest>>,
    connection: Option<AgentGuard>,
    /// The name was read from this client info. A stateless peer may carry the requests of several clients.
    named_from: Option<Box<[u8]>>,
}

/// All that an agent needs to know of a request that has no reply yet.
pub trait OpenRequest: Send + Sync {
    fn id(&self) -> &[u8];
    fn method(&self) -> Method;
    /// Closing the mailbox cancels the request.
    fn mailbox(&self) -> &Mailbox;
}

impl Agent {
    pub fn new(number: u64, info: PeerInfo) -> Self {
        Self { number, info, state: Mutex::default() }
    }

    /// A connected agent holds a socket or a session, whose end tells us that it has left.
    pub fn is_connected(&self) -> bool {
        self.info.kind != PeerKind::Stateless
    }

    pub fn sees_fleet(&self) -> bool {
        self.info.server.is_none()
    }

    pub fn sees(&self, server: &str) -> bool {
        self.info.server.as_ref().is_none_or(|own| own.as_str() == server)
    }

    /// Reads or changes the profile. `access` runs under the agent's lock, so it must not call the agent.
    pub fn profile<T>(&self, access: impl FnOnce(&mut Profile) -> T) -> T {
        access(&mut self.state.lock().profile)
    }

    pub fn hello(&self) -> Option<Arc<Hello>> {
        self.profile(|profile| profile.hello.clone())
    }

    /// Gives the name in the agent's URL or flags, or else the one in its client info.
    /// A connection is counted from the moment that it has a name.
    pub fn name(&self, client_info: Option<&[u8]>, supervisor: &Handle) -> AgentName {
        let mut state = self.state.lock();
        let is_settled = self.is_connected() || self.info.name.is_some() || state.named_from.as_deref() == client_info;
        if is_settled && let Some(name) = &state.profile.name {
            return name.clone();
        }
        let name = self.info.name.clone().unwrap_or_else(|| name_in(client_info));
        state.profile.name = Some(name.clone());
        if self.is_connected() {
            state.connection = Some(supervisor.agent(name.clone()));
        } else {
            state.named_from = client_info.map(Box::from);
        }
        name
    }

    pub fn notifications(&self) -> Arc<Mailbox> {
        self.state.lock().notifications.clone()
    }

    /// Ends the present stream of notifications, and gives a new one with what that had not read.
    pub fn reopen_notifications(&self) -> Arc<Mailbox> {
        let mut state = self.state.lock();
        state.notifications = Arc::new(state.notifications.take_over());
        state.notifications.clone()
    }

    pub fn add_request(&self, request: &Arc<impl OpenRequest + 'static>) {
        if self.is_connected() {
            self.state.lock().requests.push(request.clone());
        }
    }

    pub fn remove_request(&self, request: &Arc<impl OpenRequest>) {
        if self.is_connected() {
            self.state.lock().requests.retain(|other| !std::ptr::addr_eq(Arc::as_ptr(other), Arc::as_ptr(request)));
        }
    }

    pub fn cancel_request(&self, id: &[u8]) {
        for request in self.state.lock().requests.iter().filter(|request| is_same_id(request.id(), id)) {
            request.mailbox().close();
        }
    }

    /// Sends news of a task on the stream of an open `tasks/result`, since a session need have no other stream.
    pub fn send_task_news(&self, news: Payload) {
        let state = self.state.lock();
        let waiting = state.requests.iter().find(|request| request.method() == Method::TaskResult);
        waiting.map_or(&*state.notifications, |request| request.mailbox()).send_if_room(news);
    }

    /// Cancels all that the agent has open. Gives the name of its private instances, if it has any.
    pub fn disconnect(&self) -> Option<InstanceName> {
        let mut state = self.state.lock();
        state.connection = None;
        state.notifications.close();
        state.requests.drain(..).for_each(|request| request.mailbox().close());
        state.profile.private_name.clone()
    }

    pub fn save(&self, watchers: Vec<SavedWatcher>, allowance: &mut usize) -> SavedPeer {
        let state = self.state.lock();
        let notifications = state.notifications.waiting(allowance).into_iter().map(Into::into).collect();
        SavedPeer { number: self.number, info: self.info.save(), facts: state.profile.save(), watchers, notifications }
    }

    /// Gives the saved watchers back, since they belong in the hub.
    pub fn restore(saved: SavedPeer, supervisor: &Handle) -> (Self, Vec<SavedWatcher>) {
        let mut agent = Self::new(saved.number, PeerInfo::restore(saved.info));
        let mut state = State { profile: Profile::restore(saved.facts), ..State::default() };
        if agent.is_connected() {
            state.connection = state.profile.name.clone().map(|name| supervisor.agent(name));
        }
        saved.notifications.into_iter().for_each(|bytes| state.notifications.restore(bytes.into()));
        agent.state = Mutex::new(state);
        (agent, saved.watchers)
    }
}

/// The debug log knows an agent by its number, which takes no lock to read.
impl fmt::Display for Agent {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "agent {}", self.number)
    }
}

fn name_in(client_info: Option<&[u8]>) -> AgentName {
    let name = client_info.and_then(|info| text_at(info, &["name"])).filter(|name| !name.is_empty());
    name.as_deref().unwrap_or(UNNAMED).chars().take(MAX_NAME_CHARS).collect::<String>().into()
}
