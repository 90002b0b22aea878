//! Says what an action will do, while its confirmation is on screen.

use std::sync::Arc;

use super::dialog::{Dialog, NAMES_SHOWN, Targets, Verb, first_few};
use super::hosts::{Hosts, On};
use crate::model::time::stamp;
use crate::model::units::count;
use crate::model::{InstanceKey, Text};
use crate::snapshot::{AgentView, CallView, Row, Snapshot};

impl Dialog {
    /// This is read from the latest snapshot, so that it stays true while the operator thinks.
    pub fn consequences(&self, hosts: &Hosts) -> Vec<String> {
        let effects = match &self.targets {
            Targets::Servers(targets) => self.on_these_servers(targets, hosts),
            Targets::Call(call) => cancelling(call),
            Targets::Agent(agent) => self.on_this_agent(agent),
            Targets::Config(dry_runs) => reloading(dry_runs, hosts),
        };
        [self.about_hosts(hosts), effects].concat()
    }

    /// Says what is special about the hosts, and names them all if the title could not.
    fn about_hosts(&self, hosts: &Hosts) -> Vec<String> {
        let mut sentences = Vec::new();
        let names = hosts.names(self.hosts());
        if names.len() > NAMES_SHOWN {
            sentences.push(format!("The {} hosts are {}.", names.len(), names.join(", ")));
        }
        let lost = hosts.names(self.hosts().into_iter().filter(|id| hosts[*id].is_lost()));
        if hosts.are_named() && !lost.is_empty() {
            sentences.push(format!("It will fail on {}, which cannot be reached.", first_few(&lost)));
        }
        if matches!(self.verb, Verb::Restart | Verb::Rollback | Verb::Reload) {
            if names.len() > 1 {
                sentences.push("It goes host by host, and stops at the first failure.".into());
            } else if self.hosts().len() > 1 {
                sentences.push("It takes them in turn, and stops at the first that does not come back.".into());
            }
        }
        sentences
    }

    /// Says which new calls a hold refuses, and for how long.
    fn refusal(&self, whose: &str) -> String {
        let [_, expiry, only] = self.typed();
        format!(
            "{whose} calls{} are refused {}.",
            only.map(|name| format!(" to {name}")).unwrap_or_default(),
            expiry.map_or("until a reset (R)".into(), |expiry| format!("for {expiry}"))
        )
    }

    fn calls_in_flight(&self, calls: usize) -> String {
        match (calls, self.force) {
            (0, _) => "No call is in flight.".into(),
            (calls, false) => format!("{} in flight will finish.", count(calls, "call")),
            (calls, true) => format!("{} in flight will be CUT.", count(calls, "call")),
        }
    }

    fn on_these_servers(&self, targets: &[On<InstanceKey>], hosts: &Hosts) -> Vec<String> {
        let rows = || targets.iter().flat_map(|target| instances(&hosts[target.host].snapshot, target));
        let in_flight = self.calls_in_flight(rows().map(|row| row.in_flight).sum());
        let calls = count(rows().map(|row| row.traffic.answered()).sum::<u64>(), "call");
        let refused = format!("{} {calls} came in the last minute.", self.refusal("New"));
        let lost = "Whatever it keeps in memory is lost.";
        match self.verb {
            Verb::Trip => vec![refused, in_flight, "It keeps running.".into()],
            Verb::Drain => vec![refused, in_flight, format!("Then it is stopped. {lost}")],
            Verb::Evict => vec![in_flight, format!("Then it is stopped, until its next call. {lost}")],
            Verb::Restart => vec![in_flight, format!("Then it is stopped and started again. {lost}")],
            Verb::Rollback if targets.len() == 1 => [rolling_back(rows().next()), vec![in_flight]].concat(),
            Verb::Rollback => [rolling_back(None), vec![in_flight]].concat(),
            Verb::Reset => {
                let hold = rows().find_map(|row| row.breaker.hold.as_ref()).map(|it| ending_hold(&it.by, &it.reason));
                hold.into_iter().chain(["Its breaker closes, and calls go through at once.".into()]).collect()
            }
            Verb::Cancel | Verb::Reload => Vec::new(),
        }
    }

    fn on_this_agent(&self, agent: &AgentView) -> Vec<String> {
        if self.verb == Verb::Trip {
            let others = "Other agents are served as before.".into();
            return vec![self.refusal("Its new"), self.calls_in_flight(agent.in_flight), others];
        }
        if agent.holds.is_empty() {
            return vec!["It was not held when this was last asked.".into()];
        }
        let holds = agent.holds.iter().map(|hold| ending_hold(&hold.by, &hold.reason));
        holds.chain(["Its calls go through at once.".into()]).collect()
    }
}

fn instances<'a>(snapshot: &'a Snapshot, target: &'a InstanceKey) -> impl Iterator<Item = &'a Arc<Row>> {
    let first = snapshot.servers.partition_point(|row| row.key < *target);
    snapshot.servers.iter().skip(first).take_while(|row| target.covers(&row.key))
}

fn ending_hold(by: &Text, reason: &Option<Text>) -> String {
    match reason {
        Some(reason) => format!("This ends {by}'s hold: {reason}"),
        None => format!("This ends {by}'s hold."),
    }
}

/// The row is given if there is only one target.
fn rolling_back(row: Option<&Arc<Row>>) -> Vec<String> {
    let offer = row.and_then(|row| row.rollback_offer.as_ref());
    let time = offer.map_or("when it last started well".into(), |offer| format!("at {}", stamp(offer.to)));
    let mut sentences = vec![format!("It is started again, with the package indexes as they stood {time}.")];
    sentences.extend(offer.and_then(|offer| offer.differences.as_ref()).map(|it| format!("Since then: {it}")));
    sentences.push("The pin lasts 7 days. Only npx and uvx servers can be rolled back.".into());
    sentences
}

fn cancelling(call: &CallView) -> Vec<String> {
    let what = call.label();
    vec![
        format!("The call to {what} on {} ends now, and {} is told so.", call.instance, call.agent),
        "The server may already have acted on it.".into(),
    ]
}

/// Hosts that would do the same are named together, and those that are left out come first.
fn reloading(dry_runs: &[On<Result<Vec<Text>, String>>], hosts: &Hosts) -> Vec<String> {
    let mut outcomes: Vec<_> = dry_runs.iter().map(|dry_run| &dry_run.item).collect();
    outcomes.sort_by_key(|outcome| (outcome.is_ok(), *outcome));
    outcomes.dedup();
    let mut sentences = Vec::new();
    for outcome in outcomes {
        let names = first_few(&hosts.names(dry_runs.iter().filter(|it| it.item == *outcome).map(|it| it.host)));
        match outcome {
            Err(why) => sentences.push(format!("This leaves out {names}: {why}")),
            Ok(lines) => {
                sentences.push(if hosts.are_named() { format!("On {names}:") } else { "Its dry run says:".into() });
                sentences.extend(lines.iter().map(|line| format!("  {line}")));
            }
        }
    }
    sentences
}
