//! Rewrites an agent's request for its server: the id, the name of its subject, its era and its headers.

use http::HeaderMap;

use crate::relay::state::{RelayError, Request, Result, Route};
use crate::upstream::{self, Link, Replies};
use crate::wire::era::translate::{self, Client};
use crate::wire::era::{Method, headers};
use crate::wire::object::{Object, text_at};
use crate::wire::{Edit, Era, Field, json};

/// Sends the request under `id`, which also becomes its progress token. `amend` has the last word on its fields.
pub fn send(link: &Link, id: u64, request: &Request, route: &Route, amend: impl FnOnce(&mut Edit)) -> Result<Replies> {
    let mut edit = request.message.edit();
    edit.set_number(Field::Id, id);
    if request.message.get(Field::MetaProgressToken).is_some() {
        edit.set_number(Field::MetaProgressToken, id);
    }
    if let Some(subject) = &route.subject {
        match request.method.subject() {
            Some(field) => edit.set(field, json::quote(subject)),
            None => edit.set(Field::Ref, renamed_reference(request, subject)),
        };
    }
    if request.era != link.era() {
        translate_era(request, route, &mut edit)?;
    }
    amend(&mut edit);
    let needs_headers = link.era() == Era::Modern && link.carries_headers();
    let headers = if needs_headers { modern_headers(request, route) } else { HeaderMap::new() };
    Ok(link.call(upstream::Request { id, payload: edit.finish(), method: request.message.method(), headers }))
}

/// Sends a request of our own about a task.
pub fn send_about_task(link: &Link, method: Method, task: &str, params: Object, client: Client) -> Replies {
    let id = link.next_id();
    let method = method.name();
    let payload = translate::request(link.era(), id, method, params.with_text(Field::TaskId.key(), task), client);
    let mut headers = HeaderMap::new();
    if link.era() == Era::Modern {
        headers.extend(headers::encode(task).map(|name| (headers::NAME, name)));
    }
    link.call(upstream::Request { id, payload, method, headers })
}

/// Gives the `ref` of a completion, with the server's own name in it.
fn renamed_reference(request: &Request, subject: &str) -> Vec<u8> {
    let reference = Object::of(request.message.get(Field::Ref).unwrap_or_default());
    let is_prompt = reference.get("type").and_then(json::string).as_deref() == Some("ref/prompt");
    reference.with_text(if is_prompt { "name" } else { "uri" }, subject).finish()
}

fn translate_era(request: &Request, route: &Route, edit: &mut Edit) -> Result<()> {
    // An agent never sees the tasks of a server of the other era.
    if request.method.follows_task() {
        return Err(request.method_not_found());
    }
    if request.era == Era::Legacy {
        translate::request_to_modern(edit, request.client(), request.method);
        return Ok(());
    }
    // A legacy server issues no state, and a retry with one of ours does not come this way.
    if request.method.may_ask() && request.message.get(Field::RequestState).is_some() {
        return Err(RelayError::unknown_request_state());
    }
    let is_declined = |(_, response)| matches!(text_at(response, &["action"]).as_deref(), Some("decline" | "cancel"));
    if request.message.get(Field::InputResponses).is_some_and(|all| json::members(all).any(is_declined)) {
        let server = &route.target.key.server;
        return Err(RelayError::invalid(format!("Server {server} cannot go on without what was declined.")));
    }
    translate::request_to_legacy(edit, request.method);
    if route.item.as_ref().is_some_and(|tool| tool.needs_task) {
        edit.set(Field::Task, "{}");
    }
    Ok(())
}

/// Gives `Mcp-Name` and `Mcp-Param-*`. Those that the agent sent and we do not know pass through.
fn modern_headers(request: &Request, route: &Route) -> HeaderMap {
    let mut all = request.param_headers.clone().unwrap_or_default();
    let written = request.method.subject().and_then(|field| request.message.text(field));
    let subject = written.as_deref().map(|written| route.subject.as_deref().unwrap_or(written));
    all.extend(subject.and_then(headers::encode).map(|name| (headers::NAME, name)));
    let arguments = request.message.get(Field::Arguments).unwrap_or_default();
    for mark in route.item.iter().flat_map(|tool| &tool.marks) {
        if let Some(value) = mark.value(arguments) {
            all.insert(&mark.header, value);
        }
    }
    all
}
