//! What agents hold open, and what they have half said, crosses an upgrade.

use std::process::Stdio;
use std::time::Duration;

use crate::harness::*;
use crate::questions::asked as ask;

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
    let (mut idle, mut stdio) = (warden.agent("/mcp/db", Legacy), warden.connect(&["db"], Legacy));
    let line = echo(&mut stdio) + "\n";
    stdio.transport.write(&line[..30]).unwrap();
    // Cut within the body, right before it, and within the head.
    let halves = [20, line.len() - 1, line.len() + 20].map(|unsent| {
        let mut agent = warden.agent("/mcp/db", Legacy);
        let body = echo(&mut agent);
        let mut request = agent.transport.format(agent.transport.connection.as_ref().unwrap(), "POST", &body);
        let rest = request.split_off(request.len() - unsent);
        agent.transport.connection.as_mut().unwrap().write(&request).unwrap();
        (agent, rest)
    });
    assert_eq!(idle.echo("before"), "before");

    warden.command(&["upgrade"]);
    warden.command(&["upgrade"]);

    for (mut agent, rest) in halves {
        agent.transport.connection.as_mut().unwrap().write(&rest).unwrap();
        assert_eq!(agent.finish().text(), "whole");
    }
    stdio.transport.write(&line[30..]).unwrap();
    assert_eq!([stdio.finish().text(), &idle.echo("whole")], ["whole"; 2]);
    assert_eq!((db.pids().len(), db.calls().len()), (1, 6));
}

#[test]
fn a_request_that_keeps_arriving_through_an_upgrade_arrives_whole() {
    let (_, warden) = one_server();
    let mut agent = warden.agent("/mcp/db", Legacy);
    let text: String = (0..100_000).map(|number| format!("{number} ")).collect();
    let body = agent.compose("tools/call", json!({"name": "echo", "arguments": {"text": text}})).to_string();
    let request = agent.transport.format(agent.transport.connection.as_ref().unwrap(), "POST", &body);
    let (connection, mut rest) = (agent.transport.connection.as_mut().unwrap(), request.as_str());

    let mut upgrade = Process::spawn(warden.lab.command(&["upgrade"]).stdout(Stdio::null()));
    while upgrade.exited().is_none() && rest.len() > 100 {
        connection.write(&rest[..100]).unwrap();
        rest = &rest[100..];
        std::thread::sleep(Duration::from_millis(1));
    }
    connection.write(rest).unwrap();
    assert!(upgrade.wait().success() && agent.finish().text() == text);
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
fn what_waits_for_an_agent_that_has_no_stream_open_survives() {
    let (_, warden) = one_server();
    let mut agent = warden.agent("/mcp/db", Legacy);
    let note = json!({"uri": "mock://db/note"});
    assert!(agent.request("resources/subscribe", note.clone()).ok());
    agent.call("announce", json!({"method": CHANGED, "params": note}));
    let params = json!({"name": "wait", "arguments": {"gate": "open"}, "_meta": {"progressToken": 1}});
    let call = agent.compose("tools/call", params).to_string();
    let (_, mut stream) = agent.transport.aside("POST", &call).unwrap();
    stream.event().unwrap();
    let event = std::mem::take(&mut stream.last_event_id);
    drop(stream);
    warden.lab.write("open", "");

    warden.command(&["upgrade"]);

    let (_, mut rest) = agent.transport.fork().with("last-event-id", &event).aside("GET", "").unwrap();
    assert!(rest.event().unwrap().unwrap().contains(r#""result""#));
    let (_, mut news) = agent.transport.aside("GET", "").unwrap();
    assert!(news.event().unwrap().unwrap().contains(CHANGED));
}

#[test]
fn an_upgrade_that_gives_up_on_a_slow_call_loses_nothing() {
    let (db, warden) = one_server();
    let (mut slow, mut http) = (warden.agent("/mcp/db", Legacy), warden.agent("/mcp/db", Legacy));
    let mut stdio = warden.connect(&["db"], Legacy);
    slow.begin_call("wait", json!({"gate": "go"}));
    db.expect("tools/call", 1);

    let mut upgrade = Process::spawn(warden.lab.command(&["upgrade", "--wait", "1s"]).stderr(Stdio::null()));
    let status = wait_for("the upgrade gives up", || {
        stdio.begin_call("echo", json!({"text": "parked"}));
        assert_eq!([&http.echo("parked"), stdio.finish().text()], ["parked"; 2]);
        upgrade.exited()
    });

    assert_eq!((status.code(), &warden.status()["generation"]), (Some(1), &json!(1)));
    warden.lab.write("go", "");
    assert!(slow.finish().ok());
}

#[test]
fn while_new_calls_wait_answers_cancellations_and_health_checks_are_served() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&(db.entry("") + &lab.mock("other", Legacy).entry("")));
    let [mut asked, mut quitter, mut late] = [(); 3].map(|()| warden.agent("/mcp/db", Legacy));
    asked.begin_call("ask", json!({}));
    let question = asked.hear();
    let abandoned = quitter.begin_call("hang", json!({}));
    let mut modern = warden.agent("/mcp/other", Modern);
    let retry = ask(&mut modern);
    db.expect("tools/call", 2);

    let mut upgrade = Process::spawn(warden.lab.command(&["upgrade", "--wait", "2m"]).stdout(Stdio::null()));
    // Nothing announces the park, so we call until a call is held.
    eventually("a new call waits", || {
        late.begin_call("echo", json!({"text": "late"}));
        let is_held = late.transport.connection.as_mut().unwrap().is_silent_for(Duration::from_secs(2));
        is_held || !late.finish().ok()
    });
    assert_eq!(Connection::once(warden.lab.port, "GET", "/healthz", &[], "").status, 200);
    asked.transport.tell(&json!({"jsonrpc": "2.0", "id": question["id"], "result": asked.answer}).to_string()).unwrap();
    quitter.notify("notifications/cancelled", json!({"requestId": abandoned}));

    assert!(asked.finish().ok() && retry(&mut modern).ok() && upgrade.wait().success());
    assert_eq!(late.finish().text(), "late");
}
