//! All messages in memory share one budget of eight times `max_message`, of which large ones share five.

use std::process::Stdio;

use crate::harness::*;

const MIB: usize = 1 << 20;
/// Five messages with this much text fit in five times 1 MiB, and leave no room for a sixth.
const NEARLY_MIB: usize = MIB - 1000;
const SHARED_PARTS: usize = 5;
const FRAGILE: &str = "call_timeout = '10m'\nbreaker = { failures = 1 }";

fn padding(bytes: usize) -> Value {
    json!({"gate": "go", "padding": "x".repeat(bytes)})
}

/// Fills the shared parts with calls that wait for the gate `go`, by turns over HTTP and through one `connect`.
fn fill_with_requests(warden: &Warden, server: &str) -> (Vec<Agent<Http>>, Agent<Bridge>) {
    let mut over_http = Vec::new();
    let mut over_stdio = warden.connect(&[server], Legacy);
    for number in 0..SHARED_PARTS {
        if number % 2 == 0 {
            over_http.push(warden.agent(&format!("/mcp/{server}"), Modern));
            over_http.last_mut().unwrap().begin_call("wait", padding(NEARLY_MIB));
        } else {
            over_stdio.begin_call("wait", padding(NEARLY_MIB));
        }
    }
    warden.expect(server, json!({"in_flight": SHARED_PARTS}));
    (over_http, over_stdio)
}

#[test]
fn large_calls_in_flight_are_bounded_together_and_small_ones_pass() {
    let lab = Lab::new();
    let entries = lab.mock("slow", Legacy).entry(FRAGILE) + &lab.mock("db", Legacy).entry(FRAGILE);
    let warden = lab.serve_capped(&format!("max_message = '1MiB'{entries}"));
    let (mut over_http, mut over_stdio) = fill_with_requests(&warden, "slow");

    let (mut http, mut stdio) = (warden.agent("/mcp/db", Legacy), warden.connect(&["db"], Modern));
    let (small, large) = ("x".repeat(63 << 10), "x".repeat(64 << 10));
    let reply = http.call("echo", json!({"text": large}));
    assert!(reply.status == 503 && reply.raw.contains("max_message"), "{reply:?}");
    let reply = stdio.call("echo", json!({"text": large}));
    assert!(reply.message["id"] == stdio.id && reply.raw.contains("try again"), "{reply:?}");
    assert!(http.echo(&small) == small && stdio.echo(&small) == small);
    let warning = warden.expect_event(json!({"kind": "warning"}));
    assert!(warning["message"].as_str().unwrap().contains("memory for messages"), "{warning}");

    lab.write("go", "");
    assert!(over_http.iter_mut().all(|agent| agent.finish().ok()) && over_stdio.finish().ok());
    assert!(http.echo(&large) == large && stdio.echo(&large) == large);
}

#[test]
fn a_reload_changes_the_budget() {
    let lab = Lab::new();
    let entries = lab.mock("slow", Legacy).entry(FRAGILE);
    let warden = lab.serve_capped(&format!("max_message = '1MiB'{entries}"));
    let _waiting = fill_with_requests(&warden, "slow");
    let call = || warden.agent("/mcp/slow", Modern).call("echo", padding(100_000));
    assert_eq!(call().status, 503);
    lab.configure(&format!("max_message = '2MiB'{entries}"));
    warden.command(&["reload"]);
    assert!(call().ok());
}

#[test]
fn calls_that_an_upgrade_holds_back_count_too() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve_capped(&format!("max_message = '1MiB'{}", db.entry(FRAGILE)));
    let mut agents: Vec<_> = (0..SHARED_PARTS + 2).map(|_| warden.agent("/mcp/db", Modern)).collect();
    agents[0].begin_call("wait", padding(0));
    db.expect("tools/call", 1);
    let mut upgrade = Process::spawn(lab.command(&["upgrade", "--wait", "5m"]).stdout(Stdio::null()));
    eventually("the upgrade waits", || warden.command(&["status"]).to_lowercase().contains("upgrad"));
    for agent in &mut agents[1..] {
        agent.begin_call("wait", padding(NEARLY_MIB));
    }
    eventually("one is refused", || warden.command(&["events"]).contains("memory for messages"));

    lab.write("go", "");
    assert!(upgrade.wait().success());
    let refused: Vec<_> = agents.iter_mut().map(Agent::finish).filter(|reply| !reply.ok()).collect();
    assert!(refused.len() == 1 && refused[0].status == 503, "{refused:?}");
}

#[test]
fn large_replies_take_turns_on_every_transport_while_requests_fill_the_budget() {
    let lab = Lab::new();
    let remotes = ["mcp", "sse", "ws"].map(|name| lab.network_mock(name, Legacy));
    let _servers = remotes.each_ref().map(Mock::launch);
    let mut entries: String = remotes.iter().map(|it| it.remote_entry(&format!("/{}", it.name), FRAGILE)).collect();
    entries.extend(["stdio", "slow"].map(|name| lab.mock(name, Legacy).entry(FRAGILE)));
    let warden = lab.serve_capped(&format!("max_message = '1MiB'{entries}"));
    let _waiting = fill_with_requests(&warden, "slow");

    let agents = ["mcp", "sse", "ws", "stdio"].repeat(3).into_iter();
    let agents: Vec<_> = agents.map(|server| warden.agent(&format!("/mcp/{server}"), Modern)).collect();
    std::thread::scope(|scope| {
        for mut agent in agents {
            scope.spawn(move || assert_eq!(agent.call("big", json!({"bytes": 600_000})).text().len(), 600_000));
        }
    });
}

#[test]
fn replies_that_nobody_reads_are_bounded_and_do_not_count_against_their_server() {
    // This is more than a socket's buffers take.
    const RESULT: usize = 6 * MIB - 1000;
    const DEAF: usize = 10;
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve_capped(&format!("max_message = '6MiB'{}", db.entry(FRAGILE)));
    let mut deaf: Vec<_> = (0..DEAF).map(|_| warden.agent("/mcp/db", Modern)).collect();
    for agent in &mut deaf {
        agent.begin_call("big", json!({"bytes": RESULT}));
    }
    db.expect("tools/call", DEAF);
    assert_eq!(warden.agent("/mcp/db", Legacy).echo("hi"), "hi");
    warden.expect("db", json!({"in_flight": 0, "breaker": {"state": "closed"}}));

    let (kept, dropped): (Vec<_>, Vec<_>) = deaf.iter_mut().map(Agent::finish).partition(Reply::ok);
    let no_room = json!({"reason": "too_large", "delivered": true});
    assert!(dropped.iter().all(|reply| fits(reply.refusal(), &no_room) && reply.raw.contains("other messages")));
    assert_eq!(kept.len(), 7, "{dropped:?}");
    assert!(deaf[0].call("big", json!({"bytes": RESULT})).ok());
}

#[test]
fn a_connect_that_leaves_the_budget_unread_is_closed_for_the_sake_of_others() {
    const CALLS: usize = 9;
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve_capped(&format!("max_message = '1MiB'{}", db.entry(FRAGILE)));
    let mut hoarder = warden.connect(&["db"], Legacy);
    let big = json!({"name": "big", "arguments": {"bytes": NEARLY_MIB}});
    let lines: String = (0..CALLS).map(|_| format!("{}\n", hoarder.compose("tools/call", big.clone()))).collect();
    hoarder.transport.write(&lines).unwrap();
    db.expect("tools/call", CALLS);
    warden.expect("db", json!({"in_flight": 0}));

    eventually("a large call passes", || warden.agent("/mcp/db", Modern).call("echo", padding(NEARLY_MIB)).ok());
    assert!((0..CALLS).any(|_| hoarder.finish().refusal()["reason"] == "connection_lost"));
}

#[test]
fn calls_through_a_connect_keep_their_order_around_one_that_is_scanned_on_another_thread() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve_capped(&db.entry(FRAGILE));
    let mut agent = warden.connect(&["db"], Legacy);
    assert_eq!(agent.echo("hi"), "hi");
    let sizes = [10, MIB, 20, MIB / 2, 30];
    for bytes in sizes {
        agent.begin_call("echo", padding(bytes));
    }
    assert!(sizes.iter().all(|_| agent.finish().ok()));
    let size_of = |entry: &Value| entry["message"]["params"]["arguments"]["padding"].as_str().map(str::len);
    assert_eq!(db.calls().iter().filter_map(size_of).collect::<Vec<_>>(), sizes);
}
