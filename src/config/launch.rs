//! Turns a server's settings into the exact program to run or URL to reach. This is done again at each start.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::model::{AgentEnvironment, Variables, Workspace};
use crate::sys::http_client::{self, ConnectOptions, Proxy};
use url::Url;

use super::env_file::read_remembered_env_file;
use super::template::{self, Expander};
use super::{Files, Launch, secrets};

/// Says where the agent that an instance serves is working.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Place {
    pub workspace: Option<Workspace>,
    /// The server starts in this folder, unless its settings have a `cwd`.
    pub folder: Option<Arc<Path>>,
    /// This is true if the agent holds a connection, whose end will tell us that the agent has left.
    pub connected: bool,
    /// Only a `connect` of our own account gives this, and only to its private instances.
    pub environment: Option<Arc<AgentEnvironment>>,
}

/// These are a server's launch settings with every variable expanded.
#[derive(Clone, Debug, PartialEq)]
pub struct Resolved {
    pub program: Option<Program>,
    pub remote: Option<Remote>,
    /// These values must be redacted for as long as the server runs.
    pub secrets: Vec<String>,
    pub files: Files,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    pub command: String,
    pub args: Vec<String>,
    /// This is the child's whole environment. It inherits nothing else.
    pub env: Variables,
    pub cwd: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Remote {
    pub url: Url,
    pub headers: Vec<(String, String)>,
    pub connect: ConnectOptions,
}

impl Launch {
    /// Expands the settings for one start. It reads files, so it blocks. An error names the key and the variable, but
    /// never a value.
    pub fn resolve(&self, place: &Place) -> Result<Resolved, String> {
        self.resolve_from(place, Files::default())
    }

    /// Takes the text of any of `files` from there, and not from the disk.
    pub fn resolve_from(&self, place: &Place, mut files: Files) -> Result<Resolved, String> {
        let mut expander = Expander::new(&self.base);
        expander.agent = self.agent_environment(place);
        // An environment that was too large to keep must not pass for one that lacks a variable.
        expander.agent.map(AgentEnvironment::variables).transpose()?;
        expander.workspace = place.workspace.as_ref().map(Workspace::path).or(place.folder.as_deref());
        if let Some(env_file) = &self.env_file {
            let variables = expander
                .path(env_file)
                .and_then(|path| read_remembered_env_file(&path, &mut files, &|name| expander.outer(name)))
                .map_err(prefixed_with("env_file"))?;
            expander.secrets.extend(variables.iter().flat_map(|(name, value)| secrets::in_outside_value(name, value)));
            expander.variables = variables;
        }
        expander.files = files;
        let program = self.command.as_deref().map(|command| self.program(command, place, &mut expander)).transpose()?;
        let remote = self.url.as_deref().map(|url| self.remote(url, &mut expander)).transpose()?;
        let mut secrets = expander.secrets;
        secrets.sort();
        secrets.dedup();
        Ok(Resolved { program, remote, secrets, files: expander.files })
    }

    /// Lists the variables that these settings use, and says of each whether it has a default.
    pub fn variables(&self) -> impl Iterator<Item = (&str, bool)> {
        let single =
            [&self.command, &self.env_file, &self.cwd, &self.url, &self.proxy, &self.ca_file, &self.client_cert]
                .into_iter()
                .flatten();
        let templates = single.chain(&self.args).chain(self.env.values()).chain(self.headers.values());
        templates.flat_map(|text| template::variables(text))
    }

    fn program(&self, command: &str, place: &Place, expander: &mut Expander) -> Result<Program, String> {
        let cwd = self.cwd.as_deref().map(|cwd| expander.path(cwd)).transpose().map_err(prefixed_with("cwd"))?;
        let mut command = expander.expand(command).map_err(prefixed_with("command"))?;
        // An agent's folder never decides which program runs, unless `cwd` says so.
        if command.contains('/') {
            let path: PathBuf = cwd.as_ref().unwrap_or(&self.base).join(&command).components().collect();
            command = path.to_string_lossy().into_owned();
        }
        let args = self.args.iter().map(|word| expander.expand(word));
        let args = args.collect::<Result<Vec<_>, _>>().map_err(prefixed_with("args"))?;
        expander.secrets.extend(secrets::in_arguments(&args));
        let default_cwd =
            place.folder.as_deref().or(place.workspace.as_ref().map(Workspace::path)).unwrap_or(&self.base);
        let cwd = cwd.or_else(|| default_cwd.is_absolute().then(|| default_cwd.to_owned()));
        Ok(Program { command, args, env: self.child_environment(expander)?, cwd })
    }

    fn remote(&self, url: &str, expander: &mut Expander) -> Result<Remote, String> {
        let url = expander.expand(url).and_then(|url| parse_url(&url)).map_err(prefixed_with("url"))?;
        expander.secrets.extend(secrets::in_url(url.as_str()));
        let mut headers = Vec::new();
        for (name, value) in &self.headers {
            if expander.is_absent(value) {
                continue;
            }
            let value = expander.expand(value).and_then(|value| check_header_value(&value).map(|()| value));
            let value = value.map_err(prefixed_with(&format!("headers.{name}")))?;
            expander.secrets.extend(secrets::in_header(name, &value));
            headers.push((name.clone(), value));
        }
        let connect = self.connect_options(&url, expander)?;
        Ok(Remote { url, headers, connect })
    }

    fn connect_options(&self, url: &Url, expander: &mut Expander) -> Result<ConnectOptions, String> {
        let proxy = match &self.proxy {
            // No proxy can reach the loopback port of a process of ours, which may have this key from `[defaults]`.
            Some(_) if self.command.is_some() && http_client::is_loopback(url) => Proxy::Off,
            Some(proxy) => {
                let proxy = expander.expand(proxy).map_err(prefixed_with("proxy"))?;
                expander.secrets.extend(secrets::in_url(&proxy));
                Proxy::parse(&proxy).map_err(prefixed_with("proxy"))?
            }
            None => Proxy::FromEnvironment,
        };
        let mut path = |key, template: &Option<String>| {
            template.as_deref().map(|template| expander.path(template)).transpose().map_err(prefixed_with(key))
        };
        let ca_file = path("ca_file", &self.ca_file)?;
        let client_cert = path("client_cert", &self.client_cert)?;
        Ok(ConnectOptions { proxy, ca_file, client_cert })
    }
}

pub(super) fn prefixed_with(key: &str) -> impl Fn(String) -> String {
    move |problem| format!("{key}: {problem}")
}

pub fn parse_url(text: &str) -> Result<Url, String> {
    match Url::parse(text.trim()) {
        Ok(url) if matches!(url.scheme(), "http" | "https" | "ws" | "wss") => Ok(url),
        Ok(_) | Err(url::ParseError::RelativeUrlWithoutBase) => {
            Err("must begin with http://, https://, ws:// or wss://".into())
        }
        Err(error) => Err(format!("this is not a URL: {error}")),
    }
}

pub fn check_header_value(value: &str) -> Result<(), String> {
    let value = http::HeaderValue::try_from(value);
    value.map(drop).map_err(|_| "a header cannot hold a line break or a control character".into())
}
