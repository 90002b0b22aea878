//! What happens next, read from the supervisor's own deadlines.

use super::{Condition, changes, remaining, symptoms};
use crate::model::Moment;
use crate::model::units::count;
use crate::snapshot::{BreakerState, Row, Snapshot, Step};

const DEADLINES_SHOWN: usize = 2;

pub fn next(row: &Row, snapshot: &Snapshot, now: Moment) -> String {
    let condition = row.condition_without_symptoms();
    let symptom_leads = matches!(row.condition(), Condition::Symptom(_));
    let deadlines = row.next.iter().filter(|(_, step)| is_relevant(*step, row));
    let planned =
        deadlines.take(DEADLINES_SHOWN).map(|(at, step)| timed(due(*at, *step, row), now, action(*step, row)));
    let mut sentences: Vec<_> = planned.collect();
    if !symptom_leads || condition != Condition::Serving {
        sentences.extend(untimed(row, snapshot, now));
    }
    if symptom_leads {
        sentences.extend(symptoms::ending(row));
    }
    sentences.extend(changes::next(row));
    if sentences.is_empty() { "Nothing is planned.".into() } else { sentences.join(" ") }
}

/// Routine probes and timers would bury the step that ends the trouble.
fn is_relevant(step: Step, row: &Row) -> bool {
    match (row.condition(), step) {
        (_, Step::Unknown) => false,
        (Condition::Held, step) => step == Step::EndHold && row.breaker.until.is_some(),
        // These would be about single tools, of which `tools` tells by name.
        (_, Step::EndHold) => false,
        (_, Step::HalfOpen) => row.breaker.state == BreakerState::Open,
        (Condition::Serving, step) => step != Step::Miss,
        (Condition::Recovering, Step::Stable) => true,
        (Condition::Unresponsive, step) => !matches!(step, Step::Stable | Step::EvictIdle),
        (_, Step::Probe | Step::Miss | Step::Stable | Step::EvictIdle) => false,
        _ => true,
    }
}

/// A tool's breaker or hold may end before the server's own, and they share a step.
fn due(at: Moment, step: Step, row: &Row) -> Moment {
    if matches!(step, Step::HalfOpen | Step::EndHold) { row.breaker.until.unwrap_or(at) } else { at }
}

fn timed(at: Moment, now: Moment, action: &str) -> String {
    if at > now { format!("In {} {action}.", remaining(at - now)) } else { format!("Now {action}.") }
}

fn action(step: Step, row: &Row) -> &'static str {
    match step {
        Step::Unknown => "something happens that this release does not know",
        Step::Probe => "it is probed",
        Step::Miss => "the probe under way is a miss, unless it is answered",
        Step::StartTimeout => "this attempt times out",
        Step::Start if row.owned => "it is started again",
        Step::Start | Step::Reconnect => "we try to connect again",
        Step::HalfOpen if row.breaker.trials_passed.1 > 1 => "trial calls are let through",
        Step::HalfOpen => "one trial call is let through",
        Step::EndHold => "the hold expires",
        Step::EndRateLimit => "calls are let through again",
        Step::EvictIdle => "it is evicted, if it stays idle",
        Step::QueueTimeout => "the oldest waiting call is refused",
        Step::Stable if !row.owned => "it counts as stable",
        Step::Stable => "it counts as stable, and its restart budget is refilled",
    }
}

/// What waits on a call, a server or an operator, and so has no deadline.
fn untimed(row: &Row, snapshot: &Snapshot, now: Moment) -> Option<String> {
    let name = &row.key.server;
    Some(match row.condition_without_symptoms() {
        Condition::Disabled => "Enable it and run `mcpwarden reload`.".into(),
        Condition::Held if row.breaker.until.is_none() => "Calls are refused until an operator resets it.".into(),
        Condition::NeedsAuth => format!("Renew its credential, or run `mcpwarden login {name}`, and then probe it."),
        Condition::Failed if row.next.is_empty() && !row.owned => "Its next call, or a probe, connects again.".into(),
        Condition::Failed if row.next.is_empty() => "Its next call, or a probe, starts it again.".into(),
        Condition::Unresponsive => after_misses(row),
        Condition::Queued => match &snapshot.fleet.next_out {
            Some(next_out) => format!("It starts once there is room; {next_out} is next out."),
            None => "It starts once there is room; no server can be evicted at present.".into(),
        },
        Condition::AwaitingTurn => "It starts when its turn comes.".into(),
        Condition::HalfOpen => trials(row),
        Condition::ToolsBlocked => tools(row, now),
        Condition::Erroring => "Calls are still let through. One good answer clears the warning.".into(),
        Condition::Failing => "More failures open its breaker; one answer clears the count.".into(),
        Condition::Stopping if row.owned => "Its slot is free once its last process is gone.".into(),
        Condition::Stopped if !row.owned => "We connect on its next call.".into(),
        Condition::Stopped => "It starts on its next call.".into(),
        Condition::Draining => format!("It stops after {} in flight.", count(row.in_flight, "call")),
        Condition::Serving if snapshot.fleet.next_out.as_ref() == Some(&row.key) => {
            "It is the first to go if the fleet needs room.".into()
        }
        _ => return None,
    })
}

fn after_misses(row: &Row) -> String {
    let remedy = if row.owned { "it is restarted" } else { "we reconnect" };
    match row.keepalive.max_misses.saturating_sub(row.keepalive.misses) {
        0 => format!("Once its calls in flight have ended, {remedy}."),
        1 => format!("After one more miss {remedy}."),
        left => format!("After {left} more misses {remedy}."),
    }
}

fn trials(row: &Row) -> String {
    let (passed, needed) = row.breaker.trials_passed;
    let lead = if row.breaker.trials_running > 0 { "A trial call is running" } else { "Its next call is a trial" };
    match needed.saturating_sub(passed) {
        0 | 1 => format!("{lead}: an answer closes the breaker, a failure reopens it."),
        left => format!("{lead}: {left} more answers close the breaker, one failure reopens it."),
    }
}

fn tools(row: &Row, now: Moment) -> String {
    let mut sentences = Vec::new();
    for (tool, breaker) in row.tool_breakers.iter().take(DEADLINES_SHOWN) {
        sentences.push(match (breaker.state, breaker.until) {
            (BreakerState::Held, None) => format!("{tool} is refused until an operator resets it."),
            (BreakerState::Held, Some(at)) => timed(at, now, &format!("the hold on {tool} expires")),
            (BreakerState::Open, Some(at)) => timed(at, now, &format!("a trial call to {tool} is let through")),
            _ => format!("The next call to {tool} is a trial."),
        });
    }
    sentences.join(" ") + " Calls to its other tools are let through."
}
