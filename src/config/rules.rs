//! Checks the rules that involve more than one key.

use std::sync::Arc;

use super::entry::Entry;
use super::template::{Expander, WORKSPACE};
use super::{Config, Environment, Scope, Server, Transport, VERSION, launch, secrets};
use crate::model::Secrets;
use crate::model::secrets::spare_server_names;

const ONLY_FOR_A_SERVER: &[&str] = &["command", "args", "url", "headers"];

/// A rule is the key to report, a test that is true when the rule is broken, and the message.
type Rule = (&'static str, fn(&Server, &Config) -> bool, &'static str);

const SERVER_RULES: &[Rule] = &[
    (
        "command",
        |server, _| server.launch.command.is_none() && server.launch.url.is_none(),
        "a server needs a `command` to run or a `url` to reach",
    ),
    (
        "args",
        |server, _| !server.launch.args.is_empty() && server.launch.command.is_none(),
        "these arguments have no `command`; add one, or remove them",
    ),
    (
        "headers",
        |server, _| !server.launch.headers.is_empty() && server.launch.url.is_none(),
        "headers need a `url`; a stdio server takes its credentials from `env`",
    ),
    (
        "transport",
        |server, _| {
            let is_websocket = server.launch.url.as_ref().is_some_and(|url| url.starts_with("ws"));
            is_websocket && server.launch.transport != Transport::Auto
        },
        r#"a ws:// or wss:// URL is always a WebSocket; set transport = "auto" for it"#,
    ),
    (
        "scope",
        |server, config| {
            server.enabled && server.scope == Scope::Workspace && config.gateway.workspace_roots.is_empty()
        },
        r#"the workspace scope needs the folders that agents may name, such as workspace_roots = ["~/src"] under [gateway]"#,
    ),
    (
        "scope",
        |server, _| server.scope == Scope::Shared && server.launch.variables().any(|used| used == (WORKSPACE, false)),
        r#"${workspace} has no value in a shared server; set scope = "workspace" or "client""#,
    ),
    (
        "canary",
        |server, _| server.canary.as_ref().is_some_and(|canary| canary.tool.is_empty()),
        r#"a canary needs the tool to call, such as canary = { tool = "lookup", arguments = { id = 1 } }"#,
    ),
    (
        "memory_limit",
        |server, _| server.memory.zip(server.memory_limit).is_some_and(|(memory, limit)| memory > limit),
        "this is below `memory`, the size that the server is expected to reach; raise it, or lower `memory`",
    ),
];

pub fn check_version(root: &Entry) {
    let Some(entry) = root.get("version") else { return };
    match entry.item().as_integer() {
        Some(1..=VERSION) => {}
        Some(newer @ 1..) => entry.reject(format!(
            "version {newer} was written for a newer mcpwarden, and this one reads up to {VERSION}; upgrade mcpwarden"
        )),
        _ => entry.reject(format!("must be the number {VERSION}")),
    }
}

pub fn check(config: &Config, root: &Entry) {
    for entry in ONLY_FOR_A_SERVER.iter().filter_map(|key| root.find(&["defaults", key])) {
        entry.reject("this cannot have a default; move it under [servers.NAME]");
    }
    for (name, server) in &config.servers {
        let Some(entry) = root.find(&["servers", name]) else { continue };
        for (key, _, problem) in SERVER_RULES.iter().filter(|(_, is_broken, _)| is_broken(server, config)) {
            written(&entry, root, &[key]).unwrap_or_else(|| entry.clone()).reject(*problem);
        }
    }
    check_host(config, root);
}

fn check_host(config: &Config, root: &Entry) {
    let Config { gateway, control, alerts, .. } = config;
    let reject = |key: &[&str], problem: &str| root.find(key).unwrap_or_else(|| root.clone()).reject(problem);
    if gateway.token.is_none() && gateway.listen.is_some_and(|address| !address.ip().to_canonical().is_loopback()) {
        let problem = r#"other hosts can reach this address, so it needs a `token`, such as token = "${TOKEN}""#;
        reject(&["gateway", "listen"], problem);
    }
    if gateway.socket.is_some() && gateway.socket == control.socket {
        reject(&["control", "socket"], "this is also the agents' socket; give each its own path");
    }
    if alerts.command.as_ref().is_some_and(|words| words.first().is_none_or(String::is_empty)) {
        reject(&["alerts", "command"], r#"this needs a program, such as ["notify-send", "mcpwarden"]"#);
    }
    let cap_is_known = config.fleet.max_servers.is_some() || config.fleet.caps(None).memory.is_some();
    if cap_is_known && let Err(problem) = config.pins_fit(None) {
        reject(&["fleet", if config.fleet.max_servers.is_some() { "max_servers" } else { "max_memory" }], &problem);
    }
}

/// Finds where a server's setting was written, which is in its own table or else in `[defaults]`.
fn written<'a>(server: &Entry<'a>, root: &Entry<'a>, key: &[&str]) -> Option<Entry<'a>> {
    server.find(key).or_else(|| root.get("defaults")?.find(key))
}

/// A stdio server ignores these keys in `[defaults]`, so that changing them does not restart it.
pub fn drop_unused_connect_keys(server: &mut Server, entry: &Entry) {
    let launch = &mut server.launch;
    if launch.url.is_some() {
        return;
    }
    (launch.proxy, launch.ca_file, launch.client_cert) = (None, None, None);
    for own_key in ["proxy", "ca_file", "client_cert"].into_iter().filter_map(|key| entry.get(key)) {
        own_key.reject("this needs a `url`; a stdio server takes its proxy and certificates from `env`");
    }
}

/// Raises `max_call_time` and `max_backoff` where they are not set, so that a default limit never silently cuts a value
/// that the user did set.
pub fn raise_default_limits(server: &mut Server, entry: &Entry, root: &Entry) {
    if written(entry, root, &["max_call_time"]).is_none() {
        server.max_call_time = server.max_call_time.max(server.call_timeout);
    }
    if written(entry, root, &["restart", "max_backoff"]).is_none() {
        server.restart.max_backoff = server.restart.max_backoff.max(server.restart.backoff);
    }
    for tool in server.tools.values_mut() {
        tool.max_call_time = tool.max_call_time.or(tool.call_timeout.filter(|timeout| *timeout > server.max_call_time));
    }
}

/// Expands the variables in the token, the alerts and the telemetry. Unlike a server's, they are expanded only once,
/// when the file is read.
pub fn expand_host_secrets(config: &mut Config, root: &Entry) {
    let mut expander = Expander::new(root.folder());
    let mut expand = |key: &[&str], text: &mut String, check: fn(&str) -> Result<(), String>| {
        let expanded = expander.expand(text).and_then(|expanded| check(&expanded).map(|()| expanded));
        *text = root.find(key).and_then(|entry| entry.accept(expanded)).unwrap_or_default();
    };
    if let Some(token) = &mut config.gateway.token {
        expand(&["gateway", "token"], token, check_token);
        config.secrets.push(token.clone());
    }
    if let Some(webhook) = &mut config.alerts.webhook {
        expand(&["alerts", "webhook"], webhook, check_http_url);
        config.secrets.extend(secrets::with_parts(webhook));
    }
    if let Some(command) = &mut config.alerts.command {
        command.iter_mut().for_each(|word| expand(&["alerts", "command"], word, |_| Ok(())));
        config.secrets.extend(secrets::in_arguments(command));
    }
    if let Some(otlp) = &mut config.telemetry.otlp {
        expand(&["telemetry", "otlp"], otlp, check_http_url);
        config.secrets.extend(secrets::in_url(otlp));
    }
    for (name, value) in &mut config.telemetry.headers {
        expand(&["telemetry", "headers", name], value, launch::check_header_value);
        config.secrets.extend(secrets::in_header(name, value));
    }
    config.secrets.extend(expander.secrets);
}

fn check_token(token: &str) -> Result<(), String> {
    match !token.is_empty() && token.chars().all(|c| c.is_ascii_graphic()) {
        true => Ok(()),
        false => {
            Err("a token is printable ASCII with no spaces, and not empty; `openssl rand -hex 32` makes one".into())
        }
    }
}

fn check_http_url(url: &str) -> Result<(), String> {
    match launch::parse_url(url) {
        Ok(url) if url.scheme().starts_with("http") => Ok(()),
        _ => Err("must be an http:// or https:// URL".into()),
    }
}

impl Config {
    /// Keeps this config's secrets redacted, and its servers' names readable.
    pub fn hold_secrets(&self) -> Secrets {
        spare_server_names(self.servers.keys().map(|name| &**name));
        Secrets::new(&self.secrets)
    }

    /// Checks that the pinned servers fit under the cap. The supervisor checks this again, since the cap may depend on
    /// the host's memory.
    pub fn pins_fit(&self, host_memory: Option<u64>) -> Result<(), String> {
        let is_pin = |server: &Server| server.enabled && server.pinned && server.launch.command.is_some();
        let pins: Vec<&str> = self.servers.iter().filter(|(_, server)| is_pin(server)).map(|pin| &**pin.0).collect();
        let cap = self.fleet.caps(host_memory).servers;
        if pins.len() <= cap {
            return Ok(());
        }
        let (count, names) = (pins.len(), pins.join(", "));
        Err(format!("{count} servers are pinned ({names}), but the cap is {cap}; unpin some, or raise max_servers"))
    }

    /// Lists the settings that are allowed but probably not what the user meant.
    pub fn warnings(&self) -> Vec<&'static str> {
        let Self { gateway, control, .. } = self;
        let lacks_its_agent =
            |server: &Arc<Server>| server.launch.environment == Environment::Agent && server.scope != Scope::Client;
        let warnings = [
            (
                self.servers.values().any(lacks_its_agent),
                r#"environment = "agent" needs scope = "client"; other servers get the supervisor's environment"#,
            ),
            (
                gateway.listen.is_some() && gateway.token.is_none(),
                "gateway.listen has no token, so any account on this host can call your servers; set gateway.token",
            ),
            (
                gateway.users.is_some() && gateway.socket.is_none(),
                "gateway.users cannot reach a socket in your private state folder; set gateway.socket",
            ),
            (
                (control.operators.is_some() || control.viewers.is_some()) && control.socket.is_none(),
                "the [control] groups cannot reach a socket in your private state folder; set control.socket",
            ),
        ];
        warnings.into_iter().filter_map(|(applies, warning)| applies.then_some(warning)).collect()
    }
}
