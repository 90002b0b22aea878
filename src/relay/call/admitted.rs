//! An admitted call, from its permit to its end.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::bridge_state::BridgeState;
use super::{loops, outbound};
use crate::model::{CallEnd, ErrorTextMode, Moment, Outcome, ServerName};
use crate::relay::features::notifications;
use crate::relay::state::{Complaint, Hub, InFlight, Instance, Question, RelayError, Request, Result, Route};
use crate::supervisor::{Lease, Permit};
use crate::upstream::{Link, LinkError, LinkErrorKind, Replies};
use crate::wire::era::Method;
use crate::wire::era::translate::Client;
use crate::wire::object::Object;
use crate::wire::{Edit, Era, Field, Kind, Message};

/// An agent's request on its way to a server and back.
///
/// It ends by [`Call::settle`], [`Call::fail`] or [`Call::abandon`], and dropping it is a cancellation. The fields are
/// dropped in order, so the server is told first and the permit is given back last.
pub struct Call {
    replies: Option<Replies>,
    pub request: Arc<Request>,
    pub route: Route,
    pub bridge: Option<Box<BridgeState>>,
    /// This holds a reply that came while the call was suspended.
    early_reply: Option<Message>,
    admitted: Moment,
    /// This is what the supervisor was last told.
    is_paused: bool,
    registration: Registration,
    permit: Permit,
}

/// Keeps a call in its instance's list until it is dropped.
struct Registration {
    hub: Arc<Hub>,
    instance: Arc<Instance>,
    in_flight: Arc<InFlight>,
    /// This is the id of the request that the server has yet to answer.
    unanswered: Option<u64>,
}

pub enum Step {
    Reply(Message),
    /// A legacy server has asked these of a modern agent.
    Questions(Vec<Question>),
    Failed(CallError),
}

/// Why a call ends without its server's reply. [`Call::fail`] turns it into the error that the agent gets.
pub enum CallError {
    Link(LinkError),
    Relay(RelayError),
}

impl From<RelayError> for CallError {
    fn from(error: RelayError) -> Self {
        Self::Relay(error)
    }
}

impl Call {
    pub fn new(hub: Arc<Hub>, request: Arc<Request>, route: Route, instance: Arc<Instance>, permit: Permit) -> Self {
        let makes_task = request.message.get(Field::Task).is_some() || route.item.iter().any(|tool| tool.needs_task);
        let in_flight = Arc::new(InFlight::new(request.clone(), makes_task));
        instance.add_call(in_flight.clone(), &request.caller);
        log::debug!("{} from {} is admitted to {}", request.method_label(), request.agent, instance.key);
        Self {
            replies: None,
            request,
            route,
            bridge: None,
            early_reply: None,
            admitted: permit.admitted_at(),
            is_paused: false,
            registration: Registration { hub, instance, in_flight, unanswered: None },
            permit,
        }
    }

    pub fn hub(&self) -> &Arc<Hub> {
        &self.registration.hub
    }

    pub fn instance(&self) -> &Arc<Instance> {
        &self.registration.instance
    }

    pub fn in_flight(&self) -> &Arc<InFlight> {
        &self.registration.in_flight
    }

    pub fn link(&self) -> &Link {
        self.permit.link()
    }

    pub fn server(&self) -> &ServerName {
        &self.route.target.key.server
    }

    /// Keeps the instance from being idle after this call has ended, for `limit` at most.
    pub fn lease(&self, limit: Duration) -> Lease {
        self.permit.lease(limit)
    }

    pub fn max_call_time(&self) -> Duration {
        let settings = &self.route.target.settings;
        let tool = self.route.item.as_ref().and_then(|tool| settings.tools.get(tool.key.as_ref()));
        tool.and_then(|tool| tool.max_call_time).unwrap_or(settings.max_call_time)
    }

    pub fn time_left(&self) -> Duration {
        self.admitted + self.max_call_time() - self.hub().now()
    }

    /// Sends the agent's request, under a new id of the link's.
    pub fn send(&mut self, amend: impl FnOnce(&mut Edit)) -> Result<()> {
        let id = self.link().next_id();
        self.replies = Some(outbound::send(self.link(), id, &self.request, &self.route, amend)?);
        self.permit.sent();
        self.registration.unanswered = Some(id);
        self.in_flight().set_progress_token(id);
        Ok(())
    }

    /// Sends a request about a task, whose reply becomes this call's next reply.
    pub fn send_about_task(&mut self, method: Method, task: &str, params: Object, client: Client) {
        self.replies = Some(outbound::send_about_task(self.link(), method, task, params, client));
    }

    pub async fn next_step(&mut self) -> Step {
        poll_fn(|context| match self.poll_reply(context) {
            Poll::Ready(reply) => Poll::Ready(reply.map_or_else(Step::Failed, Step::Reply)),
            Poll::Pending if self.in_flight().held_questions() == 0 => Poll::Pending,
            Poll::Pending => Poll::Ready(Step::Questions(self.in_flight().take_questions())),
        })
        .await
    }

    pub async fn reply(&mut self) -> Result<Message, CallError> {
        poll_fn(|context| self.poll_reply(context)).await
    }

    /// Waits for something else, unless the supervisor ends the call first.
    pub async fn wait_for<T>(&mut self, other: impl Future<Output = T>) -> Result<T, CallError> {
        let mut other = pin!(other);
        poll_fn(|context| match other.as_mut().poll(context) {
            Poll::Ready(value) => Poll::Ready(Ok(value)),
            Poll::Pending => self.poll_interrupted(context).map(Err),
        })
        .await
    }

    /// Drives a suspended call, and keeps its reply if one comes. This returns only if the call fails.
    pub async fn run_suspended(&mut self) -> CallError {
        if self.early_reply.is_none() {
            match self.reply().await {
                Ok(reply) => self.early_reply = Some(reply),
                Err(error) => return error,
            }
            self.instance().remove_call(self.in_flight());
        }
        poll_fn(|context| self.poll_interrupted(context)).await
    }

    pub fn has_early_reply(&self) -> bool {
        self.early_reply.is_some()
    }

    /// From now on the call answers to this request.
    pub fn replace_request(&mut self, retry: Arc<Request>) {
        self.in_flight().replace_request(retry.clone());
        self.request = retry;
    }

    fn poll_reply(&mut self, context: &mut Context) -> Poll<Result<Message, CallError>> {
        if let Some(reply) = self.early_reply.take() {
            return Poll::Ready(Ok(reply));
        }
        while let Some(Poll::Ready(next)) = self.replies.as_mut().map(|replies| replies.poll_next(context)) {
            match next {
                // The modern era has no way to answer a server's request, so the server would wait for ever.
                Ok(message) if message.kind() == Kind::Request && self.link().era() == Era::Modern => {
                    let error = self.protocol_error("sent a request of its own, which its revision forbids");
                    return Poll::Ready(Err(error));
                }
                Ok(message) if !message.is_reply() => self.pass_on(message),
                last => {
                    self.replies = None;
                    self.registration.unanswered = None;
                    return Poll::Ready(last.map_err(CallError::Link));
                }
            }
        }
        self.poll_interrupted(context).map(Err)
    }

    /// This is ready when the supervisor has ended the call. It also tells the supervisor when a pause begins or ends.
    fn poll_interrupted(&mut self, context: &mut Context) -> Poll<CallError> {
        let is_paused = self.in_flight().is_paused();
        if std::mem::replace(&mut self.is_paused, is_paused) != is_paused {
            self.permit.asking(is_paused);
        }
        self.permit.poll_interrupted(context).map(|refusal| CallError::Relay(refusal.into()))
    }

    /// Takes a message that came on this call's stream ahead of its reply.
    fn pass_on(&self, message: Message) {
        let Registration { hub, instance, in_flight, .. } = &self.registration;
        let is_own_progress = message.method() == "notifications/progress"
            && message.integer(Field::ProgressToken) == Some(in_flight.progress_token());
        if !is_own_progress {
            return notifications::from_server(hub, instance, self.link(), message, Some(in_flight));
        }
        self.permit.progress();
        hub.count_notifications(instance, 1);
        in_flight.report_progress(&message);
    }

    /// Leaves an event about a server that has broken the protocol, and gives the error that ends the call.
    pub fn protocol_error(&self, complaint: &str) -> CallError {
        self.hub().complain(self.instance(), Complaint::BrokenCall, complaint);
        RelayError::internal(format!("Server {} {complaint}.", self.server())).into()
    }

    /// Ends a call that its server has answered, and gives the id of its record.
    pub fn settle(mut self, end: CallEnd) -> Option<u64> {
        if end.outcome == Outcome::Error {
            self.permit.identify(loops::fingerprint(&self.request));
        }
        self.permit.answered(end)
    }

    pub fn error_text_mode(&self) -> ErrorTextMode {
        self.route.target.settings.error_text
    }

    /// Ends a call with an error of our own, unless the supervisor has ended it already.
    pub fn abandon(self, error: RelayError) -> RelayError {
        let end = error.end(self.error_text_mode(), self.permit.is_sent());
        drop((self.replies, self.bridge, self.registration));
        error.with_call(self.permit.abandon(end))
    }

    /// Ends a call that has no answer from its server, and gives the error for its agent.
    pub async fn fail(self, error: CallError) -> RelayError {
        let error = match error {
            CallError::Link(error) => error,
            CallError::Relay(error) => return self.abandon(error),
        };
        // Only an HTTP stream can be cut while its link lives on. A lost link leaves an event of its own.
        let is_cut = matches!(error.fault, LinkErrorKind::Lost) && error.delivered && self.link().carries_headers();
        if is_cut || matches!(error.fault, LinkErrorKind::Unparsable) {
            let complaint = format!("gave no usable reply to {}: {}", self.request.method_label(), error.detail);
            self.hub().complain(self.instance(), Complaint::BrokenCall, &complaint);
        }
        self.permit.failed(error).await.into()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.instance.remove_call(&self.in_flight);
        if let Some(id) = self.unanswered {
            log::debug!("request {id} to {} is abandoned before its reply", self.instance.key);
            self.instance.add_abandoned_call(id, self.in_flight.request().caller.clone(), self.hub.now());
        }
        if self.in_flight.is_paused() {
            self.hub.questions.call_ended(&self.in_flight);
        }
    }
}
