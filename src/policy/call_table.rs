//! Indexes calls by number and by deadline, so that a call costs about the same however many are in flight.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;

use super::calls::TrackedCall;
use crate::model::Moment;

/// To change a call's deadline, remove the call and insert it again.
#[derive(Debug, Default)]
pub struct CallTable {
    calls: BTreeMap<u64, TrackedCall>,
    deadlines: BTreeSet<(Moment, u64)>,
}

impl CallTable {
    pub fn insert(&mut self, call: TrackedCall) {
        self.deadlines.insert((call.deadline, call.number));
        self.calls.insert(call.number, call);
    }

    pub fn remove(&mut self, number: u64) -> Option<TrackedCall> {
        let call = self.calls.remove(&number)?;
        self.deadlines.remove(&(call.deadline, number));
        Some(call)
    }

    pub fn take_all(&mut self) -> BTreeMap<u64, TrackedCall> {
        std::mem::take(self).calls
    }

    /// Gives the earliest deadline, and the number of its call.
    pub fn earliest(&self) -> Option<(Moment, u64)> {
        self.deadlines.first().copied()
    }
}

impl Deref for CallTable {
    type Target = BTreeMap<u64, TrackedCall>;

    fn deref(&self) -> &Self::Target {
        &self.calls
    }
}
