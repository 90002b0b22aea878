//! From a client's config to a guarded fleet, and back.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::harness::*;

/// A mock server as a client's entry.
fn entry(lab: &Lab, name: &str) -> (Mock, Value) {
    let mock = lab.mock(name, Legacy);
    let mut table: Value = toml::from_str(&mock.entry("")).unwrap();
    (mock, table["servers"][name].take())
}

fn servers(lab: &Lab, file: &str) -> Value {
    serde_json::from_str::<Value>(&lab.read(file)).unwrap()["mcpServers"].take()
}

fn mode(lab: &Lab, file: &str) -> u32 {
    fs::metadata(lab.path(file)).unwrap().permissions().mode() & 0o777
}

#[test]
fn an_applied_entry_works_with_no_shell_and_undo_needs_nothing() {
    let lab = Lab::new();
    let (mock, mut db) = entry(&lab, "db");
    db["env"] = json!({"PASSWORD": "${env:DB_PASSWORD}"});
    let original = json!({"mcpServers": {"my db": db, "gone": {"command": "no-such-program"}}}).to_string();
    lab.write("dotfiles/cursor.json", &original);
    fs::set_permissions(lab.path("dotfiles/cursor.json"), fs::Permissions::from_mode(0o644)).unwrap();
    fs::create_dir(lab.path(".cursor")).unwrap();
    symlink(lab.path("dotfiles/cursor.json"), lab.path(".cursor/mcp.json")).unwrap();

    let said = Run::of(lab.command(&["import", "--apply", "--save-env"]).env("DB_PASSWORD", "correct-horse")).ok();
    assert!(said.contains("my-db: DB_PASSWORD") && said.contains("gone, since it failed its check"), "{said}");
    assert!(!(said + &lab.read("config.toml")).contains("correct-horse"));
    assert_eq!(
        ["config.toml", "env/my-db.env", "dotfiles/cursor.json"].map(|file| mode(&lab, file)),
        [0o600, 0o600, 0o644]
    );
    assert!(mock.running().is_empty());

    let applied = servers(&lab, "dotfiles/cursor.json");
    assert_eq!(applied["gone"], json!({"command": "no-such-program"}));
    let mut client = lab.program(applied["my db"]["command"].as_str().unwrap());
    client.args(applied["my db"]["args"].as_array().unwrap().iter().map(|word| word.as_str().unwrap()));
    client.env_clear().current_dir(lab.path("dotfiles"));
    let seen = Agent::new(Bridge::spawn(&mut client), Legacy).opened().whoami();
    assert_eq!((&seen["env"]["PASSWORD"], &seen["cwd"]), (&json!("correct-horse"), &json!(lab.path("dotfiles"))));
    assert_eq!(seen["env"]["PATH"], std::env::var("PATH").unwrap());

    lab.run(&["stop"]).ok();
    lab.write("config.toml", "[broken");
    lab.run(&["import", "--undo"]).ok();
    assert_eq!(lab.read("dotfiles/cursor.json"), original);
    assert!(lab.run(&["import", "--undo"]).ok().contains("Nothing to undo"));
}

#[test]
fn variables_can_still_be_saved_after_an_apply() {
    let lab = Lab::new();
    let (_mock, mut db) = entry(&lab, "db");
    db["env"] = json!({"PASSWORD": "${env:DB_PASSWORD}"});
    lab.write(".cursor/mcp.json", json!({"mcpServers": {"db": db}}).to_string());
    lab.set_env("DB_PASSWORD", "correct-horse");
    assert!(lab.run(&["import", "--apply"]).ok().contains("--save-env"));
    lab.run(&["import", "--save-env"]).ok();
    assert!(lab.read("env/db.env").contains("correct-horse") && lab.read("config.toml").contains("env/db.env"));
}

#[test]
fn undo_waits_for_a_file_that_has_moved_and_restores_one_that_took_a_links_place() {
    let lab = Lab::new();
    let (_mock, db) = entry(&lab, "db");
    let original = json!({"mcpServers": {"db": db}}).to_string();
    let (link, aside) = (lab.path("mcp.json"), lab.path("aside.json"));
    symlink(lab.write("dotfiles/mcp.json", &original), &link).unwrap();
    lab.run(&["import", "--apply", "mcp.json"]).ok();
    fs::copy(&link, &aside).and_then(|_| fs::remove_file(&link)).unwrap();
    assert!(lab.run(&["import", "--undo"]).ok().contains("put it back"));
    assert_eq!(lab.run(&["import", "--undo", "mpc.json"]).code, Some(2));

    fs::rename(aside, link).unwrap();
    lab.run(&["import", "--undo", "mcp.json"]).ok();
    assert_eq!(lab.read("mcp.json"), original);
}

#[test]
fn a_running_supervisor_takes_the_servers_on_and_a_projects_is_tried_in_its_project() {
    let lab = Lab::new();
    let warden = lab.serve("");
    let (_mock, db) = entry(&lab, "db");
    let words = [&db["command"]].into_iter().chain(db["args"].as_array().unwrap()).map(|word| word.as_str().unwrap());
    lab.write("shop/start.sh", format!("exec {}", shlex::try_join(words).unwrap()));
    lab.write("shop/.mcp.json", json!({"mcpServers": {"db": {"command": "sh", "args": ["start.sh"]}}}).to_string());
    let said = lab.run(&["import", "--apply", "shop/.mcp.json"]).ok();
    assert_eq!(servers(&lab, "shop/.mcp.json")["db"]["args"][0], "connect", "{said}");
    warden.expect("db", json!({"state": "stopped"}));
}

#[test]
fn a_file_that_git_tracks_is_changed_only_when_named() {
    let lab = Lab::new();
    let (_mock, db) = entry(&lab, "db");
    let original = json!({"mcpServers": {"db": db}}).to_string();
    lab.write(".mcp.json", &original);
    // With no git installed, a bare marker makes the file count as tracked.
    fs::create_dir(lab.path(".git")).unwrap();
    lab.program("sh").args(["-c", "git init -q && git add .mcp.json"]).output().unwrap();

    let run = lab.run(&["import", "--apply"]);
    assert!(run.code == Some(1) && run.stdout.contains("git tracks it"), "{run:?}");
    assert_eq!(lab.read(".mcp.json"), original);
    lab.run(&["import", "--apply", ".mcp.json"]).ok();
    assert_eq!(servers(&lab, ".mcp.json")["db"]["args"][1], "db");
}

#[test]
fn a_failed_import_changes_nothing() {
    let lab = Lab::new();
    let good = r#"{"mcpServers": {"db": {"command": "db"}}}"#;
    lab.write(".cursor/mcp.json", good);
    lab.write(".gemini/settings.json", "{\n\"mcpServers\": [}");
    let run = lab.run(&["import", "--apply"]);
    assert!(run.code == Some(2) && run.stderr.contains("settings.json:2: "), "{run:?}");
    assert!(!lab.path("config.toml").exists());

    lab.write("config.toml", "[fleet]\nmax_servers = 0\n");
    assert_eq!(lab.run(&["import", "--apply", "--client", "cursor"]).code, Some(2));
    assert_eq!(
        (lab.read("config.toml"), lab.read(".cursor/mcp.json")),
        ("[fleet]\nmax_servers = 0\n".into(), good.into())
    );
}

#[test]
fn import_exposes_no_secret_and_prints_no_escape_sequence() {
    let lab = Lab::new();
    let entries = json!({"a\u{1b}[2Jb": {"command": "x", "args": ["--token", "hunter22"], "env": {"K": "hunter22"}}});
    lab.write("mcp.json", json!({"mcpServers": entries}).to_string());
    fs::set_permissions(lab.write("config.toml", ""), fs::Permissions::from_mode(0o644)).unwrap();
    let said = lab.run(&["import", "mcp.json"]).ok();
    assert_eq!(mode(&lab, "config.toml"), 0o640);
    assert!(said.contains("--token") && !said.contains("hunter22") && !said.contains('\u{1b}'), "{said}");
}

#[test]
fn an_apply_that_could_apply_nothing_fails_and_a_repeated_one_does_not() {
    let lab = Lab::new();
    let _warden = lab.serve("");
    lab.write(".cursor/mcp.json", r#"{"mcpServers": {"db": {"command": "no-such-program"}}}"#);
    assert_eq!(lab.run(&["import", "--apply"]).code, Some(1));
    let (_mock, db) = entry(&lab, "db");
    lab.write(".cursor/mcp.json", json!({"mcpServers": {"db": db}}).to_string());
    assert!(lab.run(&["import", "--apply"]).ok().contains("replaced by"));
    lab.run(&["import", "--apply"]).ok();
    assert!(lab.run(&["import", "--apply", "--save-env"]).ok().contains("has reloaded"));
}

#[test]
fn a_server_is_tried_with_the_variables_of_its_clients_own_file() {
    let lab = Lab::new();
    let (_mock, mut db) = entry(&lab, "db");
    lab.write(".gemini/.env", format!("PRICE=5$\nPROGRAM={}\n", db["command"].as_str().unwrap()));
    db["command"] = json!("$PROGRAM");
    lab.write(".gemini/settings.json", json!({"mcpServers": {"db": db}}).to_string());
    lab.run(&["import", "--apply"]).ok();
    assert_eq!(servers(&lab, ".gemini/settings.json")["db"]["env"], json!({"PROGRAM": "$PROGRAM"}));
}

/// Puts the files that the first release left after an `--apply` into the lab. Their servers' program is missing.
fn applied_by_first_release(lab: &Lab) {
    let home = lab.path("config.toml").parent().unwrap().to_str().unwrap().to_owned();
    let files =
        [".cursor/mcp.json", ".codex/config.toml", ".hermes/config.yaml", "config.toml", "state/imports/changes.json"];
    for name in files {
        let text = fs::read_to_string(format!("{}/tests/fixtures/v1/import/after/{name}", env!("CARGO_MANIFEST_DIR")));
        lab.write(name, text.unwrap().replace("/tmp/mcpwarden-fixture", &home));
    }
}

#[test]
fn a_first_release_server_that_fails_its_check_stays_as_it_was() {
    let lab = Lab::new();
    applied_by_first_release(&lab);
    let before = [lab.read("config.toml"), lab.read(".cursor/mcp.json")];
    assert_eq!(lab.run(&["import", "--apply"]).code, Some(1));
    assert_eq!([lab.read("config.toml"), lab.read(".cursor/mcp.json")], before);
}

#[test]
fn a_first_release_entry_that_stops_codex_loading_is_given_back() {
    let lab = Lab::new();
    applied_by_first_release(&lab);
    lab.write(".codex/config.toml", lab.read(".codex/config.toml") + "http_headers_helper = \"x\"\n");
    assert!(lab.run(&["import", "--apply", "--client", "codex"]).ok().contains("given its own entry back: search"));
    assert!(!lab.read(".codex/config.toml").contains("connect"));
}
