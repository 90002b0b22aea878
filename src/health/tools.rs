//! What is remembered of each tool of one instance.

use foldhash::HashMap;

use super::blame::Callers;
use super::latency::Latency;
use super::symptoms::Symptoms;
use super::tally::Tally;
use crate::model::{AgentName, Moment, ToolName};

/// Agents choose tools' names, so past this number a new tool takes the place of an old one.
pub const MAX_TOOLS: usize = 256;
/// A tool counts the errors of this many agents apart. Those that erred longest ago give way.
pub const MAX_ERRING_AGENTS: usize = 8;

#[derive(Debug, Default)]
pub struct Tool {
    pub last_called: Moment,
    pub tally: Tally,
    pub callers: Callers,
    pub erring_agents: Vec<(AgentName, Tally)>,
    pub latency: Latency,
    /// This counts its errors among the server's errors in a row, if the server's run has the number `server_run`.
    pub errors_in_server_run: u32,
    pub server_run: u64,
}

#[derive(Debug, Default)]
pub struct Tools {
    pub named: HashMap<ToolName, Tool>,
    /// Requests that call no tool, such as `resources/read`, are counted together.
    pub other_requests: Tool,
}

impl Tools {
    pub fn get(&self, name: Option<&ToolName>) -> Option<&Tool> {
        name.map_or(Some(&self.other_requests), |name| self.named.get(name))
    }

    pub fn get_or_add(&mut self, name: Option<&ToolName>, symptoms: &Symptoms) -> &mut Tool {
        let Some(name) = name else { return &mut self.other_requests };
        if self.named.len() >= MAX_TOOLS && !self.named.contains_key(name) {
            self.forget_one(symptoms);
        }
        self.named.entry(name.clone()).or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Option<&ToolName>, &Tool)> {
        self.named.iter().map(|(name, tool)| (Some(name), tool)).chain([(None, &self.other_requests)])
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Option<&ToolName>, &mut Tool)> {
        self.named.iter_mut().map(|(name, tool)| (Some(name), tool)).chain([(None, &mut self.other_requests)])
    }

    /// Tools with a symptom stay, and are too few to fill the table. A flood of made-up names pushes out its own
    /// kind before any tool whose usual time is known.
    fn forget_one(&mut self, symptoms: &Symptoms) {
        let has_symptom = |name| symptoms.active.iter().any(|active| active.symptom.tool.as_ref() == Some(name));
        let rank = |tool: &Tool| (tool.latency.knows_usual(), tool.last_called);
        let mut least: Option<(&ToolName, &Tool)> = None;
        for (name, tool) in &self.named {
            if least.is_none_or(|(_, other)| rank(tool) < rank(other)) && !has_symptom(name) {
                least = Some((name, tool));
            }
        }
        if let Some(name) = least.map(|(name, _)| name.clone()) {
            self.named.remove(&name);
        }
    }
}
