//! What an applied entry keeps and gains, so that its client still computes the server's environment.

use super::*;

const US: &str = "/opt/bin/mcpwarden";

/// Applies one entry named `x`, checks that an undo gives the file back, and returns the applied entry and our server.
fn applied(place: &str, text: &str, variables: &[(&'static str, &'static str)]) -> (Value, Value) {
    let home = Home::with(&[(place, text)]).with_variables(variables);
    assert_eq!(home.import(&[place], true), [""; 0]);
    let keys = home.undo_log().changes.remove(0).keys;
    let result =
        (keys.iter().fold(home.value(place), |mut parent, key| parent[key].take()), home.servers()["x"].take());
    home.undo(place);
    assert_eq!(home.read(place), text);
    result
}

fn json_file(entry: Value) -> String {
    json!({"mcpServers": {"x": entry}}).to_string()
}

#[test]
fn an_editor_keeps_its_variables_and_names_its_workspace() {
    let entry = json!({"command": "x", "args": ["${workspaceFolder}/data", "${env:TEAM}"], "cwd": "tools",
        "env": {"PORT": 8080, "GONE": null}, "envFile": "${workspaceFolder}/.env"});
    let (entry, server) = applied(".cursor/mcp.json", &json_file(entry), &[("TEAM", "red")]);
    let args = ["connect", "x", "--workspace", "${workspaceFolder}", "--pass", "PORT", "--pass", "TEAM"];
    let env = json!({"PORT": 8080, "GONE": null, "TEAM": "${env:TEAM}"});
    assert_eq!(
        entry,
        json!({"command": US, "args": args, "cwd": "tools", "env": env, "envFile": "${workspaceFolder}/.env"})
    );
    assert_eq!((&server["args"], &server["env"]), (&json!(["${workspace}/data", "${TEAM}"]), &json!({"PORT": "8080"})));
}

#[test]
fn an_unset_variable_means_what_it_means_to_the_client() {
    let entry =
        json_file(json!({"command": "x", "args": ["${V}", "${W:-w}"], "env": {"A": "a${V}", "PYTHONPATH": "/p"}}));
    let (claude, server) = applied(".claude.json", &entry, &[]);
    assert_eq!((&server["args"], &server["env"]["A"]), (&json!(["${V:-$${V}}", "${W:-w}"]), &json!("a${V:-$${V}}")));
    assert_eq!(claude["env"], json!({"A": "a${V}", "PYTHONPATH": "/p"}), "it passes on its whole environment");

    let (gemini, server) = applied(".gemini/settings.json", &entry, &[]);
    assert_eq!((&server["args"][0], &server["env"]), (&json!("${V:-$${V}}"), &json!({"A": "a${V:-}"})));
    assert_eq!(gemini["env"], json!({"A": "a${V}", "PYTHONPATH": "/p", "V": "${V}", "W": "${W:-}"}));
}

#[test]
fn codex_forwards_by_name_and_keeps_no_key_of_a_url() {
    let local = "[mcp_servers.x]\ncommand = 'x'\nenv_vars = ['A', { name = 'B', source = 'local' }]\n\
        [mcp_servers.x.tools.url]\napproval_mode = 'approve'\n";
    let (entry, server) = applied(".codex/config.toml", local, &[]);
    assert_eq!(entry["env_vars"], json!(["A", {"name": "B", "source": "local"}]));
    assert_eq!(server["env"], json!({"A": "${optional:A}", "B": "${optional:B}"}));

    let hosted = "[mcp_servers.x]\nurl = 'https://h.invalid/'\nbearer_token_env_var = 'T'\nenv_http_headers = { X = 'V' }\n\
        auth = 'oauth'\noauth_resource = 'r'\n";
    let (entry, server) = applied(".codex/config.toml", hosted, &[("HTTPS_PROXY", "http://127.0.0.1:9")]);
    assert_eq!(entry.as_object().unwrap().keys().collect::<Vec<_>>(), ["args", "command", "env_vars"]);
    assert_eq!(entry["env_vars"], json!(["HTTPS_PROXY", "T", "V"]));
    assert_eq!((&server["headers"]["X"], &server["proxy"]), (&json!("${optional:V}"), &json!("${HTTPS_PROXY:-off}")));
    let exempt = [("HTTPS_PROXY", "http://127.0.0.1:9"), ("no_proxy", ".invalid")];
    assert_eq!(applied(".codex/config.toml", hosted, &exempt).1.get("proxy"), None);
}

#[test]
fn a_relative_folder_is_entered_once() {
    let entry = json!({"type": "local", "command": ["./run"], "cwd": "notes", "timeout": {"execution": 20_000}});
    let text = json!({"mcp": {"timeout": {"startup": 1}, "servers": {"x": entry}}}).to_string();
    let (entry, server) = applied(".opencode/opencode.json", &text, &[]);
    assert_eq!((&entry["cwd"], &entry["command"]), (&json!("notes"), &json!([US, "connect", "x", "--workspace", "."])));
    assert_eq!((server.get("cwd"), &server["command"]), (None, &json!("${workspace}/run")));
    assert_eq!(server["call_timeout"], "18s");
}

#[test]
fn hermes_computes_its_editor_variables() {
    let text =
        "mcp_servers:\n  x:\n    command: x\n    args: ['${workspaceFolder}${/}a', '${workspaceFolderBasename}']\n";
    let (entry, server) = applied(".hermes/config.yaml", text, &[]);
    assert_eq!(entry["env"], json!({"workspaceFolderBasename": "${workspaceFolderBasename}"}));
    assert_eq!((&entry["args"][3], &server["args"][0]), (&json!("${workspaceFolder}"), &json!("${workspace}/a")));
}

#[test]
fn certificates_move_to_our_config_and_tell_servers_apart() {
    let place = ".hermes/config.yaml";
    let hosted = |name: &str, keys: &str| format!("  {name}:\n    url: https://h.invalid/\n    {keys}\n");
    let first = "mcp_servers:\n".to_owned() + &hosted("x", "client_cert: ~/x.pem\n    ssl_verify: /ca.pem");
    let (entry, server) = applied(place, &first, &[]);
    assert_eq!(entry, json!({"command": US, "args": ["connect", "x"]}));
    assert_eq!((&server["client_cert"], &server["ca_file"]), (&json!("~/x.pem"), &json!("/ca.pem")));

    let home = Home::with(&[(place, &first)]);
    home.import(&[place], false);
    home.write(place, &(first + &hosted("y", "client_cert: /y.pem") + &hosted("z", "client_cert: [/z.crt, /z.key]")));
    let skipped = home.import(&[place], false);
    assert!(matches!(&skipped[..], [reason] if reason.contains("one PEM file")), "{skipped:?}");
    assert_eq!(home.servers()["y"]["client_cert"], "/y.pem");
}

#[test]
fn an_undo_keeps_the_users_edits_to_variables_and_drops_ours() {
    let place = ".config/zed/settings.json";
    let file = json!({"context_servers": {"x": {"command": {"path": "x", "env": {"A": "1", "B": "1"}}}}});
    let home = Home::with(&[(place, &file.to_string())]);
    home.import(&[place], true);
    home.write(place, &home.read(place).replace(r#""B""#, r#""C""#));
    home.undo(place);
    assert_eq!(
        home.value(place)["context_servers"]["x"],
        json!({"command": {"path": "x", "env": {"A": "1", "C": "1"}}})
    );

    let place = ".cursor/mcp.json";
    home.write(place, &json_file(json!({"command": "y", "args": ["${env:T}"], "env": {"A": "old"}})));
    home.import(&[place], true);
    home.write(place, &home.read(place).replace("old", "new"));
    home.undo(place);
    assert_eq!(home.value(place)["mcpServers"]["x"]["env"], json!({"A": "new"}));
}
