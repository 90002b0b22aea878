//! Groups, filters, sorts and folds the servers of every host, and keeps the selection and the marks.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::entry::{Entry, Line, LineId, Nesting};
use super::filter::{Filter, Matcher};
use super::hosts::{Host, Hosts, On};
use super::keys::Motion;
use super::problems::{ProblemKey, Problems, urgency};
use crate::model::InstanceKey;
use crate::snapshot::Row;

/// More idle servers than this are folded into one line.
const MAX_IDLE_LISTED: usize = 10;
/// Nothing is known of a lost host, so it comes before every server that is known to be blocked.
const URGENCY_OF_A_LOST_HOST: u8 = u8::MAX;

pub struct Order {
    pub name: &'static str,
    /// The row with the greatest weight comes first, and names break ties.
    weight: fn(&Row) -> u64,
}

const ORDERS: &[Order] = &[
    Order { name: "name", weight: |_| 0 },
    Order { name: "health", weight: |row| urgency(row).into() },
    Order { name: "calls", weight: |row| row.traffic.answered() },
    Order { name: "errors", weight: |row| row.traffic.error_percent().unwrap_or(0) },
    Order { name: "p95", weight: |row| row.traffic.agents_p95().map_or(0, |p95| p95.as_micros() as u64) },
    Order { name: "memory", weight: |row| row.memory_bytes.unwrap_or(0) },
    Order { name: "restarts", weight: |row| row.restarts },
    Order { name: "cpu", weight: |row| row.cpu_percent.unwrap_or(0).into() },
];

#[derive(Default)]
pub struct ServerList {
    pub lines: Vec<Line>,
    pub selected: usize,
    pub marks: BTreeSet<On<InstanceKey>>,
    pub filter: Filter,
    pub inverted: bool,
    pub shows_idle: bool,
    /// These are of all rows, whatever the filter.
    pub problems: Problems,
    order: usize,
}

impl ServerList {
    pub fn order(&self) -> &'static Order {
        &ORDERS[self.order % ORDERS.len()]
    }

    pub fn next_order(&mut self) {
        self.order += 1;
    }

    pub fn current_line(&self) -> Option<&Line> {
        self.lines.get(self.selected)
    }

    /// Returns the selected server, if a server is selected.
    pub fn current(&self) -> Option<&Entry> {
        self.current_line()?.entry()
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.lines.iter().filter_map(Line::entry)
    }

    /// Lists the rows afresh. The selection and the marks stay with their names.
    pub fn arrange(&mut self, hosts: &Hosts) {
        self.arrange_around(self.current_line().map(Line::id), hosts);
    }

    /// Selects a server, clearing a filter that hides it. It returns false if there is no such server.
    pub fn select(&mut self, target: &On<InstanceKey>, hosts: &Hosts) -> bool {
        if hosts[target.host].snapshot.servers.iter().all(|row| row.key.server != target.server) {
            return false;
        }
        let id = || LineId::Server(target.clone());
        self.arrange_around(Some(id()), hosts);
        if self.find(id()).is_none() {
            self.filter = Filter::default();
            self.arrange_around(Some(id()), hosts);
        }
        true
    }

    fn arrange_around(&mut self, chosen: Option<LineId>, hosts: &Hosts) {
        let matcher = self.filter.matcher();
        let mut heads: Vec<_> = hosts.iter().flat_map(|host| heads(host, &matcher)).collect();
        // A server's rows on all hosts stand together.
        heads.sort_by(|one, other| one.key.server.cmp(&other.key.server));
        self.sort(&mut heads, Entry::figures);

        // A filter lists all that it finds.
        let folds = matcher.matches_all() && heads.iter().filter(|head| head.is_idle()).count() > MAX_IDLE_LISTED;
        let idle: Vec<_> = heads.extract_if(.., |head| folds && head.is_idle() && !self.stays(head, &chosen)).collect();
        let lost = hosts.iter().filter(|host| host.is_lost() && host.name.is_some());
        let lost = lost.filter(|host| matcher.matches(&[host.label(), "lost"]));
        self.lines.clear();
        self.lines.extend(lost.map(|host| Line::LostHost(host.id)));
        heads.into_iter().for_each(|head| self.push(head));
        if !idle.is_empty() {
            self.lines.push(Line::Idle(idle.len()));
        }
        if self.shows_idle {
            idle.into_iter().for_each(|head| self.push(head));
        }

        let found = chosen.and_then(|id| self.find(id));
        self.selected = found.unwrap_or(self.selected).min(self.lines.len().saturating_sub(1));
        self.problems = Problems::find(hosts);
        self.marks.retain(|mark| {
            let rows = &hosts[mark.host].present().servers;
            rows.get(rows.partition_point(|row| row.key < mark.item)).is_some_and(|row| mark.covers(&row.key))
        });
    }

    /// A server that is selected or marked is never hidden, since an action would reach it.
    fn stays(&self, head: &Entry, chosen: &Option<LineId>) -> bool {
        let is_it = |target: &On<InstanceKey>| target.host == head.host && target.server == head.key.server;
        let is_chosen = matches!(chosen, Some(LineId::Server(target)) if is_it(target));
        !self.shows_idle && (is_chosen || self.marks.range(head.target()..).next().is_some_and(is_it))
    }

    fn push(&mut self, head: Entry) {
        let Nesting::Group { instances, .. } = &head.nesting else { return self.lines.push(Line::Server(head)) };
        let mut rows = instances.clone();
        self.sort(&mut rows, |row| row);
        let last = rows.len().saturating_sub(1);
        let members: Vec<_> =
            rows.into_iter().enumerate().map(|(index, row)| head.member(row, index == last)).collect();
        self.lines.extend([head].into_iter().chain(members).map(Line::Server));
    }

    /// An instance that is gone leaves the selection with its server.
    fn find(&self, id: LineId) -> Option<usize> {
        let position = |id: &LineId| self.lines.iter().position(|line| line.has_id(id));
        position(&id).or_else(|| match id {
            LineId::Server(On { host, item }) => position(&LineId::Server(host.with(InstanceKey::shared(item.server)))),
            _ => None,
        })
    }

    fn sort<T>(&self, items: &mut [T], row: impl Fn(&T) -> &Row) {
        items.sort_by_cached_key(|item| Reverse((self.order().weight)(row(item))));
        if self.inverted {
            items.reverse();
        }
    }

    pub fn go(&mut self, motion: Motion, page: usize) {
        self.selected = motion.apply(self.selected, self.lines.len(), page);
    }

    /// Opens or closes the line of idle servers, and selects it.
    pub fn toggle_idle(&mut self) {
        if let Some(line) = self.find(LineId::Idle) {
            self.selected = line;
            self.shows_idle = !self.shows_idle;
        }
    }

    /// Selects the next problem, going round them from the worst. A problem that several hosts share is visited once.
    /// It returns false if there is none.
    pub fn next_problem(&mut self, hosts: &Hosts) -> bool {
        let rank = |(index, line): (usize, &Line)| match line {
            Line::LostHost(id) if hosts[*id].has_failed() => Some((Reverse(URGENCY_OF_A_LOST_HOST), index, None)),
            Line::Server(entry) if entry.is_problem() => {
                Some((Reverse(urgency(&entry.row)), index, Some(ProblemKey::of(&entry.row))))
            }
            _ => None,
        };
        let mut stops: Vec<_> = self.lines.iter().enumerate().filter_map(rank).collect();
        stops.sort_unstable();
        let mut seen = BTreeSet::new();
        stops.retain(|(.., key)| key.is_none() || seen.insert(key.clone()));

        let shown = self.current().filter(|entry| entry.is_problem()).map(|entry| ProblemKey::of(&entry.row));
        let here = stops.iter().position(|(_, index, key)| *index == self.selected || (key.is_some() && *key == shown));
        let next = stops.get(here.map_or(0, |here| here + 1)).or(stops.first());
        self.selected = next.map_or(self.selected, |(_, index, _)| *index);
        next.is_some()
    }

    pub fn toggle_mark(&mut self) {
        if let Some(target) = self.current().map(Entry::target)
            && !self.marks.remove(&target)
        {
            self.marks.insert(target);
        }
        self.go(Motion::Down, 1);
    }

    pub fn mark_all(&mut self) {
        let listed: Vec<_> = self.entries().filter(|entry| !entry.is_group()).map(Entry::target).collect();
        self.marks.extend(listed);
    }

    /// Marks the selected server on each host that shares its problem or, if it has none, on every host.
    pub fn mark_across_hosts(&mut self, hosts: &Hosts) {
        let Some(entry) = self.current() else { return };
        let sharing = self.problems.hosts_sharing(&entry.row, entry.host);
        let wanted = hosts.iter().filter(|host| sharing.is_empty() || sharing.contains(&host.id));
        // `arrange` drops the marks of hosts that do not have the server.
        let targets: Vec<_> = wanted.map(|host| host.id.with(entry.key.clone())).collect();
        self.marks.extend(targets);
    }

    /// Returns the marks, without any instance whose whole server is marked.
    pub fn marked(&self) -> Vec<On<InstanceKey>> {
        let whole =
            |key: &On<InstanceKey>| self.marks.contains(&key.host.with(InstanceKey::shared(key.server.clone())));
        self.marks.iter().filter(|key| key.scope.is_none() || !whole(key)).cloned().collect()
    }
}

/// Makes the first line of each of a host's servers that the filter finds.
fn heads(host: &Host, matcher: &Matcher) -> Vec<Entry> {
    let name = host.name.as_deref().unwrap_or_default();
    let matches = |row: &Row| {
        let scope = row.key.scope.as_ref().map(|scope| scope.shown()).unwrap_or_default();
        let (state, breaker, health) = (row.state.as_str(), row.breaker.state.as_str(), row.health().as_str());
        matcher.matches(&[row.key.server.as_str(), &scope, state, breaker, health, name])
    };
    let listed: Vec<_> = host.snapshot.servers.iter().filter(|row| matcher.matches_all() || matches(row)).collect();
    let is_stale = host.is_stale();
    let servers = listed.chunk_by(|one, other| one.key.server == other.key.server);
    servers.filter_map(|instances| Entry::head(host.id, instances, is_stale)).collect()
}
