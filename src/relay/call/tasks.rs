//! Tracks the tasks that calls make when agent and server are of one era, and serves `tasks/list`.

use std::sync::Arc;
use std::time::Duration;

use super::admission;
use super::admitted::Call;
use crate::model::{CallEnd, InstanceKey};
use crate::relay::features::{questions, tasks};
use crate::relay::state::{Answer, Hub, RelayError, Request, Result, Route, Task};
use crate::wire::era::{Method, ResultType, capabilities, code};
use crate::wire::object::{Object, array, at, text_at};
use crate::wire::{Edit, Era, Field, Kind, Message, json};

const TASKS_PER_PAGE: usize = 50;

/// Notes what a reply says of a task, and gives the task the id that its agent knows.
pub fn track(call: &Call, reply: &Message, edit: &mut Edit) {
    let request = &call.request;
    let created = match request.era {
        Era::Legacy if request.message.get(Field::Task).is_some() => reply.get(Field::Task),
        Era::Modern if ResultType::of(reply) == ResultType::Task => reply.get(Field::Result),
        _ => None,
    };
    match created {
        Some(task) => remember(call, task),
        None if !request.method.follows_task() => return,
        None if has_ended(request.method, reply) => {
            let id = call.route.subject.as_deref().map(Into::into).or_else(|| request.message.text(Field::TaskId));
            call.hub().tasks.end(&call.instance().key, &id.unwrap_or_default());
        }
        None => {}
    }
    if request.agent.sees_fleet() {
        tasks::qualify(reply, edit, call.server());
        if request.era == Era::Legacy
            && let Some(task) = created
        {
            edit.set(Field::Task, tasks::qualified(task, call.server()));
        }
        if let Some(inputs) = reply.get(Field::InputRequests) {
            edit.set(Field::InputRequests, questions::labelled_inputs(inputs, call.server()));
        }
    }
}

fn remember(call: &Call, task: &[u8]) {
    let Some(id) = text_at(task, &[Field::TaskId.key()]) else { return };
    let hub = call.hub();
    let is_legacy = call.request.era == Era::Legacy;
    let ttl = at(task, &[if is_legacy { "ttl" } else { "ttlMs" }]).and_then(json::integer);
    let limit = ttl.map_or(Duration::MAX, Duration::from_millis).min(call.max_call_time());
    let token = if is_legacy { call.request.message.get(Field::MetaProgressToken) } else { None };
    log::debug!("a task of {} keeps {} busy for up to {limit:?}", call.request.agent, call.instance().key);
    let task = Task {
        number: hub.next_number(),
        owner: is_legacy.then_some(call.request.agent.number),
        progress: token.map(|token| (call.in_flight().progress_token(), String::from_utf8_lossy(token).into())),
        lease: Some(call.lease(limit)),
        leased_until: hub.now() + limit,
    };
    hub.tasks.insert(&call.instance().key, &id, task);
}

fn has_ended(method: Method, reply: &Message) -> bool {
    match (method, reply.kind()) {
        (Method::TaskResult, _) | (Method::CancelTask, Kind::Result) => true,
        (Method::GetTask, Kind::Error) => reply.integer(Field::Code) == Some(code::INVALID_PARAMS),
        _ => tasks::is_final(reply),
    }
}

/// A shared server's own list would show every agent's tasks, so this asks about the session's tasks one by one.
pub async fn list_tasks(hub: &Arc<Hub>, request: &Arc<Request>) -> Result<Answer> {
    if let Some(target) = hub.targets.sole(&request.agent)? {
        let has_tasks = hub.catalogs().handshake(&target.key).is_some_and(|handshake| {
            handshake.era == Era::Legacy && capabilities::declared(&handshake, &["tasks"]).is_some()
        });
        if !has_tasks {
            return Err(request.method_not_found());
        }
    }
    let after = request.message.text(Field::Cursor).map(|cursor| cursor.parse::<u64>()).transpose();
    let own = hub.tasks.owned_by(&request.agent, after.map_err(|_| RelayError::invalid("Unknown cursor."))?);
    let mut page = Vec::new();
    for (_, (key, id)) in own.iter().take(TASKS_PER_PAGE) {
        // A server that fails hides only its own tasks from the fleet's list.
        match look_up(hub, request, key, id).await {
            Err(error) if !request.agent.sees_fleet() => return Err(error),
            task => page.extend(task.ok().flatten()),
        }
    }
    let cursor = (own.len() > TASKS_PER_PAGE).then(|| json::quote(&own[TASKS_PER_PAGE - 1].0.to_string()));
    Ok(request.answer(Object::new().with("tasks", array(page)).with_some("nextCursor", cursor)))
}

async fn look_up(hub: &Arc<Hub>, request: &Arc<Request>, key: &InstanceKey, id: &str) -> Result<Option<Vec<u8>>> {
    let mut route = Route::to(hub.targets.named(&request.agent, key.server.as_str())?);
    let (instance, permit) = admission::admit(hub, request, &mut route, hub.now()).await?;
    let mut call = Call::new(hub.clone(), request.clone(), route, instance, permit);
    call.send_about_task(Method::GetTask, id, Object::new(), request.client());
    let reply = match call.reply().await {
        Ok(reply) => reply,
        Err(error) => return Err(call.fail(error).await),
    };
    call.settle(CallEnd::OK);
    if has_ended(Method::GetTask, &reply) {
        hub.tasks.end(key, id);
    }
    let for_agent = |task| if request.agent.sees_fleet() { tasks::qualified(task, &key.server) } else { task.to_vec() };
    Ok(reply.get(Field::Result).map(for_agent))
}
