//! Decides what becomes of each entry. It is a new server, or one that we have already, or it is skipped.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::apply::Redirect;
use super::draft::Draft;
use super::found::{self, Decision, FoundEntry, valid_name};
use super::ours::OurConfig;
use super::revision::{self, Reason, Revision};
use super::server_table::{self, Addition};
use super::source::Source;
use super::undo_log::Change;
use crate::config::{self, ConfigError};

#[derive(Debug, Default)]
pub struct Plan<'a> {
    pub found_entries: Vec<FoundEntry<'a>>,
    pub additions: BTreeMap<String, Addition>,
    /// An earlier import added these servers, and they are to be rewritten.
    pub revisions: BTreeMap<String, Revision>,
}

/// Holds what the plan is made against.
#[derive(Clone, Copy)]
pub struct Existing<'a> {
    pub ours: &'a OurConfig,
    /// These are the entries that have been applied.
    pub changes: &'a [Change],
    /// Only `--apply` brings the first release's servers up to date, since their entries must change with them.
    pub is_applying: bool,
}

impl<'a> Plan<'a> {
    pub fn new(sources: &'a [Source], existing: Existing) -> Self {
        let entries = sources.iter().flat_map(|source| {
            let entries = source.client.entries(&source.document.value);
            entries.into_iter().map(move |(keys, entry)| found::read(source, keys, entry, existing))
        });
        let entries: Vec<_> = entries.collect();
        let in_use: BTreeSet<String> = entries.iter().filter_map(server_in_use).collect();
        let mut plan = Self::default();
        for mut found in entries {
            if let Decision::Imported { server, draft, .. } = &found.decision
                && server.is_empty()
            {
                found.decision = plan.add_or_replace(draft, &found, &in_use, existing);
            }
            log::debug!("{} in {} {}", found.keys.join("."), found.source.path.display(), found.decision.describe());
            plan.found_entries.push(found);
        }
        plan.revisions = revision::plan(&plan, existing);
        plan.additions.retain(|server, _| !plan.revisions.contains_key(server));
        plan
    }

    pub fn by_file(&self) -> impl Iterator<Item = &[FoundEntry<'a>]> {
        self.found_entries.chunk_by(|a, b| std::ptr::eq(a.source, b.source))
    }

    pub fn redirect<'f>(&self, found: &'f FoundEntry, ours: &OurConfig) -> Option<Redirect<'f>> {
        let (server, draft) = found.imported()?;
        let is_mended = |revision: &Revision| revision.reason == Reason::Mended && !revision.has_own_settings();
        let is_added = self.additions.contains_key(server) || self.revisions.get(server).is_some_and(is_mended);
        let added = if is_added { ours.table(server).cloned() } else { None };
        let mut handoff = draft.handoff.clone();
        let overridden = found.overridden_variables(ours);
        handoff.passed.retain(|name| !overridden.contains(&name.as_str()));
        Some(Redirect { keys: &found.keys, server, handoff, added, outdated: found.outdated.as_ref() })
    }

    /// Finds a server for an entry that equals none in our config. That is one that is planned already, or the one that
    /// the entry added before it was mended, or a new one.
    fn add_or_replace(
        &mut self,
        draft: &Draft,
        found: &FoundEntry,
        in_use: &BTreeSet<String>,
        existing: Existing,
    ) -> Decision {
        let imported =
            |server: &str, is_new| Decision::Imported { server: server.into(), is_new, draft: draft.clone().into() };
        let is_equal =
            |other: &Draft| other.identity == draft.identity && other.launch.get("cwd") == draft.launch.get("cwd");
        if let Some((server, planned)) = self.additions.iter_mut().find(|(_, planned)| is_equal(&planned.draft)) {
            planned.draft.merge(draft);
            return imported(server, false);
        }
        let preferred = valid_name(found.name());
        let addition = Addition { draft: draft.clone(), origin: found.source.origin() };
        if let Err(ConfigError::Wrong { mistakes, .. }) =
            config::parse(&server_table::block(&preferred, &addition), Path::new("/"))
        {
            let problems = mistakes.iter().map(|mistake| format!("{}: {}", mistake.key, mistake.problem));
            return Decision::Skipped(problems.collect::<Vec<_>>().join("; "));
        }
        let is_spare = |server: &String| !in_use.contains(server) && !self.additions.contains_key(server);
        let replaced = revision::added_by(found, &preferred, existing).into_iter().find(is_spare);
        let server = replaced.unwrap_or_else(|| self.free_name(preferred, found.source.client.id, existing.ours));
        self.additions.insert(server.clone(), addition);
        imported(&server, true)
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

fn server_in_use(found: &FoundEntry) -> Option<String> {
    match &found.decision {
        Decision::Imported { server, .. } | Decision::Mcpwarden(Some(server)) => Some(server.clone()),
        _ => None,
    }
}
