//! Keeps each task with the agent that made it, and takes a legacy task's news to that agent.
//!
//! On the fleet's endpoint a task's id is qualified as `SERVER:id`, since two servers may use the same one.

use std::sync::Arc;

use crate::model::{InstanceKey, ServerName};
use crate::relay::state::{Agent, Hub, Instance, RelayError, Request, Result, Target};
use crate::wire::object::{Object, text_at};
use crate::wire::{Edit, Era, Field, Message, json};

/// Finds the instance of the task that a request names, and the id that the task has there.
/// Another session's task is reported as unknown.
pub(super) fn locate(hub: &Hub, request: &Request) -> Result<(Target, Arc<str>)> {
    let agent = &request.agent;
    let given = request.required_text(Field::TaskId)?;
    let unknown = || RelayError::invalid("No such task: it may have expired, or be another session's.");
    let (target, id) = match hub.targets.sole(agent)? {
        Some(target) => (target, given.as_ref()),
        None => {
            let (server, id) = given.split_once(':').ok_or_else(unknown)?;
            (hub.targets.named(agent, server).map_err(|_| unknown())?, id)
        }
    };
    let expected_owner = (request.era == Era::Legacy).then_some(agent.number);
    if hub.tasks.owner(&target.key, id) != expected_owner {
        log::debug!("{agent} asks about a task of {} that is not its own", target.key);
        return Err(unknown());
    }
    Ok((target, id.into()))
}

/// Gives the legacy agent that made a task, if it is still here.
pub fn owner(hub: &Hub, key: &InstanceKey, id: &str) -> Option<Arc<Agent>> {
    hub.watchers.session(hub.tasks.owner(key, id)?)
}

pub fn is_final(task: &Message) -> bool {
    matches!(task.text(Field::Status).as_deref(), Some("completed" | "failed" | "cancelled"))
}

pub fn status(hub: &Hub, key: &InstanceKey, notice: &Message) {
    let id = notice.text(Field::TaskId).unwrap_or_default();
    if is_final(notice) {
        hub.tasks.end(key, &id);
    }
    if let Some(owner) = owner(hub, key, &id) {
        tell(&owner, key, notice, notice.edit());
    }
}

/// Takes progress that came after its call's reply. A legacy task's token outlives the reply that made the task.
pub fn progress(hub: &Hub, instance: &Instance, notice: &Message) {
    let Some(token) = notice.integer::<u64>(Field::ProgressToken) else { return };
    if let Some(call) = instance.calls().iter().find(|call| call.makes_task && call.progress_token() == token) {
        call.report_progress(notice);
    } else if let Some((owner, agents_token)) = hub.tasks.with_progress_token(&instance.key, token)
        && let Some(owner) = hub.watchers.session(owner)
    {
        let mut edit = notice.edit();
        edit.set(Field::ProgressToken, agents_token);
        tell(&owner, &instance.key, notice, edit);
    }
}

fn tell(owner: &Agent, key: &InstanceKey, notice: &Message, mut edit: Edit) {
    if owner.sees_fleet() {
        qualify(notice, &mut edit, &key.server);
    }
    owner.send_task_news(edit.finish());
}

/// Gives the qualified id as a JSON string.
pub fn qualified_id(server: &ServerName, id: &str) -> String {
    json::quote(&format!("{}:{id}", server.as_str()))
}

/// Qualifies the `taskId` of a JSON object.
pub fn qualified(task: &[u8], server: &ServerName) -> Vec<u8> {
    let id = text_at(task, &[Field::TaskId.key()]).map(|id| qualified_id(server, &id));
    Object::of(task).with_some(Field::TaskId.key(), id).finish()
}

/// Qualifies both the task that a message is about and the one that it is related to.
pub fn qualify(message: &Message, edit: &mut Edit, server: &ServerName) {
    if let Some(id) = message.text(Field::TaskId) {
        edit.set(Field::TaskId, qualified_id(server, &id));
    }
    qualify_related(message, edit, server);
}

pub fn qualify_related(message: &Message, edit: &mut Edit, server: &ServerName) {
    if let Some(task) = message.get(Field::RelatedTask) {
        edit.set(Field::RelatedTask, qualified(task, server));
    }
}
