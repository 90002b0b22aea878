//! These types hold a config that has been checked, with every default filled in.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::ToolFilter;
use crate::model::ErrorTextMode;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    pub gateway: Gateway,
    pub control: Control,
    pub fleet: Fleet,
    pub alerts: Alerts,
    pub telemetry: Telemetry,
    pub history: History,
    pub servers: BTreeMap<Arc<str>, Arc<Server>>,
    /// The name `*` stands for every agent that has no entry of its own.
    pub agents: BTreeMap<String, super::AgentLimits>,
    /// Only `--hosts` reads these. A supervisor knows of no other.
    pub hosts: BTreeMap<String, super::Host>,
    /// These values must never be shown. They come from outside any server's table, as the token and the webhook do.
    pub secrets: Vec<String>,
    /// An upgrade hands over this text of the file, so the config that is in force needs no saved form.
    pub source: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Gateway {
    pub listen: Option<SocketAddr>,
    pub token: Option<String>,
    pub max_message: usize,
    pub workspace_roots: Vec<PathBuf>,
    pub autostart: bool,
    pub socket: Option<PathBuf>,
    pub users: Option<String>,
}

impl Default for Gateway {
    fn default() -> Self {
        Self {
            listen: None,
            token: None,
            max_message: 64 << 20,
            workspace_roots: Vec::new(),
            autostart: true,
            socket: None,
            users: None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Control {
    pub socket: Option<PathBuf>,
    pub operators: Option<String>,
    pub viewers: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Fleet {
    pub max_memory: MemoryBudget,
    pub server_memory: u64,
    /// `None` means "auto", which fits the cap to the memory budget.
    pub max_servers: Option<usize>,
    pub queue_timeout: Duration,
}

impl Default for Fleet {
    fn default() -> Self {
        Self {
            max_memory: MemoryBudget::Share(0.25),
            server_memory: 256 << 20,
            max_servers: None,
            queue_timeout: Duration::from_secs(30),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MemoryBudget {
    /// The budget is this fraction of the memory that the host, or our cgroup, allows.
    Share(f64),
    Bytes(u64),
}

/// These are the fleet's limits, as they work out on one host.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Caps {
    pub servers: usize,
    pub memory: Option<u64>,
}

impl Fleet {
    pub fn caps(&self, host_memory: Option<u64>) -> Caps {
        let memory = match self.max_memory {
            MemoryBudget::Share(share) => host_memory.map(|total| (total as f64 * share) as u64),
            MemoryBudget::Bytes(bytes) => Some(bytes),
        };
        let fitting = memory.map_or(4, |budget| (budget / self.server_memory.max(1)).clamp(1, 256) as usize);
        Caps { servers: self.max_servers.unwrap_or(fitting), memory }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Alerts {
    pub webhook: Option<String>,
    pub format: AlertFormat,
    pub command: Option<Vec<String>>,
}

/// The body that the webhook takes. The command always gets `Json`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum AlertFormat {
    #[default]
    Json,
    Slack,
    Discord,
    Alertmanager,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct History {
    pub keep: Duration,
    pub max_size: u64,
}

impl Default for History {
    fn default() -> Self {
        Self { keep: Duration::from_secs(30 * 86_400), max_size: 1 << 30 }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Telemetry {
    pub otlp: Option<String>,
    pub headers: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    pub launch: Launch,
    pub enabled: bool,
    pub start: Start,
    pub scope: Scope,
    pub rollout: Rollout,
    pub pinned: bool,
    pub memory: Option<u64>,
    pub memory_limit: Option<u64>,
    pub allow_tools: Option<ToolFilter>,
    pub deny_tools: Option<ToolFilter>,
    pub call_timeout: Duration,
    pub max_call_time: Duration,
    pub max_in_flight: usize,
    pub start_timeout: Duration,
    pub stop_grace: Duration,
    pub idle_timeout: IdleTimeout,
    pub breaker: Breaker,
    pub keepalive: Keepalive,
    pub restart: Restart,
    pub health: HealthRules,
    pub error_text: ErrorTextMode,
    pub canary: Option<Canary>,
    pub tools: BTreeMap<String, Tool>,
}

impl Default for Server {
    fn default() -> Self {
        Self {
            launch: Launch::default(),
            enabled: true,
            start: Start::Eager,
            scope: Scope::Shared,
            rollout: Rollout::Replace,
            pinned: false,
            memory: None,
            memory_limit: None,
            allow_tools: None,
            deny_tools: None,
            call_timeout: Duration::from_secs(50),
            max_call_time: Duration::from_secs(30 * 60),
            max_in_flight: 256,
            start_timeout: Duration::from_secs(120),
            stop_grace: Duration::from_secs(2),
            idle_timeout: IdleTimeout::ByScope,
            breaker: Breaker::default(),
            keepalive: Keepalive::default(),
            restart: Restart::default(),
            health: HealthRules::default(),
            error_text: ErrorTextMode::Shown,
            canary: None,
            tools: BTreeMap::new(),
        }
    }
}

impl Server {
    pub fn allows_tool(&self, name: &str) -> bool {
        self.allow_tools.as_ref().is_none_or(|allowed| allowed.matches(name))
            && !self.deny_tools.as_ref().is_some_and(|denied| denied.matches(name))
    }
}

/// Says how to start and reach a server, with its variables unexpanded. A reload restarts a server only if this
/// changes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Launch {
    pub command: Option<String>,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub env_file: Option<String>,
    pub cwd: Option<String>,
    pub inherit_env: bool,
    pub environment: Environment,
    /// These members of `env` come from `[defaults]`, and give way to an agent's variables. It is empty unless
    /// `environment` is the agent's.
    pub default_env: BTreeSet<String>,
    pub url: Option<String>,
    pub headers: BTreeMap<String, String>,
    pub proxy: Option<String>,
    pub ca_file: Option<String>,
    pub client_cert: Option<String>,
    pub transport: Transport,
    pub protocol: Protocol,
    /// Relative paths begin at this folder, which holds the config file.
    pub base: PathBuf,
}

/// Says whose environment a private server is started with.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Environment {
    #[default]
    Supervisor,
    Agent,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Transport {
    #[default]
    Auto,
    Http,
    Sse,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Protocol {
    #[default]
    Auto,
    Legacy,
    Modern,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Start {
    Eager,
    Lazy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Shared,
    Workspace,
    Client,
}

/// Says how a new process takes the place of one that serves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rollout {
    /// The old one ends before the new one starts.
    Replace,
    /// The new one is proved while the old one serves.
    Overlap,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum IdleTimeout {
    /// This is the default. It means ten minutes for a workspace's instance and for a client that holds no connection,
    /// and no timeout otherwise.
    ByScope,
    Off,
    After(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Breaker {
    pub per: BreakerPer,
    pub failures: u32,
    pub window: Duration,
    pub window_failures: u32,
    pub failure_rate: f64,
    pub cooldown: Duration,
    pub half_open_calls: u32,
    pub count_tool_errors: bool,
}

impl Default for Breaker {
    fn default() -> Self {
        Self {
            per: BreakerPer::Server,
            failures: 3,
            window: Duration::from_secs(60),
            window_failures: 5,
            failure_rate: 0.5,
            cooldown: Duration::from_secs(60),
            half_open_calls: 1,
            count_tool_errors: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BreakerPer {
    Server,
    Tool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Keepalive {
    pub interval: Duration,
    pub timeout: Duration,
    pub misses: u32,
    pub method: ProbeMethod,
}

impl Default for Keepalive {
    fn default() -> Self {
        Self {
            interval: Duration::from_secs(30),
            timeout: Duration::from_secs(10),
            misses: 3,
            method: ProbeMethod::Auto,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProbeMethod {
    Auto,
    ToolsList,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Restart {
    pub attempts: u32,
    pub backoff: Duration,
    pub max_backoff: Duration,
    pub stable_after: Duration,
}

impl Default for Restart {
    fn default() -> Self {
        Self {
            attempts: 4,
            backoff: Duration::from_secs(1),
            max_backoff: Duration::from_secs(60),
            stable_after: Duration::from_secs(30),
        }
    }
}

/// Says how badly agents must be served before that is a symptom.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HealthRules {
    pub window: Duration,
    pub min_errors: u32,
    pub error_rate: f64,
    pub slow_factor: f64,
    pub max_wait: Duration,
}

impl Default for HealthRules {
    fn default() -> Self {
        Self {
            window: Duration::from_secs(60),
            min_errors: 5,
            error_rate: 0.5,
            slow_factor: 5.0,
            max_wait: Duration::from_secs(5),
        }
    }
}

/// A real call that the operator chose, to be made at intervals.
#[derive(Clone, Debug, PartialEq)]
pub struct Canary {
    pub tool: String,
    /// This is a JSON object, on one line.
    pub arguments: String,
    pub expect: Option<String>,
    pub interval: Duration,
}

impl Default for Canary {
    fn default() -> Self {
        Self { tool: String::new(), arguments: "{}".into(), expect: None, interval: Duration::from_secs(5 * 60) }
    }
}

/// Holds one tool's own limits, where they differ from its server's.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tool {
    pub call_timeout: Option<Duration>,
    pub max_call_time: Option<Duration>,
}
