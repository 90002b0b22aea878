//! Judges what agents get from each server, and begins and ends every symptom.
//!
//! There is no I/O here and no clock. The path of a call only leaves a record with `called`. The caller must call
//! `judge` about once a second and at `next_deadline`, and must record the events that it gives.

mod blame;
mod canary;
mod errors;
mod fingerprint;
mod input;
mod instance;
mod latency;
mod resources;
mod saved;
mod shared_cause;
mod symptoms;
mod tally;
#[cfg(test)]
mod tests;
mod tools;
mod trouble;
mod usual;
mod waits;

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;

pub use self::input::*;
use self::instance::Instance;
pub use self::saved::SavedMonitor;
use self::shared_cause::SharedCauses;
pub use self::usual::UsualTimes;
use crate::config::{self, Config, Scope};
use crate::model::{AgentName, InstanceKey, Moment, ServerName, Text, ToolName};
use crate::snapshot::{AgentSymptom, Event, Fleet, Row, SymptomKind};

/// When this many records wait, they are read without waiting for `judge`.
const MAX_UNREAD_CALLS: usize = 1024;

/// Watches the health of the whole fleet.
#[derive(Debug, Default)]
pub struct Monitor {
    servers: BTreeMap<Arc<str>, Arc<config::Server>>,
    instances: HashMap<InstanceKey, Instance>,
    /// These belong to instances that do not exist at present.
    absent: UsualTimes,
    unread_calls: Vec<FinishedCall>,
    shared_causes: SharedCauses,
    next_deadline: Option<Moment>,
    /// This counts the calls of `judge`. An instance that the latest did not see no longer exists.
    round: u64,
}

impl Monitor {
    pub fn configure(&mut self, now: Moment, config: &Config) {
        self.read_calls();
        self.servers = config.servers.clone();
        self.absent.retain_servers(|name| config.servers.contains_key(name));
        for (key, instance) in &mut self.instances {
            if let Some(settings) = self.servers.get(key.server.as_str()) {
                instance.configure(now, settings.clone());
            }
        }
    }

    /// Takes the record of an agent's call. The canary's calls go to `canary_finished` instead.
    pub fn called(&mut self, call: FinishedCall) {
        self.unread_calls.push(call);
        if self.unread_calls.len() >= MAX_UNREAD_CALLS {
            self.read_calls();
        }
    }

    /// Returns true if the error that was just given to `called` must be kept from the breaker, because the tool
    /// fails for that agent alone.
    pub fn spares_breaker(&mut self, key: &InstanceKey, tool: Option<&ToolName>) -> bool {
        if !self.servers.get(key.server.as_str()).is_some_and(|settings| settings.breaker.count_tool_errors) {
            return false;
        }
        self.read_calls();
        let tool = self.instances.get(key).and_then(|instance| instance.tools.get(tool));
        tool.is_some_and(|tool| tool.callers.blamed().is_some())
    }

    pub fn canary_finished(&mut self, now: Moment, key: &InstanceKey, result: CanaryResult) {
        self.read_calls();
        if let Some(instance) = self.instance(key) {
            instance.canary_finished(now, result);
        }
    }

    pub fn sampled(&mut self, now: Moment, key: &InstanceKey, sample: Measurement) {
        if let Some(instance) = self.instance(key) {
            instance.resources.add(now, sample, instance.settings.health.window);
        }
    }

    /// Takes any event, and notes the trouble that it tells of.
    pub fn note(&mut self, now: Moment, event: &Event) {
        if trouble::is_trouble(event.kind)
            && let Some(key) = event.subject()
            && let Some(instance) = self.instance(&key)
        {
            instance.note_trouble(now, event.kind);
        }
    }

    /// Ends the symptoms that rest on past calls, of one tool or of the whole server, and forgets those calls.
    pub fn reset(&mut self, now: Moment, server: &ServerName, tool: Option<&ToolName>, by: &Text) {
        self.read_calls();
        for (_, instance) in self.instances.iter_mut().filter(|(key, _)| key.server == *server) {
            instance.reset(now, tool, by);
        }
    }

    /// Judges every instance that exists, and gives the events for all that has begun or ended since the last time.
    pub fn judge<'a>(
        &mut self,
        now: Moment,
        fleet: &Fleet,
        observations: impl IntoIterator<Item = Observation<'a>>,
    ) -> Vec<Event> {
        self.read_calls();
        self.round += 1;
        self.next_deadline = None;
        for observation in observations {
            self.judge_one(now, fleet, &observation);
        }
        self.end_absent(now);
        let events = self.take_events();
        for (key, instance) in self.instances.extract_if(|_, instance| instance.last_round != self.round) {
            if self.servers.contains_key(key.server.as_str()) {
                self.absent.remember(&key, &instance);
            }
        }
        events
    }

    /// Says when a call that now waits will have waited too long.
    pub fn next_deadline(&self) -> Option<Moment> {
        self.next_deadline
    }

    /// Adds to a row what the last `judge` found.
    pub fn complete(&self, row: &mut Row) {
        let Some(instance) = self.instances.get(&row.key) else { return };
        row.symptoms = instance.symptoms.of_server();
        row.error_text = instance.error_behind_breaker(row).cloned();
        row.shared_cause = self.shared_causes.of(&row.key);
        // A released console judges by this count alone, and must not hold an agent's own errors against the server.
        if !row.has_symptom(SymptomKind::Errors) {
            row.traffic.errors_in_a_row = 0;
        }
    }

    /// Lists the symptoms of all agents, sorted by agent and then by server.
    pub fn agent_symptoms(&self) -> Vec<(AgentName, AgentSymptom)> {
        let mut found = Vec::new();
        for (key, instance) in &self.instances {
            for (agent, symptom) in instance.symptoms.of_agents() {
                found.push((agent.clone(), AgentSymptom { server: key.server.clone(), symptom }));
            }
        }
        found.sort_by_cached_key(|(agent, own)| (agent.clone(), own.server.clone(), own.symptom.since));
        found
    }

    fn read_calls(&mut self) {
        let mut calls = std::mem::take(&mut self.unread_calls);
        for call in calls.drain(..) {
            match self.instances.get_mut(&call.instance) {
                Some(instance) => instance.called(&call),
                None => self.instance(&call.instance).into_iter().for_each(|instance| instance.called(&call)),
            }
        }
        self.unread_calls = calls;
    }

    /// Finds or makes the record of an instance, unless the config allows no such instance.
    fn instance(&mut self, key: &InstanceKey) -> Option<&mut Instance> {
        let settings = self.servers.get(key.server.as_str())?;
        if !settings.enabled || (settings.scope == Scope::Shared) != key.scope.is_none() {
            return None;
        }
        Some(self.instances.entry(key.clone()).or_insert_with(|| {
            let mut instance = Instance::new(settings.clone());
            self.absent.recall(key, &mut instance);
            instance
        }))
    }

    fn judge_one(&mut self, now: Moment, fleet: &Fleet, observation: &Observation) {
        let row = observation.row;
        let round = self.round;
        let Some(instance) = self.instance(&row.key) else { return };
        instance.last_round = round;
        instance.judge(now, fleet, observation);
        let rules = instance.settings.health;
        let onsets = instance.onsets(row);
        self.shared_causes.update(&row.key, onsets, rules.window);
        let too_long_at = observation.wait.map(|wait| wait.since + rules.max_wait).filter(|at| *at > now);
        self.next_deadline = self.next_deadline.into_iter().chain(too_long_at).min();
    }

    /// Whatever was begun must be ended, even if its instance is gone.
    fn end_absent(&mut self, now: Moment) {
        for (key, instance) in self.instances.iter_mut().filter(|(_, instance)| instance.last_round != self.round) {
            let why = match self.servers.get(key.server.as_str()) {
                None => "the server was removed",
                Some(settings) if !settings.enabled => "the server was disabled",
                Some(_) => "the instance is gone",
            };
            instance.end_all(now, why);
            self.shared_causes.leave(key);
        }
    }

    fn take_events(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        for (key, instance) in &mut self.instances {
            let changes = instance.symptoms.take_changes();
            events.extend(changes.into_iter().map(|change| change.into_event(key, self.shared_causes.of(key))));
        }
        events.sort_by_key(Event::subject);
        events
    }
}
