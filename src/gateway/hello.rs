//! The first line in each direction on the agents' socket. MCP's stdio transport follows it.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::model::{AgentName, Text};

/// Raised only for a change that an older side could not ignore.
pub const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    #[serde(rename = "mcpwarden")]
    pub version: u32,
    /// `None` is the whole fleet.
    pub server: Option<String>,
    pub name: Option<AgentName>,
    pub workspace: Option<PathBuf>,
    pub folder: Option<PathBuf>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    #[serde(rename = "mcpwarden")]
    pub version: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refused: Option<Text>,
    /// It was refused for a mistake in its command line.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub misuse: bool,
}

impl Welcome {
    pub(super) const ACCEPTING: Self = Self { version: VERSION, refused: None, misuse: false };

    pub(super) fn refusing(why: String) -> Self {
        Self { refused: Some(why.into()), ..Self::ACCEPTING }
    }

    pub(super) fn to_line(&self) -> String {
        serde_json::to_string(self).unwrap_or_default() + "\n"
    }
}
