//! Fits second lives into the fleet's caps. One gets only room that is free, and nobody is evicted to start or keep it.

use super::fleet::{MAX_STARTING, Plan, START_SLOT};
use super::instance::{Instance, Phase};
use super::lifecycle::AfterStop;
use super::overlap::{SecondLife, SecondStage};
use super::{InstanceId, Policy};

impl Policy {
    /// A candidate is taken to be as large as the process that it is to replace, until it is measured to be larger.
    fn second_bytes(&self, instance: &Instance, second: &SecondLife) -> u64 {
        let measured = second.measured.unwrap_or(0);
        if second.is_candidate() { measured.max(instance.expected_bytes(self.server_memory)) } else { measured }
    }

    /// Counts the trees of second lives. A candidate that the fleet no longer has room for gives way to a replacement.
    pub(super) fn count_second_lives(&mut self, plan: &mut Plan) {
        let mut crowded_out = Vec::new();
        for (instance, second) in self.second_lives() {
            let Some(tree) = second.tree else { continue };
            let bytes = self.second_bytes(instance, second);
            plan.present.add(bytes);
            if second.is_candidate() && !plan.future.has_room_for(bytes) {
                crowded_out.push(instance.id);
            } else if second.stage != SecondStage::Stopping {
                plan.future.add(bytes);
            }
            if second.stage == SecondStage::Starting && self.cx.now < tree.spawned + START_SLOT {
                plan.starting += 1;
                plan.look_again_at(tree.spawned + START_SLOT);
            }
        }
        for id in crowded_out {
            self.update_without_plan(id, Instance::replace_instead);
        }
    }

    /// Gives candidates the room that the queue has left. One waits for a teardown or a start slot, and for no more.
    pub(super) fn start_second_lives(&mut self, plan: &mut Plan) {
        let waiting = self.second_lives().filter(|(_, second)| second.stage == SecondStage::NeedsRoom);
        let waiting: Vec<(InstanceId, u64)> =
            waiting.map(|(instance, second)| (instance.id, self.second_bytes(instance, second))).collect();
        if waiting.is_empty() {
            return;
        }
        // The room that a restart frees is not free, since that instance will want it back.
        for instance in self.with_tree().filter(|instance| !instance.alive()) {
            if instance.phase != Phase::Stopping(AfterStop::StayStopped) {
                plan.future.add(instance.expected_bytes(self.server_memory));
            }
        }
        for (id, bytes) in waiting {
            if plan.blocked || !plan.future.has_room_for(bytes) {
                self.update_without_plan(id, Instance::replace_instead);
                continue;
            }
            plan.future.add(bytes);
            if !plan.start_barred && plan.starting < MAX_STARTING && plan.present.has_room_for(bytes) {
                plan.present.add(bytes);
                plan.starting += 1;
                self.update_without_plan(id, Instance::start_second_life);
            }
        }
    }
}
