//! How much of the fleet's caps instances use, and the order in which they are evicted.

use super::calls::TrackedCall;
use super::instance::{Instance, Phase};
use super::lifecycle::PendingStop;
use super::{Context, InstanceId};
use crate::config::{Caps, Scope};
use crate::model::{Moment, units};
use crate::snapshot::EvictionReason;

/// Counts trees and their memory against the caps.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    caps: Caps,
    trees: usize,
    bytes: u64,
}

impl Usage {
    pub fn new(caps: Caps) -> Self {
        Self { caps, trees: 0, bytes: 0 }
    }

    pub fn add(&mut self, bytes: u64) {
        self.trees += 1;
        self.bytes = self.bytes.saturating_add(bytes);
    }

    pub fn remove(&mut self, bytes: u64) {
        self.trees = self.trees.saturating_sub(1);
        self.bytes = self.bytes.saturating_sub(bytes);
    }

    /// Gives the same usage with no cap on memory.
    pub fn without_memory_cap(&self) -> Self {
        Self { caps: Caps { memory: None, ..self.caps }, ..*self }
    }

    pub fn has_room_for(&self, bytes: u64) -> bool {
        let mut grown = *self;
        grown.add(bytes);
        grown.within_bounds(0)
    }

    /// Checks the caps as if `discount` fewer bytes were in use. One tree may always run, however large it is.
    pub fn within_bounds(&self, discount: u64) -> bool {
        let memory_fits = self.caps.memory.is_none_or(|cap| self.bytes.saturating_sub(discount) <= cap);
        self.trees <= self.caps.servers && (memory_fits || self.trees <= 1)
    }
}

/// An instance that could be evicted to make room.
#[derive(Clone, Copy, Debug)]
pub struct EvictionCandidate {
    pub id: InstanceId,
    pub bytes: u64,
    pub idle: bool,
    pub draining: bool,
    /// It is a private instance that has served no call, so even a start that no call waits for may have its room.
    pub unused: bool,
    /// The candidate with the lowest rank is evicted first.
    pub rank: Rank,
}

/// Ranks are compared field by field, and `false` is evicted before `true`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// A server that has outgrown the whole budget goes first, since evicting its neighbours would not be enough.
    within_budget: bool,
    busy: bool,
    /// It still takes new calls. This keeps a drain from moving between servers as their calls end.
    serving: bool,
    /// This is false only for a private instance that has served no call.
    wanted: bool,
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

    /// Such an instance runs only because its agent has connected.
    pub fn is_unused_private(&self) -> bool {
        self.settings.scope == Scope::Client && self.last_used.is_none()
    }

    pub fn is_idle(&self) -> bool {
        let unwanted = self.work.waiting.is_empty() || self.making_room;
        self.phase == Phase::Ready && self.pending_stop.is_none() && self.in_flight() == 0 && unwanted
    }

    /// Gives its measured size, or the `memory` in its config if that is larger.
    pub fn measured_bytes(&self) -> u64 {
        self.size.measured.max(self.settings.memory).unwrap_or(0)
    }

    /// Gives the size that plans allow for it. Until it has been measured when ready, that is at least its earlier
    /// size, or `assumed` if it has none.
    pub fn expected_bytes(&self, assumed: u64) -> u64 {
        let expected = self.size.known.or(self.settings.memory).unwrap_or(assumed);
        self.measured_bytes().max(if self.size.measured_when_ready { 0 } else { expected })
    }

    /// Forgets a size that is older than a cooldown, so that a size it once grew to cannot keep it from starting for
    /// good.
    pub fn expire_known_size(&mut self, now: Moment) {
        let last_ran = self.last_used.max(self.history.linked);
        if last_ran.is_none_or(|at| at + self.settings.breaker.cooldown <= now) {
            self.size.known = None;
        }
    }

    pub fn as_candidate(&self, assumed: u64) -> Option<EvictionCandidate> {
        if self.settings.pinned || self.tree.is_none() || !self.alive() {
            return None;
        }
        // A hung start or reconnect that nobody waits for must not keep a slot from a call.
        let unused = self.is_unused_private() && !self.work.waiting.iter().any(TrackedCall::may_evict);
        let unattended =
            self.phase != Phase::Dying && (self.work.waiting.is_empty() || unused) && self.in_flight() == 0;
        let idle =
            self.is_idle() || unattended && self.pending_stop.is_none() && self.work.operator_requests.is_empty();
        let rank = Rank {
            within_budget: !self.size.has_outgrown_budget,
            busy: !idle,
            serving: !self.making_room && self.pending_stop.is_none(),
            wanted: !unused,
            private: self.connected && self.settings.scope == Scope::Client,
            leased: !self.work.leases.is_empty(),
            unused_since: if self.phase == Phase::Starting { self.since } else { self.unused_since() },
            id: self.id,
        };
        Some(EvictionCandidate {
            id: self.id,
            bytes: self.expected_bytes(assumed),
            idle,
            draining: self.making_room,
            unused: unused && idle,
            rank,
        })
    }

    /// Gives all that decides whether it can be evicted now. Its last use only decides which candidate goes first.
    pub fn standing(&self) -> Option<Rank> {
        self.as_candidate(0).map(|candidate| Rank { unused_since: Moment::ZERO, ..candidate.rank })
    }

    pub fn measured(&mut self, cx: &mut Context, bytes: u64, budget: u64) {
        if self.tree.is_none() || !self.alive() {
            return;
        }
        // A server that is too large from its start is no runaway, and may have the fleet to itself.
        let had_fitted = self.size.measured_when_ready && self.size.measured <= Some(budget);
        self.size.has_outgrown_budget = bytes > budget && (had_fitted || self.size.has_outgrown_budget);
        self.size.measured = Some(bytes);
        if self.phase == Phase::Ready {
            self.size.measured_when_ready = true;
            // Its next life starts small again, and must not have every neighbour evicted for it.
            self.size.known = (!self.size.has_outgrown_budget).then_some(bytes);
        }
        cx.fleet_changed = true;
        if let Some(limit) = self.settings.memory_limit.filter(|&limit| bytes > limit) {
            let detail = format!("it uses {}, over its memory_limit of {}", units::size(bytes), units::size(limit));
            self.history.last_error = Some(detail.as_str().into());
            // Its next life starts small again.
            self.size.known = None;
            self.request_stop(PendingStop::eviction(EvictionReason::OverLimit, detail));
        }
    }
}
