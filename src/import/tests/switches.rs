//! Each client's ways of switching a server off.

use super::*;

const TWO: &str = r#"{"mcpServers": {"on": {"command": "a"}, "off": {"command": "b"}}}"#;

/// Imports the first file, and lists the servers that are enabled. `@` stands for the home folder.
fn enabled(files: &[(&str, &str)]) -> Vec<String> {
    let home = Home::with(&[]);
    files.iter().for_each(|(name, text)| home.write(name, &text.replace('@', home.0.path().to_str().unwrap())));
    assert_eq!(home.import(&[files[0].0], false), [""; 0]);
    let servers = home.servers().as_object().unwrap().clone();
    servers.into_iter().filter(|(_, server)| server["enabled"] != false).map(|(name, _)| name).collect()
}

#[test]
fn a_server_that_is_off_in_any_of_its_clients_ways_is_disabled() {
    let ways = [
        ("app/.mcp.json", ".claude.json", r#"{"projects": {"@/app": {"disabledMcpjsonServers": ["off"]}}}"#),
        ("app/.mcp.json", ".claude.json", r#"{"projects": {"@/app": {"disabledMcpServers": ["off"]}}}"#),
        ("app/.mcp.json", "app/.claude/settings.local.json", r#"{"enabledMcpjsonServers": ["on"]}"#),
        ("app/.mcp.json", ".claude/settings.json", r#"{"disabledMcpjsonServers": ["off"]}"#),
        (".claude.json", ".claude/settings.json", r#"{"deniedMcpServers": [{"serverCommand": ["b"]}]}"#),
        (".claude.json", ".claude/settings.json", r#"{"allowedMcpServers": [{"serverName": "on"}]}"#),
        (".gemini/settings.json", ".gemini/mcp-server-enablement.json", r#"{"off": {"enabled": false}}"#),
        ("app/.gemini/settings.json", ".gemini/settings.json", r#"{"mcp": {"excluded": ["OFF"]}}"#),
        ("app/.gemini/settings.json", ".gemini/settings.json", r#"{"mcp": {"allowed": ["on"]}}"#),
        (".copilot/mcp-config.json", ".copilot/settings.json", r#"{"disabledMcpServers": ["off"]}"#),
    ];
    for (place, settings, text) in ways {
        assert_eq!(enabled(&[(place, TWO), (settings, text)]), ["on"], "{text}");
    }
}

#[test]
fn nothing_is_enabled_from_a_project_that_is_not_trusted() {
    let gemini = [("app/.gemini/settings.json", TWO), (".gemini/trustedFolders.json", r#"{"@/app": "DO_NOT_TRUST"}"#)];
    let codex = [
        ("app/.codex/config.toml", "mcp_servers.a.command = 'a'"),
        (".codex/config.toml", "projects.'@/app'.trust_level = 'untrusted'"),
    ];
    assert!(enabled(&gemini).is_empty() && enabled(&codex).is_empty());
}

#[test]
fn a_server_that_is_off_in_one_project_stays_enabled_for_the_others() {
    let file = r#"{"mcpServers": {"a": {"command": "a"}}, "projects": {"@/app": {"disabledMcpServers": ["a"]}}}"#;
    assert_eq!(enabled(&[(".claude.json", file)]), ["a"]);
}

#[test]
fn an_entry_is_left_alone_if_the_allow_list_would_block_connect() {
    let list = r#"{"allowedMcpServers": [{"serverUrl": "https://*.invalid/*"}]}"#;
    let file = r#"{"mcpServers": {"a": {"url": "https://a.invalid/x/mcp"}}}"#;
    let home = Home::with(&[(".claude.json", file), (".claude/settings.json", list)]);
    assert!(home.import(&[".claude.json"], true)[0].contains("would block mcpwarden"));
    assert_eq!(home.read(".claude.json"), file);
}

#[test]
fn a_later_import_follows_the_clients_switch_but_not_over_the_users() {
    let place = ".cursor/mcp.json";
    let home = Home::with(&[]);
    let import = |disabled: bool| {
        home.write(place, &json!({"mcpServers": {"a": {"command": "a", "disabled": disabled}}}).to_string());
        home.import(&[place], false);
        home.servers()["a"]["enabled"] != false
    };
    assert_eq!([true, false, true, false].map(import), [false, true, false, true]);
    home.write("ours.toml", &(home.read("ours.toml") + "enabled = false\n"));
    assert!(!import(false));
}
