//! The cause of each condition but a symptom.

use super::{Condition, as_sentence, elapsed};
use crate::model::units::{self, count};
use crate::model::{Cause, Moment, ToolName};
use crate::snapshot::{BreakerState, BreakerView, Hold, Row, Snapshot, State};

pub fn why(row: &Row, snapshot: &Snapshot, now: Moment) -> Cause {
    let age = elapsed(now - row.since);
    let cause = |lead: &str| detailed(lead, row.cause.as_ref());
    let error = |lead: &str| with_last_error(lead.into(), row);
    let (failed, budget) = row.failed_starts;
    match row.condition_without_symptoms() {
        Condition::Disabled => "The config has `enabled = false`.".into(),
        // A hold must not hide that a reset would not be enough.
        Condition::Held if matches!(row.state, State::Failed | State::Backoff) => {
            error(&format!("{} It is also down.", held(&row.breaker, snapshot, now)))
        }
        Condition::Held if row.state == State::NeedsAuth => {
            error(&format!("{} It also needs a credential.", held(&row.breaker, snapshot, now)))
        }
        Condition::Held => held(&row.breaker, snapshot, now).into(),
        Condition::NeedsAuth => error("The server refuses us until we have a valid credential."),
        Condition::Failed | Condition::Backoff | Condition::Restarting if !row.owned && failed > 0 => {
            error(&format!("{} in a row to reach it failed.", count(failed, "attempt")))
        }
        Condition::Failed if !row.owned => error("It cannot be reached."),
        Condition::Failed => {
            error(&format!("It failed {} in a row, so its restart budget is spent.", count(failed, "time")))
        }
        Condition::Backoff | Condition::Restarting if failed > 0 => {
            error(&format!("It failed, which is failure {failed} of the {budget} allowed in a row."))
        }
        Condition::Backoff | Condition::Restarting => error("It is down."),
        Condition::Open => opened(row, now),
        Condition::RateLimited => error("The server asked us to wait before we send more."),
        Condition::Unresponsive => unresponsive(row, now).into(),
        Condition::Reconnecting => error(&format!("Its link dropped {age} ago.")),
        Condition::Queued => queued(row, snapshot).into(),
        Condition::HalfOpen => {
            caused("Its breaker lets trial calls through. It had opened", row.breaker.cause.as_ref())
        }
        Condition::ToolsBlocked => blocked_tools(row, snapshot, now).into(),
        Condition::Erroring => {
            format!("Its last {} all ended in errors.", count(row.traffic.errors_in_a_row, "call")).into()
        }
        Condition::Failing => error(&format!("{} in a row.", count(row.breaker.failures_in_a_row, "failed call"))),
        Condition::Recovering => {
            error(&format!("It came back {age} ago, after {} in a row.", count(failed, "failure")))
        }
        Condition::AwaitingTurn => "It has room, and waits for other servers to finish starting or stopping.".into(),
        Condition::Starting if !row.owned => {
            format!("We began to connect {age} ago, and have no handshake yet.").into()
        }
        Condition::Starting if row.pid.is_none() && row.cause.is_some() => cause("It waits to start").into(),
        Condition::Starting => format!("It began to start {age} ago and has not finished its handshake.").into(),
        Condition::Stopping => cause("It is being stopped").into(),
        Condition::Stopped if row.cause.is_some() => error(&cause(&format!("It has not run for {age}"))),
        Condition::Stopped if row.last_used.is_some() => error(&format!("It has not run for {age}.")),
        Condition::Stopped => "No call has needed it since the supervisor came up.".into(),
        Condition::Draining => cause("It is finishing its calls in flight").into(),
        Condition::Unknown => "A later release supervises it, and reports a state that this one does not know.".into(),
        Condition::Serving | Condition::Symptom(_) => serving(row),
    }
}

fn detailed(lead: &str, detail: Option<impl std::fmt::Display>) -> String {
    detail.map_or_else(|| as_sentence(lead), |detail| as_sentence(&format!("{lead}: {detail}")))
}

fn caused(lead: &str, cause: Option<&Cause>) -> Cause {
    cause.map_or_else(|| as_sentence(lead).into(), |cause| cause.reworded(|summary| format!("{lead}: {summary}")))
}

fn with_last_error(lead: Cause, row: &Row) -> Cause {
    match &row.last_error {
        Some(error) if !lead.in_full().contains(error.in_full().as_str()) => {
            error.reworded(|error| format!("{} Last error: {error}", as_sentence(&lead.in_full())))
        }
        _ => lead,
    }
}

fn held(breaker: &BreakerView, snapshot: &Snapshot, now: Moment) -> String {
    let Some(Hold { by, reason, at, drained, .. }) = &breaker.hold else { return "An operator tripped it.".into() };
    let action = if *drained { "Drained" } else { "Tripped" };
    let age = (snapshot.wall - *at).to_std().unwrap_or_default().saturating_add(now - snapshot.now);
    detailed(&format!("{action} by {by} {} ago", elapsed(age)), reason.as_ref())
}

fn opened(row: &Row, now: Moment) -> Cause {
    let lead = format!("Its breaker opened {} ago", elapsed(now - row.breaker.since));
    let mut why = caused(&lead, row.breaker.cause.as_ref());
    if row.breaker.cause.is_none() || row.failed_starts.0 > 0 {
        why = with_last_error(why, row);
    }
    let has_answered_since = row.keepalive.last_ok.is_some_and(|answered| answered > row.breaker.since);
    if row.state == State::Ready && has_answered_since && row.keepalive.misses == 0 {
        why = why.reworded(|why| format!("{} It still answers probes", as_sentence(why)));
    }
    why
}

fn unresponsive(row: &Row, now: Moment) -> String {
    let keepalive = &row.keepalive;
    let missed = format!("It missed {} of {} in a row", keepalive.misses, count(keepalive.max_misses, "probe"));
    match keepalive.last_ok {
        Some(answered) => format!("{missed}, and last answered one {} ago.", elapsed(now - answered)),
        None => as_sentence(&missed),
    }
}

fn queued(row: &Row, snapshot: &Snapshot) -> String {
    let fleet = &snapshot.fleet;
    let memory =
        fleet.max_memory_bytes.map(|max| format!(", {} of {}", units::size(fleet.memory_bytes), units::size(max)));
    let load = format!("{} of {} running{}", fleet.running, fleet.max_servers, memory.unwrap_or_default());
    let full = detailed(&format!("There is no room to start it yet ({load})"), row.cause.as_ref());
    match fleet.queue.iter().position(|key| *key == row.key) {
        Some(place) => format!("{full} It is number {} of {} in the queue.", place + 1, fleet.queue.len()),
        None => full,
    }
}

fn blocked_tools(row: &Row, snapshot: &Snapshot, now: Moment) -> String {
    let describe = |(tool, breaker): &(ToolName, BreakerView)| match breaker.state {
        BreakerState::Held => format!("{tool} is held. {}", held(breaker, snapshot, now)),
        BreakerState::HalfOpen => format!("{tool} is on trial."),
        _ => detailed(&format!("The breaker of {tool} is open"), breaker.cause.as_ref().map(Cause::in_full)),
    };
    row.tool_breakers.iter().map(describe).collect::<Vec<_>>().join(" ")
}

fn serving(row: &Row) -> Cause {
    let traffic = &row.traffic;
    let mut calls = match (traffic.calls, traffic.p95) {
        (0, _) if row.in_flight > 0 => {
            format!("Ready, with {} in flight and none finished in the last minute.", count(row.in_flight, "call"))
        }
        (0, _) if traffic.refused > 0 => "Ready, with no call served in the last minute.".into(),
        (0, _) => "Ready, with no call in the last minute.".into(),
        (calls, p95) => {
            let p95 = p95.map(|p95| format!(", p95 {}", units::duration(p95))).unwrap_or_default();
            format!("Serving: {} in the last minute, {}{p95}.", count(calls, "call"), count(traffic.errors, "error"))
        }
    };
    if traffic.refused > 0 {
        calls += &format!(" {} refused.", count(traffic.refused, "call"));
    }
    // A crash that a restart has mended is still what an operator comes to ask about.
    if row.restarts > 0 {
        with_last_error(format!("{calls} Restarted {}.", count(row.restarts, "time")).into(), row)
    } else {
        calls.into()
    }
}
