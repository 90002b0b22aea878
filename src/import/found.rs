//! Reads one entry of a client's file, and matches it to a server that our config already has.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde_json::Value;
use url::{Host, Url};

use super::draft::Draft;
use super::entry::{self, ParsedEntry};
use super::ours::OurConfig;
use super::plan::Existing;
use super::server_table::{self, identity};
use super::source::Source;
use super::switches::{self, Standing};
use super::undo;
use super::undo_log::Change;
use crate::config::{MAX_NAME_LENGTH, is_name_character};

/// A name is cut by this much, to leave room for the client and number that tell equal names apart.
const SUFFIX_ROOM: usize = 20;

/// Holds one entry of a client's file, and what was decided about it.
#[derive(Debug)]
pub struct FoundEntry<'a> {
    pub source: &'a Source,
    pub keys: Vec<String>,
    pub project: Option<PathBuf>,
    /// This is the record of the entry, if the first release applied it and it is to be brought up to date.
    pub outdated: Option<Change>,
    pub decision: Decision,
}

#[derive(Debug)]
pub enum Decision {
    /// `server` is its name in our config. `is_new` is true if this entry is what added it there.
    Imported { server: String, is_new: bool, draft: Box<Draft> },
    /// The entry already goes through mcpwarden. This holds the server that it names, if any.
    Mcpwarden(Option<String>),
    /// The entry cannot be imported, for this reason.
    Skipped(String),
}

impl Decision {
    /// Words the decision for the debug log. A reason for skipping is left out, since it may quote the entry.
    pub(super) fn describe(&self) -> String {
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
        self.imported().map(|(server, _)| server)
    }

    pub fn imported(&self) -> Option<(&str, &Draft)> {
        match &self.decision {
            Decision::Imported { server, draft, .. } => Some((server, draft)),
            _ => None,
        }
    }

    /// Lists the variables that the entry sets, and that the user has given another value in our config.
    pub fn overridden_variables(&self, ours: &OurConfig) -> Vec<&str> {
        let Some((server, draft)) = self.imported() else { return Vec::new() };
        let Some(table) = ours.table(server) else { return Vec::new() };
        if ours.provenance(server).is_some_and(|provenance| provenance.describes(server, table)) {
            return Vec::new();
        }
        let now = identity(server, table);
        let is_overridden = |name: &&str| {
            let [now, then @ ..] = [&now, &draft.identity, &draft.launch].map(|keys| keys.get("env")?.get(name));
            now.is_some() && !then.contains(&now)
        };
        draft.handoff.passed.iter().map(String::as_str).filter(is_overridden).collect()
    }
}

/// Reads one entry. If it equals no server of our config, its server's name is left empty.
pub fn read<'a>(source: &'a Source, keys: Vec<String>, entry: &Value, existing: Existing) -> FoundEntry<'a> {
    let project = source.project_of(&keys);
    let outdated = outdated_change(source, &keys, existing);
    let original =
        outdated.zip(entry.as_object()).map(|(change, entry)| Value::from(undo::original_entry(change, entry)));
    let decision = match entry::read(source, original.as_ref().unwrap_or(entry), project.as_deref()) {
        Ok(ParsedEntry::Server(draft)) if is_our_gateway(&draft, existing.ours.settings.gateway.listen) => {
            Decision::Mcpwarden(None)
        }
        Ok(ParsedEntry::Server(mut draft)) => match switches::standing(source, &keys, &draft) {
            Standing::OnlyDirectly(reason) => Decision::Skipped(reason),
            standing => {
                if let Standing::Off(reason) = standing {
                    draft.switched_off = Some(reason);
                }
                let name = valid_name(keys.last().map_or("", String::as_str));
                let server =
                    outdated.map(|change| &change.server).or_else(|| equal_server(&draft, &name, existing.ours));
                Decision::Imported { server: server.cloned().unwrap_or_default(), is_new: false, draft }
            }
        },
        Ok(ParsedEntry::Mcpwarden(server)) => Decision::Mcpwarden(server),
        Err(reason) => Decision::Skipped(reason),
    };
    FoundEntry { source, keys, project, outdated: outdated.cloned(), decision }
}

fn outdated_change<'a>(source: &Source, keys: &[String], existing: Existing<'a>) -> Option<&'a Change> {
    if !existing.is_applying {
        return None;
    }
    let in_file: Vec<_> = existing.changes.iter().filter(|change| change.is_in(&source.path)).cloned().collect();
    existing.changes.iter().find(|change| {
        !change.keeps_environment
            && change.is_in(&source.path)
            && existing.ours.table(&change.server).is_some()
            && undo::current_keys(change, &source.document, &in_file).is_some_and(|current| current == keys)
    })
}

fn equal_server<'a>(draft: &Draft, preferred: &str, ours: &'a OurConfig) -> Option<&'a String> {
    let mut launch = draft.launch.clone();
    launch.retain(|key, _| server_table::IDENTITY_KEYS.contains(&key.as_str()));
    let equals = ours.servers().filter(|(name, table)| [&draft.identity, &launch].contains(&&identity(name, table)));
    equals.map(|(name, _)| name).min_by_key(|name| **name != preferred).or_else(|| ours.imported_from(draft))
}

pub fn valid_name(theirs: &str) -> String {
    let words: Vec<_> = theirs.split(|c| !is_name_character(c)).filter(|word| !word.is_empty()).collect();
    let name: String = words.join("-").trim_start_matches('-').chars().take(MAX_NAME_LENGTH - SUFFIX_ROOM).collect();
    if name.is_empty() { "server".into() } else { name }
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
