//! Takes each message from a server to the call that it belongs to, or else to the sink.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;

use super::calls::Purpose;
use super::channel::{Channel, State};
use super::{LinkError, LinkErrorKind, LinkEvent};
use crate::model::units;
use crate::sys::throttle::{Tally, Throttle};
use crate::sys::{blocking, clock};
use crate::wire::era::{code, translate};
use crate::wire::{self, BUDGET, Dropped, Excess, Field, Frame, Kind, Message, PartialEnvelope, WireError, json};

/// Lines of noise past this many in a second are skipped.
pub const MAX_NOISE_LINES_PER_SECOND: usize = 1000;
const MAX_LATE_REPLIES: usize = 256;
const MAX_NOISE_BYTES: usize = 16 << 10;
/// Violations are stored in the history, so any that follow one within this time are only logged as noise.
const VIOLATION_INTERVAL: Duration = Duration::from_secs(60);

/// Limits how much of a server's output that is not a valid message gets reported.
#[derive(Default)]
pub struct StrayOutput {
    lines: Tally,
    violations: Throttle,
}

impl StrayOutput {
    pub fn is_flood(&self) -> bool {
        self.lines.this_second(clock::now()) > MAX_NOISE_LINES_PER_SECOND
    }
}

impl Channel {
    /// `origin` is the call whose own HTTP response carried the frame.
    pub async fn receive(self: &Arc<Self>, frame: Frame, origin: Option<u64>) {
        match frame {
            Frame::Dropped(dropped) => self.refuse_dropped(&dropped),
            Frame::Checked(message) => self.take(message, origin),
            Frame::Whole(bytes) => match batch_of_objects(&bytes).await {
                Some(elements) => {
                    for element in elements {
                        self.receive_one(element, origin).await;
                    }
                }
                None => self.receive_one(bytes.clone(), origin).await,
            },
        }
    }

    async fn receive_one(self: &Arc<Self>, bytes: Bytes, origin: Option<u64>) {
        match scan(bytes.clone()).await {
            Ok(message) => self.take(message, origin),
            Err(malformed) => Box::pin(self.receive_mixed(bytes, malformed, origin)).await,
        }
        // A server that never pauses must not keep the thread from its neighbours.
        tokio::task::consume_budget().await;
    }

    pub(super) fn take(self: &Arc<Self>, message: Message, origin: Option<u64>) {
        match message.kind() {
            Kind::Result | Kind::Error => self.settle(message, origin),
            Kind::Notification => self.pass_on(message, origin),
            Kind::Request => {
                self.state.lock().recent_questions.add(&message);
                if message.method() == "ping" { self.pong(&message) } else { self.pass_on(message, origin) }
            }
        }
    }

    pub fn settle(self: &Arc<Self>, reply: Message, origin: Option<u64>) {
        let named = reply.id().and_then(call_number);
        // A server that could not read a request cannot name it, but on HTTP it is known all the same.
        let id = if reply.kind() == Kind::Error { named.or(origin) } else { named };
        if !id.is_some_and(|id| self.conclude(id, Ok(reply.clone()))) {
            self.violation(format!("the server answered no request of ours: {}", excerpt(&reply)));
        }
    }

    /// Settles a call, and returns false if we never made it. A late reply to one that was given up is still a sign of
    /// life.
    fn conclude(self: &Arc<Self>, id: u64, result: Result<Message, LinkError>) -> bool {
        let mut state = self.state.lock();
        if !(1..self.next_id.load(Ordering::Relaxed)).contains(&id) {
            return false;
        }
        state.last_reply = Some(clock::now());
        let State { calls, doubts, late_replies, .. } = &mut *state;
        let Some(call) = calls.open(id).filter(|call| call.delivered) else {
            late_replies.push_front(id);
            late_replies.truncate(MAX_LATE_REPLIES);
            return true;
        };
        let needs_probe = call.purpose == Purpose::Work && result.as_ref().is_ok_and(|reply| doubts.note_reply(reply));
        call.settle(result);
        drop(state);
        if needs_probe {
            self.probe_session();
        }
        true
    }

    fn pong(self: &Arc<Self>, ping: &Message) {
        let id = ping.id().unwrap_or_default();
        self.send(translate::reply(id, Field::Result, Bytes::from_static(b"{}")));
    }

    fn pass_on(&self, message: Message, origin: Option<u64>) {
        let token = if message.method() == "notifications/progress" { message.get(Field::ProgressToken) } else { None };
        let owner = token.or(message.get(Field::SubscriptionId)).map_or(origin, call_number);
        let mut state = self.state.lock();
        let unowned = match owner.and_then(|id| state.calls.open(id)).filter(|call| call.purpose.is_cancellable()) {
            // A request must be answered by somebody, even when its call has no room for it.
            Some(call) => call.offer(message).err().filter(|message| message.kind() == Kind::Request),
            None => Some(message),
        };
        drop(state);
        if let Some(message) = unowned {
            self.emit(LinkEvent::Message(message));
        }
    }

    pub(super) fn refuse_malformed(self: &Arc<Self>, bytes: &[u8], malformed: &WireError) {
        let error = LinkErrorKind::Unparsable.after_delivery(format!("the server's message is unusable: {malformed}"));
        self.refuse(&malformed.remains, error);
        self.noise(bytes);
    }

    fn refuse_dropped(self: &Arc<Self>, dropped: &Dropped) {
        let error = self.too_large(dropped.why);
        // A want of room is no fault of the server's.
        if !self.refuse(&dropped.envelope, error.clone()) && dropped.why == Excess::Size {
            self.violation(error.detail);
        }
    }

    /// Fails the call that an unusable message answers, or tells the server that its request could not be read. Returns
    /// true if it was a reply to a call of ours.
    fn refuse(self: &Arc<Self>, envelope: &PartialEnvelope, error: LinkError) -> bool {
        if !envelope.has_version {
            return false;
        }
        let Some(id) = envelope.id.as_deref() else { return false };
        if envelope.is_reply() {
            return call_number(id.as_bytes()).is_some_and(|id| self.conclude(id, Err(error)));
        }
        let error = translate::error(code::INVALID_REQUEST, &error.detail, None);
        self.send(translate::reply(id.as_bytes(), Field::Error, error));
        false
    }

    pub fn too_large(&self, why: Excess) -> LinkError {
        LinkErrorKind::TooLarge.after_delivery(match why {
            Excess::Size => {
                let limit = units::size(self.max_message.get() as u64);
                format!("the server sent a message larger than max_message ({limit})")
            }
            Excess::Budget => {
                let total = units::size(BUDGET.total() as u64);
                format!("other messages fill mcpwarden's {total} for messages, so the server's was dropped")
            }
        })
    }

    pub(super) fn violation(&self, what: String) {
        let is_admitted = self.state.lock().stray_output.violations.admits(clock::now(), VIOLATION_INTERVAL);
        if is_admitted { self.emit(LinkEvent::Violation(what)) } else { self.noise(what.as_bytes()) }
    }

    pub(super) fn noise(&self, line: &[u8]) {
        if line.trim_ascii_start().is_empty() {
            return;
        }
        let before = self.state.lock().stray_output.lines.add(clock::now(), 1);
        if before < MAX_NOISE_LINES_PER_SECOND {
            self.emit(LinkEvent::Noise(Bytes::copy_from_slice(&line[..line.len().min(MAX_NOISE_BYTES)])));
        } else if before == MAX_NOISE_LINES_PER_SECOND {
            self.emit(LinkEvent::Noise(Bytes::from_static(b"[too much stray output: skipping it for a second]")));
        }
    }
}

pub async fn scan(bytes: Bytes) -> Result<Message, WireError> {
    blocking::run_if_large(bytes, |bytes| Message::parse(bytes).map(Message::without_nulls)).await
}

/// Only an array of objects is a batch. Any other, such as `[1, 2]`, is a line of noise.
pub async fn batch_of_objects(bytes: &Bytes) -> Option<Vec<Bytes>> {
    let inside = bytes.trim_ascii_start().strip_prefix(b"[")?;
    if !inside.trim_ascii_start().starts_with(b"{") {
        return None;
    }
    blocking::run_if_large(bytes.clone(), |bytes| wire::batch(&bytes).map(Iterator::collect)).await
}

/// Our ids and tokens are numbers, though some servers echo them as strings.
pub fn call_number(raw: &[u8]) -> Option<u64> {
    json::integer(raw).or_else(|| json::string(raw)?.parse().ok())
}

/// Describes a reply by its error message, or else by its id.
fn excerpt(reply: &Message) -> String {
    match reply.text(Field::Message) {
        Some(message) if reply.kind() == Kind::Error => message.into_owned(),
        _ => format!("id {}", String::from_utf8_lossy(reply.id().unwrap_or_default())),
    }
}
