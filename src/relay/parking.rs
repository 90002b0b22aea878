//! Holds a legacy server's call open while its modern agent is away with a question.
//!
//! The agent gets `input_required` with a state of ours. That is unguessable, good once, tied to its call, and gone
//! when the call's time is.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::agent::Agent;
use super::flight::Flight;
use super::intake::{Caller, Request, fingerprint};
use super::outcome::{Answer, Failure, Outcome};
use super::questions::{self, Question};
use super::{Hub, call};
use crate::wire::era::code;
use crate::wire::object::{Object, at, is_object};
use crate::wire::{Era, Field, Message};

const STATE_PREFIX: &str = "mcpwarden.";
/// Past this a call that asks fails.
const MAX_PARKED: usize = 4096;

#[derive(Default)]
pub struct Lot(Mutex<HashMap<String, Parked>>);

struct Parked {
    request: Arc<Request>,
    /// Dropping it has the keeper hand the call back.
    claim: oneshot::Sender<()>,
    keeper: JoinHandle<Option<Kept>>,
}

type Kept = Result<(Flight, Vec<Question>), Failure>;

pub fn is_retry(request: &Request) -> bool {
    request.era == Era::Modern && continues_a_call(&request.message)
}

pub fn continues_a_call(message: &Message) -> bool {
    message.text(Field::RequestState).is_some_and(|state| state.starts_with(STATE_PREFIX))
}

pub fn unknown_state() -> Failure {
    Failure::invalid("This requestState is unknown, used, expired or from another call. Make the call anew.")
}

pub fn park(flight: Flight, mut questions: Vec<Question>) -> Outcome {
    if flight.request.hub().parked.0.lock().len() >= MAX_PARKED {
        let message =
            format!("Server {} has a question, but {MAX_PARKED} others still wait for answers.", flight.server());
        return Err(Failure::new(code::INTERNAL_ERROR, message));
    }
    questions.extend(flight.seat().take_questions());
    let asked: Object = questions.iter().map(|question| (key_of(question), question.input())).collect();
    let (request, state) = (flight.request.clone(), mint()?);
    let result = Object::new()
        .with_text(Field::ResultType.key(), "input_required")
        .with(Field::InputRequests.key(), questions::vetted(&flight, &asked.finish())?)
        .with_text(Field::RequestState.key(), &state);
    let ((claim, claimed), hub) = (oneshot::channel(), request.hub());
    let keeper = tokio::spawn(keep(hub.clone(), state.clone(), flight, questions, claimed));
    hub.parked.0.lock().insert(state.clone(), Parked { request: request.clone(), claim, keeper });
    Ok(Answer::raw(&request, result.finish()))
}

pub async fn resume(retry: Arc<Request>) -> Outcome {
    let responses = retry.message.get(Field::InputResponses);
    if responses.is_some_and(|responses| !is_object(responses)) {
        return Err(Failure::invalid("inputResponses must be an object."));
    }
    let Parked { claim, keeper, .. } = retry.hub().parked.take(&retry).ok_or_else(unknown_state)?;
    drop(claim);
    let (mut flight, questions) = keeper.await.ok().flatten().ok_or_else(unknown_state)??;
    flight.adopt(retry.clone());
    let mut unanswered = Vec::new();
    for question in questions {
        match responses.and_then(|all| at(all, &[key_of(&question)])).filter(|response| is_object(response)) {
            Some(response) => question.answer(Field::Result, response.to_vec()),
            None => unanswered.push(question),
        }
    }
    if unanswered.is_empty() || flight.has_early_reply() {
        call::conclude(flight).await
    } else {
        park(flight, unanswered)
    }
}

async fn keep(
    hub: Arc<Hub>,
    state: String,
    mut flight: Flight,
    questions: Vec<Question>,
    mut claimed: oneshot::Receiver<()>,
) -> Option<Kept> {
    let limit = flight.time_left();
    let wait = async move {
        let mishap = tokio::select! {
            biased;
            mishap = flight.idle() => mishap,
            _ = &mut claimed => return Ok((flight, questions)),
        };
        drop(questions);
        let failure = flight.abort(mishap).await;
        let _ = claimed.await;
        Err(failure)
    };
    let kept = tokio::time::timeout(limit, wait).await.ok();
    hub.parked.0.lock().remove(&state);
    kept
}

impl Lot {
    fn take(&self, retry: &Request) -> Option<Parked> {
        let (state, mut lot) = (retry.message.text(Field::RequestState)?, self.0.lock());
        lot.get(state.as_ref()).filter(|parked| is_same_call(&parked.request, retry))?;
        lot.remove(state.as_ref())
    }

    pub fn agent_left(&self, agent: &Agent) {
        self.0.lock().retain(|_, parked| parked.request.agent.number != agent.number);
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

/// The same for as long as the question stays open.
fn key_of(question: &Question) -> String {
    format!("q{:x}", fingerprint(&[question.message.id().unwrap_or_default()]))
}

fn mint() -> Result<String, Failure> {
    let mut secret = [0; 24];
    getrandom::fill(&mut secret)
        .map_err(|error| Failure::new(code::INTERNAL_ERROR, format!("No randomness: {error}")))?;
    Ok(format!("{STATE_PREFIX}{}", URL_SAFE_NO_PAD.encode(secret)))
}
