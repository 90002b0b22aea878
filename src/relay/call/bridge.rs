//! Sees a call through when its agent and server are of different eras, and one reply is not the end of it.
//!
//! A modern server's `input_required` becomes questions to a legacy agent, and then a retry. The eras' tasks do not
//! mix, so a tool that runs only as a task is awaited here, and its agent sees a plain call.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::future::try_join_all;

use super::admitted::{Call, CallError};
use super::bridge_state::{AwaitedTask, BridgeState};
use crate::relay::features::questions;
use crate::relay::state::{RelayError, Request, Result, fingerprint};
use crate::wire::era::translate::{self, Client};
use crate::wire::era::{Method, ResultType, capabilities, code};
use crate::wire::object::{Object, at, text_at};
use crate::wire::{Era, Field, Kind, Message, json};

/// One call may come back as `input_required` this many times.
const MAX_ROUNDS: u32 = 100;
/// A retry that the server asks for with no question waits this long, multiplied by the rounds so far.
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// A task is polled as often as its server wishes, within these bounds.
const POLL_MILLIS: std::ops::RangeInclusive<u64> = 50..=5_000;

pub fn is_needed(call: &Call, reply: &Message) -> bool {
    match (call.request.era, call.link().era()) {
        (Era::Legacy, Era::Modern) => ResultType::of(reply) != ResultType::Complete || demands_tasks(call, reply),
        (Era::Modern, Era::Legacy) => call.in_flight().makes_task,
        _ => false,
    }
}

/// Gives the call's final reply, or sends the request that leads to its next one.
pub async fn advance(call: &mut Call, reply: Message) -> Result<Option<Message>, CallError> {
    if call.request.era == Era::Modern {
        return Ok(await_legacy_task(call, reply));
    }
    match ResultType::of(&reply) {
        ResultType::Task => return await_modern_task(call, reply).await.map(Some),
        ResultType::InputRequired => gather_input(call, &reply).await?,
        // A complete reply comes here only if it is the error that demands the tasks extension.
        ResultType::Complete => state(call).declares_tasks = true,
    }
    let BridgeState { responses, request_state, declares_tasks, .. } = state(call);
    let mut added = vec![(Field::InputResponses, responses.clone()), (Field::RequestState, request_state.clone())];
    if *declares_tasks {
        let capabilities = capabilities::with_tasks_extension(call.request.client().capabilities);
        added.push((Field::ClientCapabilities, Some(capabilities)));
    }
    log::debug!("a call from {} is sent to {} again, as its server asked", call.request.agent, call.server());
    call.send(|edit| {
        for (field, value) in added {
            if let Some(raw) = value {
                edit.set(field, raw);
            }
        }
    })?;
    Ok(None)
}

fn state(call: &mut Call) -> &mut BridgeState {
    call.bridge.get_or_insert_default()
}

fn demands_tasks(call: &Call, reply: &Message) -> bool {
    let required = || at(reply.get(Field::Data)?, &["requiredCapabilities"]);
    reply.integer(Field::Code) == Some(code::MISSING_CAPABILITY)
        && call.request.method == Method::CallTool
        && required().is_some_and(capabilities::has_tasks_extension)
        && !call.bridge.as_ref().is_some_and(|state| state.declares_tasks)
}

async fn gather_input(call: &mut Call, reply: &Message) -> Result<(), CallError> {
    state(call).rounds += 1;
    let rounds = state(call).rounds;
    if rounds > MAX_ROUNDS {
        return Err(call.protocol_error(&format!("asked for input {MAX_ROUNDS} times in one call")));
    }
    let inputs = reply.get(Field::InputRequests).filter(|inputs| json::members(inputs).next().is_some());
    state(call).responses = match inputs {
        Some(inputs) => Some(ask_agent(call, inputs).await?),
        None => call.wait_for(tokio::time::sleep(RETRY_PAUSE * rounds)).await.map(|()| None)?,
    };
    state(call).request_state = reply.get(Field::RequestState).map(Vec::from);
    Ok(())
}

/// Puts a modern server's `inputRequests` to a legacy agent, and gives the `inputResponses`.
async fn ask_agent(call: &mut Call, inputs: &[u8]) -> Result<Vec<u8>, CallError> {
    let hub = call.hub().clone();
    let request = call.request.clone();
    let server = call.server().clone();
    let inputs = questions::inputs_for(&request, &server, inputs)?;
    let _pause = call.in_flight().pause();
    let (keys, inputs): (Vec<_>, Vec<_>) = json::members(&inputs).unzip();
    let answers: Vec<_> =
        inputs.into_iter().map(|input| questions::ask_agent(&hub, &request, &server, input)).collect();
    let answers = call.wait_for(try_join_all(answers)).await??;
    Ok(keys.into_iter().zip(answers).collect::<Object>().finish())
}

/// The first reply names the task, and the reply to our `tasks/result` is the final one.
fn await_legacy_task(call: &mut Call, reply: Message) -> Option<Message> {
    if let Some(task) = &mut state(call).task {
        task.has_ended = true;
        return Some(reply);
    }
    let task = reply.get(Field::Task).and_then(|task| text_at(task, &[Field::TaskId.key()]));
    let Some(task) = task.map(String::from) else { return Some(reply) };
    call.send_about_task(Method::TaskResult, &task, Object::new(), Client::OURSELVES);
    begin_awaiting(call, task);
    None
}

fn begin_awaiting(call: &mut Call, id: String) {
    log::debug!("{} made a task of a call from {}, so we wait for its end", call.server(), call.request.agent);
    let task = AwaitedTask { link: call.link().clone(), id, has_ended: false, _pause: call.in_flight().pause() };
    state(call).task = Some(task);
}

/// Polls a task until it ends, and puts each of its questions to the agent once.
async fn await_modern_task(call: &mut Call, created: Message) -> Result<Message, CallError> {
    let task = created.text(Field::TaskId).ok_or_else(|| call.protocol_error("made a task with no id"))?.into_owned();
    begin_awaiting(call, task.clone());
    let request = call.request.clone();
    let capabilities = capabilities::with_tasks_extension(request.client().capabilities);
    let client = Client { capabilities: &capabilities, ..request.client() };
    let mut answered = HashSet::new();
    let mut polls = 0;
    loop {
        call.send_about_task(Method::GetTask, &task, Object::new(), client);
        let polled = call.reply().await?;
        if let Some(reply) = final_reply(call, &polled) {
            if let Some(task) = &mut state(call).task {
                task.has_ended = true;
            }
            return reply;
        }
        polls += 1;
        report_poll(&request, &polled, polls);
        let inputs = json::members(polled.get(Field::InputRequests).unwrap_or_default());
        let new: Object = inputs.filter(|(key, _)| answered.insert(fingerprint(&[key.as_bytes()]))).collect();
        if !new.is_empty() {
            let responses = ask_agent(call, &new.finish()).await?;
            let params = Object::new().with(Field::InputResponses.key(), responses);
            call.send_about_task(Method::UpdateTask, &task, params, client);
            call.reply().await?;
        }
        let wish = polled.get(Field::Result).and_then(|task| json::integer(at(task, &["pollIntervalMs"])?));
        let millis = wish.unwrap_or(500_u64).clamp(*POLL_MILLIS.start(), *POLL_MILLIS.end());
        call.wait_for(tokio::time::sleep(Duration::from_millis(millis))).await?;
    }
}

/// A modern task has no progress, and without some a client would give up on its plain call.
fn report_poll(request: &Request, polled: &Message, polls: u64) {
    if let Some(token) = request.message.get(Field::MetaProgressToken) {
        let status = polled.get(Field::Result).and_then(|task| at(task, &["statusMessage"]));
        let params = Object::new().with(Field::ProgressToken.key(), token).with("progress", polls.to_string());
        request
            .mailbox
            .send_if_room(translate::notification("notifications/progress", params.with_some("message", status)));
    }
}

/// Gives the reply that a plain call would have had, once the task has ended.
fn final_reply(call: &Call, polled: &Message) -> Option<Result<Message, CallError>> {
    let member = match polled.text(Field::Status).as_deref() {
        _ if polled.kind() == Kind::Error => return Some(Ok(polled.clone())),
        Some("working" | "input_required") => return None,
        Some("completed") => Field::Result,
        _ => Field::Error,
    };
    let value = polled.get(Field::Result).and_then(|task| at(task, &[member.key()]));
    let reply =
        value.and_then(|value| Message::parse(translate::reply(b"0", member, value.to_vec()).into_bytes()).ok());
    let cancelled = || RelayError::internal(format!("Server {} ended the task early.", call.server()));
    Some(reply.ok_or_else(|| cancelled().into()))
}
