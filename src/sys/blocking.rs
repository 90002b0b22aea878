//! The one way to run work that blocks.
//!
//! Tokio's `spawn_blocking` panics when it has no thread and cannot start one. This pool keeps one thread for good, so
//! at the process limit work only takes turns on it.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::shortage;

/// Further work waits for one of these threads.
const MAX_THREADS: usize = 512;
/// This is shorter than the gap between two measurements of memory. Those take turns on the idle threads, and would keep
/// alive all that a burst of starts had made, each with memory of its own in the allocator.
const IDLE_THREAD_LIFE: Duration = Duration::from_millis(250);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Up to this many bytes are scanned on the thread that carries calls.
pub const INLINE_BYTES: usize = 256 << 10;

static POOL: Mutex<Pool> = Mutex::new(Pool { jobs: VecDeque::new(), threads: 0, busy: 0 });
static JOB_ADDED: Condvar = Condvar::new();

struct Pool {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
    busy: usize,
}

/// Runs `work` on another thread, within the caller's runtime. Once polled, it is done even if this future is dropped.
/// A panic in it becomes the caller's.
pub async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, mut receiver) = oneshot::channel();
    let runtime = Handle::current();
    POOL.lock().jobs.push_back(Box::new(move || {
        let _context = runtime.enter();
        let _ = sender.send(catch_unwind(AssertUnwindSafe(work)));
    }));
    JOB_ADDED.notify_one();
    let outcome = loop {
        if add_thread_if_needed() {
            break receiver.await;
        }
        // The threads that exist may all be stuck, so another is tried for as long as the work waits.
        if let Ok(outcome) = timeout(RETRY_INTERVAL, &mut receiver).await {
            break outcome;
        }
    };
    // Every job is run, and sends its outcome, so the channel never closes without one.
    outcome.unwrap_or_else(|closed| Err(Box::new(closed))).unwrap_or_else(|panic| resume_unwind(panic))
}

/// Runs a pass over some bytes, on another thread if they are many.
pub async fn run_if_large<T: Send + 'static>(bytes: Bytes, work: impl FnOnce(Bytes) -> T + Send + 'static) -> T {
    if bytes.len() <= INLINE_BYTES { work(bytes) } else { Box::pin(run(|| work(bytes))).await }
}

/// Returns false if a job lacks a thread, and the system refuses to give one.
fn add_thread_if_needed() -> bool {
    let mut pool = POOL.lock();
    if pool.jobs.len() <= pool.threads - pool.busy || pool.threads >= MAX_THREADS {
        return true;
    }
    if let Err(error) = thread::Builder::new().name("blocking".into()).spawn(serve) {
        shortage::note("start a thread", &error);
        return false;
    }
    pool.threads += 1;
    true
}

fn serve() {
    let mut pool = POOL.lock();
    loop {
        if let Some(job) = pool.jobs.pop_front() {
            pool.busy += 1;
            // A result that nobody waits for is dropped in the job, and even that must not end this thread.
            MutexGuard::unlocked(&mut pool, || drop(catch_unwind(AssertUnwindSafe(job))));
            pool.busy -= 1;
        } else if is_last_idle_thread(&pool) {
            JOB_ADDED.wait(&mut pool);
        } else if JOB_ADDED.wait_for(&mut pool, IDLE_THREAD_LIFE).timed_out()
            && pool.jobs.is_empty()
            && !is_last_idle_thread(&pool)
        {
            pool.threads -= 1;
            return;
        }
    }
}

/// The thread that is kept must be an idle one, since a busy one may be stuck for good.
fn is_last_idle_thread(pool: &Pool) -> bool {
    pool.threads - pool.busy == 1
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Barrier};

    use futures_util::future::join_all;

    use super::*;

    #[tokio::test]
    async fn work_that_blocks_holds_up_no_other() {
        let all_running = Arc::new(Barrier::new(8));
        let jobs = (0..8).map(|_| all_running.clone()).map(|barrier| run(move || barrier.wait().is_leader()));
        assert_eq!(join_all(jobs).await.into_iter().filter(|is_leader| *is_leader).count(), 1);
    }

    #[tokio::test]
    async fn a_panic_is_the_callers_and_later_work_still_runs() {
        assert!(tokio::spawn(run::<()>(|| panic!("planted"))).await.unwrap_err().is_panic());
        assert!(run(|| Handle::try_current().is_ok()).await);
    }
}
