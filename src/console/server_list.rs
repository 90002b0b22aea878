//! Groups, filters and sorts the servers for the overview, and keeps the selection and the marks.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use super::app::Filter;
use super::keys::Motion;
use crate::model::InstanceKey;
use crate::snapshot::{Condition, Health, Row, State};

pub struct Order {
    pub name: &'static str,
    /// The row with the greatest weight comes first, and names break ties.
    weight: fn(&Row) -> u64,
}

const ORDERS: &[Order] = &[
    Order { name: "name", weight: |_| 0 },
    Order { name: "health", weight: |row| urgency(row).into() },
    Order { name: "calls", weight: |row| row.traffic.calls },
    Order { name: "errors", weight: |row| (row.traffic.errors * 1000).checked_div(row.traffic.calls).unwrap_or(0) },
    Order { name: "p95", weight: |row| row.traffic.p95.map_or(0, |p95| p95.as_micros() as u64) },
    Order { name: "memory", weight: |row| row.memory_bytes.unwrap_or(0) },
    Order { name: "restarts", weight: |row| row.restarts },
];

/// Ranks a row's problem. A hold ranks lowest, since somebody already knows about it.
fn urgency(row: &Row) -> u8 {
    match row.health() {
        Health::Healthy => 0,
        _ if row.condition() == Condition::Held => 1,
        Health::AtRisk => 2,
        Health::Blocked => 3,
    }
}

pub struct Entry {
    pub key: InstanceKey,
    /// For a group, this is its worst instance.
    pub row: Arc<Row>,
    pub nesting: Nesting,
}

pub enum Nesting {
    Alone,
    /// This line heads the instances of a scoped server.
    Group {
        instances: usize,
        sum: Box<Row>,
    },
    Member {
        last: bool,
    },
}

impl Entry {
    fn of(row: &Arc<Row>, nesting: Nesting) -> Self {
        Self { key: row.key.clone(), row: row.clone(), nesting }
    }

    /// Returns the figures for this line of the table, which for a group are the sums over its instances.
    pub fn figures(&self) -> &Row {
        if let Nesting::Group { sum, .. } = &self.nesting { sum } else { &self.row }
    }

    pub fn is_group(&self) -> bool {
        matches!(self.nesting, Nesting::Group { .. })
    }

    pub fn is_problem(&self) -> bool {
        !self.is_group() && self.row.health() != Health::Healthy
    }
}

#[derive(Default)]
pub struct ServerList {
    pub entries: Vec<Entry>,
    pub selected: usize,
    pub marks: BTreeSet<InstanceKey>,
    pub filter: Filter,
    pub inverted: bool,
    order: usize,
}

impl ServerList {
    pub fn order(&self) -> &'static Order {
        &ORDERS[self.order % ORDERS.len()]
    }

    pub fn next_order(&mut self) {
        self.order += 1;
    }

    pub fn current(&self) -> Option<&Entry> {
        self.entries.get(self.selected)
    }

    /// Lists `rows` afresh. The selection and the marks stay with their names.
    pub fn arrange(&mut self, rows: &[Arc<Row>]) {
        let chosen = self.current().map(|entry| entry.key.clone());
        let listed: Vec<_> = rows.iter().filter(|row| self.matches(row)).collect();
        let servers = listed.chunk_by(|one, other| one.key.server == other.key.server);
        let mut servers: Vec<_> = servers.filter_map(|instances| Some((head(instances)?, instances))).collect();
        self.sort(&mut servers, |(head, _)| head.figures());

        let mut entries = Vec::with_capacity(listed.len());
        for (head, instances) in servers {
            let mut members = if head.is_group() { instances.to_vec() } else { Vec::new() };
            self.sort(&mut members, |row| row);
            entries.push(head);
            let nesting = |index| Nesting::Member { last: index + 1 == members.len() };
            entries.extend(members.iter().enumerate().map(|(index, row)| Entry::of(row, nesting(index))));
        }
        self.entries = entries;

        let find = |key: &InstanceKey| self.entries.iter().position(|entry| entry.key == *key);
        let found = chosen.and_then(|key| find(&key).or_else(|| find(&InstanceKey::shared(key.server))));
        self.selected = found.unwrap_or(self.selected).min(self.entries.len().saturating_sub(1));
        self.marks.retain(|mark| {
            let first = rows.partition_point(|row| row.key < *mark);
            rows.get(first).is_some_and(|row| mark.covers(&row.key))
        });
    }

    fn matches(&self, row: &Row) -> bool {
        let scope = row.key.scope.as_ref().map(|scope| scope.shown()).unwrap_or_default();
        self.filter.matches(&[
            row.key.server.as_str(),
            &scope,
            row.state.as_str(),
            row.breaker.state.as_str(),
            row.health().as_str(),
        ])
    }

    fn sort<T>(&self, items: &mut [T], row: impl Fn(&T) -> &Row) {
        items.sort_by_cached_key(|item| Reverse((self.order().weight)(row(item))));
        if self.inverted {
            items.reverse();
        }
    }

    pub fn go(&mut self, motion: Motion, page: usize) {
        self.selected = motion.apply(self.selected, self.entries.len(), page);
    }

    /// Selects the next problem, going round them from the worst. It returns false if there is none.
    pub fn next_problem(&mut self) -> bool {
        let problems = self.entries.iter().enumerate().filter(|(_, entry)| entry.is_problem());
        let mut problems: Vec<_> = problems.map(|(index, entry)| (Reverse(urgency(&entry.row)), index)).collect();
        problems.sort_unstable();
        let after = problems.iter().position(|(_, index)| *index == self.selected).map_or(0, |position| position + 1);
        let next = problems.get(after).or(problems.first());
        self.selected = next.map_or(self.selected, |(_, index)| *index);
        next.is_some()
    }

    pub fn toggle_mark(&mut self) {
        let Some(key) = self.current().map(|entry| entry.key.clone()) else { return };
        if !self.marks.remove(&key) {
            self.marks.insert(key);
        }
        self.go(Motion::Down, 1);
    }

    pub fn mark_all(&mut self) {
        self.marks.extend(self.entries.iter().filter(|entry| !entry.is_group()).map(|entry| entry.key.clone()));
    }

    /// Returns the marks, without any instance whose whole server is marked.
    pub fn marked(&self) -> Vec<InstanceKey> {
        let whole = |key: &InstanceKey| self.marks.contains(&InstanceKey::shared(key.server.clone()));
        self.marks.iter().filter(|key| key.scope.is_none() || !whole(key)).cloned().collect()
    }
}

/// Makes the first line for one server, which is a group's heading if the server is scoped.
fn head(instances: &[&Arc<Row>]) -> Option<Entry> {
    let worst = instances.iter().max_by_key(|row| (urgency(row), row.state == State::Ready))?;
    if instances.len() == 1 && worst.key.scope.is_none() {
        return Some(Entry::of(worst, Nesting::Alone));
    }
    let mut sum = Row { state: worst.state, breaker: worst.breaker.clone(), ..Row::default() };
    for row in instances {
        sum.in_flight += row.in_flight;
        sum.waiting += row.waiting;
        sum.restarts += row.restarts;
        sum.reconnects += row.reconnects;
        sum.traffic.calls += row.traffic.calls;
        sum.traffic.errors += row.traffic.errors;
        sum.traffic.p95 = sum.traffic.p95.max(row.traffic.p95);
        sum.memory_bytes = [sum.memory_bytes, row.memory_bytes].into_iter().flatten().reduce(u64::saturating_add);
    }
    let nesting = Nesting::Group { instances: instances.len(), sum: Box::new(sum) };
    Some(Entry { key: InstanceKey::shared(worst.key.server.clone()), ..Entry::of(worst, nesting) })
}
