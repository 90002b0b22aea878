//! Keeps the instances that have a tree, and those that wait for room, in order as they change. A plan then costs the
//! same however many others there are.

use std::collections::{BTreeMap, BTreeSet};

use super::calls::TrackedCall;
use super::instance::{Instance, Phase, QueueStage};
use super::turns::{Turn, Turns};
use super::{Context, InstanceId};

#[derive(Debug, Default)]
pub struct RoomQueue {
    pub with_tree: BTreeSet<InstanceId>,
    /// Calls wait for these. They come first, and their agents take turns.
    pub called: Turns<InstanceId>,
    /// No call that may evict waits for these. Pinned ones come first, and then the order is that of arrival.
    pub background: BTreeMap<(bool, u64), InstanceId>,
    /// These instances in the queue have changed since the last plan.
    pub changed: BTreeSet<InstanceId>,
    /// This counts the instances in the queue that have not been resolved yet.
    pub resolving: usize,
}

/// What the `RoomQueue` has on one instance.
#[derive(Clone, Copy, Debug, Default)]
pub struct RoomEntry {
    has_tree: bool,
    is_resolving: bool,
    turn: Option<Turn>,
    background: Option<(bool, u64)>,
}

impl RoomQueue {
    pub fn iter(&self) -> impl Iterator<Item = InstanceId> {
        self.called.iter().chain(self.background.values().copied())
    }
}

impl Instance {
    /// Gives its number in the order of arrival, if it waits for room.
    fn arrival(&self) -> Option<u64> {
        match self.phase {
            Phase::Queued { arrival, .. } if self.owned() => Some(arrival),
            _ => None,
        }
    }

    pub fn room_turn(&self) -> Option<Turn> {
        self.room.turn
    }

    /// An instance that several agents wait for has the best of their turns.
    pub fn offer_room_turn(&mut self, cx: &mut Context, call: &TrackedCall) {
        if call.may_evict() {
            self.room.improve_turn(&mut cx.room.called, self.id, call);
        }
    }

    /// Brings its entry in the `RoomQueue` up to date. This follows every change.
    pub fn update_room_entry(&mut self, room: &mut RoomQueue) {
        if std::mem::replace(&mut self.room.has_tree, self.tree.is_some()) != self.tree.is_some() {
            if self.tree.is_some() {
                room.with_tree.insert(self.id)
            } else {
                room.with_tree.remove(&self.id)
            };
        }
        let arrival = self.arrival();
        let is_resolving =
            arrival.is_some() && matches!(self.phase, Phase::Queued { stage: QueueStage::Resolving, .. });
        room.resolving += usize::from(is_resolving);
        room.resolving -= usize::from(std::mem::replace(&mut self.room.is_resolving, is_resolving));

        room.changed.extend(arrival.map(|_| self.id));
        let is_called = arrival.is_some() && self.work.waiting.iter().any(TrackedCall::may_evict);
        self.update_turn(room, is_called);
        if let Some(place) = self.room.background.take() {
            room.background.remove(&place);
        }
        if let Some(arrival) = arrival
            && !is_called
        {
            room.background.insert(*self.room.background.insert((!self.settings.pinned, arrival)), self.id);
        }
    }

    fn update_turn(&mut self, room: &mut RoomQueue, is_called: bool) {
        if !is_called {
            if let Some(turn) = self.room.turn.take() {
                room.called.remove(turn);
                if self.phase == Phase::Starting {
                    room.called.note_served(turn);
                }
            }
            return;
        }
        if self.room.turn.is_none() {
            let mut calls = self.work.waiting.iter().filter(|call| call.may_evict());
            self.room.turn = calls.next().map(|first| room.called.add(&first.request.agent, self.id));
            calls.for_each(|call| self.room.improve_turn(&mut room.called, self.id, call));
        }
    }
}

impl RoomEntry {
    fn improve_turn(&mut self, turns: &mut Turns<InstanceId>, id: InstanceId, call: &TrackedCall) {
        let agent = &call.request.agent;
        if let Some(worse) = self.turn.filter(|&turn| turns.next_for(agent) < turn) {
            turns.remove(worse);
            self.turn = Some(turns.add(agent, id));
        }
    }
}
