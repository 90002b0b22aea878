//! Holds in memory the words of recent errors that may be shown and not stored.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;

use crate::model::{AgentName, ErrorText};

const MAX_ERRORS: usize = 5000;
/// One agent's flood must leave room for the errors of others.
const MAX_ERRORS_OF_AN_AGENT: usize = 2000;

#[derive(Debug, Default)]
pub struct ShownErrors {
    by_call: BTreeMap<u64, (AgentName, ErrorText)>,
    calls_of_agents: HashMap<AgentName, VecDeque<u64>>,
}

impl ShownErrors {
    pub fn add(&mut self, call: u64, agent: &AgentName, error: &ErrorText) {
        self.by_call.insert(call, (agent.clone(), error.clone()));
        let own = self.calls_of_agents.entry(agent.clone()).or_default();
        own.push_back(call);
        if own.len() > MAX_ERRORS_OF_AN_AGENT {
            self.forget_oldest_of(agent);
        } else if self.by_call.len() > MAX_ERRORS
            && let Some((oldest, _)) = self.by_call.values().next()
        {
            self.forget_oldest_of(&oldest.clone());
        }
    }

    pub fn get(&self, call: u64) -> Option<&ErrorText> {
        self.by_call.get(&call).map(|(_, error)| error)
    }

    fn forget_oldest_of(&mut self, agent: &AgentName) {
        let Some(own) = self.calls_of_agents.get_mut(agent) else { return };
        if let Some(call) = own.pop_front() {
            self.by_call.remove(&call);
        }
        if own.is_empty() {
            self.calls_of_agents.remove(agent);
        }
    }
}
