//! Servers that are reached by URL.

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
