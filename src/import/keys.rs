//! Sorts the keys that clients use in their entries by what they mean.

use std::time::Duration;

pub const ENV: &[&str] = &["env", "environment"];
pub const URL: &[&str] = &["httpUrl", "serverUrl", "url"];
pub const HEADERS: &[&str] = &["headers", "http_headers"];
pub const KIND: &[&str] = &["type", "transportType", "transport"];
/// With these and `ENV`, a client works out the environment and the folder of a process. They stay in an applied entry.
pub const SURROUNDINGS: &[&str] = &["cwd", "envFile", "env_vars"];
const OTHER_LAUNCH_KEYS: &[&str] = &["command", "args", "env_http_headers", "bearer_token_env_var"];
/// With these Hermes names its own certificate, and the authority that it trusts.
const TLS: &[&str] = &["client_cert", "ssl_verify"];
/// These say how to log in to a hosted server. They are not imported, and no stdio entry may have them.
pub const LOGIN: &[&str] = &[
    "oauth",
    "auth",
    "scopes",
    "oauth_resource",
    "oauthClientId",
    "oauthPublicClient",
    "http_headers_helper_env_vars",
    "skip_preflight",
];
pub const ALLOWED: &[&str] = &["includeTools", "enabled_tools", "include"];
pub const DENIED: &[&str] = &["excludeTools", "disabled_tools", "disabledTools", "exclude"];
/// These keys have a fixed unit, whichever client uses them.
pub const CALL_TIMEOUTS: &[(&str, Duration)] = &[("tool_timeout_sec", SECOND), ("execution", MILLISECOND)];
pub const START_TIMEOUTS: &[(&str, Duration)] = &[
    ("startup_timeout_sec", SECOND),
    ("startup_timeout_ms", MILLISECOND),
    ("connect_timeout", SECOND),
    ("startup", MILLISECOND),
];
const OTHER_UNDERSTOOD_KEYS: &[&str] = &["enabled", "disabled", "timeout", "source", "path", "tools"];
/// We have no equivalent of these keys. Without them a server would not work, or would run elsewhere or with fewer
/// restrictions than its owner chose.
pub const UNSUPPORTED: &[&str] = &[
    "headersHelper",
    "http_headers_helper",
    "sandboxEnabled",
    "authProviderType",
    "bearer_token",
    "environment_id",
    "experimental_environment",
];
/// Some clients keep the launch keys one level down, and opencode its timeouts.
pub const NESTED_TABLES: &[&str] = &["command", "transport", "timeout"];

const SECOND: Duration = Duration::from_secs(1);
const MILLISECOND: Duration = Duration::from_millis(1);

/// Tells whether the key says how to start or reach the server.
pub fn is_launch_key(key: &str) -> bool {
    [ENV, URL, HEADERS, KIND, TLS, LOGIN, SURROUNDINGS, OTHER_LAUNCH_KEYS].iter().any(|keys| keys.contains(&key))
}

/// Tells whether the key is one that only the client acts on, such as a list of approved tools.
pub fn is_left_to_client(key: &str) -> bool {
    let is_timeout = CALL_TIMEOUTS.iter().chain(START_TIMEOUTS).any(|(known, _)| *known == key);
    let is_listed = [ALLOWED, DENIED, OTHER_UNDERSTOOD_KEYS].iter().any(|keys| keys.contains(&key));
    !(is_launch_key(key) || is_timeout || is_listed)
}
