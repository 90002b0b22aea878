//! Defines the lines of the table of servers.

use std::sync::Arc;

use super::hosts::{HostId, On};
use super::problems::urgency;
use crate::model::InstanceKey;
use crate::snapshot::{Condition, Health, Row, State};

pub enum Line {
    /// A named host whose link is down.
    LostHost(HostId),
    Server(Entry),
    /// This line stands for so many idle servers, which follow it if it is open.
    Idle(usize),
}

/// The selection follows this, wherever its line moves.
#[derive(PartialEq)]
pub enum LineId {
    LostHost(HostId),
    Server(On<InstanceKey>),
    Idle,
}

impl Line {
    pub fn entry(&self) -> Option<&Entry> {
        if let Self::Server(entry) = self { Some(entry) } else { None }
    }

    pub fn id(&self) -> LineId {
        match self {
            Self::LostHost(host) => LineId::LostHost(*host),
            Self::Server(entry) => LineId::Server(entry.target()),
            Self::Idle(_) => LineId::Idle,
        }
    }

    pub fn has_id(&self, id: &LineId) -> bool {
        match (self, id) {
            (Self::Server(entry), LineId::Server(target)) => entry.host == target.host && entry.key == target.item,
            (Self::Server(_), _) => false,
            _ => self.id() == *id,
        }
    }
}

pub struct Entry {
    pub host: HostId,
    pub key: InstanceKey,
    /// For a group, this is its worst instance.
    pub row: Arc<Row>,
    pub nesting: Nesting,
    /// Its host is lost or its frame is awaited, so this is only what was last seen.
    pub is_stale: bool,
}

pub enum Nesting {
    Alone,
    /// This line heads the instances of a scoped server.
    Group {
        instances: Vec<Arc<Row>>,
        sum: Box<Row>,
    },
    Member {
        last: bool,
    },
}

impl Entry {
    /// Makes the first line for one server, which is a group's heading if the server is scoped.
    pub fn head(host: HostId, instances: &[&Arc<Row>], is_stale: bool) -> Option<Self> {
        let entry = |row: &Arc<Row>, key, nesting| Self { host, key, row: row.clone(), nesting, is_stale };
        if let [row] = instances
            && row.key.scope.is_none()
        {
            return Some(entry(row, row.key.clone(), Nesting::Alone));
        }
        let worst = instances.iter().max_by_key(|row| (urgency(row), row.state == State::Ready))?;
        let sum = Box::new(sum(worst, instances));
        let nesting = Nesting::Group { instances: instances.iter().map(|row| Arc::clone(row)).collect(), sum };
        Some(entry(worst, InstanceKey::shared(worst.key.server.clone()), nesting))
    }

    pub fn member(&self, row: Arc<Row>, last: bool) -> Self {
        Self { host: self.host, key: row.key.clone(), row, nesting: Nesting::Member { last }, is_stale: self.is_stale }
    }

    /// This is what an action on this line acts on.
    pub fn target(&self) -> On<InstanceKey> {
        self.host.with(self.key.clone())
    }

    /// Returns the figures for this line of the table, which for a group are the sums over its instances.
    pub fn figures(&self) -> &Row {
        if let Nesting::Group { sum, .. } = &self.nesting { sum } else { &self.row }
    }

    pub fn is_group(&self) -> bool {
        matches!(self.nesting, Nesting::Group { .. })
    }

    pub fn is_problem(&self) -> bool {
        !self.is_group() && !self.is_stale && self.row.health() != Health::Healthy
    }

    /// An idle server does not run, and has no problem.
    pub fn is_idle(&self) -> bool {
        let is_idle = |row: &Arc<Row>| {
            matches!(row.state, State::Stopped | State::Disabled)
                && matches!(row.condition(), Condition::Stopped | Condition::Disabled)
                && row.health() == Health::Healthy
        };
        match &self.nesting {
            Nesting::Group { instances, .. } => instances.iter().all(is_idle),
            _ => is_idle(&self.row),
        }
    }
}

fn sum(worst: &Row, instances: &[&Arc<Row>]) -> Row {
    let mut sum = Row { state: worst.state, breaker: worst.breaker.clone(), ..Row::default() };
    for row in instances {
        sum.in_flight += row.in_flight;
        sum.waiting += row.waiting;
        sum.restarts += row.restarts;
        sum.reconnects += row.reconnects;
        sum.traffic.calls += row.traffic.calls;
        sum.traffic.errors += row.traffic.errors;
        sum.traffic.refused += row.traffic.refused;
        sum.traffic.p95_with_wait = sum.traffic.p95_with_wait.max(row.traffic.agents_p95());
        sum.memory_bytes = [sum.memory_bytes, row.memory_bytes].into_iter().flatten().reduce(u64::saturating_add);
        sum.cpu_percent = [sum.cpu_percent, row.cpu_percent].into_iter().flatten().reduce(u32::saturating_add);
    }
    sum
}
