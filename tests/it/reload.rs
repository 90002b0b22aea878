//! Changing the config under a running supervisor.

use std::process::Stdio;

use rustix::process::{Pid, kill_process};

use crate::harness::*;

#[test]
fn a_reload_touches_only_what_changed_and_cuts_no_call() {
    let lab = Lab::new();
    let [kept, changed, dropped, added] = ["kept", "changed", "dropped", "added"].map(|name| lab.mock(name, Legacy));
    let warden = lab.serve(&[kept.entry(""), changed.entry(""), dropped.entry("")].concat());
    for name in ["kept", "dropped"] {
        warden.expect(name, json!({"state": "ready"}));
    }
    let mut agent = warden.connect(&["changed"], Legacy);
    agent.begin_call("wait", json!({"gate": "gate", "text": "whole"}));
    changed.expect("tools/call", 1);

    lab.configure(
        &[kept.entry("call_timeout = '9s'"), changed.entry("env = { NEW = 'yes' }"), added.entry("")].concat(),
    );
    let said = warden.command(&["reload", "--no-wait"]);
    assert!(["call_timeout", "changed", "dropped", "added"].iter().all(|word| said.contains(word)), "{said}");
    eventually("one has left and one has come", || dropped.running().is_empty() && !added.running().is_empty());
    lab.write("gate", "");
    assert_eq!(agent.finish().text(), "whole");
    assert_eq!(agent.whoami()["env"]["NEW"], "yes");
    assert_eq!(kept.pids(), kept.running());
    assert!(warden.command(&["events", "--server", "dropped"]).contains("started"), "its history stays");

    let said = warden.command(&["reload"]);
    assert!(said.contains(&format!("not changed in {}", lab.path("config.toml").display())), "{said}");
}

#[test]
fn a_tool_that_a_reload_denies_is_refused_to_calls_that_were_waiting() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry("max_in_flight = 1"));
    let [mut first, mut direct, mut by_alias] = [&["db"][..], &["db"], &[]].map(|name| warden.connect(name, Legacy));
    first.begin_call("wait", json!({"gate": "gate", "text": "whole"}));
    db.expect("tools/call", 1);
    direct.begin_call("echo", json!({"text": "late"}));
    by_alias.begin_call("db__echo", json!({"text": "late"}));
    warden.expect("db", json!({"waiting": 2}));

    lab.configure(&db.entry("max_in_flight = 1\ndeny_tools = ['echo']"));
    warden.command(&["reload"]);
    lab.write("gate", "");
    assert_eq!(first.finish().text(), "whole");
    for mut late in [direct, by_alias] {
        assert_eq!(late.finish().code(), Some(-32602));
    }
    assert_eq!(db.calls().len(), 1);
}

#[test]
fn a_reload_does_not_bring_back_a_server_that_is_being_evicted() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    db.set_faults(json!({"stubborn": true}));
    let warden = lab.serve(&db.entry("stop_grace = '1h'"));
    let pid = warden.expect("db", json!({"state": "ready"}))["pid"].as_i64().unwrap();
    let mut evict = Process::spawn(lab.command(&["evict", "db"]).stdout(Stdio::null()));
    warden.expect("db", json!({"state": "stopping"}));
    lab.configure(&db.entry("env.NEW = 'yes'"));
    warden.command(&["reload"]);
    kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).unwrap();
    assert!(evict.wait().success());
    assert_eq!(warden.server("db")["state"], "stopped");
}

#[test]
fn an_invalid_file_changes_nothing_and_sighup_reloads_a_mended_one() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let mut warden = lab.serve(&db.entry(""));
    lab.configure(&db.entry("enabled = false\ncall_timout = '1s'"));
    let refused = lab.run(&["reload"]);
    assert!(refused.code == Some(2) && refused.stderr.contains("call_timeout"), "{refused:?}");
    assert_eq!(warden.agent("/mcp/db", Legacy).echo("still"), "still");
    lab.configure(&db.entry("enabled = false"));
    warden.process.signal(Signal::HUP);
    warden.expect("db", json!({"state": "disabled"}));
    assert!(db.running().is_empty());
}
