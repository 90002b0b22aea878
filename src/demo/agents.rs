//! The demo's agents: rmcp clients that call through the gateway's socket, as `connect` does.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use rmcp::ServiceExt;
use rmcp::model::{CallToolRequestParams, ClientConfig, ProtocolVersion};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep};

use super::personas;
use crate::gateway::hello::{self, Hello};
use crate::sys::paths;

const LULLED: [&str; 3] = ["browser", "github", "slack"];
const LULL: Duration = Duration::from_secs(4);
const LULL_EVERY: Duration = Duration::from_secs(9);

/// One agent's use of one server.
pub struct Habit {
    agent: &'static str,
    server: &'static str,
    pub workspace: Option<&'static str>,
    first_call: Duration,
    /// About how long it waits after each answer.
    pause: Duration,
}

const fn habit(agent: &'static str, server: &'static str, first_call: u64, pause: u64) -> Habit {
    let (first_call, pause) = (Duration::from_millis(first_call), Duration::from_millis(pause));
    Habit { agent, server, workspace: None, first_call, pause }
}

/// Nine instances are wanted and the cap is seven, so the four that are seldom used take turns.
pub const HABITS: &[Habit] = &[
    habit("web-tester", "browser", 200, 300),
    habit("support-bot", "browser", 900, 2500),
    habit("code-review", "github", 100, 350),
    habit("web-tester", "github", 700, 1500),
    habit("nightly-report", "postgres", 100, 250),
    habit("support-bot", "postgres", 300, 900),
    habit("code-review", "postgres", 600, 1800),
    habit("support-bot", "search", 400, 2500),
    habit("support-bot", "slack", 500, 1200),
    habit("nightly-report", "slack", 1500, 3000),
    habit("support-bot", "sentry", 800, 30_000),
    habit("code-review", "memory", 15_000, 35_000),
    Habit { workspace: Some("api"), ..habit("code-review", "files", 1000, 5000) },
    Habit { workspace: Some("web"), ..habit("web-tester", "files", 8000, 25_000) },
];

impl Habit {
    /// For ever. Like a real agent, it comes back if it is turned away.
    pub async fn keep(&self, socket: PathBuf, workspaces: PathBuf) {
        let began = Instant::now();
        sleep(self.first_call).await;
        loop {
            let _ = self.call_until_cut_off(&socket, &workspaces, began).await;
            sleep(self.pause).await;
        }
    }

    async fn call_until_cut_off(&self, socket: &Path, workspaces: &Path, began: Instant) -> anyhow::Result<()> {
        let persona = personas::named(self.server).context("no such server")?;
        let info = ClientConfig::default().with_protocol_version(ProtocolVersion::LATEST_WITH_INITIALIZE);
        let client = info.serve(self.connect(socket, workspaces).await?).await?;
        loop {
            // The first tools are the favourites.
            let favourites = persona.tools.iter().take(fastrand::usize(1..=persona.tools.len()));
            let (tool, _) = fastrand::choice(favourites).context("no tools")?;
            client.call_tool(CallToolRequestParams::new(*tool)).await?;
            sleep(self.pause.mul_f64(0.75 + fastrand::f64() / 2.0)).await;
            sleep(self.rest_of_lull(began.elapsed())).await;
        }
    }

    /// Only a silent server is probed, so the busiest ones are left alone now and then.
    fn rest_of_lull(&self, elapsed: Duration) -> Duration {
        let left = LULL_EVERY - Duration::from_secs(elapsed.as_secs() % LULL_EVERY.as_secs());
        if left <= LULL && LULLED.contains(&self.server) { left } else { Duration::ZERO }
    }

    async fn connect(&self, socket: &Path, workspaces: &Path) -> anyhow::Result<BufReader<UnixStream>> {
        let stream = paths::connect(socket)?;
        stream.set_nonblocking(true)?;
        let mut stream = BufReader::new(UnixStream::from_std(stream)?);
        let hello = Hello {
            version: hello::VERSION,
            server: Some(self.server.into()),
            name: Some(self.agent.into()),
            workspace: self.workspace.map(|workspace| workspaces.join(workspace)),
            folder: None,
        };
        stream.write_all((serde_json::to_string(&hello)? + "\n").as_bytes()).await?;
        // If the welcome is a refusal, the handshake that follows fails.
        stream.read_line(&mut String::new()).await?;
        Ok(stream)
    }
}
