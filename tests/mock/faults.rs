use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

/// What NAME.faults may hold. In a list of methods, "*" is every method.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Faults {
    // Read once, at the start.
    pub stderr: String,
    pub start_delay_ms: u64,
    pub exit_at_start: Option<i32>,
    /// Outlives SIGTERM and the end of stdin.
    pub stubborn: bool,

    /// Methods that get no answer.
    pub ignore: Vec<String>,
    /// Methods that make it exit with status 3.
    pub crash_on: Vec<String>,
    /// Results that replace its own, by method.
    pub results: BTreeMap<String, Value>,
    /// Reads no more of stdin after the next message.
    pub stop_reading: bool,
    /// The legacy revision that it answers with, in place of the one asked for.
    pub version: Option<String>,
    pub page_size: Option<usize>,
    pub extra_tools: Vec<Value>,
    /// Every page of tools has a new cursor.
    pub endless_tools: bool,

    /// Answers every HTTP request with this status and these headers.
    pub http_status: Option<u16>,
    pub http_headers: BTreeMap<String, String>,
    /// Answers 401 to any other `Authorization`.
    pub authorization: Option<String>,
    /// Changing this forgets every session.
    pub session_epoch: u32,
    /// Methods whose HTTP reply is a stream that ends with nothing in it.
    pub cut_stream: Vec<String>,
}

pub fn names(methods: &[String], method: &str) -> bool {
    methods.iter().any(|name| name == "*" || name == method)
}
