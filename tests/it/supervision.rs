//! Breakers, keepalives and restarts, against real processes.

use crate::harness::*;

const BRISK: &str = "keepalive = { interval = '100ms', timeout = '1s', misses = 2 }";

#[test]
fn timeouts_open_the_breaker_and_only_a_real_call_closes_it() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry("tools.hang.call_timeout = '200ms'\nbreaker = { failures = 2, cooldown = '1h' }"));
    let mut agent = warden.agent("/mcp/db", Legacy);
    for _ in 0..2 {
        assert_eq!(agent.call("hang", json!({})).refusal()["reason"], "timeout");
    }
    db.expect("notifications/cancelled", 2);
    let refused = agent.call("echo", json!({}));
    assert!(fits(refused.refusal(), &json!({"reason": "circuit_open", "server": "db", "delivered": false})));
    assert_eq!(db.calls().len(), 2);
    warden.command(&["probe", "db"]);
    assert_eq!(warden.server("db")["breaker"]["state"], "half_open");
    assert_eq!(agent.echo("trial"), "trial");
    warden.expect("db", json!({"breaker": {"state": "closed"}}));
}

#[test]
fn a_crash_fails_its_call_with_the_cause_and_is_not_replayed() {
    let lab = Lab::new();
    let db = lab.mock("db", Modern);
    let warden = lab.serve(&db.entry(""));
    let mut agent = warden.agent("/mcp/db", Modern);
    let lost = agent.call("crash", json!({}));
    assert!(fits(lost.refusal(), &json!({"reason": "connection_lost", "delivered": true})));
    assert!(lost.refusal()["last_error"].as_str().unwrap().ends_with("stderr: the mock crashed on purpose"));
    assert_eq!(agent.echo("again"), "again");
    assert_eq!((db.calls().len(), db.pids().len()), (2, 2));
    warden.expect("db", json!({"restarts": 1, "reconnects": 0}));
}

#[test]
fn why_a_private_server_failed_is_still_told_after_its_agent_has_left() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    db.set_faults(json!({"stderr": "no database here", "exit_at_start": 3}));
    let warden = lab.serve(&db.entry("scope = 'client'"));
    assert!(!warden.connect(&["db"], Modern).call("echo", json!({})).ok());
    warden.expect("db", json!({"instance": null, "state": "stopped"}));
    assert!(warden.command(&["status", "db"]).contains("no database here"));
    assert!(warden.command(&["logs", "db"]).contains("no database here"));
}

#[test]
fn a_hung_process_is_replaced_with_no_traffic() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry(BRISK));
    let hung = warden.expect("db", json!({"state": "ready"}))["pid"].as_u64().unwrap() as u32;
    db.set_faults(json!({"ignore": ["ping", "tools/list"]}));
    eventually("the hung process is gone", || !alive(hung));
    db.set_faults(json!({}));
    eventually("calls work", || warden.agent("/mcp/db", Modern).call("echo", json!({})).ok());
    warden.expect_event(json!({"server": "db", "kind": "keepalive_missed"}));
}

#[test]
fn a_miss_spares_the_call_in_flight_on_a_websocket() {
    let lab = Lab::new();
    let db = lab.network_mock("db", Legacy);
    let _server = db.launch();
    let warden = lab.serve(&db.remote_entry("/ws", BRISK));
    let mut agent = warden.connect(&["db"], Legacy);
    agent.begin_call("wait", json!({"gate": "gate", "text": "spared"}));
    db.expect("tools/call", 1);
    db.set_faults(json!({"ignore": ["ping", "tools/list"]}));
    eventually("more probes are missed than are allowed", || {
        warden.server("db")["keepalive"]["misses"].as_u64() > Some(2)
    });
    db.set_faults(json!({}));
    lab.write("gate", "");
    assert_eq!(agent.finish().text(), "spared");
}

#[test]
fn a_crash_loop_shows_its_cause_and_recovers_unaided() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    db.set_faults(json!({"exit_at_start": 7, "stderr": "no key is set\n"}));
    let warden = lab.serve(&db.entry("restart = { attempts = 2, max_backoff = '1s' }\nbreaker = { cooldown = '1h' }"));
    let row = warden.expect("db", json!({"state": "failed", "breaker": {"state": "open"}}));
    assert_eq!(row["last_error"], "exited with status 7; stderr: no key is set");
    db.set_faults(json!({}));
    warden.expect("db", json!({"state": "ready", "breaker": {"state": "closed"}}));
}

#[test]
fn a_missing_program_fails_alone_and_names_the_path() {
    let lab = Lab::new();
    let gone = "[servers.gone]\ncommand = 'no-such-program'\nenv = { PATH = '/opt/nowhere' }";
    let warden = lab.serve(&format!("{gone}{}", lab.mock("db", Legacy).entry("")));
    let probe = lab.run(&["probe", "gone"]);
    assert!(probe.code == Some(1) && probe.stderr.contains("/opt/nowhere"), "{probe:?}");
    assert_eq!(warden.agent("/mcp/db", Legacy).echo("fine"), "fine");
}

#[test]
fn a_flood_on_stderr_harms_no_neighbour_and_does_not_delay_the_stop() {
    let lab = Lab::new();
    let flood = "[servers.flood]\ncommand = 'sh'\nargs = ['-c', 'exec yes a flood >&2']\nstop_grace = '100ms'";
    let mut warden = lab.serve(&format!("{flood}{}", lab.mock("db", Legacy).entry("")));
    eventually("the flood is logged", || warden.command(&["logs", "flood"]).contains("lines skipped]"));
    assert_eq!(warden.agent("/mcp/db", Legacy).echo("fine"), "fine");
    assert!(warden.stop(Signal::TERM).success());
}

#[test]
fn a_second_supervisor_is_told_who_holds_the_folder() {
    let lab = Lab::new();
    let warden = lab.serve("");
    let second = lab.run(&["serve"]);
    assert!(second.code == Some(1) && second.stderr.contains(&format!("pid {}", warden.process.pid())), "{second:?}");
}
