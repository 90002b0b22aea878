//! What the gateway hands over in an upgrade. Like every saved form, these may gain optional fields and never change.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::model::Moment;
use crate::relay::{self, SavedPeer};
use crate::sys::descriptors::Slot;
use crate::wire::saved::{SavedBytes, SavedFrame, SavedLineFramer};

#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub(super) relay: relay::Saved,
    pub(super) listeners: Vec<SavedListener>,
    pub(super) connections: Vec<SavedConnection>,
    pub(super) sessions: Vec<SavedSession>,
}

#[derive(Serialize, Deserialize)]
pub struct SavedListener {
    pub address: SavedAddress,
    pub socket: Slot,
}

#[derive(Serialize, Deserialize)]
pub enum SavedAddress {
    Tcp(SocketAddr),
    Unix { path: PathBuf, shared: bool },
}

#[derive(Serialize, Deserialize)]
pub enum SavedConnection {
    Http(SavedHttpConnection),
    Socket(Box<SavedSocketConnection>),
}

#[derive(Serialize, Deserialize)]
pub struct SavedHttpConnection {
    pub socket: Slot,
    pub unparsed: SavedBytes,
    pub exposed: bool,
    #[serde(rename = "known")]
    pub was_answered: bool,
}

#[derive(Serialize, Deserialize)]
pub struct SavedSocketConnection {
    pub socket: Slot,
    pub lines: SavedLineFramer,
    pub held: Vec<SavedFrame>,
    pub unsent: SavedBytes,
    /// There is no peer until the hello has come.
    pub peer: Option<SavedPeer>,
}

#[derive(Serialize, Deserialize)]
pub struct SavedSession {
    pub id: String,
    pub peer: SavedPeer,
    pub server: Option<String>,
    pub last_used: Moment,
    #[serde(rename = "tapes")]
    pub replay_buffers: Vec<SavedReplayBuffer>,
}

#[derive(Serialize, Deserialize)]
pub struct SavedReplayBuffer {
    #[serde(rename = "name")]
    pub stream_id: Option<u64>,
    pub state: SavedReplayState,
}

#[derive(Serialize, Deserialize)]
pub struct SavedReplayState {
    pub unread: Vec<SavedBytes>,
    pub read: Vec<SavedBytes>,
    pub unread_bytes: usize,
    pub read_bytes: usize,
    pub position: u64,
    pub ended: Option<Moment>,
    pub reader: u64,
}
