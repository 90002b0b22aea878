//! The settings that a rollback puts back, and their saved form. The file no longer holds them, so an upgrade must.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Canary, Environment, Launch, Protocol, Server, Transport};

impl Server {
    /// Gives these settings, but for those that decide whether a start succeeds, which are taken from `other`.
    pub fn with_start_of(&self, other: &Self) -> Arc<Self> {
        let Self { launch, start_timeout, canary, .. } = other.clone();
        Arc::new(Self { launch, start_timeout, canary, ..self.clone() })
    }
}

/// This holds what `Server::with_start_of` takes.
#[derive(Debug, Serialize, Deserialize)]
pub struct SavedStart {
    command: Option<String>,
    args: Vec<String>,
    env: BTreeMap<String, String>,
    env_file: Option<String>,
    cwd: Option<String>,
    inherit_env: bool,
    has_agents_environment: bool,
    default_env: BTreeSet<String>,
    url: Option<String>,
    headers: BTreeMap<String, String>,
    proxy: Option<String>,
    ca_file: Option<String>,
    client_cert: Option<String>,
    transport: SavedTransport,
    protocol: SavedProtocol,
    base: PathBuf,
    start_timeout: Duration,
    canary: Option<SavedCanary>,
}

#[derive(Debug, Serialize, Deserialize)]
enum SavedTransport {
    Auto,
    Http,
    Sse,
}

#[derive(Debug, Serialize, Deserialize)]
enum SavedProtocol {
    Auto,
    Legacy,
    Modern,
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedCanary {
    tool: String,
    arguments: String,
    expect: Option<String>,
    interval: Duration,
}

impl From<&Server> for SavedStart {
    fn from(server: &Server) -> Self {
        let launch = server.launch.clone();
        let save_canary =
            |Canary { tool, arguments, expect, interval }| SavedCanary { tool, arguments, expect, interval };
        Self {
            command: launch.command,
            args: launch.args,
            env: launch.env,
            env_file: launch.env_file,
            cwd: launch.cwd,
            inherit_env: launch.inherit_env,
            has_agents_environment: launch.environment == Environment::Agent,
            default_env: launch.default_env,
            url: launch.url,
            headers: launch.headers,
            proxy: launch.proxy,
            ca_file: launch.ca_file,
            client_cert: launch.client_cert,
            transport: match launch.transport {
                Transport::Auto => SavedTransport::Auto,
                Transport::Http => SavedTransport::Http,
                Transport::Sse => SavedTransport::Sse,
            },
            protocol: match launch.protocol {
                Protocol::Auto => SavedProtocol::Auto,
                Protocol::Legacy => SavedProtocol::Legacy,
                Protocol::Modern => SavedProtocol::Modern,
            },
            base: launch.base,
            start_timeout: server.start_timeout,
            canary: server.canary.clone().map(save_canary),
        }
    }
}

impl From<SavedStart> for Server {
    fn from(saved: SavedStart) -> Self {
        let launch = Launch {
            command: saved.command,
            args: saved.args,
            env: saved.env,
            env_file: saved.env_file,
            cwd: saved.cwd,
            inherit_env: saved.inherit_env,
            environment: if saved.has_agents_environment { Environment::Agent } else { Environment::Supervisor },
            default_env: saved.default_env,
            url: saved.url,
            headers: saved.headers,
            proxy: saved.proxy,
            ca_file: saved.ca_file,
            client_cert: saved.client_cert,
            transport: match saved.transport {
                SavedTransport::Auto => Transport::Auto,
                SavedTransport::Http => Transport::Http,
                SavedTransport::Sse => Transport::Sse,
            },
            protocol: match saved.protocol {
                SavedProtocol::Auto => Protocol::Auto,
                SavedProtocol::Legacy => Protocol::Legacy,
                SavedProtocol::Modern => Protocol::Modern,
            },
            base: saved.base,
        };
        let restore = |SavedCanary { tool, arguments, expect, interval }| Canary { tool, arguments, expect, interval };
        Self { launch, start_timeout: saved.start_timeout, canary: saved.canary.map(restore), ..Self::default() }
    }
}
