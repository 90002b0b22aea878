//! The symptoms that rest on samples of a process tree.

use super::*;
use crate::policy::Activity;

const MIB: u64 = 1 << 20;

/// Samples `db` each second. `tree` is given its age, and gives its size and its totals of running and serving.
fn sample_for(rig: &mut Rig, count: u64, tree: impl Fn(u64) -> (u64, f64, f64)) {
    for _ in 0..count {
        rig.now = rig.now + seconds(1);
        let spawned = rig.rows[0].started.unwrap();
        let (memory_bytes, running, serving) = tree((rig.now - spawned).as_secs());
        let activity = Activity { spawned, linked: spawned, serving: Duration::from_secs_f64(serving) };
        let measurement = Measurement { memory_bytes, runnable: Duration::from_secs_f64(running), activity };
        rig.rows[0].memory_bytes = Some(memory_bytes);
        rig.monitor.sampled(rig.now, &db(), measurement);
        rig.judge();
    }
}

fn told_of_memory(size: impl Fn(u64) -> u64) -> Vec<String> {
    let mut rig = Rig::new("memory_limit = '1GiB'");
    sample_for(&mut rig, 400, |age| (size(age), 0.0, 0.0));
    rig.told()
}

#[test]
fn a_leak_is_told_within_a_window_and_ends_when_it_stops() {
    let mut rig = Rig::new("memory_limit = '1GiB'");
    let leak = |age: u64| ((age.clamp(100, 200) - 50) * MIB, 0.0, 0.0);
    sample_for(&mut rig, 145, leak);
    assert!(rig.message().contains("reaches its memory_limit in 15m"), "{}", rig.message());
    sample_for(&mut rig, 145, leak);
    assert_eq!(rig.told(), ["at_risk: memory_growth", "recovered: memory_growth"]);
}

#[test]
fn a_leak_that_comes_in_stairs_is_growth() {
    assert_eq!(told_of_memory(|age| (50 + age / 15 * 20) * MIB), ["at_risk: memory_growth"]);
}

#[test]
fn a_warm_up_one_step_a_sawtooth_and_a_trickle_are_not_growth() {
    let shapes: [fn(u64) -> u64; 5] = [
        |age| (50 + (age.clamp(100, 124) - 100) / 2 + if age > 130 { 60 } else { 0 }) * MIB,
        |age| (50 + age.min(80) * 5) * MIB,
        |age| (50 + (age.clamp(100, 105) - 100) * 100) * MIB,
        |age| (50 + age % 30 * 5) * MIB,
        |age| 50 * MIB + age * MIB / 10,
    ];
    assert_eq!(shapes.map(|shape| told_of_memory(shape).len()), [0; 5]);
}

#[test]
fn without_a_limit_of_its_own_growth_is_held_against_the_fleets_budget() {
    let mut rig = Rig::new("");
    rig.fleet.max_memory_bytes = Some(2048 * MIB);
    sample_for(&mut rig, 130, |age| (age * MIB, 0.0, 0.0));
    assert!(rig.message().contains("the fleet's budget"), "{}", rig.message());
}

#[test]
fn a_tree_spins_if_it_runs_most_of_the_time_with_few_calls_in_flight() {
    let spins = |(running, serving): (f64, f64)| {
        let mut rig = Rig::new("");
        sample_for(&mut rig, 70, |age| (MIB, age as f64 * running, age as f64 * serving));
        rig.symptoms() == ["cpu_spin"]
    };
    assert_eq!([(1.0, 0.0), (0.6, 0.2), (0.4, 0.0), (1.0, 0.3)].map(spins), [true, true, false, false]);
}

#[test]
fn a_restart_ends_the_symptoms_of_the_old_process() {
    let mut rig = Rig::new("");
    sample_for(&mut rig, 70, |age| (MIB, age as f64, 0.0));
    rig.rows[0].started = Some(rig.now);
    rig.pass(1);
    assert_eq!(rig.told(), ["at_risk: cpu_spin", "recovered: cpu_spin"]);
}
