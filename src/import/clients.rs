//! Describes the clients whose configs we read: where they keep them, and which keys and variables they use.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;

use super::syntax::Syntax;
use super::variables::VariableSyntax::{self, *};

#[derive(Debug)]
pub struct Client {
    pub id: &'static str,
    pub name: &'static str,
    pub syntax: Syntax,
    pub files: &'static [(Root, &'static str)],
    /// Each of these paths of keys leads to a table of servers. A `*` matches any key.
    pub sections: &'static [&'static [&'static str]],
    /// Only this client's entries have these keys, so they identify a file whose name does not.
    pub distinctive_keys: &'static [&'static str],
    pub variables: &'static [VariableSyntax],
    /// An entry's `timeout` is counted in this unit.
    pub timeout_unit: Duration,
    /// The client lets a call run this long if the entry does not say.
    pub call_timeout: Duration,
}

/// Says which folder the path of a client's file begins at.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Root {
    Home,
    /// This is `XDG_CONFIG_HOME`, or else `~/.config`.
    Settings,
    Project,
    /// This is the folder that the variable names, if it is set.
    Variable(&'static str),
}

use Root::*;

const MILLISECOND: Duration = Duration::from_millis(1);
/// This is Claude Code's default. It is also used for a client that puts no limit on a call.
const NO_CALL_LIMIT: Duration = Duration::from_secs(28 * 3600);

const DEFAULTS: Client = Client {
    id: "",
    name: "",
    syntax: Syntax::Json,
    files: &[],
    sections: &[&["mcpServers"]],
    distinctive_keys: &[],
    variables: &[],
    timeout_unit: Duration::from_secs(1),
    call_timeout: Duration::from_secs(60),
};

/// If a file's name and keys fit several clients, the first of them is taken.
pub static CLIENTS: &[Client] = &[
    Client {
        id: "claude-code",
        name: "Claude Code",
        files: &[(Home, ".claude.json"), (Variable("CLAUDE_CONFIG_DIR"), ".claude.json"), (Project, ".mcp.json")],
        sections: &[&["mcpServers"], &["projects", "*", "mcpServers"]],
        variables: &[Braced, EnvPrefixed, Editor],
        timeout_unit: MILLISECOND,
        call_timeout: NO_CALL_LIMIT,
        ..DEFAULTS
    },
    Client {
        id: "claude-desktop",
        name: "Claude Desktop",
        files: &[(Settings, "Claude/claude_desktop_config.json")],
        timeout_unit: MILLISECOND,
        ..DEFAULTS
    },
    Client {
        id: "cursor",
        name: "Cursor",
        files: &[(Home, ".cursor/mcp.json"), (Project, ".cursor/mcp.json")],
        variables: &[EnvPrefixed, Editor],
        timeout_unit: MILLISECOND,
        ..DEFAULTS
    },
    Client {
        id: "vscode",
        name: "VS Code",
        files: &[
            (Settings, "Code/User/mcp.json"),
            (Settings, "Code/User/settings.json"),
            (Settings, "Code - Insiders/User/mcp.json"),
            (Settings, "VSCodium/User/mcp.json"),
            (Home, ".vscode-server/data/User/mcp.json"),
            (Project, ".vscode/mcp.json"),
            (Project, ".vscode/settings.json"),
        ],
        sections: &[&["servers"], &["mcp", "servers"]],
        variables: &[EnvPrefixed, Editor],
        timeout_unit: MILLISECOND,
        call_timeout: NO_CALL_LIMIT,
        ..DEFAULTS
    },
    Client {
        id: "windsurf",
        name: "Windsurf",
        files: &[(Home, ".codeium/windsurf/mcp_config.json")],
        distinctive_keys: &["serverUrl"],
        variables: &[EnvPrefixed, File],
        ..DEFAULTS
    },
    Client {
        id: "gemini",
        name: "Gemini CLI",
        files: &[(Home, ".gemini/settings.json"), (Project, ".gemini/settings.json")],
        distinctive_keys: &["httpUrl", "trust", "includeTools", "excludeTools"],
        variables: &[Braced, Bare],
        timeout_unit: MILLISECOND,
        call_timeout: Duration::from_secs(600),
        ..DEFAULTS
    },
    Client {
        id: "codex",
        name: "Codex",
        syntax: Syntax::Toml,
        files: &[
            (Home, ".codex/config.toml"),
            (Variable("CODEX_HOME"), "config.toml"),
            (Project, ".codex/config.toml"),
        ],
        sections: &[&["mcp_servers"]],
        call_timeout: Duration::from_secs(300),
        ..DEFAULTS
    },
    Client {
        id: "hermes",
        name: "Hermes",
        syntax: Syntax::Yaml,
        files: &[(Home, ".hermes/config.yaml"), (Variable("HERMES_HOME"), "config.yaml")],
        sections: &[&["mcp_servers"]],
        variables: &[Braced, EnvPrefixed],
        call_timeout: Duration::from_secs(300),
        ..DEFAULTS
    },
    Client {
        id: "zed",
        name: "Zed",
        files: &[(Settings, "zed/settings.json"), (Project, ".zed/settings.json")],
        sections: &[&["context_servers"]],
        ..DEFAULTS
    },
    Client {
        id: "opencode",
        name: "opencode",
        files: &[
            (Settings, "opencode/opencode.json"),
            (Settings, "opencode/opencode.jsonc"),
            (Project, "opencode.json"),
            (Project, "opencode.jsonc"),
        ],
        sections: &[&["mcp"]],
        variables: &[WithoutDollar],
        timeout_unit: MILLISECOND,
        ..DEFAULTS
    },
    Client {
        id: "cline",
        name: "Cline",
        files: &[
            (Settings, "Code/User/globalStorage/saoudrizwan.claude-dev/settings/cline_mcp_settings.json"),
            (Settings, "Cursor/User/globalStorage/saoudrizwan.claude-dev/settings/cline_mcp_settings.json"),
            (Home, ".vscode-server/data/User/globalStorage/saoudrizwan.claude-dev/settings/cline_mcp_settings.json"),
            (Home, ".cline/data/settings/cline_mcp_settings.json"),
        ],
        distinctive_keys: &["transportType", "autoApprove"],
        variables: &[EnvPrefixed],
        ..DEFAULTS
    },
];

/// Several clients use these file names, so such a name alone does not identify a client.
const COMMON_NAMES: &[&str] = &["mcp.json", "settings.json", "config.toml", "config.yaml"];

/// Clients' files are looked for in these folders.
#[derive(Clone, Debug)]
pub struct Folders {
    pub home: PathBuf,
    pub settings: PathBuf,
    pub current: PathBuf,
}

impl Client {
    pub fn by_id(id: &str) -> Option<&'static Self> {
        CLIENTS.iter().find(|client| client.id == id)
    }

    pub fn by_path(path: &Path) -> Option<&'static Self> {
        let is_distinctive = |name: &&str| !COMMON_NAMES.contains(name);
        let fits = |file: &str| {
            let name = file.rsplit('/').next().filter(is_distinctive);
            name.or(Some(file).filter(is_distinctive)).is_some_and(|ending| path.ends_with(ending))
        };
        CLIENTS.iter().find(|client| client.files.iter().any(|(_, file)| fits(file)))
    }

    /// Finds the client whose sections `document` has. Among several, it prefers one whose distinctive keys or file
    /// name match.
    pub fn by_content(path: &Path, syntax: Syntax, document: &Value) -> Option<&'static Self> {
        let fitting = CLIENTS.iter().filter(|client| client.syntax == syntax && !client.entries(document).is_empty());
        let has_distinctive_key = |client: &&Self| {
            client
                .entries(document)
                .iter()
                .any(|(_, entry)| client.distinctive_keys.iter().any(|key| entry.get(key).is_some()))
        };
        // The name `mcp.json` proves nothing, since people pass any client's servers around under it.
        let name = path.file_name().filter(|name| *name != "mcp.json");
        let is_named = |client: &&Self| client.files.iter().any(|(_, file)| Path::new(file).file_name() == name);
        fitting
            .clone()
            .find(has_distinctive_key)
            .or_else(|| fitting.clone().find(is_named))
            .or_else(|| fitting.clone().next())
    }

    /// Lists each server in `document`, with the path of keys that leads to it.
    pub fn entries<'a>(&self, document: &'a Value) -> Vec<(Vec<String>, &'a Value)> {
        let found: Vec<_> = self.sections.iter().flat_map(|section| below(document, section)).collect();
        let is_server = |entry: &Value| entry.get("command").or(entry.get("url")).is_some_and(Value::is_string);
        // Claude Code also takes a file that is nothing but a map of servers.
        if found.is_empty() && self.id == "claude-code" {
            return below(document, &[]).into_iter().filter(|(_, entry)| is_server(entry)).collect();
        }
        found
    }

    pub fn existing_files(&self, folders: &Folders) -> impl Iterator<Item = PathBuf> {
        let located = self.files.iter().filter_map(|(root, file)| match root {
            Home => Some(folders.home.join(file)),
            Settings => Some(folders.settings.join(file)),
            Project => Some(folders.repository().join(file)),
            Variable(name) => std::env::var_os(name).map(|folder| folders.current.join(folder).join(file)),
        });
        let nearby = self.files.iter().filter(|(root, _)| *root == Project).map(|(_, file)| folders.current.join(file));
        located.chain(nearby).filter(|path| path.is_file())
    }

    /// Returns the project that `path` belongs to, or `None` if it is one of the user's own files.
    pub fn project_of(&self, path: &Path, folders: &Folders) -> Option<PathBuf> {
        let (_, file) = self.files.iter().find(|(root, file)| *root == Project && path.ends_with(file))?;
        let project = path.ancestors().nth(Path::new(file).components().count())?;
        (project != folders.home && !project.starts_with(&folders.settings)).then(|| project.to_owned())
    }
}

impl Folders {
    fn repository(&self) -> &Path {
        self.current.ancestors().find(|folder| folder.join(".git").exists()).unwrap_or(&self.current)
    }
}

fn below<'a>(document: &'a Value, section: &[&str]) -> Vec<(Vec<String>, &'a Value)> {
    section.iter().chain(&["*"]).fold(vec![(Vec::new(), document)], |parents, wanted| {
        let children = parents.into_iter().flat_map(|(keys, parent)| {
            let members = parent.as_object().into_iter().flatten().filter(|(key, _)| ["*", key].contains(wanted));
            members.map(move |(key, child)| ([&keys[..], std::slice::from_ref(key)].concat(), child))
        });
        children.collect()
    })
}
