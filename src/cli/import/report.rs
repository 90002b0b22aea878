//! Tells the user what became of each entry, and what will behave differently.

use super::{print, with_tilde};
use crate::config::{Environment, Scope, Server};
use crate::import::{Decision, Draft, FoundEntry, OurConfig, Plan, Reason};
use crate::model::units::duration;

/// These clients can switch a server off in a database of their own, which we do not read.
const WITH_HIDDEN_SWITCHES: &[&str] = &["cursor", "vscode"];

pub fn entries(plan: &Plan, ours: &OurConfig) -> anyhow::Result<()> {
    for found_entries in plan.by_file() {
        let Some(source) = found_entries.first().map(|found| found.source) else { continue };
        print(format!("{}: {}", source.client.name, with_tilde(&source.path)))?;
        for found in found_entries {
            describe(found, plan, ours).iter().try_for_each(|line| print(format!("  {}", line.replace('\n', " "))))?;
        }
    }
    Ok(())
}

pub fn common_differences(plan: &Plan) -> anyhow::Result<()> {
    print(
        "As before, each agent has its own process or session. To share one, remove that server's scope and environment.",
    )?;
    print("Unlike before, a server that dies is restarted, an idle one may be stopped to make room, and a call is")?;
    print("ended a tenth before the client's timeout. Change commands, timeouts and tool filters in this config.")?;
    let mut sources = plan.found_entries.iter().map(|found| found.source);
    if sources.any(|source| WITH_HIDDEN_SWITCHES.contains(&source.client.id)) {
        print("The switches in Cursor's and VS Code's own windows cannot be read; those servers count as on.")?;
    }
    Ok(())
}

fn describe(found: &FoundEntry, plan: &Plan, ours: &OurConfig) -> Vec<String> {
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
    let heading = match plan.revisions.get(server).map(|revision| revision.reason) {
        Some(Reason::Mended) => format!("~ {name}{renamed}: replaced by {}", summary(settings)),
        Some(Reason::Outdated) => format!("~ {name}{renamed}: brought up to date"),
        Some(Reason::Switched) => {
            format!("~ {name}{renamed}: now {}", if settings.enabled { "enabled" } else { "disabled" })
        }
        None if *is_new => format!("+ {name}{renamed}: {}", summary(settings)),
        None => format!("= {name}: in the config{renamed} already"),
    };
    let mut notes = differences(draft, settings);
    for variable in found.overridden_variables(ours) {
        notes.push(format!("{variable} keeps the value that you gave it in mcpwarden's config"));
    }
    std::iter::once(heading).chain(notes.into_iter().map(|note| format!("    {note}"))).collect()
}

fn differences(draft: &Draft, server: &Server) -> Vec<String> {
    if let Some(reason) = &draft.switched_off {
        return vec![format!("off in this client: {reason}")];
    }
    let mut notes = draft.differences.clone();
    if !draft.ignored_keys.is_empty() {
        notes.push(format!("not carried over, and left to the client: {}", draft.ignored_keys.join(", ")));
    }
    if !server.enabled {
        notes.push("it stays disabled there: remove its `enabled = false` to use it".into());
    }
    if server.scope != Scope::Client || server.launch.environment != Environment::Agent {
        notes.push("it gets the supervisor's variables and the config's, and not this client's".into());
    }
    let (ours, theirs) = (duration(server.call_timeout), duration(draft.call_timeout));
    if server.call_timeout < draft.our_call_timeout() {
        notes.push(format!("its call_timeout stays {ours}, though this client allows {theirs}"));
    } else if server.call_timeout >= draft.call_timeout {
        notes.push(format!("its call_timeout is {ours}, so this client gives up first, after {theirs}"));
    }
    notes
}

fn summary(server: &Server) -> String {
    let settings = server.describe().into_iter();
    let launch = settings.filter(|(key, value)| ["command", "args", "url"].contains(&key.as_str()) && value != "[]");
    let words: Vec<_> = launch.map(|(_, value)| value).chain((!server.enabled).then(|| "(disabled)".into())).collect();
    words.join(" ")
}
