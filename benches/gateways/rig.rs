//! One contender, running before its servers, and what its own processes use.

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use procfs::process::Process;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tempfile::TempDir;

use crate::client::{Client, Work};
use crate::echo;

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
pub enum Gateway {
    /// None: the client starts the server itself.
    Pipe,
    Haproxy,
    McpProxy,
    Warden,
    /// mcpwarden, reached through its stdio bridge.
    Connect,
}

impl Gateway {
    pub fn program(self, mcpwarden: &Path) -> Option<PathBuf> {
        match self {
            Self::Pipe => std::env::current_exe().ok(),
            Self::Haproxy => which::which("haproxy").or_else(|_| which::which("/usr/sbin/haproxy")).ok(),
            Self::McpProxy => which::which("mcp-proxy").ok(),
            Self::Warden | Self::Connect => std::path::absolute(mcpwarden).ok(),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Setup {
    pub gateway: Gateway,
    /// They are called `s0`, `s1` and so on, and are all legacy.
    pub servers: usize,
    /// On each server.
    pub tools: usize,
    pub modern_agent: bool,
    /// Calls go to one endpoint for all servers, under prefixed names.
    pub merged: bool,
}

pub struct Rig {
    pub setup: Setup,
    pub port: u16,
    program: PathBuf,
    /// The gateway is the last.
    children: Vec<Child>,
    folder: TempDir,
}

impl Rig {
    pub fn start(setup: &Setup, program: &Path) -> Result<Self> {
        let (port, folder) = (free_port()?, tempfile::tempdir()?);
        let mut rig = Self { setup: *setup, port, program: program.into(), children: Vec::new(), folder };
        match setup.gateway {
            Gateway::Pipe => return Ok(rig),
            Gateway::Haproxy => rig.haproxy().and_then(|config| rig.launch(&["-db", "-f", "config.toml"], &config))?,
            Gateway::McpProxy => rig.launch(&["--config", "config.toml"], &rig.mcp_proxy()?)?,
            Gateway::Warden | Gateway::Connect => rig.launch(&["serve"], &rig.mcpwarden()?)?,
        }
        retry(|| block_on(rig.call_each_server()))
            .with_context(|| fs::read_to_string(rig.folder.path().join("log")).unwrap_or_default())?;
        Ok(rig)
    }

    async fn call_each_server(&self) -> Result<()> {
        let mut client = Client::open(self, 0).await?;
        for server in 0..self.setup.servers {
            if self.setup.merged {
                client.server = server;
            } else {
                client = Client::open(self, server).await?;
            }
            client.call(Work::Small).await?;
        }
        Ok(())
    }

    /// The contender's program, in its own folder and environment.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let (mut command, folder) = (Command::new(&self.program), self.folder.path());
        command.args(arguments).current_dir(folder).env_clear().env("HOME", folder).stdin(Stdio::null());
        command.env("MCPWARDEN_CONFIG", folder.join("config.toml")).env("MCPWARDEN_STATE_DIR", folder.join("state"));
        command
    }

    fn launch(&mut self, arguments: &[&str], config: &str) -> Result<()> {
        let (path, log) = (self.folder.path().join("config.toml"), File::create(self.folder.path().join("log"))?);
        fs::write(&path, config)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
        self.children.push(self.command(arguments).stdout(log.try_clone()?).stderr(log).spawn()?);
        Ok(())
    }

    /// Also starts the servers, in their HTTP form.
    fn haproxy(&mut self) -> Result<String> {
        let mut config = format!(
            "global\n maxconn 1024\ndefaults\n mode http\n http-reuse always\n timeout connect 5s\n timeout client 50s\n \
             timeout server 50s\nfrontend agents\n bind 127.0.0.1:{}\n",
            self.port
        );
        let mut backends = String::new();
        for server in 0..self.setup.servers {
            let (port, mut echo) = (free_port()?, Command::new(std::env::current_exe()?));
            self.children.push(echo.args([echo::COMMAND, &self.setup.tools.to_string(), &port.to_string()]).spawn()?);
            retry(|| Ok(TcpStream::connect(("127.0.0.1", port))?))?;
            config += &format!(" use_backend s{server} if {{ path /mcp/s{server} }}\n");
            backends += &format!("backend s{server}\n server only 127.0.0.1:{port}\n");
        }
        Ok(config + &backends)
    }

    fn mcp_proxy(&self) -> Result<String> {
        let head = format!(
            "[proxy]\nname = 'bench'\nseparator = '__'\nlisten = {{ host = '127.0.0.1', port = {} }}\n\
             [observability]\nlog_level = 'error'\n",
            self.port
        );
        Ok(head + &self.entries(|name| format!("[[backends]]\nname = '{name}'\ntransport = 'stdio'"))?)
    }

    /// The breaker, metrics and history cannot be switched off. Only the fleet's bounds are widened.
    fn mcpwarden(&self) -> Result<String> {
        let head = format!(
            "[gateway]\nlisten = '127.0.0.1:{}'\n[fleet]\nmax_servers = {}\nserver_memory = '1MiB'\n",
            self.port, self.setup.servers
        );
        Ok(head + &self.entries(|name| format!("[servers.{name}]"))?)
    }

    fn entries(&self, table: impl Fn(String) -> String) -> Result<String> {
        let (command, args) = (json!(std::env::current_exe()?), json!([echo::COMMAND, self.setup.tools.to_string()]));
        let entry = |server| format!("{}\ncommand = {command}\nargs = {args}\n", table(format!("s{server}")));
        Ok((0..self.setup.servers).map(entry).collect())
    }

    /// The gateway and its helpers, such as our watchdog, without the servers.
    pub fn own_processes(&self) -> Result<Processes> {
        let gateway = self.children.last().context("there is no gateway")?.id() as i32;
        let echo = std::env::current_exe()?;
        let is_helper = |process: &Process| {
            process.stat().is_ok_and(|stat| stat.ppid == gateway) && process.exe().is_ok_and(|exe| exe != echo)
        };
        let all = procfs::process::all_processes()?.flatten();
        Ok(Processes(all.filter(|process| process.pid == gateway || is_helper(process)).collect()))
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        for mut child in self.children.drain(..).rev() {
            kill_process(Pid::from_child(&child), Signal::TERM).ok();
            retry(|| child.try_wait()?.context("it still runs")).ok();
            child.kill().and_then(|()| child.wait()).ok();
        }
    }
}

pub struct Processes(Vec<Process>);

impl Processes {
    pub fn cpu(&self) -> Result<Duration> {
        let nanoseconds = self.sum(|process| {
            let mut clock = 0;
            // SAFETY: `clock` outlives the call. Only this clock is exact and also counts threads that have ended.
            let found = unsafe { libc::clock_getcpuclockid(process.pid, &mut clock) } == 0;
            let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
            // SAFETY: as above, for `time`.
            ensure!(found && unsafe { libc::clock_gettime(clock, &mut time) } == 0, "the process has gone");
            Ok(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
        });
        nanoseconds.map(Duration::from_nanos)
    }

    pub fn pss(&self) -> Result<u64> {
        self.sum(|process| {
            Ok(process.smaps_rollup()?.memory_map_rollup.iter().map(|map| map.extension.map["Pss"]).sum())
        })
    }

    pub fn peak_rss(&self) -> Result<u64> {
        self.sum(|process| Ok(process.status()?.vmhwm.context("no VmHWM")? * 1024))
    }

    fn sum(&self, figure: impl Fn(&Process) -> Result<u64>) -> Result<u64> {
        self.0.iter().map(figure).sum()
    }
}

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

fn retry<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        match attempt() {
            Err(_) if began.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(10)),
            outcome => return outcome,
        }
    }
}
