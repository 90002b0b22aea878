//! Says why a server hangs, from two samples of `/proc`. It only reads, and never traces or signals a process.
//!
//! [`look`] takes the samples, off the runtime's thread. [`diagnose`] judges them, with no I/O and no clock.

mod findings;
mod locks;
mod read;
mod sample;
mod sockets;
mod spinning;
#[cfg(test)]
mod tests;
mod verdict;
mod waits;

use std::io;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use self::sample::Sample;
pub use self::sample::Samples;
pub use self::verdict::{diagnose, unreadable};
use crate::model::Moment;
use crate::process::Tree;
use crate::sys::blocking;

const SAMPLE_GAP: Duration = Duration::from_millis(250);
/// On a busy host a thread may get no CPU in the first gap, and then cannot show whether it would go back to sleep.
const EXTRA_GAP: Duration = Duration::from_millis(750);
/// A cancellation, a restart and their events wait for a look, so it is given up after this long.
const LOOK_TIMEOUT: Duration = Duration::from_secs(3);

/// A read can block for good on a dead network file system, so only this many threads may ever be reading.
static READERS: Semaphore = Semaphore::const_new(4);

/// What the supervisor knows of a hang.
#[derive(Clone, Copy, Debug)]
pub struct Hang {
    /// When the call began or, for a missed probe, when the server was last heard from.
    pub since: Moment,
    pub last_reply: Moment,
    /// Other calls ran meanwhile, so what the tree is doing may be their work.
    pub has_other_calls: bool,
}

pub async fn look(tree: &Tree) -> io::Result<Samples> {
    let sample_twice = async {
        let first = sample(tree).await?;
        sleep(SAMPLE_GAP).await;
        let mut samples = Samples { first, second: sample(tree).await? };
        if samples.threads().any(|thread| thread.got_no_cpu()) {
            sleep(EXTRA_GAP).await;
            samples.second = sample(tree).await?;
        }
        Ok(samples)
    };
    timeout(LOOK_TIMEOUT, sample_twice).await?
}

async fn sample(tree: &Tree) -> io::Result<Sample> {
    let permit = READERS.acquire().await.map_err(io::Error::other)?;
    let tree = tree.clone();
    let read = move || {
        let _permit = permit;
        Ok(read::sample(&tree.pids()?))
    };
    blocking::run(read).await
}
