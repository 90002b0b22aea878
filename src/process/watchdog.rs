//! A small second process that ends our trees if we are killed.
//!
//! It reads notices from a socket, a line each, and acts when that closes. Both ends are always the same binary.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::{self, BufRead, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::net::{SendFlags, send};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};
use serde::{Deserialize, Serialize};

use super::record::TreeRecord;
use super::saved::{SavedTree, SavedTreeId};
use super::{Exit, Mode, Processes, Spec, TreeId, launch};

/// Its name differs from ours, so that `pkill -9 mcpwarden` leaves it to do its job.
const NAME: &CStr = c"warden-watchdog";
/// A watchdog that leaves its socket full for this long is replaced.
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);
/// One that is still ending trees after this long is left to it.
const END_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Serialize, Deserialize)]
pub enum Notice {
    Tree(Box<SavedTree>),
    Spawned(SavedTreeId, i32),
    Gone(SavedTreeId),
}

impl Notice {
    pub fn of(tree: &TreeRecord) -> Self {
        Self::Tree(Box::new(tree.into()))
    }
}

/// The supervisor's handle to the watchdog. Dropping it closes the socket, and the watchdog then ends every tree.
pub struct Watchdog {
    pub(super) pid: Pid,
    pub(super) socket: UnixStream,
}

impl Watchdog {
    pub fn start<'a>(mut trees: impl Iterator<Item = &'a TreeRecord>, trees_lock: Option<&File>) -> io::Result<Self> {
        let (socket, far_end) = UnixStream::pair()?;
        socket.set_write_timeout(Some(WRITE_TIMEOUT))?;
        // The file that we were started from may have been replaced since.
        let program = "/proc/self/exe".into();
        let spec = Spec { program, args: vec!["watchdog".into()], cwd: Some("/".into()), ..Spec::default() };
        let mut command = launch::command(&spec);
        command
            .arg0(OsStr::from_bytes(NAME.to_bytes()))
            .stdin(OwnedFd::from(far_end))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        if let Some(file) = trees_lock {
            // It prints nothing. This only has it hold the lock for as long as it lives.
            command.stdout(file.try_clone()?);
        }
        let watchdog = Self { pid: Pid::from_child(&command.spawn()?), socket };
        log::debug!("started a watchdog as pid {}", watchdog.pid.as_raw_pid());
        match trees.try_for_each(|tree| watchdog.tell(&Notice::of(tree))) {
            Ok(()) => Ok(watchdog),
            Err(error) => {
                watchdog.kill();
                Err(error)
            }
        }
    }

    pub fn tell(&self, notice: &Notice) -> io::Result<()> {
        let mut line = serde_json::to_vec(notice)?;
        line.push(b'\n');
        (&self.socket).write_all(&line)
    }

    /// Has the child report its own pid before its `exec`. It holds the socket open until then, so there is no moment
    /// at which we could be killed and leave it unknown.
    pub fn announce_spawn(&self, command: &mut Command, id: TreeId) -> io::Result<()> {
        let socket = self.socket.try_clone()?;
        let announce = move || {
            let mut line = [b'\n'; 64];
            serde_json::to_writer(line.as_mut_slice(), &Notice::Spawned(id.into(), getpid().as_raw_pid()))?;
            // If the watchdog has just died, its successor is told of this tree.
            let _ = send(&socket, &line, SendFlags::NOSIGNAL);
            Ok(())
        };
        // SAFETY: `announce` fills a buffer on its stack and makes two system calls. It neither allocates nor locks.
        unsafe { command.pre_exec(announce) };
        Ok(())
    }

    /// Has the watchdog end its trees now, and blocks until it has.
    pub fn end_trees(self) -> io::Result<()> {
        drop(self.socket);
        let began = Instant::now();
        while waitpid(Some(self.pid), WaitOptions::NOHANG)?.is_none() {
            if began.elapsed() >= END_TIMEOUT {
                return Err(io::ErrorKind::TimedOut.into());
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    /// Ends the watchdog and leaves the trees running. Its pid is still its own, since the table drops a watchdog that
    /// it reaps.
    pub fn kill(self) {
        if kill_process(self.pid, Signal::KILL).is_ok() {
            let _ = waitpid(Some(self.pid), WaitOptions::empty());
        }
    }
}

/// Runs the watchdog process. It builds no runtime, and so takes little memory, until it has work to do.
pub fn watchdog_main() -> anyhow::Result<()> {
    let has_socket = rustix::net::sockopt::socket_type(io::stdin()).is_ok();
    anyhow::ensure!(has_socket, "`watchdog` is only for the supervisor to run");
    let _ = rustix::thread::set_name(NAME);
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
        // SAFETY: ignoring a signal installs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    let trees = listen(io::stdin().lock());
    crate::sys::runtime::block_on(async {
        Processes::new(Mode::SpawnedOnly, trees, None)?.shutdown().await;
        Ok(())
    })
}

/// Reads notices until the socket closes, and gives the trees that were left.
fn listen(notices: impl BufRead) -> Vec<TreeRecord> {
    let mut trees = BTreeMap::new();
    for line in notices.split(b'\n').map_while(Result::ok) {
        match serde_json::from_slice(&line) {
            Ok(Notice::Tree(saved)) => {
                let tree = TreeRecord::from(*saved);
                trees.insert(tree.id, tree);
            }
            Ok(Notice::Spawned(id, pid)) => drop(trees.entry(id.into()).and_modify(|tree| tree.set_leader(pid))),
            Ok(Notice::Gone(id)) => drop(trees.remove(&id.into())),
            // This is padding, or a line that the supervisor's death cut short.
            Err(_) => {}
        }
    }
    // They are not our children, so their pids are not ours to wait for or to trust.
    trees.into_values().map(|tree| TreeRecord { exit: Some(Exit::Unknown), ..tree }).collect()
}
