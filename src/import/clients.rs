//! The clients whose configs we read: where they keep them, and how they spell things.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;

use super::syntax::Syntax;
use super::variables::Form::{self, *};

#[derive(Debug)]
pub struct Client {
    pub id: &'static str,
    pub name: &'static str,
    pub syntax: Syntax,
    pub files: &'static [(Root, &'static str)],
    /// The keys that lead to its servers; `*` is any key.
    pub sections: &'static [&'static [&'static str]],
    /// A key that only this client's entries have.
    pub telltales: &'static [&'static str],
    pub variables: &'static [Form],
    /// What 1 means in an entry's `timeout`.
    pub timeout_unit: Duration,
    /// How long it lets a call run if the entry does not say.
    pub call_timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Root {
    Home,
    /// `~/.config`, or `XDG_CONFIG_HOME`.
    Settings,
    Project,
    /// The folder that this variable names, if it is set.
    Variable(&'static str),
}

use Root::*;

const MILLISECOND: Duration = Duration::from_millis(1);
/// Claude Code's default, which also stands for a client that has no limit.
const ALL_DAY: Duration = Duration::from_secs(28 * 3600);

const USUAL: Client = Client {
    id: "",
    name: "",
    syntax: Syntax::Json,
    files: &[],
    sections: &[&["mcpServers"]],
    telltales: &[],
    variables: &[],
    timeout_unit: Duration::from_secs(1),
    call_timeout: Duration::from_secs(60),
};

/// Where a file's name and keys fit several, the first is taken.
pub static CLIENTS: &[Client] = &[
    Client {
        id: "claude-code",
        name: "Claude Code",
        files: &[(Home, ".claude.json"), (Variable("CLAUDE_CONFIG_DIR"), ".claude.json"), (Project, ".mcp.json")],
        sections: &[&["mcpServers"], &["projects", "*", "mcpServers"]],
        variables: &[Braced, EnvPrefixed, Editor],
        timeout_unit: MILLISECOND,
        call_timeout: ALL_DAY,
        ..USUAL
    },
    Client {
        id: "claude-desktop",
        name: "Claude Desktop",
        files: &[(Settings, "Claude/claude_desktop_config.json")],
        timeout_unit: MILLISECOND,
        ..USUAL
    },
    Client {
        id: "cursor",
        name: "Cursor",
        files: &[(Home, ".cursor/mcp.json"), (Project, ".cursor/mcp.json")],
        variables: &[EnvPrefixed, Editor],
        timeout_unit: MILLISECOND,
        ..USUAL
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
        call_timeout: ALL_DAY,
        ..USUAL
    },
    Client {
        id: "windsurf",
        name: "Windsurf",
        files: &[(Home, ".codeium/windsurf/mcp_config.json")],
        telltales: &["serverUrl"],
        variables: &[EnvPrefixed, File],
        ..USUAL
    },
    Client {
        id: "gemini",
        name: "Gemini CLI",
        files: &[(Home, ".gemini/settings.json"), (Project, ".gemini/settings.json")],
        telltales: &["httpUrl", "trust", "includeTools", "excludeTools"],
        variables: &[Braced, Bare],
        timeout_unit: MILLISECOND,
        call_timeout: Duration::from_secs(600),
        ..USUAL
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
        ..USUAL
    },
    Client {
        id: "hermes",
        name: "Hermes",
        syntax: Syntax::Yaml,
        files: &[(Home, ".hermes/config.yaml"), (Variable("HERMES_HOME"), "config.yaml")],
        sections: &[&["mcp_servers"]],
        variables: &[Braced, EnvPrefixed],
        call_timeout: Duration::from_secs(300),
        ..USUAL
    },
    Client {
        id: "zed",
        name: "Zed",
        files: &[(Settings, "zed/settings.json"), (Project, ".zed/settings.json")],
        sections: &[&["context_servers"]],
        ..USUAL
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
        variables: &[Undollared],
        timeout_unit: MILLISECOND,
        ..USUAL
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
        telltales: &["transportType", "autoApprove"],
        variables: &[EnvPrefixed],
        ..USUAL
    },
];

/// File names that several clients use, which alone say nothing.
const COMMON_NAMES: &[&str] = &["mcp.json", "settings.json", "config.toml", "config.yaml"];

/// The folders in which clients' files are looked for.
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
        let is_telling = |name: &&str| !COMMON_NAMES.contains(name);
        let fits = |file: &str| {
            let name = file.rsplit('/').next().filter(is_telling);
            name.or(Some(file).filter(is_telling)).is_some_and(|ending| path.ends_with(ending))
        };
        CLIENTS.iter().find(|client| client.files.iter().any(|(_, file)| fits(file)))
    }

    /// The client whose sections `document` has; among several, one whose own keys or file name it has.
    pub fn by_content(path: &Path, syntax: Syntax, document: &Value) -> Option<&'static Self> {
        let fitting = CLIENTS.iter().filter(|client| client.syntax == syntax && !client.entries(document).is_empty());
        let is_told = |client: &&Self| {
            client
                .entries(document)
                .iter()
                .any(|(_, entry)| client.telltales.iter().any(|key| entry.get(key).is_some()))
        };
        // Any client's servers may be passed around as `mcp.json`.
        let name = path.file_name().filter(|name| *name != "mcp.json");
        let is_named = |client: &&Self| client.files.iter().any(|(_, file)| Path::new(file).file_name() == name);
        fitting.clone().find(is_told).or_else(|| fitting.clone().find(is_named)).or_else(|| fitting.clone().next())
    }

    /// Each server in `document`, with the keys that lead to it.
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

    /// The project that `path` belongs to, unless it is one of the user's own files.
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
