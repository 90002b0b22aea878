//! Gathers the rows that are in trouble, so that a server that fails on several hosts is one problem.

use std::collections::BTreeMap;

use super::hosts::{HostId, Hosts};
use crate::model::InstanceKey;
use crate::snapshot::{Condition, Health, Row};

/// Ranks a row's problem. A hold ranks lowest, since somebody already knows about it.
pub fn urgency(row: &Row) -> u8 {
    match row.health() {
        Health::Healthy => 0,
        _ if row.condition() == Condition::Held => 1,
        Health::AtRisk => 2,
        Health::Blocked => 3,
    }
}

/// Rows with the same key are one problem. A hold on one host is kept apart from a failure on another.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProblemKey {
    instance: InstanceKey,
    is_hold: bool,
}

impl ProblemKey {
    pub fn of(row: &Row) -> Self {
        Self { instance: row.key.clone(), is_hold: row.condition() == Condition::Held }
    }
}

struct Problem {
    worst: Health,
    hosts: Vec<HostId>,
}

#[derive(Default)]
pub struct Problems(BTreeMap<ProblemKey, Problem>);

impl Problems {
    /// A named host that is lost is a problem itself, and its old rows are not counted beside it.
    pub fn find(hosts: &Hosts) -> Self {
        let mut problems = BTreeMap::new();
        for host in hosts.iter().filter(|host| !host.is_stale()) {
            for row in host.snapshot.servers.iter().filter(|row| row.health() != Health::Healthy) {
                let new = || Problem { worst: Health::Healthy, hosts: Vec::new() };
                let problem = problems.entry(ProblemKey::of(row)).or_insert_with(new);
                problem.worst = problem.worst.max(row.health());
                problem.hosts.push(host.id);
            }
        }
        Self(problems)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count(&self, health: Health) -> usize {
        self.0.values().filter(|problem| problem.worst == health).count()
    }

    /// Lists the hosts on which this row's server has the same problem, with its own among them.
    pub fn hosts_sharing(&self, row: &Row, host: HostId) -> &[HostId] {
        match self.0.get(&ProblemKey::of(row)) {
            Some(problem) if problem.hosts.contains(&host) => &problem.hosts,
            _ => &[],
        }
    }
}
