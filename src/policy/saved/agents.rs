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

#[cfg(test)]
mod tests {
    use std::path::Path;

    use serde_json::Value;

    use super::*;

    /// Each `hold` in it is also a row of the database's `agent_holds`.
    const FIXTURE: &str = include_str!("../../../tests/fixtures/agents-1.json");

    #[test]
    fn the_first_saved_form_is_read_and_written_back_whole() {
        let config = crate::config::parse("agents.nightly.rate = '3/min'", Path::new("/config.toml")).unwrap();
        let mut policy = Policy::new(0);
        serde_json::from_str::<SavedAgents>(FIXTURE).unwrap().restore(&mut policy, &config);
        let saved = serde_json::to_value(SavedAgents::from(&policy.cx)).unwrap();
        assert_eq!(saved, serde_json::from_str::<Value>(FIXTURE).unwrap());
    }
}
