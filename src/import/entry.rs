//! Translates one entry of a client's config into the settings of a server of ours.

use std::path::Path;
use std::time::Duration;

use serde_json::Value;

use super::draft::Draft;
use super::handoff::{self, Handoff};
use super::keys::{self, ALLOWED, CALL_TIMEOUTS, DENIED, ENV, HEADERS, KIND, LOGIN, START_TIMEOUTS, URL};
use super::source::Source;
use super::syntax::Members;
use super::variables::VariableTranslator;
use super::{client_settings, command};
use crate::config::is_passed_on;
use crate::config::template::{escape, is_variable_name};

/// A `timeout` up to this could as well be seconds as milliseconds.
const LONGEST_AMBIGUOUS_TIMEOUT: f64 = 3600.0;

pub enum ParsedEntry {
    Server(Box<Draft>),
    /// The entry already runs mcpwarden. This holds the server that it connects to, if it names one.
    Mcpwarden(Option<String>),
}

pub fn read(source: &Source, entry: &Value, project: Option<&Path>) -> Result<ParsedEntry, String> {
    let members = flattened(entry.as_object().ok_or("it is not a table of settings")?);
    let folder = escape(&source.path.parent().unwrap_or(&source.path).to_string_lossy());
    let translator = VariableTranslator { forms: source.client.variables, folder, left_to_server: Vec::new() };
    Reader { members: &members, source, project, translator }.parse()
}

/// Brings the keys of nested tables to the top, and leaves out those that have no value.
pub fn flattened(entry: &Members) -> Members {
    let mut members = entry.clone();
    for key in keys::NESTED_TABLES {
        if let Some(nested) = entry.get(*key).and_then(Value::as_object) {
            members.remove(*key);
            members.extend(nested.clone());
        }
    }
    // Hermes has its filters under `tools`, where Codex has a table for each tool.
    for key in ["include", "exclude"] {
        if let Some(filter) = entry.get("tools").and_then(|tools| tools.get(key)).filter(|filter| !filter.is_object()) {
            members.insert(key.into(), filter.clone());
        }
    }
    members.retain(|_, value| !value.is_null() && value != "");
    members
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
        let is_in_use = |value: &Value| value != false && value != "local";
        if let Some(key) = keys::UNSUPPORTED.iter().find(|key| self.members.get(**key).is_some_and(is_in_use)) {
            return Err(format!("mcpwarden has nothing like its `{key}`"));
        }
        let kind = self.text(KIND)?.unwrap_or_default();
        let is_remote = self.get(URL).is_some() && (words.is_empty() || !["", "stdio", "local"].contains(&&*kind));
        let mut identity = if is_remote { self.remote()? } else { self.process(words)? };
        identity.retain(|_, value| {
            !value.is_null() && *value != Value::Array(Vec::new()) && *value != Value::Object(Members::new())
        });
        identity.extend(self.filters()?);
        let is_enabled = self.flag("enabled")? != Some(false) && self.flag("disabled")? != Some(true);
        let mut draft = Draft {
            launch: identity.clone(),
            identity,
            handoff: Handoff::default(),
            sse: is_remote && kind == "sse",
            switched_off: (!is_enabled).then(|| "its entry is switched off".into()),
            call_timeout: self.call_timeout()?,
            start_timeout: self.duration(START_TIMEOUTS)?,
            ignored_keys: self.members.keys().filter(|key| keys::is_left_to_client(key)).cloned().collect(),
            differences: self.differences(),
        };
        if is_remote && let Some(ca_file) = self.ca_file()? {
            draft.launch.insert("ca_file".into(), ca_file.into());
        }
        let spellings = self.translator.spellings(&Value::from(self.members.clone()).to_string());
        let forwarded = self.forwarded()?;
        handoff::arrange(
            &mut draft,
            &handoff::Entry { source: self.source, members: self.members, spellings, forwarded },
        );
        Ok(ParsedEntry::Server(draft.into()))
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
        let forwarded = self.forwarded()?.into_iter().map(|name| (name.clone(), format!("${{{name}}}")));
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

    /// Lists Codex's `env_vars`, each of which is a name or a table that has one.
    fn forwarded(&self) -> Result<Vec<String>, String> {
        let Some(Value::Array(items)) = self.members.get("env_vars") else { return self.list(&["env_vars"]) };
        if items.iter().any(|item| item.get("source").is_some_and(|source| source != "local")) {
            return Err("it takes a variable from another host".into());
        }
        let names = items.iter().map(|item| item.get("name").unwrap_or(item).as_str());
        let names: Vec<_> = names.collect::<Option<_>>().ok_or("its `env_vars` is not a list of names")?;
        Ok(names.into_iter().filter(|name| is_variable_name(name)).map(String::from).collect())
    }

    fn remote(&self) -> Result<Members, String> {
        let mut headers = self.map(HEADERS)?;
        for (header, variable) in self.map(&["env_http_headers"])? {
            headers.insert(header, format!("${{{}}}", variable.as_str().unwrap_or_default()).into());
        }
        if let Some(variable) = self.text(&["bearer_token_env_var"])? {
            headers.insert("Authorization".into(), format!("Bearer ${{{variable}}}").into());
        }
        Ok(members([
            ("url", self.template(URL)?.into()),
            ("headers", headers.into()),
            ("client_cert", self.client_cert()?.into()),
        ]))
    }

    fn client_cert(&self) -> Result<Option<String>, String> {
        if self.members.contains_key("client_key") || self.members.get("client_cert").is_some_and(Value::is_array) {
            let remedy = "put both in one PEM file, with the key unencrypted, and name only that in `client_cert`";
            return Err(format!("its certificate and its key are in two files; {remedy}"));
        }
        Ok(self.template(&["client_cert"])?.map(|path| self.absolute_path(path)))
    }

    /// `ssl_verify` is either a flag or the path of the certificates to trust.
    fn ca_file(&self) -> Result<Option<String>, String> {
        if self.flag("ssl_verify").is_ok() {
            return Ok(None);
        }
        Ok(self.template(&["ssl_verify"])?.map(|path| self.absolute_path(path)))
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
        Ok(written.or_else(|| client_settings::call_timeout(self.source)).unwrap_or(client.call_timeout))
    }

    fn differences(&self) -> Vec<String> {
        let mut differences = Vec::new();
        for key in LOGIN.iter().filter(|key| self.members.get(**key).is_some_and(|value| value != false)) {
            differences.push(format!("not carried over: {key}; if the server asks for a login, use `mcpwarden login`"));
        }
        if self.flag("ssl_verify") == Ok(Some(false)) {
            differences.push("its certificate is checked; if that is self-signed, name it in `ca_file`".into());
        }
        let words = ["command", "args"].iter().filter_map(|key| self.members.get(*key)?.as_array()).flatten();
        if words.filter_map(Value::as_str).any(|word| word == "~" || word.starts_with("~/")) {
            differences.push("a leading ~ in its arguments becomes your home folder".into());
        }
        differences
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
