//! Finds a program, and starts it with nothing of ours attached.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, setsid};

/// This is searched when a server's environment has no PATH.
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// The kernel reads this much of a script for its `#!` line (`BINPRM_BUF_SIZE`).
const SCRIPT_HEAD_BYTES: u64 = 256;
/// This is Linux's `_NSIG`.
const LAST_SIGNAL: i32 = 64;

/// Children get the soft limit that we were started with, since programs that use `select` break under a higher one.
static CHILDRENS_DESCRIPTOR_LIMIT: Mutex<Option<u64>> = Mutex::new(None);

#[derive(Clone, Debug, Default)]
pub struct Spec {
    /// This is a full path, as [`locate`] gives it.
    pub program: PathBuf,
    pub args: Vec<String>,
    /// This is the child's whole environment. It inherits nothing.
    pub env: BTreeMap<OsString, OsString>,
    pub cwd: Option<PathBuf>,
}

/// Our ends of a child's three pipes, in blocking mode.
#[derive(Debug)]
pub struct Pipes {
    pub stdin: OwnedFd,
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
}

impl Pipes {
    pub(super) fn of(child: Child) -> io::Result<Self> {
        match (child.stdin, child.stdout, child.stderr) {
            (Some(stdin), Some(stdout), Some(stderr)) => {
                Ok(Self { stdin: stdin.into(), stdout: stdout.into(), stderr: stderr.into() })
            }
            _ => Err(io::ErrorKind::BrokenPipe.into()),
        }
    }
}

/// Finds the file that `command` names for a child with this PATH and folder, or says why there is none.
pub fn locate(command: &str, path_var: Option<&OsStr>, cwd: Option<&Path>) -> Result<PathBuf, String> {
    if let Some(cwd) = cwd.filter(|cwd| !cwd.is_dir()) {
        return Err(format!("its folder {} does not exist; create it or change `cwd`", cwd.display()));
    }
    let folder = std::path::absolute(cwd.unwrap_or(Path::new("."))).unwrap_or_else(|_| "/".into());
    let path = path_var.unwrap_or(OsStr::new(DEFAULT_PATH));
    let file = folder.join(command);
    let found = which::which_in(command, Some(path), &folder).map(|found| folder.join(found));
    let program = found.map_err(|_| match command {
        _ if command.contains('/') && file.is_file() => format!("{} is not executable; try chmod +x", file.display()),
        _ if command.contains(' ') && !file.exists() => format!(
            "`{command}` was not found in PATH ({}); `command` is the program alone, and its arguments go in `args`",
            path.display()
        ),
        _ if command.contains('/') => format!("there is no program at {}", file.display()),
        _ => format!("`{command}` was not found in PATH ({}); install it or give its full path", path.display()),
    })?;
    match interpreter_of(&program).filter(|interpreter| !folder.join(interpreter).exists()) {
        Some(missing) => Err(format!("{} is a script for {missing:?}, which does not exist", program.display())),
        None => Ok(program),
    }
}

/// Reads what follows a script's `#!`, as the kernel does.
fn interpreter_of(program: &Path) -> Option<PathBuf> {
    let mut head = Vec::new();
    File::open(program).ok()?.take(SCRIPT_HEAD_BYTES).read_to_end(&mut head).ok()?;
    let mut words = head.strip_prefix(b"#!")?.split(|byte| b" \t\n".contains(byte));
    words.find(|word| !word.is_empty()).map(|word| OsStr::from_bytes(word).into())
}

/// Lets this process open as many descriptors as it may. Its children keep the limit that it was started with.
pub fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    if setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).is_ok() {
        let mut original = CHILDRENS_DESCRIPTOR_LIMIT.lock();
        *original = original.or(limit.current);
    }
}

pub(super) fn childrens_descriptor_limit() -> Option<u64> {
    *CHILDRENS_DESCRIPTOR_LIMIT.lock()
}

pub(super) fn set_childrens_descriptor_limit(limit: Option<u64>) {
    *CHILDRENS_DESCRIPTOR_LIMIT.lock() = limit;
}

/// Builds the command for a child in a session of its own, with pipes for its three descriptors and no others.
pub(super) fn command(spec: &Spec) -> Command {
    let mut command = Command::new(&spec.program);
    command.args(&spec.args).env_clear().envs(&spec.env);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    if let Some(cwd) = &spec.cwd {
        command.current_dir(cwd);
    }
    let ours = getrlimit(Resource::Nofile);
    let limit = Rlimit { current: childrens_descriptor_limit().min(ours.current).or(ours.current), ..ours };
    // SAFETY: between `fork` and `exec`, `detach` makes only system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(move || detach(limit)) };
    command
}

/// Takes a session of its own, and lets no descriptor past the first three survive the `exec`. It is meant for
/// `pre_exec`. A descriptor that was leaked to us, such as a pipe whose end somebody awaits, must not stay open for the
/// child's life.
pub fn leave_session() -> io::Result<()> {
    setsid()?;
    // SAFETY: it only marks descriptors. A kernel before 5.11 refuses, which does no harm.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
    Ok(())
}

fn detach(descriptor_limit: Rlimit) -> io::Result<()> {
    leave_session()?;
    setrlimit(Resource::Nofile, descriptor_limit)?;
    // SAFETY: plain system calls on a set that lives on this stack. An ignored or blocked signal (under `nohup`, say)
    // would otherwise outlive the `exec`.
    unsafe {
        for signal in 1..=LAST_SIGNAL {
            libc::signal(signal, libc::SIG_DFL);
        }
        let mut none = std::mem::zeroed();
        libc::sigemptyset(&mut none);
        libc::sigprocmask(libc::SIG_SETMASK, &none, std::ptr::null_mut());
    }
    Ok(())
}

/// Names the likely cause where the system's own words mislead.
pub(super) fn explain(error: io::Error, spec: &Spec) -> io::Error {
    let hint = match error.raw_os_error() {
        Some(libc::EMFILE) => {
            let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            format!("; the supervisor is at its limit of {limit} open files (ulimit -n, or LimitNOFILE in its unit)")
        }
        Some(libc::EAGAIN) => {
            "; the supervisor is at its limit of processes (ulimit -u, or TasksMax in its unit)".into()
        }
        Some(libc::ENOENT) if spec.program.is_file() => "; the interpreter that it names is missing".to_owned(),
        _ => String::new(),
    };
    io::Error::new(error.kind(), format!("cannot run {}: {error}{hint}", spec.program.display()))
}
