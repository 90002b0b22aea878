//! The saved form of agents' holds, and of what they have used of their rates.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::model::Moment;
use crate::policy::{Context, Policy};
use crate::snapshot::saved::SavedAgentHold;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SavedAgents {
    holds: Vec<SavedActiveAgentHold>,
    /// This says when each agent's whole rate is there to be used again.
    refilled_at: BTreeMap<String, Moment>,
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedActiveAgentHold {
    hold: SavedAgentHold,
    ends: Option<Moment>,
}

impl From<&Context> for SavedAgents {
    fn from(cx: &Context) -> Self {
        let holds = cx.agent_holds.all();
        Self {
            holds: holds.map(|held| SavedActiveAgentHold { hold: (&held.hold).into(), ends: held.ends }).collect(),
            refilled_at: cx.agents.rates().map(|(agent, at)| (agent.as_str().into(), at)).collect(),
        }
    }
}

impl SavedAgents {
    pub fn is_empty(&self) -> bool {
        self.holds.is_empty() && self.refilled_at.is_empty()
    }

    pub fn restore(self, policy: &mut Policy, config: &Config) {
        self.holds.into_iter().for_each(|held| policy.restore_agent_hold(held.hold.into(), held.ends));
        policy.cx.agents.set_limits(&config.agents);
        self.refilled_at.into_iter().for_each(|(agent, at)| policy.cx.agents.restore_rate(&agent.into(), at));
    }
}
