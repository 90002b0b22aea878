//! Slows a server whose large message finds no room in the budget for messages.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::time::Instant;

use crate::wire::BUDGET;

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A message is given up when no other has been freed for this long. The gateway closes a hoarder sooner.
const STALL_TIMEOUT: Duration = Duration::from_secs(3);
/// Replies to other calls and to probes may be behind the message, so it never waits longer than this at once.
const MAX_WAIT: Duration = Duration::from_secs(8);

/// This is the budget's count of freed messages when a wait last stalled. Nobody waits again until that has changed.
static STALLED_AT: AtomicU64 = AtomicU64::new(u64::MAX);

/// Returns false if the message must be given up.
pub async fn wait_for(mut has_room: impl FnMut() -> bool) -> bool {
    has_room() || Box::pin(keep_asking(has_room)).await
}

async fn keep_asking(mut has_room: impl FnMut() -> bool) -> bool {
    log::debug!("a server's large message waits for room in the budget for messages");
    let began = Instant::now();
    let mut last_change = began;
    let mut freed = BUDGET.freed_messages();
    while STALLED_AT.load(Ordering::Relaxed) != freed && began.elapsed() < MAX_WAIT {
        tokio::time::sleep(POLL_INTERVAL).await;
        if has_room() {
            return true;
        }
        if BUDGET.freed_messages() != freed {
            freed = BUDGET.freed_messages();
            last_change = Instant::now();
        } else if last_change.elapsed() >= STALL_TIMEOUT {
            STALLED_AT.store(freed, Ordering::Relaxed);
        }
    }
    false
}
