//! Finds out whether the user has switched a server off, rejected it or left it out of an allow list, outside its entry.
//!
//! A project's choices count only for that project's entries, since a user's entry is still on in every other project.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::client_settings::{self, Settings, own_folder};
use super::draft::Draft;
use super::source::Source;
use crate::config::template::Expander;

const GEMINI_SYSTEM_SETTINGS: &str = "/etc/gemini-cli/settings.json";

pub enum Standing {
    On,
    /// This says where it was switched off.
    Off(String),
    /// The client runs the server, but would refuse to run `connect` in its place, for this reason.
    OnlyDirectly(String),
}

pub fn standing(source: &Source, keys: &[String], draft: &Draft) -> Standing {
    let name = keys.last().map_or("", String::as_str);
    let project = source.project_of(keys);
    let off = match source.client.id {
        "claude-code" if !source.guessed => return in_claude_code(source, name, project.as_deref(), draft),
        "gemini" => off_in_gemini(source, name, project.as_deref()),
        "codex" => project.and_then(|project| distrusted_by_codex(source, &project)),
        "copilot" => {
            let files = ["settings.json", "config.json"].map(|file| Settings::read(source.path.with_file_name(file)));
            listed_in(&files, "/disabledMcpServers", |listed| listed == name)
        }
        "vscode" => {
            let settings = Settings::read(source.path.with_file_name("settings.json"));
            let is_off = settings.value["chat.mcp.access"] == "none" || settings.value["chat.mcp.enabled"] == false;
            is_off.then(|| format!("MCP is switched off in {}", settings.path.display()))
        }
        _ => None,
    };
    off.map_or(Standing::On, Standing::Off)
}

/// Words the first of the files whose list at `pointer` has a matching item.
fn listed_in(files: &[Settings], pointer: &str, matches: impl Fn(&Value) -> bool) -> Option<String> {
    let file = files.iter().find(|file| file.list(pointer).is_some_and(|list| list.iter().any(&matches)))?;
    Some(format!("it is in {} of {}", pointer[1..].replace('/', "."), file.path.display()))
}

fn in_claude_code(source: &Source, name: &str, project: Option<&Path>, draft: &Draft) -> Standing {
    let mut files = client_settings::of_claude_code(source, project);
    if let Some(project) = project {
        files.push(claude_project_choices(source, project));
    }
    let is_from_project_file = source.project.is_some();
    let off = listed_in(&files, "/disabledMcpServers", |listed| listed == name)
        .or_else(|| if is_from_project_file { unapproved(&files, name) } else { None })
        .or_else(|| listed_in(&files, "/deniedMcpServers", |rule| admits(rule, name, draft)));
    off.map_or_else(|| under_allow_list(&files, name, draft), Standing::Off)
}

/// Returns the part of `.claude.json` that is about one project.
fn claude_project_choices(source: &Source, project: &Path) -> Settings {
    let is_own_file = source.project.is_none();
    let path = if is_own_file {
        source.path.clone()
    } else {
        own_folder(source, "CLAUDE_CONFIG_DIR", "").join(".claude.json")
    };
    let Settings { path, value } = Settings::read(path);
    // Claude Code keeps a subfolder's choices under its repository.
    let repository = project.ancestors().find(|folder| folder.join(".git").exists());
    let folders = [Some(project.to_owned()), project.canonicalize().ok(), repository.map(PathBuf::from)];
    let choices = folders.iter().flatten().find_map(|folder| value["projects"].get(folder.to_str()?));
    Settings { path, value: choices.cloned().unwrap_or_default() }
}

/// A server of `.mcp.json` is off if the user rejected it, or approved others and not this one.
fn unapproved(files: &[Settings], name: &str) -> Option<String> {
    let is_it = |listed: &Value| listed == name;
    let approves_all = files.iter().any(|file| file.value["enableAllProjectMcpServers"] == true);
    let approves_some = listed_in(files, "/enabledMcpjsonServers", |_| true).is_some();
    let is_left_out = approves_some && !approves_all && listed_in(files, "/enabledMcpjsonServers", is_it).is_none();
    let rejected = listed_in(files, "/disabledMcpjsonServers", is_it);
    rejected.or_else(|| is_left_out.then(|| "it is not among the enabledMcpjsonServers".into()))
}

/// Once the list has a rule about commands, only such a rule admits a stdio server. The same goes for URLs.
fn under_allow_list(files: &[Settings], name: &str, draft: &Draft) -> Standing {
    let lists: Vec<_> = files.iter().filter_map(|file| file.list("/allowedMcpServers")).collect();
    if lists.is_empty() {
        return Standing::On;
    }
    let rules = lists.concat();
    let has_rule = |key: &str| rules.iter().any(|rule| rule.get(key).is_some());
    let admits_by = |key: &str| rules.iter().any(|rule| rule.get(key).is_some() && admits(rule, name, draft));
    let own_kind = if draft.identity.contains_key("url") { "serverUrl" } else { "serverCommand" };
    if !admits_by(if has_rule(own_kind) { own_kind } else { "serverName" }) {
        Standing::Off("it is not among the allowedMcpServers".into())
    } else if has_rule("serverCommand") || !admits_by("serverName") {
        Standing::OnlyDirectly("allowedMcpServers admits it by its command or URL, and would block mcpwarden".into())
    } else {
        Standing::On
    }
}

/// Tells whether one rule of an allow list or a deny list is about this server.
fn admits(rule: &Value, name: &str, draft: &Draft) -> bool {
    let expanded = |value: &Value| {
        let template = value.as_str().unwrap_or_default();
        Expander::new(Path::new("/")).expand(template).unwrap_or_else(|_| template.to_owned())
    };
    if let Some(command) = rule["serverCommand"].as_array() {
        let args = draft.identity.get("args").and_then(Value::as_array).into_iter().flatten();
        return draft.identity.get("command").into_iter().chain(args).map(expanded).eq(command.iter().map(expanded));
    }
    if let Some((pattern, url)) = rule.get("serverUrl").zip(draft.identity.get("url")) {
        let pattern: Vec<_> = expanded(pattern).split('*').map(globset::escape).collect();
        return globset::Glob::new(&pattern.join("*")).is_ok_and(|glob| glob.compile_matcher().is_match(expanded(url)));
    }
    rule["serverName"] == name
}

fn off_in_gemini(source: &Source, name: &str, project: Option<&Path>) -> Option<String> {
    let own = |file: &str| Settings::read(source.shell.home.join(".gemini").join(file));
    let files =
        [Settings::read(source.path.clone()), own("settings.json"), Settings::read(GEMINI_SYSTEM_SETTINGS.into())];
    let is_it = |listed: &Value| listed.as_str().is_some_and(|listed| listed.trim().eq_ignore_ascii_case(name));
    if let Some(reason) = ["/mcp/excluded", "/excludeMCPServers"].iter().find_map(|list| listed_in(&files, list, is_it))
    {
        return Some(reason);
    }
    for file in &files {
        let allowed = file.list("/mcp/allowed").or(file.list("/allowMCPServers")).unwrap_or_default();
        if !allowed.is_empty() && !allowed.iter().any(is_it) {
            return Some(format!("it is not in mcp.allowed of {}", file.path.display()));
        }
    }
    let switches = own("mcp-server-enablement.json");
    if switches.value[name.trim().to_lowercase()]["enabled"] == false {
        return Some(format!("it is switched off in {}", switches.path.display()));
    }
    let trust = own("trustedFolders.json");
    let nearest = project?.ancestors().find_map(|folder| trust.value.get(folder.to_str()?))?;
    (nearest == "DO_NOT_TRUST").then(|| format!("its project is not trusted in {}", trust.path.display()))
}

fn distrusted_by_codex(source: &Source, project: &Path) -> Option<String> {
    let config = Settings::read(own_folder(source, "CODEX_HOME", ".codex").join("config.toml"));
    let is_distrusted = config.value["projects"][project.to_str()?]["trust_level"] == "untrusted";
    is_distrusted.then(|| format!("its project is not trusted in {}", config.path.display()))
}
