//! A lab is one test's scratch folder, with the processes that it starts.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use super::{Era, MEMORY_CAP_KIB, Mock, Warden, free_port, wait_for};

#[derive(Clone)]
pub struct Lab {
    /// This lab's supervisor listens on this port.
    pub port: u16,
    pub binary: PathBuf,
    folder: Arc<Folder>,
}

struct Folder {
    dir: TempDir,
    env: Mutex<Vec<(String, String)>>,
}

impl Default for Lab {
    fn default() -> Self {
        Self::new()
    }
}

impl Lab {
    pub fn new() -> Self {
        let dir = tempfile::Builder::new().prefix("mw").tempdir_in(std::env::temp_dir().canonicalize().unwrap());
        let folder = Arc::new(Folder { dir: dir.unwrap(), env: Mutex::default() });
        Self { port: free_port(), binary: env!("CARGO_BIN_EXE_mcpwarden").into(), folder }
    }

    /// The lab's folder is also `HOME`, and the current folder of every command.
    pub fn dir(&self) -> &Path {
        self.folder.dir.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir().join(name)
    }

    /// Replaces a file atomically, making its folders.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let draft = self.path(&format!("{name}.draft"));
        fs::write(&draft, content).unwrap();
        fs::set_permissions(&draft, fs::Permissions::from_mode(0o600)).unwrap();
        fs::rename(draft, &path).unwrap();
        path
    }

    /// Reads a file, or gives an empty string if it is missing.
    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    /// Writes `config.toml`. Keys that come before the first table belong to `[gateway]`, after `listen`.
    pub fn configure(&self, config: &str) {
        self.write("config.toml", format!("[gateway]\nlisten = \"127.0.0.1:{}\"\n{config}\n", self.port));
    }

    /// Configures and starts the supervisor, and waits until it answers.
    pub fn serve(&self, config: &str) -> Warden {
        self.configure(config);
        Warden::start(self, self.command(&["serve"]))
    }

    /// Works like `serve`, under a cap on memory. Each server that it starts inherits a cap of that size.
    pub fn serve_capped(&self, config: &str) -> Warden {
        self.configure(config);
        let mut serve = self.program("sh");
        serve.arg("-c").arg(format!("ulimit -d {MEMORY_CAP_KIB} && exec \"$0\" serve")).arg(&self.binary);
        Warden::start(self, serve)
    }

    /// Describes a mock server for the supervisor to start.
    pub fn mock(&self, name: &str, era: Era) -> Mock {
        Mock::new(self, name, era, None)
    }

    /// Describes a mock server on a loopback port, which `Mock::launch` starts.
    pub fn network_mock(&self, name: &str, era: Era) -> Mock {
        Mock::new(self, name, era, Some(free_port()))
    }

    /// Sets a variable for the commands that start from now on.
    pub fn set_env(&self, name: &str, value: &str) {
        self.folder.env.lock().push((name.into(), value.into()));
    }

    /// Prepares any program to run in this lab's environment.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", self.dir());
        command.env("MCPWARDEN_CONFIG", self.path("config.toml")).env("MCPWARDEN_STATE_DIR", self.path("state"));
        command.env("LANG", "C.UTF-8").envs(self.folder.env.lock().clone());
        command.current_dir(self.dir()).stdin(Stdio::null());
        command
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.program(&self.binary);
        command.args(arguments);
        command
    }

    /// Runs mcpwarden to its end.
    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> Run {
        Run::of(&mut self.command(arguments))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // This ends a supervisor that a test detached, which is reached through this folder's own socket.
        let state = self.dir.path().join("state");
        if state.exists() {
            let mut stop = Command::new(env!("CARGO_BIN_EXE_mcpwarden"));
            stop.arg("stop").env_clear().env("HOME", self.dir.path()).env("MCPWARDEN_STATE_DIR", state);
            if let Ok(child) = stop.stdout(Stdio::null()).stderr(Stdio::null()).spawn() {
                let mut stop = Process(child);
                super::try_wait_for(|| stop.exited());
            }
        }
        if std::thread::panicking() {
            self.dir.disable_cleanup(true);
            eprintln!("the test's files are kept in {}", self.dir.path().display());
        }
    }
}

/// The child is killed when this is dropped.
pub struct Process(pub Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn exited(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().unwrap()
    }

    pub fn signal(&mut self, signal: Signal) {
        // Until we have reaped it, its pid can be nobody else's.
        if self.exited().is_none() {
            kill_process(Pid::from_child(&self.0), signal).unwrap();
        }
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for("the process ends", || self.exited())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

/// This is what a finished command left behind.
#[derive(Debug)]
pub struct Run {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    #[track_caller]
    pub fn of(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let status = Process::spawn(command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap())).wait();
        let [stdout, stderr] = [stdout, stderr].map(|file| String::from_utf8_lossy(&fs::read(file).unwrap()).into());
        Self { code: status.code(), stdout, stderr }
    }

    /// Gives the output of a command that must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }
}
