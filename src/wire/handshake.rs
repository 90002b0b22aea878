use bytes::Bytes;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Era {
    /// Revisions up to 2025-11-25, which open with `initialize`.
    Legacy,
    /// Revision 2026-07-28, in which every request describes its sender.
    Modern,
}

/// What a server said about itself when its link opened.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Handshake {
    pub era: Era,
    pub version: String,
    /// The `initialize` or `server/discover` result, as the server wrote it.
    #[serde(with = "super::saved_bytes")]
    pub result: Bytes,
}
