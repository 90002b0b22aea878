//! Finds and reads clients' files.

use std::path::{Path, PathBuf};

use super::clients::{Client, Shell};
use super::known_clients::CLIENTS;
use super::syntax::{Document, Syntax, repeated_keys};
use crate::config;

/// A client's file is wrong or ambiguous. Nothing is imported until it is mended.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SourceError(String);

/// A source is a client's config file, once it has been parsed.
#[derive(Debug)]
pub struct Source {
    pub path: PathBuf,
    pub client: &'static Client,
    /// This is true if neither the file's name nor the user said which client it belongs to.
    pub guessed: bool,
    pub project: Option<PathBuf>,
    pub document: Document,
    pub shell: Shell,
}

impl Source {
    pub fn named(path: &Path, client: Option<&'static Client>, shell: &Shell) -> Result<Self, SourceError> {
        let path: PathBuf = shell.current.join(path).components().collect();
        let known = client.or_else(|| Client::by_path(&path));
        let document = read(&path, known.map_or(Syntax::of(&path), |client| client.syntax))?;
        let fitting = known.or_else(|| Client::by_content(&path, document.syntax, &document.value));
        match fitting.filter(|client| !client.entries(&document.value).is_empty()) {
            Some(client) => Self::new(path, client, known.is_none() && client.id == "claude-code", document, shell),
            None => Err(SourceError(format!(
                "{}: no MCP servers are in this file; if it is another client's, say whose with --client",
                path.display()
            ))),
        }
    }

    /// Finds every client's file that has servers in it, in the user's home and in the current project.
    pub fn discover(only: Option<&'static Client>, shell: &Shell) -> Result<Vec<Self>, SourceError> {
        let mut sources: Vec<Self> = Vec::new();
        let is_wanted =
            |client: &&Client| only.is_none_or(|only| only.id == client.id || client.included_in == Some(only.id));
        for client in CLIENTS.iter().filter(is_wanted) {
            for path in client.existing_files(shell) {
                let is_same = |other: &Self| other.path.canonicalize().ok() == path.canonicalize().ok();
                let document = read(&path, client.syntax)?;
                if !sources.iter().any(is_same) && !client.entries(&document.value).is_empty() {
                    sources.push(Self::new(path, client, false, document, shell)?);
                }
            }
        }
        Ok(sources)
    }

    fn new(
        path: PathBuf,
        client: &'static Client,
        guessed: bool,
        document: Document,
        shell: &Shell,
    ) -> Result<Self, SourceError> {
        let certainty = if guessed { "a guess" } else { "known from its path, its keys or --client" };
        log::debug!("{} is read as a config of {}, which is {certainty}", path.display(), client.name);
        let source =
            Self { project: client.project_of(&path, shell), path, client, guessed, document, shell: shell.clone() };
        source.refuse_repeated_keys().map(|()| source)
    }

    /// Refuses JSON that repeats a key in or above a server's entry. The TOML and YAML parsers refuse repeats
    /// themselves.
    fn refuse_repeated_keys(&self) -> Result<(), SourceError> {
        if self.document.syntax != Syntax::Json {
            return Ok(());
        }
        let entries = self.client.entries(&self.document.value);
        let matters =
            |keys: &[String]| entries.iter().any(|(entry, _)| entry.starts_with(keys) || keys.starts_with(entry));
        match repeated_keys(self.document.body()).into_iter().find(|(keys, _)| matters(keys)) {
            None => Ok(()),
            Some((keys, line)) => Err(SourceError(format!(
                "{}:{line}: {} is written twice, and either might be meant; remove or rename one",
                self.path.display(),
                keys.join(".")
            ))),
        }
    }

    /// Names the client and its file, on one line.
    pub fn origin(&self) -> String {
        format!("{} ({})", self.client.name, self.path.display()).replace(char::is_control, " ")
    }

    /// Returns the project of the entry at `keys`. That is the file's project, or the one that Claude Code lists the
    /// entry under.
    pub fn project_of(&self, keys: &[String]) -> Option<PathBuf> {
        match keys {
            [projects, folder, _, _] if projects == "projects" => Some(folder.into()),
            _ => self.project.clone(),
        }
    }
}

pub fn read(path: &Path, syntax: Syntax) -> Result<Document, SourceError> {
    let text = config::read_text(path).map_err(|error| SourceError(format!("{}: {error}", path.display())))?;
    Document::parse(syntax, text).map_err(|error| SourceError(format!("{}:{error}", path.display())))
}
