//! Folds events that only repeat, such as the exits of a server in a crash loop.

use std::collections::HashMap;

use super::hosts::HostId;
use crate::snapshot::{Event, EventKind};

/// The newest of a run of events that say the same, and the length of that run.
pub struct Folded<'a> {
    pub host: HostId,
    pub event: &'a Event,
    pub count: usize,
}

/// Takes events newest first, and returns at most `limit` lines, oldest first.
///
/// A run is of one instance, and any other event of that instance ends it. Starts do not, since one comes before each
/// failure; they fold among themselves.
pub fn fold<'a>(newest_first: impl Iterator<Item = (HostId, &'a Event)>, limit: usize) -> Vec<Folded<'a>> {
    let mut lines: Vec<Folded> = Vec::new();
    let mut open_runs: HashMap<_, usize> = HashMap::new();
    for (host, event) in newest_first {
        let slot = |is_start| (host, &event.server, &event.instance, is_start);
        let is_start = event.kind == EventKind::Started;
        let run = open_runs.get(&slot(is_start)).and_then(|index| lines.get_mut(*index));
        if let Some(run) = run.filter(|run| is_start || says_the_same(run.event, event)) {
            run.count += 1;
            continue;
        }
        open_runs.remove(&slot(true));
        open_runs.remove(&slot(is_start));
        if lines.len() < limit {
            open_runs.insert(slot(is_start), lines.len());
            lines.push(Folded { host, event, count: 1 });
        } else if open_runs.is_empty() {
            // Until then, an older event may still add to the count of a line that is shown.
            break;
        }
    }
    lines.reverse();
    lines
}

/// A server's stderr is left out of the comparison, since it often has a time or a pid in it.
fn says_the_same(one: &Event, other: &Event) -> bool {
    one.kind == other.kind
        && one.message.summary == other.message.summary
        && one.reason == other.reason
        && one.by == other.by
}
