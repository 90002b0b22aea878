//! The stdio bridge.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use rmcp::ServiceExt;

use crate::harness::*;

const CHANGED: &str = "notifications/resources/updated";

#[tokio::test]
async fn an_rmcp_client_lists_and_calls_servers_of_both_eras() {
    let lab = Lab::new();
    let _warden = lab.serve(&(lab.mock("old", Legacy).entry("") + &lab.mock("new", Modern).entry("")));
    for server in ["old", "new"] {
        let mut connect = tokio::process::Command::from(lab.command(&["connect", server]));
        let mut bridge = connect.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let client = ().serve((bridge.stdout.take().unwrap(), bridge.stdin.take().unwrap())).await.unwrap();
        assert!(client.list_all_tools().await.unwrap().iter().any(|tool| tool.name == "echo"));

        let call = serde_json::from_value(json!({"name": "echo", "arguments": {"text": "héllo"}})).unwrap();
        assert_eq!(json!(client.call_tool(call).await.unwrap())["content"][0]["text"], "héllo");
        client.cancel().await.unwrap();
        assert!(bridge.wait().await.unwrap().success());
    }
}

#[test]
fn it_names_its_agent_and_takes_the_repository_as_its_workspace() {
    let lab = Lab::new();
    lab.write("repos/one/.git", "gitdir: elsewhere");
    lab.write("repos/one/src/lib.rs", "");
    let files = lab.mock("files", Legacy).entry("scope = 'workspace'");
    let warden = lab.serve(&format!("workspace_roots = [{}]\n{files}", json!(lab.path("repos"))));
    let mut connect = lab.command(&["connect", "files", "--as", "nightly"]);
    let mut agent = Agent::new(Bridge::spawn(connect.current_dir(lab.path("repos/one/src"))), Legacy).opened();
    assert_eq!(agent.whoami()["cwd"], json!(lab.path("repos/one")));
    eventually("the agent is listed by its name", || warden.command(&["agents"]).contains("nightly"));
}

#[test]
fn a_call_that_is_piped_right_behind_the_handshake_is_answered() {
    let lab = Lab::new();
    let _warden = lab.serve(&lab.mock("db", Legacy).entry(""));
    let mut agent = Agent::new(Bridge::spawn(&mut lab.command(&["connect", "db"])), Legacy);
    let hello = agent.compose("initialize", json!({"protocolVersion": "2025-11-25", "capabilities": {}}));
    let call = agent.compose("tools/call", json!({"name": "echo", "arguments": {"text": "piped"}}));
    agent.transport.write(&format!("{hello}\n{call}\n")).unwrap();
    let replies = [agent.hear(), agent.hear()];
    assert!(replies.iter().any(|reply| reply["result"]["content"][0]["text"] == "piped"), "{replies:?}");
}

#[test]
fn closing_stdin_still_brings_the_last_reply_and_then_cancels_the_rest() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry(""));
    let mut agent = warden.connect(&["db"], Legacy);
    agent.begin_call("hang", json!({}));
    db.expect("tools/call", 1);
    let unterminated = agent.compose("ping", json!({})).to_string();
    agent.transport.write(&unterminated).unwrap();
    agent.transport.close_stdin();

    assert!(agent.finish().ok() && agent.transport.process.wait().success());
    db.expect("notifications/cancelled", 1);
}

#[test]
fn a_restart_fails_the_call_in_flight_once_and_restores_handshake_and_subscriptions() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let mut warden = lab.serve(&db.entry(""));
    let (mut legacy, mut modern) = (warden.connect(&["db"], Legacy), warden.connect(&["db"], Modern));
    let note = json!({"uri": "mock://db/note"});
    assert!(legacy.request("resources/subscribe", note.clone()).ok());
    modern.begin("subscriptions/listen", json!({"notifications": {"resourceSubscriptions": [note["uri"]]}}));
    modern.hear();
    legacy.begin_call("hang", json!({}));
    modern.begin_call("hang", json!({}));
    db.expect("tools/call", 2);

    warden.stop(Signal::KILL);
    // These also show that each bridge knows of the loss, so that it sends no more.
    for lost in [legacy.finish(), modern.finish()] {
        assert!(fits(lost.refusal(), &json!({"reason": "connection_lost", "delivered": true})), "{lost:?}");
    }
    let meanwhile = modern.call("echo", json!({}));
    assert!(fits(meanwhile.refusal(), &json!({"reason": "unavailable", "delivered": false})), "{meanwhile:?}");

    let warden = lab.serve(&db.entry(""));
    assert_eq!([legacy.echo("again"), modern.echo("again")], ["again"; 2]);
    assert!(legacy.call("ask", json!({})).text().contains("accept"), "its capabilities are known again");
    assert_eq!(db.calls().iter().filter(|call| call["message"]["params"]["name"] == "hang").count(), 2);
    warden.agent("/mcp/db", Legacy).call("announce", json!({"method": CHANGED, "params": note}));
    while legacy.hear()["method"] != CHANGED {}
    while modern.hear()["method"] != CHANGED {}
}

#[test]
fn a_restart_withdraws_open_questions_and_has_the_lists_asked_for_again() {
    let lab = Lab::new();
    let entry = lab.mock("db", Legacy).entry("");
    let mut warden = lab.serve(&entry);
    let mut agent = warden.connect(&["db"], Legacy);
    agent.tools();
    agent.begin_call("ask", json!({}));
    let old = agent.hear();

    warden.stop(Signal::KILL);
    let withdrawal = json!({"method": "notifications/cancelled", "params": {"requestId": old["id"]}});
    assert!(agent.finish().before.iter().any(|heard| fits(heard, &withdrawal)));
    let _warden = lab.serve(&entry);
    assert_eq!(agent.hear()["method"], "notifications/tools/list_changed");

    agent.begin_call("ask", json!({}));
    let new = agent.hear();
    for (question, action) in [(old, "accept"), (new, "decline")] {
        let answer = json!({"jsonrpc": "2.0", "id": question["id"], "result": {"action": action}});
        agent.transport.tell(&answer.to_string()).unwrap();
    }
    assert!(agent.finish().text().contains("decline"));
}

#[test]
fn ten_agents_that_begin_at_once_start_one_supervisor() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    lab.configure(&db.entry(""));
    let bridges: Vec<_> = (0..10).map(|_| Bridge::spawn(&mut lab.command(&["connect", "db"]))).collect();
    for bridge in bridges {
        assert_eq!(Agent::new(bridge, Legacy).opened().echo("hi"), "hi");
    }
    assert_eq!(lab.run(&["events", "--json"]).ok().matches("supervisor_started").count(), 1);
    assert_eq!(db.pids().len(), 1);
}

#[test]
fn it_says_why_it_cannot_begin() {
    let lab = Lab::new();
    lab.configure("autostart = false");
    let alone = lab.run(&["connect"]);
    assert!(alone.code == Some(1) && alone.stderr.contains("serve --detach"), "{alone:?}");

    let _warden = lab.serve("");
    let astray = lab.run(&["connect", "nobody"]);
    assert!(astray.code == Some(2) && astray.stderr.contains("nobody") && astray.stdout.is_empty(), "{astray:?}");

    for (hello, why) in [(r#"{"mcpwarden":99}"#, "version 99"), (r#"{"jsonrpc":"2.0"}"#, "hello")] {
        let (mut socket, mut answer) = (UnixStream::connect(lab.path("state/agents")).unwrap(), String::new());
        writeln!(socket, "{hello}").unwrap();
        BufReader::new(socket).read_line(&mut answer).unwrap();
        assert!(answer.contains("refused") && answer.contains(why), "{answer}");
    }
}

#[test]
fn the_shared_socket_admits_its_group_and_nobody_else() {
    const GUEST: u32 = 54_321;
    let lab = Lab::new();
    let (socket, private) = (lab.path("shared"), lab.mock("private", Legacy).entry("scope = 'client'"));
    let _warden = lab.serve(&format!("socket = {}\nusers = '{GUEST}'\n{private}", json!(socket)));
    let arguments = ["connect", "private", "--socket", socket.to_str().unwrap()];
    let folder = lab.write("work/file", "").parent().unwrap().to_owned();
    let cwd_of = |connect: &mut std::process::Command| {
        Agent::new(Bridge::spawn(connect.current_dir(&folder)), Legacy).opened().whoami()["cwd"].clone()
    };
    assert_eq!(cwd_of(&mut lab.command(&arguments)), json!(folder));

    // Only root can play another account.
    if rustix::process::geteuid().is_root() {
        std::fs::set_permissions(lab.dir(), PermissionsExt::from_mode(0o755)).unwrap();
        assert!(Run::of(lab.program("cp").arg(&lab.binary).arg("guest")).ok().is_empty());
        let guest = || lab.program(lab.path("guest"));
        assert_ne!(cwd_of(guest().args(arguments).uid(GUEST).gid(GUEST)), json!(folder));
        let stranger = Run::of(guest().args(arguments).uid(GUEST + 1).gid(GUEST + 1));
        assert!(stranger.code == Some(1) && stranger.stderr.contains("join the group"), "{stranger:?}");
    }
}
