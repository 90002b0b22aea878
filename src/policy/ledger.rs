//! What instances weigh, and in which order they make room.

use super::instance::{Instance, Phase};
use super::lifecycle::Departure;
use super::{Context, InstanceId};
use crate::config::{Caps, Scope};
use crate::model::{Moment, units};
use crate::snapshot::EvictionReason;

/// A count of trees and their memory, against the caps.
#[derive(Clone, Copy, Debug)]
pub struct Ledger {
    caps: Caps,
    trees: usize,
    bytes: u64,
}

impl Ledger {
    pub fn new(caps: Caps) -> Self {
        Self { caps, trees: 0, bytes: 0 }
    }

    pub fn add(&mut self, weight: u64) {
        self.trees += 1;
        self.bytes = self.bytes.saturating_add(weight);
    }

    pub fn remove(&mut self, weight: u64) {
        self.trees = self.trees.saturating_sub(1);
        self.bytes = self.bytes.saturating_sub(weight);
    }

    /// The same count, with no bound on memory.
    pub fn weightless(&self) -> Self {
        Self { caps: Caps { memory: None, ..self.caps }, ..*self }
    }

    pub fn has_room_for(&self, weight: u64) -> bool {
        let mut grown = *self;
        grown.add(weight);
        grown.within_bounds(0)
    }

    /// One tree may always run, however large.
    pub fn within_bounds(&self, discount: u64) -> bool {
        let memory_fits = self.caps.memory.is_none_or(|cap| self.bytes.saturating_sub(discount) <= cap);
        self.trees <= self.caps.servers && (memory_fits || self.trees <= 1)
    }
}

/// An instance that could make room.
#[derive(Clone, Copy, Debug)]
pub struct Occupant {
    pub id: InstanceId,
    pub weight: u64,
    pub idle: bool,
    pub draining: bool,
    /// The lowest goes first.
    pub rank: Rank,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    busy: bool,
    /// A drain is not moved from one server to another as their calls end.
    serving: bool,
    /// It may hold a connected agent's state.
    private: bool,
    /// Tasks and questions can last long, so a drain is unlikely to free it soon.
    leased: bool,
    unused_since: Moment,
    id: InstanceId,
}

impl Instance {
    pub fn unused_since(&self) -> Moment {
        self.last_used.max(self.history.linked).unwrap_or(self.since)
    }

    pub fn is_idle(&self) -> bool {
        let unwanted = self.work.waiting.is_empty() || self.yielding;
        self.phase == Phase::Ready && self.departure.is_none() && self.in_flight() == 0 && unwanted
    }

    pub fn weight_measured(&self) -> u64 {
        self.size.measured.max(self.settings.memory).unwrap_or(0)
    }

    /// Until its size has settled it counts as what it weighed before, or failing that as `assumed`.
    pub fn weight(&self, assumed: u64) -> u64 {
        let expected = self.size.known.or(self.settings.memory).unwrap_or(assumed);
        self.weight_measured().max(if self.size.settled { 0 } else { expected })
    }

    /// A size that it once grew to must not keep it from starting for good.
    pub fn doubt_known_size(&mut self, now: Moment) {
        let last_ran = self.last_used.max(self.history.linked);
        if last_ran.is_none_or(|at| at + self.settings.breaker.cooldown <= now) {
            self.size.known = None;
        }
    }

    pub fn as_victim(&self, assumed: u64) -> Option<Occupant> {
        if self.settings.pinned || self.tree.is_none() || !self.alive() {
            return None;
        }
        // A hung start or reconnect that nobody waits for must not keep a slot from a call.
        let unattended = self.phase != Phase::Dying && self.work.waiting.is_empty() && self.in_flight() == 0;
        let idle = self.is_idle() || unattended && self.departure.is_none() && self.work.errands.is_empty();
        let rank = Rank {
            busy: !idle,
            serving: !self.yielding && self.departure.is_none(),
            private: self.connected && self.settings.scope == Scope::Client,
            leased: !self.work.leases.is_empty(),
            unused_since: if self.phase == Phase::Starting { self.since } else { self.unused_since() },
            id: self.id,
        };
        Some(Occupant { id: self.id, weight: self.weight(assumed), idle, draining: self.yielding, rank })
    }

    pub fn measured(&mut self, cx: &mut Context, bytes: u64) {
        if self.tree.is_none() || !self.alive() {
            return;
        }
        self.size.measured = Some(bytes);
        if self.phase == Phase::Ready {
            (self.size.settled, self.size.known) = (true, Some(bytes));
        }
        cx.fleet_changed = true;
        if let Some(limit) = self.settings.memory_limit.filter(|&limit| bytes > limit) {
            let detail = format!("it uses {}, over its memory_limit of {}", units::size(bytes), units::size(limit));
            self.history.last_error = Some(detail.as_str().into());
            // Its next life starts small again.
            self.size.known = None;
            self.depart(Departure::eviction(EvictionReason::OverLimit, detail));
        }
    }
}
