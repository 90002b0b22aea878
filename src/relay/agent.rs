//! What we know of one agent for as long as it stays.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Hub;
use super::intake::Request;
use super::mailbox::Mailbox;
use super::peer::{PeerInfo, PeerKind};
use super::scope::Workspace;
use crate::model::{AgentName, InstanceName};
use crate::supervisor::AgentGuard;
use crate::wire::era::Level;
use crate::wire::json;
use crate::wire::object::text_at;

const MAX_NAME_CHARS: usize = 64;
const UNNAMED: &str = "unnamed";

pub struct Agent {
    pub hub: Arc<Hub>,
    pub number: u64,
    pub info: PeerInfo,
    pub state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    pub facts: Facts,
    /// What belongs to no request.
    pub notifications: Arc<Mailbox>,
    /// Those that `notifications/cancelled` can reach.
    pub requests: Vec<Arc<Request>>,
    connection: Option<AgentGuard>,
    /// The client info behind `facts.name`, since a stateless peer may carry several clients' requests.
    named_from: Option<Box<[u8]>>,
}

/// All that outlasts an upgrade.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    pub name: Option<AgentName>,
    pub hello: Option<Arc<Hello>>,
    pub level: Option<Level>,
    pub has_listed: bool,
    /// The key of its private instances, once it has needed one.
    pub scope: Option<InstanceName>,
    pub workspace: Option<Arc<Workspace>>,
}

/// What a legacy agent said in `initialize`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub version: String,
    pub info: Option<String>,
    pub capabilities: String,
}

impl Agent {
    pub fn is_connected(&self) -> bool {
        self.info.kind != PeerKind::Stateless
    }

    pub fn sees_fleet(&self) -> bool {
        self.info.server.is_none()
    }

    /// The name that it was given, or else the one in its client info.
    pub fn name(&self, client_info: Option<&[u8]>) -> AgentName {
        let mut state = self.state.lock();
        let is_settled = self.is_connected() || self.info.name.is_some() || state.named_from.as_deref() == client_info;
        if let Some(name) = state.facts.name.as_ref().filter(|_| is_settled) {
            return name.clone();
        }
        let name = self.info.name.clone().unwrap_or_else(|| name_in(client_info));
        state.facts.name = Some(name.clone());
        state.named_from = client_info.filter(|_| !self.is_connected()).map(Box::from);
        drop(state);
        self.count_connection();
        name
    }

    pub fn count_connection(&self) {
        let name = self.state.lock().facts.name.clone().filter(|_| self.is_connected());
        if let Some(connection) = name.map(|name| self.hub.supervisor.agent(name)) {
            self.state.lock().connection = Some(connection);
        }
    }

    pub fn hello(&self) -> Option<Arc<Hello>> {
        self.state.lock().facts.hello.clone()
    }

    /// What a legacy agent has said for all its requests.
    pub fn session(&self) -> (Option<Arc<Hello>>, Option<Level>) {
        let facts = &self.state.lock().facts;
        (facts.hello.clone(), facts.level)
    }

    pub fn notifications(&self) -> Arc<Mailbox> {
        self.state.lock().notifications.clone()
    }

    pub fn forget(&self, request: &Arc<Request>) {
        if self.is_connected() {
            self.state.lock().requests.retain(|other| !Arc::ptr_eq(other, request));
        }
    }

    pub fn cancel(&self, id: &[u8]) {
        for request in self.state.lock().requests.iter().filter(|request| is_same_id(request.id(), id)) {
            request.mailbox.close();
        }
        self.hub.watchers.cancel(self, id);
    }

    pub fn leave(&self) {
        if !self.is_connected() {
            return;
        }
        let mut state = self.state.lock();
        let (requests, scope) = (std::mem::take(&mut state.requests), state.facts.scope.clone());
        let _connection = state.connection.take();
        state.notifications.close();
        drop(state);
        requests.iter().for_each(|request| request.mailbox.close());
        self.hub.watchers.agent_left(self);
        self.hub.questions.agent_left(self);
        self.hub.parked.agent_left(self);
        self.hub.tasks.agent_left(self);
        if let Some(scope) = scope {
            self.hub.owners.remove(&scope);
            self.hub.supervisor.agent_left(&scope);
        }
    }
}

fn name_in(client_info: Option<&[u8]>) -> AgentName {
    let name = client_info.and_then(|info| text_at(info, &["name"])).filter(|name| !name.is_empty());
    name.as_deref().unwrap_or(UNNAMED).chars().take(MAX_NAME_CHARS).collect::<String>().into()
}

/// A string can be written in more than one way.
pub fn is_same_id(one: &[u8], other: &[u8]) -> bool {
    one == other || json::string(one).is_some_and(|text| Some(text) == json::string(other))
}
