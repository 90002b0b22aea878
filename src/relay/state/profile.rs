//! The plain facts about an agent: how it reached us, and what it has said of itself since.

use std::path::PathBuf;
use std::sync::Arc;

use super::workspace::ResolvedWorkspace;
use crate::model::{AgentName, InstanceName, ServerName};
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
            kind: match saved.kind {
                SavedPeerKind::Connect => PeerKind::Connect,
                SavedPeerKind::Session => PeerKind::Session,
                SavedPeerKind::Stateless => PeerKind::Stateless,
            },
        }
    }
}

impl Profile {
    pub fn save(&self) -> SavedProfile {
        let save_hello = |hello: &Hello| SavedHello {
            version: hello.version.clone(),
            info: hello.info.clone(),
            capabilities: hello.capabilities.clone(),
        };
        SavedProfile {
            name: self.name.as_ref().map(|name| name.as_str().into()),
            hello: self.hello.as_deref().map(save_hello),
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
            level: saved.level.and_then(|word| Level::parse(json::quote(&word).as_bytes())),
            has_listed: saved.has_listed,
            private_name: saved.scope.map(Into::into),
            workspace: saved.workspace.map(ResolvedWorkspace::restore).map(Arc::new),
        }
    }
}
