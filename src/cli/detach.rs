//! Starts a supervisor in the background, and keeps its log from growing without limit.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};

use crate::control::{self, greeting_at};
use crate::daemon;
use crate::model::units;
use crate::process::leave_session;
use crate::snapshot::CommandError;
use crate::sys::paths::{FileId, StateDir};

/// This variable tells a supervisor, and the binaries that it upgrades to, which file its stderr is.
const LOG_VARIABLE: &str = "MCPWARDEN_DETACHED_LOG";
const MAX_LOG_BYTES: u64 = 4 << 20;
const LOG_CHECK_INTERVAL: Duration = Duration::from_secs(2);
const START_TIMEOUT: Duration = Duration::from_secs(60);
const START_POLL: Duration = Duration::from_millis(10);

/// Says whether a supervisor was started or was already running, and gives its pid.
pub enum Startup {
    Started(u32),
    AlreadyRunning(u32),
}

/// Goes through `serve --detach`, so that the supervisor is no child of ours: an agent that ends its `connect`
/// with all descendants must not take the fleet along.
pub fn start_unless_running(config: &Path, state: &StateDir) -> anyhow::Result<()> {
    log::debug!("making sure that a supervisor serves {}, with {}", state.path().display(), config.display());
    let ended = serve(config, state)?.args(["--detach", "--unless-running"]).output().context("cannot run itself")?;
    if ended.status.success() { Ok(()) } else { Err(failure(ended.status, &ended.stderr).into()) }
}

/// Starts a supervisor unless one runs. Processes that call this at once take turns, so that only the first starts one.
pub fn start(config: &Path, state: &StateDir) -> anyhow::Result<Startup> {
    state.create()?;
    let lock = File::create(state.start_lock_file()).and_then(|file| file.lock().map(|()| file));
    let _lock = lock.with_context(|| format!("cannot lock {}", state.start_lock_file().display()))?;
    if let Some(pid) = serving_soon(state)? {
        log::debug!("no supervisor is started, since pid {pid} already serves {}", state.path().display());
        return Ok(Startup::AlreadyRunning(pid));
    }
    let mut log = open_log(&state.log_file()).with_context(|| format!("cannot open {}", state.log_file().display()))?;
    let earlier_bytes = log.metadata()?.len();
    let mut command = serve(config, state)?;
    command.stderr(log.try_clone()?).env(LOG_VARIABLE, state.log_file());
    // The folder that we were started in may be a worktree that is about to be deleted.
    command.current_dir(config.parent().unwrap_or(Path::new("/")));
    // SAFETY: the hook makes two system calls, and so may run between fork and exec.
    let mut child = unsafe { command.pre_exec(leave_session) }.spawn().context("cannot start the supervisor")?;
    log::debug!("started a supervisor as pid {}, since none served {}", child.id(), state.path().display());
    await_start(&mut child, state)?.or_else(|status| {
        let mut stderr = Vec::new();
        log.seek(SeekFrom::Start(earlier_bytes))?;
        log.take(MAX_LOG_BYTES).read_to_end(&mut stderr)?;
        Err(failure(status, &stderr).into())
    })
}

fn serve(config: &Path, state: &StateDir) -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("serve").arg("--config").arg(config).arg("--state-dir").arg(state.path());
    command.stdin(Stdio::null()).stdout(Stdio::null());
    Ok(command)
}

fn serving(state: &StateDir) -> anyhow::Result<Option<u32>> {
    match greeting_at(&state.control_socket()) {
        Ok(greeting) => Ok(Some(greeting.pid)),
        Err(control::Error::Absent(_) | control::Error::Closed) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// A supervisor whose sockets were deleted is given the time to make them again.
fn serving_soon(state: &StateDir) -> anyhow::Result<Option<u32>> {
    let began = Instant::now();
    loop {
        let pid = serving(state)?;
        if pid.is_some() || !daemon::is_claimed(state) || began.elapsed() >= daemon::MEND_TIMEOUT {
            return Ok(pid);
        }
        thread::sleep(START_POLL);
    }
}

/// Waits until a supervisor answers. If the child ends before that, the inner error is its exit status.
fn await_start(child: &mut Child, state: &StateDir) -> anyhow::Result<Result<Startup, ExitStatus>> {
    let began = Instant::now();
    while began.elapsed() < START_TIMEOUT {
        let ended = child.try_wait()?;
        match (serving(state)?, ended) {
            (Some(pid), _) if pid == child.id() => return Ok(Ok(Startup::Started(pid))),
            (Some(pid), _) => return Ok(Ok(Startup::AlreadyRunning(pid))),
            (None, Some(status)) => return Ok(Err(status)),
            (None, None) => thread::sleep(START_POLL),
        }
    }
    let pid = child.id();
    let waited = units::duration(START_TIMEOUT);
    bail!("the supervisor (pid {pid}) does not serve after {waited}; see {}", state.log_file().display())
}

/// Turns the failure of another mcpwarden process into our own, with the same message and exit status.
fn failure(status: ExitStatus, stderr: &[u8]) -> CommandError {
    let message = String::from_utf8_lossy(stderr);
    let failure = match message.trim() {
        "" => CommandError::failed(format_args!("the supervisor ended as it started ({status})")),
        message => CommandError::failed(message.trim_start_matches("mcpwarden: ")),
    };
    CommandError { misuse: status.code() == Some(2), ..failure }
}

fn open_log(path: &Path) -> io::Result<File> {
    OpenOptions::new().create(true).read(true).append(true).mode(0o600).open(path)
}

/// In a detached supervisor, keeps the log to its newest part and one older file, and begins it again if it is deleted.
pub fn keep_log_bounded() -> anyhow::Result<()> {
    let Some(path) = std::env::var_os(LOG_VARIABLE).map(PathBuf::from) else { return Ok(()) };
    let watch = move || {
        loop {
            if rustix::fs::fstat(io::stderr()).is_ok_and(|log| log.st_size.unsigned_abs() > MAX_LOG_BYTES) {
                let _ = rotate(&path);
            } else if !FileId::is_at(io::stderr(), &path) {
                let _ = reopen(&path);
            }
            thread::sleep(LOG_CHECK_INTERVAL);
        }
    };
    thread::Builder::new().name("log".into()).spawn(watch)?;
    Ok(())
}

fn rotate(path: &Path) -> io::Result<()> {
    // If somebody has deleted the file, there is nothing to keep.
    let _ = fs::rename(path, path.with_extension("log.1"));
    reopen(path)
}

fn reopen(path: &Path) -> io::Result<()> {
    Ok(rustix::stdio::dup2_stderr(open_log(path)?)?)
}
