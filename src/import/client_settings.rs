//! Reads what a client keeps outside its entries, and that bears on them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;

use super::entry::scalar;
use super::source::{self, Source};
use super::syntax::Syntax;
use crate::config::read_foreign_env_file;

const CLAUDE_MANAGED_SETTINGS: &str = "/etc/claude-code/managed-settings.json";

/// A file of settings, which is empty if it is missing or broken, as it is to its client.
pub struct Settings {
    pub path: PathBuf,
    pub value: Value,
}

impl Settings {
    pub fn read(path: PathBuf) -> Self {
        let value = source::read(&path, Syntax::of(&path)).map(|document| document.value).unwrap_or_default();
        Self { path, value }
    }

    /// Returns the list at a JSON pointer, if there is one.
    pub fn list(&self, pointer: &str) -> Option<&[Value]> {
        self.value.pointer(pointer)?.as_array().map(Vec::as_slice)
    }
}

/// Returns a client's own folder, which `variable` may move from its usual place in the home.
pub fn own_folder(source: &Source, variable: &str, usual: &str) -> PathBuf {
    source
        .shell
        .variables
        .get(variable)
        .map_or(source.shell.home.join(usual), |folder| source.shell.current.join(folder))
}

/// Lists the settings that Claude Code applies in `project`, or else everywhere. A later one wins.
pub fn of_claude_code(source: &Source, project: Option<&Path>) -> Vec<Settings> {
    let mut paths = vec![own_folder(source, "CLAUDE_CONFIG_DIR", ".claude").join("settings.json")];
    if let Some(project) = project {
        paths.extend([".claude/settings.json", ".claude/settings.local.json"].map(|file| project.join(file)));
    }
    paths.push(CLAUDE_MANAGED_SETTINGS.into());
    paths.into_iter().map(Settings::read).collect()
}

/// Returns the variables that the client, run in `project` or else here, adds to this shell's from files of its own.
pub fn own_variables(source: &Source, project: Option<&Path>) -> BTreeMap<String, String> {
    let folder = project.unwrap_or(&source.shell.current);
    match source.client.id {
        "claude-code" => {
            let settings = of_claude_code(source, Some(folder));
            let variables = settings.iter().filter_map(|settings| settings.value["env"].as_object()).flatten();
            variables.filter_map(|(name, value)| Some((name.clone(), scalar(value)?))).collect()
        }
        "gemini" => {
            // Gemini CLI reads only the nearest file, and the shell wins over it.
            let folders = folder.ancestors().chain([&*source.shell.home]);
            let mut files = folders.flat_map(|folder| [folder.join(".gemini/.env"), folder.join(".env")]);
            let nearest = files.find(|file| file.is_file());
            let mut variables = nearest.map(|file| read_foreign_env_file(&file)).unwrap_or_default();
            variables.retain(|name, _| !source.shell.variables.contains_key(name));
            variables
        }
        "codex" => read_foreign_env_file(&own_folder(source, "CODEX_HOME", ".codex").join(".env")),
        "hermes" => read_foreign_env_file(&source.path.with_file_name(".env")),
        _ => BTreeMap::new(),
    }
}

/// Returns the timeout that the user has set for all of a client's calls.
pub fn call_timeout(source: &Source) -> Option<Duration> {
    let milliseconds = match source.client.id {
        "opencode" => {
            let pointers = ["/experimental/mcp_timeout", "/mcp/timeout/execution"];
            pointers.iter().find_map(|pointer| source.document.value.pointer(pointer)?.as_u64())
        }
        "claude-code" => {
            let own = own_variables(source, source.project.as_deref()).remove("MCP_TOOL_TIMEOUT");
            own.or_else(|| source.shell.variables.get("MCP_TOOL_TIMEOUT").cloned())?.parse().ok()
        }
        _ => None,
    }?;
    (milliseconds > 0).then(|| Duration::from_millis(milliseconds.min(u32::MAX.into())))
}
