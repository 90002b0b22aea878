//! Runs one of the demo's servers. It is a real rmcp server on stdio, which has a fault for as long as a file says so.

use std::ffi::CString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, future, process};

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, ErrorData, Implementation, JsonObject,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool,
};
use rmcp::service::RequestContext;
use rmcp::{RoleServer, ServerHandler, ServiceExt};
use tokio::time::sleep;

use super::profiles::ServerProfile;
use crate::model::named_enum;

/// This folder is beside the config, where a server starts. It holds a file for each server that has a fault.
pub const FAULTS_FOLDER: &str = "faults";
/// Another process holds the lock on this file in the demo's folder, and a server hangs by waiting for it.
pub const LOCK_FILE: &str = "index.lock";
const OUTAGE_MESSAGE: &str = "cannot reach egress-proxy:3128: connection refused";
const FAULT_CHECK_INTERVAL: Duration = Duration::from_millis(250);
const LEAK_STEP_MEBIBYTES: usize = 3;
const MAX_LEAK_STEPS: usize = 32;

named_enum! {
    InjectedFault {
        /// Calls never end, though pings are answered.
        Stall = "stall",
        /// Calls take about a second.
        Slow = "slow",
        /// Every call is answered with an error.
        Reject = "reject",
        /// A backend that several servers share is down, so every call fails at once with the same error.
        Outage = "outage",
        /// It exits, and does so again at each start.
        Crash = "crash",
        /// This process waits for a lock, and never answers anything again.
        Hang = "hang",
        /// This process grows.
        Leak = "leak",
    }
}

pub async fn serve(profile: &'static ServerProfile) -> anyhow::Result<()> {
    // A diagnosis names a process by this, and would otherwise seem to blame mcpwarden.
    let _ = rustix::thread::set_name(&CString::new(profile.name)?);
    let server = Server(profile);
    server.crash_if_told();
    let _held = std::hint::black_box(memory(profile.mebibytes));
    log(format_args!("INFO  {} is up, with {} tools", profile.name, profile.tools.len()));
    let service = server.serve(rmcp::transport::stdio()).await?;
    tokio::spawn(server.watch_for_faults());
    service.waiting().await?;
    Ok(())
}

/// The memory is filled with ones, since the kernel would not really allocate zeroes.
fn memory(mebibytes: usize) -> Vec<u8> {
    vec![1; mebibytes << 20]
}

fn log(line: std::fmt::Arguments) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

#[derive(Clone, Copy)]
struct Server(&'static ServerProfile);

impl Server {
    fn fault_file(self) -> PathBuf {
        Path::new(FAULTS_FOLDER).join(self.0.name)
    }

    fn fault(self) -> Option<InjectedFault> {
        let word = fs::read_to_string(self.fault_file()).ok()?;
        InjectedFault::ALL.iter().copied().find(|fault| fault.as_str() == word)
    }

    fn crash_if_told(self) {
        if self.fault() == Some(InjectedFault::Crash) {
            log(format_args!("FATAL {}", self.0.error_message));
            process::exit(1);
        }
    }

    /// The file of a hang or a leak is removed once it has been read, so that a restart cures the fault.
    async fn watch_for_faults(self) {
        loop {
            sleep(FAULT_CHECK_INTERVAL).await;
            self.crash_if_told();
            match self.fault() {
                Some(InjectedFault::Hang) if fs::remove_file(self.fault_file()).is_ok() => {
                    log(format_args!("WARN  {}", self.0.error_message));
                    let _ = fs::File::open(LOCK_FILE).and_then(|file| file.lock());
                }
                Some(InjectedFault::Leak) if fs::remove_file(self.fault_file()).is_ok() => drop(tokio::spawn(leak())),
                _ => {}
            }
        }
    }

    async fn work(self, tool: &str, usual_milliseconds: u64) -> CallToolResult {
        if self.fault() == Some(InjectedFault::Outage) {
            return CallToolResult::error(vec![ContentBlock::text(OUTAGE_MESSAGE)]);
        }
        let usual_milliseconds = if self.fault() == Some(InjectedFault::Slow) { 800 } else { usual_milliseconds };
        let milliseconds = fastrand::u64(usual_milliseconds / 2..=usual_milliseconds * 3 / 2);
        sleep(Duration::from_millis(milliseconds)).await;
        let fault = self.fault().filter(|fault| matches!(fault, InjectedFault::Stall | InjectedFault::Reject));
        let Some(fault) = fault else {
            log(format_args!("INFO  {tool} took {milliseconds}ms"));
            return CallToolResult::success(vec![ContentBlock::text("done")]);
        };
        log(format_args!("ERROR {tool}: {}", self.0.error_message));
        match fault {
            InjectedFault::Stall => future::pending().await,
            _ => CallToolResult::error(vec![ContentBlock::text(self.0.error_message)]),
        }
    }
}

async fn leak() {
    log(format_args!("WARN  the cache has stopped dropping old entries"));
    for _ in 0..MAX_LEAK_STEPS {
        std::hint::black_box(memory(LEAK_STEP_MEBIBYTES).leak());
        sleep(FAULT_CHECK_INTERVAL).await;
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        let info = ServerConfig::new(ServerCapabilities::builder().enable_tools().build());
        info.with_server_info(Implementation::new(self.0.name, env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let schema = JsonObject::from_iter([("type".into(), "object".into())]);
        let tools =
            self.0.tools.iter().map(|(name, _)| Tool::new(*name, "Takes a while, and does nothing.", schema.clone()));
        Ok(ListToolsResult::with_all_items(tools.collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let tool = self.0.tools.iter().find(|(name, _)| *name == request.name);
        let (tool, milliseconds) = tool.ok_or_else(|| ErrorData::invalid_params("no such tool", None))?;
        let result = context.ct.run_until_cancelled(self.work(tool, *milliseconds)).await;
        result.map(Into::into).ok_or_else(|| ErrorData::internal_error("cancelled", None))
    }
}
