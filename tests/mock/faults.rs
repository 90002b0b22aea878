use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

/// The file NAME.faults holds these as JSON. In a list of methods, "*" is every method.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Faults {
    // These four are read once, at the start.
    pub stderr: String,
    pub start_delay_ms: u64,
    pub exit_at_start: Option<i32>,
    /// The mock outlives SIGTERM and the end of stdin.
    pub stubborn: bool,

    /// These methods get no answer.
    pub ignore: Vec<String>,
    /// These methods make it exit with status 3.
    pub crash_on: Vec<String>,
    /// Each of these replaces its own result for a method.
    pub results: BTreeMap<String, Value>,
    /// It reads no more of stdin after the next message.
    pub stop_reading: bool,
    /// It answers with this legacy revision, in place of the one asked for.
    pub version: Option<String>,
    /// It sends `roots/list` as soon as its client is initialized.
    pub asks_for_roots: bool,
    pub page_size: Option<usize>,
    pub extra_tools: Vec<Value>,
    /// Every page of tools has a new cursor.
    pub endless_tools: bool,

    /// It answers every HTTP request with this status, these headers and this body.
    pub http_status: Option<u16>,
    pub http_headers: BTreeMap<String, String>,
    pub http_body: String,
    /// It answers 401 to any other `Authorization`.
    pub authorization: Option<String>,
    /// Changing this forgets every session.
    pub session_epoch: u32,
    /// The HTTP reply to these methods is a stream that ends with nothing in it.
    pub cut_stream: Vec<String>,
}

pub fn includes_method(methods: &[String], method: &str) -> bool {
    methods.iter().any(|name| name == "*" || name == method)
}
