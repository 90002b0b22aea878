//! Keeps a panic from silently ending one of the supervisor's tasks.

use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::task::AbortHandle;

/// A task that panics each time it runs must not take all our time.
const RESTART_GAP: Duration = Duration::from_secs(1);
/// Further panics go only to stderr, until these warnings have been taken.
const MAX_WARNINGS: usize = 8;

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Spawns a task that is begun again if it panics.
pub fn keep_running<F: Future<Output = ()> + Send>(mut begin: impl FnMut() -> F + Send + 'static) -> AbortHandle {
    tokio::spawn(async move { while has_panicked(begin()).await {} }).abort_handle()
}

/// Does what [`keep_running`] does, and gives each run its own clone of `owner`.
pub fn keep_running_with<T, F>(owner: &T, run: fn(T) -> F) -> AbortHandle
where
    T: Clone + Send + 'static,
    F: Future<Output = ()> + Send + 'static,
{
    let owner = owner.clone();
    keep_running(move || run(owner.clone()))
}

/// Runs `work`. If it panics, this waits until it may be run again and returns true.
pub async fn has_panicked(work: impl Future<Output = ()>) -> bool {
    let has_panicked = AssertUnwindSafe(work).catch_unwind().await.is_err();
    if has_panicked {
        tokio::time::sleep(RESTART_GAP).await;
    }
    has_panicked
}

/// Has every panic in this process leave a warning. Its message is left out, since it may quote an agent's data.
pub fn warn_of_panics() {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let place = panic.location().map(|place| format!(" at {place}")).unwrap_or_default();
        let warning = format!("a task of the supervisor panicked{place}; this is a bug, and its log has the details");
        let mut warnings = WARNINGS.lock();
        if warnings.len() < MAX_WARNINGS && !warnings.contains(&warning) {
            warnings.push(warning);
        }
        drop(warnings);
        print(panic);
    }));
}

/// Takes the warnings since the last call.
pub fn take_warnings() -> Vec<String> {
    std::mem::take(&mut WARNINGS.lock())
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_task_that_panics_is_told_of_and_begun_again_until_it_returns() {
        warn_of_panics();
        let (sender, mut runs) = mpsc::unbounded_channel();
        let mut run = 0;
        keep_running(move || {
            run += 1;
            sender.send(run).unwrap();
            async move { assert!(run > 1, "planted") }
        });
        assert_eq!([runs.recv().await, runs.recv().await, runs.recv().await], [Some(1), Some(2), None]);
        assert!(take_warnings().iter().any(|warning| warning.contains("panicked at src/sys/task.rs")));
    }
}
