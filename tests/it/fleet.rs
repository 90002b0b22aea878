//! The fleet's bounds, against real processes. Each bound has a control run without it.

use crate::harness::*;

const MIB: u64 = 1 << 20;

fn lazy_fleet<const N: usize>(lab: &Lab, bounds: &str, settings: &str) -> (Warden, [Mock; N]) {
    let mocks = std::array::from_fn(|index| lab.mock(&format!("s{index}"), Legacy));
    let entries: String = mocks.iter().map(|mock| mock.entry("")).collect();
    (lab.serve(&format!("[fleet]\n{bounds}\n[defaults]\nstart = 'lazy'\n{settings}\n{entries}")), mocks)
}

fn call(warden: &Warden, mock: &Mock, tool: &str, arguments: Value) {
    let reply = warden.agent(&format!("/mcp/{}", mock.name), Modern).call(tool, arguments);
    assert!(reply.ok(), "{}", reply.result());
}

/// The most servers that were alive together while six were called at once, each of them slow to stop.
fn peak_under_parallel_cold_calls(cap: usize) -> usize {
    let lab = Lab::new();
    let bounds = format!("max_servers = {cap}\nmax_memory = '16GiB'");
    let (warden, mocks) = lazy_fleet::<6>(&lab, &bounds, "stop_grace = '100ms'");
    mocks.iter().for_each(|mock| mock.set_faults(json!({"stubborn": true})));
    // The pids are gathered first, so that those found alive were all alive at one moment.
    let living = || mocks.iter().flat_map(Mock::pids).collect::<Vec<_>>().into_iter().filter(|&pid| alive(pid)).count();
    std::thread::scope(|scope| {
        let callers = mocks.each_ref().map(|mock| scope.spawn(|| call(&warden, mock, "echo", json!({}))));
        let mut peak = 0;
        while !callers.iter().all(|caller| caller.is_finished()) {
            peak = peak.max(living());
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        peak.max(living())
    })
}

#[test]
fn parallel_cold_calls_never_exceed_the_cap() {
    assert!(peak_under_parallel_cold_calls(2) <= 2);
    assert_eq!(peak_under_parallel_cold_calls(6), 6);
}

#[test]
fn an_eviction_says_why_and_for_whom_and_leaves_the_tools_listed() {
    let lab = Lab::new();
    let (warden, [old, new]) = lazy_fleet(&lab, "max_servers = 1", "");
    call(&warden, &old, "echo", json!({}));
    call(&warden, &new, "echo", json!({}));
    let event = warden.expect_event(json!({"server": "s0", "kind": "evicted", "reason": "over_cap"}));
    assert!(event["message"].as_str().unwrap().contains("s1"), "{event}");
    assert!(warden.agent("/mcp/s0", Legacy).tools().contains(&"echo".into()));
    assert!(old.running().is_empty() && old.pids().len() == 1);
}

fn two_that_grow(lab: &Lab, max_memory: &str) -> (Warden, [Mock; 2]) {
    let (warden, mocks) = lazy_fleet(lab, &format!("max_memory = '{max_memory}'\nserver_memory = '16MiB'"), "");
    mocks.iter().for_each(|mock| call(&warden, mock, "grow", json!({"bytes": 100 * MIB})));
    (warden, mocks)
}

#[test]
fn measured_memory_is_a_bound() {
    let lab = Lab::new();
    let (warden, [old, new]) = two_that_grow(&lab, "180MiB");
    eventually("the older is gone", || old.running().is_empty());
    warden.expect_event(json!({"server": "s0", "reason": "over_memory"}));
    assert_eq!(new.running().len(), 1);

    let lab = Lab::new();
    let (warden, mocks) = two_that_grow(&lab, "1GiB");
    eventually("both are measured", || warden.status()["fleet"]["memory_bytes"].as_u64() > Some(200 * MIB));
    assert!(mocks.iter().all(|mock| mock.running().len() == 1));
}

#[test]
fn a_server_past_its_own_limit_is_restarted_and_one_without_a_limit_is_not() {
    let lab = Lab::new();
    let (limited, free) = (lab.mock("limited", Legacy), lab.mock("free", Legacy));
    let warden = lab.serve(&format!("{}{}", limited.entry("memory_limit = '80MiB'"), free.entry("")));
    for mock in [&free, &limited] {
        call(&warden, mock, "grow", json!({"bytes": 100 * MIB}));
    }
    warden.expect("limited", json!({"state": "ready", "restarts": 1}));
    assert!(!alive(limited.pids()[0]) && alive(free.pids()[0]));
}

#[test]
fn an_idle_server_is_reaped_and_one_without_an_idle_timeout_is_not() {
    let lab = Lab::new();
    let (reaped, kept) = (lab.mock("reaped", Legacy), lab.mock("kept", Legacy));
    let warden = lab.serve(&format!("{}{}", reaped.entry("idle_timeout = '300ms'"), kept.entry("")));
    for mock in [&kept, &reaped] {
        call(&warden, mock, "echo", json!({}));
    }
    eventually("the idle one is gone", || reaped.running().is_empty());
    assert_eq!(kept.running().len(), 1);
}

#[test]
fn a_full_fleet_refuses_the_newcomer_and_cuts_no_call() {
    let lab = Lab::new();
    let (warden, [busy, newcomer]) = lazy_fleet(&lab, "max_servers = 1\nqueue_timeout = '300ms'", "");
    call(&warden, &newcomer, "echo", json!({}));
    let mut agent = warden.connect(&["s0"], Legacy);
    agent.begin_call("wait", json!({"gate": "gate", "text": "whole"}));
    busy.expect("tools/call", 1);
    assert_eq!(warden.agent("/mcp/s1", Modern).call("echo", json!({})).refusal()["reason"], "fleet_full");
    lab.write("gate", "");
    assert_eq!(agent.finish().text(), "whole");
}
