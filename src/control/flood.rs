//! Notices a far side that sends more than any supervisor does, before it takes all of a client's time or memory.

use tokio::time::Instant;

use super::client::Error;
use crate::snapshot::Snapshot;

/// A supervisor sends ten updates a second, and at most two frames for each of 64 pending commands.
const MAX_FRAMES_A_SECOND: f64 = 100.0;
const MAX_BURST: f64 = 1000.0;
const MAX_ROWS: usize = 100_000;

/// Counts the frames that have come since the client last asked for something.
pub struct FloodGuard {
    last_frame: Instant,
    /// This many more frames may come at once.
    allowance: f64,
}

impl FloodGuard {
    pub fn new() -> Self {
        Self { last_frame: Instant::now(), allowance: MAX_BURST }
    }

    pub fn count_frame(&mut self, snapshot: &Snapshot) -> Result<(), Error> {
        let now = Instant::now();
        let earned = (now - std::mem::replace(&mut self.last_frame, now)).as_secs_f64() * MAX_FRAMES_A_SECOND;
        // A client that was suspended may catch up on all that was sent meanwhile.
        let most = self.allowance.max(MAX_BURST + earned);
        self.allowance = (self.allowance + earned).min(most) - 1.0;
        let excess = if self.allowance < 0.0 {
            format!("{MAX_FRAMES_A_SECOND} frames a second")
        } else if snapshot.servers.len() > MAX_ROWS {
            format!("{MAX_ROWS} rows")
        } else {
            return Ok(());
        };
        Err(Error::Other(format!("it flooded the link with more than {excess}, which no supervisor does").into()))
    }
}
