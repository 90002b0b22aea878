//! The diagnosis of a hang, and a server's CPU. The suite `test_diagnosis.py` plants many more kinds of hang.

use crate::harness::*;

const ONE_TIMEOUT: &str = "tools.hang.call_timeout = '300ms'\nbreaker = { failures = 1, cooldown = '1h' }";

/// Gives the entry of a mock that a shell script launches as `"$@"`.
fn launched_by(script: &str, mock: &Mock, settings: &str) -> String {
    let args = json!([vec!["-c".into(), script.into(), "sh".into()], mock.argv.clone()].concat());
    format!("[servers.{}]\ncommand = 'sh'\nargs = {args}\nstop_grace = '100ms'\n{settings}\n", mock.name)
}

#[test]
fn a_launcher_explains_nothing_and_a_success_clears_the_diagnosis() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&launched_by(r#""$@"; exit"#, &db, &format!("start = 'lazy'\n{ONE_TIMEOUT}")));
    let mut agent = warden.agent("/mcp/db", Legacy);
    assert_eq!(agent.call("hang", json!({})).refusal()["reason"], "timeout");
    let event = warden.expect_event(json!({"kind": "breaker_opened"}));
    assert_eq!(event["diagnosis"]["kind"], "unknown", "{event}");
    let row = warden.expect("db", json!({"diagnosis": event["diagnosis"]}));
    assert!(row["why"].as_str().unwrap().contains("Ruled out"), "{row}");
    db.expect("notifications/cancelled", 1);

    warden.command(&["reset", "db"]);
    assert_eq!(agent.echo("well"), "well");
    assert!(warden.server("db")["diagnosis"].is_null());
}

#[test]
fn a_frozen_server_is_diagnosed_before_it_is_replaced_and_the_event_is_stored() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let freeze = r#"(until [ -e freeze ]; do sleep 0.05; done; rm freeze; kill -STOP $$) & exec "$@""#;
    let settings =
        format!("cwd = {}\nkeepalive = {{ interval = '100ms', timeout = '1s', misses = 1 }}", json!(lab.dir()));
    let mut warden = lab.serve(&launched_by(freeze, &db, &settings));
    let frozen = warden.expect("db", json!({"state": "ready"}))["pid"].clone();
    lab.write("freeze", "");
    let diagnosis = warden.expect_event(json!({"kind": "restarting"}))["diagnosis"].clone();
    assert_eq!(diagnosis["message"], format!("mock-server (pid {frozen}) is stopped by a signal"));
    warden.expect("db", json!({"state": "ready", "restarts": 1, "diagnosis": diagnosis}));

    warden.command(&["upgrade"]);
    assert_eq!(warden.server("db")["diagnosis"], diagnosis);
    assert!(warden.stop(Signal::TERM).success());
    let next = Warden::start(&lab, lab.command(&["serve"]));
    assert!(next.command(&["events"]).contains("is stopped by a signal"));
    let timeline = next.command(&["incidents", "1"]);
    let cause = timeline.split("\n## ").find(|section| section.starts_with("Cause"));
    assert!(cause.is_some_and(|cause| cause.contains("diagnosis of db: mock-server")), "{timeline}");
}

#[test]
fn a_server_that_we_only_connect_to_has_no_diagnosis() {
    let lab = Lab::new();
    let db = lab.network_mock("db", Modern);
    let _server = db.launch();
    let warden = lab.serve(&db.remote_entry("/mcp", ONE_TIMEOUT));
    warden.agent("/mcp/db", Modern).call("hang", json!({}));
    assert!(warden.expect_event(json!({"kind": "breaker_opened"}))["diagnosis"].is_null());
    assert!(warden.server("db")["cpu_percent"].is_null());
}

#[test]
fn the_cpu_of_short_lived_children_is_the_servers() {
    let lab = Lab::new();
    let work = r#"(while :; do sh -c 'i=0; while [ $i -lt 5000 ]; do i=$((i+1)); done'; sleep 0.02; done) & exec "$@""#;
    let idle = lab.mock("idle", Legacy).entry("");
    let warden = lab.serve(&(launched_by(work, &lab.mock("busy", Legacy), "") + &idle));
    eventually("the work is measured", || warden.server("busy")["cpu_percent"].as_u64() > Some(1));
    warden.expect("idle", json!({"cpu_percent": 0}));
}
