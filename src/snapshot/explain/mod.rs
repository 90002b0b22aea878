//! Why an instance is as it is, whom that hurts and what happens next, in sentences.

mod changes;
mod condition;
mod next;
mod symptoms;
#[cfg(test)]
mod tests;
mod why;

use std::time::Duration;

pub use condition::{Condition, Health};

use super::{LogLine, Row, Snapshot};
use crate::model::units::{self, count};
use crate::model::{Cause, Moment, time};

const EVIDENCE_LINES: usize = 3;

#[derive(Clone, Debug, PartialEq)]
pub struct Explanation {
    /// A few words to follow the name: `refusing calls`.
    pub headline: &'static str,
    pub why: String,
    /// The last lines of an unhealthy server's log.
    pub evidence: Vec<LogLine>,
    /// A healthy server that has hurt nobody has no impact.
    pub impact: Option<String>,
    pub next: String,
}

impl Explanation {
    /// Labels and their sentences, in reading order.
    pub fn lines(&self) -> Vec<(&'static str, String)> {
        let mut lines = vec![("WHY", self.why.clone())];
        let stamped = |line: &LogLine| format!("{}  {}", time::shown(line.at).format("%H:%M:%S"), line.text);
        lines.extend(self.evidence.iter().map(|line| ("STDERR", stamped(line))));
        lines.extend(self.impact.clone().map(|impact| ("IMPACT", impact)));
        lines.push(("NEXT", self.next.clone()));
        lines
    }
}

pub fn explain(row: &Row, snapshot: &Snapshot, now: Moment) -> Explanation {
    let evidence = if row.health() == Health::Healthy { Vec::new() } else { latest_lines(&row.log_tail) };
    Explanation {
        headline: row.headline(),
        why: whole_why(row, snapshot, now, &evidence),
        evidence,
        impact: impact(row, now),
        next: next::next(row, snapshot, now),
    }
}

/// Whatever matters most comes first, which is either the symptoms or the state.
fn whole_why(row: &Row, snapshot: &Snapshot, now: Moment, evidence: &[LogLine]) -> String {
    let state = without_repeating(why::why(row, snapshot, now), evidence);
    let mut sentences = symptoms::describe(row, now);
    match row.condition() {
        Condition::Symptom(_) if row.condition_without_symptoms() == Condition::Serving => {}
        Condition::Symptom(_) => sentences.push(state),
        _ => sentences.insert(0, state),
    }
    if let Some(error) = &row.error_text
        && row.symptoms.iter().all(|symptom| symptom.error.as_ref() != Some(error))
    {
        sentences.push(format!("The server said: \"{}\".", error.for_operator()));
    }
    sentences.extend(row.shared_cause.as_ref().map(|shared| as_sentence(&format!("Also, {}", shared.describe()))));
    if let Some((at, diagnosis)) = &row.diagnosis {
        sentences.push(format!("Diagnosis {} ago: {}", elapsed(now - *at), as_sentence(&diagnosis.message)));
    }
    sentences.extend(changes::why(row));
    sentences.join(" ")
}

/// Gives the end of a log, with a repeated line only once.
fn latest_lines(log: &[LogLine]) -> Vec<LogLine> {
    let repeats = log.chunk_by(|one, next| one.text == next.text);
    let mut lines: Vec<_> = repeats.rev().filter_map(<[_]>::last).take(EVIDENCE_LINES).cloned().collect();
    lines.reverse();
    lines
}

/// An error ends with the server's stderr. That is left out while the evidence below shows the same lines.
fn without_repeating(why: Cause, evidence: &[LogLine]) -> String {
    let is_repeated = why
        .stderr
        .as_ref()
        .zip(evidence.last())
        .is_some_and(|(stderr, line)| as_sentence(stderr).ends_with(&as_sentence(&line.text)));
    as_sentence(&if is_repeated { why.summary } else { why.in_full() })
}

fn impact(row: &Row, now: Moment) -> Option<String> {
    let mut sentences = Vec::new();
    if let Some(impact) = row.impact.as_ref().filter(|impact| impact.calls > 0) {
        let (calls, agents) = (count(impact.calls, "call"), count(impact.agents, "agent"));
        let worst: Vec<_> = impact.worst.iter().map(|(agent, calls)| format!("{agent} ({calls})")).collect();
        let span = elapsed((now - impact.since).max(Duration::from_secs(1)));
        sentences.push(format!("{calls} from {agents} refused or lost in the last {span}: {}.", worst.join(", ")));
    } else if row.health() != Health::Healthy && row.traffic.errors > 0 {
        sentences.push(format!(
            "{} of the last minute's {} failed.",
            row.traffic.errors,
            count(row.traffic.calls, "call")
        ));
    }
    if row.impact.is_none() && row.health() != Health::Healthy && row.traffic.refused > 0 {
        sentences.push(format!("{} refused in the last minute.", count(row.traffic.refused, "call")));
    }
    if row.waiting > 0 {
        sentences.push(format!("{} waiting.", count(row.waiting, "call")));
    }
    match (sentences.is_empty(), row.health()) {
        (true, Health::Healthy) => None,
        (true, _) => Some("No call has failed or been refused in the last minute.".into()),
        (false, _) => Some(sentences.join(" ")),
    }
}

/// Time gone by, in whole seconds for two minutes and in whole minutes after that, so that a screen seldom changes.
pub fn elapsed(span: Duration) -> String {
    match span.as_secs() {
        0 => "0s".into(),
        seconds @ 1..120 => units::duration(Duration::from_secs(seconds)),
        seconds => units::duration(Duration::from_secs(seconds - seconds % 60)),
    }
}

/// Time left, rounded up, so that it reads `0s` only when it has run out.
pub fn remaining(span: Duration) -> String {
    elapsed(span.saturating_add(Duration::from_nanos(999_999_999)))
}

/// Ends a clause that somebody else wrote with a full stop.
fn as_sentence(clause: &str) -> String {
    format!("{}.", clause.trim_end_matches(['.', ' ']))
}
