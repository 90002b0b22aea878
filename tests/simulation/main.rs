//! Runs the real policy in a made-up world of random calls, faults and commands on a virtual clock, and checks its
//! promises at every step. Then the faults stop, and everything must recover.
//! The health monitor runs beside it, and is also given hours of healthy traffic.
//!
//! `SEED=7` replays one run and prints its steps. `SEEDS=1000000` runs that many, on every core.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::unreachable)]

mod agents;
mod auditor;
mod changes;
mod fleet;
mod healthy;
mod script;
mod symptoms;
mod world;

use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU64, Ordering};

use healthy::Errors;

const DEFAULT_SEEDS: u64 = 500;
const DEFAULT_HEALTHY_SEEDS: u64 = 1000;

fn number_from(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{variable} must be a number")))
}

#[test]
fn the_policy_keeps_its_promises_under_random_faults() {
    run_seeds(script::run);
}

#[test]
fn no_change_fails_a_call_to_a_server_that_was_serving() {
    run_seeds(changes::run);
}

fn run_seeds(run: fn(u64, bool)) {
    if let Some(seed) = number_from("SEED") {
        return run(seed, true);
    }
    let seeds = number_from("SEEDS").unwrap_or(DEFAULT_SEEDS);
    let (next, failed) = (AtomicU64::new(0), AtomicU64::new(u64::MAX));
    let work = || {
        loop {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            if seed >= seeds.min(failed.load(Ordering::Relaxed)) {
                return;
            }
            if catch_unwind(|| run(seed, false)).is_err() {
                failed.fetch_min(seed, Ordering::Relaxed);
            }
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..cores).for_each(|_| drop(scope.spawn(work))));
    let seed = failed.into_inner();
    assert!(seed == u64::MAX, "replay it with: SEED={seed} cargo test --test simulation");
}

/// Gives a line for each symptom that began, with its seed.
fn false_alarms(errors: Errors) -> Vec<String> {
    let seeds = match number_from("SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..number_from("SEEDS").unwrap_or(DEFAULT_HEALTHY_SEEDS),
    };
    let of_seed = |seed| {
        let alarms = healthy::false_alarms(seed, errors).into_iter();
        alarms.map(move |event| format!("SEED={seed}: {}", event.message.summary))
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let share = |core| Vec::from_iter(seeds.clone().skip(core).step_by(cores).flat_map(of_seed));
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..cores).map(|core| scope.spawn(move || share(core))).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    })
}

#[test]
fn an_hour_of_healthy_traffic_raises_no_symptom() {
    let alarms = false_alarms(Errors::Scattered);
    assert!(alarms.is_empty(), "{}", alarms.join("\n"));
}

/// `--ignored --nocapture` prints them.
#[test]
#[ignore = "it measures a rate for docs/testing.md"]
fn errors_that_cluster_by_chance_raise_few_false_alarms() {
    let alarms = false_alarms(Errors::Independent);
    println!("{}\n{} false alarms", alarms.join("\n"), alarms.len());
    assert!(alarms.len() as u64 * 20 <= number_from("SEEDS").unwrap_or(DEFAULT_HEALTHY_SEEDS));
}
