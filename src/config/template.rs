//! Parses and expands `${VAR}`, `${VAR:-default}`, `${optional:VAR}`, `${file:PATH}`, `${workspace}` and a leading `~`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{Files, read_text, secrets};
use crate::model::AgentEnvironment;

pub const WORKSPACE: &str = "workspace";
const MAX_NESTING: usize = 8;

#[derive(Debug, PartialEq)]
pub enum Piece<'a> {
    Text(&'a str),
    Variable { name: &'a str, default: Option<Vec<Piece<'a>>> },
    File(Vec<Piece<'a>>),
}

/// Returns a template that expands to exactly `text`.
pub fn escape(text: &str) -> String {
    text.replace("${", "$${")
}

/// Returns a value for `env` or `headers` that is left out while the variable is unset.
pub fn optional(name: &str) -> String {
    format!("${{optional:{name}}}")
}

/// Returns the variable's name if `template` is nothing but an optional variable.
pub fn optional_name(template: &str) -> Option<&str> {
    template.strip_prefix("${optional:")?.strip_suffix('}').filter(|name| is_variable_name(name))
}

pub fn is_variable_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// Lists the variables that a template uses, and says of each whether it has a default.
pub fn variables(template: &str) -> Vec<(&str, bool)> {
    let mut pending = parse(template).unwrap_or_default();
    let mut found = Vec::new();
    while let Some(piece) = pending.pop() {
        match piece {
            Piece::Text(_) => {}
            Piece::File(path) => pending.extend(path),
            Piece::Variable { name, default } => {
                found.push((name, default.is_some()));
                pending.extend(default.into_iter().flatten());
            }
        }
    }
    found
}

pub fn parse(template: &str) -> Result<Vec<Piece<'_>>, String> {
    if template.contains('\0') {
        return Err("a NUL character cannot be passed to a server".into());
    }
    parse_nested(template, 0)
}

fn parse_nested(mut rest: &str, depth: usize) -> Result<Vec<Piece<'_>>, String> {
    let mut pieces = Vec::new();
    if depth > MAX_NESTING {
        return Err(format!("variables are nested more than {MAX_NESTING} deep"));
    }
    if let Some(below_home) = rest.strip_prefix('~').filter(|path| path.is_empty() || path.starts_with('/')) {
        pieces.push(Piece::Variable { name: "HOME", default: None });
        rest = below_home;
    }
    while let Some((before, after)) = rest.split_once("${") {
        rest = match before.strip_suffix('$') {
            Some(before) => {
                pieces.extend([Piece::Text(before), Piece::Text("${")]);
                after
            }
            None => {
                let (inner, after) = split_at_close(after).ok_or("a `${` is never closed; `$${` is a literal one")?;
                pieces.extend([Piece::Text(before), reference(inner, depth + 1)?]);
                after
            }
        };
    }
    pieces.push(Piece::Text(rest));
    Ok(pieces)
}

/// Splits `text` at the `}` that matches a `{` which came just before it.
pub fn split_at_close(text: &str) -> Option<(&str, &str)> {
    let mut open = 1;
    let close = text.find(|c| {
        open += i64::from(c == '{') - i64::from(c == '}');
        open == 0
    })?;
    Some((&text[..close], &text[close + 1..]))
}

fn reference(inner: &str, depth: usize) -> Result<Piece<'_>, String> {
    let (name, default) = inner.split_once(":-").map_or((inner, None), |(name, default)| (name, Some(default)));
    if let Some(path) = inner.strip_prefix("file:") {
        parse_nested(path, depth).map(Piece::File)
    } else if let Some(name) = inner.strip_prefix("optional:").filter(|name| is_variable_name(name)) {
        Ok(Piece::Variable { name, default: Some(Vec::new()) })
    } else if is_variable_name(name) {
        Ok(Piece::Variable { name, default: default.map(|default| parse_nested(default, depth)).transpose()? })
    } else if let Some(name) = name.strip_prefix("env:").filter(|name| is_variable_name(name)) {
        Err(format!("write ${{{name}}}, without `env:`"))
    } else {
        Err("`${` must begin ${VAR}, ${VAR:-default}, ${file:PATH} or ${workspace}; `$${` is a literal one".into())
    }
}

/// Expands templates, and collects the values that it put into them.
pub struct Expander<'a> {
    base: &'a Path,
    pub workspace: Option<&'a Path>,
    /// If this is set, it stands in for our own environment.
    pub agent: Option<&'a AgentEnvironment>,
    /// These variables take precedence over the environment, except where the agent passed one by name.
    pub variables: BTreeMap<String, String>,
    pub secrets: Vec<String>,
    pub files: Files,
}

impl<'a> Expander<'a> {
    pub fn new(base: &'a Path) -> Self {
        Self {
            base,
            workspace: None,
            agent: None,
            variables: BTreeMap::new(),
            secrets: Vec::new(),
            files: Files::default(),
        }
    }

    pub fn expand(&mut self, template: &str) -> Result<String, String> {
        self.join(&parse(template)?)
    }

    /// Tells whether the variable or header that has this template is to be left out.
    pub fn is_absent(&self, template: &str) -> bool {
        optional_name(template).is_some_and(|name| self.lookup(name).is_none())
    }

    pub fn path(&mut self, template: &str) -> Result<PathBuf, String> {
        Ok(self.base.join(self.expand(template)?).components().collect())
    }

    fn join(&mut self, pieces: &[Piece]) -> Result<String, String> {
        pieces.iter().map(|piece| self.piece(piece)).collect()
    }

    fn piece(&mut self, piece: &Piece) -> Result<String, String> {
        match piece {
            Piece::Text(text) => Ok((*text).to_owned()),
            Piece::File(path) => {
                let path = self.base.join(self.join(path)?);
                let text = self
                    .files
                    .read(&path, read_text)
                    .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
                let value = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
                self.secrets.extend(secrets::with_parts(value));
                Ok(value.to_owned())
            }
            Piece::Variable { name, default } => match (self.lookup(name), default) {
                (value, Some(default)) if value.as_ref().is_none_or(String::is_empty) => self.join(default),
                (Some(value), _) => {
                    // An agent's project folder is no secret, and the rows that show it must stay readable.
                    if !(self.agent.is_some() && value.starts_with('/') && Path::new(&value).is_dir()) {
                        self.secrets.extend(secrets::in_outside_value(name, &value));
                    }
                    Ok(value)
                }
                (None, _) if *name == WORKSPACE => Err("${workspace} has no value, since the agent named no folder; \
                     use `mcpwarden connect`, or add ?workspace=PATH to the URL"
                    .into()),
                (None, _) if self.agent.is_some() => Err(format!(
                    "the variable {name} is not set in its agent's environment; set it where the agent starts \
                     or in the client's entry, or put it in the server's env_file"
                )),
                (None, _) => Err(format!(
                    "the variable {name} is not set; set it where the supervisor starts, \
                     or put it in the server's env_file"
                )),
            },
        }
    }

    fn lookup(&self, name: &str) -> Option<String> {
        let is_passed = self.agent.is_some_and(|agent| agent.passed().any(|(passed, _)| passed == name));
        match name {
            WORKSPACE => self.workspace.and_then(Path::to_str).map(str::to_owned),
            _ if is_passed => self.outer(name),
            _ => self.variables.get(name).cloned().or_else(|| self.outer(name)),
        }
    }

    /// Looks a variable up in the environment: the agent's if there is one, or else our own.
    pub fn outer(&self, name: &str) -> Option<String> {
        let value = match self.agent {
            Some(agent) => agent.get(name).map(Into::into),
            None => std::env::var_os(name),
        };
        match value {
            // The agent is of our own account, so `~` means the same for both.
            _ if name == "HOME" && value.as_ref().is_none_or(|home| home.is_empty()) => {
                std::env::home_dir()?.to_str().map(str::to_owned)
            }
            value => value?.into_string().ok(),
        }
    }
}
