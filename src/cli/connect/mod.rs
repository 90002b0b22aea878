//! Runs `connect`. To the agent it is an MCP server on stdio, and it passes everything on to the gateway's socket.

mod bridge;
mod dial;
mod replay;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, bail};

use self::bridge::Bridge;
use self::dial::Dialer;
use super::Context;
use crate::config;
use crate::gateway::hello::{Hello, VERSION};
use crate::model::{AgentName, ServerName};
use crate::sys::paths;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The server to offer, under its own tool names [default: all of them, as NAME__tool]
    #[arg(value_name = "NAME")]
    server: Option<String>,

    /// What to call this agent in the console and in `agents` and `calls` [default: the name in its client info]
    #[arg(long = "as", value_name = "AGENT")]
    name: Option<String>,
}

pub fn run(args: Args, context: &Context) -> anyhow::Result<()> {
    let socket = context.agent_socket()?;
    // The hello is JSON, which cannot carry a path that is not UTF-8.
    let folder = std::env::current_dir().ok().filter(|folder| folder.to_str().is_some());
    let workspace = folder.as_deref().map(repository_root);
    let hello = Hello { version: VERSION, server: args.server, name: args.name.map(AgentName::new), workspace, folder };
    let dialer = Dialer::new(socket.path.clone(), &hello)?;

    let stream = match paths::connect(&socket.path) {
        Err(error) if paths::nobody_listens(&error) && socket.ours => {
            autostart(context)?;
            paths::connect(&socket.path)
        }
        connected => connected,
    };
    let stream = stream.with_context(|| format!("no supervisor answers at {}", socket.path.display()))?;
    let connection = dialer.greet(stream)?;
    let bridge = Arc::new(Bridge::new(dialer, hello.server.map(ServerName::new)));
    bridge.start_reading(connection)?;
    Ok(bridge.run(io::stdin().lock())?)
}

fn autostart(context: &Context) -> anyhow::Result<()> {
    if !config::inspect(&context.config_path()?)?.gateway.autostart {
        bail!("no supervisor is running, and [gateway] autostart is off; start one with `mcpwarden serve --detach`");
    }
    context.ensure_supervisor()
}

/// Returns the top of the repository or worktree that holds the folder, or else the folder itself.
fn repository_root(folder: &Path) -> PathBuf {
    let is_root = |folder: &&Path| [".git", ".jj", ".hg"].iter().any(|marker| folder.join(marker).exists());
    folder.ancestors().find(is_root).unwrap_or(folder).into()
}
