//! Holds what a view has read from the hosts' histories. It asks each host one question at a time.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::hosts::{Host, HostId, Hosts, On, replace_hosts_part};
use super::question::{Question, calls_a_page, share};
use crate::model::Text;
use crate::snapshot::{
    AgentTotals, Answer, CallPage, ChartStep, HistoryQuery, HistoryReply, Incident, PastCall, Reply, Timeline, Uptime,
};

/// The hosts share this equally.
pub const MAX_FINISHED_CALLS: usize = 5000;
/// A question that failed is asked again after this long.
const RETRY_AFTER: Duration = Duration::from_secs(5);

/// Every time in these is on the clock of its host.
#[derive(Default)]
pub struct Records {
    /// These are newest first, as are the incidents.
    pub calls: Vec<On<PastCall>>,
    pub incidents: Vec<On<Incident>>,
    pub agents: Vec<On<AgentTotals>>,
    pub uptime: Vec<On<Uptime>>,
    pub timeline: Option<Box<Timeline>>,
    charts: BTreeMap<HostId, Vec<ChartStep>>,
    sources: BTreeMap<HostId, Source>,
    /// This outlasts the view, so that a key that is held cannot pile questions up on a supervisor.
    asking: BTreeMap<HostId, u64>,
}

/// The state of the questions to one host.
struct Source {
    question: Question,
    page: Page,
    asked: Duration,
    status: Option<Result<(), String>>,
    /// Newer calls are sought after this one. It is `None` until the newest page has been read.
    last_seq: Option<u64>,
    has_oldest: bool,
    counted_only: u64,
    warning: Option<Text>,
}

/// Says which calls are asked for. Every other question has only the newest page.
#[derive(Clone, Copy, PartialEq)]
enum Page {
    Newest,
    After(u64),
    Before(u64),
}

/// Says which end of the finished calls the operator is at.
#[derive(Clone, Copy)]
pub struct Reading {
    pub follows_newest: bool,
    pub nears_oldest: bool,
}

impl Records {
    pub fn cleared(self) -> Self {
        Self { asking: self.asking, ..Self::default() }
    }

    /// Gives the query that is due for this host, which is then expected back with `ticket`.
    pub fn ask(
        &mut self,
        question: Question,
        reading: Reading,
        ticket: On<u64>,
        hosts: &Hosts,
    ) -> Option<HistoryQuery> {
        let id = ticket.host;
        if self.asking.contains_key(&id) {
            return None;
        }
        let page = match self.sources.get(&id) {
            Some(source) if source.question == question => self.due_page(id.with(source), reading, hosts)?,
            _ => {
                self.sources.insert(id, Source::new(question));
                Page::Newest
            }
        };
        let source = self.sources.get_mut(&id)?;
        source.page = page;
        source.asked = hosts.elapsed;
        self.asking.insert(id, ticket.item);
        let mut query = source.question.query(&hosts[id], hosts);
        match (&mut query, page) {
            (HistoryQuery::Calls(calls), Page::After(seq)) => calls.after = Some(seq),
            (HistoryQuery::Calls(calls), Page::Before(seq)) => calls.before = Some(seq),
            _ => {}
        }
        Some(query)
    }

    fn due_page(&self, source: On<&Source>, reading: Reading, hosts: &Hosts) -> Option<Page> {
        let waited = hosts.elapsed.saturating_sub(source.asked);
        if matches!(source.status, Some(Err(_))) {
            return (waited >= RETRY_AFTER).then_some(Page::Newest);
        }
        if reading.follows_newest && source.question.poll_every().is_some_and(|interval| waited >= interval) {
            return Some(source.last_seq.map_or(Page::Newest, Page::After));
        }
        let held = || self.calls.iter().filter(|call| call.host == source.host);
        let wants_older =
            reading.nears_oldest && !source.has_oldest && held().count() < share(MAX_FINISHED_CALLS, hosts);
        if wants_older { held().map(|call| call.seq).min().map(Page::Before) } else { None }
    }

    pub fn expects(&self, ticket: On<u64>) -> bool {
        self.asking.get(&ticket.host) == Some(&ticket.item)
    }

    pub fn receive(&mut self, On { host, item: answer }: On<Answer>, hosts: &Hosts) {
        self.asking.remove(&host);
        // With no source, the answer is for a view that was left.
        let Some(source) = self.sources.get_mut(&host) else { return };
        source.status = Some(answer.as_ref().map(drop).map_err(|failure| failure.lines.join(" ")));
        let Ok(Reply::History(reply)) = answer else {
            // What is held may be the answer to another question.
            self.calls.retain(|call| call.host != host);
            self.charts.remove(&host);
            return;
        };
        match reply {
            HistoryReply::Calls(page) => self.add_calls(&hosts[host], page, hosts),
            HistoryReply::Totals(agents) => {
                replace_hosts_part(&mut self.agents, host, agents);
                self.agents.sort_by_key(|agent| Reverse((agent.calls.saturating_sub(agent.ok), agent.calls)));
            }
            HistoryReply::Incidents(incidents) => {
                replace_hosts_part(&mut self.incidents, host, incidents);
                self.incidents.sort_by_key(|it| Reverse((hosts[it.host].our_time(it.from), it.id)));
            }
            HistoryReply::Uptime(servers) => {
                replace_hosts_part(&mut self.uptime, host, servers);
                self.uptime.sort_by_cached_key(|it| (worst_first(it), it.name.clone(), it.host));
            }
            HistoryReply::Timeline(timeline) => self.timeline = Some(timeline),
            HistoryReply::Chart(steps) => drop(self.charts.insert(host, steps)),
            HistoryReply::Frame(_) | HistoryReply::Export(_) => {}
        }
    }

    fn add_calls(&mut self, host: &Host, page: CallPage, hosts: &Hosts) {
        let Some(source) = self.sources.get_mut(&host.id) else { return };
        let is_full = page.calls.len() >= calls_a_page(hosts);
        match source.page {
            Page::Newest => {
                self.calls.retain(|call| call.host != host.id);
                source.counted_only = 0;
                source.has_oldest = !is_full;
                source.last_seq = Some(page.last_seq);
            }
            // Calls end faster than they are read, so the next question skips to the newest.
            Page::After(_) if is_full => source.last_seq = None,
            Page::After(_) => source.last_seq = Some(page.last_seq),
            Page::Before(_) => source.has_oldest = !is_full,
        }
        source.counted_only = source.counted_only.saturating_add(page.counted_only);
        source.warning = page.warning;
        self.calls.extend(page.calls.into_iter().map(|call| host.id.with(call)));
        if hosts.count() == 1 {
            // Numbers keep their order even if the clock steps back.
            self.calls.sort_by_key(|call| Reverse(call.seq));
        } else {
            self.calls.sort_by_key(|call| Reverse((hosts[call.host].our_time(call.at), call.host, call.seq)));
        }
        let (mut held, bound) = (0, share(MAX_FINISHED_CALLS, hosts));
        self.calls.retain(|call| {
            held += usize::from(call.host == host.id);
            call.host != host.id || held <= bound
        });
        source.has_oldest &= held <= bound;
    }

    /// Says how asking went. It is a success if any host has answered, and `None` while all may still do so.
    pub fn status(&self) -> Option<&Result<(), String>> {
        self.sources.values().filter_map(|source| source.status.as_ref()).max_by_key(|status| status.is_ok())
    }

    pub fn failed_hosts(&self) -> impl Iterator<Item = HostId> {
        self.sources.iter().filter(|(_, source)| matches!(source.status, Some(Err(_)))).map(|(id, _)| *id)
    }

    pub fn has_oldest_call(&self) -> bool {
        self.sources.values().all(|source| source.has_oldest || source.status != Some(Ok(())))
    }

    /// This many calls among those listed came in a flood, and were only counted.
    pub fn counted_only(&self) -> u64 {
        self.sources.values().map(|source| source.counted_only).fold(0, u64::saturating_add)
    }

    pub fn warning(&self) -> Option<&Text> {
        self.sources.values().find_map(|source| source.warning.as_ref())
    }

    /// Adds up the hosts' charts, which all end at the same time. A step's latency is that of its slowest host.
    pub fn chart(&self, hosts: &Hosts) -> Vec<ChartStep> {
        let mut charts = self.charts.iter();
        let Some((first, steps)) = charts.next() else { return Vec::new() };
        let on_our_clock = |step: &ChartStep| ChartStep { start: hosts[*first].our_time(step.start), ..step.clone() };
        let mut total: Vec<_> = steps.iter().map(on_our_clock).collect();
        for (_, steps) in charts {
            total.iter_mut().rev().zip(steps.iter().rev()).for_each(|(sum, step)| add_step(sum, step));
        }
        total
    }
}

impl Source {
    fn new(question: Question) -> Self {
        Self {
            question,
            page: Page::Newest,
            asked: Duration::ZERO,
            status: None,
            last_seq: None,
            has_oldest: true,
            counted_only: 0,
            warning: None,
        }
    }
}

fn worst_first(server: &Uptime) -> impl Ord + use<> {
    let unserved = server.availability().map_or(0, |share| ((1.0 - share) * 1e6) as u64);
    Reverse((unserved, server.blocked, server.at_risk))
}

fn add_step(sum: &mut ChartStep, step: &ChartStep) {
    sum.is_known |= step.is_known;
    sum.calls = sum.calls.saturating_add(step.calls);
    sum.errors = sum.errors.saturating_add(step.errors);
    sum.p95 = sum.p95.max(step.p95);
    sum.cpu_percent = [sum.cpu_percent, step.cpu_percent].into_iter().flatten().reduce(|one, other| one + other);
    sum.memory_bytes = [sum.memory_bytes, step.memory_bytes].into_iter().flatten().reduce(u64::saturating_add);
    sum.restarts = sum.restarts.saturating_add(step.restarts);
    sum.reloads = sum.reloads.saturating_add(step.reloads);
}
