//! Takes what a server says of its own accord to the agent that it belongs to, and to no other.

use std::sync::Arc;

use super::origin::{self, LOG, Origin};
use super::{announcements, questions, tasks};
use crate::relay::state::{Agent, Caller, Callers, Hub, InFlight, Instance, LIST_CHANGE_WEIGHT};
use crate::upstream::Link;
use crate::wire::era::{Level, ListKind};
use crate::wire::{Era, Field, Kind, Message, Payload};

/// Takes a server's notification or request. `carrier` is the call on whose stream it came, if there is one.
pub fn from_server(hub: &Hub, instance: &Instance, link: &Link, message: Message, carrier: Option<&Arc<InFlight>>) {
    if message.kind() == Kind::Request {
        let origin = origin::of(hub, instance, link, &message, carrier);
        return questions::from_server(hub, instance, link, message, origin);
    }
    let key = &instance.key;
    let method = message.method();
    let is_list_change = ListKind::ALL.iter().any(|kind| kind.notification() == method);
    hub.count_notifications(instance, if is_list_change { LIST_CHANGE_WEIGHT } else { 1 });
    match method {
        "notifications/resources/updated" => announcements::resource_updated(hub, key, &message),
        "notifications/progress" => tasks::progress(hub, instance, &message),
        "notifications/tasks/status" => tasks::status(hub, key, &message),
        "notifications/cancelled" if link.era() == Era::Modern => {
            if message.integer(Field::RequestId).is_some_and(|id| instance.is_listen_id(id)) {
                instance.listen_cancelled.notify_waiters();
            }
        }
        "notifications/cancelled" => {
            let id = message.get(Field::RequestId).unwrap_or_default();
            instance.cancel_deferred_question(id);
            hub.questions.cancelled_by_server(link, id);
        }
        "notifications/elicitation/complete" => {
            if let Some(agent) = hub.questions.visitor(key, message.get(Field::Params).unwrap_or_default()) {
                agent.notifications().send(message.clone().into());
            }
        }
        _ if is_list_change => {
            for kind in ListKind::ALL.into_iter().filter(|kind| kind.notification() == method) {
                hub.outdate_list(instance, kind, ListKind::ANNOUNCED.contains(&kind));
            }
        }
        // It belongs to a subscription that has ended.
        _ if message.get(Field::SubscriptionId).is_some() => {}
        _ => deliver(hub, instance, &message, origin::of(hub, instance, link, &message, carrier)),
    }
}

/// Delivers a log, or a notification that we do not know.
fn deliver(hub: &Hub, instance: &Instance, message: &Message, origin: Origin) {
    let is_log = message.method() == LOG;
    let level = Level::of(message);
    let payload = |agent: &Agent| -> Payload {
        let mut edit = message.edit();
        if agent.sees_fleet() {
            tasks::qualify_related(message, &mut edit, &instance.key.server);
        }
        edit.finish()
    };
    let tell = |agent: &Arc<Agent>| {
        let least = agent.profile(|profile| profile.level);
        if !is_log || least.zip(level).is_none_or(|(least, level)| level >= least) {
            agent.notifications().send_if_room(payload(agent));
        }
    };
    match (origin, instance.callers()) {
        (Origin::Calls(calls), _) => {
            let mut requests = calls.iter().rev().map(|call| call.request());
            let taker = requests.find(|request| !request.mailbox.is_closed() && (!is_log || request.takes_log(level)));
            if let Some(request) = taker {
                request.mailbox.send_if_room(payload(&request.agent));
            }
        }
        (Origin::Agent(agent), _) => tell(&agent),
        // A log that comes between calls may still tell of one, so it goes out only if there is no doubt whose it is.
        (Origin::Idle, Callers::One(Caller::Connected(number))) if is_log => {
            hub.watchers.session(number).iter().for_each(tell)
        }
        (Origin::Idle, callers) if !is_log || callers == Callers::Nobody || hub.targets.is_private(&instance.key) => {
            announcements::sessions_of(hub, &instance.key).iter().for_each(tell);
        }
        (Origin::Idle | Origin::Unclear, _) => {
            log::debug!("{} from {} is dropped, since it could be for several agents", message.method(), instance.key);
        }
    }
}
