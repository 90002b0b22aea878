//! Works out whose work led a server to send a message that names no call.

use std::sync::Arc;

use super::tasks;
use crate::relay::state::{ABANDONED_CALL_TIME, Agent, Hub, InFlight, Instance};
use crate::upstream::Link;
use crate::wire::object::text_at;
use crate::wire::{Era, Field, Kind, Message};

pub const LOG: &str = "notifications/message";
pub const LIST_ROOTS: &str = "roots/list";

pub enum Origin {
    /// It was one of these calls, which all come from one agent. The likeliest is last.
    Calls(Vec<Arc<InFlight>>),
    /// It was a task of this agent's.
    Agent(Arc<Agent>),
    /// No call is in flight.
    Idle,
    /// It could have been the work of more than one agent, or of a call that no agent made.
    Unclear,
}

/// `carrier` is the call on whose stream the message came, where the transport gives each call a stream.
pub fn of(hub: &Hub, instance: &Instance, link: &Link, message: &Message, carrier: Option<&Arc<InFlight>>) -> Origin {
    let mut calls = carrier.map_or_else(|| instance.calls(), |call| vec![call.clone()]);
    if let Some(task) = message.get(Field::RelatedTask).and_then(|task| text_at(task, &[Field::TaskId.key()])) {
        let owner = tasks::owner(hub, &instance.key, &task);
        calls.retain(|call| match &owner {
            Some(owner) => call.request().agent.number == owner.number && call.request().method.follows_task(),
            None => call.makes_task,
        });
        if calls.is_empty() {
            return owner.map_or(Origin::Unclear, Origin::Agent);
        }
    }
    // A modern server logs only for the requests that asked it to.
    let asked_for_logs = |call: &Arc<InFlight>| call.request().level.is_some();
    if link.era() == Era::Modern && message.method() == LOG && calls.iter().any(asked_for_logs) {
        calls.retain(asked_for_logs);
    }
    let names_its_cause = carrier.is_some() || message.get(Field::RelatedTask).is_some();
    // A canary or an operator's call may have caused it. Roots are their agent's to give, whoever's call needs them.
    let is_for_a_caller = message.method() != LIST_ROOTS && (message.kind() == Kind::Request || !calls.is_empty());
    if is_for_a_caller && !names_its_cause && link.may_work_for_us(ABANDONED_CALL_TIME) {
        return Origin::Unclear;
    }
    let Some(first) = calls.first().map(|call| call.request()) else { return Origin::Idle };
    let has_one_caller = calls.iter().all(|call| call.request().caller == first.caller);
    if has_one_caller && (names_its_cause || !instance.may_work_for_another(link, &first.caller, hub.now())) {
        Origin::Calls(calls)
    } else {
        Origin::Unclear
    }
}
