//! The task that accepts connections, refuses them when there is no room, and closes those that have gone silent.

use std::future::poll_fn;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use tokio::time::MissedTickBehavior;

use super::connections::Connection;
use super::hello::Welcome;
use super::listeners::Accepted;
use super::{Shared, http, limits, socket};
use crate::snapshot::{Event, EventKind};
use crate::sys::clock;
use crate::sys::reserve::Reserve;
use crate::sys::throttle::Throttle;
use crate::wire;

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// The task waits this long after an error, which would otherwise repeat at once.
const ERROR_PAUSE: Duration = Duration::from_millis(20);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub async fn run(shared: Arc<Shared>) {
    let mut sweeps = tokio::time::interval(SWEEP_INTERVAL);
    sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let reserve = Reserve::new(1);
    let mut acceptor = Acceptor { shared: shared.clone(), warnings: Throttle::default() };
    loop {
        tokio::select! {
            accepted = accept(&shared) => match accepted {
                Ok(accepted) => acceptor.admit(accepted).await,
                Err(error) => acceptor.recover(&error, &reserve).await,
            },
            _ = sweeps.tick() => {
                shared.connections.sweep(clock::now());
                shared.sessions.sweep(clock::now());
                wire::SPARE_BUFFER.release();
            }
        }
    }
}

async fn accept(shared: &Shared) -> io::Result<Accepted> {
    poll_fn(|cx| match shared.connections.is_accepting(cx.waker()) {
        true => shared.listeners.lock().poll_accept(cx),
        false => Poll::Pending,
    })
    .await
}

struct Acceptor {
    shared: Arc<Shared>,
    warnings: Throttle,
}

impl Acceptor {
    async fn admit(&mut self, accepted: Accepted) {
        let limit = limits::connections();
        let full = self.shared.connections.live() >= limit;
        if full && !self.shared.connections.close_longest_silent() {
            let cause =
                if limit < limits::CONNECTIONS { ", a third of its limit on open files (ulimit -n)" } else { "" };
            let why = format!("mcpwarden is at its limit of {limit} connections{cause}; try again later");
            return self.refuse(accepted, why);
        }
        let connection = match accepted {
            Accepted::Http { socket, exposed } => Connection::Http(http::Connection::new(socket, exposed)),
            Accepted::Socket(stream) => Connection::Socket(socket::Connection::new(stream)),
        };
        connection.serve(&self.shared);
        if full {
            // Yielding lets the closed connection free its descriptor, and lets the new one speak before it counts as
            // silent.
            tokio::task::yield_now().await;
        }
    }

    /// With no descriptor left, the reserve is given up for a moment so that one client can be told why it is refused.
    async fn recover(&mut self, error: &io::Error, reserve: &Reserve) {
        if matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE)) {
            reserve.lend(|| {
                if let Some(Ok(accepted)) = accept(&self.shared).now_or_never() {
                    let limit = limits::descriptors();
                    let why =
                        format!("mcpwarden is at its limit of {limit} open files; raise it (ulimit -n, LimitNOFILE)");
                    self.refuse(accepted, why);
                    self.shared.connections.close_longest_silent();
                }
            });
        }
        tokio::time::sleep(ERROR_PAUSE).await;
    }

    fn refuse(&mut self, accepted: Accepted, why: String) {
        log::debug!("refused a connection: {why}");
        if self.warnings.admits(clock::now(), WARNING_INTERVAL) {
            self.shared.supervisor.record(Event::new(EventKind::Warning, format!("an agent was refused: {why}")));
        }
        let (socket, refusal) = match &accepted {
            Accepted::Http { socket, .. } => (socket.as_fd(), http::unavailable(why)),
            Accepted::Socket(stream) => (stream.as_fd(), Welcome::refusing(why).to_line()),
        };
        send(socket, refusal.as_bytes(), SendFlags::NOSIGNAL).ok();
        // Closing a socket with unread bytes would reset the connection, and the refusal would be lost.
        recv(socket, &mut [0; 16 << 10], RecvFlags::empty()).ok();
    }
}
