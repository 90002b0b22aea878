//! Describes a client, recognises its files, and finds the entries in them.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;

use super::known_clients::CLIENTS;
use super::syntax::Syntax;
use super::variables::VariableSyntax;

#[derive(Debug)]
pub struct Client {
    pub id: &'static str,
    pub name: &'static str,
    /// `--client` with this other id takes in this client's files too, since one product reads both.
    pub included_in: Option<&'static str>,
    pub syntax: Syntax,
    pub files: &'static [(Root, &'static str)],
    /// Each of these paths of keys leads to a table of servers. A `*` matches any key.
    pub sections: &'static [&'static [&'static str]],
    /// Only this client's entries have these keys, so they identify a file whose name does not.
    pub distinctive_keys: &'static [&'static str],
    pub variables: &'static [VariableSyntax],
    pub unset: Unset,
    /// This is true if the client is known to give a server its whole environment.
    pub passes_environment: bool,
    /// An entry's variables are under this key.
    pub env_key: &'static str,
    /// The client ignores these in an entry's variables.
    pub blocked_variables: &'static [&'static str],
    /// An entry's `timeout` is counted in this unit.
    pub timeout_unit: Duration,
    /// The client lets a call run this long if the entry does not say.
    pub call_timeout: Duration,
}

/// Says what a client makes of a reference to a variable that is not set.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unset {
    Empty,
    /// The reference stays as it is written.
    Kept,
    /// It is empty in `env` and `headers`, and stays as it is written elsewhere.
    EmptyInTables,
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

/// Several clients use these file names, so such a name alone does not identify a client.
const COMMON_NAMES: &[&str] =
    &["mcp.json", "settings.json", "config.json", "config.local.json", "config.toml", "config.yaml"];

/// Describes the shell in which import runs. Clients' files are looked for in its folders.
#[derive(Clone)]
pub struct Shell {
    pub home: PathBuf,
    pub settings: PathBuf,
    pub current: PathBuf,
    pub variables: BTreeMap<String, String>,
}

/// Shows no variable, since one may hold a secret.
impl fmt::Debug for Shell {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Shell in {}", self.current.display())
    }
}

impl Client {
    pub fn by_id(id: &str) -> Option<&'static Self> {
        CLIENTS.iter().find(|client| client.id == id)
    }

    pub fn by_path(path: &Path) -> Option<&'static Self> {
        let is_distinctive = |ending: &str| !COMMON_NAMES.contains(&ending) && path.ends_with(ending);
        let with_file =
            |fits: &dyn Fn(&str) -> bool| CLIENTS.iter().find(|client| client.files.iter().any(|(_, file)| fits(file)));
        with_file(&is_distinctive).or_else(|| with_file(&|file| file.rsplit('/').next().is_some_and(is_distinctive)))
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
        // These names prove nothing, since people pass any client's servers around under them.
        let name = path.file_name().filter(|name| *name != "mcp.json" && *name != "config.json");
        let is_named = |client: &&Self| client.files.iter().any(|(_, file)| Path::new(file).file_name() == name);
        fitting
            .clone()
            .find(has_distinctive_key)
            .or_else(|| fitting.clone().find(is_named))
            .or_else(|| fitting.clone().next())
    }

    /// Lists each server in `document`, with the path of keys that leads to it.
    pub fn entries<'a>(&self, document: &'a Value) -> Vec<(Vec<String>, &'a Value)> {
        let mut found: Vec<_> = self.sections.iter().flat_map(|section| below(document, section)).collect();
        if self.id == "opencode" {
            found.retain(|(keys, _)| is_opencode_server(document, keys));
        }
        let is_server = |entry: &Value| entry.get("command").or(entry.get("url")).is_some_and(Value::is_string);
        // Claude Code also takes a file that is nothing but a map of servers.
        if found.is_empty() && self.id == "claude-code" {
            return below(document, &[]).into_iter().filter(|(_, entry)| is_server(entry)).collect();
        }
        found
    }

    pub fn existing_files(&self, shell: &Shell) -> impl Iterator<Item = PathBuf> {
        let located = self.files.iter().filter_map(|(root, file)| match root {
            Home => Some(shell.home.join(file)),
            Settings => Some(shell.settings.join(file)),
            Project => Some(shell.repository().join(file)),
            Variable(name) => shell.variables.get(*name).map(|folder| shell.current.join(folder).join(file)),
        });
        let nearby = self.files.iter().filter(|(root, _)| *root == Project).map(|(_, file)| shell.current.join(file));
        located.chain(nearby).filter(|path| path.is_file())
    }

    /// Returns the project that `path` belongs to, or `None` if it is one of the user's own files.
    pub fn project_of(&self, path: &Path, shell: &Shell) -> Option<PathBuf> {
        let (_, file) = self.files.iter().find(|(root, file)| *root == Project && path.ends_with(file))?;
        let project = path.ancestors().nth(Path::new(file).components().count())?;
        (project != shell.home && !project.starts_with(&shell.settings)).then(|| project.to_owned())
    }
}

impl Shell {
    fn repository(&self) -> &Path {
        self.current.ancestors().find(|folder| folder.join(".git").exists()).unwrap_or(&self.current)
    }
}

/// In opencode's newer layout, `mcp.servers` and `mcp.timeout` are settings. In the older one they may name servers.
fn is_opencode_server(document: &Value, keys: &[String]) -> bool {
    let is_setting = |name: &str| {
        let is_scalar = |key: &&str| document["mcp"][name].get(key).is_some_and(|value| !value.is_object());
        ["servers", "timeout"].contains(&name) && !["type", "enabled"].iter().any(is_scalar)
    };
    match keys {
        [_, name] => !is_setting(name),
        _ => is_setting("servers"),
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
