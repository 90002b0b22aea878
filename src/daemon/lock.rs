//! One supervisor for each state folder. The lock's file holds its pid while it runs, and nothing after a clean end.
//!
//! That file can be deleted, so a supervisor also claims a name for its folder among the kernel's abstract sockets.
//! Anybody can take such a name, and another container may have another folder at the same path. So a claim forbids
//! nothing. It only makes a newcomer wait until its holder has had the time to lock the folder again.

use std::fs::{File, TryLockError};
use std::io::{self, read_to_string};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::MEND_TIMEOUT;
use crate::sys::descriptors::{Descriptors, Slot};
use crate::sys::paths::{FileId, StateDir};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A newcomer that waits takes the lock for an instant at each look. Only one that keeps it has taken our place.
const RENEWAL_ATTEMPTS: usize = 20;

#[derive(Clone)]
pub struct Lock(Arc<Mutex<Held>>);

struct Held {
    file: File,
    claim: Option<UnixDatagram>,
}

pub enum Renewal {
    Unneeded,
    Done,
    /// Another supervisor has locked the new file.
    Taken,
}

fn claimed_name(state: &StateDir) -> io::Result<SocketAddr> {
    let digest = Sha256::digest(state.path().canonicalize()?.as_os_str().as_encoded_bytes());
    SocketAddr::from_abstract_name(format!("mcpwarden/{}/{digest:x}", rustix::process::geteuid().as_raw()))
}

fn claim(state: &StateDir) -> io::Result<UnixDatagram> {
    UnixDatagram::bind_addr(&claimed_name(state)?)
}

/// Tells whether a supervisor seems to run in this folder, whatever has become of its files.
pub fn is_claimed(state: &StateDir) -> bool {
    claimed_name(state).and_then(|name| UnixDatagram::unbound()?.connect_addr(&name)).is_ok()
}

fn open(state: &StateDir) -> anyhow::Result<File> {
    let path = state.lock_file();
    let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
    file.with_context(|| format!("cannot lock {}", path.display()))
}

/// Gives false if another process holds the lock.
fn try_lock(file: &File, state: &StateDir) -> anyhow::Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error).context(format!("cannot lock {}", state.lock_file().display())),
    }
}

impl Lock {
    /// Takes the lock, and gives the pid of an earlier supervisor that did not end cleanly. This blocks.
    pub fn take(state: &StateDir) -> anyhow::Result<(Self, Option<u32>)> {
        let began = Instant::now();
        loop {
            let file = open(state)?;
            let is_ours = try_lock(&file, state)?;
            let pid: Option<u32> = read_to_string(&file).ok().and_then(|text| text.trim().parse().ok());
            if !is_ours {
                bail!(
                    "a supervisor ({}) already holds {}; `mcpwarden stop` ends it, or --state-dir names another folder",
                    pid.map_or_else(|| "still starting".into(), |pid| format!("pid {pid}")),
                    state.path().display()
                );
            }
            match claim(state) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && began.elapsed() < MEND_TIMEOUT => drop(file),
                claim => return Ok((Self::new(file, claim.ok()), pid)),
            }
            sleep(POLL_INTERVAL);
        }
    }

    fn new(file: File, claim: Option<UnixDatagram>) -> Self {
        Self(Arc::new(Mutex::new(Held { file, claim })))
    }

    pub fn save(&self, descriptors: &mut Descriptors) -> io::Result<Slot> {
        descriptors.keep(&self.0.lock().file)
    }

    pub fn inherit(descriptor: OwnedFd, state: &StateDir) -> Self {
        Self::new(descriptor.into(), claim(state).ok())
    }

    /// Makes the folder and the lock's file again if they have gone. This blocks.
    pub fn renew(&self, state: &StateDir) -> anyhow::Result<Renewal> {
        let ours = FileId::from(self.0.lock().file.metadata()?);
        if self.0.lock().claim.is_none() {
            self.0.lock().claim = claim(state).ok();
        }
        if FileId::at(&state.lock_file()) == Some(ours) {
            return Ok(Renewal::Unneeded);
        }
        state.create()?;
        let file = open(state)?;
        // The disk may only have failed to answer a moment ago.
        if FileId::from(file.metadata()?) == ours {
            return Ok(Renewal::Unneeded);
        }
        for _ in 0..RENEWAL_ATTEMPTS {
            if try_lock(&file, state)? {
                self.0.lock().file = file;
                self.mark_running();
                return Ok(Renewal::Done);
            }
            sleep(POLL_INTERVAL);
        }
        Ok(Renewal::Taken)
    }

    /// A full disk must not keep the supervisor from serving, so this may do nothing.
    pub fn mark_running(&self) {
        let _: io::Result<()> = self.0.lock().file.write_all_at(format!("{:<10}\n", std::process::id()).as_bytes(), 0);
    }

    pub fn mark_clean_end(&self) {
        let _ = self.0.lock().file.set_len(0);
    }
}
