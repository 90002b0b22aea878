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

fn install_script(lab: &Lab, content: &str) {
    let script = lab.write("script", content);
    fs::set_permissions(&script, fs::Permissions::from_mode(0o700)).unwrap();
    install(lab, &script);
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
        install_script(&lab, content);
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
fn the_last_check_sees_the_connections_and_sessions_that_are_handed_over() {
    let lab = Lab::new();
    let warden = serve_installed(&lab, &lab.mock("db", Legacy).entry(""));
    let mut http = warden.agent("/mcp/db", Legacy);
    let mut stdio = warden.connect(&["db"], Legacy);
    assert_eq!([http.echo("before"), stdio.echo("before")], ["before"; 2]);
    let binary = lab.binary.display();
    let recorder = format!(
        "#!/bin/bash
        [ $1 = resume ] && cat /proc/self/fd/$2 >~/resumed.json && exec '{binary}' \"$@\"
        tee ~/checked.json | '{binary}' \"$@\""
    );
    install_script(&lab, &recorder);
    warden.command(&["upgrade"]);

    let read = |name| serde_json::from_str::<Value>(&lab.read(name)).unwrap();
    let checked = read("checked.json");
    let resumed = read("resumed.json");
    assert_eq!(checked["gateway"]["connections"].as_array().unwrap().len(), 2);
    assert_eq!(checked["gateway"]["sessions"].as_array().unwrap().len(), 1);
    assert_eq!(checked["gateway"], resumed["gateway"]);
    assert_eq!(checked["descriptors"].as_array().unwrap().len(), resumed["descriptors"].as_array().unwrap().len());
}

#[test]
fn a_binary_that_cannot_read_the_connections_is_refused_and_nothing_is_lost() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = serve_installed(&lab, &db.entry(""));
    let mut http = warden.agent("/mcp/db", Legacy);
    let mut stdio = warden.connect(&["db"], Legacy);
    let note = json!({"uri": "mock://db/note"});
    assert!(stdio.request("resources/subscribe", note.clone()).ok());
    let line = stdio.compose("tools/call", json!({"name": "echo", "arguments": {"text": "halved"}})).to_string() + "\n";
    stdio.transport.write(&line[..30]).unwrap();
    // This stand-in accepts any handover without a connection. It refuses one that has some when the test says so.
    let stand_in = r#"#!/bin/sh
        [ $1 = resume ] && exit 1
        grep -qF '"connections":[{' || { echo mcpwarden accepts this handover >&2; exit; }
        echo checking >~/stage
        until [ -e ~/refuse ]; do sleep 0.05; done
        echo cannot read a connection >&2"#;
    install_script(&lab, stand_in);

    let run = std::thread::scope(|scope| {
        let upgrade = scope.spawn(|| lab.run(&["upgrade"]));
        eventually("the connections are being checked", || lab.path("stage").exists());
        http.begin_call("echo", json!({"text": "parked"}));
        lab.write("refuse", "");
        upgrade.join().unwrap()
    });
    assert!(run.code == Some(1) && run.stderr.contains("cannot read a connection"), "{run:?}");

    stdio.transport.write(&line[30..]).unwrap();
    assert_eq!([http.finish().text(), stdio.finish().text()], ["parked", "halved"]);
    http.call("announce", json!({"method": "notifications/resources/updated", "params": note}));
    assert_eq!(stdio.hear()["params"], note);
    assert_eq!(warden.agent("/mcp/db", Modern).echo("newcomer"), "newcomer");
    assert_eq!(warden.status()["generation"], 1);
    assert_eq!((db.pids().len(), db.calls().len()), (1, 4));
}

#[test]
fn a_signal_that_arrives_during_the_exec_is_kept_for_the_new_binary() {
    let lab = Lab::new();
    let mut warden = serve_installed(&lab, "");
    // This script stands between the two binaries for as long as it takes to send the signal.
    let wrapper = format!("#!/bin/bash\n[ $1 = resume ] && kill -HUP $$\nexec '{}' \"$@\"", lab.binary.display());
    install_script(&lab, &wrapper);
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
