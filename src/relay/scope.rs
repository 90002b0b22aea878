//! Which instance of a server an agent reaches.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use http::StatusCode;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Hub;
use super::agent::Agent;
use super::outcome::Failure;
use super::peer::PeerKind;
use crate::config::{Config, Place, Scope, Server};
use crate::model::{AgentName, InstanceKey, InstanceName, Reason, Refusal, ServerName, Text};
use crate::wire::era::capabilities;

/// The config's servers, under names that are ready for use in keys.
pub struct Roster {
    config: Arc<Config>,
    servers: BTreeMap<ServerName, Arc<Server>>,
}

impl Roster {
    pub fn of(config: Arc<Config>) -> Self {
        let servers = config.servers.iter().map(|(name, server)| (ServerName::new(name), server.clone())).collect();
        Self { config, servers }
    }
}

impl Hub {
    fn roster(&self) -> Arc<Roster> {
        let (config, mut roster) = (self.supervisor.config(), self.roster.lock());
        if !Arc::ptr_eq(&roster.config, &config) {
            *roster = Arc::new(Roster::of(config));
        }
        roster.clone()
    }

    /// What a legacy server is told that its client can do.
    pub fn capabilities_for(&self, key: &InstanceKey) -> serde_json::Value {
        let hello = self.owners.of(key).and_then(|owner| owner.hello());
        let own = hello.and_then(|hello| serde_json::from_str(&hello.capabilities).ok());
        own.unwrap_or_else(|| capabilities::of_unknown_agent(self.is_private(key)))
    }

    pub fn is_private(&self, key: &InstanceKey) -> bool {
        self.roster().servers.get(&key.server).is_some_and(|server| server.scope == Scope::Client)
    }
}

/// An instance, and how to start it.
#[derive(Clone)]
pub struct Target {
    pub key: InstanceKey,
    pub place: Place,
    pub settings: Arc<Server>,
}

/// An agent's workspace, as it resolved under these roots.
#[derive(Debug, Serialize, Deserialize)]
pub struct Workspace {
    roots: Vec<PathBuf>,
    found: Result<(Arc<Path>, InstanceName), String>,
}

pub fn no_such_server(name: &ServerName) -> String {
    format!("No server is named {name}. `mcpwarden status` lists the servers.")
}

impl Agent {
    /// The instance behind an endpoint of one server. `None` on the fleet's.
    pub fn sole_target(self: &Arc<Self>) -> Option<Result<Target, Failure>> {
        self.info.server.as_ref().map(|server| self.target(server.as_str()))
    }

    pub fn target(self: &Arc<Self>, server: &str) -> Result<Target, Failure> {
        let roster = self.hub.roster();
        let (name, settings) = roster.servers.get_key_value(server).ok_or_else(|| {
            let server = ServerName::new(server);
            Refusal::new(Reason::Unavailable, server.clone(), no_such_server(&server))
        })?;
        self.instance_of(name, settings)
    }

    /// Every enabled server that it can reach, in order of name.
    pub fn targets(self: &Arc<Self>) -> Vec<Target> {
        let roster = self.hub.roster();
        let in_view = roster.servers.iter().filter(|(name, settings)| settings.enabled && self.sees(name.as_str()));
        in_view.filter_map(|(name, settings)| self.instance_of(name, settings).ok()).collect()
    }

    pub fn sees(&self, server: &str) -> bool {
        self.info.server.as_ref().is_none_or(|own| own.as_str() == server)
    }

    fn instance_of(self: &Arc<Self>, server: &ServerName, settings: &Arc<Server>) -> Result<Target, Failure> {
        let (scope, place) = match settings.scope {
            Scope::Shared => (None, Place::default()),
            Scope::Workspace => {
                let (path, label) = self.workspace(server.as_str())?;
                (Some(label), Place { workspace: Some(crate::model::Workspace::new(path)), ..Place::default() })
            }
            Scope::Client => {
                let workspace = self
                    .found_workspace()
                    .and_then(|found| Some(crate::model::Workspace::new(&found.found.as_ref().ok()?.0)));
                let folder = self.info.folder.as_deref().map(Arc::from);
                (
                    Some(self.private_scope(server.as_str())?),
                    Place { workspace, folder, connected: self.is_connected() },
                )
            }
        };
        Ok(Target { key: InstanceKey { server: server.clone(), scope }, place, settings: settings.clone() })
    }

    fn private_scope(self: &Arc<Self>, server: &str) -> Result<InstanceName, Failure> {
        let mut state = self.state.lock();
        if let Some(scope) = &state.facts.scope {
            return Ok(scope.clone());
        }
        let scope = InstanceName::from(match &self.info.name {
            _ if self.is_connected() => {
                format!("{}#{}", state.facts.name.as_ref().map_or("", AgentName::as_str), self.number)
            }
            // So that no name can be taken for a connected agent's key.
            Some(name) => name.as_str().replace('%', "%25").replace('#', "%23"),
            None => {
                let message = format!("Server {server} is private to each agent. Add ?agent=NAME to the URL.");
                return Err(Failure::invalid(message).with_status(StatusCode::BAD_REQUEST));
            }
        });
        state.facts.scope = Some(scope.clone());
        drop(state);
        self.hub.owners.insert(&scope, self);
        Ok(scope)
    }

    fn found_workspace(&self) -> Option<Arc<Workspace>> {
        self.state.lock().facts.workspace.clone()
    }

    fn workspace(&self, server: &str) -> Result<(Arc<Path>, InstanceName), Failure> {
        let workspace = self.found_workspace().ok_or_else(|| {
            let remedy = "Add ?workspace=PATH to the URL, or run `mcpwarden connect` in a repository";
            Failure::invalid(format!("Server {server} runs once for each workspace. {remedy}."))
                .with_status(StatusCode::BAD_REQUEST)
        })?;
        workspace.found.clone().map_err(forbidden)
    }

    /// Resolves its workspace. `connect` offers one unasked, so a bad one of those matters only when it is needed.
    pub async fn locate(&self) -> Result<(), Failure> {
        let (Some(path), config) = (&self.info.workspace, self.hub.supervisor.config()) else { return Ok(()) };
        let (roots, is_offered) = (&config.gateway.workspace_roots, self.info.kind == PeerKind::Connect);
        let holds = |known: &Arc<Workspace>| known.roots == *roots && (is_offered || known.found.is_ok());
        if self.found_workspace().is_some_and(|known| holds(&known)) {
            return Ok(());
        }
        let (path, owned_roots) = (path.clone(), roots.clone());
        let found = tokio::task::spawn_blocking(move || resolve(&path, &owned_roots)).await;
        let found = found.unwrap_or_else(|error| Err(error.to_string()));
        let refusal = found.as_ref().err().filter(|_| !is_offered).cloned();
        self.state.lock().facts.workspace = Some(Arc::new(Workspace { roots: roots.clone(), found }));
        refusal.map_or(Ok(()), |why| Err(forbidden(why)))
    }
}

fn forbidden(why: String) -> Failure {
    Failure::invalid(why).with_status(StatusCode::FORBIDDEN)
}

/// One sentence for every failure, so that an agent learns nothing of what exists outside the roots.
fn resolve(path: &Path, roots: &[PathBuf]) -> Result<(Arc<Path>, InstanceName), String> {
    let is_inside = |real: &Path| roots.iter().any(|root| root.canonicalize().is_ok_and(|root| real.starts_with(root)));
    let real = path.canonicalize().ok().filter(|real| path.is_absolute() && real.is_dir() && is_inside(real));
    // The label is the instance's key, so two folders must not come to share one.
    match real.filter(|real| real.to_str().is_some()) {
        Some(real) => Ok((real.as_path().into(), crate::model::Workspace::new(real).instance_name())),
        None => {
            let (name, remedy) = (Text::new(path.to_string_lossy()), "Give its full path, or add a root in [gateway]");
            Err(format!("The workspace {name} is not a folder inside workspace_roots. {remedy}."))
        }
    }
}

/// The connected agents that have private instances, by the key of those.
#[derive(Default)]
pub struct Owners(Mutex<HashMap<InstanceName, Weak<Agent>>>);

impl Owners {
    pub fn insert(&self, scope: &InstanceName, agent: &Arc<Agent>) {
        if agent.is_connected() {
            self.0.lock().insert(scope.clone(), Arc::downgrade(agent));
        }
    }

    pub fn remove(&self, scope: &InstanceName) {
        self.0.lock().remove(scope);
    }

    pub fn of(&self, key: &InstanceKey) -> Option<Arc<Agent>> {
        self.0.lock().get(key.scope.as_ref()?)?.upgrade()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workspace_must_really_lie_inside_a_root() {
        let folder = tempfile::tempdir().unwrap();
        let base = folder.path().canonicalize().unwrap();
        ["root/tree", "root-sibling"].iter().for_each(|name| std::fs::create_dir_all(base.join(name)).unwrap());
        std::os::unix::fs::symlink(base.join("root-sibling"), base.join("root/out")).unwrap();
        std::os::unix::fs::symlink(base.join("root/tree"), base.join("in")).unwrap();
        let found = |name: &str| resolve(&base.join(name), &[base.join("root")]).map(|(path, _)| path);
        assert_eq!(found("in").unwrap().as_ref(), base.join("root/tree"));
        for name in ["root/out", "root/../root-sibling", "root-sibling", "root/missing"] {
            assert!(found(name).unwrap_err().contains(name), "{name}");
        }
    }
}
