//! Has `npx` and `uvx` resolve packages as their indexes stood at an earlier time.

use std::path::Path;

use chrono::{DateTime, SecondsFormat, Utc};

use super::{Launch, template};

/// A program that resolves its package afresh at a start, and can be told a time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Installer {
    Npx,
    Uvx,
}

impl Launch {
    /// Knows the two programs by their file names.
    pub fn installer(&self) -> Option<Installer> {
        match Path::new(self.command.as_ref()?).file_name()?.to_str()? {
            "npx" => Some(Installer::Npx),
            "uvx" => Some(Installer::Uvx),
            _ => None,
        }
    }

    /// `npx` gets a cache of its own, since it would keep any newer dependency that it has already installed.
    pub fn pin(&mut self, to: DateTime<Utc>, npm_cache: &Path) {
        let time = to.to_rfc3339_opts(SecondsFormat::AutoSi, true);
        let variables = match self.installer() {
            Some(Installer::Uvx) => vec![("UV_EXCLUDE_NEWER", time)],
            Some(Installer::Npx) => {
                vec![("npm_config_before", time), ("npm_config_cache", template::escape(&npm_cache.to_string_lossy()))]
            }
            None => Vec::new(),
        };
        for (name, value) in variables {
            self.default_env.remove(name);
            self.env.insert(name.into(), value);
        }
    }
}
