//! Replacing the binary in place, and failing to.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Stdio;

use crate::harness::*;

/// Repoints the link that the supervisor was started by, as some package managers do.
fn install(lab: &Lab, binary: &Path) {
    symlink(binary, lab.path("installed.new")).unwrap();
    fs::rename(lab.path("installed.new"), lab.path("installed")).unwrap();
}

fn serve_installed(lab: &Lab, config: &str) -> Warden {
    install(lab, &lab.binary);
    lab.configure(config);
    let mut serve = lab.program(lab.path("installed"));
    serve.arg("serve");
    Warden::start(lab, serve)
}

#[test]
fn servers_breakers_holds_logs_and_secrets_come_through() {
    let lab = Lab::new();
    lab.set_env("DB_KEY", "walnut-lantern-secret");
    let (db, broken, held) = (lab.mock("db", Legacy), lab.mock("broken", Modern), lab.mock("held", Legacy));
    let socket = lab.network_mock("socket", Legacy);
    let entries = [
        db.entry("env = { KEY = '${DB_KEY}' }"),
        broken.entry("call_timeout = '100ms'\nbreaker = { failures = 1, cooldown = '1h' }"),
        held.entry(""),
        socket.entry(&format!("url = '{}'", socket.url("/ws"))),
    ];
    let mut warden = serve_installed(&lab, &entries.concat());
    let mut agent = warden.connect(&["db"], Legacy);
    agent.call("emit", json!({"stderr": "before\n"}));
    warden.agent("/mcp/broken", Modern).call("hang", json!({}));
    warden.command(&["trip", "held"]);
    assert_eq!(warden.agent("/mcp/socket", Legacy).echo("linked"), "linked");

    warden.command(&["upgrade"]);
    assert_eq!(warden.status()["generation"], 2);
    agent.call("emit", json!({"stderr": "after walnut-lantern-secret\n"}));
    eventually("the log goes on", || warden.command(&["logs", "db"]).contains("after [redacted]"));
    assert!(warden.command(&["logs", "db"]).contains("before"));
    assert_eq!(warden.agent("/mcp/socket", Legacy).echo("relinked"), "relinked");
    assert_eq!([&db, &socket].map(|mock| mock.pids().len()), [1, 1]);
    assert_eq!(["broken", "held"].map(|name| warden.server(name)["breaker"]["state"].clone()), ["open", "held"]);

    assert_eq!(agent.call("crash", json!({})).refusal()["reason"], "connection_lost");
    assert_eq!(agent.echo("restarted"), "restarted");
    warden.stop(Signal::KILL);
    eventually("the inherited servers are gone", || socket.running().is_empty() && held.running().is_empty());
}

#[test]
fn a_binary_that_is_broken_or_rejects_the_config_leaves_the_old_one_serving() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = serve_installed(&lab, &db.entry(""));
    let mut agent = warden.agent("/mcp/db", Legacy);
    let mut refused = |cause: &str| {
        let run = lab.run(&["upgrade"]);
        assert!(run.code == Some(1) && run.stderr.contains(cause), "{run:?}");
        assert_eq!((agent.echo("still").as_str(), &warden.status()["generation"]), ("still", &json!(1)));
    };
    for (content, cause) in [("#!/bin/sh\nexit 0", "not a working"), ("#!/bin/sh\necho too new >&2; exit 1", "too new")]
    {
        let script = lab.write("script", content);
        fs::set_permissions(&script, fs::Permissions::from_mode(0o700)).unwrap();
        install(&lab, &script);
        refused(cause);
    }
    install(&lab, &lab.path("nothing"));
    refused("cannot find");
    install(&lab, &lab.binary);
    lab.configure(&db.entry("call_timout = '1s'"));
    refused("call_timout");
    assert_eq!(db.pids().len(), 1);
}

#[test]
fn a_signal_that_arrives_during_the_exec_is_kept_for_the_new_binary() {
    let lab = Lab::new();
    let mut warden = serve_installed(&lab, "");
    // Stands between the two binaries, for as long as it takes to send the signal.
    let wrapper = format!("#!/bin/bash\n[ $1 = resume ] && kill -HUP $$\nexec '{}' \"$@\"", lab.binary.display());
    let script = lab.write("script", wrapper);
    fs::set_permissions(&script, fs::Permissions::from_mode(0o700)).unwrap();
    install(&lab, &script);
    warden.command(&["upgrade"]);
    warden.expect_event(json!({"kind": "reloaded", "by": "SIGHUP"}));
    assert_eq!(warden.process.exited(), None);
}

#[test]
fn an_edit_to_the_config_moves_the_listeners_as_a_reload_would() {
    let lab = Lab::new();
    let warden = serve_installed(&lab, "token = 'walnut-lantern'");
    lab.write("config.toml", "");
    warden.command(&["upgrade"]);
    assert!(Connection::open(lab.port).is_err(), "the port is open, and its token is gone");
}

#[test]
fn while_an_upgrade_waits_a_reload_is_refused_and_a_stop_is_obeyed() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let mut warden = serve_installed(&lab, &db.entry(""));
    let mut agent = warden.connect(&["db"], Legacy);
    agent.begin_call("hang", json!({}));
    db.expect("tools/call", 1);
    let _upgrade = Process::spawn(lab.command(&["upgrade", "--wait", "2m"]).stderr(Stdio::null()));
    eventually("a reload is refused", || lab.run(&["reload"]).stderr.contains("an upgrade is under way"));
    warden.command(&["stop"]);
    assert!(warden.process.wait().success() && db.running().is_empty());
}
