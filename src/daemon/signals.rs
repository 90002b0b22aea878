//! The signals that a supervisor answers.

use std::io;

use nix::sys::signal::{SIGHUP, SIGINT, SIGTERM, SigSet};
use tokio::signal::unix::{self, SignalKind};

pub enum Signal {
    Stop(&'static str),
    Reload,
}

pub struct Signals(Option<Streams>);

struct Streams {
    terminate: unix::Signal,
    interrupt: unix::Signal,
    hang_up: unix::Signal,
}

/// Keeps signals pending, since after an `exec` they would be fatal until the new binary listens for them.
pub struct Deferral(());

fn answered() -> SigSet {
    SIGTERM | SIGINT | SIGHUP
}

impl Deferral {
    pub fn begin() -> io::Result<Self> {
        Ok(answered().thread_block().map(Self)?)
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        let _ = answered().thread_unblock();
    }
}

impl Signals {
    pub fn none() -> Self {
        Self(None)
    }

    pub fn listen() -> io::Result<Self> {
        // This signal is caught and ignored, so that a limit on file size fails a write and does not end us.
        drop(unix::signal(SignalKind::from_raw(libc::SIGXFSZ))?);
        let streams = Streams {
            terminate: unix::signal(SignalKind::terminate())?,
            interrupt: unix::signal(SignalKind::interrupt())?,
            hang_up: unix::signal(SignalKind::hangup())?,
        };
        answered().thread_unblock()?;
        Ok(Self(Some(streams)))
    }

    pub async fn next(&mut self) -> Signal {
        let Some(streams) = &mut self.0 else { return std::future::pending().await };
        tokio::select! {
            _ = streams.terminate.recv() => Signal::Stop("SIGTERM"),
            _ = streams.interrupt.recv() => Signal::Stop("SIGINT"),
            _ = streams.hang_up.recv() => Signal::Reload,
        }
    }

    /// Waits for a signal to stop, and leaves a reload for `next`.
    pub async fn stop(&mut self) -> &'static str {
        let Some(streams) = &mut self.0 else { return std::future::pending().await };
        tokio::select! {
            _ = streams.terminate.recv() => "SIGTERM",
            _ = streams.interrupt.recv() => "SIGINT",
        }
    }
}
