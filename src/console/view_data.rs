//! Holds what a view shows beyond the snapshots. It asks each host one query at a time, and merges their answers.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use chrono::{DateTime, Utc};

use super::app::{Job, View};
use super::filter::Filter;
use super::hosts::{Host, HostId, Hosts, On, replace_hosts_part};
use super::records::{Reading, Records};
use crate::model::{AgentName, InstanceKey, ServerName, ToolName};
use crate::snapshot::{
    AgentView, Answer, CallView, Detail, Event, EventKind, EventQuery, LogLine, PastCall, Query, RECENT_EVENTS, Reply,
};

const POLL_EVERY: Duration = Duration::from_millis(900);
/// A frame's time is in whole milliseconds, and the events of that millisecond belong to it.
const LAST_MILLISECOND: Duration = Duration::from_micros(999);
const EVENTS_A_PAGE: usize = 500;
/// The hosts share this equally, but each keeps at least what its snapshot has.
pub const MAX_EVENTS: usize = 10_000;
const MAX_LOG_LINES: usize = 5_000;
/// Older events and calls are fetched when the cursor is this near the oldest one held.
const READ_AHEAD: usize = 100;

/// Says what a view was opened on. A view that is opened as a tab is about everything.
#[derive(Clone, Default)]
pub struct Subject {
    pub host: Option<HostId>,
    pub server: Option<ServerName>,
    pub agent: Option<AgentName>,
    pub tool: Option<ToolName>,
    pub is_failed_only: bool,
    pub call: Option<PastCall>,
    pub incident: Option<u64>,
}

/// These outlast the view in which they were chosen. Each number is a place in a list that goes round.
#[derive(Clone, Copy)]
pub struct Choices {
    pub chart_window: usize,
    pub uptime_window: usize,
    pub charts_whole_fleet: bool,
    pub agent_order: usize,
    pub inverts_agents: bool,
}

impl Default for Choices {
    /// Charts begin with an hour, and uptime with a day.
    fn default() -> Self {
        Self { chart_window: 1, uptime_window: 2, charts_whole_fleet: false, agent_order: 0, inverts_agents: false }
    }
}

#[derive(Default)]
pub struct ViewData {
    pub target: On<InstanceKey>,
    pub subject: Subject,
    pub filter: Filter,
    pub choices: Choices,
    pub records: Records,
    /// Drawing notes here how many bars a chart has room for.
    pub chart_steps: Cell<usize>,
    pub detail: Option<Box<Detail>>,
    pub logs: VecDeque<LogLine>,
    /// These are oldest first, and their times are on our clock.
    pub events: Vec<On<Event>>,
    pub calls: Vec<On<CallView>>,
    pub agents: Vec<On<AgentView>>,
    /// This is the id of the selected item. While it is `None`, a log or a history follows its newest line.
    pub cursor: Option<On<u64>>,
    pub shows_repeats: bool,
    pub view: View,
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
    pub fn open(&mut self, view: View, target: On<InstanceKey>, subject: Subject, hosts: &Hosts) {
        let Self { choices, records, chart_steps, last_ticket, .. } = std::mem::take(self);
        let records = records.cleared();
        *self = Self { view, target, subject, choices, records, chart_steps, last_ticket, ..Self::default() };
        hosts.iter().for_each(|host| self.add_source(host, hosts));
        self.sort_events(hosts);
    }

    pub fn has_target(&self) -> bool {
        self.target.item != InstanceKey::default()
    }

    pub fn concerns(&self, id: HostId) -> bool {
        self.subject.host.is_none_or(|host| host == id) && (!self.has_target() || self.target.host == id)
    }

    /// Forgets all that was of another time.
    pub fn restart_sources(&mut self, hosts: &Hosts) {
        hosts.iter().for_each(|host| self.forget(host.id));
        hosts.iter().for_each(|host| self.add_source(host, hosts));
        self.sort_events(hosts);
    }

    /// Forgets what one host has answered, and asks it afresh.
    pub fn restart_source(&mut self, id: HostId, hosts: &Hosts) {
        self.forget(id);
        self.add_source(&hosts[id], hosts);
        self.sort_events(hosts);
    }

    fn forget(&mut self, id: HostId) {
        self.sources.remove(&id);
        self.events.retain(|event| event.host != id);
        self.calls.retain(|call| call.host != id);
        self.agents.retain(|agent| agent.host != id);
        if matches!(self.view, View::Logs | View::Calls | View::Events | View::Evictions) {
            self.cursor.take_if(|cursor| cursor.host == id);
        }
        if id == self.target.host {
            self.detail = None;
            self.logs.clear();
        }
    }

    fn add_source(&mut self, host: &Host, hosts: &Hosts) {
        if !self.concerns(host.id) || host.is_awaited || host.no_record.is_some() {
            return;
        }
        match (self.view, hosts.past) {
            (View::Events | View::Evictions, _)
            | (View::Servers | View::Detail | View::Tools | View::Logs | View::Calls | View::Agents, None) => {
                self.sources.insert(host.id, Source::default());
            }
            // A frame holds only the last lines of each log.
            (View::Logs, Some(_)) => {
                let rows = host.snapshot.servers.iter().filter(|row| self.target.covers(&row.key));
                self.logs = rows.flat_map(|row| row.log_tail.iter().cloned()).collect();
                self.logs.make_contiguous().sort_by_key(|line| line.seq);
            }
            _ => {}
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
            let until = hosts.past.map(|at| host.its_time(at) + LAST_MILLISECOND);
            let Some(query) = self.query(source, direction, until) else { continue };
            self.last_ticket += 1;
            let source = self.sources.entry(host.id).or_default();
            source.asking = Some((self.last_ticket, direction));
            source.asked = Some(hosts.elapsed);
            jobs.push(Job::Query { ticket: self.last_ticket, command: host.id.with(query.into()) });
        }
        jobs.extend(self.history_queries(hosts));
        jobs
    }

    fn history_queries(&mut self, hosts: &Hosts) -> Vec<Job> {
        let nears_oldest = self.view == View::Calls && self.below_selected(hosts) < READ_AHEAD;
        let reading = Reading { follows_newest: !self.is_on_finished_call(), nears_oldest };
        let mut jobs = Vec::new();
        for host in hosts.live() {
            let ticket = self.last_ticket + 1;
            let Some(question) = self.question(host, hosts) else { continue };
            let Some(query) = self.records.ask(question, reading, host.id.with(ticket), hosts) else { continue };
            self.last_ticket = ticket;
            jobs.push(Job::Query { ticket, command: host.id.with(query.into()) });
        }
        jobs
    }

    fn query(&self, source: &Source, direction: Direction, until: Option<DateTime<Utc>>) -> Option<Query> {
        let target = self.target.item.clone();
        let events = EventQuery { kind: self.kind(), until, limit: EVENTS_A_PAGE, ..EventQuery::default() };
        let held = &source.event_numbers;
        Some(match (self.view, direction) {
            (View::Servers, _) if !self.has_target() => return None,
            (View::Servers | View::Detail | View::Tools, _) => Query::Detail { target },
            (View::Logs, _) => Query::Logs { target, after: self.logs.back().map(|line| line.seq) },
            (View::Calls, _) => Query::Calls,
            (View::Agents, _) => Query::Agents,
            (_, Direction::Newer) => Query::Events(EventQuery { after: held.back().copied(), ..events }),
            (_, Direction::Older) => Query::Events(EventQuery { before: held.front().copied(), ..events }),
        })
    }

    pub fn receive(&mut self, ticket: u64, On { host, item: answer }: On<Answer>, hosts: &Hosts) {
        if self.records.expects(host.with(ticket)) {
            return self.records.receive(host.with(answer), hosts);
        }
        let Some(source) = self.sources.get_mut(&host) else { return };
        let Some((_, direction)) = source.asking.take_if(|(asked, _)| *asked == ticket) else { return };
        source.status = Some(answer.as_ref().map(drop).map_err(|failure| failure.lines.join(" ")));
        match answer {
            Ok(Reply::Detail(detail)) => self.detail = Some(detail),
            Ok(Reply::Agents(agents)) => replace_hosts_part(&mut self.agents, host, agents),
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

    pub fn has_answered(&self, id: HostId) -> bool {
        self.sources.get(&id).is_some_and(|source| source.status == Some(Ok(())))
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
