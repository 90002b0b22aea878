//! Applying again, after an entry was mended or after the first release applied it.

use super::*;

const CURSOR: &str = ".cursor/mcp.json";
const FIRST_RELEASE_FILES: [&str; 3] = [CURSOR, ".codex/config.toml", ".hermes/config.yaml"];

fn fixture(name: &str) -> String {
    sample(&format!("../fixtures/v1/import/{name}"))
}

fn applied_by_first_release() -> Home {
    let home = Home::with(&[]);
    let moved = |name: &str| {
        fixture(&format!("after/{name}")).replace("/tmp/mcpwarden-fixture", home.0.path().to_str().unwrap())
    };
    FIRST_RELEASE_FILES.iter().chain(&["state/imports/changes.json"]).for_each(|name| home.write(name, &moved(name)));
    home.write("ours.toml", &moved("config.toml"));
    home
}

fn write_entry(home: &Home, place: &str, command: &str) {
    home.write(place, &json!({"mcpServers": {"db": {"command": command}}}).to_string());
}

fn commands(home: &Home) -> Vec<Value> {
    home.servers().as_object().unwrap().values().map(|server| server["command"].clone()).collect()
}

#[test]
fn the_first_releases_entries_are_brought_up_to_date_and_undone_to_the_same_bytes() {
    let home = applied_by_first_release();
    let config = home.read("ours.toml");
    home.import(&FIRST_RELEASE_FILES, false);
    assert_eq!(home.read("ours.toml"), config, "only --apply updates them");

    home.import(&FIRST_RELEASE_FILES, true);
    let entry = home.value(CURSOR)["mcpServers"]["my notes"].take();
    assert_eq!(entry["env"], json!({"KEY": "${env:DB_KEY}"}));
    assert_eq!(entry["args"].as_array().unwrap()[..5], ["connect", "my-notes", "--pass", "KEY", "--config"]);
    let servers = home.servers();
    assert!(servers.as_object().unwrap().values().all(|server| server["environment"] == "agent"), "{servers}");
    assert_eq!(
        (&servers["search"]["call_timeout"], &servers["my-notes"]["env_file"]),
        (&json!("81s"), &json!("env/my-notes.env"))
    );

    let updated = (home.read("ours.toml"), home.read(CURSOR));
    home.import(&FIRST_RELEASE_FILES, true);
    assert_eq!((home.read("ours.toml"), home.read(CURSOR)), updated);
    for name in FIRST_RELEASE_FILES {
        home.undo(name);
        assert_eq!(home.read(name), fixture(&format!("before/{name}")));
    }
    assert_eq!(home.servers(), Value::Null);
}

#[test]
fn an_update_keeps_what_the_user_changed_in_our_config() {
    let home = applied_by_first_release();
    home.write("ours.toml", &home.read("ours.toml").replace("${DB_KEY}", "tuned").replace("60s", "20s"));
    home.import(&[CURSOR], true);
    let server = home.servers()["my-notes"].take();
    assert_eq!([&server["env"]["KEY"], &server["call_timeout"], &server["environment"]], ["tuned", "20s", "agent"]);
    assert!(!home.read(CURSOR).contains("--pass"), "the entry's old value must not win over the user's");
}

#[test]
fn a_mended_entry_replaces_its_server_whether_or_not_it_was_applied() {
    for was_applied in [false, true] {
        let home = Home::with(&[]);
        write_entry(&home, CURSOR, "wrong");
        home.import(&[CURSOR], was_applied);
        write_entry(&home, CURSOR, "right");
        home.import(&[CURSOR], true);
        assert_eq!(commands(&home), ["right"]);
        home.undo(CURSOR);
        assert_eq!((home.read(CURSOR).contains("right"), home.servers()), (true, Value::Null));
    }
}

#[test]
fn a_mended_entry_keeps_the_users_settings_and_replaces_no_server_that_is_edited_or_shared() {
    let home = Home::with(&[]);
    write_entry(&home, CURSOR, "first");
    home.import(&[CURSOR], false);
    home.write("ours.toml", &(home.read("ours.toml") + "memory = \"1G\"\n"));
    write_entry(&home, CURSOR, "second");
    home.import(&[CURSOR], false);
    assert_eq!((commands(&home), &home.servers()["db"]["memory"]), (vec![json!("second")], &json!("1G")));

    write_entry(&home, ".gemini/settings.json", "second");
    home.import(&[".gemini/settings.json"], true);
    write_entry(&home, CURSOR, "third");
    home.import(&[CURSOR], false);
    assert_eq!(commands(&home), ["second", "third"]);

    home.write("ours.toml", &home.read("ours.toml").replace("third", "edited"));
    write_entry(&home, CURSOR, "fourth");
    home.import(&[CURSOR], false);
    assert_eq!(commands(&home), ["second", "edited", "fourth"]);
}
