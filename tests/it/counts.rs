//! Every call that is answered counts exactly once, wherever it ends.

use crate::harness::*;

/// Gives an agent's calls, errors and refusals.
fn counts(warden: &Warden, name: &str) -> [u64; 3] {
    let agents = warden.lab.run(&["agents", "--json"]).json();
    let agent = agents["agents"].as_array().unwrap().iter().find(|agent| agent["name"] == name).unwrap();
    ["calls", "errors", "refused"].map(|field| agent[field].as_u64().unwrap())
}

#[test]
fn calls_that_reach_no_server_count_for_their_agent_and_for_the_server_that_they_name() {
    for era in ERAS {
        let lab = Lab::new();
        let db = lab.mock("db", era).entry("deny_tools = ['crash']");
        let kept = db + "[servers.broken]\ncommand = 'false'\nrestart = { attempts = 1 }\n";
        let warden = lab.serve(&(kept.clone() + &lab.mock("old", era).entry("")));
        warden.expect("broken", json!({"state": "failed"}));
        let mut agent = warden.agent("/mcp?agent=coder", era);
        let mut direct = warden.agent("/mcp/old?agent=coder", era);
        assert!(agent.call("db__echo", json!({})).ok() && agent.call("old__echo", json!({})).ok());
        assert!(agent.call("broken__echo", json!({})).refusal()["call"].is_u64());
        for tool in ["db__nonesuch", "db__crash", "nobody__echo"] {
            assert_eq!(agent.call(tool, json!({})).code(), Some(-32602));
        }
        lab.configure(&kept);
        warden.command(&["reload"]);
        assert!(!agent.call("old__echo", json!({})).ok() && !direct.call("echo", json!({})).ok());
        agent.tools();

        assert_eq!(counts(&warden, "coder"), [8, 0, 6]);
        warden.expect("broken", json!({"last_minute": {"calls": 0, "refused": 1}, "impact": {"calls": 1}}));
        warden.expect("db", json!({"last_minute": {"calls": 1, "refused": 2}, "impact": null, "health": "healthy"}));
        assert!(!Connection::once(lab.port, "GET", "/metrics", &[], "").body.contains("\"old\""));
    }
}

#[test]
fn a_call_that_breaks_its_eras_rules_is_counted_and_so_is_one_to_an_endpoint_that_is_gone() {
    let lab = Lab::new();
    let warden = lab.serve(&lab.mock("db", Modern).entry(""));
    let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "echo"}}).to_string();
    for (target, status) in [("/mcp/db?agent=careless", 400), ("/mcp/gone?agent=careless", 404)] {
        let headers = [("Content-Type", "application/json")];
        assert_eq!(Connection::once(lab.port, "POST", target, &headers, &call).status, status);
    }
    assert_eq!(counts(&warden, "careless"), [2, 0, 2]);
    warden.expect("db", json!({"last_minute": {"refused": 1}}));
}

#[test]
fn a_call_with_a_question_counts_once_and_one_that_is_cancelled_while_it_waits_counts_too() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry("max_in_flight = 1"));
    assert!(warden.agent("/mcp/db?agent=asked", Modern).call("ask", json!({})).ok());
    assert_eq!(counts(&warden, "asked"), [1, 0, 0]);

    let mut agent = warden.connect(&["db", "--as", "hasty"], Legacy);
    agent.begin_call("hang", json!({}));
    let waiting = agent.begin_call("echo", json!({}));
    warden.expect("db", json!({"waiting": 1}));
    agent.notify("notifications/cancelled", json!({"requestId": waiting}));
    warden.expect("db", json!({"waiting": 0}));
    assert_eq!(counts(&warden, "hasty"), [1, 0, 0]);
}

#[test]
fn the_ids_of_refused_and_failed_calls_rise_across_an_upgrade_and_a_restart() {
    let lab = Lab::new();
    let config = lab.mock("db", Legacy).entry("tools.hang.call_timeout = '100ms'\nbreaker = { failures = 1 }");
    let id =
        |warden: &Warden| warden.agent("/mcp/db", Legacy).call("hang", json!({})).refusal()["call"].as_u64().unwrap();
    let warden = lab.serve(&config);
    let mut ids = vec![id(&warden), id(&warden)];
    warden.command(&["upgrade"]);
    ids.push(id(&warden));
    drop(warden);
    ids.push(id(&lab.serve(&config)));
    assert!(ids.is_sorted_by(|one, next| one < next) && ids[3] < 1 << 53, "{ids:?}");
}

#[test]
fn an_error_of_our_own_names_its_call() {
    let lab = Lab::new();
    let warden = lab.serve(&lab.mock("db", Legacy).entry(""));
    let mut outdated = warden.agent("/mcp/db", Modern);
    outdated.version = "2027-01-01";
    for reply in [warden.agent("/mcp", Legacy).call("nowhere__echo", json!({})), outdated.call("echo", json!({}))] {
        let id = reply.message["error"]["data"]["call"].as_u64().unwrap_or_else(|| panic!("{reply:?}"));
        assert_eq!(lab.run(&["calls", &id.to_string(), "--json"]).json()["outcome"], "refused");
    }
}
