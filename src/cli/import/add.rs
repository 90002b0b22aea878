//! Writes the servers that were found into our config, and reports what became of each entry.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::{print, with_tilde};
use crate::config::Server;
use crate::import::{Decision, FoundEntry, OurConfig, Plan, shell};
use crate::model::units::{count, duration};

/// Lists the variables that one server takes from the shell.
struct ShellVariables<'a> {
    server: &'a str,
    set: BTreeMap<String, String>,
    unset: Vec<String>,
    saved_in: Option<PathBuf>,
}

pub fn run(plan: &Plan, ours: &mut OurConfig, save_env: bool) -> anyhow::Result<()> {
    let adds_process = plan.additions.values().any(|added| added.draft.identity.contains_key("command"));
    let path_kept = match std::env::var("PATH") {
        Ok(path) if adds_process => ours.set_default_path(&path)?,
        _ => false,
    };
    ours.add(&plan.additions)?;
    let mut needs = needs(plan, ours);
    for needs in needs.iter_mut().filter(|needs| save_env && !needs.set.is_empty()) {
        needs.saved_in = Some(shell::save(ours, needs.server, &needs.set)?);
    }
    let was_public = ours.is_public();
    ours.save()?;

    report_entries(plan, ours)?;
    match plan.additions.len() {
        0 => print(format!("\nNo server to add to {}.", with_tilde(&ours.path)))?,
        added => print(format!("\nAdded {} to {}.", count(added, "server"), with_tilde(&ours.path)))?,
    }
    if was_public && !ours.is_public() {
        print("Accounts outside its group can no longer read it, since entries often hold secrets.")?;
    }
    if path_kept {
        print("Your PATH is now in [defaults], so that they start without a shell too.")?;
    }
    if adds_process {
        print("As before, each agent gets its own process. To share one, remove that server's scope = \"client\".")?;
    }
    report_needs(&needs)
}

fn needs<'a>(plan: &'a Plan, ours: &OurConfig) -> Vec<ShellVariables<'a>> {
    let mut seen = BTreeSet::new();
    let servers = plan.found_entries.iter().filter_map(|found| match &found.decision {
        Decision::Imported { server, .. } | Decision::Mcpwarden(Some(server)) => Some((server.as_str(), found.source)),
        _ => None,
    });
    let needs = servers.filter(|(server, _)| seen.insert(*server)).filter_map(|(server, source)| {
        let names = shell::needs(server, &ours.settings.servers.get(server)?.launch);
        let set: BTreeMap<_, _> =
            names.iter().filter_map(|name| Some((name.clone(), shell::value(name, source)?))).collect();
        let unset = names.iter().filter(|name| !set.contains_key(*name)).cloned().collect();
        (!names.is_empty()).then_some(ShellVariables { server, set, unset, saved_in: None })
    });
    needs.collect()
}

fn report_needs(needs: &[ShellVariables]) -> anyhow::Result<()> {
    if !needs.is_empty() {
        print(
            "\nThese servers take variables from the shell, which a supervisor lacks if systemd or a desktop app starts it:",
        )?;
    }
    for ShellVariables { server, set, unset, saved_in } in needs {
        let place = saved_in.as_ref().map(|path| format!(" (saved in {})", with_tilde(path))).unwrap_or_default();
        let names = set.keys().map(|name| format!("{name}{place}"));
        let names: Vec<_> = names.chain(unset.iter().map(|name| format!("{name} (not set here)"))).collect();
        print(format!("  {server}: {}", names.join(", ")))?;
    }
    if needs.iter().any(|needs| needs.saved_in.is_none()) {
        print("Where they are set, import with --save-env to keep them in an env_file (mode 0600) for each server.")?;
    }
    Ok(())
}

fn report_entries(plan: &Plan, ours: &OurConfig) -> anyhow::Result<()> {
    for found_entries in plan.by_file() {
        let Some(source) = found_entries.first().map(|found| found.source) else { continue };
        print(format!("{}: {}", source.client.name, with_tilde(&source.path)))?;
        for found in found_entries {
            describe(found, ours).iter().try_for_each(|line| print(format!("  {}", line.replace('\n', " "))))?;
        }
    }
    Ok(())
}

fn describe(found: &FoundEntry, ours: &OurConfig) -> Vec<String> {
    let name = found.name();
    let (server, is_new, draft) = match &found.decision {
        Decision::Imported { server, is_new, draft } => (server, is_new, draft),
        Decision::Mcpwarden(_) => return vec![format!("= {name}: goes through mcpwarden already")],
        Decision::Skipped(reason) => {
            let line = found.source.document.line_of(&found.keys).map(|line| format!(" (line {line})"));
            return vec![format!("! {name}{}: not imported: {reason}", line.unwrap_or_default())];
        }
    };
    let Some(settings) = ours.settings.servers.get(server.as_str()) else { return Vec::new() };
    let renamed = if server == name { String::new() } else { format!(" as {server}") };
    let mut lines = vec![match is_new {
        true => format!("+ {name}{renamed}: {}", summary(settings)),
        false => format!("= {name}: in the config{renamed} already"),
    }];
    if !draft.ignored_keys.is_empty() {
        lines.push(format!("    not carried over: {}", draft.ignored_keys.join(", ")));
    }
    if draft.enabled && !settings.enabled {
        lines.push("    it stays disabled there: remove its `enabled = false` to use it".into());
    }
    if settings.call_timeout < draft.call_timeout {
        let (ours, theirs) = (duration(settings.call_timeout), duration(draft.call_timeout));
        lines.push(format!("    its call_timeout stays {ours}, though this client allows {theirs}"));
    }
    lines
}

fn summary(server: &Server) -> String {
    let settings = server.describe().into_iter();
    let launch = settings.filter(|(key, value)| ["command", "args", "url"].contains(&key.as_str()) && value != "[]");
    let words: Vec<_> = launch.map(|(_, value)| value).chain((!server.enabled).then(|| "(disabled)".into())).collect();
    words.join(" ")
}
