//! The cause of each condition.

use super::{Condition, elapsed, stop};
use crate::snapshot::units::{self, count};
use crate::snapshot::{BreakerState, BreakerView, Hold, Moment, Row, Snapshot, State, Text};

pub fn why(row: &Row, snapshot: &Snapshot, now: Moment) -> String {
    let age = elapsed(now - row.since);
    let cause = |lead: &str| detailed(lead, row.cause.as_ref());
    let error = |lead: &str| with_last_error(lead.to_owned(), row);
    let (failed, budget) = row.failed_starts;
    match row.condition() {
        Condition::Disabled => "The config has `enabled = false`.".into(),
        // A hold must not hide that a reset would not be enough.
        Condition::Held if matches!(row.state, State::Failed | State::Backoff | State::NeedsAuth) => {
            error(&format!("{} It is also down.", held(&row.breaker, snapshot, now)))
        }
        Condition::Held => held(&row.breaker, snapshot, now),
        Condition::NeedsAuth => error("The server refused our credential."),
        Condition::Failed => {
            error(&format!("It failed {} in a row, so its restart budget is spent.", count(failed, "time")))
        }
        Condition::Backoff | Condition::Restarting if failed > 0 => {
            error(&format!("It went down, failure {failed} of the {budget} allowed in a row."))
        }
        Condition::Backoff | Condition::Restarting => error("It went down."),
        Condition::Open => opened(row, now),
        Condition::RateLimited => error("The server asked us to slow down (HTTP 429)."),
        Condition::Unresponsive => unresponsive(row, now),
        Condition::Reconnecting => error(&format!("Its link dropped {age} ago.")),
        Condition::Queued => queued(row, snapshot),
        Condition::HalfOpen => detailed("Its breaker's cooldown is over. It had opened", row.breaker.cause.as_ref()),
        Condition::ToolsBlocked => blocked_tools(row, snapshot, now),
        Condition::Erroring => format!(
            "Its last {} were all answered with errors, which its breaker does not count. A key may have expired.",
            count(row.traffic.errors_in_a_row, "call")
        ),
        Condition::Failing => error(&format!("{} in a row.", count(row.breaker.failures_in_a_row, "failed call"))),
        Condition::Recovering => {
            error(&format!("It came back {age} ago, after {} in a row.", count(failed, "failure")))
        }
        Condition::Starting => format!("It began to start {age} ago and has not finished its handshake."),
        Condition::Stopping => cause("It is being stopped"),
        Condition::Stopped if row.cause.is_some() => error(&cause(&format!("It stopped {age} ago"))),
        Condition::Stopped => "Nothing has needed it yet.".into(),
        Condition::Draining => cause("It is finishing its calls in flight"),
        Condition::Serving => serving(row),
    }
}

fn detailed(lead: &str, detail: Option<&Text>) -> String {
    detail.map_or_else(|| stop(lead), |detail| stop(&format!("{lead}: {detail}")))
}

fn with_last_error(lead: String, row: &Row) -> String {
    match &row.last_error {
        Some(error) if !lead.contains(error.as_str()) => format!("{lead} Last error: {}", stop(error)),
        _ => lead,
    }
}

fn held(breaker: &BreakerView, snapshot: &Snapshot, now: Moment) -> String {
    let Some(Hold { by, reason, at, drained, .. }) = &breaker.hold else { return "An operator tripped it.".into() };
    let deed = if *drained { "Drained" } else { "Tripped" };
    let age = (snapshot.wall - *at).to_std().unwrap_or_default().saturating_add(now - snapshot.now);
    detailed(&format!("{deed} by {by} {} ago", elapsed(age)), reason.as_ref())
}

fn opened(row: &Row, now: Moment) -> String {
    let lead = format!("Its breaker opened {} ago", elapsed(now - row.breaker.since));
    let mut why = detailed(&lead, row.breaker.cause.as_ref());
    if row.breaker.cause.is_none() || row.failed_starts.0 > 0 {
        why = with_last_error(why, row);
    }
    if row.keepalive.misses == 0 && row.keepalive.last_ok.is_some_and(|answered| answered > row.breaker.since) {
        why.push_str(" It still answers probes.");
    }
    why
}

fn unresponsive(row: &Row, now: Moment) -> String {
    let keepalive = &row.keepalive;
    let missed = format!("It missed {} of {} in a row", keepalive.misses, count(keepalive.max_misses, "probe"));
    match keepalive.last_ok {
        Some(answered) => format!("{missed}, and last answered one {} ago.", elapsed(now - answered)),
        None => stop(&missed),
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
    let describe = |(tool, breaker): &(Text, BreakerView)| match breaker.state {
        BreakerState::Held => format!("{tool} is held. {}", held(breaker, snapshot, now)),
        BreakerState::HalfOpen => format!("{tool} is on trial."),
        _ => detailed(&format!("The breaker of {tool} is open"), breaker.cause.as_ref()),
    };
    row.tool_breakers.iter().map(describe).collect::<Vec<_>>().join(" ")
}

fn serving(row: &Row) -> String {
    let traffic = &row.traffic;
    let calls = match (traffic.calls, traffic.p95) {
        (0, _) => "Ready, with no call in the last minute.".into(),
        (calls, p95) => {
            let p95 = p95.map(|p95| format!(", p95 {}", units::duration(p95))).unwrap_or_default();
            format!("Serving: {} in the last minute, {}{p95}.", count(calls, "call"), count(traffic.errors, "error"))
        }
    };
    // A crash that a restart has mended is still what an operator comes to ask about.
    if row.restarts > 0 {
        with_last_error(format!("{calls} Restarted {}.", count(row.restarts, "time")), row)
    } else {
        calls
    }
}
