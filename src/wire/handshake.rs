//! The two eras of MCP, and the result of a handshake in either.

use bytes::Bytes;

use super::Field;
use super::object::at;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Era {
    /// Revisions up to 2025-11-25 open with `initialize`.
    Legacy,
    /// In revision 2026-07-28 every request describes its sender.
    Modern,
}

/// Records what a server said about itself when its link opened.
#[derive(Clone, Debug, PartialEq)]
pub struct Handshake {
    pub era: Era,
    pub version: String,
    /// This is the result of `initialize` or `server/discover`, exactly as the server wrote it.
    pub result: Bytes,
}

impl Handshake {
    /// Gives the raw object that holds the server's name and version.
    pub fn server_info(&self) -> Option<&[u8]> {
        at(&self.result, &["serverInfo"]).or_else(|| at(&self.result, &["_meta", Field::ServerInfo.key()]))
    }
}
