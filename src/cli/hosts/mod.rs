//! Runs a command on several hosts.
//!
//! A command knows nothing of this. It runs once for each host, with a [`Context`] that leads there, and whatever it
//! prints through [`output`] is labelled and merged. Only the tables below name commands.

pub mod capture;
mod merge;

use std::time::Duration;

use anyhow::bail;
use clap::ArgMatches;
use futures_util::future::{join_all, try_join_all};

use self::capture::{Capture, Label, Report};
use super::{Context, output};
use crate::console::ExitSignals;
use crate::control;
use crate::snapshot::CommandError;

/// These go host by host and stop at the first failure, so that one mistake cannot take every host down.
const ONE_AFTER_ANOTHER: &[&str] = &["restart", "reload", "upgrade", "rollback"];
/// These commands and flags take one host only, for this reason.
const ONE_HOST_ONLY: &[(&str, &str)] =
    &[("cancel", "each host numbers its own calls"), ("replay", "each host would write the same file")];
/// With these commands and flags, `--json` prints an object a line. Any other prints one object for each host.
const JSON_LINES: &[&str] = &["events", "logs", "incidents", "finished", "id"];

const FOLLOW_RETRY_DELAY: Duration = Duration::from_secs(5);

/// The command as it was typed.
struct Invocation<'a> {
    name: &'a str,
    arguments: &'a ArgMatches,
}

impl Invocation<'_> {
    fn has_flag(&self, flag: &str) -> bool {
        let is_declared = self.arguments.try_contains_id(flag).unwrap_or(false);
        is_declared && self.arguments.value_source(flag) == Some(clap::parser::ValueSource::CommandLine)
    }

    fn uses(&self, command_or_flag: &str) -> bool {
        self.name == command_or_flag || self.has_flag(command_or_flag)
    }

    fn uses_any(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.uses(word))
    }
}

/// `command` runs what `matches` describes on one host.
pub async fn run(
    matches: &ArgMatches,
    context: &Context,
    command: impl AsyncFn(&Context) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (name, arguments) = matches.subcommand().unwrap_or(("status", matches));
    let invocation = Invocation { name, arguments };
    let hosts = context.selected_hosts()?;
    if let Some((_, reason)) = ONE_HOST_ONLY.iter().find(|(word, _)| hosts.len() > 1 && invocation.uses(word)) {
        bail!(CommandError::misuse(format!("give --hosts one host for this, since {reason}")));
    }
    let width = hosts.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    let hosts: Vec<_> = hosts.into_iter().map(|(name, context)| (Label { name, width }, context)).collect();
    // The programs that reach the hosts are in sessions of their own, where the terminal's signals do not reach them.
    let mut exit_signals = ExitSignals::listen()?;
    tokio::select! {
        reports = run_all(&invocation, &hosts, &command) => verdict(&reports?),
        () = exit_signals.arrived() => bail!("interrupted; whatever was already sent may have taken effect"),
    }
}

async fn run_all(
    invocation: &Invocation<'_>,
    hosts: &[(Label, Context)],
    command: &impl AsyncFn(&Context) -> anyhow::Result<()>,
) -> anyhow::Result<Vec<Report>> {
    if invocation.has_flag("follow") {
        return try_join_all(hosts.iter().map(|(label, context)| follow(label, context, command))).await;
    }
    let is_json = invocation.has_flag("json");
    let reports = if invocation.uses_any(ONE_AFTER_ANOTHER) && !invocation.has_flag("dry_run") {
        one_after_another(hosts, is_json, command).await
    } else {
        join_all(hosts.iter().map(|(label, context)| Capture::held(label).run(command(context)))).await
    };
    if is_json && !invocation.uses_any(JSON_LINES) {
        merge::print_documents(invocation.name, &reports)?;
    } else {
        merge::print_lines(&reports)?;
    }
    Ok(reports)
}

async fn one_after_another(
    hosts: &[(Label, Context)],
    is_json: bool,
    command: &impl AsyncFn(&Context) -> anyhow::Result<()>,
) -> Vec<Report> {
    let mut reports = Vec::new();
    let mut failed_first: Option<&Label> = None;
    for (label, context) in hosts {
        if let Some(failed) = failed_first {
            reports.push(Report::not_tried(label, failed));
            continue;
        }
        let capture = if is_json { Capture::held(label) } else { Capture::live(label) };
        let report = capture.run(command(context)).await;
        failed_first = report.has_failed().then_some(label);
        reports.push(report);
    }
    reports
}

/// Follows one host, and keeps trying if it cannot be reached at first. It fails only when nobody reads any more.
async fn follow(
    label: &Label,
    context: &Context,
    command: &impl AsyncFn(&Context) -> anyhow::Result<()>,
) -> anyhow::Result<Report> {
    let mut last_told = None;
    loop {
        let report = Capture::live(label).run(command(context)).await;
        let Err(error) = &report.outcome else { return Ok(report) };
        if error.is::<output::Closed>() {
            bail!(output::Closed);
        }
        let is_unreached = error.is::<control::Error>();
        let told = format!("{}: {error:#}{}", label.name, if is_unreached { "; retrying" } else { "" });
        if last_told.as_ref() != Some(&told) {
            output::note(&told);
        }
        if !is_unreached {
            return Ok(report);
        }
        last_told = Some(told);
        tokio::time::sleep(FOLLOW_RETRY_DELAY).await;
    }
}

fn verdict(reports: &[Report]) -> anyhow::Result<()> {
    let failed: Vec<_> = reports.iter().filter(|report| report.has_failed()).collect();
    if failed.is_empty() {
        return Ok(());
    }
    let names: Vec<_> = failed.iter().map(|report| report.label.name.as_str()).collect();
    bail!("failed on {} of {}: {}", failed.len(), crate::model::units::count(reports.len(), "host"), names.join(", "))
}
