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

use super::dial::{Dialer, Link, read_line};
use super::ledger::{Ledger, Request};
use crate::catalog::names;
use crate::cli::output;
use crate::model::{Reason, Refusal, ServerName, Text};
use crate::relay;
use crate::wire::{Field, Frame, LineFramer};

/// A longer line is passed on in pieces, and only its id is kept.
const KEPT_LINE_BYTES: usize = 256 << 10;
/// For this long after a supervisor has gone, a new call waits for the next one. Later it is refused at once.
const RESTART_GRACE: Duration = Duration::from_secs(5);
const QUICK_REDIAL: Duration = Duration::from_millis(50);
const SLOW_REDIAL: Duration = Duration::from_secs(1);
/// How long replies may still take once the agent has closed our stdin.
const LAST_REPLIES: Duration = Duration::from_secs(3);

pub struct Bridge {
    /// Locked while dialling, so that the two threads open one connection between them.
    dialer: Mutex<Dialer>,
    /// `None` is the whole fleet.
    server: Option<ServerName>,
    state: Mutex<State>,
    settled: Condvar,
    /// Held from a reply's settling until it is written, so that we never exit in between.
    speaking: Mutex<()>,
}

struct State {
    socket: Option<Arc<UnixStream>>,
    lost_at: Instant,
    ledger: Ledger,
}

/// Where the line that is being read goes, or why it goes nowhere.
type Route = Result<Arc<UnixStream>, Text>;

impl Bridge {
    pub fn new(dialer: Dialer, server: Option<ServerName>) -> Self {
        let state = Mutex::new(State { socket: None, lost_at: Instant::now(), ledger: Ledger::default() });
        Self { dialer: Mutex::new(dialer), server, state, settled: Condvar::new(), speaking: Mutex::new(()) }
    }

    /// Returns when the agent has left.
    pub fn carry(self: &Arc<Self>, mut agent: impl BufRead) -> io::Result<()> {
        let (mut lines, mut route) = (LineFramer::new(KEPT_LINE_BYTES), None);
        loop {
            let piece = match agent.fill_buf()? {
                [] if lines.is_empty() => break,
                [] => b"\n",
                read => read.split_inclusive(|&byte| byte == b'\n').next().unwrap_or(read),
            };
            lines.push(piece);
            self.forward(piece, lines.pop(), route.get_or_insert_with(|| self.await_supervisor()));
            route.take_if(|_| piece.ends_with(b"\n"));
            let length = piece.len();
            agent.consume(length);
        }
        let deadline = Instant::now() + LAST_REPLIES;
        self.settled.wait_while_until(&mut self.state.lock(), |state| state.ledger.has_calls(), deadline);
        drop(self.speaking.try_lock_until(deadline));
        Ok(())
    }

    /// `line` is what the piece completes. It is noted first, since the reply may come before `write_all` returns.
    fn forward(&self, piece: &[u8], line: Option<Frame>, route: &Route) {
        if let Some(line) = line {
            let mut state = self.state.lock();
            let requests = state.ledger.requests_in(line);
            match (route, &state.socket) {
                (Ok(chosen), Some(current)) if Arc::ptr_eq(chosen, current) => state.ledger.await_replies(requests),
                _ => {
                    drop(state);
                    let cause = route.clone().err().unwrap_or_else(|| "the supervisor stopped".into());
                    return self.refuse(requests, |server| unavailable(server, &cause));
                }
            }
        }
        if let Ok(socket) = route {
            // If this fails the reader finds the connection closed, and answers for the call.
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

    fn route(self: &Arc<Self>) -> Route {
        let dialer = self.dialer.lock();
        let state = self.state.lock();
        if let Some(socket) = &state.socket {
            return Ok(socket.clone());
        }
        let (standing, listens) = (state.ledger.standing(), state.ledger.listens());
        let changes = state.ledger.list_changes();
        drop(state);
        let reopen = || {
            let mut link = dialer.redial(&standing)?;
            listens.into_iter().try_for_each(|listen| link.send(listen.into()))?;
            link.heard.extend(changes.into_iter().map(|change| change.into_line().into_bytes()));
            anyhow::Ok(self.adopt(link)?)
        };
        reopen().map_err(|error| error.to_string().into())
    }

    pub fn adopt(self: &Arc<Self>, link: Link) -> io::Result<Arc<UnixStream>> {
        let socket = Arc::new(link.reader.get_ref().try_clone()?);
        socket.set_read_timeout(None)?;
        let (bridge, mut state) = (self.clone(), self.state.lock());
        thread::Builder::new().spawn(move || bridge.listen(link))?;
        Ok(state.socket.insert(socket).clone())
    }

    fn listen(self: &Arc<Self>, Link { mut reader, heard }: Link) {
        for line in heard.into_iter().chain(std::iter::from_fn(|| read_line(&mut reader))) {
            let _speaking = self.speaking.lock();
            self.state.lock().ledger.settle(&line);
            self.settled.notify_all();
            say(&line);
        }
        drop(reader);
        self.fail_calls();
        // Unasked, so that notifications flow again.
        while self.await_supervisor().is_err() {
            thread::sleep(SLOW_REDIAL);
        }
    }

    fn fail_calls(&self) {
        let mut state = self.state.lock();
        (state.socket, state.lost_at) = (None, Instant::now());
        let (calls, withdrawals) = (state.ledger.take_calls(), state.ledger.withdraw_questions());
        drop(state);
        withdrawals.into_iter().for_each(|withdrawal| say(&withdrawal.into_line().into_bytes()));
        self.refuse(calls, lost);
        self.settled.notify_all();
    }

    fn refuse(&self, requests: Vec<Request>, refusal: impl Fn(ServerName) -> Refusal) {
        let _speaking = self.speaking.lock();
        for Request { id, message } in requests {
            let named = || names::likely_server(&message.as_ref()?.text(Field::Name)?).map(ServerName::new);
            let server = self.server.clone().or_else(named).unwrap_or_else(|| "mcpwarden".into());
            say(&relay::refusal_reply(&id, message.as_ref(), &refusal(server)).into_line().into_bytes());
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

/// An agent that has closed our stdout has left, and the main thread may be in a read that nothing can cancel.
fn say(line: &[u8]) {
    if output::bytes(line).is_err() {
        std::process::exit(0);
    }
}
