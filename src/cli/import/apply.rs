//! Runs `import --apply`, which tries the servers and then points the clients at those that work.

use std::collections::BTreeMap;

use anyhow::{Context as _, bail, ensure};

use super::{connect_command, print, with_tilde};
use crate::cli::Context;
use crate::cli::changes;
use crate::cli::check::{self, Trial};
use crate::control::Client;
use crate::import::{
    self, Applied, ConnectCommand, Decision, FoundEntry, OurConfig, Plan, Reason, UndoLog, client_settings,
};
use crate::model::InstanceKey;
use crate::snapshot::{Query, ReloadOptions};
use crate::sys::runtime::block_on;

/// A supervisor that lists this also knows the key `environment`.
const NEEDED_FEATURE: &str = "check.environment";

const RESTART_ADVICE: &str = "\n\
    Close these clients and open them again. One that was open may write its old settings back:\n\
    if it does, close it first and apply again. `mcpwarden` shows the servers; `mcpwarden import --undo` goes back.";

pub struct Apply<'a> {
    plan: &'a Plan<'a>,
    /// This is true if the user named the files, and so means to change even those that git tracks.
    is_named: bool,
    context: &'a Context,
    connect_command: ConnectCommand,
}

/// Counts what became of the entries.
#[derive(Default)]
struct Tally {
    changed: usize,
    left: usize,
    failed_files: usize,
}

pub fn is_supervisor_too_old(context: &Context) -> anyhow::Result<bool> {
    block_on(async {
        let supervisor = check::own_supervisor(context).await?;
        Ok(supervisor.is_some_and(|client| !client.greeting().understands.iter().any(|word| word == NEEDED_FEATURE)))
    })
}

impl<'a> Apply<'a> {
    /// Refuses what cannot work, while no file has been changed yet.
    pub fn prepare(plan: &'a Plan<'a>, is_named: bool, context: &'a Context) -> anyhow::Result<Self> {
        ensure!(
            !is_supervisor_too_old(context)?,
            "the running supervisor is too old to give a server its agent's environment, so nothing was changed; \
             run `mcpwarden upgrade`, and apply again"
        );
        Ok(Self { plan, is_named, context, connect_command: connect_command::find(context)? })
    }

    pub fn run(&self, ours: &mut OurConfig, undo_log: &mut UndoLog) -> anyhow::Result<()> {
        print("")?;
        let tally = self.point_clients(ours, undo_log);
        self.take_back_updates(ours, undo_log)?;
        let tally = tally?;
        print(if tally.changed > 0 { RESTART_ADVICE } else { "No client was changed." })?;
        if tally.failed_files > 0 {
            bail!("{} of the clients' files could not be changed", tally.failed_files);
        }
        let was_applied = self.plan.found_entries.iter().any(|found| matches!(found.decision, Decision::Mcpwarden(_)));
        ensure!(
            tally.changed > 0 || (was_applied && tally.left == 0),
            "no entry could be applied, for the reasons above"
        );
        Ok(())
    }

    fn point_clients(&self, ours: &OurConfig, undo_log: &mut UndoLog) -> anyhow::Result<Tally> {
        let mut tally = Tally::default();
        let mut files = Vec::new();
        for found_entries in self.plan.by_file() {
            let wanted: Vec<_> =
                found_entries.iter().filter(|found| is_wanted(found, ours) || is_given_back(found)).collect();
            let Some(source) = wanted.first().map(|found| found.source) else { continue };
            if !self.is_named && import::is_tracked_by_git(&source.path) {
                tally.left += wanted.len();
                print(format!(
                    "{0} is left as it is, since git tracks it and others may use it. To change it: import --apply {0}",
                    with_tilde(&source.path)
                ))?;
            } else {
                files.push((source, wanted));
            }
        }
        let tried = files.iter().flat_map(|(_, found_entries)| found_entries).filter(|found| is_wanted(found, ours));
        let failed = check_servers(tried.copied(), ours, self.context)?;
        for (source, found_entries) in files {
            print(format!("\n{}: {}", source.client.name, with_tilde(&source.path)))?;
            if let Err(error) = self.change_file(&found_entries, &failed, ours, undo_log, &mut tally) {
                tally.failed_files += 1;
                print(format!("  not changed: {error:#}"))?;
            }
        }
        Ok(tally)
    }

    fn change_file(
        &self,
        found_entries: &[&FoundEntry],
        failed: &[&str],
        ours: &OurConfig,
        undo_log: &mut UndoLog,
        tally: &mut Tally,
    ) -> anyhow::Result<()> {
        let Some(source) = found_entries.first().map(|found| found.source) else { return Ok(()) };
        let (given_back, wanted): (Vec<&FoundEntry>, Vec<_>) =
            found_entries.iter().partition(|found| is_given_back(found));
        let (failing, passing): (Vec<&FoundEntry>, Vec<_>) =
            wanted.into_iter().partition(|found| found.server().is_some_and(|server| failed.contains(&server)));
        let redirects = passing.into_iter().filter_map(|found| self.plan.redirect(found, ours)).collect();
        let mut applied = import::apply(source, redirects, &self.connect_command, undo_log)?;
        applied.refused.extend(failing.iter().map(|found| (found.name().into(), "it failed its check")));
        tally.changed += applied.done.len();
        tally.left += applied.refused.len();
        report(&applied)?;
        for found in given_back {
            let keys = found.outdated.as_ref().map(|change| &change.keys);
            tally.changed +=
                import::undo_some(&source.path, undo_log, |change| Some(&change.keys) == keys)?.restored.len();
            print(format!("  given its own entry back: {}", found.name()))?;
        }
        Ok(())
    }

    /// An entry of the first release gives `connect` no variables, so while one remains its server stays as it was.
    fn take_back_updates(&self, ours: &mut OurConfig, undo_log: &mut UndoLog) -> anyhow::Result<()> {
        let mut has_changed = false;
        for (server, revision) in self.plan.revisions.iter().filter(|(_, revision)| revision.reason == Reason::Outdated)
        {
            if undo_log.changes.iter().any(|change| change.server == *server && !change.keeps_environment) {
                revision.take_back(server, ours, undo_log)?;
                print(format!("{server} is not brought up to date after all, since its entry could not be."))?;
                has_changed = true;
            }
        }
        if has_changed {
            ours.save()?;
            block_on(async { reload(self.context).await.map(drop) })?;
        }
        Ok(())
    }
}

fn is_wanted(found: &FoundEntry, ours: &OurConfig) -> bool {
    found.imported().is_some_and(|(server, draft)| {
        draft.is_enabled() && ours.settings.servers.get(server).is_some_and(|server| server.enabled)
    })
}

/// Tells whether the first release applied an entry that we would leave alone.
fn is_given_back(found: &FoundEntry) -> bool {
    found.outdated.is_some() && found.imported().is_none_or(|(_, draft)| !draft.is_enabled())
}

/// Has a running supervisor reload, and tries each server once. It returns the names of those that failed.
fn check_servers<'a>(
    found_entries: impl Iterator<Item = &'a FoundEntry<'a>>,
    ours: &'a OurConfig,
    context: &Context,
) -> anyhow::Result<Vec<&'a str>> {
    let mut trials = BTreeMap::new();
    for found in found_entries {
        let Some((server, draft)) = found.imported() else { continue };
        let Some((name, _)) = ours.settings.servers.get_key_value(server) else { continue };
        let mut folder = found.project.clone().unwrap_or_else(|| found.source.shell.current.clone());
        folder.extend(&draft.handoff.relative_cwd);
        let variables = client_settings::own_variables(found.source, found.project.as_deref());
        trials.entry(name).or_insert(Trial { name, folder: Some(folder), variables });
    }
    let trials: Vec<_> = trials.into_values().collect();
    block_on(async {
        if let Some(mut client) = reload(context).await? {
            confirm_loaded(&mut client, &trials).await?;
            print("The running supervisor has reloaded its config.")?;
        }
        if trials.is_empty() { Ok(Vec::new()) } else { check::try_all(context, &ours.settings, &trials).await }
    })
}

async fn reload(context: &Context) -> anyhow::Result<Option<Client>> {
    let Some(mut client) = check::own_supervisor(context).await? else { return Ok(None) };
    // The trials that follow judge the imported servers, and another server's failure must not stop them.
    changes::ask_for_reload(&mut client, ReloadOptions { no_wait: true, ..ReloadOptions::default() })
        .await
        .context("the running supervisor did not reload, so no client was changed")?;
    Ok(Some(client))
}

async fn confirm_loaded(client: &mut Client, trials: &[Trial<'_>]) -> anyhow::Result<()> {
    for trial in trials {
        let known = client.ask(Query::Logs { target: InstanceKey::shared(trial.name), after: None }).await;
        known.context(
            "no client was changed, since the running supervisor reads another config; name that with --config",
        )?;
    }
    Ok(())
}

fn report(applied: &Applied) -> anyhow::Result<()> {
    if let Some(backup) = &applied.backup {
        print(format!("  now through mcpwarden: {}\n  backup: {}", applied.done.join(", "), with_tilde(backup)))?;
    }
    applied.refused.iter().try_for_each(|(name, why)| print(format!("  left as it is: {name}, since {why}")))
}
