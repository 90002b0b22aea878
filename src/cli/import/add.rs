//! Writes the servers that were found into our config, and saves the variables that they need.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::{print, report, with_tilde};
use crate::import::{Decision, OurConfig, Plan, UndoLog, client_settings, saved_variables};
use crate::model::units::count;

/// Lists the variables that one server takes from the shell.
struct ShellVariables<'a> {
    server: &'a str,
    set: BTreeMap<String, String>,
    unset: Vec<String>,
    saved_in: Option<PathBuf>,
}

pub fn run(plan: &Plan, ours: &mut OurConfig, undo_log: &mut UndoLog, save_env: bool) -> anyhow::Result<()> {
    let adds_process = plan.additions.values().any(|added| added.draft.identity.contains_key("command"));
    let path_kept = match std::env::var("PATH") {
        Ok(path) if adds_process => ours.set_default_path(&path)?,
        _ => false,
    };
    ours.add(&plan.additions)?;
    for (server, revision) in &plan.revisions {
        revision.make(server, ours, undo_log)?;
    }
    let mut needs = needs(plan, ours);
    for needs in needs.iter_mut().filter(|needs| save_env && !needs.set.is_empty()) {
        needs.saved_in = Some(saved_variables::save(ours, needs.server, &needs.set)?);
    }
    let was_public = ours.is_public();
    ours.save()?;

    report::entries(plan, ours)?;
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
    if !plan.additions.is_empty() {
        report::common_differences(plan)?;
    }
    report_needs(&needs)
}

fn needs<'a>(plan: &'a Plan, ours: &OurConfig) -> Vec<ShellVariables<'a>> {
    let mut seen = BTreeSet::new();
    let servers = plan.found_entries.iter().filter_map(|found| match &found.decision {
        Decision::Imported { server, .. } | Decision::Mcpwarden(Some(server)) => Some((server.as_str(), found)),
        _ => None,
    });
    let needs = servers.filter(|(server, _)| seen.insert(*server)).filter_map(|(server, found)| {
        let names = saved_variables::needs(server, &ours.settings.servers.get(server)?.launch);
        let own = client_settings::own_variables(found.source, found.project.as_deref());
        let value = |name: &String| own.get(name).or(found.source.shell.variables.get(name)).cloned();
        let set: BTreeMap<_, _> = names.iter().filter_map(|name| Some((name.clone(), value(name)?))).collect();
        let unset = names.iter().filter(|name| !set.contains_key(*name)).cloned().collect();
        (!names.is_empty()).then_some(ShellVariables { server, set, unset, saved_in: None })
    });
    needs.collect()
}

fn report_needs(needs: &[ShellVariables]) -> anyhow::Result<()> {
    if !needs.is_empty() {
        print(
            "\nThese servers take variables from outside. An applied entry brings its client's, and an agent on HTTP brings none:",
        )?;
    }
    for ShellVariables { server, set, unset, saved_in } in needs {
        let place = saved_in.as_ref().map(|path| format!(" (saved in {})", with_tilde(path))).unwrap_or_default();
        let names = set.keys().map(|name| format!("{name}{place}"));
        let names: Vec<_> = names.chain(unset.iter().map(|name| format!("{name} (not set here)"))).collect();
        print(format!("  {server}: {}", names.join(", ")))?;
    }
    if needs.iter().any(|needs| needs.saved_in.is_none()) {
        print("For such agents, import with --save-env where they are set, to keep them in a private env_file.")?;
    }
    Ok(())
}
