//! Judges the symptoms `queueing` and `refusing`, which are about calls that do not reach the server.

use std::time::Duration;

use super::Observation;
use super::instance::Instance;
use super::symptoms::{Evidence, Finding, Subject};
use crate::model::{Moment, Reason, units};
use crate::policy::Awaited;
use crate::snapshot::SymptomKind::{Queueing, Refusing};
use crate::snapshot::{Row, State, elapsed};

/// The refusals since the symptom `refusing` last ended.
#[derive(Clone, Copy, Debug)]
pub struct Refusals {
    pub calls: u64,
    pub last_at: Moment,
    pub last_reason: Reason,
    /// The last of them has been judged.
    pub is_judged: bool,
}

impl Instance {
    pub fn count_refusal(&mut self, now: Moment, reason: Reason) {
        let calls = self.refusals.map_or(0, |refusals| refusals.calls) + 1;
        self.refusals = Some(Refusals { calls, last_at: now, last_reason: reason, is_judged: false });
    }

    pub fn judge_queueing(&mut self, now: Moment, observation: &Observation) {
        let rules = &self.settings.health;
        let finding = match observation.wait {
            Some(wait) if now - wait.since >= rules.max_wait => {
                let awaited = match wait.awaited {
                    Awaited::Place => format!("a place under max_in_flight = {}", self.settings.max_in_flight),
                    Awaited::Room => "room in the fleet".into(),
                };
                let waited = match now - wait.since {
                    waited if waited < Duration::from_secs(1) => units::duration(waited),
                    waited => elapsed(waited),
                };
                let message =
                    format!("a call has waited {waited} for {awaited}, in a queue of {}", observation.row.waiting);
                Finding::Present(Evidence { seen_at: now, message, error: None })
            }
            _ => Finding::Absent("no call waits that long any more"),
        };
        self.symptoms.update(now, Subject::server(Queueing), finding, rules.window);
    }

    pub fn judge_refusing(&mut self, now: Moment, row: &Row) {
        let finding = match &mut self.refusals {
            // A drain goes on refusing whoever calls, however seldom that is.
            Some(refusals)
                if !refusals.is_judged || refusals.last_reason == Reason::Unavailable && is_draining(row) =>
            {
                refusals.is_judged = true;
                Finding::Present(refusal_evidence(refusals, row))
            }
            _ => Finding::Absent("no further call was refused"),
        };
        if self.symptoms.update(now, Subject::server(Refusing), finding, self.settings.health.window) {
            self.refusals = None;
        }
    }
}

fn is_draining(row: &Row) -> bool {
    matches!(row.state, State::Ready | State::Unresponsive) && row.cause.is_some()
}

fn refusal_evidence(refusals: &Refusals, row: &Row) -> Evidence {
    let why = match (refusals.last_reason, &row.cause) {
        (Reason::Busy, _) => "because it had no free place under max_in_flight".into(),
        (Reason::FleetFull, _) => "because the fleet had no room for it".into(),
        (_, Some(cause)) if is_draining(row) => format!("while it finishes its calls and stops ({cause})"),
        _ => "while it finished its calls before a stop".into(),
    };
    let message = match refusals.calls {
        1 => format!("a call was refused {why}"),
        calls => format!("{calls} calls were refused, the last {why}"),
    };
    Evidence { seen_at: refusals.last_at, message, error: None }
}
