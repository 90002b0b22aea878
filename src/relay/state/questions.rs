//! The questions that legacy agents have been asked and have not answered yet.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::agent::Agent;
use super::ids::{fingerprint, is_same_id};
use super::in_flight::{InFlight, Question};
use super::request::Recipient;
use crate::model::InstanceKey;
use crate::upstream::Link;
use crate::wire::era::{code, translate};
use crate::wire::object::{Object, text_at};
use crate::wire::{Field, Message, Payload};

/// A legacy agent, or one call of a modern agent, may have this many open questions. The server gets an error for more.
pub const MAX_QUESTIONS: usize = 256;
/// The agents of this many URL elicitations are remembered, so that they can be told when their visit is complete.
const MAX_VISITS: usize = 1024;

pub struct Questions {
    /// Ids begin at random, so that a late answer to an earlier supervisor's question fits none of ours.
    next_id: AtomicU64,
    /// Each is kept under the id that its agent was given.
    pending: Mutex<HashMap<u64, Pending>>,
    visits: Mutex<VecDeque<(u64, Weak<Agent>)>>,
}

struct Pending {
    recipient: Recipient,
    asker: Asker,
}

/// Who waits for the answer to a question.
pub enum Asker {
    /// A legacy server sent a request of its own.
    Server(Question),
    /// A call is gathering the input that its modern server asked for.
    Call(oneshot::Sender<Message>),
}

impl Default for Questions {
    fn default() -> Self {
        // Some clients hold an id in 32 bits.
        Self { next_id: fastrand::u64(..1 << 30).into(), pending: Mutex::default(), visits: Mutex::default() }
    }
}

impl Pending {
    fn is_for(&self, agent: &Agent) -> bool {
        self.recipient.agent().number == agent.number
    }
}

impl Questions {
    pub fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    /// Sends a question that has `id` in it. If its agent has too many open, the asker gets an error instead.
    pub fn send(&self, id: u64, recipient: Recipient, asker: Asker, payload: Payload) {
        let mut pending = self.pending.lock();
        if pending.values().filter(|other| other.is_for(recipient.agent())).count() < MAX_QUESTIONS {
            recipient.with_mailbox(|mailbox| mailbox.send(payload));
            pending.insert(id, Pending { recipient, asker });
            return;
        }
        drop(pending);
        let why = format!("The agent has {MAX_QUESTIONS} questions open, which is the limit. Ask again later.");
        match asker {
            Asker::Server(question) => question.refuse(code::INTERNAL_ERROR, &why),
            Asker::Call(call) => {
                let _ = error_answer(b"0", &why).map(|refusal| call.send(refusal));
            }
        }
    }

    /// Passes an answer on to its asker. Only the agent that was asked can give one.
    pub fn answer(&self, agent: &Agent, answer: Message) {
        let id = answer.integer(Field::Id);
        let Some((_, pending)) = self.take(|own, pending| Some(own) == id && pending.is_for(agent)).pop() else {
            return log::debug!("an answer from {agent} is dropped, since it fits none of its open questions");
        };
        match pending.asker {
            Asker::Call(sender) => drop(sender.send(answer)),
            Asker::Server(mut question) => {
                let mut edit = answer.edit();
                edit.set(Field::Id, question.id());
                if let Some(task) = question.message.get(Field::RelatedTask) {
                    edit.set(Field::RelatedTask, task);
                }
                question.link.send(edit.finish());
                question.is_open = false;
            }
        }
    }

    /// Gives the asker an error in place of an answer that cannot be passed on.
    pub fn answer_lost(&self, agent: &Agent, id: &str, why: &str) {
        if let Some(error) = error_answer(id.as_bytes(), why) {
            self.answer(agent, error);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.pending.lock().is_empty()
    }

    /// Passes on an agent's progress with its answer.
    pub fn report_progress(&self, agent: &Agent, progress: &Message) {
        let token = progress.get(Field::ProgressToken).unwrap_or_default();
        for pending in self.pending.lock().values().filter(|pending| pending.is_for(agent)) {
            if let Asker::Server(question) = &pending.asker
                && question.message.get(Field::MetaProgressToken).is_some_and(|own| is_same_id(own, token))
            {
                question.link.send(progress.clone().into());
            }
        }
    }

    pub fn is_open(&self, link: &Link, method: &str) -> bool {
        self.pending.lock().values().any(|pending| match &pending.asker {
            Asker::Server(question) => question.link.id() == link.id() && question.message.method() == method,
            Asker::Call(_) => false,
        })
    }

    pub fn cancelled_by_server(&self, link: &Link, id: &[u8]) {
        self.withdraw_if(|_, pending| match &mut pending.asker {
            Asker::Server(question) if question.link.id() == link.id() && is_same_id(question.id(), id) => {
                question.is_open = false;
                true
            }
            _ => false,
        });
    }

    /// Withdraws each question for which this was the last call that could have caused it.
    pub fn call_ended(&self, call: &Arc<InFlight>) {
        self.withdraw_if(|_, pending| match &pending.asker {
            Asker::Server(Question { pauses, .. }) => {
                !pauses.is_empty() && pauses.iter().all(|pause| pause.ends_with(call))
            }
            Asker::Call(_) => false,
        });
    }

    pub fn agent_left(&self, agent: &Agent) {
        self.take(|_, pending| pending.is_for(agent));
    }

    pub fn withdraw(&self, id: u64) {
        self.withdraw_if(|own, _| own == id);
    }

    /// Tells agents that these questions need no answer any more.
    fn withdraw_if(&self, matches: impl FnMut(u64, &mut Pending) -> bool) {
        for (id, Pending { mut recipient, .. }) in self.take(matches) {
            log::debug!("question {id} is withdrawn from {}", recipient.agent());
            if recipient.with_mailbox(|mailbox| mailbox.is_closed()) {
                recipient = Recipient::Agent(recipient.agent().clone());
            }
            let params = Object::new().with(Field::RequestId.key(), id.to_string());
            recipient.with_mailbox(|mailbox| mailbox.send(translate::notification("notifications/cancelled", params)));
        }
    }

    fn take(&self, mut matches: impl FnMut(u64, &mut Pending) -> bool) -> Vec<(u64, Pending)> {
        self.pending.lock().extract_if(|&id, pending| matches(id, pending)).collect()
    }

    /// Remembers whose user was sent to a URL, if these parameters are those of a URL elicitation.
    pub fn note_visit(&self, key: &InstanceKey, params: &[u8], agent: &Arc<Agent>) {
        let Some(visit) = visit_in(key, params) else { return };
        let mut visits = self.visits.lock();
        visits.push_front((visit, Arc::downgrade(agent)));
        visits.truncate(MAX_VISITS);
    }

    /// Gives the agent whose user was sent on the visit that these parameters name.
    pub fn visitor(&self, key: &InstanceKey, params: &[u8]) -> Option<Arc<Agent>> {
        let visit = visit_in(key, params)?;
        self.visits.lock().iter().find(|(known, _)| *known == visit)?.1.upgrade()
    }
}

fn error_answer(id: &[u8], why: &str) -> Option<Message> {
    let error = translate::error(code::INTERNAL_ERROR, why, None);
    Message::parse(translate::reply(id, Field::Error, error).into_bytes()).ok()
}

fn visit_in(key: &InstanceKey, params: &[u8]) -> Option<u64> {
    let scope = key.scope.as_ref().map_or("", |scope| scope.as_str());
    let id = text_at(params, &["elicitationId"])?;
    Some(fingerprint(&[key.server.as_str(), scope, &id].map(str::as_bytes)))
}
