//! The one place where a call that has ended leaves its record.

use chrono::Utc;

use super::Handle;
use super::state::State;
use crate::model::{
    AgentName, CallEnd, CallRecord, ErrorText, ErrorTextMode, InstanceKey, Moment, Text, ToolName, TraceParent,
};
use crate::wire::era::code::INTERNAL_ERROR;
use crate::wire::{Field, Kind, Message};

/// What is known of a call from the moment of its arrival.
#[derive(Clone, Debug)]
pub struct CallStart {
    pub arrived: Moment,
    pub agent: AgentName,
    pub method: Text,
    pub tool: Option<ToolName>,
    pub traceparent: Option<TraceParent>,
}

/// Numbers the records. It begins at the microseconds since 1970, which no earlier run can have counted up to.
pub struct CallIds {
    next: u64,
}

impl CallIds {
    pub fn new() -> Self {
        Self { next: u64::try_from(Utc::now().timestamp_micros()).unwrap_or_default() }
    }

    pub fn peek(&self) -> u64 {
        self.next
    }

    /// Gives no id below `next`, which an earlier run may have reached if the clock has been set back since.
    pub fn skip_to(&mut self, next: u64) {
        self.next = self.next.max(next);
    }

    pub fn take(&mut self) -> u64 {
        self.next += 1;
        self.next - 1
    }
}

impl CallStart {
    /// Gives the record of a call that has waited until now, and was never admitted.
    pub(super) fn record(&self, id: u64, now: Moment, instance: Option<InstanceKey>, end: CallEnd) -> CallRecord {
        CallRecord {
            id,
            ended: now,
            instance,
            agent: self.agent.clone(),
            method: self.method.clone(),
            tool: self.tool.clone(),
            traceparent: self.traceparent,
            waited: now - self.arrived,
            took: std::time::Duration::ZERO,
            has_paused: false,
            end,
        }
    }
}

/// Gives all that is kept of a server's reply.
pub fn end_of_reply(reply: &Message, mode: ErrorTextMode) -> CallEnd {
    let code = match reply.kind() {
        Kind::Error => Some(reply.integer(Field::Code).unwrap_or(INTERNAL_ERROR)),
        _ if reply.is_tool_error() => None,
        _ => return CallEnd::OK,
    };
    CallEnd::server_error(code, ErrorText::read(mode, || reply.error_words(ErrorText::MAX_RAW_BYTES)))
}

impl Handle {
    pub fn observe_calls(&self, observer: impl Fn(&CallRecord) + Send + 'static) {
        self.with(|state, _| state.call_observer = Box::new(observer));
    }

    /// Records a call that ends without a permit, and gives its id. A call that has one is recorded by its permit.
    pub fn finish_unadmitted(&self, start: &CallStart, instance: Option<InstanceKey>, end: CallEnd) -> u64 {
        self.with(|state, now| {
            let id = state.call_ids.take();
            state.finish_call(start.record(id, now, instance, end));
            id
        })
    }
}

impl State {
    /// Every call of an agent passes here exactly once, under the lock and before the policy settles it.
    pub(super) fn finish_call(&mut self, call: CallRecord) {
        log::debug!("record {}: {} from {} has the outcome {}", call.id, call.method, call.agent, call.end.outcome);
        (self.call_observer)(&call);
        // A server that has left the config must not come back in the statistics.
        let instance = call.instance.as_ref().filter(|key| self.policy.is_configured(&key.server));
        self.stats.record(&call, instance);
        self.recorder.called(&call);
        self.tell_health_of_call(&call);
    }
}
