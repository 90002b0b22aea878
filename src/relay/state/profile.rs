//! The plain facts about an agent: how it reached us, and what it has said of itself since.

use std::path::PathBuf;
use std::sync::Arc;

use super::workspace::ResolvedWorkspace;
use crate::model::{AgentEnvironment, AgentName, InstanceName, ServerName};
use crate::relay::saved::{SavedHello, SavedPeerInfo, SavedPeerKind, SavedProfile};
use crate::wire::era::Level;
use crate::wire::json;

/// What the gateway knows of an agent before its first message.
#[derive(Clone, Debug, PartialEq)]
pub struct PeerInfo {
    /// An agent that names no server sees the whole fleet.
    pub server: Option<ServerName>,
    pub name: Option<AgentName>,
    /// This is the path as the agent gave it, which has not been checked yet.
    pub workspace: Option<PathBuf>,
    /// The agent's private servers run in this folder.
    pub folder: Option<PathBuf>,
    /// An agent of our own account named its workspace, so its private servers take that as given.
    pub names_workspace: bool,
    /// Only a `connect` of our own account has this.
    pub environment: Option<Arc<AgentEnvironment>>,
    pub kind: PeerKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PeerKind {
    /// The agent runs `mcpwarden connect`.
    Connect,
    /// The agent is a legacy one with a session over HTTP.
    Session,
    /// The agent sends modern requests over HTTP, each of which stands alone.
    Stateless,
}

/// What we have learnt of an agent from its messages. All of it crosses an upgrade.
#[derive(Debug, Default)]
pub struct Profile {
    pub name: Option<AgentName>,
    pub hello: Option<Arc<Hello>>,
    /// A legacy agent has sent `initialize`, and has not yet shown that it has the reply.
    pub awaits_initialized: bool,
    /// These came in the agent's first modern request, as raw JSON.
    pub first_capabilities: Option<Arc<str>>,
    /// A legacy agent has asked for logs of this level and above.
    pub level: Option<Level>,
    pub has_listed: bool,
    /// The name of its private instances is chosen when it first needs one.
    pub private_name: Option<InstanceName>,
    pub workspace: Option<Arc<ResolvedWorkspace>>,
}

/// What a legacy agent said in `initialize`. Its info and capabilities are raw JSON.
#[derive(Debug)]
pub struct Hello {
    pub version: String,
    pub info: Option<String>,
    pub capabilities: String,
}

impl PeerInfo {
    pub(super) fn save(&self) -> SavedPeerInfo {
        SavedPeerInfo {
            server: self.server.as_ref().map(|server| server.as_str().into()),
            name: self.name.as_ref().map(|name| name.as_str().into()),
            workspace: self.workspace.clone(),
            folder: self.folder.clone(),
            names_workspace: self.names_workspace,
            environment: self.environment.as_deref().cloned(),
            kind: match self.kind {
                PeerKind::Connect => SavedPeerKind::Connect,
                PeerKind::Session => SavedPeerKind::Session,
                PeerKind::Stateless => SavedPeerKind::Stateless,
            },
        }
    }

    pub(super) fn restore(saved: SavedPeerInfo) -> Self {
        Self {
            server: saved.server.map(Into::into),
            name: saved.name.map(Into::into),
            workspace: saved.workspace,
            folder: saved.folder,
            names_workspace: saved.names_workspace,
            environment: saved.environment.map(Arc::new),
            kind: match saved.kind {
                SavedPeerKind::Connect => PeerKind::Connect,
                SavedPeerKind::Session => PeerKind::Session,
                SavedPeerKind::Stateless => PeerKind::Stateless,
            },
        }
    }
}

impl Profile {
    /// Gives the capabilities that the agent's private servers are told of, as raw JSON.
    pub fn capabilities(&self) -> Option<Arc<str>> {
        self.hello.as_ref().map(|hello| hello.capabilities.as_str().into()).or_else(|| self.first_capabilities.clone())
    }

    /// Tells whether the agent can be sent a request that belongs to none of its calls.
    pub fn takes_requests(&self) -> bool {
        self.hello.is_some() && !self.awaits_initialized
    }

    pub fn save(&self) -> SavedProfile {
        let save_hello = |hello: &Hello| SavedHello {
            version: hello.version.clone(),
            info: hello.info.clone(),
            capabilities: hello.capabilities.clone(),
        };
        SavedProfile {
            name: self.name.as_ref().map(|name| name.as_str().into()),
            hello: self.hello.as_deref().map(save_hello),
            awaits_initialized: self.awaits_initialized,
            first_capabilities: self.first_capabilities.as_deref().map(Into::into),
            level: self.level.and_then(|level| json::string(level.to_json().as_bytes()).map(String::from)),
            has_listed: self.has_listed,
            scope: self.private_name.as_ref().map(|name| name.as_str().into()),
            workspace: self.workspace.as_deref().map(ResolvedWorkspace::save),
        }
    }

    pub fn restore(saved: SavedProfile) -> Self {
        let restore_hello = |SavedHello { version, info, capabilities }| Hello { version, info, capabilities };
        Self {
            name: saved.name.map(Into::into),
            hello: saved.hello.map(restore_hello).map(Arc::new),
            awaits_initialized: saved.awaits_initialized,
            first_capabilities: saved.first_capabilities.map(Into::into),
            level: saved.level.and_then(|word| Level::parse(json::quote(&word).as_bytes())),
            has_listed: saved.has_listed,
            private_name: saved.scope.map(Into::into),
            workspace: saved.workspace.map(ResolvedWorkspace::restore).map(Arc::new),
        }
    }
}
