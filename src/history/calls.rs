//! Decides which calls are kept whole, and which are only counted. This is on the path of every call.

use foldhash::HashMap;

use super::{Call, CallDetail, CallKey, Kept, Millis, Records};
use crate::model::{AgentName, CallRecord, ErrorText, Outcome};

pub const SUCCESSES_A_SECOND: u32 = 500;
/// Each agent has this allowance to itself, so that one agent's flood hides no failure of another.
pub const FAILURES_A_SECOND: u32 = 2000;

#[derive(Debug, Default)]
pub struct Allowance {
    second: i64,
    successes: u32,
    failures: HashMap<AgentName, u32>,
}

impl Allowance {
    /// Adds a call to the records, and says whether it was kept whole.
    pub fn add(&mut self, at: Millis, call: &CallRecord, records: &mut Records) -> bool {
        let key = CallKey {
            instance: call.instance.clone(),
            agent: call.agent.clone(),
            method: call.method.clone(),
            tool: call.tool.clone(),
            outcome: call.end.outcome,
        };
        let is_whole = self.take(at, call);
        if is_whole {
            records.calls.push(Call { at, key, kept: Kept::Whole(detail(call)) });
        } else {
            records.count(1000, at, key, 1);
        }
        is_whole
    }

    fn take(&mut self, at: Millis, call: &CallRecord) -> bool {
        if self.second != at / 1000 {
            *self = Self { second: at / 1000, ..Self::default() };
        }
        let (used, allowed) = match call.end.outcome {
            Outcome::Ok => (&mut self.successes, SUCCESSES_A_SECOND),
            _ => (self.failures.entry(call.agent.clone()).or_default(), FAILURES_A_SECOND),
        };
        *used = used.saturating_add(1);
        *used <= allowed
    }
}

fn detail(call: &CallRecord) -> CallDetail {
    CallDetail {
        id: call.id,
        reason: call.end.reason,
        delivered: call.end.delivered,
        code: call.end.code,
        waited: call.waited,
        took: call.took,
        sentence: call.end.sentence.clone(),
        error: call.end.error.as_ref().and_then(ErrorText::kept),
        trace_id: call.traceparent.map(|parent| parent.trace_id),
    }
}
