//! The one kind of runtime that the supervisor and every command run on.

/// Runs `work` on this thread, and leaves behind whatever still blocks when it ends: a read of stdin cannot be
/// cancelled, and must not keep the process alive.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}
