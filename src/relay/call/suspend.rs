//! Holds a legacy server's call open while its modern agent is away with a question.
//!
//! The agent gets `input_required` with a state of ours. That state cannot be guessed, is good once, is tied to its
//! call, and expires with the call's `max_call_time`.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::admitted::Call;
use crate::relay::features::questions;
use crate::relay::state::{Agent, Answer, Caller, Question, RelayError, Request, Result, fingerprint};
use crate::wire::era::code;
use crate::wire::object::{Object, at, is_object};
use crate::wire::{Era, Field, Message};

const STATE_PREFIX: &str = "mcpwarden.";
/// While this many calls are suspended, the next that has a question fails.
const MAX_SUSPENDED: usize = 4096;

/// Each call is kept under the state that its agent was given.
#[derive(Clone, Default)]
pub struct SuspendedCalls(Arc<Mutex<HashMap<String, Suspended>>>);

pub(super) struct Suspended {
    request: Arc<Request>,
    /// Dropping this makes the task give the call back.
    release: oneshot::Sender<()>,
    /// The task drives the call meanwhile. It gives `None` if the call's time ran out.
    task: JoinHandle<Option<Result<WithQuestions>>>,
}

type WithQuestions = (Call, Vec<Question>);

pub fn is_retry(request: &Request) -> bool {
    request.era == Era::Modern && continues_a_call(&request.message)
}

/// Tells whether a request carries a state of ours, and so belongs to a call that is already in flight.
pub fn continues_a_call(message: &Message) -> bool {
    message.text(Field::RequestState).is_some_and(|state| state.starts_with(STATE_PREFIX))
}

impl SuspendedCalls {
    /// Gives the `input_required` that puts the call's questions to its agent.
    pub(super) fn suspend(&self, call: Call, mut questions: Vec<Question>) -> Result<Answer> {
        questions.extend(call.in_flight().take_questions());
        let (state, answer) = match self.input_required(&call, &questions) {
            Ok(prepared) => prepared,
            Err(error) => return Err(call.abandon(error)),
        };
        let request = call.request.clone();
        let server = call.server();
        log::debug!("a call to {server} is suspended until {} answers {} questions", request.agent, questions.len());
        let (release, released) = oneshot::channel();
        let task = tokio::spawn(self.clone().keep(state.clone(), call, questions, released));
        self.0.lock().insert(state, Suspended { request, release, task });
        Ok(answer)
    }

    /// Gives a new state, and the answer that carries it.
    fn input_required(&self, call: &Call, questions: &[Question]) -> Result<(String, Answer)> {
        let server = call.server();
        if self.0.lock().len() >= MAX_SUSPENDED {
            let message = format!("Server {server} has a question, but {MAX_SUSPENDED} others still wait for answers.");
            return Err(RelayError::internal(message));
        }
        let input = |question: &Question| questions::input_request(question.message.method(), question.params());
        let inputs: Object = questions.iter().map(|question| (key_of(question), input(question))).collect();
        let state = new_state()?;
        let result = Object::new()
            .with_text(Field::ResultType.key(), "input_required")
            .with(Field::InputRequests.key(), questions::inputs_for(&call.request, server, &inputs.finish())?)
            .with_text(Field::RequestState.key(), &state);
        Ok((state, call.request.answer_raw(result.finish())))
    }

    /// Takes out the call that a retry belongs to.
    pub(super) fn claim(&self, retry: &Request) -> Result<Suspended> {
        if retry.message.get(Field::InputResponses).is_some_and(|responses| !is_object(responses)) {
            return Err(RelayError::invalid("inputResponses must be an object."));
        }
        self.take(retry).ok_or_else(RelayError::unknown_request_state)
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// Gives the server an error for each question of a call whose retry cannot be read. The call ends with that.
    pub fn retry_lost(&self, agent: &Agent, state: &str, why: &str) {
        let mut all = self.0.lock();
        let is_own = all.get(state).is_some_and(|suspended| suspended.request.agent.info == agent.info);
        if is_own && let Some(suspended) = all.remove(state) {
            tokio::spawn(suspended.refuse(why.to_owned()));
        }
    }

    pub fn agent_left(&self, agent: &Agent) {
        self.0.lock().retain(|_, suspended| suspended.request.agent.number != agent.number);
    }

    /// Drives a call until it is released. If it fails meanwhile, its error is kept for the agent's retry.
    async fn keep(
        self,
        state: String,
        mut call: Call,
        questions: Vec<Question>,
        mut released: oneshot::Receiver<()>,
    ) -> Option<Result<WithQuestions>> {
        let limit = call.time_left();
        let wait = async move {
            let error = tokio::select! {
                biased;
                error = call.run_suspended() => error,
                _ = &mut released => return Ok((call, questions)),
            };
            drop(questions);
            let error = call.fail(error).await;
            let _ = released.await;
            Err(error)
        };
        let kept = tokio::time::timeout(limit, wait).await.ok();
        self.0.lock().remove(&state);
        kept
    }

    /// A retry that does not match leaves the call in place for the one that does.
    fn take(&self, retry: &Request) -> Option<Suspended> {
        let state = retry.message.text(Field::RequestState)?;
        let mut all = self.0.lock();
        if is_same_call(&all.get(state.as_ref())?.request, retry) {
            return all.remove(state.as_ref());
        }
        log::debug!("a retry from {} is refused, since its state belongs to another call", retry.agent);
        None
    }
}

impl Suspended {
    async fn refuse(self, why: String) {
        drop(self.release);
        if let Ok(Some(Ok((call, questions)))) = self.task.await {
            questions.into_iter().for_each(|question| question.refuse(code::INTERNAL_ERROR, &why));
            call.abandon(RelayError::invalid(why));
        }
    }

    /// Passes a retry's answers to the server. Gives the call back, with the questions that are still unanswered.
    pub(super) async fn resume(self, retry: &Arc<Request>) -> Result<WithQuestions> {
        drop(self.release);
        let (mut call, questions) = self.task.await.ok().flatten().ok_or_else(RelayError::unknown_request_state)??;
        call.replace_request(retry.clone());
        let responses = retry.message.get(Field::InputResponses);
        let mut unanswered = Vec::new();
        for question in questions {
            match responses.and_then(|all| at(all, &[key_of(&question)])) {
                Some(response) if is_object(response) => question.answer(response.to_vec()),
                _ => unanswered.push(question),
            }
        }
        Ok((call, unanswered))
    }
}

fn is_same_call(first: &Request, retry: &Request) -> bool {
    let is_same_agent = match (&first.caller, &retry.caller) {
        (Caller::Anonymous(_), Caller::Anonymous(_)) => true,
        (one, other) => one == other,
    };
    let value = |raw: &[u8]| serde_json::from_slice::<serde_json::Value>(raw).ok();
    let is_same = |field| match (first.message.get(field), retry.message.get(field)) {
        (Some(one), Some(other)) => one == other || value(one).is_some_and(|one| Some(one) == value(other)),
        (one, other) => one == other,
    };
    let is_same_request =
        first.method == retry.method && [Field::Name, Field::Uri, Field::Arguments].into_iter().all(is_same);
    is_same_agent && first.agent.info == retry.agent.info && is_same_request
}

/// Gives a question's key in `inputRequests`, which stays the same for as long as the question is open.
fn key_of(question: &Question) -> String {
    format!("q{:x}", fingerprint(&[question.id()]))
}

fn new_state() -> Result<String> {
    let mut secret = [0; 24];
    getrandom::fill(&mut secret).map_err(|error| RelayError::internal(format!("No randomness: {error}")))?;
    Ok(format!("{STATE_PREFIX}{}", URL_SAFE_NO_PAD.encode(secret)))
}
