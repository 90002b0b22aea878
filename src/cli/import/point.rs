//! `import --apply`: try the servers, then point the clients at those that work.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context as _, bail};

use super::{say, short};
use crate::cli::Context;
use crate::cli::check::{self, Trial};
use crate::control::Client;
use crate::import::{self, Applied, Bridge, Finding, Ledger, OurConfig, Plan};
use crate::model::InstanceKey;
use crate::snapshot::{DaemonCommand, Query};
use crate::sys::runtime::block_on;

pub fn run(plan: &Plan, ours: &OurConfig, named: bool, context: &Context, ledger: &mut Ledger) -> anyhow::Result<()> {
    say("")?;
    let mut files = Vec::new();
    for findings in plan.by_file() {
        let enabled = |server| ours.settings.servers.get(server).is_some_and(|server| server.enabled);
        let wanted: Vec<_> = findings.iter().filter(|finding| finding.server().is_some_and(enabled)).collect();
        match wanted.first().map(|finding| finding.source) {
            Some(source) if !named && import::is_tracked_by_git(&source.path) => say(format!(
                "{0} is left as it is, since git tracks it and others may use it. To change it: import --apply {0}",
                short(&source.path)
            ))?,
            Some(source) => files.push((source, wanted)),
            None => {}
        }
    }
    let failed = prove(files.iter().flat_map(|(_, findings)| findings).copied(), ours, context)?;

    let (bridge, mut changed, mut troubles) = (bridge(context)?, false, 0);
    for (source, findings) in files {
        let (failing, passing): (Vec<&Finding>, _) =
            findings.into_iter().partition(|finding| finding.server().is_some_and(|server| failed.contains(&server)));
        let redirects = passing.into_iter().filter_map(|finding| plan.redirect(finding, ours)).collect();
        say(format!("\n{}: {}", source.client.name, short(&source.path)))?;
        match import::apply(source, redirects, &bridge, ledger) {
            Ok(mut applied) => {
                applied.refused.extend(failing.iter().map(|finding| (finding.name().into(), "it failed its check")));
                changed |= applied.backup.is_some();
                report(&applied)?;
            }
            Err(error) => {
                troubles += 1;
                say(format!("  not changed: {error:#}"))?;
            }
        }
    }
    say(if changed { AFTERWARDS } else { "No client was changed." })?;
    if troubles > 0 {
        bail!("{troubles} of the clients' files could not be changed");
    }
    Ok(())
}

const AFTERWARDS: &str = "\nClose these clients and open them again. One that was open may write its old settings back:\n\
    if it does, close it first and apply again. `mcpwarden` shows the servers; `mcpwarden import --undo` goes back.";

/// Tries each server once, and has a running supervisor take them on. Returns those that failed.
fn prove<'a>(
    findings: impl Iterator<Item = &'a Finding<'a>>,
    ours: &'a OurConfig,
    context: &Context,
) -> anyhow::Result<Vec<&'a str>> {
    let mut trials = BTreeMap::new();
    for finding in findings {
        let Some((name, _)) = finding.server().and_then(|name| ours.settings.servers.get_key_value(name)) else {
            continue;
        };
        let folder = finding.project.clone().or_else(|| std::env::current_dir().ok());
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
            say("The running supervisor has reloaded its config.")?;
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
        say(format!("  now through mcpwarden: {}\n  backup: {}", applied.done.join(", "), short(backup)))?;
    }
    applied.refused.iter().try_for_each(|(name, why)| say(format!("  left as it is: {name}, since {why}")))
}

fn bridge(context: &Context) -> anyhow::Result<Bridge> {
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
    // With no folder named, `connect` would prefer the host's supervisor to starting ours.
    let (mut options, host_has_one) = (Vec::new(), !context.agent_socket()?.ours);
    for (flag, path, _) in places.iter().filter(|(_, path, usual)| host_has_one || *path != home.join(usual)) {
        options.extend([(*flag).to_owned(), text(path)?]);
    }
    Ok(Bridge { program: text(&program)?, options })
}
