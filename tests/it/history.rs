//! What is on disk outlives the supervisor, and trouble with the disk stops no call.

use crate::harness::*;

fn database(lab: &Lab) -> std::path::PathBuf {
    mcpwarden::sys::paths::StateDir::at(lab.path("state")).database()
}

fn warning(warden: &Warden) -> String {
    warden.expect_event(json!({"kind": "warning"}))["message"].to_string()
}

#[test]
fn a_hold_the_events_and_the_tool_list_survive_sigkill() {
    let lab = Lab::new();
    let mock = lab.mock("db", Legacy);
    let config = mock.entry("start = 'lazy'");
    let mut warden = lab.serve(&config);
    assert_eq!(warden.agent("/mcp/db", Legacy).echo("hi"), "hi");
    let saved = || std::fs::read(database(&lab)).unwrap().windows(11).any(|bytes| bytes == b"inputSchema");
    eventually("the list is saved", saved);
    warden.command(&["evict", "db"]);
    warden.command(&["trip", "db", "--reason", "maintenance"]);
    let before = warden.events(json!({}));
    warden.stop(Signal::KILL);

    let warden = lab.serve(&config);
    warden.expect("db", json!({"breaker": {"state": "held"}}));
    assert!(warden.events(json!({})).starts_with(&before));
    assert!(
        warden.expect_event(json!({"kind": "unclean_end"}))["seq"].as_u64() > before.last().unwrap()["seq"].as_u64()
    );
    assert!(warden.agent("/mcp/db", Legacy).tools().contains(&"echo".into()));
    assert_eq!(mock.pids().len(), 1);
}

#[test]
fn with_a_damaged_database_calls_flow_and_the_operator_is_told() {
    let lab = Lab::new();
    let config = lab.mock("db", Legacy).entry("");
    lab.serve(&config).stop(Signal::TERM);
    std::fs::write(database(&lab), "not a database ".repeat(100)).unwrap();
    let warden = lab.serve(&config);
    assert_eq!(warden.agent("/mcp/db", Legacy).echo("hi"), "hi");
    assert!(warning(&warden).contains("was set aside"));
}

#[test]
fn with_no_room_to_write_calls_flow_old_holds_apply_and_new_ones_hold_in_memory() {
    let lab = Lab::new();
    let mock = lab.network_mock("b", Legacy);
    let _running = mock.launch();
    let config = lab.mock("a", Legacy).entry("start = 'lazy'") + &mock.remote_entry("/mcp", "");
    let mut warden = lab.serve(&config);
    warden.command(&["trip", "a"]);
    warden.stop(Signal::TERM);

    // A limit on the size of files, which the database is past already, stands for the full disk.
    let mut serve = lab.program("sh");
    serve.args(["-c", r#"ulimit -f 8; trap '' XFSZ; exec "$0" serve >/dev/null 2>&1"#]).arg(&lab.binary);
    let warden = Warden::start(&lab, serve);
    assert!(warning(&warden).contains("stay in memory"));
    warden.expect("a", json!({"breaker": {"state": "held"}}));
    assert_eq!(warden.agent("/mcp/b", Legacy).echo("hi"), "hi");
    lab.run(&["trip", "b"]);
    warden.expect("b", json!({"breaker": {"state": "held"}}));
}
