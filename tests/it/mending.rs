//! The state folder is made again when it is deleted, and a reload ends the access that it takes away.

use std::fs::{self, File};

use crate::harness::*;

const TOKEN: &str = "sesame-sesame-sesame";

/// It has no port, since one in use would keep a second supervisor out.
fn with_a_hold() -> (Mock, Warden) {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry(""));
    lab.write("config.toml", db.entry(""));
    warden.command(&["reload"]);
    warden.expect("db", json!({"state": "ready"}));
    warden.command(&["trip", "db"]);
    (db, warden)
}

fn delete_state_folder(lab: &Lab) {
    fs::rename(lab.path("state"), lab.path("gone")).unwrap();
    fs::remove_dir_all(lab.path("gone")).unwrap();
}

fn is_held(warden: &Warden) -> bool {
    warden.connect(&["db"], Legacy).call("echo", json!({})).refusal()["reason"] == "held"
}

#[test]
fn deleted_sockets_come_back_and_connect_waits_for_them() {
    let (db, warden) = with_a_hold();
    ["state/agents", "state/control"].iter().for_each(|socket| fs::remove_file(warden.lab.path(socket)).unwrap());
    assert!(is_held(&warden));
    assert_eq!((warden.status()["pid"].clone(), db.pids().len()), (json!(warden.process.pid()), 1));
    assert!(warden.command(&["events"]).contains("were made again"));
}

#[test]
fn a_deleted_folder_keeps_a_second_supervisor_out_and_comes_back_with_its_holds_and_history() {
    let (db, mut warden) = with_a_hold();
    let lab = warden.lab.clone();
    warden.command(&["upgrade"]);
    delete_state_folder(&lab);
    let second = lab.run(&["serve"]);
    assert!(second.code == Some(1) && second.stderr.contains("already holds"), "{second:?}");
    assert!(is_held(&warden) && db.pids().len() == 1);

    warden.expect_event(json!({"kind": "breaker_held"}));
    warden.stop(Signal::KILL);
    let next = lab.serve(&db.entry(""));
    assert!(is_held(&next));
    assert_eq!(next.events(json!({"kind": "breaker_held"})).len(), 1);
}

#[test]
fn a_stop_just_after_the_database_was_deleted_keeps_the_holds() {
    let (db, mut warden) = with_a_hold();
    let lab = warden.lab.clone();
    delete_state_folder(&lab);
    warden.stop(Signal::TERM);
    assert!(is_held(&lab.serve(&db.entry(""))));
}

#[test]
fn a_supervisor_whose_folder_another_has_taken_stops_and_leaves_its_sockets() {
    let (db, mut warden) = with_a_hold();
    let lab = warden.lab.clone();
    warden.process.signal(Signal::STOP);
    delete_state_folder(&lab);
    fs::create_dir(lab.path("state")).unwrap();
    let lock = File::create(lab.path("state/supervisor.lock")).unwrap();
    lock.lock().unwrap();
    let _sockets = ["state/agents", "state/control"].map(|path| std::os::unix::net::UnixListener::bind(lab.path(path)));
    warden.process.signal(Signal::CONT);

    assert!(warden.process.wait().success() && db.running().is_empty());
    assert!(warden.log().contains("another supervisor has taken"));
    assert!(lab.path("state/agents").exists() && lab.path("state/control").exists());
    assert!(!lab.path("state/history.db").exists());
}

#[test]
fn a_new_token_ends_the_streams_of_the_old_one_and_no_port_ends_every_connection() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry(""));
    let (http, mut stdio) = (warden.agent("/mcp/db", Legacy), warden.connect(&["db"], Legacy));
    let (_, mut stream) = http.transport.aside("GET", "").unwrap();
    let mut idle = Connection::open(lab.port).unwrap();
    stdio.begin_call("wait", json!({"gate": "go"}));
    db.expect("tools/call", 1);

    warden.command(&["reload"]);
    assert!(stream.is_silent_for(std::time::Duration::from_millis(100)));
    lab.configure(&format!("token = '{TOKEN}'\n{}", db.entry("")));
    warden.command(&["reload"]);
    assert!(stream.is_hung_up());
    assert_eq!(idle.request("GET", "/metrics", &[], "").unwrap().status, 401);

    lab.write("config.toml", db.entry(""));
    warden.command(&["reload"]);
    assert!(idle.is_hung_up());
    lab.write("go", "");
    assert!(stdio.finish().ok());
}
