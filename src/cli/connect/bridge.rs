//! Carries lines between the agent and whichever supervisor is running.
//!
//! The main thread reads the agent, and a thread for each connection reads the supervisor. Both block, so an agent
//! that stops reading is felt by the gateway, and nothing piles up here.

use std::io::{self, BufRead, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::dial::{Connection, Dialer, read_line};
use super::replay::{AwaitedRequest, ReplayState};
use crate::catalog::names;
use crate::cli::output;
use crate::model::{Reason, Refusal, ServerName, Text};
use crate::relay;
use crate::wire::{Field, Frame, LineFramer};

/// A longer line is passed on in pieces, and only its id is kept.
const KEPT_LINE_BYTES: usize = 256 << 10;
/// For this long after a supervisor has gone, a new call waits for the next supervisor. After that it is refused at
/// once.
const RESTART_GRACE: Duration = Duration::from_secs(5);
const QUICK_REDIAL: Duration = Duration::from_millis(50);
const SLOW_REDIAL: Duration = Duration::from_secs(1);
/// Once the agent has closed our stdin, we wait this long for the replies that are still due.
const LAST_REPLIES_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Bridge {
    /// This is locked while a connection is being opened, so that two threads never open one each.
    dialer: Mutex<Dialer>,
    /// `None` means that the agent is offered the whole fleet.
    server: Option<ServerName>,
    state: Mutex<State>,
    /// This is notified whenever a call may have ended.
    call_ended: Condvar,
    /// This is held from when a reply is noted until it is written, so that we never exit in between.
    stdout_lock: Mutex<()>,
}

struct State {
    socket: Option<Arc<UnixStream>>,
    lost_at: Instant,
    replay: ReplayState,
}

/// A route is the socket that the current line is sent to, or the reason why there is none.
type Route = Result<Arc<UnixStream>, Text>;

impl Bridge {
    pub fn new(dialer: Dialer, server: Option<ServerName>) -> Self {
        let state = Mutex::new(State { socket: None, lost_at: Instant::now(), replay: ReplayState::default() });
        Self { dialer: Mutex::new(dialer), server, state, call_ended: Condvar::new(), stdout_lock: Mutex::new(()) }
    }

    /// Forwards the agent's lines, and returns when the agent has left.
    pub fn run(self: &Arc<Self>, mut agent: impl BufRead) -> io::Result<()> {
        let mut lines = LineFramer::new(KEPT_LINE_BYTES).for_agent();
        let mut route = None;
        loop {
            let piece = match agent.fill_buf()? {
                [] if lines.is_empty() => break,
                [] => b"\n",
                read => read.split_inclusive(|&byte| byte == b'\n').next().unwrap_or(read),
            };
            lines.push(piece);
            self.forward(piece, lines.pop(), route.get_or_insert_with(|| self.await_supervisor()));
            if piece.ends_with(b"\n") {
                route = None;
            }
            let length = piece.len();
            agent.consume(length);
        }
        let deadline = Instant::now() + LAST_REPLIES_TIMEOUT;
        self.call_ended.wait_while_until(&mut self.state.lock(), |state| state.replay.has_calls(), deadline);
        drop(self.stdout_lock.try_lock_until(deadline));
        Ok(())
    }

    /// Sends a piece of a line. If the piece completes a `line`, that is noted first, since the reply may come before
    /// `write_all` returns.
    fn forward(&self, piece: &[u8], line: Option<Frame>, route: &Route) {
        if let Some(line) = line {
            let mut state = self.state.lock();
            let requests = state.replay.requests_in(line);
            match (route, &state.socket) {
                (Ok(chosen), Some(current)) if Arc::ptr_eq(chosen, current) => state.replay.await_replies(requests),
                _ => {
                    drop(state);
                    let cause = route.clone().err().unwrap_or_else(|| "the supervisor stopped".into());
                    log::debug!("a message from the agent is not sent: {cause}");
                    return self.refuse(requests, |server| unavailable(server, &cause));
                }
            }
        }
        if let Ok(socket) = route {
            // If this write fails, the reading thread finds the connection closed and fails the call.
            socket.as_ref().write_all(piece).ok();
        }
    }

    fn await_supervisor(self: &Arc<Self>) -> Route {
        loop {
            match self.route() {
                Err(_) if self.state.lock().lost_at.elapsed() < RESTART_GRACE => thread::sleep(QUICK_REDIAL),
                route => return route,
            }
        }
    }

    /// Returns the current connection, or opens a new one and replays the agent's session on it.
    fn route(self: &Arc<Self>) -> Route {
        let dialer = self.dialer.lock();
        let state = self.state.lock();
        if let Some(socket) = &state.socket {
            return Ok(socket.clone());
        }
        let session_messages = state.replay.session_messages();
        let listens = state.replay.listens();
        let changes = state.replay.list_changes();
        drop(state);
        let reopen = || {
            let mut connection = dialer.redial(&session_messages)?;
            log::debug!("reconnected, and replayed {} of the session's messages", session_messages.len());
            listens.into_iter().try_for_each(|listen| connection.send(listen.into()))?;
            connection.early_lines.extend(changes.into_iter().map(|change| change.into_line().into_bytes()));
            anyhow::Ok(self.start_reading(connection)?)
        };
        reopen().map_err(|error| error.to_string().into())
    }

    /// Makes this the current connection, and starts the thread that reads it.
    pub fn start_reading(self: &Arc<Self>, connection: Connection) -> io::Result<Arc<UnixStream>> {
        let socket = Arc::new(connection.reader.get_ref().try_clone()?);
        socket.set_read_timeout(None)?;
        let bridge = self.clone();
        let mut state = self.state.lock();
        thread::Builder::new().spawn(move || bridge.read_supervisor(connection))?;
        Ok(state.socket.insert(socket).clone())
    }

    fn read_supervisor(self: &Arc<Self>, Connection { mut reader, early_lines }: Connection) {
        for line in early_lines.into_iter().chain(std::iter::from_fn(|| read_line(&mut reader))) {
            let _stdout = self.stdout_lock.lock();
            self.state.lock().replay.note_from_gateway(&line);
            self.call_ended.notify_all();
            write_to_agent(&line);
        }
        drop(reader);
        self.fail_calls();
        // We reconnect without waiting for the agent's next call, so that notifications flow again.
        while self.await_supervisor().is_err() {
            thread::sleep(SLOW_REDIAL);
        }
    }

    fn fail_calls(&self) {
        let mut state = self.state.lock();
        state.socket = None;
        state.lost_at = Instant::now();
        let calls = state.replay.take_calls();
        let withdrawals = state.replay.withdraw_questions();
        drop(state);
        log::debug!("the connection to the supervisor ended, which fails {} calls in flight", calls.len());
        withdrawals.into_iter().for_each(|withdrawal| write_to_agent(&withdrawal.into_line().into_bytes()));
        self.refuse(calls, lost);
        self.call_ended.notify_all();
    }

    fn refuse(&self, requests: Vec<AwaitedRequest>, refusal: impl Fn(ServerName) -> Refusal) {
        let _stdout = self.stdout_lock.lock();
        for AwaitedRequest { id, message } in requests {
            let named = || names::likely_server(&message.as_ref()?.text(Field::Name)?).map(ServerName::new);
            let server = self.server.clone().or_else(named).unwrap_or_else(|| "mcpwarden".into());
            write_to_agent(&relay::refusal_reply(&id, message.as_ref(), &refusal(server)).into_line().into_bytes());
        }
    }
}

fn lost(server: ServerName) -> Refusal {
    let advice = "which may or may not have taken effect. Check before repeating it.";
    let sentence = format!("The connection to the supervisor ended during this call to {server}, {advice}");
    Refusal { delivered: true, ..Refusal::new(Reason::ConnectionLost, server, sentence) }
}

fn unavailable(server: ServerName, cause: &Text) -> Refusal {
    let advice = "Try again, or ask an operator to run `mcpwarden serve --detach`.";
    let sentence = format!("{server} cannot be reached: {cause}. The call was not sent. {advice}");
    let refusal = Refusal::new(Reason::Unavailable, server, sentence);
    Refusal { last_error: Some(cause.clone()), retry_after_ms: Some(SLOW_REDIAL.as_millis() as u64), ..refusal }
}

/// Exits if the agent has closed our stdout, since the main thread may be in a read that nothing can cancel.
fn write_to_agent(line: &[u8]) {
    if output::bytes(line).is_err() {
        std::process::exit(0);
    }
}
