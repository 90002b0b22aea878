//! Decides which instance of a server an agent reaches, and what a private instance is given of its agent.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use http::StatusCode;
use parking_lot::Mutex;

use super::agent::Agent;
use super::error::{RelayError, Result};
use super::profile::{PeerKind, Profile};
use super::workspace::ResolvedWorkspace;
use crate::catalog::Item;
use crate::config::{Config, Place, Scope, Server};
use crate::model::{AgentName, InstanceKey, InstanceName, Moment, Reason, Refusal, ServerName, Workspace};
use crate::supervisor::Handle;
use crate::sys::throttle::Throttle;
use crate::wire::era::capabilities;

/// The capabilities of this many stateless agents are remembered. Each new HTTP connection tells them again.
const MAX_STATELESS_OWNERS: usize = 256;
const LEFT_OUT_EVENT_GAP: Duration = Duration::from_secs(60 * 60);

/// An instance, with all that is needed to start it.
#[derive(Clone)]
pub struct Target {
    pub key: InstanceKey,
    pub place: Place,
    pub settings: Arc<Server>,
}

/// Where a call goes, and what its subject is called there.
pub struct Route {
    pub target: Target,
    /// This is the tool or prompt, if its server has listed it.
    pub item: Option<Arc<Item>>,
    /// This is the server's own name for the tool, prompt, resource or task, where the agent knows another.
    pub subject: Option<Arc<str>>,
}

impl Route {
    pub fn to(target: Target) -> Self {
        Self { target, item: None, subject: None }
    }
}

pub struct Targets {
    supervisor: Handle,
    servers: Mutex<Arc<Servers>>,
    /// The connected agents that have private instances are found here by the name of those instances.
    owners: Mutex<HashMap<InstanceName, Weak<Agent>>>,
    /// These are the capabilities of the agents that are known only by a name in their URL. The newest comes first.
    stateless_owners: Mutex<VecDeque<(InstanceName, Arc<str>)>>,
    left_out_events: Mutex<HashMap<ServerName, Throttle>>,
}

/// One config's servers, under names that a call can put in a key without allocating.
struct Servers {
    config: Arc<Config>,
    by_name: BTreeMap<ServerName, Arc<Server>>,
}

impl Servers {
    fn of(config: Arc<Config>) -> Arc<Self> {
        let by_name = config.servers.iter().map(|(name, server)| (ServerName::new(name), server.clone())).collect();
        Arc::new(Self { config, by_name })
    }
}

pub fn no_such_server(name: &ServerName) -> String {
    format!("No server is named {name}. `mcpwarden status` lists the servers.")
}

impl Targets {
    pub fn new(supervisor: Handle) -> Self {
        Self {
            servers: Mutex::new(Servers::of(supervisor.config())),
            owners: Mutex::default(),
            stateless_owners: Mutex::default(),
            left_out_events: Mutex::default(),
            supervisor,
        }
    }

    /// Gives the instance behind the endpoint of a single server, or `None` on the fleet's endpoint.
    pub fn sole(&self, agent: &Arc<Agent>) -> Result<Option<Target>> {
        agent.info.server.as_ref().map(|server| self.named(agent, server.as_str())).transpose()
    }

    pub fn named(&self, agent: &Arc<Agent>, server: &str) -> Result<Target> {
        let servers = self.servers();
        let (name, settings) = servers.by_name.get_key_value(server).ok_or_else(|| {
            let server = ServerName::new(server);
            Refusal::new(Reason::Unavailable, server.clone(), no_such_server(&server))
        })?;
        self.target(agent, name, settings)
    }

    /// Gives every enabled server that the agent can reach, in order of name.
    pub fn all(&self, agent: &Arc<Agent>) -> Vec<Target> {
        let servers = self.servers();
        let seen = servers.by_name.iter().filter(|(name, settings)| settings.enabled && agent.sees(name.as_str()));
        seen.filter_map(|(name, settings)| self.target(agent, name, settings).ok()).collect()
    }

    pub fn is_private(&self, key: &InstanceKey) -> bool {
        self.servers().by_name.get(&key.server).is_some_and(|server| server.scope == Scope::Client)
    }

    /// Gives the connected agent that an instance is private to.
    pub fn owner(&self, key: &InstanceKey) -> Option<Arc<Agent>> {
        self.owners.lock().get(key.scope.as_ref()?)?.upgrade()
    }

    pub fn add_owner(&self, name: InstanceName, agent: &Arc<Agent>) {
        if agent.is_connected() {
            self.owners.lock().insert(name, Arc::downgrade(agent));
        } else if let Some(capabilities) = agent.profile(|profile| profile.capabilities()) {
            let mut owners = self.stateless_owners.lock();
            owners.retain(|(known, _)| *known != name);
            owners.push_front((name, capabilities));
            owners.truncate(MAX_STATELESS_OWNERS);
        }
    }

    pub fn remove_owner(&self, name: &InstanceName) {
        self.owners.lock().remove(name);
    }

    /// Gives the client capabilities that a legacy server is told of in its handshake.
    pub fn capabilities_for(&self, key: &InstanceKey) -> serde_json::Value {
        let is_private = self.is_private(key);
        let declared = if is_private { self.owners_capabilities(key) } else { None };
        let own = declared.and_then(|declared| serde_json::from_str(&declared).ok());
        own.unwrap_or_else(|| capabilities::of_unknown_agent(is_private))
    }

    fn owners_capabilities(&self, key: &InstanceKey) -> Option<Arc<str>> {
        if let Some(owner) = self.owner(key) {
            return owner.profile(|profile| profile.capabilities());
        }
        let owners = self.stateless_owners.lock();
        owners.iter().find(|(name, _)| Some(name) == key.scope.as_ref()).map(|(_, declared)| declared.clone())
    }

    /// Gives the enabled private servers, except those that it has given lately.
    pub fn newly_left_out(&self, now: Moment) -> Vec<ServerName> {
        let servers = self.servers();
        let mut events = self.left_out_events.lock();
        events.retain(|name, _| servers.by_name.contains_key(name));
        let private = servers.by_name.iter().filter(|(_, server)| server.enabled && server.scope == Scope::Client);
        let names = private.map(|(name, _)| name.clone());
        names.filter(|name| events.entry(name.clone()).or_default().admits(now, LEFT_OUT_EVENT_GAP)).collect()
    }

    /// Checks the agent's workspace, unless that was done under the same roots.
    /// `connect` offers a workspace unasked, so a bad one from it is an error only when a server needs it.
    pub async fn resolve_workspace(&self, agent: &Agent) -> Result<()> {
        let Some(path) = &agent.info.workspace else { return Ok(()) };
        let config = self.supervisor.config();
        let roots = &config.gateway.workspace_roots;
        let is_offered = agent.info.kind == PeerKind::Connect;
        if resolved_workspace(agent).is_some_and(|known| known.roots == *roots && (is_offered || known.found.is_ok())) {
            return Ok(());
        }
        let resolved = Arc::new(ResolvedWorkspace::of(path, roots).await);
        agent.profile(|profile| profile.workspace = Some(resolved.clone()));
        let Err(why) = &resolved.found else { return Ok(()) };
        log::debug!("{agent} has no usable workspace: {why}");
        if is_offered { Ok(()) } else { Err(forbidden(why.clone())) }
    }

    fn servers(&self) -> Arc<Servers> {
        let config = self.supervisor.config();
        let mut servers = self.servers.lock();
        if !Arc::ptr_eq(&servers.config, &config) {
            *servers = Servers::of(config);
        }
        servers.clone()
    }

    fn target(&self, agent: &Arc<Agent>, server: &ServerName, settings: &Arc<Server>) -> Result<Target> {
        let (scope, place) = match settings.scope {
            Scope::Shared => (None, Place::default()),
            Scope::Workspace => {
                let (workspace, name) = required_workspace(agent, server)?;
                (Some(name), Place { workspace: Some(workspace), ..Place::default() })
            }
            Scope::Client => (Some(self.private_name(agent, server)?), private_place(agent)),
        };
        Ok(Target { key: InstanceKey { server: server.clone(), scope }, place, settings: settings.clone() })
    }

    fn private_name(&self, agent: &Arc<Agent>, server: &ServerName) -> Result<InstanceName> {
        if let Some(name) = agent.profile(|profile| profile.private_name.clone()) {
            return Ok(name);
        }
        let Some(name) = agent.profile(|profile| choose_private_name(agent, profile)) else {
            let message = format!("Server {server} is private to each agent. Add ?agent=NAME to the URL.");
            return Err(RelayError::invalid(message).with_status(StatusCode::BAD_REQUEST));
        };
        log::debug!("the private instances of {agent} are named {name}");
        self.add_owner(name.clone(), agent);
        Ok(name)
    }
}

/// An agent that has neither a connection nor a name cannot be recognised again, so it gets no private instance.
fn choose_private_name(agent: &Agent, profile: &mut Profile) -> Option<InstanceName> {
    let name = if agent.is_connected() {
        format!("{}#{}", profile.name.as_ref().map_or("", AgentName::as_str), agent.number)
    } else {
        // The escapes keep a chosen name from passing for that of a connected agent.
        agent.info.name.as_ref()?.as_str().replace('%', "%25").replace('#', "%23")
    };
    Some(profile.private_name.insert(name.into()).clone())
}

/// Gives all that a private instance is started with that comes from its agent.
fn private_place(agent: &Agent) -> Place {
    let workspace = match &agent.info.workspace {
        Some(named) if agent.info.names_workspace => Some(Workspace::new(named.clone())),
        _ => resolved_workspace(agent).and_then(|resolved| Some(resolved.found.as_ref().ok()?.0.clone())),
    };
    Place {
        workspace,
        environment: agent.info.environment.clone(),
        folder: agent.info.folder.as_deref().map(Arc::from),
        connected: agent.is_connected(),
    }
}

fn resolved_workspace(agent: &Agent) -> Option<Arc<ResolvedWorkspace>> {
    agent.profile(|profile| profile.workspace.clone())
}

fn required_workspace(agent: &Agent, server: &ServerName) -> Result<(Workspace, InstanceName)> {
    let resolved = resolved_workspace(agent).ok_or_else(|| {
        let remedy = "Add ?workspace=PATH to the URL, or run `mcpwarden connect` in a repository";
        RelayError::invalid(format!("Server {server} runs once for each workspace. {remedy}."))
            .with_status(StatusCode::BAD_REQUEST)
    })?;
    resolved.found.clone().map_err(forbidden)
}

fn forbidden(why: String) -> RelayError {
    RelayError::invalid(why).with_status(StatusCode::FORBIDDEN)
}
