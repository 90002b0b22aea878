//! Tasks between an agent and a server of one era: who may reach each, and the hold that it has on its instance.
//!
//! On the fleet's endpoint a task's id is `SERVER:id`, since two servers may use the same one.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::agent::Agent;
use super::flight::Flight;
use super::intake::Request;
use super::outcome::{Answer, Failure, Outcome};
use super::route::Route;
use super::{Hub, questions};
use crate::model::{InstanceKey, Moment};
use crate::supervisor::{CallKind, Handle, Lease, ReplyKind};
use crate::sys::clock;
use crate::wire::era::{Method, ResultType, capabilities, code};
use crate::wire::object::{Object, array, at, text_at};
use crate::wire::{Edit, Era, Field, Kind, Message, json};

/// Past this the oldest is forgotten, an ended one if there is any.
const MAX_TASKS: usize = 4096;
const TASKS_PER_PAGE: usize = 50;

type TaskKey = (InstanceKey, String);

#[derive(Default)]
pub struct Tasks(Mutex<HashMap<TaskKey, Task>>);

struct Task {
    facts: Facts,
    /// Until it ends.
    lease: Option<Lease>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Facts {
    /// Orders tasks by age.
    number: u64,
    /// The legacy session that made it. A modern task is for whoever has its id.
    owner: Option<u64>,
    held_until: Moment,
    /// The progress token that the server knows, and the agent's raw one.
    progress: Option<(u64, String)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedTask {
    key: TaskKey,
    facts: Facts,
    has_ended: bool,
}

pub fn route(request: &Request) -> Result<Route, Failure> {
    let (agent, given) = (&request.agent, request.text(Field::TaskId)?);
    let unknown = || Failure::invalid("No such task: it may have expired, or be another session's.");
    let (target, id) = match agent.sole_target() {
        Some(target) => (target?, given.as_ref()),
        None => {
            given.split_once(':').and_then(|(server, id)| Some((agent.target(server).ok()?, id))).ok_or_else(unknown)?
        }
    };
    let owner = agent.hub.tasks.0.lock().get(&(target.key.clone(), id.into())).and_then(|task| task.facts.owner);
    if owner != (request.era == Era::Legacy).then_some(agent.number) {
        return Err(unknown());
    }
    Ok(Route { subject: agent.sees_fleet().then(|| id.into()), ..Route::to(target) })
}

/// Notes what a reply says of a task, and gives the task the id that its agent knows.
pub fn follow(flight: &Flight, reply: &Message, edit: &mut Edit) {
    let (request, server) = (&flight.request, flight.server());
    let created = match request.era {
        Era::Legacy => reply.get(Field::Task).filter(|_| request.message.get(Field::Task).is_some()),
        Era::Modern => reply.get(Field::Result).filter(|_| ResultType::of(reply) == ResultType::Task),
    };
    match created {
        Some(task) => request.hub().tasks.insert(flight, task),
        None if !request.method.follows_task() => return,
        None if has_ended(request.method, reply) => {
            let id = flight.route.subject.as_deref().map(Into::into).or_else(|| request.message.text(Field::TaskId));
            request.hub().tasks.end(&flight.instance().key, &id.unwrap_or_default());
        }
        None => {}
    }
    if request.agent.sees_fleet() {
        qualify(reply, edit, server.as_str());
        if let Some(task) = created.filter(|_| request.era == Era::Legacy) {
            edit.set(Field::Task, qualified(task, server.as_str()));
        }
        if let Some(asked) = reply.get(Field::InputRequests) {
            edit.set(Field::InputRequests, questions::all_signed(asked, server.as_str()));
        }
    }
}

fn has_ended(method: Method, reply: &Message) -> bool {
    match (method, reply.kind()) {
        (Method::TaskResult, _) | (Method::CancelTask, Kind::Result) => true,
        (Method::GetTask, Kind::Error) => reply.integer(Field::Code) == Some(code::INVALID_PARAMS),
        _ => is_final(reply),
    }
}

pub fn is_final(task: &Message) -> bool {
    matches!(task.text(Field::Status).as_deref(), Some("completed" | "failed" | "cancelled"))
}

pub fn qualified_id(server: &str, id: &str) -> String {
    json::quote(&format!("{server}:{id}"))
}

/// An object that has a `taskId`.
fn qualified(task: &[u8], server: &str) -> Vec<u8> {
    let id = text_at(task, &[Field::TaskId.key()]).map(|id| qualified_id(server, &id));
    Object::of(task).with_some(Field::TaskId.key(), id).finish()
}

pub fn qualify(message: &Message, edit: &mut Edit, server: &str) {
    if let Some(id) = message.text(Field::TaskId) {
        edit.set(Field::TaskId, qualified_id(server, &id));
    }
    qualify_related(message, edit, server);
}

pub fn qualify_related(message: &Message, edit: &mut Edit, server: &str) {
    if let Some(task) = message.get(Field::RelatedTask) {
        edit.set(Field::RelatedTask, qualified(task, server));
    }
}

/// A shared server's own list would show every agent's tasks, so this asks after the session's one by one.
pub async fn list(request: Arc<Request>) -> Outcome {
    let (agent, hub) = (&request.agent, request.hub());
    if let Some(target) = agent.sole_target().transpose()? {
        let handshake =
            hub.supervisor.catalogs().handshake(&target.key).filter(|handshake| handshake.era == Era::Legacy);
        if handshake.is_none_or(|handshake| capabilities::declared(&handshake, &["tasks"]).is_none()) {
            return Err(Failure::no_method(&request));
        }
    }
    let after = request.message.text(Field::Cursor).map(|cursor| cursor.parse::<u64>()).transpose();
    let own = hub.tasks.owned_by(agent, after.map_err(|_| Failure::invalid("Unknown cursor."))?);
    let mut tasks = Vec::new();
    for (_, (key, id)) in own.iter().take(TASKS_PER_PAGE) {
        // One server that fails hides only its own tasks from the fleet's list.
        match look_up(&request, key, id).await {
            Err(failure) if !agent.sees_fleet() => return Err(failure),
            task => tasks.extend(task.ok().flatten()),
        }
    }
    let last = own.get(TASKS_PER_PAGE - 1).filter(|_| own.len() > TASKS_PER_PAGE);
    let cursor = last.map(|(number, _)| json::quote(&number.to_string()));
    Ok(Answer::of(&request, Object::new().with("tasks", array(tasks)).with_some("nextCursor", cursor)))
}

async fn look_up(request: &Arc<Request>, key: &InstanceKey, id: &str) -> Result<Option<Vec<u8>>, Failure> {
    let (route, instance) = (Route::to(request.agent.target(key.server.as_str())?), request.hub().instances.get(key));
    let mut flight = Flight::admit(request.clone(), route, instance, CallKind::FollowUp).await?;
    flight.send_about_task(Method::GetTask, id, Object::new(), request.client());
    let reply = match flight.reply().await {
        Ok(reply) => reply,
        Err(mishap) => return Err(flight.abort(mishap).await),
    };
    flight.settle(ReplyKind::Ok);
    if has_ended(Method::GetTask, &reply) {
        request.hub().tasks.end(key, id);
    }
    let shown =
        |task: &[u8]| if request.agent.sees_fleet() { qualified(task, key.server.as_str()) } else { task.to_vec() };
    Ok(reply.get(Field::Result).map(shown))
}

impl Tasks {
    fn insert(&self, flight: &Flight, task: &[u8]) {
        let (request, Some(id)) = (&flight.request, text_at(task, &[Field::TaskId.key()])) else { return };
        let is_legacy = request.era == Era::Legacy;
        let ttl = at(task, &[if is_legacy { "ttl" } else { "ttlMs" }]).and_then(json::integer);
        let limit = ttl.map_or(Duration::MAX, Duration::from_millis).min(flight.max_call_time());
        let token = request.message.get(Field::MetaProgressToken).filter(|_| is_legacy);
        let facts = Facts {
            number: request.hub().number(),
            owner: is_legacy.then_some(request.agent.number),
            held_until: clock::now() + limit,
            progress: token.map(|token| (flight.token(), String::from_utf8_lossy(token).into())),
        };
        let task = Task { facts, lease: Some(flight.lease(limit)) };
        let _replaced = self.0.lock().insert((flight.instance().key.clone(), id.into()), task);
        let _forgotten = self.take_excess();
    }

    fn take_excess(&self) -> Option<Task> {
        let mut all = self.0.lock();
        let candidates = (all.len() > MAX_TASKS).then(|| all.iter())?;
        let oldest = candidates.min_by_key(|(_, task)| (task.lease.is_some(), task.facts.number))?.0.clone();
        all.remove(&oldest)
    }

    pub fn end(&self, key: &InstanceKey, id: &str) {
        let _released = self.0.lock().get_mut(&(key.clone(), id.into())).and_then(|task| task.lease.take());
    }

    fn owned_by(&self, agent: &Agent, after: Option<u64>) -> Vec<(u64, TaskKey)> {
        let all = self.0.lock();
        let own =
            all.iter().filter(|(_, task)| task.facts.owner == Some(agent.number) && Some(task.facts.number) > after);
        let mut own: Vec<_> = own.map(|(key, task)| (task.facts.number, key.clone())).collect();
        own.sort();
        own
    }

    pub fn owner(&self, hub: &Hub, key: &InstanceKey, id: &str) -> Option<Arc<Agent>> {
        let number = self.0.lock().get(&(key.clone(), id.into()))?.facts.owner?;
        hub.watchers.session(number)
    }

    pub fn status(&self, hub: &Hub, key: &InstanceKey, notice: &Message) {
        let id = notice.text(Field::TaskId).unwrap_or_default();
        if is_final(notice) {
            self.end(key, &id);
        }
        if let Some(owner) = self.owner(hub, key, &id) {
            tell(&owner, key, notice, notice.edit());
        }
    }

    pub fn progress(&self, hub: &Hub, key: &InstanceKey, notice: &Message) {
        let theirs = notice.integer::<u64>(Field::ProgressToken);
        let is_its = |(own, task): &(&TaskKey, &Task)| {
            task.lease.is_some() && own.0 == *key && task.facts.progress.as_ref().map(|(token, _)| *token) == theirs
        };
        let facts = self.0.lock().iter().find(is_its).map(|(_, task)| task.facts.clone());
        if let Some(Facts { owner: Some(owner), progress: Some((_, token)), .. }) = facts
            && let Some(owner) = hub.watchers.session(owner)
        {
            let mut edit = notice.edit();
            edit.set(Field::ProgressToken, token);
            tell(&owner, key, notice, edit);
        }
    }

    pub fn agent_left(&self, agent: &Agent) {
        let _released: Vec<_> = self.0.lock().extract_if(|_, task| task.facts.owner == Some(agent.number)).collect();
    }

    pub fn save(&self) -> Vec<SavedTask> {
        let save = |(key, task): (&TaskKey, &Task)| SavedTask {
            key: key.clone(),
            facts: task.facts.clone(),
            has_ended: task.lease.is_none(),
        };
        self.0.lock().iter().map(save).collect()
    }

    pub fn restore(saved: Vec<SavedTask>, supervisor: &Handle) -> Self {
        let restore = |SavedTask { key, facts, has_ended }| {
            let lease = (!has_ended).then(|| supervisor.lease(&key.0, facts.held_until - clock::now()));
            (key, Task { facts, lease })
        };
        Self(Mutex::new(saved.into_iter().map(restore).collect()))
    }
}

/// On the stream of a request about tasks if one is open, since a session need have no other.
fn tell(owner: &Agent, key: &InstanceKey, notice: &Message, mut edit: Edit) {
    if owner.sees_fleet() {
        qualify(notice, &mut edit, key.server.as_str());
    }
    let waiting = owner.state.lock().requests.iter().find(|request| request.method == Method::TaskResult).cloned();
    match waiting {
        Some(request) => request.mailbox.offer(edit.finish()),
        None => owner.notifications().offer(edit.finish()),
    }
}
