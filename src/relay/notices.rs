//! Takes what a server says of its own accord to the agent that it belongs to, and to no other.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::agent::Agent;
use super::instance::{Instance, LIST_CHANGE_WEIGHT, Users};
use super::intake::Caller;
use super::seat::Seat;
use super::{Hub, questions, tasks, upkeep};
use crate::upstream::Link;
use crate::wire::era::{Level, ListKind};
use crate::wire::object::text_at;
use crate::wire::{Era, Field, Kind, Message, Payload};

const LOG: &str = "notifications/message";

/// Whose work led a server to speak.
pub enum Origin {
    /// One of these, which are all one agent's. The likeliest is last.
    Calls(Vec<Arc<Seat>>),
    /// A task of this agent's.
    Agent(Arc<Agent>),
    /// No call is in flight.
    Idle,
    Unclear,
}

/// `carrier` is the call on whose own stream it came, where the transport has those.
pub fn hear(hub: &Arc<Hub>, instance: &Arc<Instance>, link: &Link, message: Message, carrier: Option<&Arc<Seat>>) {
    let key = &instance.key;
    if message.kind() == Kind::Request {
        let origin = origin(hub, instance, link, &message, carrier);
        return questions::ask(hub, instance, link, message, origin);
    }
    let (method, params) = (message.method(), message.get(Field::Params).unwrap_or_default());
    let is_list_change = ListKind::ALL.iter().any(|kind| kind.notification() == method);
    instance.count_notifications(&hub.supervisor, if is_list_change { LIST_CHANGE_WEIGHT } else { 1 });
    match method {
        "notifications/resources/updated" => hub.watchers.resource_updated(key, &message),
        "notifications/progress" => late_progress(hub, instance, &message),
        "notifications/tasks/status" => hub.tasks.status(hub, key, &message),
        "notifications/cancelled" if link.era() == Era::Modern => upkeep::cancelled(instance, &message),
        "notifications/cancelled" => {
            hub.questions.cancelled_by_server(link, message.get(Field::RequestId).unwrap_or_default());
        }
        "notifications/elicitation/complete" => {
            if let Some(agent) = hub.questions.visitor(key, params) {
                agent.notifications().put(message.clone().into());
            }
        }
        _ if is_list_change => {
            let kinds = ListKind::ALL.into_iter().filter(|kind| kind.notification() == method);
            kinds.for_each(|kind| upkeep::outdate(hub, instance, kind, ListKind::ANNOUNCED.contains(&kind)));
        }
        _ if message.get(Field::SubscriptionId).is_some() => {}
        _ => deliver(hub, instance, &message, origin(hub, instance, link, &message, carrier)),
    }
}

/// A legacy task's progress token outlives the reply that made the task.
fn late_progress(hub: &Hub, instance: &Instance, progress: &Message) {
    let token = progress.integer(Field::ProgressToken);
    let is_its = |seat: &&Arc<Seat>| seat.makes_task && Some(seat.token.load(Ordering::Relaxed)) == token;
    let seat = instance.state.lock().seats.iter().find(is_its).cloned();
    match seat {
        Some(seat) => seat.report_progress(progress),
        None => hub.tasks.progress(hub, &instance.key, progress),
    }
}

fn origin(hub: &Hub, instance: &Instance, link: &Link, message: &Message, carrier: Option<&Arc<Seat>>) -> Origin {
    let mut seats = carrier.map_or_else(|| instance.state.lock().seats.clone(), |seat| vec![seat.clone()]);
    if let Some(task) = message.get(Field::RelatedTask).and_then(|task| text_at(task, &[Field::TaskId.key()])) {
        let owner = hub.tasks.owner(hub, &instance.key, &task);
        seats.retain(|seat| match &owner {
            Some(owner) => seat.request().agent.number == owner.number && seat.request().method.follows_task(),
            None => seat.makes_task,
        });
        if seats.is_empty() {
            return owner.map_or(Origin::Unclear, Origin::Agent);
        }
    }
    // A modern server logs only for the requests that asked it to.
    if link.era() == Era::Modern && message.method() == LOG && seats.iter().any(|seat| asked_for_logs(seat)) {
        seats.retain(|seat| asked_for_logs(seat));
    }
    let Some(first) = seats.first().map(|seat| seat.request()) else { return Origin::Idle };
    let is_named = carrier.is_some() || message.get(Field::RelatedTask).is_some();
    let is_alone = seats.iter().all(|seat| seat.request().caller == first.caller);
    if is_alone && (is_named || !instance.is_haunted(link, &first.caller)) {
        Origin::Calls(seats)
    } else {
        Origin::Unclear
    }
}

fn asked_for_logs(seat: &Seat) -> bool {
    seat.request().client().level.is_some()
}

/// A log, or a notification that we do not know.
fn deliver(hub: &Hub, instance: &Instance, message: &Message, origin: Origin) {
    let (is_log, level) = (message.method() == LOG, Level::of(message));
    let payload = |agent: &Agent| -> Payload {
        let mut edit = message.edit();
        if agent.sees_fleet() {
            tasks::qualify_related(message, &mut edit, instance.key.server.as_str());
        }
        edit.finish()
    };
    let tell = |agent: &Arc<Agent>| {
        let least = agent.state.lock().facts.level.filter(|_| is_log);
        if least.zip(level).is_none_or(|(least, level)| level >= least) {
            agent.notifications().offer(payload(agent));
        }
    };
    let users = instance.state.lock().users.clone();
    match (origin, users) {
        (Origin::Calls(seats), _) => {
            let mut requests = seats.iter().rev().map(|seat| seat.request());
            let taker = requests.find(|request| !request.mailbox.is_closed() && (!is_log || request.takes_log(level)));
            if let Some(request) = taker {
                request.mailbox.offer(payload(&request.agent));
            }
        }
        (Origin::Agent(agent), _) => tell(&agent),
        // A log that comes between calls may still tell of one, so it goes out only if there is no doubt whose.
        (Origin::Idle, Users::One(Caller::Connected(number))) if is_log => {
            hub.watchers.session(number).iter().for_each(tell)
        }
        (Origin::Idle, users) if !is_log || users == Users::Nobody || hub.is_private(&instance.key) => {
            hub.watchers.sessions_of(&instance.key).iter().for_each(tell);
        }
        (Origin::Idle | Origin::Unclear, _) => {}
    }
}
