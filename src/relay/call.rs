//! The path of a call: route it, have it admitted, send it, and bring its reply back.

use std::sync::Arc;

use http::StatusCode;

use super::flight::{Flight, Step};
use super::intake::{Request, fingerprint};
use super::outcome::{Answer, Failure, Outcome};
use super::{bridge, parking, questions, route, tasks, upkeep};
use crate::supervisor::{CallKind, ReplyKind};
use crate::wire::era::{self, ListKind, Method, ResultType, code, translate};
use crate::wire::{Edit, Era, Field, Kind, Message};

/// What is rare is boxed, so that a plain call's future stays small.
pub async fn forward(request: Arc<Request>) -> Outcome {
    if parking::is_retry(&request) {
        return Box::pin(parking::resume(request)).await;
    }
    let route = match route::find(&request)? {
        Some(route) => route,
        None => Box::pin(route::search(&request)).await?,
    };
    let instance = request.hub().instances.get(&route.target.key);
    let awaited = is_retry(&request).then(|| instance.take_retry(retry_of(&request, &request.message))).flatten();
    let kind = match request.method {
        Method::TaskResult => CallKind::Blocking,
        method if method.follows_task() || awaited.is_some() => CallKind::FollowUp,
        _ => CallKind::Fresh,
    };
    let mut flight = Flight::admit(request, route, instance, kind).await?;
    drop(awaited);
    if upkeep::is_behind(&flight) {
        Box::pin(upkeep::catch_up(flight.instance().clone())).await;
    }
    flight.send(|_| {})?;
    conclude(flight).await
}

pub async fn conclude(mut flight: Flight) -> Outcome {
    loop {
        match flight.step().await {
            Step::Reply(reply) if !bridge::is_needed(&flight, &reply) => return land(flight, &reply),
            Step::Reply(reply) => match Box::pin(bridge::cross(&mut flight, reply)).await {
                Ok(Some(reply)) => return land(flight, &reply),
                Ok(None) => {}
                Err(mishap) => return Err(flight.abort(mishap).await),
            },
            Step::Questions(questions) => return parking::park(flight, questions),
            Step::Mishap(mishap) => return Err(Box::pin(flight.abort(mishap)).await),
        }
    }
}

fn land(flight: Flight, reply: &Message) -> Outcome {
    let outcome = answer(&flight, reply);
    flight.settle(match reply.kind() {
        Kind::Error => ReplyKind::Error(reply.integer(Field::Code).unwrap_or(code::INTERNAL_ERROR)),
        _ if reply.get(Field::IsError) == Some(b"true") => ReplyKind::ToolError,
        _ => ReplyKind::Ok,
    });
    outcome
}

fn answer(flight: &Flight, reply: &Message) -> Outcome {
    let request = &flight.request;
    let mut code = reply.integer(Field::Code).filter(|_| reply.kind() == Kind::Error);
    let mut edit = reply.edit();
    edit.set(Field::Id, request.id());
    match (request.era, flight.link().era(), code) {
        (Era::Legacy, Era::Legacy, Some(code::URL_ELICITATION_REQUIRED)) => questions::note_visits(flight, reply),
        (Era::Legacy, Era::Legacy, _) => tasks::follow(flight, reply, &mut edit),
        (Era::Modern, Era::Modern, _) if ResultType::of(reply) == ResultType::InputRequired => {
            await_retry(flight, reply, &mut edit)?;
        }
        (Era::Modern, Era::Modern, _) => tasks::follow(flight, reply, &mut edit),
        (Era::Modern, Era::Legacy, Some(code::URL_ELICITATION_REQUIRED)) if request.method.may_ask() => {
            return bridge::visits_required(flight, reply);
        }
        (Era::Modern, Era::Legacy, _) => code = translate::reply_to_modern(&mut edit, reply, request.method),
        (Era::Legacy, Era::Modern, _) => translate::reply_to_legacy(&mut edit, reply, request.method),
    }
    if code == Some(code::HEADER_MISMATCH) {
        // The tool's schema may have changed under us.
        upkeep::outdate(request.hub(), flight.instance(), ListKind::Tools, false);
    }
    Ok(Answer::Reply(edit.finish(), code.map_or(StatusCode::OK, |code| era::status_of(code, request.era))))
}

/// The server's own state goes to the agent and back untouched. We only keep its instance from being evicted meanwhile.
fn await_retry(flight: &Flight, reply: &Message, edit: &mut Edit) -> Result<(), Failure> {
    let (request, limit) = (&flight.request, flight.max_call_time());
    if let Some(asked) = reply.get(Field::InputRequests) {
        edit.set(Field::InputRequests, questions::vetted(flight, asked)?);
    }
    flight.instance().await_retry(retry_of(request, reply), flight.lease(limit), limit);
    Ok(())
}

fn is_retry(request: &Request) -> bool {
    [Field::RequestState, Field::InputResponses].iter().any(|&field| request.message.get(field).is_some())
}

/// Pairs an `input_required` with its retry, from the state that both carry.
fn retry_of(request: &Request, carrier: &Message) -> u64 {
    let subject = request.method.subject().and_then(|field| request.message.text(field));
    let state = carrier.text(Field::RequestState);
    fingerprint(&[subject.unwrap_or_default().as_bytes(), state.unwrap_or_default().as_bytes()])
}
