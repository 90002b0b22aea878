//! Serves one `connect` process, which sends a hello and then exchanges one message on each line.

mod greeting;
mod held;
mod outbox;
mod parser;

use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::StreamExt;
use futures_util::stream::SelectAll;
use tokio::io::{AsyncRead, AsyncWriteExt, ReadBuf};
use tokio::net::UnixStream;

pub use self::greeting::authorise;
use self::held::Held;
use self::outbox::Outbox;
use self::parser::Parser;
use super::connections::{Phase, Stage, Status};
use super::error::GatewayError;
use super::hello::Welcome;
use super::revocation::Caller;
use super::saved::SavedSocketConnection;
use super::submission::{ReplyStream, Submission, deliverable};
use super::{Shared, limits};
use crate::relay::{Notifications, Peer, PeerSaver, Relay};
use crate::sys::descriptors::Descriptors;
use crate::sys::pace::Pace;
use crate::wire::{BUDGET, Frame, LARGE_BYTES, LineFramer};

const READ_BYTES: usize = 64 << 10;

pub struct Connection {
    stream: UnixStream,
    reading: Pace,
    lines: LineFramer,
    parser: Parser,
    /// These requests came during an upgrade and wait for its end. We read on past them, to find the answers and
    /// cancellations that let calls end.
    held: Held,
    outbox: Outbox,
    /// There is no agent until its hello has come.
    agent: Option<Agent>,
}

struct Agent {
    peer: Peer,
    notifications: Notifications,
    calls: SelectAll<ReplyStream>,
}

/// Says why a connection's task ends.
enum End {
    Closed,
    Refused(Welcome),
    Parked,
}

impl From<io::Error> for End {
    fn from(_: io::Error) -> Self {
        Self::Closed
    }
}

impl Connection {
    pub fn new(stream: UnixStream) -> Box<Self> {
        let lines = LineFramer::new(limits::HELLO_BYTES).for_agent();
        Box::new(Self {
            stream,
            reading: Pace::default(),
            lines,
            parser: Parser::default(),
            held: Held::default(),
            outbox: Outbox::default(),
            agent: None,
        })
    }

    pub(super) fn caller(&self) -> io::Result<Caller> {
        self.stream.peer_cred().map(Caller::Account)
    }

    /// Serves the connection until it closes, or returns it if it was parked.
    pub(super) async fn run(mut self: Box<Self>, shared: &Shared, status: &Status) -> Option<Box<Self>> {
        let authorised = match self.agent {
            Some(_) => Ok(()),
            None => {
                let users = shared.supervisor.config().gateway.users.clone();
                authorise(self.stream.peer_cred().ok()?, users).await
            }
        };
        let end = match authorised {
            Ok(()) => poll_fn(|cx| self.advance(cx, shared, status).map_or_else(Poll::Ready, |()| Poll::Pending)).await,
            Err(why) => End::Refused(Welcome::refusing(why)),
        };
        match end {
            End::Parked => return Some(self),
            End::Refused(refusal) => {
                log::debug!("refused a `connect`: {}", refusal.refused.as_deref().unwrap_or_default());
                self.stream.write_all(refusal.to_line().as_bytes()).await.ok()?;
            }
            End::Closed => {}
        }
        None
    }

    /// Does all that can be done without waiting.
    fn advance(&mut self, cx: &mut Context, shared: &Shared, status: &Status) -> Result<(), End> {
        status.register_waker(cx);
        let stage = shared.connections.stage();
        loop {
            self.take_lines(cx, shared)?;
            let was_congested = self.outbox.is_congested();
            let _ = self.outbox.poll_flush(&mut self.stream, cx)?;
            if was_congested && self.is_overrun(shared) || self.is_hoarding(cx, shared) {
                log::debug!("closed a `connect` that left {} bytes unread", self.outbox.len());
                return Err(End::Closed);
            }
            let relieved = was_congested && !self.outbox.is_congested();
            if !relieved && (!self.wants_more() || self.poll_read(cx, shared)?.is_pending()) {
                break;
            }
        }
        if self.agent.is_some() {
            status.enter(if self.in_flight() > 0 { Phase::Answering } else { Phase::Listening });
        }
        match stage {
            Stage::HandingOver if self.in_flight() == 0 => Err(End::Parked),
            Stage::Stopping if self.in_flight() == 0 && self.outbox.len() == 0 => Err(End::Closed),
            _ => Ok(()),
        }
    }

    fn in_flight(&self) -> usize {
        self.agent.as_ref().map_or(0, |agent| agent.calls.len()) + usize::from(self.parser.is_busy())
    }

    fn is_overrun(&self, shared: &Shared) -> bool {
        self.outbox.len() > shared.supervisor.config().gateway.max_message.saturating_add(limits::UNREAD_BYTES)
    }

    /// Tells whether the agent leaves memory unread that other calls need.
    fn is_hoarding(&mut self, cx: &mut Context, shared: &Shared) -> bool {
        if self.outbox.len() <= LARGE_BYTES {
            return false;
        }
        let holds_several = self.outbox.len() > shared.supervisor.config().gateway.max_message;
        let timeout = if holds_several { limits::HOARDING_TIMEOUT } else { limits::SILENCE_TIMEOUT };
        self.outbox.poll_stall(cx) >= timeout && BUDGET.is_short()
    }

    fn wants_more(&self) -> bool {
        !self.outbox.is_congested() && !self.parser.is_busy() && self.held.has_room()
    }

    fn poll_read(&mut self, cx: &mut Context, shared: &Shared) -> Poll<Result<(), End>> {
        let mut space = [MaybeUninit::uninit(); READ_BYTES];
        let mut read = ReadBuf::uninit(&mut space);
        let stream = Pin::new(&mut self.stream);
        ready!(self.reading.poll(cx, |cx| stream.poll_read(cx, &mut read).map_ok(|()| read.filled().len())))?;
        if self.agent.is_some() {
            self.lines.set_limit(shared.supervisor.config().gateway.max_message);
        }
        self.lines.push(read.filled());
        Poll::Ready(if read.filled().is_empty() { Err(End::Closed) } else { Ok(()) })
    }

    /// Each line's call is polled before the next line is taken, so that calls begin in the order in which they came.
    fn take_lines(&mut self, cx: &mut Context, shared: &Shared) -> Result<(), End> {
        loop {
            if let Some(agent) = &mut self.agent {
                agent.deliver(cx, &mut self.outbox);
            }
            if self.outbox.is_congested() {
                return Ok(());
            }
            let released = || self.held.release(&shared.connections);
            let Some(frame) = self.parser.take_unfinished().or_else(released).or_else(|| self.lines.pop()) else {
                return Ok(());
            };
            let Some(agent) = &mut self.agent else {
                let peer = greeting::greet(frame, self.stream.peer_cred()?, shared).map_err(End::Refused)?;
                self.agent = Some(Agent::new(peer));
                self.outbox.push(Welcome::ACCEPTING.to_line().into());
                continue;
            };
            let Poll::Ready(parsed) = self.parser.poll(cx, &frame, shared) else { return Ok(()) };
            match parsed {
                Ok(submission) if self.held.keep(&frame, &submission, agent.peer.server(), &shared.connections) => {}
                parsed => {
                    if let Err(error) = parsed.and_then(|submission| agent.submit(submission)) {
                        log::debug!("refused a message from a `connect`: {}", error.message);
                        error.end_question(&agent.peer);
                        self.outbox.push_line(error);
                    }
                }
            }
        }
    }

    pub fn save(&self, descriptors: &mut Descriptors, peers: &mut PeerSaver) -> io::Result<SavedSocketConnection> {
        Ok(SavedSocketConnection {
            socket: descriptors.keep(&self.stream)?,
            lines: (&self.lines).into(),
            held: self.held.frames().map(Into::into).collect(),
            unsent: self.outbox.to_vec().into(),
            peer: self.agent.as_ref().map(|agent| peers.save(&agent.peer)),
        })
    }

    pub fn restore(
        saved: SavedSocketConnection,
        descriptors: &mut Descriptors,
        relay: &Relay,
    ) -> io::Result<Box<Self>> {
        let mut connection = Self::new(UnixStream::from_std(descriptors.take(saved.socket)?.into())?);
        connection.lines = LineFramer::from(saved.lines).for_agent();
        connection.held = saved.held.into_iter().map(Frame::from).collect();
        connection.outbox.push(saved.unsent.into());
        connection.agent = saved.peer.map(|peer| Agent::new(relay.restore_peer(peer)));
        Ok(connection)
    }
}

impl Agent {
    fn new(peer: Peer) -> Self {
        Self { notifications: peer.notifications(), peer, calls: SelectAll::new() }
    }

    fn submit(&mut self, submission: Submission) -> Result<(), GatewayError> {
        let call = submission.submit(&self.peer, self.calls.len(), None)?;
        self.calls.extend(call);
        Ok(())
    }

    fn deliver(&mut self, cx: &mut Context, outbox: &mut Outbox) {
        // Notifications wait in the relay's own bounded queue while the agent lags.
        while !outbox.is_congested()
            && let Poll::Ready(Some(notification)) = self.notifications.poll_next(cx)
        {
            outbox.push_line(notification);
        }
        while let Poll::Ready(Some(outgoing)) = self.calls.poll_next_unpin(cx) {
            deliverable(outgoing, outbox.len()).into_iter().for_each(|message| outbox.push_line(message));
        }
    }
}
