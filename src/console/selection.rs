//! Keeps a list's selection on its item, while others come and go around it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use super::app::View;
use super::hosts::{Hosts, On};
use super::keys::Motion;
use super::view_data::ViewData;

/// Calls in flight have ids below this, and finished calls have ids above it.
const FIRST_FINISHED_ID: u64 = u64::MAX / 2;

/// Gives ids that rise down a list which has its newest item first.
fn newest_first(number: u64) -> u64 {
    u64::MAX - number.min(FIRST_FINISHED_ID)
}

fn id_of(name: &impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(name)
}

impl ViewData {
    /// Returns the ids of the listed items. Where items have numbers, those of one host are in ascending order.
    fn ids(&self, hosts: &Hosts) -> Vec<On<u64>> {
        let host = self.target.host;
        match self.view {
            View::Logs => self.listed_logs().iter().map(|line| host.with(line.seq)).collect(),
            View::Tools => self.listed_tools().iter().map(|tool| host.with(id_of(&tool.name))).collect(),
            View::Calls => {
                let in_flight = self.listed_calls(hosts).into_iter().map(|call| call.host.with(call.id));
                let finished = self.listed_finished_calls(hosts).into_iter();
                in_flight.chain(finished.map(|call| call.host.with(newest_first(call.seq)))).collect()
            }
            View::Agents if hosts.past.is_some() => {
                self.listed_past_agents(hosts).iter().map(|agent| agent.host.with(id_of(&agent.name))).collect()
            }
            View::Agents => self.listed_agents(hosts).iter().map(|agent| agent.host.with(id_of(&agent.name))).collect(),
            View::Incidents => {
                self.listed_incidents(hosts).iter().map(|it| it.host.with(newest_first(it.id))).collect()
            }
            View::Uptime => self.listed_uptime(hosts).iter().map(|it| it.host.with(id_of(&it.name))).collect(),
            View::Hosts => self.listed_hosts(hosts).iter().map(|host| host.id.with(0)).collect(),
            _ => self.listed_events(hosts).iter().map(|line| line.host.with(line.event.seq)).collect(),
        }
    }

    fn follows(&self) -> bool {
        matches!(self.view, View::Logs | View::Events | View::Evictions)
    }

    /// While a finished call is selected, newer ones are not fetched, so that the list stands still.
    pub fn is_on_finished_call(&self) -> bool {
        self.view == View::Calls && self.cursor.as_ref().is_some_and(|cursor| cursor.item > FIRST_FINISHED_ID)
    }

    /// If the selected item is gone, the next one of its host is selected, or else the last.
    fn position(&self, ids: &[On<u64>]) -> usize {
        let last = ids.len().saturating_sub(1);
        let Some(cursor) = &self.cursor else { return if self.follows() { last } else { 0 } };
        let is_of_host = |id: &On<u64>| id.host == cursor.host;
        let same = ids.iter().position(|id| id == cursor);
        let next = || ids.iter().position(|id| is_of_host(id) && id.item >= cursor.item);
        same.or_else(next).or_else(|| ids.iter().rposition(is_of_host)).unwrap_or(last)
    }

    /// Returns the index of the selected item among those listed.
    pub fn selected(&self, hosts: &Hosts) -> usize {
        self.position(&self.ids(hosts))
    }

    /// Returns the number of listed items that come after the selected one.
    pub fn below_selected(&self, hosts: &Hosts) -> usize {
        let ids = self.ids(hosts);
        ids.len().saturating_sub(self.position(&ids) + 1)
    }

    pub fn go(&mut self, motion: Motion, page: usize, hosts: &Hosts) {
        let ids = self.ids(hosts);
        let index = motion.apply(self.position(&ids), ids.len(), page);
        self.cursor = ids.get(index).cloned();
        if (self.follows() && index + 1 == ids.len()) || (self.is_on_finished_call() && index == 0) {
            self.cursor = None;
        }
    }

    /// Gives the id of the selected item, unless the list follows its newest line.
    pub fn selected_id(&self, hosts: &Hosts) -> Option<On<u64>> {
        let ids = self.ids(hosts);
        let is_at_rest = self.cursor.is_none() && (self.follows() || self.view == View::Calls);
        if is_at_rest { None } else { ids.get(self.position(&ids)).cloned() }
    }
}
