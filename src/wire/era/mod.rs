//! All that differs between the legacy revisions of MCP and the modern one.

pub mod capabilities;
pub mod headers;
mod method;
pub mod translate;

use http::StatusCode;
use serde::{Deserialize, Serialize};

pub use method::{ListKind, Method};

use super::{Era, Field, Message, json};

pub const MODERN_VERSION: &str = "2026-07-28";
pub const LATEST_LEGACY_VERSION: &str = "2025-11-25";
/// This is the only revision that has batches.
pub const BATCHING_VERSION: &str = "2025-03-26";
pub const LEGACY_VERSIONS: [&str; 4] = [LATEST_LEGACY_VERSION, "2025-06-18", BATCHING_VERSION, "2024-11-05"];

pub mod code {
    pub const PARSE_ERROR: i64 = -32700;
    pub const INVALID_REQUEST: i64 = -32600;
    pub const METHOD_NOT_FOUND: i64 = -32601;
    pub const INVALID_PARAMS: i64 = -32602;
    pub const INTERNAL_ERROR: i64 = -32603;
    /// Only the legacy revisions define this code.
    pub const RESOURCE_NOT_FOUND: i64 = -32002;
    /// Only the legacy revisions define this code.
    pub const URL_ELICITATION_REQUIRED: i64 = -32042;
    pub const HEADER_MISMATCH: i64 = -32020;
    pub const MISSING_CAPABILITY: i64 = -32021;
    pub const UNSUPPORTED_VERSION: i64 = -32022;
}

pub fn legacy_version(name: &str) -> Option<&'static str> {
    LEGACY_VERSIONS.into_iter().find(|&version| version == name)
}

/// A message is modern if it names its own protocol version, as each modern request does.
pub fn is_modern(message: &Message) -> bool {
    message.get(Field::ProtocolVersion).is_some()
}

/// Gives the HTTP status for a JSON-RPC error. A legacy agent would take a 404 for a lost session, so it always gets
/// 200.
pub fn status_of(code: i64, agent: Era) -> StatusCode {
    match (agent, code) {
        (Era::Modern, code::METHOD_NOT_FOUND) => StatusCode::NOT_FOUND,
        (Era::Modern, code::HEADER_MISMATCH | code::MISSING_CAPABILITY | code::UNSUPPORTED_VERSION) => {
            StatusCode::BAD_REQUEST
        }
        _ => StatusCode::OK,
    }
}

pub fn resource_not_found(agent: Era) -> i64 {
    match agent {
        Era::Legacy => code::RESOURCE_NOT_FOUND,
        Era::Modern => code::INVALID_PARAMS,
    }
}

/// Mirrors the `resultType` of a modern result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ResultType {
    /// A result whose type is missing or unknown also counts as complete.
    Complete,
    InputRequired,
    Task,
}

impl ResultType {
    pub fn of(reply: &Message) -> Self {
        match reply.text(Field::ResultType).as_deref() {
            Some("input_required") => Self::InputRequired,
            Some("task") => Self::Task,
            _ => Self::Complete,
        }
    }
}

/// Orders log messages from the least severe to the most. Its JSON form is the one that MCP defines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Debug,
    Info,
    Notice,
    Warning,
    Error,
    Critical,
    Alert,
    Emergency,
}

impl Level {
    pub fn parse(raw: &[u8]) -> Option<Self> {
        serde_json::from_slice(raw).ok()
    }

    /// Reads the `level` in a message's parameters.
    pub fn of(message: &Message) -> Option<Self> {
        Self::parse(json::member(message.get(Field::Params)?, "level")?)
    }

    pub fn to_json(self) -> String {
        serde_json::json!(self).to_string()
    }
}
