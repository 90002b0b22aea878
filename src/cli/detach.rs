//! Starting a supervisor in the background, and bounding its log.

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
use crate::model::units;
use crate::process::leave_session;
use crate::snapshot::CommandError;
use crate::sys::paths::StateDir;

/// Tells a supervisor, and the binaries that it upgrades to, that its stderr is this file.
const LOG_VARIABLE: &str = "MCPWARDEN_DETACHED_LOG";
const MAX_LOG_BYTES: u64 = 4 << 20;
const LOG_CHECK_INTERVAL: Duration = Duration::from_secs(2);
const START_TIMEOUT: Duration = Duration::from_secs(60);
const START_POLL: Duration = Duration::from_millis(10);

/// With the pid of the supervisor that now serves.
pub enum Outcome {
    Started(u32),
    Found(u32),
}

/// Goes through `serve --detach`, so that the supervisor is no child of ours: an agent that ends its `connect`
/// with all descendants must not take the fleet along.
pub fn start_unless_running(config: &Path, state: &StateDir) -> anyhow::Result<()> {
    let ended = serve(config, state)?.args(["--detach", "--unless-running"]).output().context("cannot run itself")?;
    if ended.status.success() { Ok(()) } else { Err(failure(ended.status, &ended.stderr).into()) }
}

/// Those who start at once take turns, and all but the first find a supervisor.
pub fn start(config: &Path, state: &StateDir) -> anyhow::Result<Outcome> {
    state.create()?;
    let turn = File::create(state.start_lock_file()).and_then(|file| file.lock().map(|()| file));
    let _turn = turn.with_context(|| format!("cannot lock {}", state.start_lock_file().display()))?;
    if let Some(pid) = serving(state)? {
        return Ok(Outcome::Found(pid));
    }
    let mut log = open_log(&state.log_file()).with_context(|| format!("cannot open {}", state.log_file().display()))?;
    let earlier = log.metadata()?.len();
    let mut command = serve(config, state)?;
    command.stderr(log.try_clone()?).env(LOG_VARIABLE, state.log_file());
    // The folder that we were started in may be a worktree that is about to be deleted.
    command.current_dir(config.parent().unwrap_or(Path::new("/")));
    // SAFETY: the hook makes two system calls, and so may run between fork and exec.
    let mut child = unsafe { command.pre_exec(leave_session) }.spawn().context("cannot start the supervisor")?;
    await_start(&mut child, state)?.or_else(|status| {
        let mut last_words = Vec::new();
        log.seek(SeekFrom::Start(earlier))?;
        log.take(MAX_LOG_BYTES).read_to_end(&mut last_words)?;
        Err(failure(status, &last_words).into())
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

/// The inner error is how the child ended, if it did before anyone served.
fn await_start(child: &mut Child, state: &StateDir) -> anyhow::Result<Result<Outcome, ExitStatus>> {
    let began = Instant::now();
    while began.elapsed() < START_TIMEOUT {
        let ended = child.try_wait()?;
        match (serving(state)?, ended) {
            (Some(pid), _) if pid == child.id() => return Ok(Ok(Outcome::Started(pid))),
            (Some(pid), _) => return Ok(Ok(Outcome::Found(pid))),
            (None, Some(status)) => return Ok(Err(status)),
            (None, None) => thread::sleep(START_POLL),
        }
    }
    let (pid, waited) = (child.id(), units::duration(START_TIMEOUT));
    bail!("the supervisor (pid {pid}) does not serve after {waited}; see {}", state.log_file().display())
}

/// Passes on the words and the kind of another mcpwarden's failure.
fn failure(status: ExitStatus, stderr: &[u8]) -> CommandError {
    let said = String::from_utf8_lossy(stderr);
    let failure = match said.trim() {
        "" => CommandError::failed(format_args!("the supervisor ended as it started ({status})")),
        said => CommandError::failed(said.trim_start_matches("mcpwarden: ")),
    };
    CommandError { misuse: status.code() == Some(2), ..failure }
}

fn open_log(path: &Path) -> io::Result<File> {
    OpenOptions::new().create(true).read(true).append(true).mode(0o600).open(path)
}

/// In a detached supervisor, keeps the log to its newest part and one older file.
pub fn keep_log_bounded() -> anyhow::Result<()> {
    let Some(path) = std::env::var_os(LOG_VARIABLE).map(PathBuf::from) else { return Ok(()) };
    let watch = move || {
        loop {
            if rustix::fs::fstat(io::stderr()).is_ok_and(|log| log.st_size.unsigned_abs() > MAX_LOG_BYTES) {
                let _ = rotate(&path);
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
    Ok(rustix::stdio::dup2_stderr(open_log(path)?)?)
}
