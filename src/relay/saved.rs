//! The forms in which the relay's state crosses an upgrade.
//!
//! Released supervisors write this JSON, so a type here may gain fields with `#[serde(default)]` and never changes
//! otherwise. Each live type converts itself to and from its saved form.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::model::saved::SavedKey;
use crate::model::{AgentEnvironment, Moment};
use crate::wire::saved::{SavedBytes, SavedListKind};

/// The state that all agents share.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Saved {
    pub(super) counter: u64,
    pub(super) instances: Vec<SavedInstance>,
    pub(super) tasks: Vec<SavedTask>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedInstance {
    pub key: SavedKey,
    pub has_users: bool,
    /// Each is the fingerprint of an awaited retry, and the time until which it is awaited.
    pub retries: Vec<(u64, Moment)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedTask {
    /// This is the instance, and the id that it gave the task.
    pub key: (SavedKey, String),
    pub facts: SavedTaskDetails,
    pub has_ended: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedTaskDetails {
    pub number: u64,
    pub owner: Option<u64>,
    pub held_until: Moment,
    pub progress: Option<(u64, String)>,
}

/// One agent, which the gateway saves with its connection or session.
#[derive(Debug, Serialize, Deserialize)]
pub struct SavedPeer {
    pub(super) number: u64,
    pub(super) info: SavedPeerInfo,
    pub(super) facts: SavedProfile,
    pub(super) watchers: Vec<SavedWatcher>,
    pub(super) notifications: Vec<SavedBytes>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedPeerInfo {
    pub server: Option<String>,
    pub name: Option<String>,
    pub workspace: Option<PathBuf>,
    pub folder: Option<PathBuf>,
    #[serde(default)]
    pub names_workspace: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub environment: Option<AgentEnvironment>,
    pub kind: SavedPeerKind,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum SavedPeerKind {
    Connect,
    Session,
    Stateless,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedProfile {
    pub name: Option<String>,
    pub hello: Option<SavedHello>,
    pub awaits_initialized: bool,
    pub first_capabilities: Option<String>,
    /// This is the protocol's own word for the log level.
    pub level: Option<String>,
    pub has_listed: bool,
    pub scope: Option<String>,
    pub workspace: Option<SavedWorkspace>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedHello {
    pub version: String,
    pub info: Option<String>,
    pub capabilities: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedWorkspace {
    pub roots: Vec<PathBuf>,
    /// This is the real path with the name of its instances, or the reason why it was refused.
    pub found: Result<(PathBuf, String), String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedWatcher {
    pub number: u64,
    pub subscription: Option<String>,
    pub lists: Vec<SavedListKind>,
    /// Each is an instance, the server's URI for a watched resource, and the agent's URI for it.
    pub interests: Vec<(SavedKey, String, String)>,
    /// Each is an instance, and the filter that is forwarded to it.
    pub extensions: Vec<(SavedKey, String)>,
}
