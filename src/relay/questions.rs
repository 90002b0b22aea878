//! What a server asks of an agent: elicitation, sampling, roots, or a method that we do not know.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::agent::{Agent, is_same_id};
use super::flight::Flight;
use super::instance::{Cause, Instance};
use super::intake::{Request, fingerprint};
use super::mailbox::Outlet;
use super::notices::Origin;
use super::outcome::Failure;
use super::seat::{Pause, Seat};
use super::{Hub, tasks};
use crate::model::{InstanceKey, Text};
use crate::upstream::Link;
use crate::wire::era::{capabilities, code, translate};
use crate::wire::object::{Object, at, text_at};
use crate::wire::{Era, Field, Message, Payload, json};

/// Unanswered questions for one legacy agent, or one call of a modern one. The server gets an error for more.
const MAX_QUESTIONS: usize = 256;
/// URL elicitations whose completion can still be told to their agents.
const MAX_VISITS: usize = 1024;
const ELICIT: &str = "elicitation/create";
const LIST_ROOTS: &str = "roots/list";

/// A legacy server's own request. If it is dropped unanswered, the server is told so.
pub struct Question {
    link: Link,
    pub message: Message,
    /// Of each call that may have caused it.
    pauses: Vec<Pause>,
    is_open: bool,
}

impl Question {
    pub fn answer(mut self, member: Field, value: Vec<u8>) {
        self.is_open = false;
        self.link.send(translate::reply(self.message.id().unwrap_or_default(), member, value));
    }

    fn refuse(self, code: i64, why: &str) {
        self.answer(Field::Error, translate::error(code, why, None));
    }

    fn params(&self) -> &[u8] {
        self.message.get(Field::Params).unwrap_or_default()
    }

    /// As an entry of `inputRequests`.
    pub fn input(&self) -> Vec<u8> {
        let params = translate::question(Object::of(self.params()), Era::Modern, 0);
        Object::new().with_text("method", self.message.method()).with("params", params.finish()).finish()
    }
}

impl Drop for Question {
    fn drop(&mut self) {
        if self.is_open {
            let error = translate::error(code::INTERNAL_ERROR, "The agent did not answer.", None);
            self.link.send(translate::reply(self.message.id().unwrap_or_default(), Field::Error, error));
        }
    }
}

/// The questions that legacy agents have been asked, by the id that they were given.
pub struct Questions {
    /// It begins at random, so that a late answer to an earlier supervisor's question fits none of ours.
    next_id: AtomicU64,
    pending: Mutex<HashMap<u64, Pending>>,
    visits: Mutex<VecDeque<(u64, Weak<Agent>)>>,
}

impl Default for Questions {
    fn default() -> Self {
        // Some clients hold an id in 32 bits.
        Self { next_id: fastrand::u64(..1 << 30).into(), pending: Mutex::default(), visits: Mutex::default() }
    }
}

struct Pending {
    outlet: Outlet,
    asker: Asker,
}

enum Asker {
    Server(Question),
    Call(oneshot::Sender<Message>),
}

pub fn ask(hub: &Hub, instance: &Instance, link: &Link, message: Message, origin: Origin) {
    let mut question = Question { link: link.clone(), message, pauses: Vec::new(), is_open: true };
    let (key, is_roots) = (&instance.key, question.message.method() == LIST_ROOTS);
    if is_roots && !hub.is_private(key) {
        return question
            .refuse(code::METHOD_NOT_FOUND, "A shared server gets no roots. Set scope = \"client\" for it.");
    }
    let (outlet, seats) = match origin {
        Origin::Calls(seats) => (seats.last().map(|seat| Outlet::Request(seat.request())), seats),
        Origin::Agent(agent) => (Some(Outlet::Agent(agent)), Vec::new()),
        Origin::Idle => (hub.owners.of(key).map(Outlet::Agent), Vec::new()),
        Origin::Unclear => (None, Vec::new()),
    };
    let Some(outlet) = outlet else {
        let why = "mcpwarden cannot tell which agent this request is for. Set scope = \"client\" for this server.";
        instance.complain(
            &hub.supervisor,
            Cause::UnclearQuestion,
            &format!("{} was refused: {why}", Text::new(question.message.method())),
        );
        return question.refuse(code::INTERNAL_ERROR, why);
    };
    let (era, declared) = match &outlet {
        Outlet::Request(request) => (request.era, request.client().capabilities.to_vec()),
        Outlet::Agent(agent) => {
            (Era::Legacy, agent.hello().map(|it| it.capabilities.clone()).unwrap_or_default().into())
        }
    };
    if let Some(needed) = capabilities::lacking(&declared, question.message.method(), question.params()) {
        return question.refuse(code::METHOD_NOT_FOUND, &format!("The agent did not declare the capability {needed}."));
    }
    // A server asks for roots when it likes, and the answer matters after any call has ended.
    if era == Era::Modern || !is_roots {
        question.pauses = seats.iter().map(Seat::pause).collect();
    }
    match era {
        Era::Legacy => hub.questions.forward(key, question, outlet),
        Era::Modern => hold(question, &seats),
    }
}

/// Leaves it for a modern agent's call to carry in its result.
fn hold(question: Question, seats: &[Arc<Seat>]) {
    let can_carry = |seat: &&Arc<Seat>| seat.request().method.may_ask() && seat.held_questions() < MAX_QUESTIONS;
    let carrier = seats.iter().filter(can_carry).max_by_key(|seat| !seat.request().mailbox.is_closed());
    match carrier.filter(|_| capabilities::is_input_request(question.message.method())) {
        Some(seat) => seat.hold(question),
        None => question.refuse(code::METHOD_NOT_FOUND, "The agent's revision of MCP cannot be asked this here."),
    }
}

/// `inputRequests` as this call's agent may be shown them.
pub fn vetted(flight: &Flight, asked: &[u8]) -> Result<Vec<u8>, Failure> {
    let request = &flight.request;
    for (_, input) in json::members(asked) {
        let (method, params) = (text_at(input, &["method"]).unwrap_or_default(), at(input, &["params"]));
        if let Some(needed) = capabilities::lacking(request.client().capabilities, &method, params.unwrap_or_default())
        {
            return Err(Failure::lacking(flight.server().as_str(), needed));
        }
    }
    Ok(if request.agent.sees_fleet() { all_signed(asked, flight.server().as_str()) } else { asked.to_vec() })
}

/// On the fleet's endpoint a person must be able to tell who asks.
pub fn all_signed(asked: &[u8], server: &str) -> Vec<u8> {
    let sign = |input| match text_at(input, &["method"]).as_deref() {
        Some(ELICIT) => Object::of(input).within("params", |params| signed(params, server)).finish(),
        _ => input.to_vec(),
    };
    json::members(asked).map(|(key, input)| (key, sign(input))).collect::<Object>().finish()
}

fn signed<'a>(params: Object<'a>, server: &str) -> Object<'a> {
    let message = params.get("message").and_then(|raw| raw.strip_prefix(b"\"")).unwrap_or(b"\"");
    let message = [b"\"[", server.as_bytes(), b"] ", message].concat();
    params.with("message", message)
}

/// Puts one of a modern server's input requests to a legacy agent, and gives the raw result.
pub async fn put(request: &Arc<Request>, server: &str, input: &[u8]) -> Result<Vec<u8>, Failure> {
    let (hub, (sender, answer)) = (request.hub(), oneshot::channel());
    let (id, method) = (hub.questions.new_id(), text_at(input, &["method"]).unwrap_or_default());
    let params = translate::question(Object::of(at(input, &["params"]).unwrap_or_default()), Era::Legacy, id);
    let payload = translate::request(Era::Legacy, id, &method, params, translate::Client::OURSELVES);
    let _withdrawal = Withdrawal(&hub.questions, id);
    hub.questions.send(id, Pending { outlet: Outlet::Request(request.clone()), asker: Asker::Call(sender) }, payload);
    let answer = answer.await.ok();
    answer.as_ref().and_then(|answer| answer.get(Field::Result)).map(Vec::from).ok_or_else(|| {
        let why = answer.as_ref().and_then(|answer| answer.text(Field::Message)).unwrap_or("no answer".into());
        Failure::new(code::INTERNAL_ERROR, format!("Server {server} needs an answer to {method}, and got: {why}"))
    })
}

struct Withdrawal<'a>(&'a Questions, u64);

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        self.0.withdraw(|id, _| id == self.1);
    }
}

/// Remembers who was sent to the URLs in a legacy error.
pub fn note_visits(flight: &Flight, error: &Message) {
    let visits = error.get(Field::Data).and_then(|data| at(data, &["elicitations"])).unwrap_or_default();
    let request = &flight.request;
    json::elements(visits)
        .for_each(|visit| request.hub().questions.note_visit(&flight.instance().key, visit, &request.agent));
}

impl Questions {
    fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    fn forward(&self, key: &InstanceKey, question: Question, outlet: Outlet) {
        let (agent, message) = (outlet.agent().clone(), question.message.clone());
        let (id, mut edit) = (self.new_id(), message.edit());
        edit.set_number(Field::Id, id);
        if agent.sees_fleet() {
            tasks::qualify_related(&message, &mut edit, key.server.as_str());
            let signed =
                (message.method() == ELICIT).then(|| signed(Object::of(question.params()), key.server.as_str()));
            if let Some(text) = signed.as_ref().and_then(|params| params.get("message")) {
                edit.set(Field::Message, text);
            }
        }
        self.note_visit(key, question.params(), &agent);
        self.send(id, Pending { outlet, asker: Asker::Server(question) }, edit.finish());
    }

    fn send(&self, id: u64, new: Pending, payload: Payload) {
        let (agent, mut pending) = (new.outlet.agent().number, self.pending.lock());
        if pending.values().filter(|old| old.outlet.agent().number == agent).count() < MAX_QUESTIONS {
            new.outlet.with(|mailbox| mailbox.put(payload));
            pending.insert(id, new);
            return;
        }
        drop(pending);
        let why = format!("The agent has {MAX_QUESTIONS} questions open, which is the limit. Ask again later.");
        match new.asker {
            Asker::Server(question) => question.refuse(code::INTERNAL_ERROR, &why),
            Asker::Call(call) => {
                let refusal = translate::reply(b"0", Field::Error, translate::error(code::INTERNAL_ERROR, &why, None));
                let _ = Message::parse(refusal.into_bytes()).map(|refusal| call.send(refusal));
            }
        }
    }

    pub fn answer(&self, agent: &Agent, answer: Message) {
        let id = answer.integer(Field::Id);
        for (_, Pending { asker, .. }) in
            self.take(|own, it| Some(own) == id && it.outlet.agent().number == agent.number)
        {
            match asker {
                Asker::Call(sender) => drop(sender.send(answer.clone())),
                Asker::Server(mut question) => {
                    let mut edit = answer.edit();
                    edit.set(Field::Id, question.message.id().unwrap_or_default());
                    if let Some(task) = question.message.get(Field::RelatedTask) {
                        edit.set(Field::RelatedTask, task);
                    }
                    question.link.send(edit.finish());
                    question.is_open = false;
                }
            }
        }
    }

    /// An agent's progress with its answer.
    pub fn progress(&self, agent: &Agent, progress: &Message) {
        let token = progress.get(Field::ProgressToken).unwrap_or_default();
        for pending in self.pending.lock().values().filter(|pending| pending.outlet.agent().number == agent.number) {
            if let Asker::Server(question) = &pending.asker
                && question.message.get(Field::MetaProgressToken).is_some_and(|own| is_same_id(own, token))
            {
                question.link.send(progress.clone().into());
            }
        }
    }

    pub fn cancelled_by_server(&self, link: &Link, id: &[u8]) {
        self.withdraw(|_, pending| match &mut pending.asker {
            Asker::Server(question) if question.link.id() == link.id() => {
                question.is_open = !question.message.id().is_some_and(|own| is_same_id(own, id));
                !question.is_open
            }
            _ => false,
        });
    }

    pub fn call_ended(&self, seat: &Arc<Seat>) {
        self.withdraw(|_, pending| match &pending.asker {
            Asker::Server(Question { pauses, .. }) => !pauses.is_empty() && pauses.iter().all(|it| it.ends_with(seat)),
            Asker::Call(_) => false,
        });
    }

    pub fn agent_left(&self, agent: &Agent) {
        self.take(|_, pending| pending.outlet.agent().number == agent.number);
    }

    /// Tells the agents that these need no answer any more.
    fn withdraw(&self, matches: impl FnMut(u64, &mut Pending) -> bool) {
        for (id, Pending { outlet, .. }) in self.take(matches) {
            let params = Object::new().with(Field::RequestId.key(), id.to_string());
            let is_gone = outlet.with(|mailbox| mailbox.is_closed());
            let outlet = if is_gone { Outlet::Agent(outlet.agent().clone()) } else { outlet };
            outlet.with(|mailbox| mailbox.put(translate::notification("notifications/cancelled", params)));
        }
    }

    fn take(&self, mut matches: impl FnMut(u64, &mut Pending) -> bool) -> Vec<(u64, Pending)> {
        self.pending.lock().extract_if(|&id, pending| matches(id, pending)).collect()
    }

    fn note_visit(&self, key: &InstanceKey, params: &[u8], agent: &Arc<Agent>) {
        let Some(visit) = visit_in(key, params) else { return };
        let mut visits = self.visits.lock();
        visits.push_front((visit, Arc::downgrade(agent)));
        visits.truncate(MAX_VISITS);
    }

    /// The agent whose user was sent on the visit that these parameters name.
    pub fn visitor(&self, key: &InstanceKey, params: &[u8]) -> Option<Arc<Agent>> {
        let visit = visit_in(key, params)?;
        self.visits.lock().iter().find(|(known, _)| *known == visit)?.1.upgrade()
    }
}

fn visit_in(key: &InstanceKey, params: &[u8]) -> Option<u64> {
    Some(fingerprint(&[key.to_string().as_bytes(), text_at(params, &["elicitationId"])?.as_bytes()]))
}
