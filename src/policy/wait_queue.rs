//! Holds the requests that wait for one instance, so that each costs about the same however many there are.

use foldhash::HashMap;

use super::call_table::CallTable;
use super::calls::TrackedCall;
use super::turns::{Turn, Turns};
use crate::model::{AgentName, Moment};

#[derive(Debug, Default)]
pub struct WaitQueue {
    calls: CallTable,
    turns: Turns<u64>,
    turn_of: HashMap<u64, Turn>,
}

impl WaitQueue {
    pub fn len(&self) -> usize {
        self.calls.len()
    }

    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    /// Goes through the calls in order of arrival.
    pub fn iter(&self) -> impl Iterator<Item = &TrackedCall> {
        self.calls.values()
    }

    pub fn get(&self, number: u64) -> Option<&TrackedCall> {
        self.calls.get(&number)
    }

    /// Gives the numbers of the calls, in the order in which they are to be served.
    pub fn in_turn(&self) -> impl Iterator<Item = u64> {
        self.turns.iter()
    }

    /// Gives the earliest deadline, and the number of its call.
    pub fn earliest(&self) -> Option<(Moment, u64)> {
        self.calls.earliest()
    }

    /// Gives the call that has to go if the queue is full and `newcomer` is to have its share of it.
    pub fn to_give_way_to(&self, newcomer: &AgentName) -> Option<u64> {
        self.turns.to_give_way_to(newcomer)
    }

    pub fn push(&mut self, call: TrackedCall) {
        self.turn_of.insert(call.number, self.turns.add(&call.request.agent, call.number));
        self.calls.insert(call);
    }

    pub fn remove(&mut self, number: u64) -> Option<TrackedCall> {
        let call = self.calls.remove(number)?;
        self.end_turn(number, false);
        Some(call)
    }

    /// Takes a call out and keeps its turn. `put_back` or `end_turn` must follow.
    pub fn take_out(&mut self, number: u64) -> Option<TrackedCall> {
        self.calls.remove(number)
    }

    pub fn put_back(&mut self, call: TrackedCall) {
        self.calls.insert(call);
    }

    pub fn end_turn(&mut self, number: u64, is_served: bool) {
        let Some(turn) = self.turn_of.remove(&number) else { return };
        self.turns.remove(turn);
        if is_served {
            self.turns.note_served(turn);
        }
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = TrackedCall> + use<> {
        std::mem::take(self).calls.take_all().into_values()
    }
}
