//! Orders whatever waits so that agents take turns.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use foldhash::HashMap;

use crate::model::AgentName;

/// A position in a queue, which never changes. Turns are compared field by field, and the lowest is served first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    round: u64,
    /// Within a round, the agents that had nothing else waiting go first.
    follows_own: bool,
    arrival: u64,
}

/// Each agent has at most one turn in a round. A round that has begun to be served takes no more, so nobody starves
/// however many new names arrive.
#[derive(Debug)]
pub struct Turns<T> {
    order: BTreeMap<Turn, (AgentName, T)>,
    by_agent: HashMap<AgentName, BTreeSet<Turn>>,
    served_round: u64,
    arrivals: u64,
}

impl<T> Default for Turns<T> {
    fn default() -> Self {
        Self { order: BTreeMap::new(), by_agent: HashMap::default(), served_round: 0, arrivals: 0 }
    }
}

impl<T: Copy> Turns<T> {
    /// Gives the turn that `add` would give.
    pub fn next_for(&self, agent: &AgentName) -> Turn {
        let first_round = self.order.keys().next().map_or(self.served_round, |turn| turn.round);
        let open_round = first_round + u64::from(first_round <= self.served_round);
        let own_last = self.by_agent.get(agent).and_then(BTreeSet::last);
        let round = own_last.map_or(open_round, |last| open_round.max(last.round + 1));
        Turn { round, follows_own: own_last.is_some(), arrival: self.arrivals }
    }

    pub fn add(&mut self, agent: &AgentName, item: T) -> Turn {
        let turn = self.next_for(agent);
        self.arrivals += 1;
        self.by_agent.entry(agent.clone()).or_default().insert(turn);
        self.order.insert(turn, (agent.clone(), item));
        turn
    }

    pub fn remove(&mut self, turn: Turn) {
        let Some((agent, _)) = self.order.remove(&turn) else { return };
        let Some(own) = self.by_agent.get_mut(&agent) else { return };
        own.remove(&turn);
        if own.is_empty() {
            self.by_agent.remove(&agent);
        }
    }

    /// Closes this turn's round to newcomers.
    pub fn note_served(&mut self, turn: Turn) {
        self.served_round = self.served_round.max(turn.round);
    }

    pub fn iter(&self) -> impl Iterator<Item = T> {
        self.order.values().map(|(_, item)| *item)
    }

    /// Gives the first item whose turn is after `turn`, or the very first.
    pub fn after(&self, turn: Option<Turn>) -> Option<(Turn, T)> {
        let start = turn.map_or(Bound::Unbounded, Bound::Excluded);
        self.order.range((start, Bound::Unbounded)).next().map(|(turn, (_, item))| (*turn, *item))
    }

    /// Gives the newest item of the agent that has the most, if giving it up to `newcomer` would make the shares more
    /// even.
    pub fn to_give_way_to(&self, newcomer: &AgentName) -> Option<T> {
        let own = self.by_agent.get(newcomer).map_or(0, BTreeSet::len);
        let most = self.by_agent.values().max_by_key(|turns| (turns.len(), turns.last()))?;
        if most.len() <= own + 1 {
            return None;
        }
        self.order.get(most.last()?).map(|(_, item)| *item)
    }
}
