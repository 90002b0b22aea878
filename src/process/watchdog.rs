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
use std::time::Duration;

use rustix::net::{SendFlags, send};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};
use serde::{Deserialize, Serialize};

use super::ledger::Record;
use super::{Custody, Exit, Processes, Spec, TreeId, launch};
use crate::sys::descriptors::{Descriptors, Slot};

/// Not ours, so that `pkill -9 mcpwarden` leaves it to do its job.
const NAME: &CStr = c"warden-watchdog";
/// A watchdog that leaves its socket full for this long is replaced.
const STALL: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub enum Notice {
    Tree(Box<Record>),
    Born(TreeId, i32),
    Gone(TreeId),
}

/// Our side. Dropping it sets the watchdog off.
pub struct Watchdog {
    pid: Pid,
    lifeline: UnixStream,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedWatchdog {
    pid: i32,
    lifeline: Slot,
}

impl Watchdog {
    pub fn start<'a>(mut trees: impl Iterator<Item = &'a Record>, tenancy: Option<&File>) -> io::Result<Self> {
        let (lifeline, far_end) = UnixStream::pair()?;
        lifeline.set_write_timeout(Some(STALL))?;
        // The file that we were started from may have been replaced since.
        let program = "/proc/self/exe".into();
        let spec = Spec { program, args: vec!["watchdog".into()], cwd: Some("/".into()), ..Spec::default() };
        let mut command = launch::command(&spec);
        command
            .arg0(OsStr::from_bytes(NAME.to_bytes()))
            .stdin(OwnedFd::from(far_end))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        if let Some(file) = tenancy {
            // It prints nothing. This only has it hold the lock for as long as it lives.
            command.stdout(file.try_clone()?);
        }
        let watchdog = Self { pid: Pid::from_child(&command.spawn()?), lifeline };
        match trees.try_for_each(|tree| watchdog.tell(&Notice::Tree(Box::new(tree.clone())))) {
            Ok(()) => Ok(watchdog),
            Err(error) => {
                watchdog.dismiss();
                Err(error)
            }
        }
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    pub fn tell(&self, notice: &Notice) -> io::Result<()> {
        let mut line = serde_json::to_vec(notice)?;
        line.push(b'\n');
        (&self.lifeline).write_all(&line)
    }

    /// Has the child report its own pid before its `exec`. It holds the lifeline open until then, so there is no
    /// moment at which we could be killed and leave it unknown.
    pub fn announce_birth(&self, command: &mut Command, id: TreeId) -> io::Result<()> {
        let lifeline = self.lifeline.try_clone()?;
        let announce = move || {
            let mut line = [b'\n'; 64];
            serde_json::to_writer(line.as_mut_slice(), &Notice::Born(id, getpid().as_raw_pid()))?;
            // If the watchdog has just died, its successor is told of this tree.
            let _ = send(&lifeline, &line, SendFlags::NOSIGNAL);
            Ok(())
        };
        // SAFETY: `announce` fills a buffer on its stack and makes two system calls. It neither allocates nor locks.
        unsafe { command.pre_exec(announce) };
        Ok(())
    }

    /// Ends it without setting it off. Its pid is still its own, since the ledger drops a watchdog that it reaps.
    pub fn dismiss(self) {
        if kill_process(self.pid, Signal::KILL).is_ok() {
            let _ = waitpid(Some(self.pid), WaitOptions::empty());
        }
    }

    pub fn save(&self, descriptors: &mut Descriptors) -> io::Result<SavedWatchdog> {
        Ok(SavedWatchdog { pid: self.pid.as_raw_pid(), lifeline: descriptors.keep(&self.lifeline)? })
    }

    pub fn restore(saved: SavedWatchdog, descriptors: &mut Descriptors) -> io::Result<Self> {
        let pid = Pid::from_raw(saved.pid.max(0)).ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self { pid, lifeline: descriptors.take(saved.lifeline)?.into() })
    }
}

/// The watchdog's side. It builds no runtime, and so takes little memory, until it has work to do.
pub fn watchdog_main() -> anyhow::Result<()> {
    let has_lifeline = rustix::net::sockopt::socket_type(io::stdin()).is_ok();
    anyhow::ensure!(has_lifeline, "`watchdog` is only for the supervisor to run");
    let _ = rustix::thread::set_name(NAME);
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
        // SAFETY: ignoring a signal installs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    let trees = listen(io::stdin().lock());
    crate::sys::runtime::block_on(async {
        Processes::new(Custody::Guest, trees, None)?.shutdown().await;
        Ok(())
    })
}

/// The trees that were left when the notices ended.
fn listen(notices: impl BufRead) -> Vec<Record> {
    let mut trees = BTreeMap::new();
    for line in notices.split(b'\n').map_while(Result::ok) {
        match serde_json::from_slice(&line) {
            Ok(Notice::Tree(tree)) => drop(trees.insert(tree.id, *tree)),
            Ok(Notice::Born(id, pid)) => drop(trees.entry(id).and_modify(|tree| tree.born(pid))),
            Ok(Notice::Gone(id)) => drop(trees.remove(&id)),
            // Padding, or a line that the supervisor's death cut short.
            Err(_) => {}
        }
    }
    // They are not our children, so their pids are not ours to wait for or to trust.
    trees.into_values().map(|tree| Record { exit: Some(Exit::Unknown), ..tree }).collect()
}
