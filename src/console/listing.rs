//! Chooses the items that each view lists, by its filter. A filter also finds an item by the name of its host.

use std::cmp::Reverse;

use super::hosts::{Host, HostId, Hosts, On};
use super::repeats::{self, Folded};
use super::view_data::{Choices, ViewData};
use crate::model::AgentName;
use crate::snapshot::{AgentTotals, AgentView, CallView, Event, Incident, LogLine, PastCall, ToolView, Uptime};

pub struct AgentOrder {
    pub name: &'static str,
    /// The agent with the greatest weight comes first, and names break ties.
    weight: fn(&AgentView) -> u64,
}

const AGENT_ORDERS: &[AgentOrder] = &[
    AgentOrder { name: "name", weight: |_| 0 },
    AgentOrder { name: "calls", weight: |agent| agent.calls },
    AgentOrder { name: "errors", weight: |agent| agent.errors },
    AgentOrder { name: "refused", weight: |agent| agent.refused },
    AgentOrder { name: "busy", weight: |agent| agent.in_flight as u64 },
    AgentOrder { name: "trouble", weight: |agent| (agent.symptoms.len() + agent.holds.len()) as u64 },
];

impl Choices {
    pub fn agent_order(&self) -> &'static AgentOrder {
        &AGENT_ORDERS[self.agent_order % AGENT_ORDERS.len()]
    }
}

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
        let (matcher, named) = (self.filter.without_names().matcher(), self.call_filter());
        let is_named = |call: &&On<CallView>| {
            !named.failed
                && named.server.as_ref().is_none_or(|server| call.instance.server == *server)
                && named.agent.as_ref().is_none_or(|agent| call.agent.is_meant_by(agent))
                && named.tool.as_ref().is_none_or(|tool| call.tool.as_ref().is_some_and(|it| it.is_meant_by(tool)))
        };
        let matches = |call: &&On<CallView>| {
            let host = name(hosts, call.host);
            matcher.matches(&[call.instance.server.as_str(), &call.agent.shown(), &call.label(), &call.stage, host])
        };
        self.calls.iter().filter(is_named).filter(matches).collect()
    }

    pub fn listed_finished_calls(&self, hosts: &Hosts) -> Vec<&On<PastCall>> {
        let matcher = self.filter.without_names().matcher();
        let matches = |call: &On<PastCall>| {
            let server = call.instance.as_ref().map_or("", |key| key.server.as_str());
            let reason = call.reason.map_or("", |reason| reason.as_str());
            let error = call.error.as_ref().map_or("", |error| error.for_operator().as_str());
            let (agent, tool, id, host) =
                (call.agent.shown(), call.label(), call.id.to_string(), name(hosts, call.host));
            matcher.matches(&[server, &agent, &tool, call.outcome.as_str(), reason, error, &id, host])
        };
        self.records.calls.iter().filter(|call| matcher.matches_all() || matches(call)).collect()
    }

    pub fn listed_agents(&self, hosts: &Hosts) -> Vec<&On<AgentView>> {
        let matcher = self.filter.matcher();
        let matches = |agent: &&On<AgentView>| {
            let symptoms: Vec<_> = agent.symptoms.iter().map(|it| it.symptom.kind.as_str()).collect();
            let (servers, symptoms) = (agent.servers.join(" "), symptoms.join(" "));
            let held = if agent.holds.is_empty() { "" } else { "held" };
            matcher.matches(&[&agent.name.shown(), &servers, &symptoms, held, name(hosts, agent.host)])
        };
        let mut agents: Vec<_> = self.agents.iter().filter(matches).collect();
        let weight = self.choices.agent_order().weight;
        agents.sort_by_key(|&agent| (Reverse(weight(agent)), &agent.item.name, agent.host));
        if self.choices.inverts_agents {
            agents.reverse();
        }
        agents
    }

    pub fn listed_past_agents(&self, hosts: &Hosts) -> Vec<&On<AgentTotals>> {
        let matcher = self.filter.matcher();
        let matches = |agent: &&On<AgentTotals>| matcher.matches(&[&agent.name.shown(), name(hosts, agent.host)]);
        self.records.agents.iter().filter(matches).collect()
    }

    pub fn selected_agent(&self, hosts: &Hosts) -> Option<On<AgentName>> {
        let index = self.selected(hosts);
        match hosts.past {
            None => self.listed_agents(hosts).get(index).map(|agent| agent.host.with(agent.name.clone())),
            Some(_) => self.listed_past_agents(hosts).get(index).map(|agent| agent.host.with(agent.name.clone())),
        }
    }

    /// The tools with most errors come first, and then the busiest.
    pub fn listed_tools(&self) -> Vec<&ToolView> {
        let matcher = self.filter.matcher();
        let tools = self.detail.iter().flat_map(|detail| &detail.tools);
        let mut tools: Vec<_> = tools.filter(|tool| matcher.matches(&[&tool.name.shown()])).collect();
        tools.sort_by_key(|tool| Reverse((tool.errors, tool.calls)));
        tools
    }

    pub fn listed_incidents(&self, hosts: &Hosts) -> Vec<&On<Incident>> {
        let matcher = self.filter.matcher();
        let matches = |incident: &On<Incident>| {
            let (cause, planned) = (incident.cause.in_full(), if incident.planned { "planned" } else { "" });
            let agents: Vec<_> = incident.agents.iter().map(|(agent, _)| agent.shown()).collect();
            let mut fields = vec![cause.as_str(), planned, name(hosts, incident.host)];
            fields.extend(incident.servers.iter().map(|server| server.as_str()));
            fields.extend(agents.iter().map(|agent| agent.as_str()));
            matcher.matches(&fields)
        };
        self.records.incidents.iter().filter(|incident| matcher.matches_all() || matches(incident)).collect()
    }

    pub fn listed_uptime(&self, hosts: &Hosts) -> Vec<&On<Uptime>> {
        let matcher = self.filter.matcher();
        let matches = |server: &&On<Uptime>| matcher.matches(&[server.name.as_str(), name(hosts, server.host)]);
        self.records.uptime.iter().filter(matches).collect()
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
