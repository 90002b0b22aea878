//! The one kind of runtime that the supervisor and every command run on.

use std::time::Duration;

/// This is shorter than the gap between two measurements of memory. Those take turns on the idle threads, and would keep
/// alive all that a burst of starts had made, each with memory of its own in the allocator.
const IDLE_THREAD_LIFE: Duration = Duration::from_millis(250);

/// Runs `work` on this thread, and leaves behind whatever still blocks when it ends: a read of stdin, or of a
/// server's env_file, cannot be cancelled and must not keep the process alive.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().thread_keep_alive(IDLE_THREAD_LIFE).build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}
