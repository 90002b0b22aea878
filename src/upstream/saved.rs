//! What links hand over in an upgrade. Like every saved form, these may gain optional fields and never change.

use serde::{Deserialize, Serialize};
use url::Url;

use super::probe::PingSupport;
use crate::sys::descriptors::Slot;
use crate::wire::saved::{SavedBytes, SavedHandshake, SavedLineFramer, saved_enum};

/// Only a stdio link is saved whole. A remote one is opened again.
#[derive(Debug, Serialize, Deserialize)]
pub struct SavedLink {
    pub(super) stdio: SavedStdio,
    pub(super) unwritten: SavedBytes,
    /// Nobody will wait for these requests after the upgrade, so they are then cancelled. Most are subscriptions.
    pub(super) abandoned: Vec<u64>,
    pub(super) next_id: u64,
    pub(super) handshake: SavedHandshake,
    pub(super) ping: SavedPingSupport,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedStdio {
    pub stdin: Slot,
    pub stdout: Slot,
    pub framer: SavedLineFramer,
}

saved_enum!(SavedPingSupport for PingSupport { Unknown = "unknown", Answered = "answered", Ignored = "ignored" });

/// A legacy HTTP session outlives its connections, so after an upgrade the server still has our state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedSession {
    pub(super) id: String,
    pub(super) origin: Url,
    pub(super) next_id: u64,
    pub(super) handshake: SavedHandshake,
    /// A balancer finds the replica that has the session by these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) cookies: Vec<SavedCookie>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedCookie {
    pub(super) origin: Url,
    pub(super) path: String,
    pub(super) name: String,
    pub(super) value: String,
    /// This is in seconds since the Unix epoch.
    pub(super) expires_at: Option<i64>,
}
