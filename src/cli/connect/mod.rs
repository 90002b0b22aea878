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
use crate::model::{AgentEnvironment, AgentName, ServerName};
use crate::snapshot::CommandError;
use crate::sys::paths;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The server to offer, under its own tool names [default: all of them, as NAME__tool]
    #[arg(value_name = "NAME")]
    server: Option<String>,

    /// What to call this agent in the console and in `agents` and `calls` [default: the name in its client info]
    #[arg(long = "as", value_name = "AGENT")]
    name: Option<String>,

    /// Let this agent's value of a variable win over the server's `env`, under environment = "agent" (may be repeated)
    #[arg(long, value_name = "VARIABLE", value_parser = variable_name)]
    pass: Vec<String>,

    /// The folder that ${workspace} stands for [default: the repository that holds the current folder]
    #[arg(long, value_name = "PATH")]
    workspace: Option<PathBuf>,
}

fn variable_name(name: &str) -> Result<String, &'static str> {
    if name.is_empty() || name.contains('=') {
        return Err("give only the variable's name, and set its value in the client's entry");
    }
    Ok(name.into())
}

fn hello(args: Args) -> anyhow::Result<Hello> {
    // The hello is JSON, which cannot carry a path that is not UTF-8.
    let folder = std::env::current_dir().ok().filter(|folder| folder.to_str().is_some());
    let named_workspace = args.workspace.as_deref().map(named_workspace).transpose()?;
    Ok(Hello {
        version: VERSION,
        server: args.server,
        name: args.name.map(AgentName::new),
        names_workspace: named_workspace.is_some(),
        workspace: named_workspace.or_else(|| folder.as_deref().map(repository_root)),
        folder,
        environment: Some(AgentEnvironment::of_this_process(args.pass.into_iter().collect())),
    })
}

fn named_workspace(path: &Path) -> Result<PathBuf, CommandError> {
    let refuse = |problem: &str| CommandError::misuse(format_args!("--workspace {}: {problem}", path.display()));
    let absolute = std::path::absolute(path).map_err(|error| refuse(&error.to_string()))?;
    match absolute.to_str() {
        None => Err(refuse("the path must be UTF-8")),
        Some(_) if absolute.is_dir() => Ok(absolute),
        Some(text) if text.contains("${") => Err(refuse("the client did not expand this; open a folder in it")),
        Some(_) => Err(refuse("there is no such folder")),
    }
}

pub fn run(args: Args, context: &Context) -> anyhow::Result<()> {
    let socket = context.agent_socket()?;
    let has_new_flags = args.workspace.is_some() || !args.pass.is_empty();
    let hello = hello(args)?;
    let server = hello.server.as_deref().map(ServerName::new);
    let dialer = Dialer::new(socket.path.clone(), hello, has_new_flags)?;

    let stream = match paths::connect(&socket.path) {
        Err(error) if paths::nobody_listens(&error) && socket.ours => {
            autostart(context)?;
            paths::connect(&socket.path)
        }
        connected => connected,
    };
    let stream = stream.with_context(|| format!("no supervisor answers at {}", socket.path.display()))?;
    let connection = dialer.greet(stream)?;
    let bridge = Arc::new(Bridge::new(dialer, server));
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
