//! An admitted call, from its permit to its outcome.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::Duration;

use http::HeaderMap;

use super::bridge::{self, Crossing};
use super::instance::{Cause, Instance};
use super::intake::Request;
use super::notices;
use super::outcome::Failure;
use super::questions::Question;
use super::route::{self, Route};
use super::seat::{Seat, Seated};
use crate::model::{Moment, ServerName, ToolName};
use crate::supervisor::{CallKind, CallSpec, Lease, Permit, ReplyKind};
use crate::sys::clock;
use crate::upstream::{self, Fault, Link, LinkError, Replies};
use crate::wire::era::translate::{self, Client};
use crate::wire::era::{Method, code, headers};
use crate::wire::object::Object;
use crate::wire::{Edit, Era, Field, Kind, Message, json};

pub struct Flight {
    replies: Option<Replies>,
    pub request: Arc<Request>,
    pub route: Route,
    pub crossing: Option<Box<Crossing>>,
    /// A reply that came while its agent was away with a question.
    early_reply: Option<Message>,
    admitted: Moment,
    is_paused: bool,
    seated: Seated,
    permit: Permit,
}

pub enum Step {
    Reply(Message),
    Questions(Vec<Question>),
    Mishap(Mishap),
}

pub enum Mishap {
    Link(LinkError),
    Other(Failure),
}

impl From<Failure> for Mishap {
    fn from(failure: Failure) -> Self {
        Self::Other(failure)
    }
}

impl Flight {
    pub async fn admit(
        request: Arc<Request>,
        mut route: Route,
        instance: Arc<Instance>,
        kind: CallKind,
    ) -> Result<Self, Failure> {
        check_marks(&request, &route)?;
        let name = request.message.text(Field::Name).filter(|_| request.method == Method::CallTool);
        let tool =
            name.as_ref().map(|name| route.item.as_ref().map_or_else(|| ToolName::new(name), |it| it.label.clone()));
        let (key, place) = (route.target.key.clone(), route.target.place.clone());
        let call = CallSpec {
            instance: key,
            place,
            agent: request.agent_name.clone(),
            method: request.method_label(),
            tool,
            kind,
        };
        let permit = request.hub().supervisor.admit(call).await?;
        if let Some(name) = name.as_ref().filter(|_| permit.has_waited()) {
            route::ensure_still_allowed(&request.agent, &route, name)?;
        }
        // The server may have been started, and have listed its tools, just now.
        if let Some(name) = name.filter(|_| route.item.is_none()) {
            route.item = route::tool(&request.agent, &route.target, &name);
            check_marks(&request, &route)?;
        }
        let (seated, admitted) = (Seated::take(&request, &route, instance), clock::now());
        let (replies, crossing, early_reply) = (None, None, None);
        Ok(Self { replies, request, route, crossing, early_reply, admitted, is_paused: false, seated, permit })
    }

    pub fn link(&self) -> &Link {
        self.permit.link()
    }

    pub fn instance(&self) -> &Arc<Instance> {
        &self.seated.instance
    }

    pub fn seat(&self) -> &Arc<Seat> {
        &self.seated.seat
    }

    pub fn token(&self) -> u64 {
        self.seat().token.load(Ordering::Relaxed)
    }

    pub fn server(&self) -> &ServerName {
        &self.route.target.key.server
    }

    pub fn lease(&self, limit: Duration) -> Lease {
        self.permit.lease(limit)
    }

    pub fn max_call_time(&self) -> Duration {
        let settings = &self.route.target.settings;
        let tool = self.route.item.as_ref().and_then(|tool| settings.tools.get(tool.key.as_ref()));
        tool.and_then(|tool| tool.max_call_time).unwrap_or(settings.max_call_time)
    }

    pub fn time_left(&self) -> Duration {
        self.admitted + self.max_call_time() - clock::now()
    }

    /// Sends the agent's request, under an id of the link's.
    pub fn send(&mut self, amend: impl FnOnce(&mut Edit)) -> Result<(), Failure> {
        let (request, link, id) = (&self.request, self.link(), self.link().next_id());
        let mut edit = request.message.edit();
        edit.set_number(Field::Id, id);
        if request.message.get(Field::MetaProgressToken).is_some() {
            edit.set_number(Field::MetaProgressToken, id);
        }
        match (&self.route.subject, request.method.subject()) {
            (Some(subject), Some(field)) => {
                edit.set(field, json::quote(subject));
            }
            (Some(subject), None) => {
                edit.set(Field::Ref, route::renamed_reference(request, subject));
            }
            (None, _) => {}
        }
        if request.era != link.era() {
            bridge::translate_request(self, &mut edit)?;
        }
        amend(&mut edit);
        let headers =
            if link.era() == Era::Modern && link.carries_headers() { self.headers() } else { HeaderMap::new() };
        let replies =
            link.call(upstream::Request { id, payload: edit.finish(), method: request.message.method(), headers });
        (self.replies, self.seated.owed) = (Some(replies), Some(id));
        self.seat().token.store(id, Ordering::Relaxed);
        Ok(())
    }

    /// Sends a request about a task that the server made of this call.
    pub fn send_about_task(&mut self, method: Method, task: &str, params: Object, client: Client) {
        self.replies = Some(about_task(self.link(), method, task, params, client));
    }

    fn headers(&self) -> HeaderMap {
        let (request, mut all) = (&self.request, self.request.param_headers.clone().unwrap_or_default());
        let written = request.method.subject().and_then(|field| request.message.text(field));
        let subject = written.as_deref().map(|written| self.route.subject.as_deref().unwrap_or(written));
        all.extend(subject.and_then(headers::encode).map(|name| (headers::NAME, name)));
        let arguments = request.message.get(Field::Arguments).unwrap_or_default();
        for mark in self.route.item.iter().flat_map(|tool| &tool.marks) {
            if let Some(value) = mark.value(arguments) {
                all.insert(&mark.header, value);
            }
        }
        all
    }

    pub async fn step(&mut self) -> Step {
        poll_fn(|context| match self.poll_reply(context) {
            Poll::Ready(reply) => Poll::Ready(reply.map_or_else(Step::Mishap, Step::Reply)),
            Poll::Pending if self.seat().held_questions() == 0 => Poll::Pending,
            Poll::Pending => Poll::Ready(Step::Questions(self.seat().take_questions())),
        })
        .await
    }

    pub async fn reply(&mut self) -> Result<Message, Mishap> {
        poll_fn(|context| self.poll_reply(context)).await
    }

    /// Waits for something else, unless the call is interrupted first.
    pub async fn during<T>(&mut self, other: impl Future<Output = T>) -> Result<T, Mishap> {
        let mut other = pin!(other);
        poll_fn(|context| match other.as_mut().poll(context) {
            Poll::Ready(value) => Poll::Ready(Ok(value)),
            Poll::Pending => self.poll_interrupted(context).map(Err),
        })
        .await
    }

    /// Keeps the call alive while no request of its agent's waits for it. Only a mishap ends this.
    pub async fn idle(&mut self) -> Mishap {
        if self.early_reply.is_none() {
            match self.reply().await {
                Ok(reply) => self.early_reply = Some(reply),
                Err(mishap) => return mishap,
            }
            self.seated.leave();
        }
        poll_fn(|context| self.poll_interrupted(context)).await
    }

    pub fn has_early_reply(&self) -> bool {
        self.early_reply.is_some()
    }

    /// From now on the call answers to this request.
    pub fn adopt(&mut self, retry: Arc<Request>) {
        self.seat().replace_request(retry.clone());
        self.request = retry;
    }

    fn poll_reply(&mut self, context: &mut Context) -> Poll<Result<Message, Mishap>> {
        if let Some(reply) = self.early_reply.take() {
            return Poll::Ready(Ok(reply));
        }
        while let Some(Poll::Ready(next)) = self.replies.as_mut().map(|replies| replies.poll_next(context)) {
            match next {
                // Its revision has no way to answer, so it would wait for ever.
                Ok(message) if message.kind() == Kind::Request && self.link().era() == Era::Modern => {
                    return Poll::Ready(Err(self.broken("sent a request of its own, which its revision forbids")));
                }
                Ok(message) if !message.is_reply() => self.pass_on(message),
                ending => {
                    (self.replies, self.seated.owed) = (None, None);
                    return Poll::Ready(ending.map_err(Mishap::Link));
                }
            }
        }
        self.poll_interrupted(context).map(Err)
    }

    fn poll_interrupted(&mut self, context: &mut Context) -> Poll<Mishap> {
        let is_paused = self.seat().is_paused();
        if std::mem::replace(&mut self.is_paused, is_paused) != is_paused {
            self.permit.asking(is_paused);
        }
        self.permit.poll_interrupted(context).map(|refusal| Mishap::Other(refusal.into()))
    }

    fn pass_on(&mut self, message: Message) {
        if message.method() != "notifications/progress" || message.integer(Field::ProgressToken) != Some(self.token()) {
            return notices::hear(self.request.hub(), self.instance(), self.link(), message, Some(self.seat()));
        }
        self.permit.progress();
        self.instance().count_notifications(&self.request.hub().supervisor, 1);
        self.seat().report_progress(&message);
    }

    /// Ends a call whose server has broken the protocol.
    pub fn broken(&self, complaint: &str) -> Mishap {
        self.instance().complain(&self.request.hub().supervisor, Cause::BrokenCall, complaint);
        Failure::new(code::INTERNAL_ERROR, format!("Server {} {complaint}.", self.server())).into()
    }

    pub fn settle(self, verdict: ReplyKind) {
        self.permit.answered(verdict);
    }

    pub async fn abort(self, mishap: Mishap) -> Failure {
        match mishap {
            Mishap::Link(error) => {
                // Any other link that is lost leaves an event of its own.
                let is_cut = matches!(error.fault, Fault::Lost) && error.delivered && self.link().carries_headers();
                if is_cut || matches!(error.fault, Fault::Unparsable) {
                    let complaint =
                        format!("gave no usable reply to {}: {}", self.request.method_label(), error.detail);
                    self.instance().complain(&self.request.hub().supervisor, Cause::BrokenCall, &complaint);
                }
                self.permit.failed(error).await.into()
            }
            Mishap::Other(failure) => failure,
        }
    }
}

pub fn about_task(link: &Link, method: Method, task: &str, params: Object, client: Client) -> Replies {
    let (id, method) = (link.next_id(), method.name());
    let payload = translate::request(link.era(), id, method, params.with_text(Field::TaskId.key(), task), client);
    let name = headers::encode(task).filter(|_| link.era() == Era::Modern);
    link.call(upstream::Request {
        id,
        payload,
        method,
        headers: name.map(|name| (headers::NAME, name)).into_iter().collect(),
    })
}

fn check_marks(request: &Request, route: &Route) -> Result<(), Failure> {
    let (Some(sent), Some(tool)) = (&request.param_headers, &route.item) else { return Ok(()) };
    let arguments = request.message.get(Field::Arguments).unwrap_or_default();
    Ok(tool.marks.iter().try_for_each(|mark| mark.check(sent, arguments))?)
}
