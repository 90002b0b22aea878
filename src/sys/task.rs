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
    use std::path::Path;

    use tokio::sync::mpsc;

    use super::*;

    /// Only these may call `tokio::spawn`.
    const SPAWNERS: &[&str] = &[
        // They are not the supervisor.
        "cli",
        "console",
        "control/attach.rs",
        "control/tunnel.rs",
        "demo",
        "store/reader/serve.rs",
        // Their lasting tasks loop over `has_panicked`.
        "control/server.rs",
        "daemon/mod.rs",
        "observe/alerts/delivery.rs",
        "process/mod.rs",
        "sys/task.rs",
        // Their tasks end with one call, connection, link or process.
        "gateway/connections.rs",
        "gateway/http/events.rs",
        "gateway/http/replay.rs",
        "process/saved.rs",
        "relay/call/suspend.rs",
        "relay/features/lists.rs",
        "relay/features/sync.rs",
        "relay/state/job.rs",
        "supervisor/look.rs",
        "supervisor/runner.rs",
        "upstream/credentials.rs",
        "upstream/remote/websocket.rs",
        "upstream/stdio.rs",
    ];

    fn unlisted_spawners(path: &Path) -> Vec<String> {
        if path.file_stem().is_some_and(|name| name == "tests") || SPAWNERS.iter().any(|known| path.ends_with(known)) {
            return Vec::new();
        }
        if path.is_dir() {
            return path.read_dir().unwrap().flat_map(|entry| unlisted_spawners(&entry.unwrap().path())).collect();
        }
        let source = std::fs::read_to_string(path).unwrap();
        let (product, _tests) = source.split_once("#[cfg(test)]\nmod tests {").unwrap_or((&source, ""));
        let spawns = ["tokio::spawn(", "task::spawn("].iter().any(|call| product.contains(call));
        Vec::from_iter(spawns.then(|| path.display().to_string()))
    }

    #[test]
    fn no_task_that_lasts_is_spawned_without_a_guard() {
        let found = unlisted_spawners(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
        assert!(found.is_empty(), "use keep_running in {found:?}, or add to SPAWNERS if the task is short");
    }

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
