//! Changes, subscriptions and logs: each reaches those who asked, and nobody else.

use crate::eras::in_every_pairing;
use crate::harness::*;

const UPDATED: &str = "notifications/resources/updated";
const TOOLS_CHANGED: &str = "notifications/tools/list_changed";
const SUBSCRIPTION: &str = "io.modelcontextprotocol/subscriptionId";

/// An agent that hears of changes to tools and to one resource.
fn watcher(warden: &Warden, arguments: &[&str], era: Era, uri: &str) -> Agent<Bridge> {
    let mut agent = warden.connect(arguments, era);
    if era == Legacy {
        assert!(agent.request("resources/subscribe", json!({"uri": uri})).ok());
    } else {
        let filter = json!({"toolsListChanged": true, "resourceSubscriptions": [uri]});
        let id = agent.begin("subscriptions/listen", json!({"notifications": filter}));
        assert_eq!(agent.hear()["params"], json!({"notifications": filter, "_meta": {SUBSCRIPTION: id}}));
    }
    agent
}

fn announce(warden: &Warden, method: &str, params: Value, count: u32) {
    let arguments = json!({"method": method, "params": params, "count": count});
    eventually("it announces", || warden.agent("/mcp/db", Modern).call("announce", arguments.clone()).ok());
}

fn log(level: &str) -> Value {
    let line = json!({"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": level, "data": level}});
    json!({"name": "emit", "arguments": {"line": line.to_string()}})
}

#[test]
fn an_update_reaches_only_its_subscriber_and_still_does_after_a_restart() {
    in_every_pairing("", |warden, db, era, server| {
        warden.expect("db", json!({"state": "ready"}));
        let [first, second] = ["first", "second"].map(|name| format!("mock://db/{era:?}/{name}"));
        let mut agents = [watcher(warden, &["db"], era, &first), watcher(warden, &[], era, &second)];
        warden.command(&["restart", "db"]);
        [&first, &second].iter().for_each(|uri| announce(warden, UPDATED, json!({"uri": uri}), 1));
        for (agent, uri) in agents.iter_mut().zip([&first, &second]) {
            let subscription = if era == Modern { json!(agent.id) } else { Value::Null };
            assert!(fits(&agent.hear()["params"], &json!({"uri": uri, "_meta": {SUBSCRIPTION: subscription}})));
        }
        let asked = db.seen(if server == Legacy { "resources/subscribe" } else { "subscriptions/listen" });
        let renewed = |entry: &Value| entry["pid"] == json!(db.pids().last()) && entry.to_string().contains(&first);
        assert!(asked.iter().any(renewed), "{asked:?}");
    });
}

#[test]
fn a_subscription_is_restored_in_a_new_session_and_ends_with_its_last_subscriber() {
    let lab = Lab::new();
    let db = lab.network_mock("db", Legacy);
    let _server = db.launch();
    let warden = lab.serve(&db.remote_entry("/mcp", ""));
    let (mut first, second) = (watcher(&warden, &["db"], Legacy, "x:1"), watcher(&warden, &["db"], Modern, "x:1"));
    db.set_faults(json!({"session_epoch": 1}));
    assert_eq!(first.echo("renews"), "renews");
    db.expect("resources/subscribe", 2);
    assert!(first.request("resources/unsubscribe", json!({"uri": "x:1"})).ok());
    assert!(db.seen("resources/unsubscribe").is_empty());
    drop(second);
    db.expect("resources/unsubscribe", 1);
}

#[test]
fn a_burst_of_list_changes_is_one_refresh_and_the_next_list_is_current() {
    in_every_pairing("", |warden, db, era, _| {
        warden.expect("db", json!({"state": "ready"}));
        let (mut agent, tool) = (watcher(warden, &["db"], era, "x:1"), format!("{era:?}"));
        let fetched = db.seen("tools/list").len();
        db.set_faults(json!({"extra_tools": [{"name": tool, "inputSchema": {"type": "object"}}]}));
        announce(warden, TOOLS_CHANGED, Value::Null, 50);
        assert!(warden.agent("/mcp/db", era).tools().contains(&tool));
        assert_eq!(agent.hear()["method"], TOOLS_CHANGED);
        // A loaded machine may split the burst once or twice.
        assert!((1..=3).contains(&(db.seen("tools/list").len() - fetched)));
    });
}

#[test]
fn a_reload_that_changes_a_filter_is_announced() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry(""));
    warden.expect("db", json!({"state": "ready"}));
    let mut agent = warden.connect(&["db"], Legacy);
    lab.configure(&db.entry("allow_tools = [\"echo\"]"));
    warden.command(&["reload"]);
    assert_eq!(agent.hear()["method"], TOOLS_CHANGED);
    assert_eq!(agent.tools(), ["echo"]);
}

#[test]
fn each_agent_gets_logs_at_its_own_level() {
    in_every_pairing("", |warden, db, era, server| {
        let mut agent = warden.agent("/mcp/db", era);
        assert_eq!(agent.request("tools/call", log("error")).before.len(), usize::from(era == Legacy));
        assert_eq!(agent.request("logging/setLevel", json!({"level": "warning"})).ok(), era == Legacy);
        for (level, heard) in [("info", 0), ("error", 1)] {
            let mut params = log(level);
            if era == Modern {
                params["_meta"]["io.modelcontextprotocol/logLevel"] = "warning".into();
            }
            assert_eq!(agent.request("tools/call", params).before.len(), heard, "{level}");
        }
        let per_request =
            db.calls().pop().unwrap()["message"]["params"]["_meta"]["io.modelcontextprotocol/logLevel"].take();
        assert_eq!(
            (per_request == "warning", db.seen("logging/setLevel").is_empty()),
            (server == Modern, server == Modern)
        );
    });
}

#[test]
fn a_log_that_could_be_about_another_agents_call_reaches_nobody() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry(""));
    let mut bystander = warden.connect(&["db"], Legacy);
    bystander.begin_call("wait", json!({"gate": "open"}));
    db.expect("tools/call", 1);
    assert!(warden.agent("/mcp/db", Legacy).request("tools/call", log("error")).before.is_empty());
    lab.write("open", "");
    assert!(bystander.finish().before.is_empty());
}

#[test]
fn a_flood_of_notifications_leaves_an_event_and_spares_the_call() {
    let lab = Lab::new();
    let warden = lab.serve(&lab.mock("db", Legacy).entry(""));
    let mut flood = log("info");
    flood["arguments"]["count"] = 20_000.into();
    assert!(warden.agent("/mcp/db", Legacy).request("tools/call", flood).ok());
    assert!(warden.expect_event(json!({"kind": "protocol_error"}))["message"].as_str().unwrap().contains("burst"));
}

#[test]
fn a_reply_that_nobody_asked_for_reaches_nobody_and_leaves_an_event() {
    let lab = Lab::new();
    let warden = lab.serve(&lab.mock("db", Legacy).entry(""));
    let line = json!({"jsonrpc": "2.0", "id": 987_654, "result": {}}).to_string();
    assert_eq!(warden.connect(&["db"], Legacy).call("emit", json!({"line": line, "text": "own"})).text(), "own");
    warden.expect_event(json!({"server": "db", "kind": "protocol_error"}));
}

#[test]
fn a_stream_that_ends_with_no_reply_costs_one_call_and_leaves_an_event() {
    for era in ERAS {
        let lab = Lab::new();
        let db = lab.network_mock("db", era);
        db.set_faults(json!({"cut_stream": ["prompts/get"]}));
        let _server = db.launch();
        let warden = lab.serve(&db.remote_entry("/mcp", ""));
        let mut agent = warden.agent("/mcp/db", era);
        let cut = agent.request("prompts/get", json!({"name": "greet"}));
        assert!(fits(cut.refusal(), &json!({"reason": "connection_lost", "delivered": true})), "{cut:?}");
        assert_eq!((agent.echo("next").as_str(), db.seen("prompts/get").len()), ("next", 1));
        warden.expect_event(json!({"server": "db", "kind": "protocol_error"}));
    }
}

#[test]
fn a_subscription_to_what_we_do_not_know_goes_to_a_modern_server_as_it_is() {
    let lab = Lab::new();
    let db = lab.mock("db", Modern);
    db.set_faults(
        json!({"results": {"server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}}}),
    );
    let warden = lab.serve(&db.entry(""));
    let mut agent = warden.agent("/mcp/db", Modern);
    let filter = json!({"acme/weather": ["rain"]});
    let id = agent.begin("subscriptions/listen", json!({"notifications": filter}));
    assert_eq!(agent.hear()["params"]["notifications"], filter);
    announce(&warden, "acme/rain", json!({"mm": 3}), 1);
    assert_eq!(agent.hear()["params"], json!({"mm": 3, "_meta": {SUBSCRIPTION: id}}));
}
