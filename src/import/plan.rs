//! Decides what becomes of each entry. It is a new server, or one that we have already, or it is skipped.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde_json::Value;
use url::{Host, Url};

use super::apply::Redirect;
use super::entry::{self, Draft, ParsedEntry, scalar};
use super::ours::{self, OurConfig};
use super::source::Source;
use super::syntax::Members;
use crate::config::{self, ConfigError, MAX_NAME_LENGTH, is_name_character};

/// A name is cut by this much, to leave room for the client and number that tell equal names apart.
const SUFFIX_ROOM: usize = 20;

/// Holds one entry of a client's file, and what was decided about it.
#[derive(Debug)]
pub struct FoundEntry<'a> {
    pub source: &'a Source,
    pub keys: Vec<String>,
    pub project: Option<PathBuf>,
    pub decision: Decision,
}

#[derive(Debug)]
pub enum Decision {
    /// `server` is its name in our config. `is_new` is true if this entry is what added it there.
    Imported { server: String, is_new: bool, draft: Draft },
    /// The entry already goes through mcpwarden. This holds the server that it names, if any.
    Mcpwarden(Option<String>),
    /// The entry cannot be imported, for this reason.
    Skipped(String),
}

#[derive(Debug)]
pub struct Addition {
    pub draft: Draft,
    pub origin: String,
}

#[derive(Debug, Default)]
pub struct Plan<'a> {
    pub found_entries: Vec<FoundEntry<'a>>,
    pub additions: BTreeMap<String, Addition>,
}

impl Decision {
    /// Words the decision for the debug log. A reason for skipping is left out, since it may quote the entry.
    fn describe(&self) -> String {
        match self {
            Self::Imported { server, is_new: true, .. } => format!("becomes the new server {server}"),
            Self::Imported { server, .. } => format!("is the same server as {server}, so nothing is added"),
            Self::Mcpwarden(_) => "is left alone, since it already goes through mcpwarden".into(),
            Self::Skipped(_) => "is skipped, since it cannot be carried over".into(),
        }
    }
}

impl FoundEntry<'_> {
    /// Returns the entry's name in the client's file.
    pub fn name(&self) -> &str {
        self.keys.last().map_or("", String::as_str)
    }

    pub fn server(&self) -> Option<&str> {
        match &self.decision {
            Decision::Imported { server, .. } => Some(server),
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
                let decision = match entry::read(source, entry, project.as_deref()) {
                    Ok(ParsedEntry::Server(draft)) if !is_our_gateway(&draft, ours.settings.gateway.listen) => {
                        plan.match_or_add(draft, keys.last().map_or("", String::as_str), source, ours)
                    }
                    Ok(ParsedEntry::Server(_)) => Decision::Mcpwarden(None),
                    Ok(ParsedEntry::Mcpwarden(server)) => Decision::Mcpwarden(server),
                    Err(reason) => Decision::Skipped(reason),
                };
                log::debug!("{} in {} {}", keys.join("."), source.path.display(), decision.describe());
                plan.found_entries.push(FoundEntry { source, keys, project, decision });
            }
        }
        plan
    }

    pub fn by_file(&self) -> impl Iterator<Item = &[FoundEntry<'a>]> {
        self.found_entries.chunk_by(|a, b| std::ptr::eq(a.source, b.source))
    }

    pub fn redirect<'f>(&self, found: &'f FoundEntry, ours: &OurConfig) -> Option<Redirect<'f>> {
        let server = found.server()?;
        let added = if self.additions.contains_key(server) { ours.table(server).cloned() } else { None };
        Some(Redirect { keys: &found.keys, server, added })
    }

    /// Matches a draft to a server that exists or is planned, or else plans a new one.
    fn match_or_add(&mut self, draft: Draft, preferred: &str, source: &Source, ours: &OurConfig) -> Decision {
        let preferred = valid_name(preferred);
        let equals =
            ours.servers().filter(|(name, table)| identity(name, table) == draft.identity).map(|(name, _)| name);
        if let Some(server) = equals.min_by_key(|name| **name != preferred).or_else(|| ours.imported_from(&draft)) {
            return Decision::Imported { server: server.clone(), is_new: false, draft };
        }
        if let Some((server, added)) =
            self.additions.iter_mut().find(|(_, added)| added.draft.identity == draft.identity)
        {
            // One server now stands for both entries, so it must do whatever either did.
            added.draft.enabled |= draft.enabled;
            added.draft.call_timeout = added.draft.call_timeout.max(draft.call_timeout);
            added.draft.start_timeout = added.draft.start_timeout.zip(draft.start_timeout).map(|(a, b)| a.max(b));
            return Decision::Imported { server: server.clone(), is_new: false, draft };
        }
        let addition =
            Addition { draft: draft.clone(), origin: format!("{} ({})", source.client.name, source.path.display()) };
        if let Err(ConfigError::Wrong { mistakes, .. }) =
            config::parse(&ours::block(&preferred, &addition), Path::new("/"))
        {
            let problems = mistakes.iter().map(|mistake| format!("{}: {}", mistake.key, mistake.problem));
            return Decision::Skipped(problems.collect::<Vec<_>>().join("; "));
        }
        let server = self.free_name(preferred, source.client.id, ours);
        self.additions.insert(server.clone(), addition);
        Decision::Imported { server, is_new: true, draft }
    }

    fn free_name(&self, preferred: String, client: &str, ours: &OurConfig) -> String {
        let is_free =
            |name: &String| !self.additions.contains_key(name) && !ours.settings.servers.contains_key(&**name);
        let numbered = (2..).map(|number| format!("{preferred}-{client}-{number}"));
        [preferred.clone(), format!("{preferred}-{client}")]
            .into_iter()
            .chain(numbered)
            .find(is_free)
            .unwrap_or_default()
    }
}

fn valid_name(theirs: &str) -> String {
    let words: Vec<_> = theirs.split(|c| !is_name_character(c)).filter(|word| !word.is_empty()).collect();
    let name: String = words.join("-").trim_start_matches('-').chars().take(MAX_NAME_LENGTH - SUFFIX_ROOM).collect();
    if name.is_empty() { "server".into() } else { name }
}

/// Reduces a table of our config to the form of a draft's identity, so that the two can be compared.
fn identity(name: &str, table: &Value) -> Members {
    let is_empty = |value: &Value| *value == Value::Array(Vec::new()) || *value == Value::Object(Members::new());
    let members = ours::IDENTITY_KEYS.iter().filter_map(|key| Some((*key, table.get(key)?)));
    let identifying = members.filter(|(key, value)| match *key {
        "env_file" => **value != ours::env_file(name),
        "allow_tools" => true,
        _ => !is_empty(value),
    });
    identifying.map(|(key, value)| (key.to_owned(), with_strings(value))).collect()
}

fn with_strings(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(with_strings).collect(),
        Value::Object(members) => members.iter().map(|(key, value)| (key.clone(), with_strings(value))).collect(),
        _ => scalar(value).into(),
    }
}

/// Tells whether the entry's URL is our own gateway.
fn is_our_gateway(draft: &Draft, gateway: Option<SocketAddr>) -> bool {
    let url = draft.identity.get("url").and_then(Value::as_str).and_then(|url| Url::parse(url).ok());
    let Some((url, gateway)) = url.zip(gateway) else { return false };
    let is_this_host = match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback() || address == gateway.ip(),
        Some(Host::Ipv6(address)) => address.is_loopback() || address == gateway.ip(),
        host => host == Some(Host::Domain("localhost")),
    };
    is_this_host && url.port_or_known_default() == Some(gateway.port())
}
