//! One `connect` process: a hello, and then a message a line in each direction.

mod greeting;
mod outbox;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::StreamExt;
use futures_util::stream::SelectAll;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWriteExt, ReadBuf};
use tokio::net::UnixStream;

use self::outbox::Outbox;
use super::call::{Call, Submission, deliverable};
use super::connections::{Phase, Stage, Status};
use super::hello::Welcome;
use super::problem::Problem;
use super::{Shared, limits};
use crate::relay::{Notifications, Peer, Relay, SavedPeer};
use crate::sys::descriptors::{Descriptors, Slot};
use crate::sys::pace::Pace;
use crate::wire::{Field, Frame, LineFramer, json, saved_bytes};

const READ_BYTES: usize = 64 << 10;

pub struct Connection {
    stream: UnixStream,
    reading: Pace,
    lines: LineFramer,
    /// Requests that came while parked. We read on past them for the answers and cancellations that let calls end.
    held: VecDeque<Frame>,
    outbox: Outbox,
    /// `None` until its hello.
    agent: Option<Agent>,
}

struct Agent {
    peer: Peer,
    notifications: Notifications,
    calls: SelectAll<Call>,
}

#[derive(Serialize, Deserialize)]
pub struct SavedConnection {
    socket: Slot,
    lines: LineFramer,
    held: VecDeque<Frame>,
    #[serde(with = "saved_bytes")]
    unsent: Vec<u8>,
    peer: Option<SavedPeer>,
}

/// Why a connection's task ends.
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
        let lines = LineFramer::new(limits::HEADER_BYTES);
        let (reading, held, outbox) = Default::default();
        Box::new(Self { stream, reading, lines, held, outbox, agent: None })
    }

    /// Gives itself back if it was parked.
    pub(super) async fn run(mut self: Box<Self>, shared: &Shared, status: &Status) -> Option<Box<Self>> {
        let authorised = match self.agent {
            Some(_) => Ok(()),
            None => {
                let users = shared.supervisor.config().gateway.users.clone();
                greeting::authorise(self.stream.peer_cred().ok()?, users).await
            }
        };
        let end = match authorised {
            Ok(()) => poll_fn(|cx| self.advance(cx, shared, status).map_or_else(Poll::Ready, |()| Poll::Pending)).await,
            Err(why) => End::Refused(Welcome::refusing(why)),
        };
        match end {
            End::Parked => return Some(self),
            End::Refused(refusal) => self.stream.write_all(refusal.to_line().as_bytes()).await.ok()?,
            End::Closed => {}
        }
        None
    }

    /// Does all that can be done without waiting.
    fn advance(&mut self, cx: &mut Context, shared: &Shared, status: &Status) -> Result<(), End> {
        status.wake_me(cx);
        let stage = shared.connections.stage();
        loop {
            self.take_lines(cx, shared, stage)?;
            let was_congested = self.outbox.is_congested();
            let _ = self.outbox.poll_flush(&mut self.stream, cx)?;
            if was_congested && self.is_overrun(shared) {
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
            Stage::Leaving if self.in_flight() == 0 => Err(End::Parked),
            Stage::Stopping if self.in_flight() == 0 && self.outbox.len() == 0 => Err(End::Closed),
            _ => Ok(()),
        }
    }

    fn in_flight(&self) -> usize {
        self.agent.as_ref().map_or(0, |agent| agent.calls.len())
    }

    fn is_overrun(&self, shared: &Shared) -> bool {
        self.outbox.len() > shared.supervisor.config().gateway.max_message.saturating_add(limits::UNREAD_BYTES)
    }

    fn wants_more(&self) -> bool {
        let size = |frame: &Frame| if let Frame::Whole(line) = frame { line.len() } else { 0 };
        let may_hold = || self.held.len() < limits::CALLS && self.held.iter().map(size).sum::<usize>() < READ_BYTES;
        !self.outbox.is_congested() && (self.held.is_empty() || may_hold())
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
    fn take_lines(&mut self, cx: &mut Context, shared: &Shared, stage: Stage) -> Result<(), End> {
        loop {
            if let Some(agent) = &mut self.agent {
                agent.deliver(cx, &mut self.outbox);
            }
            if self.outbox.is_congested() {
                return Ok(());
            }
            let released = self.held.pop_front_if(|_| stage == Stage::Open);
            let Some(frame) = released.or_else(|| self.lines.pop()) else { return Ok(()) };
            let Some(agent) = &mut self.agent else {
                let peer = greeting::greet(frame, self.stream.peer_cred()?, shared).map_err(End::Refused)?;
                self.agent = Some(Agent::new(peer));
                self.outbox.push(Welcome::ACCEPTING.to_line().into());
                continue;
            };
            match parse(&frame, shared) {
                Ok(submission) if stage != Stage::Open && must_wait(&submission, stage, &self.held) => {
                    self.held.push_back(frame);
                }
                parsed => {
                    parsed.and_then(|it| agent.submit(it)).unwrap_or_else(|problem| self.outbox.push_line(problem))
                }
            }
        }
    }

    pub fn save(&self, descriptors: &mut Descriptors) -> io::Result<SavedConnection> {
        Ok(SavedConnection {
            socket: descriptors.keep(&self.stream)?,
            lines: self.lines.clone(),
            held: self.held.clone(),
            unsent: self.outbox.to_vec(),
            peer: self.agent.as_ref().map(|agent| agent.peer.save()),
        })
    }

    pub fn restore(saved: SavedConnection, descriptors: &mut Descriptors, relay: &Relay) -> io::Result<Box<Self>> {
        let mut connection = Self::new(UnixStream::from_std(descriptors.take(saved.socket)?.into())?);
        (connection.lines, connection.held) = (saved.lines, saved.held);
        connection.outbox.push(saved.unsent.into());
        connection.agent = saved.peer.map(|peer| Agent::new(relay.restore_peer(peer)));
        Ok(connection)
    }
}

fn parse(frame: &Frame, shared: &Shared) -> Result<Submission, Problem> {
    match frame {
        Frame::Whole(line) => Submission::parse(line.clone()),
        Frame::Oversized(remains) => {
            let id = remains.id.as_ref().filter(|_| remains.has_method).map(String::as_bytes);
            Err(Problem::too_large(shared.supervisor.config().gateway.max_message).answering(id))
        }
    }
}

/// While parked: a request waits, and so does the cancellation of one that waits.
fn must_wait(submission: &Submission, stage: Stage, held: &VecDeque<Frame>) -> bool {
    let is_held = |id: &[u8]| {
        let has_id = |line| json::member(line, "id") == Some(id);
        held.iter().any(|frame| matches!(frame, Frame::Whole(line) if has_id(line)))
    };
    let cancelled = submission.message().and_then(|message| message.get(Field::RequestId));
    submission.waits_at(stage) || cancelled.is_some_and(is_held)
}

impl Agent {
    fn new(peer: Peer) -> Self {
        Self { notifications: peer.notifications(), peer, calls: SelectAll::new() }
    }

    fn submit(&mut self, submission: Submission) -> Result<(), Problem> {
        let call = submission.submit(&self.peer, self.calls.len(), None)?;
        self.calls.extend(call);
        Ok(())
    }

    fn deliver(&mut self, cx: &mut Context, outbox: &mut Outbox) {
        // These wait in the relay's own bounded queue while the agent lags.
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
