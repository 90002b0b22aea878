//! Sees a call through when its agent and server are of different eras, and one reply is not the end of it.
//!
//! The eras' tasks do not mix, so a tool that runs only as a task is run to its end here, and its agent sees a plain call.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::future::try_join_all;

use super::flight::{self, Flight, Mishap};
use super::intake::{Request, fingerprint};
use super::outcome::{Answer, Failure, Outcome};
use super::seat::Pause;
use super::{parking, questions};
use crate::upstream::Link;
use crate::wire::era::translate::{self, Client};
use crate::wire::era::{Method, ResultType, capabilities, code};
use crate::wire::object::{Object, at, text_at};
use crate::wire::{Edit, Era, Field, Kind, Message, json};

/// How often one call may come back as `input_required`.
const MAX_ROUNDS: u32 = 100;
/// Before a retry that the server asked for with no question, times the rounds so far.
const RETRY_PAUSE: Duration = Duration::from_millis(50);
const POLL_MILLIS: std::ops::RangeInclusive<u64> = 50..=5_000;
const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);

/// How far a call has come.
#[derive(Default)]
pub struct Crossing {
    rounds: u32,
    /// The server insists on its tasks extension.
    takes_task: bool,
    responses: Option<Vec<u8>>,
    state: Option<Vec<u8>>,
    errand: Option<Errand>,
}

/// A task that we wait for on an agent's behalf. It is cancelled if the call is.
struct Errand {
    link: Link,
    task: String,
    is_over: bool,
    _pause: Pause,
}

impl Drop for Errand {
    fn drop(&mut self) {
        if let Some(runtime) = tokio::runtime::Handle::try_current().ok().filter(|_| !self.is_over) {
            let capabilities = capabilities::with_tasks_extension(b"{}");
            let client = Client { capabilities: &capabilities, ..Client::OURSELVES };
            let replies = flight::about_task(&self.link, Method::CancelTask, &self.task, Object::new(), client);
            runtime.spawn(tokio::time::timeout(CANCEL_TIMEOUT, replies.reply()));
        }
    }
}

pub fn translate_request(flight: &Flight, edit: &mut Edit) -> Result<(), Failure> {
    let request = &flight.request;
    if request.method.follows_task() {
        return Err(Failure::no_method(request));
    }
    if request.era == Era::Legacy {
        translate::request_to_modern(edit, request.client(), request.method);
        return Ok(());
    }
    if request.method.may_ask() && request.message.get(Field::RequestState).is_some() {
        return Err(parking::unknown_state());
    }
    let is_declined = |(_, response)| matches!(text_at(response, &["action"]).as_deref(), Some("decline" | "cancel"));
    if request.message.get(Field::InputResponses).is_some_and(|all| json::members(all).any(is_declined)) {
        return Err(Failure::invalid(format!("Server {} cannot go on without what was declined.", flight.server())));
    }
    translate::request_to_legacy(edit, request.method);
    if flight.route.item.iter().any(|tool| tool.needs_task) {
        edit.set(Field::Task, "{}");
    }
    Ok(())
}

pub fn is_needed(flight: &Flight, reply: &Message) -> bool {
    match (flight.request.era, flight.link().era()) {
        (Era::Legacy, Era::Modern) => ResultType::of(reply) != ResultType::Complete || demands_tasks(flight, reply),
        (Era::Modern, Era::Legacy) => flight.seat().makes_task,
        _ => false,
    }
}

/// Gives the final reply, or sends what leads to the next one.
pub async fn cross(flight: &mut Flight, reply: Message) -> Result<Option<Message>, Mishap> {
    if flight.request.era == Era::Modern {
        return Ok(await_legacy_task(flight, reply));
    }
    match ResultType::of(&reply) {
        ResultType::Task => return await_modern_task(flight, reply).await.map(Some),
        ResultType::InputRequired => gather_input(flight, &reply).await?,
        ResultType::Complete => crossing(flight).takes_task = true,
    }
    let Crossing { responses, state, takes_task, .. } = crossing(flight);
    let (responses, state, takes_task) = (responses.clone(), state.clone(), *takes_task);
    let widened = takes_task.then(|| capabilities::with_tasks_extension(flight.request.client().capabilities));
    let values =
        [(Field::InputResponses, responses), (Field::RequestState, state), (Field::ClientCapabilities, widened)];
    flight.send(|edit| {
        for (field, value) in values {
            if let Some(raw) = value {
                edit.set(field, raw);
            }
        }
    })?;
    Ok(None)
}

fn crossing(flight: &mut Flight) -> &mut Crossing {
    flight.crossing.get_or_insert_default()
}

fn demands_tasks(flight: &Flight, reply: &Message) -> bool {
    let required = || at(reply.get(Field::Data)?, &["requiredCapabilities"]);
    reply.integer(Field::Code) == Some(code::MISSING_CAPABILITY)
        && flight.request.method == Method::CallTool
        && required().is_some_and(capabilities::has_tasks_extension)
        && !flight.crossing.as_ref().is_some_and(|crossing| crossing.takes_task)
}

async fn gather_input(flight: &mut Flight, reply: &Message) -> Result<(), Mishap> {
    crossing(flight).rounds += 1;
    let rounds = crossing(flight).rounds;
    if rounds > MAX_ROUNDS {
        return Err(flight.broken(&format!("asked for input {MAX_ROUNDS} times in one call")));
    }
    let asked = reply.get(Field::InputRequests).filter(|asked| json::members(asked).next().is_some());
    crossing(flight).responses = match asked {
        Some(asked) => Some(ask_agent(flight, asked).await?),
        None => flight.during(tokio::time::sleep(RETRY_PAUSE * rounds)).await.map(|()| None)?,
    };
    crossing(flight).state = reply.get(Field::RequestState).map(Vec::from);
    Ok(())
}

/// Puts a modern server's `inputRequests` to a legacy agent, and gives the `inputResponses`.
async fn ask_agent(flight: &mut Flight, asked: &[u8]) -> Result<Vec<u8>, Mishap> {
    let vetted = questions::vetted(flight, asked)?;
    let (request, server, _pause) = (flight.request.clone(), flight.server().clone(), flight.seat().pause());
    let (keys, inputs): (Vec<_>, Vec<_>) = json::members(&vetted).unzip();
    let answers: Vec<_> = inputs.into_iter().map(|input| questions::put(&request, server.as_str(), input)).collect();
    let answers = flight.during(try_join_all(answers)).await??;
    Ok(keys.into_iter().zip(answers).collect::<Object>().finish())
}

fn await_legacy_task(flight: &mut Flight, reply: Message) -> Option<Message> {
    if let Some(errand) = &mut crossing(flight).errand {
        errand.is_over = true;
        return Some(reply);
    }
    let task = reply.get(Field::Task).and_then(|task| text_at(task, &[Field::TaskId.key()]));
    let Some(task) = task.map(String::from) else { return Some(reply) };
    flight.send_about_task(Method::TaskResult, &task, Object::new(), Client::OURSELVES);
    run_errand(flight, task);
    None
}

fn run_errand(flight: &mut Flight, task: String) {
    let errand = Errand { link: flight.link().clone(), task, is_over: false, _pause: flight.seat().pause() };
    crossing(flight).errand = Some(errand);
}

async fn await_modern_task(flight: &mut Flight, created: Message) -> Result<Message, Mishap> {
    let task = created.text(Field::TaskId).ok_or_else(|| flight.broken("made a task with no id"))?.into_owned();
    run_errand(flight, task.clone());
    let request = flight.request.clone();
    let capabilities = capabilities::with_tasks_extension(request.client().capabilities);
    let client = Client { capabilities: &capabilities, ..request.client() };
    let (mut answered, mut polls) = (HashSet::new(), 0);
    loop {
        flight.send_about_task(Method::GetTask, &task, Object::new(), client);
        let polled = flight.reply().await?;
        if let Some(ending) = ending_of(flight, &polled) {
            crossing(flight).errand.iter_mut().for_each(|errand| errand.is_over = true);
            return ending;
        }
        polls += 1;
        report_poll(&request, &polled, polls);
        let asked = json::members(polled.get(Field::InputRequests).unwrap_or_default());
        let new: Object = asked.filter(|(key, _)| answered.insert(fingerprint(&[key.as_bytes()]))).collect();
        if !new.is_empty() {
            let responses = ask_agent(flight, &new.finish()).await?;
            let params = Object::new().with(Field::InputResponses.key(), responses);
            flight.send_about_task(Method::UpdateTask, &task, params, client);
            flight.reply().await?;
        }
        let wish = polled.get(Field::Result).and_then(|task| json::integer(at(task, &["pollIntervalMs"])?));
        let millis = wish.unwrap_or(500_u64).clamp(*POLL_MILLIS.start(), *POLL_MILLIS.end());
        flight.during(tokio::time::sleep(Duration::from_millis(millis))).await?;
    }
}

/// A modern task has no progress, and without some a client would give up on its plain call.
fn report_poll(request: &Request, polled: &Message, polls: u64) {
    if let Some(token) = request.message.get(Field::MetaProgressToken) {
        let status = polled.get(Field::Result).and_then(|task| at(task, &["statusMessage"]));
        let params = Object::new().with(Field::ProgressToken.key(), token).with("progress", polls.to_string());
        request.mailbox.offer(translate::notification("notifications/progress", params.with_some("message", status)));
    }
}

/// The reply that the call would have had, once its task has ended.
fn ending_of(flight: &Flight, polled: &Message) -> Option<Result<Message, Mishap>> {
    let member = match polled.text(Field::Status).as_deref() {
        _ if polled.kind() == Kind::Error => return Some(Ok(polled.clone())),
        Some("working" | "input_required") => return None,
        Some("completed") => Field::Result,
        _ => Field::Error,
    };
    let value = polled.get(Field::Result).and_then(|task| at(task, &[member.key()]));
    let reply =
        value.and_then(|value| Message::parse(translate::reply(b"0", member, value.to_vec()).into_bytes()).ok());
    let cancelled = || Failure::new(code::INTERNAL_ERROR, format!("Server {} ended the task early.", flight.server()));
    Some(reply.ok_or_else(|| cancelled().into()))
}

/// A legacy server's demand that the user visit some URLs and call again is just what `input_required` means.
pub fn visits_required(flight: &Flight, error: &Message) -> Outcome {
    let visits = error.get(Field::Data).and_then(|data| at(data, &["elicitations"])).unwrap_or_default();
    let input = |(index, params): (usize, &[u8])| {
        let params = translate::question(Object::of(params), Era::Modern, 0).finish();
        (
            format!("visit{index}"),
            Object::new().with_text("method", "elicitation/create").with("params", params).finish(),
        )
    };
    let asked: Object = json::elements(visits).enumerate().map(input).collect();
    if asked.is_empty() {
        return Err(Failure::new(
            code::INTERNAL_ERROR,
            format!("Server {} asked for a visit to no URL.", flight.server()),
        ));
    }
    let result = Object::new().with_text(Field::ResultType.key(), "input_required");
    let result = result.with(Field::InputRequests.key(), questions::vetted(flight, &asked.finish())?);
    Ok(Answer::raw(&flight.request, result.finish()))
}
