//! Runs the demo's agents. They are rmcp clients that call through the gateway's socket, as `connect` does.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use rmcp::ServiceExt;
use rmcp::model::{CallToolRequestParams, ClientConfig, ProtocolVersion};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep};

use super::profiles;
use crate::gateway::hello::{self, Hello};
use crate::sys::paths;

const SOMETIMES_QUIET: [&str; 3] = ["browser", "github", "slack"];
const QUIET_TIME: Duration = Duration::from_secs(4);
const QUIET_EVERY: Duration = Duration::from_secs(9);

/// Describes how one agent uses one server.
pub struct Workload {
    pub agent: &'static str,
    pub server: &'static str,
    pub workspace: Option<&'static str>,
    first_call: Duration,
    /// The agent waits about this long after each answer.
    pause: Duration,
}

const fn workload(agent: &'static str, server: &'static str, first_call: u64, pause: u64) -> Workload {
    let (first_call, pause) = (Duration::from_millis(first_call), Duration::from_millis(pause));
    Workload { agent, server, workspace: None, first_call, pause }
}

/// Nine instances are wanted and the cap is seven, so the four that are seldom used take turns.
pub const WORKLOADS: &[Workload] = &[
    workload("web-tester", "browser", 200, 300),
    workload("support-bot", "browser", 900, 2500),
    workload("code-review", "github", 100, 350),
    workload("web-tester", "github", 700, 1500),
    workload("nightly-report", "postgres", 100, 250),
    workload("support-bot", "postgres", 300, 900),
    workload("code-review", "postgres", 600, 1800),
    workload("support-bot", "search", 1400, 2500),
    workload("support-bot", "slack", 500, 1200),
    workload("nightly-report", "slack", 1500, 3000),
    workload("support-bot", "sentry", 800, 30_000),
    workload("code-review", "memory", 15_000, 35_000),
    Workload { workspace: Some("api"), ..workload("code-review", "files", 1000, 5000) },
    Workload { workspace: Some("web"), ..workload("web-tester", "files", 8000, 25_000) },
];

impl Workload {
    /// Makes calls until its task is aborted. Like a real agent, it connects again if it is turned away.
    pub async fn run(&self, socket: PathBuf, workspaces: PathBuf) {
        let began = Instant::now();
        sleep(self.first_call).await;
        loop {
            let _ = self.call_until_cut_off(&socket, &workspaces, began).await;
            sleep(self.pause).await;
        }
    }

    async fn call_until_cut_off(&self, socket: &Path, workspaces: &Path, began: Instant) -> anyhow::Result<()> {
        let profile = profiles::named(self.server).context("no such server")?;
        let info = ClientConfig::default().with_protocol_version(ProtocolVersion::LATEST_WITH_INITIALIZE);
        let client = info.serve(self.connect(socket, workspaces).await?).await?;
        loop {
            // The tools at the start of the list are called most often.
            let favourites = profile.tools.iter().take(fastrand::usize(1..=profile.tools.len()));
            let (tool, _) = fastrand::choice(favourites).context("no tools")?;
            client.call_tool(CallToolRequestParams::new(*tool)).await?;
            sleep(self.pause.mul_f64(0.75 + fastrand::f64() / 2.0)).await;
            sleep(self.quiet_time_left(began.elapsed())).await;
        }
    }

    /// Only a silent server is probed, so the busiest ones are left alone now and then.
    fn quiet_time_left(&self, elapsed: Duration) -> Duration {
        let left = QUIET_EVERY - Duration::from_secs(elapsed.as_secs() % QUIET_EVERY.as_secs());
        if left <= QUIET_TIME && SOMETIMES_QUIET.contains(&self.server) { left } else { Duration::ZERO }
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
            ..Hello::default()
        };
        stream.write_all((serde_json::to_string(&hello)? + "\n").as_bytes()).await?;
        // If the welcome is a refusal, the handshake that follows fails.
        stream.read_line(&mut String::new()).await?;
        Ok(stream)
    }
}
