//! The first release's database, login and import record still open.

use std::fs;
use std::path::Path;

use super::{fixture, json_values, keeps_all_of, read_fixture};
use crate::harness::*;

const CLIENT_FILES: [&str; 3] = [".cursor/mcp.json", ".codex/config.toml", ".hermes/config.yaml"];

/// Events and catalogs are deleted after 30 days, so their rows are dated today.
fn postpone_expiry(database: &Path) {
    let today = "SET at_micros = unixepoch() * 1000000";
    let database = rusqlite::Connection::open(database).unwrap();
    database.execute_batch(&format!("UPDATE events {today}; UPDATE catalogs {today}")).unwrap();
}

/// Serves the captured database under the captured config, in which every server starts only when it is called.
fn serve_database() -> Warden {
    let lab = Lab::new();
    lab.set_env("DB_KEY", "made-up-walnut-lantern");
    let database = lab.write("state/history.db", fs::read(fixture("database/history.db")).unwrap());
    postpone_expiry(&database);
    lab.write("db.env", read_fixture(&lab, "database/db.env"));
    let captured = read_fixture(&lab, "database/config.toml");
    let tables: Vec<_> = captured.lines().filter(|line| !line.starts_with("gateway")).collect();
    lab.write("config.toml", format!("{}\ngateway.listen = '127.0.0.1:{}'", tables.join("\n"), lab.port));
    // A catalog's digest covers the config's folder, which by this path is the same as when it was captured.
    Warden::start(&lab, lab.command(&["--config", "/proc/self/cwd/config.toml", "serve"]))
}

#[test]
fn its_events_read_as_they_did() {
    let warden = serve_database();
    let captured = json_values(&read_fixture(&warden.lab, "database/events.jsonl"));
    let events = warden.events(json!({}));
    for (index, released) in captured.as_array().unwrap().iter().enumerate() {
        assert!(keeps_all_of(&events[index], released), "{released} became {}", events[index]);
    }
    assert_eq!(warden.events(json!({"kind": "warning"})), [] as [Value; 0]);
}

#[test]
fn its_database_is_read_with_no_supervisor_and_is_not_changed_by_that() {
    let (lab, released) = (Lab::new(), fs::read(fixture("database/history.db")).unwrap());
    let database = lab.write("state/history.db", &released);
    let captured = read_fixture(&lab, "database/events.jsonl");
    assert!(lab.run(&["events", "--json"]).ok().lines().count() >= captured.lines().count());
    for command in [&["calls", "--finished", "--failed", "--json"][..], &["incidents", "--json"]] {
        assert_eq!(lab.run(command).ok(), "");
    }
    assert_eq!(lab.run(&["uptime", "--json"]).json()["servers"], json!([]));
    assert!(lab.run(&["status", "--at", "1m"]).stderr.contains("no supervisor ran"));
    assert!(fs::read(database).unwrap() == released);
}

#[test]
fn its_database_takes_calls_once_it_is_migrated() {
    let warden = serve_database();
    warden.agent("/mcp/modern", Modern).call("echo", json!({}));
    assert!(warden.command(&["calls", "--finished"]).contains("refused"));
    assert!(warden.command(&["incidents"]).contains("planned"));
}

#[test]
fn its_holds_still_apply() {
    let warden = serve_database();
    warden.expect("modern", json!({"breaker": {"state": "held", "hold": {"by": "root"}}}));
    for (path, tool) in [("/mcp/db", "crash"), ("/mcp/modern", "echo")] {
        assert_eq!(warden.agent(path, Modern).call(tool, json!({})).refusal()["reason"], "held");
    }
    assert_eq!(warden.server("db")["tool_breakers"]["crash"]["hold"]["reason"], "it crashes");
}

#[test]
fn its_catalogs_are_listed_without_starting_a_server() {
    let warden = serve_database();
    for name in ["db", "private", "remote"] {
        assert!(warden.agent(&format!("/mcp/{name}"), Legacy).tools().contains(&"whoami".into()), "{name}");
        assert_eq!(warden.server(name)["state"], "stopped");
    }
}

#[test]
fn its_login_is_presented_to_the_server() {
    let lab = Lab::new();
    let api = lab.network_mock("api", Legacy);
    api.set_faults(json!({"authorization": "Bearer made-up-access-token"}));
    let _running = api.launch();
    let login = read_fixture(&lab, "login/api.json");
    let captured_url = json_values(&login)[0]["resource"].as_str().unwrap().to_owned();
    lab.write("state/credentials/api.json", login.replace(&captured_url, &api.url("")));
    let warden = lab.serve(&api.remote_entry("/mcp", ""));
    assert_eq!(warden.agent("/mcp/api", Legacy).echo("logged in"), "logged in");
}

fn copy_fixtures(lab: &Lab, folder: &str, names: &[&str]) {
    for name in names {
        lab.write(name, read_fixture(lab, &format!("{folder}/{name}")));
    }
}

#[test]
fn its_import_is_undone_to_the_letter() {
    let lab = Lab::new();
    copy_fixtures(&lab, "import/after", &CLIENT_FILES);
    copy_fixtures(&lab, "import/after", &["config.toml", "env/my-notes.env", "state/imports/changes.json"]);
    lab.run(&["import", "--undo"]).ok();
    for name in CLIENT_FILES {
        assert_eq!(lab.read(name), read_fixture(&lab, &format!("import/before/{name}")));
    }
    assert!(!lab.read("config.toml").contains("[servers."), "{}", lab.read("config.toml"));
}

#[test]
fn servers_that_it_imported_are_recognised_by_their_comments() {
    let lab = Lab::new();
    lab.set_env("DB_KEY", "made-up-walnut-lantern");
    copy_fixtures(&lab, "import/before", &CLIENT_FILES);
    copy_fixtures(&lab, "import/after", &["env/my-notes.env"]);
    // After this edit only the digest in its comment ties a server to the client's entry.
    let edited = read_fixture(&lab, "import/after/config.toml").replace("--dir=.", "--dir=elsewhere");
    lab.write("config.toml", &edited);
    lab.run(&["import"]).ok();
    assert_eq!(lab.read("config.toml"), edited);
}
