//! Deciding what becomes of each entry: a new server, one that we have already, or nothing.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde_json::Value;
use url::{Host, Url};

use super::apply::Redirect;
use super::entry::{self, Draft, Reading, scalar};
use super::ours::{self, OurConfig};
use super::source::Source;
use super::syntax::Members;
use crate::config::{self, ConfigError, MAX_NAME_LENGTH, is_name_character};

/// Leaves room in a name for the client and number that tell namesakes apart.
const SUFFIX_ROOM: usize = 20;

/// One entry of a client's file.
#[derive(Debug)]
pub struct Finding<'a> {
    pub source: &'a Source,
    pub keys: Vec<String>,
    pub project: Option<PathBuf>,
    pub fate: Fate,
}

#[derive(Debug)]
pub enum Fate {
    /// `server` is its name in our config; `is_new` if this entry brought it there.
    Imported {
        server: String,
        is_new: bool,
        draft: Draft,
    },
    /// It reaches us already, and perhaps this server of ours.
    Mcpwarden(Option<String>),
    Skipped(String),
}

#[derive(Debug)]
pub struct Addition {
    pub draft: Draft,
    pub origin: String,
}

#[derive(Debug, Default)]
pub struct Plan<'a> {
    pub findings: Vec<Finding<'a>>,
    pub additions: BTreeMap<String, Addition>,
}

impl Finding<'_> {
    /// Its name in the client's file.
    pub fn name(&self) -> &str {
        self.keys.last().map_or("", String::as_str)
    }

    pub fn server(&self) -> Option<&str> {
        match &self.fate {
            Fate::Imported { server, .. } => Some(server),
            _ => None,
        }
    }
}

impl<'a> Plan<'a> {
    pub fn new(sources: &'a [Source], ours: &OurConfig) -> Self {
        let mut plan = Self::default();
        for source in sources {
            for (keys, entry) in source.client.entries(&source.document.value) {
                let project = source.project_of(&keys);
                let fate = match entry::read(source, entry, project.as_deref()) {
                    Ok(Reading::Server(draft)) if !reaches(&draft, ours.settings.gateway.listen) => {
                        plan.place(draft, keys.last().map_or("", String::as_str), source, ours)
                    }
                    Ok(Reading::Server(_)) => Fate::Mcpwarden(None),
                    Ok(Reading::Mcpwarden(server)) => Fate::Mcpwarden(server),
                    Err(reason) => Fate::Skipped(reason),
                };
                plan.findings.push(Finding { source, keys, project, fate });
            }
        }
        plan
    }

    pub fn by_file(&self) -> impl Iterator<Item = &[Finding<'a>]> {
        self.findings.chunk_by(|a, b| std::ptr::eq(a.source, b.source))
    }

    pub fn redirect<'f>(&self, finding: &'f Finding, ours: &OurConfig) -> Option<Redirect<'f>> {
        let server = finding.server()?;
        let added = ours.table(server).filter(|_| self.additions.contains_key(server)).cloned();
        Some(Redirect { keys: &finding.keys, server, added })
    }

    fn place(&mut self, draft: Draft, wish: &str, source: &Source, ours: &OurConfig) -> Fate {
        let wish = valid_name(wish);
        let equals =
            ours.servers().filter(|(name, table)| identity(name, table) == draft.identity).map(|(name, _)| name);
        if let Some(server) = equals.min_by_key(|name| **name != wish).or_else(|| ours.imported_from(&draft)) {
            return Fate::Imported { server: server.clone(), is_new: false, draft };
        }
        if let Some((server, added)) =
            self.additions.iter_mut().find(|(_, added)| added.draft.identity == draft.identity)
        {
            // One server now stands for both entries, so it must do whatever either did.
            added.draft.enabled |= draft.enabled;
            added.draft.call_timeout = added.draft.call_timeout.max(draft.call_timeout);
            added.draft.start_timeout = added.draft.start_timeout.zip(draft.start_timeout).map(|(a, b)| a.max(b));
            return Fate::Imported { server: server.clone(), is_new: false, draft };
        }
        let addition =
            Addition { draft: draft.clone(), origin: format!("{} ({})", source.client.name, source.path.display()) };
        if let Err(ConfigError::Wrong { mistakes, .. }) = config::parse(&ours::block(&wish, &addition), Path::new("/"))
        {
            let problems = mistakes.iter().map(|mistake| format!("{}: {}", mistake.key, mistake.problem));
            return Fate::Skipped(problems.collect::<Vec<_>>().join("; "));
        }
        let server = self.free_name(wish, source.client.id, ours);
        self.additions.insert(server.clone(), addition);
        Fate::Imported { server, is_new: true, draft }
    }

    fn free_name(&self, wish: String, client: &str, ours: &OurConfig) -> String {
        let is_free =
            |name: &String| !self.additions.contains_key(name) && !ours.settings.servers.contains_key(&**name);
        let numbered = (2..).map(|number| format!("{wish}-{client}-{number}"));
        [wish.clone(), format!("{wish}-{client}")].into_iter().chain(numbered).find(is_free).unwrap_or_default()
    }
}

fn valid_name(theirs: &str) -> String {
    let words: Vec<_> = theirs.split(|c| !is_name_character(c)).filter(|word| !word.is_empty()).collect();
    let name: String = words.join("-").trim_start_matches('-').chars().take(MAX_NAME_LENGTH - SUFFIX_ROOM).collect();
    if name.is_empty() { "server".into() } else { name }
}

/// A table of our config, reduced to what a draft's identity would be.
fn identity(name: &str, table: &Value) -> Members {
    let is_empty = |value: &Value| *value == Value::Array(Vec::new()) || *value == Value::Object(Members::new());
    let members = ours::IDENTITY_KEYS.iter().filter_map(|key| Some((*key, table.get(key)?)));
    let telling = members.filter(|(key, value)| match *key {
        "env_file" => **value != ours::env_file(name),
        "allow_tools" => true,
        _ => !is_empty(value),
    });
    telling.map(|(key, value)| (key.to_owned(), with_strings(value))).collect()
}

fn with_strings(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(with_strings).collect(),
        Value::Object(members) => members.iter().map(|(key, value)| (key.clone(), with_strings(value))).collect(),
        _ => scalar(value).into(),
    }
}

/// Whether the entry's URL is our own gateway.
fn reaches(draft: &Draft, gateway: Option<SocketAddr>) -> bool {
    let url = draft.identity.get("url").and_then(Value::as_str).and_then(|url| Url::parse(url).ok());
    let Some((url, gateway)) = url.zip(gateway) else { return false };
    let is_this_host = match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback() || address == gateway.ip(),
        Some(Host::Ipv6(address)) => address.is_loopback() || address == gateway.ip(),
        host => host == Some(Host::Domain("localhost")),
    };
    is_this_host && url.port_or_known_default() == Some(gateway.port())
}
