//! Chooses the items that each view lists, by its filter. A filter also finds an item by the name of its host.

use super::hosts::{Host, HostId, Hosts, On};
use super::repeats::{self, Folded};
use super::view_data::ViewData;
use crate::snapshot::{AgentView, CallView, Event, LogLine};

impl ViewData {
    pub fn listed_logs(&self) -> Vec<&LogLine> {
        let matcher = self.filter.matcher();
        self.logs.iter().filter(|line| matcher.matches(&[&line.text])).collect()
    }

    pub fn listed_events(&self, hosts: &Hosts) -> Vec<Folded<'_>> {
        let matcher = self.filter.matcher();
        let matches = |event: &On<Event>| {
            let subject = event.subject().map(|key| key.to_string()).unwrap_or_default();
            let [reason, by] = [&event.reason, &event.by].map(|text| text.as_deref().unwrap_or_default());
            let host = name(hosts, event.host);
            matcher.matches(&[&subject, event.kind.as_str(), &event.message.in_full(), reason, by, host])
        };
        let found = self.events.iter().filter(|event| matcher.matches_all() || matches(event));
        if self.shows_repeats {
            return found.map(|event| Folded { host: event.host, event: &event.item, count: 1 }).collect();
        }
        repeats::fold(found.rev().map(|event| (event.host, &event.item)), usize::MAX)
    }

    pub fn listed_calls(&self, hosts: &Hosts) -> Vec<&On<CallView>> {
        let matcher = self.filter.matcher();
        let matches = |call: &&On<CallView>| {
            let host = name(hosts, call.host);
            matcher.matches(&[call.instance.server.as_str(), &call.agent.shown(), &call.label(), &call.stage, host])
        };
        self.calls.iter().filter(matches).collect()
    }

    pub fn listed_agents(&self, hosts: &Hosts) -> Vec<&On<AgentView>> {
        let matcher = self.filter.matcher();
        let matches = |agent: &&On<AgentView>| {
            matcher.matches(&[&agent.name.shown(), &agent.servers.join(" "), name(hosts, agent.host)])
        };
        self.agents.iter().filter(matches).collect()
    }

    pub fn listed_hosts<'a>(&self, hosts: &'a Hosts) -> Vec<&'a Host> {
        let matcher = self.filter.matcher();
        let matches = |host: &&Host| {
            let link = if host.is_lost() { "lost" } else { "live" };
            matcher.matches(&[host.label(), link, &host.snapshot.supervisor.version])
        };
        hosts.iter().filter(matches).collect()
    }
}

fn name(hosts: &Hosts, id: HostId) -> &str {
    hosts[id].name.as_deref().unwrap_or_default()
}
