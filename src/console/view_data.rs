//! Holds what a view shows beyond the snapshots. It asks each host one query at a time, and merges their answers.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::app::{Job, View};
use super::filter::Filter;
use super::hosts::{Host, HostId, Hosts, On};
use super::keys::Motion;
use crate::model::InstanceKey;
use crate::snapshot::{
    AgentView, Answer, CallView, Detail, Event, EventKind, EventQuery, LogLine, Query, RECENT_EVENTS, Reply,
};

const POLL_EVERY: Duration = Duration::from_millis(900);
const EVENTS_A_PAGE: usize = 500;
/// The hosts share this equally, but each keeps at least what its snapshot has.
pub const MAX_EVENTS: usize = 10_000;
const MAX_LOG_LINES: usize = 5_000;
/// Older events are fetched when the cursor is this near the oldest one held.
const READ_AHEAD: usize = 100;

#[derive(Default)]
pub struct ViewData {
    pub target: On<InstanceKey>,
    pub filter: Filter,
    pub detail: Option<Box<Detail>>,
    pub logs: VecDeque<LogLine>,
    /// These are oldest first, and their times are on our clock.
    pub events: Vec<On<Event>>,
    pub calls: Vec<On<CallView>>,
    pub agents: Vec<On<AgentView>>,
    /// This is the id of the selected item. While it is `None`, a log or a history follows its newest line.
    pub cursor: Option<On<u64>>,
    pub shows_repeats: bool,
    view: View,
    sources: BTreeMap<HostId, Source>,
    last_ticket: u64,
}

/// The state of the questions to one host.
#[derive(Default)]
struct Source {
    /// This is `None` until the first answer, and then says how the latest query went.
    status: Option<Result<(), String>>,
    /// An answer with another ticket is for a view that was left, or from a supervisor that is gone.
    asking: Option<(u64, Direction)>,
    asked: Option<Duration>,
    has_oldest: bool,
    /// The numbers of the events that are held, in order.
    event_numbers: VecDeque<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Newer,
    Older,
}

impl ViewData {
    /// Forgets the last view, and begins on this one.
    pub fn open(&mut self, view: View, target: On<InstanceKey>, hosts: &Hosts) {
        *self = Self { view, target, last_ticket: self.last_ticket, ..Self::default() };
        hosts.iter().for_each(|host| self.add_source(host, hosts));
        self.sort_events(hosts);
    }

    /// Forgets what one host has answered, and asks it afresh.
    pub fn restart_source(&mut self, id: HostId, hosts: &Hosts) {
        self.events.retain(|event| event.host != id);
        self.calls.retain(|call| call.host != id);
        self.agents.retain(|agent| agent.host != id);
        self.cursor.take_if(|cursor| cursor.host == id);
        if id == self.target.host {
            self.detail = None;
            self.logs.clear();
        }
        self.add_source(&hosts[id], hosts);
        self.sort_events(hosts);
    }

    fn add_source(&mut self, host: &Host, hosts: &Hosts) {
        match self.view {
            View::Help | View::Hosts => return,
            View::Servers | View::Detail | View::Logs if host.id != self.target.host => return,
            _ => drop(self.sources.insert(host.id, Source::default())),
        }
        // What the snapshot holds can be read even while the link is down.
        if matches!(self.view, View::Events | View::Evictions) {
            let wanted = host.snapshot.events.iter().filter(|event| self.kind().is_none_or(|kind| event.kind == kind));
            let events = wanted.map(|event| Event::clone(event)).collect();
            self.add_events(host.id.with(events), Direction::Newer, hosts);
        }
    }

    fn kind(&self) -> Option<EventKind> {
        (self.view == View::Evictions).then_some(EventKind::Evicted)
    }

    /// Returns the queries that are due now. A host that is slow to answer delays no other.
    pub fn queries(&mut self, hosts: &Hosts) -> Vec<Job> {
        let is_near_oldest = !self.events.is_empty() && self.selected(hosts) < READ_AHEAD;
        let mut jobs = Vec::new();
        for host in hosts.live() {
            let Some(source) = self.sources.get(&host.id).filter(|source| source.asking.is_none()) else { continue };
            let direction = if is_near_oldest && source.has_older(hosts) { Direction::Older } else { Direction::Newer };
            let is_due = source.asked.is_none_or(|asked| hosts.elapsed.saturating_sub(asked) >= POLL_EVERY);
            if direction == Direction::Newer && !is_due {
                continue;
            }
            let Some(query) = self.query(source, direction) else { continue };
            self.last_ticket += 1;
            let source = self.sources.entry(host.id).or_default();
            source.asking = Some((self.last_ticket, direction));
            source.asked = Some(hosts.elapsed);
            jobs.push(Job::Query { ticket: self.last_ticket, command: host.id.with(query.into()) });
        }
        jobs
    }

    fn query(&self, source: &Source, direction: Direction) -> Option<Query> {
        let target = self.target.item.clone();
        let events = EventQuery { kind: self.kind(), limit: EVENTS_A_PAGE, ..EventQuery::default() };
        let held = &source.event_numbers;
        Some(match (self.view, direction) {
            (View::Help | View::Hosts, _) => return None,
            (View::Servers, _) if target == InstanceKey::default() => return None,
            (View::Servers | View::Detail, _) => Query::Detail { target },
            (View::Logs, _) => Query::Logs { target, after: self.logs.back().map(|line| line.seq) },
            (View::Calls, _) => Query::Calls,
            (View::Agents, _) => Query::Agents,
            (_, Direction::Newer) => Query::Events(EventQuery { after: held.back().copied(), ..events }),
            (_, Direction::Older) => Query::Events(EventQuery { before: held.front().copied(), ..events }),
        })
    }

    pub fn receive(&mut self, ticket: u64, On { host, item: answer }: On<Answer>, hosts: &Hosts) {
        let Some(source) = self.sources.get_mut(&host) else { return };
        let Some((_, direction)) = source.asking.take_if(|(asked, _)| *asked == ticket) else { return };
        source.status = Some(answer.as_ref().map(drop).map_err(|failure| failure.lines.join(" ")));
        match answer {
            Ok(Reply::Detail(detail)) => self.detail = Some(detail),
            Ok(Reply::Agents(agents)) => {
                replace_hosts_part(&mut self.agents, host, agents);
                self.agents.sort_by_key(|agent| agent.host);
            }
            Ok(Reply::Calls(calls)) => {
                replace_hosts_part(&mut self.calls, host, calls);
                self.calls.sort_by_key(|call| (call.host, call.id));
            }
            Ok(Reply::Logs(lines)) => {
                self.logs.extend(lines);
                self.logs.drain(..self.logs.len().saturating_sub(MAX_LOG_LINES));
            }
            Ok(Reply::Events(events)) if events.is_empty() => source.has_oldest |= direction == Direction::Older,
            Ok(Reply::Events(events)) => {
                self.add_events(host.with(events), direction, hosts);
                self.sort_events(hosts);
            }
            _ => {}
        }
    }

    fn add_events(&mut self, On { host, item: mut events }: On<Vec<Event>>, direction: Direction, hosts: &Hosts) {
        let bound = events_a_host(hosts);
        let held = &mut self.sources.entry(host).or_default().event_numbers;
        if direction == Direction::Older {
            events.drain(..events.len().saturating_sub(bound.saturating_sub(held.len())));
            events.iter().rev().for_each(|event| held.push_front(event.seq));
        } else {
            held.extend(events.iter().map(|event| event.seq));
        }
        let on_our_clock = |event: Event| host.with(Event { at: hosts[host].our_time(event.at), ..event });
        self.events.extend(events.into_iter().map(on_our_clock));
        if let Some(newest_dropped) = held.drain(..held.len().saturating_sub(bound)).max() {
            self.events.retain(|event| event.host != host || event.seq > newest_dropped);
        }
    }

    fn sort_events(&mut self, hosts: &Hosts) {
        if hosts.count() == 1 {
            // Numbers keep their order even if the clock steps back.
            self.events.sort_by_key(|event| event.seq);
        } else {
            self.events.sort_by_key(|event| (event.at, event.host, event.seq));
        }
    }

    /// Whether some host has older events than there is room for.
    pub fn is_full(&self, hosts: &Hosts) -> bool {
        self.sources.values().any(|source| source.event_numbers.len() >= events_a_host(hosts))
    }

    /// Says how asking went. It is a success if any host has answered, and `None` while all may still do so.
    pub fn status(&self) -> Option<&Result<(), String>> {
        self.sources.values().filter_map(|source| source.status.as_ref()).max_by_key(|status| status.is_ok())
    }

    pub fn is_unreachable(&self, hosts: &Hosts) -> bool {
        self.sources.keys().all(|id| hosts[*id].is_lost())
    }

    /// Lists the hosts whose part of the view is missing or out of date.
    pub fn missing_hosts(&self, hosts: &Hosts) -> Vec<HostId> {
        let is_missing = |id: HostId, source: &Source| hosts[id].is_lost() || matches!(source.status, Some(Err(_)));
        self.sources.iter().filter(|(id, source)| is_missing(**id, source)).map(|(id, _)| *id).collect()
    }

    /// Returns the ids of the listed items. Those of one host are in ascending order.
    fn ids(&self, hosts: &Hosts) -> Vec<On<u64>> {
        match self.view {
            View::Logs => self.listed_logs().iter().map(|line| self.target.host.with(line.seq)).collect(),
            View::Calls => self.listed_calls(hosts).iter().map(|call| call.host.with(call.id)).collect(),
            View::Agents => self.listed_agents(hosts).iter().zip(0..).map(|(agent, n)| agent.host.with(n)).collect(),
            View::Hosts => self.listed_hosts(hosts).iter().map(|host| host.id.with(0)).collect(),
            _ => self.listed_events(hosts).iter().map(|line| line.host.with(line.event.seq)).collect(),
        }
    }

    fn follows(&self) -> bool {
        matches!(self.view, View::Logs | View::Events | View::Evictions)
    }

    /// If the selected item is gone, the next one of its host is selected, or else the last.
    fn position(&self, ids: &[On<u64>]) -> usize {
        let last = ids.len().saturating_sub(1);
        let Some(cursor) = &self.cursor else { return if self.follows() { last } else { 0 } };
        let is_of_host = |id: &On<u64>| id.host == cursor.host;
        let next = ids.iter().position(|id| is_of_host(id) && id.item >= cursor.item);
        next.or_else(|| ids.iter().rposition(is_of_host)).unwrap_or(last)
    }

    /// Returns the index of the selected item among those listed.
    pub fn selected(&self, hosts: &Hosts) -> usize {
        self.position(&self.ids(hosts))
    }

    pub fn go(&mut self, motion: Motion, page: usize, hosts: &Hosts) {
        let ids = self.ids(hosts);
        let index = motion.apply(self.position(&ids), ids.len(), page);
        let at_end = self.follows() && index + 1 == ids.len();
        self.cursor = if at_end { None } else { ids.get(index).cloned() };
    }
}

impl Source {
    fn has_older(&self, hosts: &Hosts) -> bool {
        !self.has_oldest && (1..events_a_host(hosts)).contains(&self.event_numbers.len()) && self.status == Some(Ok(()))
    }
}

fn events_a_host(hosts: &Hosts) -> usize {
    (MAX_EVENTS / hosts.count()).max(RECENT_EVENTS)
}

/// Puts one host's new answer in place of its last, in a list that spans the hosts.
fn replace_hosts_part<T>(list: &mut Vec<On<T>>, host: HostId, items: Vec<T>) {
    list.retain(|item| item.host != host);
    list.extend(items.into_iter().map(|item| host.with(item)));
}
