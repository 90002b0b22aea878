//! Servers that are reached by URL.

mod odd_servers;

use crate::harness::*;

#[test]
fn every_transport_is_detected_and_loopback_takes_no_proxy() {
    let lab = Lab::new();
    let (api, proxy) = (lab.network_mock("api", Legacy), lab.network_mock("proxy", Legacy));
    let _running = (api.launch(), proxy.launch());
    lab.set_env("ALL_PROXY", &proxy.url(""));
    lab.set_env("http_proxy", &proxy.url(""));
    let names = ["mcp", "sse", "ws"];
    let entries = names.map(|name| format!("[servers.{name}]\nurl = \"{}\"\n", api.url(&format!("/{name}"))));
    let warden = lab.serve(&entries.concat());
    let large = "é".repeat(50_000);
    for name in names {
        assert!(warden.agent(&format!("/mcp/{name}"), Modern).echo(&large) == large, "{name}");
    }
    assert_eq!(proxy.journal(&json!({"event": "connection"})), [] as [Value; 0]);
}

#[test]
fn a_key_that_is_rotated_in_its_file_is_picked_up_unnoticed() {
    let lab = Lab::new();
    let api = lab.network_mock("api", Legacy);
    let _running = api.launch();
    lab.write("key", "first-key\n");
    let warden = lab.serve(&api.remote_entry("/mcp", "headers = { Authorization = \"Bearer ${file:key}\" }"));
    let mut agent = warden.agent("/mcp/api", Legacy);
    assert_eq!(agent.echo("one"), "one");
    lab.write("key", "second-key\n");
    api.set_faults(json!({"authorization": "Bearer second-key"}));
    assert_eq!(agent.echo("two"), "two");
    assert_eq!((api.calls().len(), api.seen("initialize").len()), (2, 1));
}

#[test]
fn a_session_is_deleted_when_the_supervisor_stops() {
    let lab = Lab::new();
    let api = lab.network_mock("api", Legacy);
    let _running = api.launch();
    let mut warden = lab.serve(&api.remote_entry("/mcp", ""));
    warden.expect("api", json!({"state": "ready"}));
    warden.stop(Signal::TERM);
    eventually("the session is deleted", || api.journal(&json!({"verb": "DELETE"})).len() == 1);
}

#[test]
fn a_session_and_its_ids_go_on_across_an_upgrade() {
    let lab = Lab::new();
    let api = lab.network_mock("api", Legacy);
    let _running = api.launch();
    let warden = lab.serve(&api.remote_entry("/mcp", ""));
    assert_eq!(warden.agent("/mcp/api", Modern).echo("before"), "before");
    warden.command(&["upgrade"]);
    assert_eq!(warden.agent("/mcp/api", Modern).echo("after"), "after");
    let ids: Vec<_> = api.calls().iter().map(|call| call["message"]["id"].as_u64().unwrap()).collect();
    assert!(api.seen("initialize").len() == 1 && ids[0] < ids[1], "{ids:?}");
}

#[test]
fn a_reloaded_max_message_reaches_the_links_that_are_open() {
    let lab = Lab::new();
    let (local, api) = (lab.mock("local", Legacy), lab.network_mock("api", Legacy));
    let _running = api.launch();
    let names = ["mcp", "sse", "ws", "local"];
    let entry = |name| format!("[servers.{name}]\nurl = \"{}\"\n", api.url(&format!("/{name}")));
    let servers = names[..3].iter().map(entry).collect::<String>() + &local.entry("");
    let warden = lab.serve(&format!("max_message = \"100KiB\"\n{servers}"));
    let big = |name| warden.agent(&format!("/mcp/{name}"), Modern).call("big", json!({"bytes": 200_000}));
    names.iter().for_each(|name| assert_eq!(big(name).refusal()["reason"], "too_large", "{name}"));
    lab.configure(&servers);
    warden.command(&["reload"]);
    names.iter().for_each(|name| assert!(big(name).ok(), "{name}"));
    assert_eq!((local.pids().len(), api.seen("initialize").len()), (1, 3));
}

#[test]
fn a_reset_ends_the_rest_that_a_server_asked_for() {
    let lab = Lab::new();
    let api = lab.network_mock("api", Modern);
    let _running = api.launch();
    let warden = lab.serve(&api.remote_entry("/mcp", ""));
    let mut agent = warden.agent("/mcp/api", Modern);
    assert_eq!(agent.echo("one"), "one");
    api.set_faults(json!({"http_status": 429, "http_headers": {"Retry-After": "3000"}}));
    assert_eq!(agent.call("echo", json!({})).refusal()["reason"], "rate_limited");
    api.set_faults(json!({}));
    warden.command(&["reset", "api"]);
    assert_eq!(agent.echo("two"), "two");
}
