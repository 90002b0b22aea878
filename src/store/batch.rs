//! Changes that are not on disk yet.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::Loaded;
use crate::history::Records;
use crate::snapshot::{AgentHold, Event, EventQuery, Hold};

/// Past this, the oldest are lost. Holds and catalogs replace their earlier selves, so none of them ever is.
pub const MAX_UNSAVED_EVENTS: usize = 10_000;

#[derive(Default)]
pub struct Batch {
    pub events: VecDeque<Arc<Event>>,
    pub lost_events: u64,
    pub holds: Option<Vec<Hold>>,
    pub agent_holds: Option<Vec<AgentHold>>,
    /// A catalog of `None` is to be deleted.
    pub catalogs: BTreeMap<String, Option<Vec<u8>>>,
    /// This holds each server's last good start and its pin. A record of `None` is to be deleted.
    pub known_good: BTreeMap<String, Option<String>>,
    pub records: Records,
}

impl Batch {
    /// Gives the part of a file that is in force, and is not history.
    pub fn standing_in(loaded: &Loaded) -> Self {
        Self {
            holds: Some(loaded.holds.clone()),
            agent_holds: Some(loaded.agent_holds.clone()),
            known_good: loaded.known_good.iter().map(|(server, json)| (server.clone(), Some(json.clone()))).collect(),
            ..Self::default()
        }
    }

    /// Takes the same part out of a batch.
    pub fn take_standing(&mut self) -> Self {
        Self {
            holds: self.holds.take(),
            agent_holds: self.agent_holds.take(),
            known_good: std::mem::take(&mut self.known_good),
            ..Self::default()
        }
    }

    pub fn is_empty(&self) -> bool {
        !self.is_urgent() && self.records.is_empty()
    }

    /// Records come all the time, so they wait longer than the rest for others to share their transaction.
    pub fn is_urgent(&self) -> bool {
        !self.events.is_empty()
            || self.holds.is_some()
            || self.agent_holds.is_some()
            || !self.catalogs.is_empty()
            || !self.known_good.is_empty()
    }

    pub fn add_event(&mut self, event: Arc<Event>) {
        if self.events.len() >= MAX_UNSAVED_EVENTS {
            self.events.pop_front();
            self.lost_events += 1;
        }
        self.events.push_back(event);
    }

    pub fn absorb(&mut self, newer: Self) {
        newer.events.into_iter().for_each(|event| self.add_event(event));
        self.lost_events += newer.lost_events;
        self.holds = newer.holds.or(self.holds.take());
        self.agent_holds = newer.agent_holds.or(self.agent_holds.take());
        self.catalogs.extend(newer.catalogs);
        self.known_good.extend(newer.known_good);
        self.records.absorb(newer.records);
    }

    /// Adds the unsaved events to the database's answer to a query.
    pub fn complete(&self, query: &EventQuery, mut saved: Vec<Event>) -> Vec<Event> {
        saved.extend(self.events.iter().filter(|event| matches(query, event)).map(|event| Event::clone(event)));
        match query.after {
            Some(_) => saved.truncate(query.limit),
            None => drop(saved.drain(..saved.len().saturating_sub(query.limit))),
        }
        saved
    }
}

fn matches(query: &EventQuery, event: &Event) -> bool {
    (query.server.is_none() || query.server == event.server)
        && query.kind.is_none_or(|kind| event.kind == kind)
        && query.since.is_none_or(|since| event.at >= since)
        && (query.kinds.is_empty() || query.kinds.contains(&event.kind))
        && query.until.is_none_or(|until| event.at <= until)
        && query.after.is_none_or(|after| event.seq > after)
        && query.before.is_none_or(|before| event.seq < before)
}
