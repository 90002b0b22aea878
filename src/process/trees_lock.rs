//! Keeps a new supervisor from spawning while the watchdog of one that was killed is still ending its trees.

use std::fs::{File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

/// A watchdog needs a second to end its trees, and a little more for containers. One that is stuck must not keep us
/// from starting.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Blocks until the file's earlier holders have gone. Its lock then lasts until we and our watchdog have both ended.
pub fn take(path: &Path) -> io::Result<File> {
    let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
    let began = Instant::now();
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && began.elapsed() < RELEASE_TIMEOUT {
        std::thread::sleep(POLL_INTERVAL);
    }
    log::debug!("waited {:.0?} for the trees of any earlier supervisor to end", began.elapsed());
    // The lock is shared, so that we hold it even beside a watchdog that we gave up on.
    file.try_lock_shared()?;
    Ok(file)
}
