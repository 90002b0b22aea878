//! The state that a link's handle, its tasks and its calls share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::AbortHandle;
use tokio_util::sync::CancellationToken;

use super::calls::{PendingCall, PendingCalls, Purpose};
use super::doubts::Doubts;
use super::inbound::StrayOutput;
use super::mixed_output::RecentQuestions;
use super::outbox::Outbox;
use super::probe::PingSupport;
use super::remote::{EventSource, Streamable, WebSocket};
use super::stdio::Stdio;
use super::{LinkError, LinkErrorKind, LinkEvent, Options, Replies, Request, Sink};
use crate::config::Protocol;
use crate::model::Moment;
use crate::sys::clock;
use crate::wire::{Era, Handshake, Payload};

pub enum LinkTransport {
    Stdio(Arc<Stdio>),
    Streamable(Arc<Streamable>),
    EventSource(Arc<EventSource>),
    WebSocket(Arc<WebSocket>),
}

/// Holds a size limit that a reload can change while readers are using it.
#[derive(Clone)]
pub struct Limit(Arc<AtomicUsize>);

impl Limit {
    pub fn get(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    pub fn set(&self, bytes: usize) {
        self.0.store(bytes, Ordering::Relaxed);
    }
}

pub struct Channel {
    pub id: u64,
    pub protocol: Protocol,
    pub capabilities: serde_json::Value,
    pub max_message: Limit,
    pub transport: LinkTransport,
    pub state: Mutex<State>,
    pub next_id: AtomicU64,
    pub ended: CancellationToken,
    /// The handle is kept because a link may be dropped outside the runtime.
    pub runtime: Handle,
    sink: Sink,
}

pub struct State {
    pub calls: PendingCalls,
    pub outbox: Outbox,
    pub phase: Phase,
    /// During a handshake, this holds what is known so far.
    pub handshake: Arc<Handshake>,
    pub ping: PingSupport,
    pub last_reply: Option<Moment>,
    /// These are the latest calls that were answered after we had given them up, newest first.
    pub late_replies: std::collections::VecDeque<u64>,
    /// This is the latest call that no agent made and that we gave up, and when we did.
    pub abandoned_own_call: Option<(u64, Moment)>,
    pub stray_output: StrayOutput,
    pub recent_questions: RecentQuestions,
    pub doubts: Doubts,
    /// Cancellations wait until this is cancelled.
    pub cancellation_delay: Option<CancellationToken>,
}

pub enum Phase {
    /// A failure in this phase is returned by `Link::open`, and is not sent as an event.
    Opening,
    Open,
    Ended(LinkError),
}

impl Channel {
    pub fn new(transport: LinkTransport, options: Options, sink: Sink) -> Arc<Self> {
        static LINKS: AtomicU64 = AtomicU64::new(1);
        let state = State {
            calls: PendingCalls::default(),
            outbox: Outbox::default(),
            phase: Phase::Opening,
            handshake: Arc::new(Handshake { era: Era::Legacy, version: String::new(), result: Bytes::new() }),
            ping: PingSupport::Unknown,
            last_reply: None,
            late_replies: Default::default(),
            abandoned_own_call: None,
            stray_output: StrayOutput::default(),
            recent_questions: RecentQuestions::default(),
            doubts: Doubts::default(),
            cancellation_delay: None,
        };
        Arc::new(Self {
            id: LINKS.fetch_add(1, Ordering::Relaxed),
            protocol: options.protocol,
            capabilities: options.capabilities,
            max_message: Limit(Arc::new(options.max_message.into())),
            transport,
            state: Mutex::new(state),
            next_id: AtomicU64::new(1),
            ended: CancellationToken::new(),
            runtime: Handle::current(),
            sink,
        })
    }

    pub fn next_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    pub fn handshake(&self) -> Arc<Handshake> {
        self.state.lock().handshake.clone()
    }

    pub fn era(&self) -> Era {
        self.state.lock().handshake.era
    }

    pub fn emit(&self, event: LinkEvent) {
        if !self.ended.is_cancelled() {
            (self.sink)(event);
        }
    }

    /// Runs work until it is done or the link ends.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        self.runtime.spawn(self.ended.clone().run_until_cancelled_owned(work)).abort_handle()
    }

    pub fn is_opening(&self) -> bool {
        matches!(self.state.lock().phase, Phase::Opening)
    }

    pub fn finish_opening(&self) -> Result<(), LinkError> {
        let mut state = self.state.lock();
        if let Phase::Ended(cause) = &state.phase {
            return Err(cause.clone());
        }
        state.phase = Phase::Open;
        Ok(())
    }

    pub fn call(self: &Arc<Self>, request: Request, purpose: Purpose) -> Replies {
        let id = request.id;
        let state = &mut *self.state.lock();
        let call = state.calls.insert(id, purpose);
        let mut enqueue = |payload| {
            let full = || LinkErrorKind::Busy.before_delivery("the server is not reading what it is sent");
            state.outbox.push(Some(id), payload).then_some(None).ok_or_else(full)
        };
        let started = match (&state.phase, &self.transport) {
            (Phase::Ended(cause), _) => Err(LinkError { delivered: false, ..cause.clone() }),
            (_, LinkTransport::Stdio(_)) => enqueue(request.payload.into_line()),
            (_, LinkTransport::WebSocket(_)) => enqueue(request.payload),
            (_, LinkTransport::Streamable(http)) => Ok(Some(http.start_call(self, request, purpose))),
            (_, LinkTransport::EventSource(source)) => Ok(Some(source.start_call(self, request, purpose))),
        };
        match started {
            Ok(task) => call.task = task,
            Err(error) => call.settle(Err(error)),
        }
        Replies::new(self.clone(), id)
    }

    /// Sends a one-way message, which is a notification or an answer. It is dropped if the server has left too many
    /// unread.
    pub fn send(self: &Arc<Self>, payload: Payload) {
        match &self.transport {
            _ if self.ended.is_cancelled() => {}
            LinkTransport::Stdio(_) => drop(self.state.lock().outbox.push(None, payload.into_line())),
            LinkTransport::WebSocket(_) => drop(self.state.lock().outbox.push(None, payload)),
            LinkTransport::Streamable(http) => http.endpoint.post_in_background(self, payload),
            LinkTransport::EventSource(source) => source.endpoint.post_in_background(self, payload),
        }
    }

    /// Sends a one-way message so that whatever is sent after this returns reaches the server later.
    pub async fn send_in_order(self: Arc<Self>, payload: Payload) -> Result<(), LinkError> {
        match &self.transport {
            LinkTransport::Stdio(_) | LinkTransport::WebSocket(_) => self.send(payload),
            LinkTransport::Streamable(http) => http.notify(&self, payload).await?,
            LinkTransport::EventSource(source) => source.notify(&self, payload).await?,
        }
        Ok(())
    }

    pub fn fail(&self, id: u64, error: LinkError) {
        if let Some(call) = self.state.lock().calls.open(id) {
            call.settle(Err(error));
        }
    }

    pub fn is_waiting(&self, id: u64) -> bool {
        self.state.lock().calls.open(id).is_some()
    }

    /// Lists the calls that the server may be working on.
    pub fn delivered_calls(&self) -> Vec<u64> {
        let calls = &mut self.state.lock().calls;
        calls.all_open().filter(|(_, call)| call.delivered && call.purpose == Purpose::Work).map(|(id, _)| id).collect()
    }

    pub fn cancel(self: &Arc<Self>, id: u64) {
        let mut state = self.state.lock();
        let Some(call) = state.calls.remove(id).filter(|call| call.is_open()) else { return };
        if !call.delivered {
            call.task.iter().for_each(AbortHandle::abort);
            return state.outbox.withdraw(id);
        }
        if call.is_our_own {
            state.abandoned_own_call = Some((id, clock::now()));
        }
        let delay = state.cancellation_delay.clone().filter(|delay| !delay.is_cancelled());
        drop(state);
        let Some(delay) = delay else { return self.cancel_delivered(id, &call) };
        let channel = self.clone();
        self.spawn(async move {
            delay.cancelled().await;
            channel.cancel_delivered(id, &call);
        });
    }

    fn cancel_delivered(self: &Arc<Self>, id: u64, call: &PendingCall) {
        call.task.iter().for_each(AbortHandle::abort);
        let hanging_up_cancels = matches!(self.transport, LinkTransport::Streamable(_)) && self.era() == Era::Modern;
        if call.purpose.is_cancellable() && !hanging_up_cancels {
            self.send_cancellation(id);
        }
    }

    pub fn send_cancellation(self: &Arc<Self>, id: u64) {
        let message =
            format!(r#"{{"jsonrpc":"2.0","method":"notifications/cancelled","params":{{"requestId":{id}}}}}"#);
        self.send(message.into());
    }

    /// Ends a link that is in doubt, unless a call in flight may still be answered on it.
    pub fn drop_if_idle(self: &Arc<Self>, cause: LinkError) {
        let channel = self.clone();
        self.spawn(async move {
            if !channel.state.lock().calls.all_open().any(|(_, call)| call.purpose == Purpose::Work) {
                channel.end_with_error(cause);
            }
        });
    }

    /// Ends the link because its transport failed. The sink is told before any call is.
    pub fn end_with_error(&self, cause: LinkError) {
        log::debug!("link {} ends, since its transport failed: {:?}", self.id, cause.fault);
        if matches!(self.state.lock().phase, Phase::Open) {
            self.emit(LinkEvent::Closed(cause.clone()));
        }
        self.end(cause);
    }

    pub fn close(&self) {
        self.end(LinkErrorKind::Lost.before_delivery("the link to the server was closed"));
    }

    fn end(&self, cause: LinkError) {
        let mut state = self.state.lock();
        if matches!(state.phase, Phase::Ended(_)) {
            return;
        }
        state.calls.fail_all(&cause, |_| true);
        state.phase = Phase::Ended(cause);
        state.outbox = Outbox::default();
        let handshake = state.handshake.clone();
        drop(state);
        self.ended.cancel();
        match &self.transport {
            LinkTransport::Stdio(stdio) => stdio.close_stdin(),
            LinkTransport::Streamable(http) => http.end_session(&self.runtime, &handshake),
            LinkTransport::EventSource(_) | LinkTransport::WebSocket(_) => {}
        }
    }
}
