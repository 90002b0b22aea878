//! What agents and operators see while an upgrade waits for a slow call.

use std::process::Stdio;
use std::time::Duration;

use crate::harness::*;

/// An upgrade that waits for a call to `slow`, which ends when the file `go` is written.
struct Waiting {
    warden: Warden,
    slow: Mock,
    caller: Agent<Http>,
    upgrade: Process,
}

/// `prepare` opens the agents that the test needs, before the upgrade begins.
fn waiting<T>(prepare: impl FnOnce(&Warden) -> T) -> (Waiting, T) {
    let lab = Lab::new();
    let slow = lab.mock("slow", Legacy);
    let warden = lab.serve(&(slow.entry("") + &lab.mock("other", Legacy).entry("")));
    warden.expect("other", json!({"state": "ready"}));
    let mut caller = warden.agent("/mcp/slow", Legacy);
    let prepared = prepare(&warden);
    caller.begin_call("wait", json!({"gate": "go"}));
    slow.expect("tools/call", 1);
    let upgrade = Process::spawn(lab.command(&["upgrade", "--wait", "5m"]).stdout(Stdio::null()).stderr(Stdio::null()));
    eventually("calls to the slow server are held", || warden.status()["upgrade"]["holding"] == json!(["slow"]));
    (Waiting { warden, slow, caller, upgrade }, prepared)
}

#[test]
fn other_servers_are_served_and_the_slow_one_again_after_a_while() {
    let (mut waiting, mut fleet) = waiting(|warden| warden.connect(&[], Legacy));
    let warden = &waiting.warden;
    fleet.begin_call("slow__echo", json!({"text": "held"}));
    assert_eq!(fleet.call("other__echo", json!({"text": "flows"})).text(), "flows");
    assert_eq!(warden.agent("/mcp/other", Legacy).echo("flows"), "flows");
    assert_eq!(waiting.slow.calls().len(), 1);
    assert!(warden.command(&["status"]).contains("waiting for calls to slow; new calls to slow wait"));

    eventually("the held call goes on", || waiting.slow.calls().len() == 2);
    assert!(fits(&warden.status()["upgrade"], &json!({"waiting_for": ["slow"], "holds_all": false})));
    warden.lab.write("go", "");
    assert!(waiting.caller.finish().ok() && waiting.upgrade.wait().success());
    assert_eq!((&warden.status()["generation"], &warden.status()["upgrade"]), (&json!(2), &Value::Null));
}

#[test]
fn interrupting_the_command_calls_it_off() {
    let (mut waiting, mut held) = waiting(|warden| warden.agent("/mcp/slow", Legacy));
    let warden = &waiting.warden;
    held.begin_call("echo", json!({"text": "held"}));
    // A test run that was started in the background passes on an ignored SIGINT.
    waiting.upgrade.signal(Signal::TERM);
    eventually("it is called off", || warden.status()["upgrade"].is_null());
    assert_eq!(held.finish().text(), "held");
    warden.lab.write("go", "");
    assert!(waiting.caller.finish().ok());
    assert!(warden.command(&["events"]).contains("its command was interrupted"));
    assert_eq!(warden.status()["generation"], 1);
}

#[test]
fn a_stop_answers_the_calls_that_were_held_back() {
    let agents = |warden: &Warden| (warden.agent("/mcp/slow", Legacy), warden.connect(&["slow"], Legacy));
    let (mut waiting, (mut http, mut stdio)) = waiting(agents);
    stdio.begin_call("echo", json!({}));
    http.begin_call("echo", json!({}));
    assert!(http.transport.connection.as_mut().unwrap().is_silent_for(Duration::from_millis(300)));
    waiting.warden.command(&["stop"]);
    assert_eq!([&http.finish().refusal()["reason"], &stdio.finish().refusal()["reason"]], ["unavailable"; 2]);
    assert_eq!((waiting.upgrade.wait().code(), waiting.slow.calls().len()), (Some(1), 1));
}
