//! Which commands and fields a supervisor understands.
//!
//! A supervisor ignores the fields that it does not know, and would then do something other than what was asked. So it
//! lists what it understands in its greeting, and a client sends nothing else. A field that is added to a command must
//! be left out of the JSON while it has its default value, or older supervisors could not be sent that command at all.

use serde_json::Value;

use crate::snapshot::{Command, CommandError};

/// Each command's name, and its fields.
type Table = &'static [(&'static str, &'static [&'static str])];

/// The first release sends no list, and understands exactly this.
const FIRST_RELEASE: Table = &[
    ("probe", &["target"]),
    ("trip", &["server", "tool", "reason", "duration"]),
    ("reset", &["server", "tool"]),
    ("evict", &["target", "force"]),
    ("restart", &["target", "force"]),
    ("drain", &["server", "reason", "duration"]),
    ("cancel", &["call"]),
    ("logs", &["target", "after"]),
    ("events", &["server", "kind", "since", "after", "before", "limit"]),
    ("detail", &["target"]),
    ("calls", &[]),
    ("agents", &[]),
    ("reload", &[]),
    ("stop", &[]),
    ("upgrade", &["wait"]),
    ("check", &["server", "config", "folder"]),
];

/// Every command and field that is added after the first release goes here.
const ADDED: Table = &[
    ("events", &["kinds", "until"]),
    ("history", &["frame", "calls", "call", "totals", "incidents", "incident", "uptime", "chart", "export"]),
    ("tools", &["target"]),
    ("trip_agent", &["agent", "server", "reason", "duration"]),
    ("reset_agent", &["agent", "server"]),
    ("test_alerts", &[]),
    ("call", &["target", "tool", "arguments", "force"]),
    ("check", &["fresh", "environment"]),
    ("reload_with", &["dry_run", "no_wait", "force"]),
    ("rollback", &["server", "to", "duration"]),
    ("end_rollback", &["server"]),
];

fn words(table: Table) -> impl Iterator<Item = String> {
    table.iter().flat_map(|(command, fields)| command_words(command, fields.iter().copied()))
}

fn command_words<'a>(command: &'a str, fields: impl Iterator<Item = &'a str>) -> impl Iterator<Item = String> {
    std::iter::once(command.to_owned()).chain(fields.map(move |field| format!("{command}.{field}")))
}

/// Lists what this release understands beyond the first, as `command` and `command.field`.
pub fn added() -> Vec<String> {
    words(ADDED).collect()
}

/// Refuses a command that a supervisor with these additions would misread.
pub fn check(command: &Command, added: &[String]) -> Result<(), CommandError> {
    check_json(&serde_json::to_value(command).map_err(CommandError::misuse)?, added)
}

fn check_json(command: &Value, added: &[String]) -> Result<(), CommandError> {
    let mut needed: Vec<String> = command.as_str().map(Into::into).into_iter().collect();
    for (name, fields) in command.as_object().into_iter().flatten() {
        needed.extend(command_words(name, fields.as_object().into_iter().flatten().map(|(field, _)| field.as_str())));
    }
    match needed.iter().find(|word| !added.contains(word) && !words(FIRST_RELEASE).any(|known| known == **word)) {
        None => Ok(()),
        Some(word) if word == "history" => Err(CommandError::failed(
            "the running supervisor is too old for this: it keeps no history of calls, incidents or past states. \
             `mcpwarden upgrade` moves it to the installed binary, which does",
        )),
        Some(word) => Err(CommandError::failed(format!(
            "the running supervisor is too old for this (it lacks `{word}`), so nothing was sent; \
             `mcpwarden upgrade` moves it to the installed binary"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_new_field_or_command_is_sent_only_to_a_supervisor_that_lists_it() {
        let with_new_field = json!({"trip": {"server": "db", "colour": "red"}});
        let refusal = check_json(&with_new_field, &[]).unwrap_err().to_string();
        assert!(refusal.contains("trip.colour") && refusal.contains("mcpwarden upgrade"), "{refusal}");
        assert_eq!(check_json(&with_new_field, &["trip.colour".into()]), Ok(()));
        assert!(check_json(&json!("teleport"), &[]).is_err());
        assert_eq!(check_json(&json!({"trip": {"server": "db"}}), &[]), Ok(()));
    }
}
