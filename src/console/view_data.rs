//! Holds what a view shows beyond the snapshot, and keeps it fresh with one query at a time.

use std::collections::VecDeque;
use std::time::Duration;

use super::app::{Filter, View};
use super::keys::Motion;
use crate::model::{InstanceKey, Moment};
use crate::snapshot::{
    AgentView, Answer, CallView, Command, Detail, Event, EventKind, EventQuery, LogLine, Query, Reply, Snapshot,
};

const POLL_EVERY: Duration = Duration::from_millis(900);
const EVENTS_A_PAGE: usize = 500;
pub const MAX_EVENTS: usize = 10_000;
const MAX_LOG_LINES: usize = 5_000;
/// Older events are fetched when the cursor is this near the oldest one held.
const READ_AHEAD: usize = 100;

#[derive(Default)]
pub struct ViewData {
    /// This goes up with each change of view, so that an answer for a view that has been left can be dropped.
    pub epoch: u64,
    pub target: InstanceKey,
    pub filter: Filter,
    /// This is `None` until the first answer, and then says how the latest query went.
    pub status: Option<Result<(), String>>,
    pub detail: Option<Box<Detail>>,
    pub logs: VecDeque<LogLine>,
    pub events: VecDeque<Event>,
    pub calls: Vec<CallView>,
    pub agents: Vec<AgentView>,
    /// This is the id of the selected item. While it is `None`, a log or a history follows its newest line.
    pub cursor: Option<u64>,
    view: View,
    asking: Option<Direction>,
    asked: Option<Moment>,
    has_oldest: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Newer,
    Older,
}

impl ViewData {
    pub fn new(epoch: u64, view: View, target: InstanceKey, snapshot: &Snapshot) -> Self {
        let mut view_data = Self { epoch, view, target, ..Self::default() };
        // What the snapshot holds can be read even while the link is down.
        if matches!(view, View::Events | View::Evictions) {
            let wanted = snapshot.events.iter().filter(|event| view_data.kind().is_none_or(|kind| event.kind == kind));
            view_data.events = wanted.map(|event| Event::clone(event)).collect();
        }
        view_data
    }

    fn kind(&self) -> Option<EventKind> {
        (self.view == View::Evictions).then_some(EventKind::Evicted)
    }

    /// Returns the query to send now, if one is due.
    pub fn query(&mut self, now: Moment) -> Option<Command> {
        let direction = if self.wants_older() { Direction::Older } else { Direction::Newer };
        let due = direction == Direction::Older || self.asked.is_none_or(|asked| now - asked >= POLL_EVERY);
        if self.asking.is_some() || !due {
            return None;
        }
        let target = self.target.clone();
        let events = EventQuery { kind: self.kind(), limit: EVENTS_A_PAGE, ..EventQuery::default() };
        let command = match (self.view, direction) {
            (View::Servers | View::Help, _) => return None,
            (View::Detail, _) => Query::Detail { target },
            (View::Logs, _) => Query::Logs { target, after: self.logs.back().map(|line| line.seq) },
            (View::Calls, _) => Query::Calls,
            (View::Agents, _) => Query::Agents,
            (_, Direction::Newer) => Query::Events(EventQuery { after: self.events.back().map(|e| e.seq), ..events }),
            (_, Direction::Older) => Query::Events(EventQuery { before: self.events.front().map(|e| e.seq), ..events }),
        };
        self.asking = Some(direction);
        self.asked = Some(now);
        Some(command.into())
    }

    fn wants_older(&self) -> bool {
        let more = !self.has_oldest && (1..MAX_EVENTS).contains(&self.events.len());
        more && self.status == Some(Ok(())) && self.position(&self.ids()) < READ_AHEAD
    }

    pub fn receive(&mut self, answer: Answer) {
        let direction = self.asking.take();
        self.status = Some(answer.as_ref().map(drop).map_err(|failure| failure.lines.join(" ")));
        match answer {
            Ok(Reply::Detail(detail)) => self.detail = Some(detail),
            Ok(Reply::Agents(agents)) => self.agents = agents,
            Ok(Reply::Calls(calls)) => {
                self.calls = calls;
                self.calls.sort_by_key(|call| call.id);
            }
            Ok(Reply::Logs(lines)) => append(&mut self.logs, lines, MAX_LOG_LINES),
            Ok(Reply::Events(events)) if direction == Some(Direction::Older) => {
                self.has_oldest = events.is_empty();
                let room = MAX_EVENTS.saturating_sub(self.events.len());
                events.into_iter().rev().take(room).for_each(|event| self.events.push_front(event));
            }
            Ok(Reply::Events(events)) => append(&mut self.events, events, MAX_EVENTS),
            Ok(Reply::Done(_)) | Err(_) => {}
        }
    }

    pub fn listed_logs(&self) -> Vec<&LogLine> {
        self.logs.iter().filter(|line| self.filter.matches(&[&line.text])).collect()
    }

    pub fn listed_events(&self) -> Vec<&Event> {
        let matches = |event: &&Event| {
            let subject = event.subject().map(|key| key.to_string()).unwrap_or_default();
            let [reason, by] = [&event.reason, &event.by].map(|text| text.as_deref().unwrap_or_default());
            self.filter.matches(&[&subject, event.kind.as_str(), &event.message.in_full(), reason, by])
        };
        self.events.iter().filter(matches).collect()
    }

    pub fn listed_calls(&self) -> Vec<&CallView> {
        let matches = |call: &&CallView| {
            self.filter.matches(&[call.instance.server.as_str(), &call.agent.shown(), &call.label(), &call.stage])
        };
        self.calls.iter().filter(matches).collect()
    }

    pub fn listed_agents(&self) -> Vec<&AgentView> {
        self.agents
            .iter()
            .filter(|agent| self.filter.matches(&[&agent.name.shown(), &agent.servers.join(" ")]))
            .collect()
    }

    /// Returns the ids of the listed items, in ascending order.
    fn ids(&self) -> Vec<u64> {
        match self.view {
            View::Logs => self.listed_logs().iter().map(|line| line.seq).collect(),
            View::Calls => self.listed_calls().iter().map(|call| call.id).collect(),
            View::Agents => (0..self.listed_agents().len() as u64).collect(),
            _ => self.listed_events().iter().map(|event| event.seq).collect(),
        }
    }

    fn follows(&self) -> bool {
        matches!(self.view, View::Logs | View::Events | View::Evictions)
    }

    fn position(&self, ids: &[u64]) -> usize {
        let last = ids.len().saturating_sub(1);
        match self.cursor {
            Some(cursor) => ids.partition_point(|id| *id < cursor).min(last),
            None if self.follows() => last,
            None => 0,
        }
    }

    /// Returns the index of the selected item among those listed.
    pub fn selected(&self) -> usize {
        self.position(&self.ids())
    }

    pub fn go(&mut self, motion: Motion, page: usize) {
        let ids = self.ids();
        let index = motion.apply(self.position(&ids), ids.len(), page);
        let at_end = self.follows() && index + 1 == ids.len();
        self.cursor = if at_end { None } else { ids.get(index).copied() };
    }
}

fn append<T>(held: &mut VecDeque<T>, new: Vec<T>, bound: usize) {
    held.extend(new);
    held.drain(..held.len().saturating_sub(bound));
}
