//! Turns a server's last reply into its agent's answer, and settles the call.

use http::StatusCode;

use super::admission::retry_fingerprint;
use super::admitted::Call;
use super::tasks;
use crate::relay::features::questions;
use crate::relay::state::{Answer, RelayError, Result};
use crate::supervisor::end_of_reply;
use crate::wire::era::{self, ListKind, ResultType, code, translate};
use crate::wire::object::Object;
use crate::wire::{Edit, Era, Field, Kind, Message};

pub fn finish(call: Call, reply: &Message) -> Result<Answer> {
    let answer = answer(&call, reply);
    let end = match &answer {
        Ok(_) => end_of_reply(reply, call.error_text_mode()),
        Err(error) => error.end(call.error_text_mode(), true),
    };
    let id = call.settle(end);
    answer.map_err(|error| error.with_call(id))
}

fn answer(call: &Call, reply: &Message) -> Result<Answer> {
    let request = &call.request;
    let mut code = if reply.kind() == Kind::Error { reply.integer(Field::Code) } else { None };
    let demands_visits = code == Some(code::URL_ELICITATION_REQUIRED);
    let mut edit = reply.edit();
    edit.set(Field::Id, request.id());
    match (request.era, call.link().era()) {
        (Era::Legacy, Era::Legacy) if demands_visits => note_visits(call, reply),
        (Era::Modern, Era::Modern) if ResultType::of(reply) == ResultType::InputRequired => {
            await_retry(call, reply, &mut edit)?;
        }
        (Era::Legacy, Era::Legacy) | (Era::Modern, Era::Modern) => tasks::track(call, reply, &mut edit),
        (Era::Modern, Era::Legacy) if demands_visits && request.method.may_ask() => return ask_for_visits(call, reply),
        (Era::Modern, Era::Legacy) => code = translate::reply_to_modern(&mut edit, reply, request.method),
        (Era::Legacy, Era::Modern) => translate::reply_to_legacy(&mut edit, reply, request.method),
    }
    if code == Some(code::HEADER_MISMATCH) {
        log::debug!("{} refused our headers, so its tools may have changed", call.instance().key);
        call.hub().outdate_list(call.instance(), ListKind::Tools, false);
    }
    Ok(Answer::Reply(edit.finish(), code.map_or(StatusCode::OK, |code| era::status_of(code, request.era))))
}

/// The server's own state goes to the agent and back untouched. We only keep the instance from eviction meanwhile.
fn await_retry(call: &Call, reply: &Message, edit: &mut Edit) -> Result<()> {
    if let Some(inputs) = reply.get(Field::InputRequests) {
        edit.set(Field::InputRequests, questions::inputs_for(&call.request, call.server(), inputs)?);
    }
    let limit = call.max_call_time();
    call.instance().await_retry(retry_fingerprint(&call.request, reply), call.lease(limit), limit, call.hub().now());
    Ok(())
}

/// Remembers whose user was sent to these URLs, so that news of each visit's completion finds its agent.
fn note_visits(call: &Call, error: &Message) {
    for visit in questions::visits_in(error) {
        call.hub().questions.note_visit(&call.instance().key, visit, &call.request.agent);
    }
}

/// A legacy server's demand that the user visit some URLs and call again is just what `input_required` means.
fn ask_for_visits(call: &Call, error: &Message) -> Result<Answer> {
    let input = |(index, params)| (format!("visit{index}"), questions::input_request("elicitation/create", params));
    let inputs: Object = questions::visits_in(error).enumerate().map(input).collect();
    if inputs.is_empty() {
        return Err(RelayError::internal(format!("Server {} asked for a visit to no URL.", call.server())));
    }
    let inputs = questions::inputs_for(&call.request, call.server(), &inputs.finish())?;
    let result = Object::new().with_text(Field::ResultType.key(), "input_required");
    Ok(call.request.answer_raw(result.with(Field::InputRequests.key(), inputs).finish()))
}
