//! The signals that a supervisor answers.

use std::io;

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

impl Signals {
    pub fn none() -> Self {
        Self(None)
    }

    pub fn listen() -> io::Result<Self> {
        // Caught and ignored, so that a limit on file size fails a write and does not end us.
        drop(unix::signal(SignalKind::from_raw(libc::SIGXFSZ))?);
        Ok(Self(Some(Streams {
            terminate: unix::signal(SignalKind::terminate())?,
            interrupt: unix::signal(SignalKind::interrupt())?,
            hang_up: unix::signal(SignalKind::hangup())?,
        })))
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
