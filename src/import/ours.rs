//! Edits our own config. New servers are appended as text, so that all that was there stays as it was.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use serde_json::Value;

use super::digest::digest;
use super::draft::Draft;
use super::server_table::{self, Addition, ORIGIN, Provenance, line};
use super::syntax::{Document, Members, Syntax};
use crate::config::template::escape;
use crate::config::{self, Config};
use crate::sys::disk;

/// Entries may hold secrets, so a config that we write loses its permissions for other accounts.
const ALL_BUT_OTHERS: u32 = 0o770;

pub struct OurConfig {
    pub path: PathBuf,
    pub settings: Config,
    document: Document,
    text_on_disk: Option<String>,
}

impl OurConfig {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let text_on_disk = match config::read_guarded(path) {
            Err(error) if error.is_missing() => None,
            read => Some(read?),
        };
        let text = text_on_disk.clone().unwrap_or_else(|| format!("version = {}\n", config::VERSION));
        let settings = config::inspect_text(&text, path)?;
        Ok(Self { path: path.to_owned(), settings, document: Document::parse(Syntax::Toml, text)?, text_on_disk })
    }

    /// Lists each server's table as it is written, without the keys that it inherits from `[defaults]`.
    pub fn servers(&self) -> impl Iterator<Item = (&String, &Members)> {
        let servers = self.document.table(&["servers".into()]).into_iter().flatten();
        servers.filter_map(|(name, table)| Some((name, table.as_object()?)))
    }

    pub fn table(&self, server: &str) -> Option<&Members> {
        self.document.table(&["servers".into(), server.into()])
    }

    /// Finds the server that an earlier import made from this entry, however the server has been edited since.
    pub fn imported_from(&self, draft: &Draft) -> Option<&String> {
        let (_, after) = self.document.text.split_once(&format!("entry {}", digest(&draft.identity)))?;
        let (name, _) = after.lines().nth(1)?.strip_prefix("[servers.")?.split_once(']')?;
        self.servers().map(|(server, _)| server).find(|server| *server == name)
    }

    /// Reads the comment that an import put above a server.
    pub fn provenance(&self, server: &str) -> Option<Provenance> {
        Provenance::parse(self.comment_above(server)?.1)
    }

    /// Returns the line above a server's table, and its offset.
    fn comment_above(&self, server: &str) -> Option<(usize, &str)> {
        let (before, _) = self.document.text.split_once(&format!("\n[servers.{server}]"))?;
        let start = before.rfind('\n').map_or(0, |end| end + 1);
        Some((start, before[start..].trim_end()))
    }

    /// Rewrites a server that an import added, and the comment above it, where they stand.
    pub fn rewrite(&mut self, server: &str, table: &Members, provenance: &Provenance) -> anyhow::Result<()> {
        let edited = self.document.with_table(&["servers".into(), server.into()], table);
        self.replace_text(edited.with_context(|| format!("cannot rewrite [servers.{server}]"))?.text)?;
        let (start, comment) = self.comment_above(server).context("the comment above a server is gone")?;
        let mut text = self.document.text.clone();
        text.replace_range(start..start + comment.len(), &provenance.to_string());
        self.replace_text(text)
    }

    /// Puts this PATH into `[defaults.env]` unless one is there, and returns whether it did.
    pub fn set_default_path(&mut self, path: &str) -> anyhow::Result<bool> {
        let (defaults, path) = (["defaults".to_owned(), "env".to_owned()], Value::from(escape(path)));
        match self.document.table(&defaults) {
            Some(env) if env.contains_key("PATH") => return Ok(false),
            Some(_) => self.set(&defaults, "PATH", path)?,
            None => self.append(&format!(
                "\n# The PATH at the time of import, since a supervisor may start without a shell.\n[defaults.env]\n{}",
                line("PATH", &path)
            ))?,
        }
        Ok(true)
    }

    pub fn add(&mut self, additions: &BTreeMap<String, Addition>) -> anyhow::Result<()> {
        self.append(&additions.iter().map(|(name, addition)| server_table::block(name, addition)).collect::<String>())
    }

    pub fn use_env_file(&mut self, server: &str) -> anyhow::Result<()> {
        self.set(&["servers".into(), server.into()], "env_file", env_file(server).into())
    }

    /// Takes out a server's table, and the comment that an import put above it.
    pub fn remove(&mut self, server: &str) -> anyhow::Result<()> {
        let text = &self.document.text;
        let table = self.document.text_of(&["servers".into(), server.into()]);
        let (before, after) = table.and_then(|table| text.split_once(table)).context("its table cannot be found")?;
        let origin = before.trim_end().rsplit_once('\n').filter(|(_, last)| last.starts_with(ORIGIN));
        let mut expected = self.settings.servers.clone();
        expected.remove(server);
        self.replace_text(format!("{}{after}", origin.map_or(before, |(rest, _)| rest).trim_end()))?;
        anyhow::ensure!(self.settings.servers == expected, "the table of {server} is mixed with others");
        Ok(())
    }

    pub fn is_public(&self) -> bool {
        self.path.metadata().is_ok_and(|file| file.mode() & 0o777 & !ALL_BUT_OTHERS != 0)
    }

    pub fn save(&mut self) -> anyhow::Result<()> {
        if self.text_on_disk.as_ref() != Some(&self.document.text) {
            let unchanged = config::read_text(&self.path).ok() == self.text_on_disk;
            anyhow::ensure!(unchanged, "{} was changed meanwhile; run this again", self.path.display());
            disk::replace(&self.path, &self.document.text, ALL_BUT_OTHERS)?;
            self.text_on_disk = Some(self.document.text.clone());
        }
        Ok(())
    }

    fn append(&mut self, text: &str) -> anyhow::Result<()> {
        let line_end = if self.document.text.ends_with('\n') || text.is_empty() { "" } else { "\n" };
        self.replace_text(self.document.text.clone() + &self.document.with_own_line_ends(&format!("{line_end}{text}")))
    }

    fn set(&mut self, keys: &[String], key: &str, value: Value) -> anyhow::Result<()> {
        let mut table = self.document.table(keys).cloned().unwrap_or_default();
        table.insert(key.to_owned(), value);
        let edited = self.document.with_table(keys, &table);
        self.replace_text(edited.with_context(|| format!("cannot add {key} to [{}]", keys.join(".")))?.text)
    }

    /// Takes `text` as the new content, unless it is not a valid config.
    fn replace_text(&mut self, text: String) -> anyhow::Result<()> {
        self.settings = config::inspect_text(&text, &self.path)
            .map_err(|error| anyhow!("{error}\nthe config would have had this mistake, so it was left as it is"))?;
        self.document = Document::parse(Syntax::Toml, text)?;
        Ok(())
    }
}

/// Returns the path of a server's saved variables, relative to the config's folder.
pub fn env_file(server: &str) -> String {
    format!("env/{server}.env")
}
