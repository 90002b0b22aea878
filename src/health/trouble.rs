//! Ends each spell of trouble that is no symptom, such as a crash or a refused credential, with a `recovered` event.

use super::instance::Instance;
use super::symptoms::{Change, Subject};
use crate::model::{Moment, units};
use crate::snapshot::{BreakerState, EventKind, Row, State, Step, SymptomKind};

/// These events begin a spell. The one that comes first here names it, as the `reason` of its end.
const TROUBLES: &[EventKind] = &[
    EventKind::NeedsAuth,
    EventKind::Failed,
    EventKind::BreakerOpened,
    EventKind::RateLimited,
    EventKind::StartFailed,
    EventKind::Exited,
    EventKind::KeepaliveMissed,
    EventKind::LinkLost,
    EventKind::FleetFull,
];

#[derive(Clone, Copy, Debug)]
pub struct TroubleSpell {
    pub since: Moment,
    pub worst: EventKind,
}

pub fn is_trouble(kind: EventKind) -> bool {
    TROUBLES.contains(&kind)
}

/// A spell may have begun under a release that did not keep track of spells.
fn trouble_shown(row: &Row) -> Option<EventKind> {
    match (row.state, row.breaker.state) {
        (State::NeedsAuth, _) => Some(EventKind::NeedsAuth),
        (State::Failed, _) => Some(EventKind::Failed),
        (_, BreakerState::Open) => Some(EventKind::BreakerOpened),
        _ => None,
    }
}

/// Says what has become of an instance whose trouble is over. A hold on the whole server hides its breaker, so
/// nothing is over until the hold is.
fn end_shown(row: &Row) -> Option<&'static str> {
    let are_calls_let_through = row.breaker.state == BreakerState::Closed
        && row.when(Step::EndRateLimit).is_none()
        && row.tool_breakers.iter().all(|(_, breaker)| breaker.state == BreakerState::Held);
    match row.state {
        _ if !are_calls_let_through => None,
        State::Ready if row.failed_starts.0 == 0 && row.cause.is_none() => Some("it is ready, and takes calls"),
        State::Stopped => Some("it is stopped, and its next call starts it"),
        _ => None,
    }
}

impl Instance {
    pub fn note_trouble(&mut self, now: Moment, kind: EventKind) {
        let rank = |kind| TROUBLES.iter().position(|trouble| *trouble == kind);
        let spell = self.trouble.get_or_insert(TroubleSpell { since: now, worst: kind });
        if rank(kind) < rank(spell.worst) {
            spell.worst = kind;
        }
    }

    pub fn judge_trouble(&mut self, now: Moment, row: &Row) {
        if let Some(kind) = trouble_shown(row) {
            self.note_trouble(now, kind);
        }
        let Some(spell) = self.trouble else { return };
        // A server that got no room is merely stopped, so only its refusals show whether that goes on.
        let lacks_room = spell.worst == EventKind::FleetFull
            && row.state == State::Stopped
            && (now - spell.since < self.settings.health.window / 2
                || self.symptoms.has(Subject::server(SymptomKind::Refusing)));
        if !lacks_room && let Some(why) = end_shown(row) {
            self.end_trouble(now, why);
        }
    }

    pub fn end_trouble(&mut self, now: Moment, why: &str) {
        if let Some(TroubleSpell { since, worst }) = self.trouble.take() {
            let message = format!("the trouble ({worst}) ended after {}: {why}", units::duration(now - since));
            self.symptoms.changes.push(Change::Ended { reason: worst.as_str(), tool: None, message, by: None });
        }
    }
}
