//! Keeps a new supervisor from spawning while the watchdog of one that was killed is still ending its trees.

use std::fs::{File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

/// A watchdog needs a second, and a little more for containers. One that is stuck must not keep us down.
const PATIENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(20);

/// Blocks until the file's earlier holders have gone. Its lock then lasts until we and our watchdog have both ended.
pub fn take(path: &Path) -> io::Result<File> {
    let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
    let deadline = Instant::now() + PATIENCE;
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && Instant::now() < deadline {
        std::thread::sleep(POLL);
    }
    // Shared, so that we hold it even beside a watchdog that we gave up on.
    file.try_lock_shared()?;
    Ok(file)
}
