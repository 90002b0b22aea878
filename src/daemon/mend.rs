//! Makes the state folder, and what is in it, again if they are deleted while we run.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::Daemon;
use super::kept_files::KeptFiles;
use super::lock::{Lock, Renewal};
use crate::snapshot::{Event, EventKind};
use crate::sys::paths::{SocketFile, StateDir};
use crate::sys::{blocking, task};

const MEND_INTERVAL: Duration = Duration::from_secs(2);
/// A supervisor that runs has made its lock and its sockets again after this long.
pub const MEND_TIMEOUT: Duration = Duration::from_secs(6);
/// A warning names this many files, and counts the rest.
const NAMED_FILES: usize = 8;

/// What one look at the disk found and did.
struct Look {
    has_lost_sockets: bool,
    remade: Vec<PathBuf>,
}

impl Daemon {
    /// Returns only if another supervisor has taken our folder, and then we must stop without touching it.
    pub(super) async fn keep_mending(&self, files: &Arc<Mutex<KeptFiles>>) {
        while task::has_panicked(self.mend_until_displaced(files)).await {}
    }

    /// What was deleted since the last look would otherwise be lost with us. A failure must not hold up the stop.
    pub(super) async fn mend_before_stop(&self, files: &Arc<Mutex<KeptFiles>>) {
        let (state, lock, files) = (self.state.clone(), self.lock.clone(), files.clone());
        let last_look = blocking::run(move || look(&state, &lock, &files, &[]));
        if let Ok(Ok(Some(_))) = tokio::time::timeout(MEND_INTERVAL, last_look).await {
            self.supervisor.mend_store();
        }
    }

    async fn mend_until_displaced(&self, files: &Arc<Mutex<KeptFiles>>) {
        let mut last_failure = None;
        loop {
            match self.mend(files).await {
                Ok(ControlFlow::Break(())) => return,
                Ok(ControlFlow::Continue(())) => last_failure = None,
                Err(error) => {
                    let failure = format!("{error:#}");
                    if last_failure.replace(failure.clone()).as_ref() != Some(&failure) {
                        self.warn(format!("what was deleted cannot be made again yet: {failure}"));
                    }
                }
            }
            tokio::time::sleep(MEND_INTERVAL).await;
        }
    }

    async fn mend(&self, files: &Arc<Mutex<KeptFiles>>) -> anyhow::Result<ControlFlow<()>> {
        let (state, lock, files) = (self.state.clone(), self.lock.clone(), files.clone());
        let sockets = [self.gateway.socket_files(), self.control.socket_files()].concat();
        let Some(look) = blocking::run(move || look(&state, &lock, &files, &sockets)).await? else {
            self.warn(format!("another supervisor has taken {}, so this one stops", self.state.path().display()));
            return Ok(ControlFlow::Break(()));
        };
        self.supervisor.mend_store();
        let mut sockets = Vec::new();
        if look.has_lost_sockets {
            // The operators' socket comes last, since its greeting tells them that all else is up.
            sockets.extend(self.gateway.mend());
            sockets.extend(self.control.mend());
        }
        let mut remade = look.remade;
        remade.extend(sockets.iter().flatten().cloned());
        self.report(&remade);
        sockets.into_iter().try_for_each(|outcome| outcome.map(drop))?;
        Ok(ControlFlow::Continue(()))
    }

    fn report(&self, remade: &[PathBuf]) {
        let name = |path: &PathBuf| path.strip_prefix(self.state.path()).unwrap_or(path).display().to_string();
        let mut names: Vec<_> = remade.iter().take(NAMED_FILES).map(name).collect();
        if remade.len() > NAMED_FILES {
            names.push(format!("and {} more", remade.len() - NAMED_FILES));
        }
        if !names.is_empty() {
            self.warn(format!(
                "these were deleted while the supervisor ran, and were made again: {}",
                names.join(", ")
            ));
        }
    }

    fn warn(&self, warning: String) {
        self.supervisor.record(Event::new(EventKind::Warning, warning));
    }
}

/// Nothing is written until the folder is known to be ours. Gives `None` if it is another supervisor's. This blocks.
fn look(
    state: &StateDir,
    lock: &Lock,
    files: &Mutex<KeptFiles>,
    sockets: &[SocketFile],
) -> anyhow::Result<Option<Look>> {
    let mut remade = match lock.renew(state)? {
        Renewal::Unneeded => Vec::new(),
        Renewal::Done => vec![state.lock_file()],
        Renewal::Taken => return Ok(None),
    };
    remade.extend(files.lock().restore(state, !remade.is_empty()));
    Ok(Some(Look { has_lost_sockets: !sockets.iter().all(SocketFile::is_in_place), remade }))
}
