//! Tries a server's settings on a throwaway copy, outside the fleet.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::Handle;
use super::launch::{Child, prepare};
use crate::config::{self, Config, Place};
use crate::paths::StateDir;
use crate::process::Processes;
use crate::snapshot::{InstanceKey, units};
use crate::upstream::{Fault, Link, LinkError, Options};

/// Stands in for the place of an agent.
pub fn trial_place(config: &Config, folder: Option<&Path>) -> Place {
    let folder = folder.or(config.gateway.workspace_roots.first().map(|root| root.as_path()));
    let folder = folder.map(Path::to_owned).or_else(std::env::home_dir);
    Place { folder: folder.map(Arc::<Path>::from), ..Place::default() }
}

/// Starts a server, shakes hands and stops it. Says what it found, or why it failed.
pub async fn trial(
    name: &str,
    config: &Config,
    folder: Option<&Path>,
    state_dir: &StateDir,
    processes: &Processes,
) -> Result<String, String> {
    let settings = config.servers.get(name).ok_or_else(|| format!("the config has no server named {name}"))?;
    let place = if settings.scope == config::Scope::Shared { Place::default() } else { trial_place(config, folder) };
    let began = Instant::now();
    let (child, endpoint) =
        prepare(name, settings.clone(), place, state_dir).await?.launch(processes, Arc::default())?;
    let options = Options {
        transport: settings.launch.transport,
        protocol: settings.launch.protocol,
        max_message: config.gateway.max_message,
        capabilities: serde_json::json!({}),
        session: None,
    };
    let exit = async {
        match &child {
            Some(child) => child.tree.exited().await,
            None => std::future::pending().await,
        }
    };
    let outcome = tokio::select! {
        opened = endpoint.open(options, Arc::new(drop)) => match opened {
            Ok(link) => Ok(sign_off(&link, began).await),
            Err(error) => Err(explain(name, error, child.as_ref()).await),
        },
        exit = exit => Err(exit.to_string()),
        () = tokio::time::sleep(settings.start_timeout) => {
            Err(format!("no handshake within {}", units::duration(settings.start_timeout)))
        }
    };
    let Some(child) = child else { return outcome };
    let outcome = outcome.map_err(|cause| child.with_last_words(&cause));
    child.end(settings.stop_grace).await;
    outcome
}

fn describe(link: &Link) -> String {
    format!("{}, protocol {}", link.transport(), link.handshake().version)
}

async fn sign_off(link: &Link, began: Instant) -> String {
    let found = format!("{}, ready in {}", describe(link), units::duration(began.elapsed()));
    link.close();
    link.closed().await;
    found
}

async fn explain(name: &str, error: LinkError, child: Option<&Child>) -> String {
    match (error.fault, child) {
        (Fault::NeedsAuth, _) => format!("{error}; check its headers, or run `mcpwarden login {name}`"),
        (Fault::Lost, Some(child)) => child.exit_or(&error.detail).await,
        _ => error.detail,
    }
}

impl Handle {
    /// A server that runs with these very settings is not started a second time, since it may hold a port or a lock.
    pub async fn check(&self, name: &str, config: &Config, folder: Option<&Path>) -> Result<String, String> {
        let launch = |config: &Config| config.servers.get(name).map(|server| server.launch.clone());
        let running = self.link(&InstanceKey::shared(name)).filter(|_| launch(config) == launch(&self.config()));
        let (Some(link), Some(settings)) = (running, config.servers.get(name)) else {
            return trial(name, config, folder, &self.0.state_dir, &self.0.processes).await;
        };
        link.probe(settings.keepalive.method, settings.keepalive.timeout).await.map_err(|error| error.detail)?;
        Ok(format!("{}, already running", describe(&link)))
    }
}
