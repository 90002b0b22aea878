//! Shortages of threads, processes, descriptors, memory and disk. Each is taken to pass: whoever meets one notes it
//! here and tries again, and the supervisor turns the notes into events.

use std::io;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::io::Errno;
use tokio::time::{Instant, sleep};

use super::clock;
use super::throttle::Throttle;
use crate::model::Moment;

/// A shortage that lasts is told of this often.
const WARNING_GAP: Duration = Duration::from_secs(60);

/// Work that somebody waits for is tried at this interval, for this long.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const RETRY_TIMEOUT: Duration = Duration::from_secs(5);

/// These errors mean a shortage. Each has what is short, and the limits to look at.
const SHORTAGES: &[(Errno, &str, &str)] = &[
    (Errno::AGAIN, "threads and processes", "ulimit -u, or TasksMax in its unit"),
    (Errno::MFILE, "open files", "ulimit -n, or LimitNOFILE in its unit"),
    (Errno::NFILE, "open files", "the host's fs.file-max"),
    (Errno::NOMEM, "memory", "ulimit -v, or MemoryMax in its unit"),
    (Errno::NOBUFS, "memory", "the host's network buffers"),
    (Errno::NOSPC, "disk space", "df"),
    (Errno::DQUOT, "disk space", "its account's quota"),
];

static NOTES: Mutex<Notes> = Mutex::new(Notes(Vec::new()));

/// There is at most one note for each resource.
struct Notes(Vec<Note>);

struct Note {
    resource: &'static str,
    throttle: Throttle,
    warning: Option<String>,
}

/// Says whether an error is a shortage, and if so has an event tell of it. `action` follows "could not".
pub fn note(action: &str, error: &io::Error) -> bool {
    NOTES.lock().add(clock::now(), action, error)
}

/// Repeats work for as long as a shortage makes it fail. After a few seconds the caller gets the error.
pub async fn retry<T>(action: &str, mut work: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + RETRY_TIMEOUT;
    loop {
        match work() {
            Err(error) if note(action, &error) && Instant::now() < deadline => {}
            outcome => return outcome,
        }
        sleep(RETRY_INTERVAL).await;
    }
}

/// Takes the warnings since the last call.
pub fn take_warnings() -> Vec<String> {
    NOTES.lock().take_warnings()
}

impl Notes {
    fn add(&mut self, now: Moment, action: &str, error: &io::Error) -> bool {
        let errno = Errno::from_io_error(error);
        let Some(&(_, resource, limits)) = SHORTAGES.iter().find(|(known, ..)| Some(*known) == errno) else {
            return false;
        };
        log::debug!("could not {action}: {error}");
        if self.0.iter().all(|note| note.resource != resource) {
            self.0.push(Note { resource, throttle: Throttle::default(), warning: None });
        }
        if let Some(note) = self.0.iter_mut().find(|note| note.resource == resource)
            && note.throttle.admits(now, WARNING_GAP)
        {
            note.warning = Some(format!(
                "the supervisor is short of {resource}, and could not {action}: {error}. It keeps trying; see {limits}"
            ));
        }
        true
    }

    fn take_warnings(&mut self) -> Vec<String> {
        self.0.iter_mut().filter_map(|note| note.warning.take()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn work_is_repeated_only_through_a_shortage_and_not_for_ever() {
        let attempts = async |errno: Errno, failures| {
            let mut attempts = 0;
            let outcome = retry("work", || {
                attempts += 1;
                if attempts > failures { Ok(()) } else { Err(errno.into()) }
            });
            (outcome.await.is_ok(), attempts)
        };
        assert_eq!(attempts(Errno::AGAIN, 3).await, (true, 4));
        assert_eq!(attempts(Errno::NOENT, 3).await, (false, 1));
        assert_eq!(attempts(Errno::MFILE, 1000).await, (false, 21));
    }

    #[test]
    fn each_shortage_is_told_of_once_a_minute_and_other_errors_never() {
        let mut notes = Notes(Vec::new());
        let mut meet = |second, errno: Errno| {
            let is_shortage = notes.add(Moment::ZERO + Duration::from_secs(second), "work", &errno.into());
            (is_shortage, notes.take_warnings().len())
        };
        assert_eq!(meet(0, Errno::NOENT), (false, 0));
        assert_eq!(meet(0, Errno::AGAIN), (true, 1));
        assert_eq!(meet(1, Errno::MFILE), (true, 1));
        assert_eq!(meet(59, Errno::AGAIN), (true, 0));
        assert_eq!(meet(60, Errno::AGAIN), (true, 1));
    }
}
