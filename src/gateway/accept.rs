//! The gateway's one standing task: it lets connections in, refuses them when there is no room, and sweeps.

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
use super::listeners::Arrival;
use super::{Shared, http, limits, socket};
use crate::snapshot::{Event, EventKind};
use crate::sys::clock;
use crate::sys::reserve::Reserve;
use crate::sys::throttle::Throttle;
use crate::wire;

const SWEEP: Duration = Duration::from_secs(5);
/// After an error that would only repeat at once.
const PAUSE: Duration = Duration::from_millis(20);
const BETWEEN_WARNINGS: Duration = Duration::from_secs(60);

pub async fn run(shared: Arc<Shared>) {
    let mut sweeps = tokio::time::interval(SWEEP);
    sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let reserve = Reserve::new(1);
    let mut acceptor = Acceptor { shared: shared.clone(), warnings: Throttle::default() };
    loop {
        tokio::select! {
            arrival = arrival(&shared) => match arrival {
                Ok(arrival) => acceptor.admit(arrival).await,
                Err(error) => acceptor.recover(&error, &reserve).await,
            },
            _ = sweeps.tick() => {
                shared.connections.sweep(clock::now());
                shared.sessions.sweep(clock::now());
                wire::SPARE.release();
            }
        }
    }
}

async fn arrival(shared: &Shared) -> io::Result<Arrival> {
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
    async fn admit(&mut self, arrival: Arrival) {
        let limit = limits::connections();
        let full = self.shared.connections.live() >= limit;
        if full && !self.shared.connections.close_most_silent() {
            let cause =
                if limit < limits::CONNECTIONS { ", a third of its limit on open files (ulimit -n)" } else { "" };
            let why = format!("mcpwarden is at its limit of {limit} connections{cause}; try again later");
            return self.refuse(arrival, why);
        }
        let connection = match arrival {
            Arrival::Http { socket, exposed } => Connection::Http(http::Connection::new(socket, exposed)),
            Arrival::Socket(stream) => Connection::Socket(socket::Connection::new(stream)),
        };
        connection.serve(&self.shared);
        if full {
            // Lets the closed one give up its descriptor, and the newcomer speak before it can be thought silent.
            tokio::task::yield_now().await;
        }
    }

    async fn recover(&mut self, error: &io::Error, reserve: &Reserve) {
        if matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE)) {
            reserve.lend(|| {
                if let Some(Ok(newcomer)) = arrival(&self.shared).now_or_never() {
                    let limit = limits::descriptors();
                    let why =
                        format!("mcpwarden is at its limit of {limit} open files; raise it (ulimit -n, LimitNOFILE)");
                    self.refuse(newcomer, why);
                    self.shared.connections.close_most_silent();
                }
            });
        }
        tokio::time::sleep(PAUSE).await;
    }

    fn refuse(&mut self, arrival: Arrival, why: String) {
        if self.warnings.admits(clock::now(), BETWEEN_WARNINGS) {
            self.shared.supervisor.record(Event::new(EventKind::Warning, format!("an agent was refused: {why}")));
        }
        let (socket, refusal) = match &arrival {
            Arrival::Http { socket, .. } => (socket.as_fd(), http::unavailable(why)),
            Arrival::Socket(stream) => (stream.as_fd(), Welcome::refusing(why).to_line()),
        };
        send(socket, refusal.as_bytes(), SendFlags::NOSIGNAL).ok();
        // Closing on unread bytes would reset the connection, and the refusal with it.
        recv(socket, &mut [0; 16 << 10], RecvFlags::empty()).ok();
    }
}
