//! Runs `import --apply`, which tries the servers and then points the clients at those that work.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context as _, bail};

use super::{print, with_tilde};
use crate::cli::Context;
use crate::cli::check::{self, Trial};
use crate::control::Client;
use crate::import::{self, Applied, ConnectCommand, FoundEntry, OurConfig, Plan, UndoLog};
use crate::model::InstanceKey;
use crate::snapshot::{DaemonCommand, Query};
use crate::sys::runtime::block_on;

pub fn run(
    plan: &Plan,
    ours: &OurConfig,
    named: bool,
    context: &Context,
    undo_log: &mut UndoLog,
) -> anyhow::Result<()> {
    print("")?;
    let mut files = Vec::new();
    for found_entries in plan.by_file() {
        let enabled = |server| ours.settings.servers.get(server).is_some_and(|server| server.enabled);
        let wanted: Vec<_> = found_entries.iter().filter(|found| found.server().is_some_and(enabled)).collect();
        match wanted.first().map(|found| found.source) {
            Some(source) if !named && import::is_tracked_by_git(&source.path) => print(format!(
                "{0} is left as it is, since git tracks it and others may use it. To change it: import --apply {0}",
                with_tilde(&source.path)
            ))?,
            Some(source) => files.push((source, wanted)),
            None => {}
        }
    }
    let failed = check_servers(files.iter().flat_map(|(_, found_entries)| found_entries).copied(), ours, context)?;

    let connect_command = connect_command(context)?;
    let mut changed = false;
    let mut failed_files = 0;
    for (source, found_entries) in files {
        let (failing, passing): (Vec<&FoundEntry>, _) =
            found_entries.into_iter().partition(|found| found.server().is_some_and(|server| failed.contains(&server)));
        let redirects = passing.into_iter().filter_map(|found| plan.redirect(found, ours)).collect();
        print(format!("\n{}: {}", source.client.name, with_tilde(&source.path)))?;
        match import::apply(source, redirects, &connect_command, undo_log) {
            Ok(mut applied) => {
                applied.refused.extend(failing.iter().map(|found| (found.name().into(), "it failed its check")));
                changed |= applied.backup.is_some();
                report(&applied)?;
            }
            Err(error) => {
                failed_files += 1;
                print(format!("  not changed: {error:#}"))?;
            }
        }
    }
    print(if changed { RESTART_ADVICE } else { "No client was changed." })?;
    if failed_files > 0 {
        bail!("{failed_files} of the clients' files could not be changed");
    }
    Ok(())
}

const RESTART_ADVICE: &str = "\n\
    Close these clients and open them again. One that was open may write its old settings back:\n\
    if it does, close it first and apply again. `mcpwarden` shows the servers; `mcpwarden import --undo` goes back.";

/// Has a running supervisor reload, and tries each server once. It returns the names of those that failed.
fn check_servers<'a>(
    found_entries: impl Iterator<Item = &'a FoundEntry<'a>>,
    ours: &'a OurConfig,
    context: &Context,
) -> anyhow::Result<Vec<&'a str>> {
    let mut trials = BTreeMap::new();
    for found in found_entries {
        let Some((name, _)) = found.server().and_then(|name| ours.settings.servers.get_key_value(name)) else {
            continue;
        };
        let folder = found.project.clone().or_else(|| std::env::current_dir().ok());
        trials.entry(name).or_insert(Trial { name, folder });
    }
    let trials: Vec<_> = trials.into_values().collect();
    if trials.is_empty() {
        return Ok(Vec::new());
    }
    block_on(async {
        if let Some(mut client) = check::own_supervisor(context).await? {
            client
                .ask(DaemonCommand::Reload)
                .await
                .context("the running supervisor did not reload, so no client was changed")?;
            confirm_loaded(&mut client, &trials).await?;
            print("The running supervisor has reloaded its config.")?;
        }
        check::try_all(context, &ours.settings, &trials).await
    })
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

fn connect_command(context: &Context) -> anyhow::Result<ConnectCommand> {
    let text =
        |path: &Path| path.to_str().map(String::from).with_context(|| format!("{} is not UTF-8", path.display()));
    let running = std::env::current_exe()?;
    // A link on the PATH outlives the versioned file that it points to.
    let is_us = |path: &Path| path.is_absolute() && path.canonicalize().is_ok_and(|real| real == running);
    let program = which::which("mcpwarden").ok().filter(|path| is_us(path)).unwrap_or(running);

    let home = std::env::home_dir().unwrap_or_default();
    let places = [
        ("--config", context.config_path()?, ".config/mcpwarden/config.toml"),
        ("--state-dir", context.state()?.path().to_owned(), ".local/state/mcpwarden"),
    ];
    // If the host has a shared supervisor, both paths are always named. `connect` would otherwise use that one rather
    // than start ours.
    let host_has_one = !context.agent_socket()?.ours;
    let mut options = Vec::new();
    for (flag, path, _) in places.iter().filter(|(_, path, usual)| host_has_one || *path != home.join(usual)) {
        options.extend([(*flag).to_owned(), text(path)?]);
    }
    Ok(ConnectCommand { program: text(&program)?, options })
}
