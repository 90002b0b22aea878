//! What a server asks of an agent: elicitation, sampling, roots, or a method that we do not know.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::origin::{LIST_ROOTS, Origin};
use super::tasks;
use crate::model::{InstanceKey, ServerName, Text};
use crate::relay::state::{Agent, Asker, Complaint, Hub, InFlight, Instance, MAX_QUESTIONS};
use crate::relay::state::{Question, Recipient, RelayError, Request, Result};
use crate::upstream::Link;
use crate::wire::era::{capabilities, code, translate};
use crate::wire::object::{Object, at, text_at};
use crate::wire::{Era, Field, Message, json};

const ELICIT: &str = "elicitation/create";

/// Takes a legacy server's request to the one agent that it can be for, or refuses it.
pub(super) fn from_server(hub: &Hub, instance: &Instance, link: &Link, message: Message, origin: Origin) {
    direct(hub, instance, Question::new(link.clone(), message), origin);
}

fn direct(hub: &Hub, instance: &Instance, mut question: Question, origin: Origin) {
    let key = &instance.key;
    let is_roots = question.message.method() == LIST_ROOTS;
    if is_roots && !hub.targets.is_private(key) {
        let why = "A shared server gets no roots. Set scope = \"client\" for it.";
        return question.refuse(code::METHOD_NOT_FOUND, why);
    }
    let (recipient, calls) = match origin {
        Origin::Calls(calls) => (calls.last().map(|call| Recipient::Request(call.request())), calls),
        Origin::Agent(agent) => (Some(Recipient::Agent(agent)), Vec::new()),
        Origin::Idle => match hub.targets.owner(key) {
            Some(owner) if !owner.profile(|profile| profile.takes_requests()) => {
                return defer(instance, &owner, question);
            }
            owner => (owner.map(Recipient::Agent), Vec::new()),
        },
        Origin::Unclear => (None, Vec::new()),
    };
    let Some(recipient) = recipient else {
        let why = "mcpwarden cannot tell which agent this request is for. Set scope = \"client\" for this server.";
        let complaint = format!("{} was refused: {why}", Text::new(question.message.method()));
        hub.complain(instance, Complaint::UnclearQuestion, &complaint);
        return question.refuse(code::INTERNAL_ERROR, why);
    };
    let (era, declared) = era_and_capabilities(&recipient);
    if let Some(needed) = capabilities::lacking(&declared, question.message.method(), question.params()) {
        return refuse_undeclared(question, needed);
    }
    // A server asks for roots when it likes, and the answer still matters after every call has ended.
    if era == Era::Modern || !is_roots {
        question.pauses = calls.iter().map(InFlight::pause).collect();
    }
    log::debug!("{} from {key} is for {}", question.message.method(), recipient.agent());
    match era {
        Era::Legacy => forward(hub, key, question, recipient),
        Era::Modern => hold(question, &calls),
    }
}

fn refuse_undeclared(question: Question, needed: &str) {
    question.refuse(code::METHOD_NOT_FOUND, &format!("The agent did not declare the capability {needed}."));
}

/// Keeps a private server's request until its agent has finished its handshake or, if it is modern, makes a call.
fn defer(instance: &Instance, owner: &Agent, question: Question) {
    let declared = owner.profile(|profile| profile.capabilities()).unwrap_or_default();
    match capabilities::lacking(declared.as_bytes(), question.message.method(), question.params()) {
        Some(needed) => refuse_undeclared(question, needed),
        None => {
            log::debug!("{} from {} waits until {owner} can be asked", question.message.method(), instance.key);
            instance.defer_question(question);
        }
    }
}

/// A legacy agent has finished its handshake, so it is asked what its private servers have asked meanwhile.
pub fn agent_initialized(hub: &Hub, agent: &Arc<Agent>) {
    if !agent.profile(|profile| std::mem::take(&mut profile.awaits_initialized) && profile.private_name.is_some()) {
        return;
    }
    for target in hub.targets.all(agent).iter().filter(|target| target.place.connected) {
        let instance = hub.instance(&target.key);
        for question in instance.take_deferred_questions() {
            direct(hub, &instance, question, Origin::Agent(agent.clone()));
        }
    }
}

/// Lets a call to a private instance carry the requests that could not be put to its agent before.
pub fn ask_deferred(hub: &Hub, instance: &Instance, call: &Arc<InFlight>) {
    for question in instance.take_deferred_questions() {
        direct(hub, instance, question, Origin::Calls(vec![call.clone()]));
    }
    let request = call.request();
    if request.era == Era::Legacy {
        agent_initialized(hub, &request.agent);
    }
}

/// Tells whether an agent has been asked for its roots over this link, and has not answered yet.
pub fn awaits_roots(hub: &Hub, link: &Link) -> bool {
    hub.questions.is_open(link, LIST_ROOTS)
}

fn era_and_capabilities(recipient: &Recipient) -> (Era, Vec<u8>) {
    match recipient {
        Recipient::Request(request) => (request.era, request.client().capabilities.to_vec()),
        Recipient::Agent(agent) => {
            (Era::Legacy, agent.hello().map(|hello| hello.capabilities.clone()).unwrap_or_default().into())
        }
    }
}

/// Sends a question on to a legacy agent, under an id of ours.
fn forward(hub: &Hub, key: &InstanceKey, question: Question, recipient: Recipient) {
    let id = hub.questions.new_id();
    let message = question.message.clone();
    let mut edit = message.edit();
    edit.set_number(Field::Id, id);
    if recipient.agent().sees_fleet() {
        tasks::qualify_related(&message, &mut edit, &key.server);
        if message.method() == ELICIT {
            edit.set(Field::Message, labelled_message(&Object::of(question.params()), &key.server));
        }
    }
    hub.questions.note_visit(key, question.params(), recipient.agent());
    hub.questions.send(id, recipient, Asker::Server(question), edit.finish());
}

/// Leaves a question with a modern agent's call, which will return it as `input_required`.
fn hold(question: Question, calls: &[Arc<InFlight>]) {
    let can_carry = |call: &&Arc<InFlight>| call.request().method.may_ask() && call.held_questions() < MAX_QUESTIONS;
    match calls.iter().filter(can_carry).max_by_key(|call| !call.request().mailbox.is_closed()) {
        Some(call) if capabilities::is_input_request(question.message.method()) => call.hold_question(question),
        _ => question.refuse(code::METHOD_NOT_FOUND, "The agent's revision of MCP cannot be asked this here."),
    }
}

/// Writes a legacy server's question as an entry of a modern `inputRequests`.
pub fn input_request(method: &str, params: &[u8]) -> Vec<u8> {
    let params = translate::question(Object::of(params), Era::Modern, 0);
    Object::new().with_text("method", method).with("params", params.finish()).finish()
}

/// Gives `inputRequests` as the request's agent is to see them. It fails if the agent cannot answer one of them.
pub fn inputs_for(request: &Request, server: &ServerName, inputs: &[u8]) -> Result<Vec<u8>> {
    for (_, input) in json::members(inputs) {
        let method = text_at(input, &["method"]).unwrap_or_default();
        let params = at(input, &["params"]).unwrap_or_default();
        if let Some(needed) = capabilities::lacking(request.client().capabilities, &method, params) {
            return Err(RelayError::missing_capability(server.as_str(), needed));
        }
    }
    Ok(if request.agent.sees_fleet() { labelled_inputs(inputs, server) } else { inputs.to_vec() })
}

/// Puts the server's name before each elicitation, so that a person on the fleet's endpoint can tell who asks.
pub fn labelled_inputs(inputs: &[u8], server: &ServerName) -> Vec<u8> {
    let label = |input| match text_at(input, &["method"]).as_deref() {
        Some(ELICIT) => {
            let labelled = Object::of(input).within("params", |params| {
                let message = labelled_message(&params, server);
                params.with("message", message)
            });
            labelled.finish()
        }
        _ => input.to_vec(),
    };
    json::members(inputs).map(|(key, input)| (key, label(input))).collect::<Object>().finish()
}

fn labelled_message(params: &Object, server: &ServerName) -> Vec<u8> {
    let after_quote = params.get("message").and_then(|raw| raw.strip_prefix(b"\"")).unwrap_or(b"\"");
    [b"\"[", server.as_str().as_bytes(), b"] ", after_quote].concat()
}

/// Puts one of a modern server's input requests to a legacy agent, and gives the raw result.
/// The question is withdrawn if this is dropped before the answer comes.
pub async fn ask_agent(hub: &Hub, request: &Arc<Request>, server: &ServerName, input: &[u8]) -> Result<Vec<u8>> {
    let id = hub.questions.new_id();
    let method = text_at(input, &["method"]).unwrap_or_default();
    let params = translate::question(Object::of(at(input, &["params"]).unwrap_or_default()), Era::Legacy, id);
    let payload = translate::request(Era::Legacy, id, &method, params, translate::Client::OURSELVES);
    let (sender, answer) = oneshot::channel();
    let _withdraw = WithdrawOnDrop { hub, id };
    hub.questions.send(id, Recipient::Request(request.clone()), Asker::Call(sender), payload);
    let answer = answer.await.ok();
    answer.as_ref().and_then(|answer| answer.get(Field::Result)).map(Vec::from).ok_or_else(|| {
        let why = answer.as_ref().and_then(|answer| answer.text(Field::Message)).unwrap_or("no answer".into());
        RelayError::internal(format!("Server {server} needs an answer to {method}, and got: {why}"))
    })
}

struct WithdrawOnDrop<'a> {
    hub: &'a Hub,
    id: u64,
}

impl Drop for WithdrawOnDrop<'_> {
    fn drop(&mut self) {
        self.hub.questions.withdraw(self.id);
    }
}

/// Gives the parameters of each URL elicitation in a legacy error that demands visits.
pub fn visits_in(error: &Message) -> impl Iterator<Item = &[u8]> {
    json::elements(error.get(Field::Data).and_then(|data| at(data, &["elicitations"])).unwrap_or_default())
}
