//! Translates one entry of a client's config into the settings of a server of ours.

use std::path::Path;
use std::time::Duration;

use serde_json::Value;

use super::command;
use super::source::Source;
use super::syntax::Members;
use super::variables::VariableTranslator;
use crate::config::is_passed_on;
use crate::config::template::{escape, is_variable_name};

pub const ENV: &[&str] = &["env", "environment"];
const URL: &[&str] = &["httpUrl", "serverUrl", "url"];
const HEADERS: &[&str] = &["headers", "http_headers"];
pub const KIND: &[&str] = &["type", "transportType", "transport"];
const OTHER_LAUNCH_KEYS: &[&str] =
    &["command", "args", "cwd", "envFile", "env_vars", "env_http_headers", "bearer_token_env_var"];
const LOGIN: &[&str] = &["oauth", "auth", "scopes", "oauth_resource"];
const ALLOWED: &[&str] = &["includeTools", "enabled_tools", "include"];
const DENIED: &[&str] = &["excludeTools", "disabled_tools", "disabledTools", "exclude"];
/// These keys have a fixed unit, whichever client uses them.
const CALL_TIMEOUTS: &[(&str, Duration)] = &[("tool_timeout_sec", SECOND)];
const START_TIMEOUTS: &[(&str, Duration)] =
    &[("startup_timeout_sec", SECOND), ("startup_timeout_ms", Duration::from_millis(1)), ("connect_timeout", SECOND)];
const OTHER_UNDERSTOOD_KEYS: &[&str] = &["enabled", "disabled", "timeout", "source", "path", "tools"];
/// We have no equivalent of these keys. Without them a server would not work, or would run with fewer restrictions than
/// its owner chose.
const UNSUPPORTED_KEYS: &[&str] =
    &["headersHelper", "sandboxEnabled", "authProviderType", "client_cert", "bearer_token"];
/// Some clients keep the launch keys one level down, and Hermes its tool filters.
const NESTED_TABLES: &[&str] = &["command", "transport", "tools"];

const SECOND: Duration = Duration::from_secs(1);
/// A `timeout` up to this could as well be seconds as milliseconds.
const LONGEST_AMBIGUOUS_TIMEOUT: f64 = 3600.0;

/// Tells whether the key says how to start or reach the server. Such a key has no place beside `mcpwarden connect`.
pub fn is_launch_key(key: &str) -> bool {
    [ENV, URL, HEADERS, KIND, LOGIN, OTHER_LAUNCH_KEYS].iter().any(|keys| keys.contains(&key))
}

/// A draft is a server that was read from a client's entry, and is not yet in our config.
#[derive(Clone, Debug)]
pub struct Draft {
    /// Two entries are the same server if these keys are equal. They are named as in our config.
    pub identity: Members,
    pub sse: bool,
    pub enabled: bool,
    /// A project's file may be a stranger's, so its server is not contacted until an agent asks for it.
    pub is_from_project: bool,
    pub call_timeout: Duration,
    pub start_timeout: Option<Duration>,
    /// These keys of the entry have no meaning in our config.
    pub ignored_keys: Vec<String>,
}

pub enum ParsedEntry {
    Server(Draft),
    /// The entry already runs mcpwarden. This holds the server that it connects to, if it names one.
    Mcpwarden(Option<String>),
}

pub fn read(source: &Source, entry: &Value, project: Option<&Path>) -> Result<ParsedEntry, String> {
    let mut members = entry.as_object().ok_or("it is not a table of settings")?.clone();
    for nested in NESTED_TABLES.iter().filter(|nested| entry.get(nested).is_some_and(Value::is_object)) {
        members.remove(*nested);
        members.extend(entry.get(nested).and_then(Value::as_object).cloned().unwrap_or_default());
    }
    members.retain(|_, value| !value.is_null() && value != "");
    let folder = escape(&source.path.parent().unwrap_or(&source.path).to_string_lossy());
    let translator = VariableTranslator { forms: source.client.variables, folder, left_to_server: Vec::new() };
    Reader { members: &members, source, project, translator }.parse()
}

struct Reader<'a> {
    members: &'a Members,
    source: &'a Source,
    project: Option<&'a Path>,
    translator: VariableTranslator<'a>,
}

impl<'a> Reader<'a> {
    fn parse(&self) -> Result<ParsedEntry, String> {
        let words = self.command_line()?;
        if command::runs_mcpwarden(&words) {
            return Ok(ParsedEntry::Mcpwarden(words.into_iter().skip_while(|word| word != "connect").nth(1)));
        }
        if let Some(key) =
            UNSUPPORTED_KEYS.iter().find(|key| self.members.get(**key).is_some_and(|value| value != false))
        {
            return Err(format!("mcpwarden has nothing like its `{key}`"));
        }
        let kind = self.text(KIND)?.unwrap_or_default();
        let is_remote = self.get(URL).is_some() && (words.is_empty() || !["", "stdio", "local"].contains(&&*kind));
        let mut identity = if is_remote { self.remote()? } else { self.process(words)? };
        identity.retain(|_, value| {
            !value.is_null() && *value != Value::Array(Vec::new()) && *value != Value::Object(Members::new())
        });
        identity.extend(self.filters()?);
        Ok(ParsedEntry::Server(Draft {
            identity,
            sse: is_remote && kind == "sse",
            enabled: self.flag("enabled")? != Some(false) && self.flag("disabled")? != Some(true),
            is_from_project: self.project.is_some(),
            call_timeout: self.call_timeout()?,
            start_timeout: self.duration(START_TIMEOUTS)?,
            ignored_keys: self.ignored_keys(),
        }))
    }

    fn command_line(&self) -> Result<Vec<String>, String> {
        let mut words = match self.get(&["command", "path"]) {
            None => return Ok(Vec::new()),
            Some((_, Value::Array(_))) => {
                self.list(&["command"])?.iter().map(|word| self.translator.translate(word)).collect()
            }
            Some((key, _)) => {
                let command = self.template(&[key])?.unwrap_or_default();
                command::split(command.trim(), self.project.or(self.source.path.parent()).unwrap_or(Path::new("/")))
            }
        }?;
        let env = self.get(ENV).and_then(|(_, env)| env.as_object()).into_iter().flatten();
        let given = env.filter(|(name, value)| !value.to_string().contains(*name)).map(|(name, _)| name.as_str());
        let translator = VariableTranslator {
            left_to_server: given.collect(),
            folder: self.translator.folder.clone(),
            ..self.translator
        };
        for word in self.list(&["args"])? {
            words.push(translator.translate(&word)?);
        }
        Ok(words)
    }

    fn process(&self, words: Vec<String>) -> Result<Members, String> {
        let Some((program, args)) = words.split_first() else {
            return Err("it has no command or URL; the client supplies it, perhaps from an extension".into());
        };
        let mut env = self.map(ENV)?;
        let forwarded = self.list(&["env_vars"])?.into_iter().filter(|name| is_variable_name(name));
        let forwarded = forwarded.map(|name| (name.clone(), format!("${{{name}}}")));
        for (name, reference) in forwarded.chain(command::inherited(&words)).filter(|(name, _)| !is_passed_on(name)) {
            env.entry(name).or_insert(reference.into());
        }
        let cwd = self.template(&["cwd"])?.map(|cwd| self.absolute_path(cwd));
        let program =
            if cwd.is_none() && program.contains('/') { self.absolute_path(program.clone()) } else { program.clone() };
        let env_file = self.template(&["envFile"])?.map(|path| self.absolute_path(path));
        Ok(members([
            ("command", program.into()),
            ("args", args.into()),
            ("env", env.into()),
            ("cwd", cwd.into()),
            ("env_file", env_file.into()),
        ]))
    }

    fn remote(&self) -> Result<Members, String> {
        let mut headers = self.map(HEADERS)?;
        for (header, variable) in self.map(&["env_http_headers"])? {
            headers.insert(header, format!("${{{}}}", variable.as_str().unwrap_or_default()).into());
        }
        if let Some(variable) = self.text(&["bearer_token_env_var"])? {
            headers.insert("Authorization".into(), format!("Bearer ${{{variable}}}").into());
        }
        Ok(members([("url", self.template(URL)?.into()), ("headers", headers.into())]))
    }

    fn filters(&self) -> Result<Members, String> {
        let (allowed, denied) = (self.list(ALLOWED)?, self.list(DENIED)?);
        // Hermes alone reads an empty `include` as no filter, and ignores `exclude` beside a full one.
        let is_hermes = self.get(ALLOWED).is_some_and(|(key, _)| key == "include");
        let allows = self.get(ALLOWED).is_some() && !(is_hermes && allowed.is_empty());
        let denies = !(denied.is_empty() || is_hermes && allows);
        let filters = [("allow_tools", allows, allowed), ("deny_tools", denies, denied)];
        Ok(filters.into_iter().filter(|filter| filter.1).map(|(key, _, tools)| (key.into(), tools.into())).collect())
    }

    fn call_timeout(&self) -> Result<Duration, String> {
        let client = self.source.client;
        let number = self.text(&["timeout"])?.and_then(|text| text.parse::<f64>().ok());
        if let Some(number) = number.filter(|number| self.source.guessed && *number <= LONGEST_AMBIGUOUS_TIMEOUT) {
            return Err(format!(
                "its timeout of {number} may be seconds or milliseconds; say whose file it is with --client"
            ));
        }
        let written = self.duration(CALL_TIMEOUTS)?.or(self.duration(&[("timeout", client.timeout_unit)])?);
        Ok(written.unwrap_or(client.call_timeout))
    }

    fn ignored_keys(&self) -> Vec<String> {
        let is_timeout = |key: &str| CALL_TIMEOUTS.iter().chain(START_TIMEOUTS).any(|(known, _)| *known == key);
        let is_listed = |key: &str| [ALLOWED, DENIED, OTHER_UNDERSTOOD_KEYS].iter().any(|keys| keys.contains(&key));
        let is_carried = |key: &str| is_launch_key(key) && !LOGIN.contains(&key) || is_timeout(key) || is_listed(key);
        self.members.keys().filter(|key| !is_carried(key)).cloned().collect()
    }

    /// Makes a relative path absolute. A client's begin in the project, whereas ours would begin at our config.
    fn absolute_path(&self, path: String) -> String {
        if path.starts_with(['/', '~']) || path.starts_with("${") {
            return path;
        }
        let base = self.project.map_or("${workspace}".into(), |project| escape(&project.to_string_lossy()));
        format!("{base}/{}", path.trim_start_matches("./"))
    }

    fn get(&self, keys: &[&str]) -> Option<(&'a str, &'a Value)> {
        keys.iter().find_map(|key| self.members.get_key_value(*key)).map(|(key, value)| (key.as_str(), value))
    }

    fn text(&self, keys: &[&str]) -> Result<Option<String>, String> {
        self.get(keys).map(|(key, value)| scalar(value).ok_or(format!("its `{key}` is not a string"))).transpose()
    }

    fn template(&self, keys: &[&str]) -> Result<Option<String>, String> {
        self.text(keys)?.map(|text| self.translator.translate(&text)).transpose()
    }

    fn flag(&self, key: &str) -> Result<Option<bool>, String> {
        match self.text(&[key])?.map(|text| text.to_lowercase()).as_deref() {
            None => Ok(None),
            Some("true" | "yes" | "on" | "1") => Ok(Some(true)),
            Some("false" | "no" | "off" | "0") => Ok(Some(false)),
            Some(_) => Err(format!("its `{key}` is neither true nor false")),
        }
    }

    /// A value of zero or less counts as not set, since some clients take it to mean no limit.
    fn duration(&self, keys: &[(&str, Duration)]) -> Result<Option<Duration>, String> {
        let Some((key, unit)) = keys.iter().find(|(key, _)| self.members.contains_key(*key)) else { return Ok(None) };
        let number = self.text(&[key])?.and_then(|text| text.trim().parse::<f64>().ok());
        let milliseconds = number.ok_or(format!("its `{key}` is not a number"))? * unit.as_millis() as f64;
        Ok((milliseconds >= 1.0).then(|| Duration::from_millis(milliseconds.round().min(u32::MAX.into()) as u64)))
    }

    fn list(&self, keys: &[&str]) -> Result<Vec<String>, String> {
        let Some((key, value)) = self.get(keys) else { return Ok(Vec::new()) };
        let items = match value {
            Value::Array(items) => items.iter().map(scalar).collect(),
            Value::String(word) if !word.contains(char::is_whitespace) => Some(vec![word.clone()]),
            _ => None,
        };
        items.ok_or(format!("its `{key}` is not a list of strings"))
    }

    fn map(&self, keys: &[&str]) -> Result<Members, String> {
        let Some((key, value)) = self.get(keys) else { return Ok(Members::new()) };
        let wrong = || format!("its `{key}` is not a table of strings");
        let set = value.as_object().ok_or_else(wrong)?.iter().filter(|(_, value)| !value.is_null());
        set.map(|(name, value)| {
            Ok((name.clone(), self.translator.translate(&scalar(value).ok_or_else(wrong)?)?.into()))
        })
        .collect()
    }
}

pub fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        // Clients print 10.0 as "10", and so do we.
        Value::Number(number) if number.is_f64() => number.as_f64().map(|float| float.to_string()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

pub fn members<const N: usize>(pairs: [(&str, Value); N]) -> Members {
    pairs.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}
