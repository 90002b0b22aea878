//! Says what is wrong with a config file, and where.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use super::line_at;

const MAX_MISTAKES_SHOWN: usize = 20;

#[derive(Debug)]
pub enum ConfigError {
    Unreadable { path: PathBuf, cause: io::Error },
    Wrong { path: PathBuf, mistakes: Vec<Mistake> },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Mistake {
    pub line: usize,
    pub key: String,
    pub problem: String,
}

impl ConfigError {
    pub fn is_missing(&self) -> bool {
        matches!(self, Self::Unreadable { cause, .. } if cause.kind() == io::ErrorKind::NotFound)
    }

    /// Names the line's key but never quotes its value, which may be a secret.
    pub(super) fn syntax(path: &Path, text: &str, error: &toml_edit::TomlError) -> Self {
        let line = line_at(text.as_bytes(), error.span().map_or(0, |span| span.start));
        let text = text.trim_start_matches('\u{feff}');
        let written = text.lines().nth(line - 1).unwrap_or_default().trim();
        let is_key = |key: &&str| key.chars().all(|c| super::is_name_character(c) || ".[] ".contains(c));
        let key = written.split_once('=').map(|(key, _)| key).or(written.starts_with('[').then_some(written));
        let remedy = if text.trim_start().starts_with('{') {
            "; this looks like a client's JSON, which `mcpwarden import FILE` reads"
        } else if written.contains(['\u{201c}', '\u{201d}', '\u{2018}', '\u{2019}']) {
            "; replace the curly quotes with straight ones"
        } else if written.contains('\u{a0}') {
            "; replace the no-break space with a plain one"
        } else {
            ""
        };
        let key = key.filter(is_key).unwrap_or_default().trim().to_owned();
        let problem = format!("not valid TOML: {}{remedy}", error.message());
        Self::Wrong { path: path.to_owned(), mistakes: vec![Mistake { line, key, problem }] }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unreadable { path, .. } if self.is_missing() => write!(
                formatter,
                "there is no config at {}; `mcpwarden import` writes one from your clients' configs, \
                 and --config names another",
                path.display()
            ),
            Self::Unreadable { path, cause } => write!(formatter, "{}: {cause}", path.display()),
            Self::Wrong { path, mistakes } => {
                let shown = mistakes.iter().take(MAX_MISTAKES_SHOWN);
                let mut lines: Vec<_> = shown.map(|mistake| format!("{}:{mistake}", path.display())).collect();
                if mistakes.len() > lines.len() {
                    lines.push(format!("and {} more", mistakes.len() - lines.len()));
                }
                formatter.write_str(&lines.join("\n"))
            }
        }
    }
}

impl fmt::Display for Mistake {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.key.as_str() {
            "" => write!(formatter, "{}: {}", self.line, self.problem),
            key => write!(formatter, "{}: {key}: {}", self.line, self.problem),
        }
    }
}

impl std::error::Error for ConfigError {}
