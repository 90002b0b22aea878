//! Canaries, against real processes.

use crate::harness::*;

const WRONG: &str = r#"{"results": {"tools/call": {"content": [{"type": "text", "text": "please sign in"}]}}}"#;

fn canary(tool: &str, interval: &str) -> String {
    format!(
        "canary = {{ tool = '{tool}', arguments = {{ text = 'pong' }}, expect = 'pong', interval = '{interval}' }}\n"
    )
}

#[test]
fn a_wrong_answer_fails_a_probe_and_is_a_symptom_but_is_no_agents_call_and_opens_no_breaker() {
    let lab = Lab::new();
    let db = lab.mock("db", Modern);
    let warden =
        lab.serve(&db.entry(&(canary("echo", "100ms") + "breaker = { failures = 1, count_tool_errors = true }")));
    assert!(warden.command(&["probe", "db"]).contains("its canary echo passed"));
    db.set_faults(WRONG.parse().unwrap());
    assert_eq!(lab.run(&["probe", "db"]).code, Some(1));
    warden.expect_event(json!({"kind": "at_risk", "reason": "canary"}));
    warden.expect("db", json!({"breaker": {"state": "closed"}, "last_minute": {"calls": 0}}));
    assert_eq!(lab.run(&["agents", "--json"]).json()["agents"], json!([]));
}

#[test]
fn it_is_the_trial_and_only_a_right_answer_closes_the_breaker() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let breaker = "tools.hang.call_timeout = '100ms'\nbreaker = { failures = 1, cooldown = '1s', half_open_calls = 2 }";
    let warden = lab.serve(&db.entry(&(canary("echo", "1h") + breaker)));
    db.expect("tools/call", 1);
    assert_eq!(warden.agent("/mcp/db", Legacy).call("hang", json!({})).refusal()["reason"], "timeout");
    db.set_faults(WRONG.parse().unwrap());
    let is_reopened = |event: &Value| event["message"].as_str().unwrap().contains("the canary echo got a wrong answer");
    eventually("a trial fails", || warden.events(json!({"kind": "breaker_opened"})).iter().any(is_reopened));
    db.set_faults(json!({}));
    warden.expect("db", json!({"breaker": {"state": "closed"}}));
}

#[test]
fn it_starts_no_server_and_not_even_a_hung_one_delays_reaping() {
    let lab = Lab::new();
    let [lazy, idle] = ["lazy", "idle"].map(|name| lab.mock(name, Legacy));
    let config = lazy.entry(&(canary("echo", "100ms") + "start = 'lazy'"))
        + &idle.entry(&(canary("hang", "100ms") + "idle_timeout = '2s'\ncall_timeout = '1h'"));
    let warden = lab.serve(&config);
    idle.expect("tools/call", 1);
    warden.expect_event(json!({"server": "idle", "kind": "evicted", "reason": "idle"}));
    eventually("it is gone", || idle.running().is_empty());
    assert_eq!((lazy.pids().len(), idle.pids().len(), idle.calls().len()), (0, 1, 1));
}

#[test]
fn one_that_names_no_tool_is_a_warning_and_a_symptom_and_is_never_sent() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let config = db.entry(&canary("ecko", "100ms"));
    lab.configure(&config);
    assert!(lab.run(&["check"]).ok().contains("warning: its canary names ecko"));
    let warden = lab.serve(&config);
    warden.expect_event(json!({"kind": "at_risk", "reason": "canary"}));
    assert!(warden.command(&["check"]).contains("warning: its canary names ecko"));
    assert_eq!(warden.events(json!({"server": "db", "kind": "warning"})).len(), 1);
    warden.expect("db", json!({"state": "ready", "restarts": 0}));
    assert!(db.calls().is_empty());

    lab.configure(&db.entry(&canary("echo", "100ms")));
    warden.command(&["reload"]);
    db.expect("tools/call", 1);
}

#[test]
fn one_that_crashes_its_server_does_so_only_once_an_interval() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab
        .serve(&db.entry(&(canary("crash", "1h") + "restart = { backoff = '1s' }\nkeepalive = { interval = '1s' }")));
    warden.expect("db", json!({"state": "ready", "restarts": 1}));
    let probes = || db.seen("ping").len();
    let before = probes();
    eventually("it has run for a while", || probes() > before + 1);
    assert_eq!(db.calls().len(), 1);
}
