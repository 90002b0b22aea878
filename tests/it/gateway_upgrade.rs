//! What agents hold open, and what they have half said, crosses an upgrade.

use crate::harness::*;

const CHANGED: &str = "notifications/resources/updated";

fn one_server() -> (Mock, Warden) {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry(""));
    (db, warden)
}

fn echo<T: Transport>(agent: &mut Agent<T>) -> String {
    agent.compose("tools/call", json!({"name": "echo", "arguments": {"text": "whole"}})).to_string()
}

#[test]
fn connections_sessions_and_half_sent_requests_survive() {
    let (db, warden) = one_server();
    let (mut idle, mut http) = (warden.agent("/mcp/db", Legacy), warden.agent("/mcp/db", Legacy));
    let mut stdio = warden.connect(&["db"], Legacy);
    let (body, line) = (echo(&mut http), echo(&mut stdio) + "\n");
    let request = http.transport.format(http.transport.connection.as_ref().unwrap(), "POST", &body);
    http.transport.connection.as_mut().unwrap().write(&request[..30]).unwrap();
    stdio.transport.write(&line[..30]).unwrap();
    assert_eq!(idle.echo("before"), "before");

    warden.command(&["upgrade"]);

    http.transport.connection.as_mut().unwrap().write(&request[30..]).unwrap();
    stdio.transport.write(&line[30..]).unwrap();
    assert_eq!([http.finish().text(), stdio.finish().text(), &idle.echo("whole")], ["whole"; 3]);
    assert_eq!((db.pids().len(), db.calls().len()), (1, 4));
}

#[test]
fn a_reply_that_its_agent_has_not_read_survives() {
    let (db, warden) = one_server();
    let mut agent = warden.connect(&["db"], Legacy);
    (0..4).for_each(|_| _ = agent.begin_call("big", json!({"bytes": 900_000})));
    db.expect("tools/call", 4);
    warden.command(&["upgrade"]);
    (0..4).for_each(|_| assert_eq!(agent.finish().text().len(), 900_000));
}

#[test]
fn notification_streams_end_cleanly_and_subscriptions_carry_on() {
    let (_, warden) = one_server();
    let (mut http, mut stdio) = (warden.agent("/mcp/db", Legacy), warden.connect(&["db"], Modern));
    let note = json!({"uri": "mock://db/note"});
    assert!(http.request("resources/subscribe", note.clone()).ok());
    let (_, mut stream) = http.transport.aside("GET", "").unwrap();
    stdio.begin("subscriptions/listen", json!({"notifications": {"resourceSubscriptions": [note["uri"]]}}));
    assert_eq!(stdio.hear()["method"], "notifications/subscriptions/acknowledged");

    warden.command(&["upgrade"]);

    while stream.event().unwrap().is_some() {}
    let (_, mut stream) = http.transport.aside("GET", "").unwrap();
    http.call("announce", json!({"method": CHANGED, "params": note}));
    while !stream.event().unwrap().expect("the stream ended").contains(CHANGED) {}
    while stdio.hear()["method"] != CHANGED {}
}

#[test]
fn an_upgrade_that_gives_up_on_a_slow_call_loses_nothing() {
    let (db, warden) = one_server();
    let (mut slow, mut http) = (warden.agent("/mcp/db", Legacy), warden.agent("/mcp/db", Legacy));
    let mut stdio = warden.connect(&["db"], Legacy);
    slow.begin_call("wait", json!({"gate": "go"}));
    db.expect("tools/call", 1);

    let mut upgrade = Process::spawn(&mut warden.lab.command(&["upgrade", "--wait", "1s"]));
    let status = wait_for("the upgrade gives up", || {
        stdio.begin_call("echo", json!({"text": "parked"}));
        assert_eq!([&http.echo("parked"), stdio.finish().text()], ["parked"; 2]);
        upgrade.exited()
    });

    assert_eq!((status.code(), &warden.status()["generation"]), (Some(1), &json!(1)));
    warden.lab.write("go", "");
    assert!(slow.finish().ok());
}
