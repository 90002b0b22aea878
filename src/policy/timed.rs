//! Calls by their number and by their deadline, so that a call costs the same however many are in flight.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;

use super::calls::Call;
use crate::model::Moment;

#[derive(Debug, Default)]
pub struct Timed {
    calls: BTreeMap<u64, Call>,
    deadlines: BTreeSet<(Moment, u64)>,
}

impl Timed {
    pub fn insert(&mut self, call: Call) {
        self.deadlines.insert((call.deadline, call.number));
        self.calls.insert(call.number, call);
    }

    pub fn remove(&mut self, number: u64) -> Option<Call> {
        let call = self.calls.remove(&number)?;
        self.deadlines.remove(&(call.deadline, number));
        Some(call)
    }

    pub fn take_all(&mut self) -> BTreeMap<u64, Call> {
        std::mem::take(self).calls
    }

    /// The earliest deadline, and the number of its call.
    pub fn soonest(&self) -> Option<(Moment, u64)> {
        self.deadlines.first().copied()
    }
}

impl Deref for Timed {
    type Target = BTreeMap<u64, Call>;

    fn deref(&self) -> &Self::Target {
        &self.calls
    }
}
