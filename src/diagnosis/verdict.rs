//! Chooses among the findings, and words the diagnosis. There is no I/O and no clock here.

use super::Hang;
use super::findings::{Evidence, Finding};
use super::sample::Samples;
use crate::model::units;
use crate::snapshot::{Diagnosis, DiagnosisKind};

/// A message stays readable with this many findings after its first.
const MAX_OTHER_FINDINGS: usize = 2;

pub fn diagnose(hang: Hang, samples: &Samples) -> Diagnosis {
    if samples.processes().next().is_none() {
        return unknown("its processes ended before they could be examined".into());
    }
    let evidence = Evidence { hang, samples };
    let findings = findings(&evidence);
    let Some(first) = findings.first() else { return unknown(ruled_out(&evidence)) };
    let sentences: Vec<_> = findings.iter().take(1 + MAX_OTHER_FINDINGS).map(sentence).collect();
    Diagnosis { kind: first.kind, message: sentences.join("; also, ").into() }
}

pub fn unreadable(error: &std::io::Error) -> Diagnosis {
    unknown(format!("nothing was ruled out, since /proc could not be read: {error}"))
}

/// Lists one finding of each kind, with the most direct evidence first.
fn findings<'a>(evidence: &Evidence<'a>) -> Vec<Finding<'a>> {
    let waits = [evidence.lock(), evidence.network()].into_iter().flatten();
    // If it is a new child that waits, the server is waiting for that child.
    let (childs_waits, own_waits): (Vec<_>, Vec<_>) = waits.partition(|wait| evidence.is_new(wait.process));
    let mut ranked = Vec::new();
    ranked.extend(evidence.stopped());
    ranked.extend(evidence.spinning());
    ranked.extend(own_waits);
    ranked.extend(evidence.child());
    ranked.extend(childs_waits);
    ranked.extend(evidence.short_of_memory());
    ranked.extend(evidence.uninterruptible());
    ranked.extend(evidence.spinning_since_its_start());
    ranked.extend(evidence.short_of_io());
    ranked.extend(evidence.short_of_cpu());

    let mut findings = Vec::<Finding>::new();
    for finding in ranked {
        if findings.iter().all(|earlier| earlier.kind != finding.kind) {
            findings.push(finding);
        }
    }
    findings
}

fn sentence(finding: &Finding) -> String {
    format!("{} {}", finding.process, finding.predicate)
}

fn ruled_out(evidence: &Evidence) -> String {
    let sample = &evidence.samples.second;
    let checks = [
        ("a stopped process, a spin, a disk wait", sample.unread.threads),
        ("a new child", false),
        ("a file lock", sample.unread.locks),
        ("an unanswered TCP connection", sample.unread.connections),
    ];
    let list = |wanted: bool| {
        let chosen = checks.iter().filter(|(_, is_unread)| *is_unread == wanted);
        chosen.map(|(cause, _)| *cause).collect::<Vec<_>>().join(", ")
    };
    let mut message = format!("no cause was found. Ruled out: {}", list(false));
    if !list(true).is_empty() {
        message += &format!(". Could not be checked: {}", list(true));
    }
    if let Some(spin) = evidence.spinning_in_the_background() {
        message += &format!(". {} in a thread that was as busy before the hang", sentence(&spin));
    }
    if let Some(connection) = evidence.last_used_connection() {
        let ago = units::duration(sample.at - connection.last_sent.max(connection.last_received));
        message += &format!(". Its connection to {} was last active {ago} ago", connection.peer);
    }
    message
}

fn unknown(message: String) -> Diagnosis {
    Diagnosis { kind: DiagnosisKind::Unknown, message: message.into() }
}
