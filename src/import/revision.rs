//! Decides when a server that an earlier import added must be rewritten, and keeps what the user has changed in it.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::digest::digest;
use super::draft::Draft;
use super::found::FoundEntry;
use super::ours::{self, OurConfig};
use super::plan::{Existing, Plan};
use super::server_table::{self, Addition, CONNECTION_KEYS, IDENTITY_KEYS, Provenance};
use super::syntax::Members;
use super::undo_log::{Change, UndoLog};

/// Import writes these besides the keys of a server's identity and of its connection.
const WRITTEN_SETTINGS: &[&str] = &["transport", "scope", "environment", "call_timeout", "start_timeout", "enabled"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    /// The entry that the server came from has been changed.
    Mended,
    /// The first release wrote the server.
    Outdated,
    /// The server has been switched on or off in its clients.
    Switched,
}

#[derive(Clone, Debug, PartialEq)]
struct Version {
    table: Members,
    provenance: Provenance,
}

#[derive(Debug)]
pub struct Revision {
    pub reason: Reason,
    old: Version,
    new: Version,
}

impl Revision {
    /// Tells whether the user has added keys of their own to the server.
    pub fn has_own_settings(&self) -> bool {
        let written = [IDENTITY_KEYS, CONNECTION_KEYS, WRITTEN_SETTINGS].concat();
        self.new.table.keys().any(|key| !written.contains(&key.as_str()))
    }

    pub fn make(&self, server: &str, ours: &mut OurConfig, undo_log: &mut UndoLog) -> anyhow::Result<()> {
        ours.rewrite(server, &self.new.table, &self.new.provenance)?;
        undo_log.follow(server, &self.old.table, &self.new.table)
    }

    pub fn take_back(&self, server: &str, ours: &mut OurConfig, undo_log: &mut UndoLog) -> anyhow::Result<()> {
        ours.rewrite(server, &self.old.table, &self.old.provenance)?;
        undo_log.follow(server, &self.new.table, &self.old.table)
    }
}

/// Lists the servers that this entry may have added before it was mended, and that could be replaced without loss.
pub fn added_by(found: &FoundEntry, preferred: &str, existing: Existing) -> Vec<String> {
    let is_its_own = |change: &&Change| change.is_in(&found.source.path) && change.keys == found.keys;
    let with_client = format!("{preferred}-{}", found.source.client.id);
    let is_replaceable = |(server, table): &(&String, &Members)| {
        let users: Vec<_> = existing.changes.iter().filter(|change| change.server == **server).collect();
        let unnumbered = server.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end_matches('-');
        let is_named = *server == preferred || unnumbered == with_client || !users.is_empty();
        let is_as_written = |it: Provenance| it.origin == found.source.origin() && it.describes(server, table);
        is_named && users.iter().all(is_its_own) && existing.ours.provenance(server).is_some_and(is_as_written)
    };
    existing.ours.servers().filter(is_replaceable).map(|(server, _)| server.clone()).collect()
}

pub fn plan(plan: &Plan, existing: Existing) -> BTreeMap<String, Revision> {
    let revise = |(server, table): (&String, &Members)| {
        let old = Version { table: table.clone(), provenance: existing.ours.provenance(server)? };
        let entries: Vec<_> = plan.found_entries.iter().filter(|found| found.server() == Some(server)).collect();
        let (reason, new) = match plan.additions.get(server) {
            Some(addition) => (Reason::Mended, mended(server, &old, addition)),
            None => refreshed(server, &old, &entries, existing)?,
        };
        (new != old).then(|| (server.clone(), Revision { reason, old, new }))
    };
    existing.ours.servers().filter_map(revise).collect()
}

fn mended(server: &str, old: &Version, addition: &Addition) -> Version {
    let mut new = Version { table: old.table.clone(), provenance: Provenance::of(addition) };
    new.table.remove("transport");
    replace_launch(server, &mut new.table, &addition.draft);
    let settings = server_table::table(&addition.draft).into_iter();
    let settings = settings.filter(|(key, _)| ["transport", "call_timeout", "start_timeout"].contains(key));
    new.table.extend(settings.map(|(key, value)| (key.to_owned(), value)));
    if old.is_private() {
        make_private(&mut new.table);
    }
    new.provenance.is_off = old.provenance.is_off;
    new.switch(addition.draft.is_enabled());
    new
}

/// Revises a server whose entries still say what they said.
fn refreshed(server: &str, old: &Version, entries: &[&FoundEntry], existing: Existing) -> Option<(Reason, Version)> {
    let drafts: Vec<_> = entries.iter().filter_map(|found| found.imported()).map(|(_, draft)| draft).collect();
    let mut draft = (*drafts.iter().min_by_key(|draft| digest(&draft.identity) != old.provenance.entry)?).clone();
    drafts.iter().for_each(|other| draft.merge(other));
    let is_seen = |change: &Change| {
        entries.iter().any(|found| {
            change.is_in(&found.source.path) && found.outdated.as_ref().unwrap_or(change).keys == change.keys
        })
    };
    let unseen: Vec<_> = existing.changes.iter().filter(|change| change.server == server && !is_seen(change)).collect();

    let mut new = old.clone();
    // An entry of the first release gives `connect` no variables, so the server must wait until all of them are updated.
    let can_update = existing.is_applying && unseen.iter().all(|change| change.keeps_environment);
    let is_updated = old.provenance.written.is_none() && can_update && old.is_private();
    if is_updated {
        update(server, &mut new, &draft);
    }
    let is_origin_seen = entries.iter().any(|found| found.source.origin() == old.provenance.origin);
    let is_in_use = existing.changes.iter().any(|change| change.server == server && change.keeps_environment);
    if draft.is_enabled() || (is_origin_seen && unseen.is_empty() && !is_in_use) {
        new.switch(draft.is_enabled());
    }
    Some((if is_updated { Reason::Outdated } else { Reason::Switched }, new))
}

fn update(server: &str, version: &mut Version, draft: &Draft) {
    let Version { table, provenance } = version;
    if provenance.describes(server, table) {
        replace_launch(server, table, draft);
    } else if draft.handoff.relative_cwd.is_some() && table.get("cwd") == draft.identity.get("cwd") {
        table.remove("cwd");
    }
    provenance.written = Some(digest(&draft.launch));
    // The first release made a project's hosted server lazy, so that it was not contacted without an agent.
    if !table.contains_key("scope") && table.get("start").is_some_and(|start| start == "lazy") {
        table.remove("start");
    }
    make_private(table);
    if table.get("call_timeout") == Some(&server_table::duration(draft.call_timeout)) {
        table.insert("call_timeout".into(), server_table::duration(draft.our_call_timeout()));
    }
}

/// The file of variables that `--save-env` wrote stays.
fn replace_launch(server: &str, table: &mut Members, draft: &Draft) {
    let is_saved = |key: &str, value: &Value| key == "env_file" && *value == ours::env_file(server);
    table.retain(|key, value| !IDENTITY_KEYS.contains(&key.as_str()) || is_saved(key, value));
    if !draft.launch.contains_key("url") {
        table.retain(|key, _| !CONNECTION_KEYS.contains(&key.as_str()));
    }
    for (key, value) in &draft.launch {
        if !CONNECTION_KEYS.contains(&key.as_str()) || !table.contains_key(key) {
            table.insert(key.clone(), value.clone());
        }
    }
}

fn make_private(table: &mut Members) {
    table.insert("scope".into(), json!("client"));
    table.entry("environment").or_insert(json!("agent"));
}

impl Version {
    /// Tells whether the user has left the scope alone. The first release gave a hosted server none.
    fn is_private(&self) -> bool {
        match self.table.get("scope") {
            Some(scope) => scope == "client",
            None => self.provenance.written.is_none() && self.table.contains_key("url"),
        }
    }

    /// Follows the clients' switch, unless the user has set `enabled` in our config.
    fn switch(&mut self, is_on: bool) {
        let is_disabled = self.table.get("enabled") == Some(&json!(false));
        if is_disabled != self.provenance.is_off || is_on != is_disabled {
            return;
        }
        self.provenance.is_off = !is_on;
        if is_on {
            self.table.remove("enabled");
        } else {
            self.table.insert("enabled".into(), json!(false));
        }
    }
}
