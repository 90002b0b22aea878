//! Reloads that prove what they start, overlaps, and restarts in turn.

use std::process::Stdio;

use crate::harness::*;

const OVERLAP: &str = "rollout = 'overlap'";

/// Gives the table that has a mock serve as `db`.
fn as_db(mock: &Mock, settings: &str) -> String {
    mock.entry(settings).replace(&format!("[servers.{}]", mock.name), "[servers.db]")
}

fn broken(lab: &Lab) -> Mock {
    let mock = lab.mock("broken", Legacy);
    mock.set_faults(json!({"exit_at_start": 1, "stderr": "no API key"}));
    mock
}

#[track_caller]
fn fails(lab: &Lab, arguments: &[&str]) -> String {
    let run = lab.run(arguments);
    assert_eq!(run.code, Some(1), "{run:?}");
    run.stderr
}

#[test]
fn a_rollback_keeps_the_old_environment_through_restarts_and_an_upgrade() {
    let lab = Lab::new();
    let (good, broken) = (lab.mock("good", Legacy), broken(&lab));
    lab.write("db.env", "COLOUR=red");
    let warden = lab.serve(&as_db(&good, "env_file = 'db.env'"));
    let mut agent = warden.connect(&["db"], Legacy);
    assert_eq!(agent.whoami()["env"]["COLOUR"], "red");

    lab.write("db.env", "COLOUR=blue");
    lab.configure(&as_db(&broken, "env_file = 'db.env'"));
    assert!(fails(&lab, &["reload"]).contains("no API key"));
    warden.expect_event(json!({"server": "db", "kind": "rolled_back"}));
    warden.command(&["upgrade"]);
    warden.command(&["restart", "db"]);
    assert_eq!(agent.whoami()["env"]["COLOUR"], "red");
    let row = warden.expect("db", json!({"health": "at_risk"}));
    assert_eq!((&row["symptoms"][0]["kind"], broken.pids().len()), (&json!("stale"), 1));

    broken.set_faults(json!({}));
    warden.command(&["reload"]);
    assert_eq!(agent.whoami()["env"]["COLOUR"], "blue");
    assert_eq!(warden.server("db")["symptoms"], json!([]));
}

#[test]
fn a_new_process_that_fails_its_canary_gets_no_call() {
    for rollout in ["", OVERLAP] {
        let lab = Lab::new();
        let (good, wrong) = (lab.mock("good", Legacy), lab.mock("wrong", Legacy));
        wrong.set_faults(json!({"results": {"tools/call": {"content": [{"type": "text", "text": "no"}]}}}));
        let settings =
            format!("{rollout}\ncanary = {{ tool = 'echo', arguments = {{ text = 'yes' }}, expect = 'yes' }}");
        let warden = lab.serve(&as_db(&good, &settings));
        let mut agent = warden.connect(&["db"], Legacy);
        assert_eq!(agent.echo("before"), "before");
        lab.configure(&as_db(&wrong, &settings));
        assert!(fails(&lab, &["reload"]).contains("its canary echo failed"));
        assert_eq!((agent.echo("after").as_str(), wrong.calls().len()), ("after", 1));
    }
}

#[test]
fn reload_says_when_the_old_settings_no_longer_start_either() {
    let lab = Lab::new();
    let (good, broken) = (lab.mock("good", Legacy), broken(&lab));
    let warden = lab.serve(&as_db(&good, "restart = { backoff = '50ms', max_backoff = '50ms' }"));
    warden.expect("db", json!({"state": "ready"}));
    good.set_faults(json!({"exit_at_start": 2}));
    lab.configure(&as_db(&broken, "restart = { backoff = '50ms', max_backoff = '50ms' }"));
    assert!(fails(&lab, &["reload"]).contains("old settings no longer start either"));
    good.set_faults(json!({}));
    warden.expect("db", json!({"state": "ready"}));
}

/// Leaves a `reload` waiting for a process that will never shake hands.
fn reload_in_vain(lab: &Lab, good: &Mock) -> (Warden, Process) {
    let slow = lab.mock("slow", Legacy);
    slow.set_faults(json!({"start_delay_ms": 600_000}));
    let warden = lab.serve(&as_db(good, "stop_grace = '50ms'"));
    warden.expect("db", json!({"state": "ready"}));
    lab.configure(&as_db(&slow, "stop_grace = '50ms'"));
    let output = std::fs::File::create(lab.path("reload.txt")).unwrap();
    let reload = Process::spawn(lab.command(&["reload"]).stdout(output.try_clone().unwrap()).stderr(output));
    eventually("the new process runs", || slow.running().len() == 1);
    (warden, reload)
}

#[test]
fn a_reload_fails_if_the_supervisor_stops_before_its_verdict() {
    let lab = Lab::new();
    let (warden, mut reload) = reload_in_vain(&lab, &lab.mock("good", Legacy));
    warden.command(&["stop"]);
    assert_eq!(reload.wait().code(), Some(1));
    assert!(lab.read("reload.txt").contains("stopped before its new settings were proved"));
}

#[test]
fn a_reload_does_not_take_the_verdict_of_a_later_one() {
    let lab = Lab::new();
    let (warden, mut reload) = reload_in_vain(&lab, &lab.mock("good", Legacy));
    lab.configure(&as_db(&lab.mock("better", Legacy), "stop_grace = '50ms'"));
    assert!(warden.command(&["reload"]).contains("db has its new settings"));
    assert!(reload.wait().success());
    assert!(lab.read("reload.txt").contains("a later reload has changed it again"));
}

#[test]
fn under_overlap_a_long_call_ends_on_the_old_process_while_the_new_one_serves() {
    let lab = Lab::new();
    let (old, new) = (lab.mock("old", Legacy), lab.mock("new", Legacy));
    new.set_faults(json!({"extra_tools": [{"name": "novel", "inputSchema": {"type": "object"}}]}));
    let warden = lab.serve(&as_db(&old, OVERLAP));
    let [mut slow, mut quick] = [(); 2].map(|()| warden.connect(&["db"], Legacy));
    slow.begin_call("wait", json!({"gate": "gate", "text": "whole"}));
    old.expect("tools/call", 1);

    lab.configure(&as_db(&new, OVERLAP));
    warden.command(&["reload"]);
    assert_eq!(quick.whoami()["pid"], new.pids()[0]);
    assert!(quick.tools().contains(&"novel".to_owned()));
    assert_eq!(warden.status()["fleet"]["running"], 2);
    lab.write("gate", "");
    assert_eq!(slow.finish().text(), "whole");
    eventually("the old process is gone", || old.running().is_empty());
}

#[test]
fn an_upgrade_during_an_overlap_ends_the_candidate_and_tries_again() {
    let lab = Lab::new();
    let (old, new) = (lab.mock("old", Legacy), lab.mock("new", Legacy));
    new.set_faults(json!({"start_delay_ms": 600_000}));
    let settings = format!("{OVERLAP}\nstop_grace = '50ms'");
    let warden = lab.serve(&as_db(&old, &settings));
    warden.expect("db", json!({"state": "ready"}));
    lab.configure(&as_db(&new, &settings));
    warden.command(&["reload", "--no-wait"]);
    eventually("the candidate runs", || new.running().len() == 1);
    let mut upgrade = Process::spawn(lab.command(&["upgrade", "--wait", "1s"]).stdout(Stdio::null()));
    assert!(upgrade.wait().success());
    eventually("a second candidate has replaced it", || new.pids().len() == 2 && new.running() == new.pids()[1..]);
    assert_eq!(warden.agent("/mcp/db", Legacy).whoami()["pid"], old.pids()[0]);
}

#[test]
fn a_dry_run_names_changed_files_and_agents_and_restarts_nothing() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    lab.write("key", "first-secret");
    let warden = lab.serve(&db.entry("env.KEY = '${file:key}'"));
    warden.agent("/mcp/db?agent=coder", Legacy).echo("hello");
    lab.write("key", "second-secret");
    let plan = warden.command(&["reload", "--dry-run"]);
    assert!(plan.contains("db would be restarted") && plan.contains("coder") && !plan.contains("-secret"), "{plan}");
    assert!(warden.command(&["check"]).contains("has changed or gone since it started"));
    assert_eq!(db.pids().len(), 1);
    warden.command(&["reload"]);
    assert_eq!(db.pids().len(), 2);
    assert!(warden.command(&["reload"]).contains("has not changed"));
}

#[test]
fn restarts_go_in_turn_and_stop_at_the_first_failure() {
    let lab = Lab::new();
    let mocks = ["a", "b", "c"].map(|name| lab.mock(name, Legacy));
    let warden = lab.serve(&mocks.each_ref().map(|mock| mock.entry("")).concat());
    mocks.iter().for_each(|mock| drop(warden.expect(&mock.name, json!({"state": "ready"}))));
    assert_eq!(lab.run(&["restart", "a", "typo"]).code, Some(2));
    mocks[1].set_faults(json!({"exit_at_start": 1}));
    assert!(fails(&lab, &["restart", "a", "b", "c"]).contains("c was not restarted"));
    assert_eq!((mocks[0].pids().len(), mocks[2].pids().len()), (2, 1));
}

#[test]
fn a_reload_that_turns_error_text_off_forgets_the_words_it_had() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    db.set_faults(
        json!({"results": {"tools/call": {"isError": true, "content": [{"type": "text", "text": "walrus"}]}}}),
    );
    let warden = lab.serve(&db.entry(""));
    warden.agent("/mcp/db", Legacy).call("echo", json!({}));
    assert!(warden.command(&["tools", "db", "--json"]).contains("walrus"));
    lab.configure(&db.entry("error_text = 'off'"));
    warden.command(&["reload"]);
    assert!(!warden.command(&["tools", "db", "--json"]).contains("walrus"));
}
